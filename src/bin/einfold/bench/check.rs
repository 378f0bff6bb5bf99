//! Checks a sample of a result against sums in f64.
//!
//! Rounding errors on random operands add up like the terms themselves, so bounds are stated against the root of the
//! sum of the squared terms. Against the sum of their magnitudes, a long sum would pass in TF32, or as zero in bf16.

use einfold::{DType, Device, Einsum, Operand, Precision, Tensor, TensorDesc};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};
use rayon::prelude::*;

use super::labels::{Label, Labels};
use super::operands::Normals;
use crate::failure::{Failure, Outcome};

const MOST_SAMPLES: usize = 1024;
/// The sample shrinks to keep the terms that are summed near this number.
const TERM_BUDGET: f64 = 16e6;
/// Longer sums over three or more operands are left to the CPU backend, which can factor them.
const MOST_PLAIN_TERMS: f64 = 1e6;
/// The terms that one task adds, which also blocks the sum.
const RUN: usize = 4096;

/// What one element should be.
struct Sample {
    coordinates: Vec<usize>,
    value: Complex64,
    /// The root of the sum of the squared terms.
    spread: f64,
}

/// The largest error in a sample of `result`, as a share of its bound. `operands` were drawn from `normals`.
pub fn worst_error(
    expression: &str,
    operands: &[Tensor],
    normals: &Normals,
    result: &Tensor,
    precision: Precision,
) -> Outcome<f64> {
    if result.desc().is_empty() {
        return Ok(0.0);
    }
    let labels = Labels::new(expression, operands, result.shape().len());
    let samples = if operands.len() > 2 && labels.terms() > MOST_PLAIN_TERMS {
        factored_samples(&labels, operands)?
    } else {
        plain_samples(&labels, operands, normals)
    };
    let (mut worst, mut wrong, mut first) = (0.0f64, 0, None);
    for sample in &samples {
        let (got, bound) = (element(result, &sample.coordinates)?, bound(sample, &labels, result.dtype(), precision));
        // Tensor cores may sum fp8 products with 14 bits.
        let bound = bound + if operands[0].dtype().size() == 1 { sample.spread / 256.0 } else { 0.0 };
        let overflows = result.dtype() == DType::F16 && sample.value.norm() + bound > f16::MAX.into();
        let share = if overflows && got.is_infinite() { 0.0 } else { (got - sample.value).norm() / bound };
        if share <= 1.0 {
            worst = worst.max(share);
        } else {
            wrong += 1;
            first.get_or_insert(format!("{:?} is {got}, not {} within {bound:.1e}", sample.coordinates, sample.value));
        }
    }
    let failure = |first| Failure::Other(format!("wrong result in {wrong} of {} samples: {first}", samples.len()));
    first.map_or(Ok(worst), |first| Err(failure(first)))
}

fn bound(sample: &Sample, labels: &Labels, dtype: DType, precision: Precision) -> f64 {
    let (size, operands) = (sample.value.norm(), labels.inputs.len() as f64);
    let (wide, single) = (matches!(dtype, DType::F64 | DType::C128), matches!(dtype, DType::F32 | DType::C64));
    // In f64 the reference errs as much as the result.
    let unit = if wide { f64::EPSILON } else { f64::from(f32::EPSILON) / 2.0 };
    // At most 7e-5 in f32, where TF32 typically errs by 3e-4.
    let sums = unit * (16.0 * operands + 8.0 * labels.terms().sqrt().min(128.0));
    let (factors, stored) = match dtype {
        DType::BF16 => (3.0 * (labels.intermediates() as f64).sqrt() / 256.0, size / 256.0),
        DType::F16 => (0.0, size / 2048.0 + f16::MIN_POSITIVE_SUBNORMAL.to_f64()),
        _ if single && precision == Precision::Tf32 => (8.0 * operands / 2048.0, 0.0),
        _ => (0.0, 0.0),
    };
    (sums + factors) * sample.spread.hypot(size) + stored + f64::MIN_POSITIVE
}

/// Elements summed term by term, with nothing of the engine's: the first, the last, and others that favour the edges.
fn plain_samples(labels: &Labels, operands: &[Tensor], normals: &Normals) -> Vec<Sample> {
    let stride = |operand: usize, label: Label| -> usize {
        let axes = labels.inputs[operand].iter().zip(operands[operand].shape()).zip(operands[operand].strides());
        axes.filter(|&((&own, &extent), _)| own == label && extent > 1).map(|(_, &stride)| stride as usize).sum()
    };
    let axis = |label: Label| (labels.extents[&label], (0..operands.len()).map(|x| stride(x, label)).collect());
    let summed: Vec<(usize, Vec<usize>)> = labels.summed().map(axis).collect();
    let kept: Vec<(usize, Vec<usize>)> = labels.output.iter().copied().map(axis).collect();

    let mut rng = fastrand::Rng::with_seed(1);
    let count = ((TERM_BUDGET / labels.terms()) as usize).clamp(2, MOST_SAMPLES);
    let mut coordinate = |sample: usize, extent: usize| match (sample, rng.u8(..8)) {
        (0, _) | (2.., 0) => extent - 1,
        (1, _) => 0,
        _ => rng.usize(..extent),
    };
    let mut points: Vec<Vec<usize>> =
        (0..count).map(|sample| kept.iter().map(|&(extent, _)| coordinate(sample, extent)).collect()).collect();
    points.sort_unstable();
    points.dedup();

    let terms = labels.terms() as usize;
    let sample = |coordinates: Vec<usize>| {
        let origin = |x: usize| kept.iter().zip(&coordinates).map(|((_, strides), at)| at * strides[x]).sum();
        let origins: Vec<usize> = (0..operands.len()).map(origin).collect();
        let run = |run: usize| sum_run(normals, &summed, origins.clone(), run * RUN..terms.min((run + 1) * RUN));
        let runs: Vec<(Complex64, f64)> = (0..terms.div_ceil(RUN)).into_par_iter().map(run).collect();
        let (value, squares) = (runs.iter().map(|run| run.0).sum(), runs.iter().map(|run| run.1).sum::<f64>());
        Sample { coordinates, value, spread: squares.sqrt() }
    };
    points.into_par_iter().map(sample).collect()
}

/// The sum of some consecutive terms, and of their squares. Each axis has an extent and a stride in each operand.
fn sum_run(
    normals: &Normals,
    axes: &[(usize, Vec<usize>)],
    mut positions: Vec<usize>,
    terms: std::ops::Range<usize>,
) -> (Complex64, f64) {
    let (mut counters, mut rest) = (Vec::new(), terms.start);
    for (extent, strides) in axes {
        counters.push(rest % extent);
        positions.iter_mut().zip(strides).for_each(|(position, stride)| *position += rest % extent * stride);
        rest /= extent;
    }
    let (mut sum, mut squares) = (Complex64::ZERO, 0.0);
    for _ in terms {
        let term: Complex64 = positions.iter().enumerate().map(|(operand, &at)| normals.at(operand, at)).product();
        sum += term;
        squares += term.norm_sqr();
        for (counter, (extent, strides)) in counters.iter_mut().zip(axes) {
            *counter += 1;
            if *counter < *extent {
                positions.iter_mut().zip(strides).for_each(|(position, stride)| *position += stride);
                break;
            }
            *counter = 0;
            positions.iter_mut().zip(strides).for_each(|(position, stride)| *position -= (extent - 1) * stride);
        }
    }
    (sum, squares)
}

/// A sparse grid of elements that ends at the last one, contracted in f64 or c128 by the CPU backend.
fn factored_samples(labels: &Labels, operands: &[Tensor]) -> Outcome<Vec<Sample>> {
    let mut room = 256usize;
    let mut step_of = |label: &Label| {
        let (extent, count) = (labels.extents[label], room.min(4));
        room /= count.min(extent);
        if count == 1 { extent } else { ((extent - 1) / (count - 1)).max(extent.div_ceil(count)) }
    };
    let steps: Vec<usize> = labels.output.iter().map(&mut step_of).collect();
    let mut grids = Vec::new();
    for (operand, term) in operands.iter().zip(&labels.inputs) {
        let mut grid = operand.clone();
        for (axis, label) in term.iter().enumerate() {
            if let Some(kept) = labels.output.iter().position(|kept| kept == label) {
                grid = grid.step_by(axis, -(steps[kept] as isize))?;
            }
        }
        grids.push(grid);
    }
    // A factor of 1 in f64 promotes every operand before any sum.
    grids.push(Tensor::from_vec(vec![1.0f64], &[])?);
    let terms: Vec<&[Label]> = labels.inputs.iter().map(Vec::as_slice).chain([[].as_slice()]).collect();
    let descs: Vec<TensorDesc> = grids.iter().map(Tensor::desc).collect();
    let plan = Einsum::from_labels(&terms, Some(&labels.output))?.plan(&descs, &Device::cpu())?;
    let reference = plan.run(&grids.iter().map(|grid| grid as &dyn Operand).collect::<Vec<_>>())?;

    let mut samples = Vec::new();
    for position in 0..reference.desc().len() {
        let axes = reference.shape().iter().zip(reference.strides());
        let on_grid: Vec<usize> = axes.map(|(extent, &stride)| position / stride as usize % extent).collect();
        let axes = labels.output.iter().zip(&steps).zip(&on_grid);
        let coordinates = axes.map(|((label, step), at)| labels.extents[label] - 1 - at * step).collect();
        samples.push(Sample { coordinates, value: element(&reference, &on_grid)?, spread: 0.0 });
    }
    // Terms have variance 1, but a small operand can scale them all, which the values then show.
    let mean_square = samples.iter().map(|sample| sample.value.norm_sqr()).sum::<f64>() / samples.len() as f64;
    samples.iter_mut().for_each(|sample| sample.spread = mean_square.max(labels.terms()).sqrt());
    Ok(samples)
}

/// One element, fetched from its device alone.
fn element(tensor: &Tensor, coordinates: &[usize]) -> Outcome<Complex64> {
    let scalar = coordinates.iter().try_fold(tensor.clone(), |part, &at| part.select(0, at))?;
    Ok(match tensor.dtype() {
        DType::F16 => scalar.to_vec::<f16>()?[0].to_f64().into(),
        DType::BF16 => scalar.to_vec::<bf16>()?[0].to_f64().into(),
        DType::F32 => f64::from(scalar.to_vec::<f32>()?[0]).into(),
        DType::F64 => scalar.to_vec::<f64>()?[0].into(),
        DType::C64 => {
            let value = scalar.to_vec::<Complex32>()?[0];
            Complex64::new(value.re.into(), value.im.into())
        }
        _ => scalar.to_vec::<Complex64>()?[0],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the engine's result on operands and a result that `before` and `after` have tampered with.
    fn check(
        expression: &str,
        shapes: &[&[usize]],
        dtype: DType,
        before: fn(Tensor) -> Tensor,
        after: fn(Tensor) -> Tensor,
    ) -> Outcome<f64> {
        let normals = Normals::new(dtype).unwrap();
        let operands: Vec<Tensor> =
            shapes.iter().enumerate().map(|(x, shape)| normals.tensor(x, shape).unwrap()).collect();
        let tampered: Vec<Tensor> = operands.iter().cloned().map(before).collect();
        let result = einfold::contract(expression, &tampered.iter().map(|x| x as &dyn Operand).collect::<Vec<_>>());
        worst_error(expression, &operands, &normals, &after(result.unwrap()), Precision::Full)
    }

    fn to_tf32(tensor: Tensor) -> Tensor {
        let round = |x: f32| f32::from_bits((x.to_bits() + 0x1000) & !0x1FFF);
        Tensor::from_vec(tensor.to_vec().unwrap().into_iter().map(round).collect(), tensor.shape()).unwrap()
    }

    const CASES: [(&str, &[&[usize]]); 4] = [
        ("ij,jk->ik", &[&[9, 20_000], &[20_000, 7]]),
        ("...ii,...j", &[&[3, 1, 6, 6], &[5, 4]]),
        ("bi,ij,bj->b", &[&[50, 8], &[8, 8], &[50, 8]]),
        ("ai,ij,jk,kb->ba", &[&[9, 110], &[110, 110], &[110, 110], &[110, 5]]),
    ];

    #[test]
    fn right_results_pass_and_reversed_ones_fail() {
        for (expression, shapes) in CASES {
            for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64, DType::C64, DType::C128] {
                check(expression, shapes, dtype, |x| x, |x| x).unwrap();
                assert!(check(expression, shapes, dtype, |x| x, |x| x.step_by(0, -1).unwrap()).is_err());
            }
        }
    }

    #[test]
    fn tf32_fails() {
        for (expression, shapes) in CASES {
            assert!(check(expression, shapes, DType::F32, to_tf32, |x| x).is_err(), "{expression}");
        }
    }

    #[test]
    fn one_lost_term_in_thousands_fails_in_bf16() {
        let lose = |x: Tensor| x.slice(1, 1..).unwrap();
        assert!(check("ik,jk->ij", &[&[16, 4096], &[16, 4096]], DType::BF16, lose, |x| x).is_err());
    }
}
