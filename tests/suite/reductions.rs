//! Reductions, searches and softmax against plain loops, on every device.

use einfold::{DType, Device, Error, Reduce, Reduction, Tensor, softmax_into};
use num_complex::Complex64;

use crate::reference::{Array, Dice, Fill, Value};
use crate::toolkit::{Checked, close, elements, epsilon, for_seeds, written};

const REAL: &[DType] = &[DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16];

/// A shape with round and ragged extents, and at times a long one.
fn shape(dice: &mut Dice) -> Vec<usize> {
    let mut shape: Vec<usize> = (0..dice.between(1, 3)).map(|_| dice.pick(&[1, 2, 3, 4, 7, 8, 12, 16])).collect();
    let (axis, room) = (dice.between(0, shape.len() - 1), 60_000 / shape.iter().product::<usize>());
    let long = dice.pick(&[5, 33, 64, 100, 512, 777, 4096, 9001, 20_000]);
    shape[axis] = long.min(room * shape[axis]);
    shape
}

fn array(shape: &[usize], dtype: DType, fill: Fill, writable: bool, dice: &mut Dice) -> Array {
    if dice.one_in(2) {
        Array::dense(shape, dtype, fill, &mut dice.rng)
    } else {
        Array::scattered(shape, dtype, fill, writable, dice)
    }
}

/// A sum that is accurate however many equal terms it has.
fn in_halves(terms: &[Complex64]) -> Complex64 {
    let (first, second) = terms.split_at(terms.len() / 2);
    if first.is_empty() { second.iter().sum() } else { in_halves(first) + in_halves(second) }
}

fn axes(rank: usize, dice: &mut Dice) -> Vec<usize> {
    let first = dice.between(0, rank - 1);
    (0..rank).filter(|&axis| axis == first || dice.one_in(4)).collect()
}

/// The elements as rows: the other axes number the rows, and `axes` the elements, both in row-major order.
fn rows(array: &Array, axes: &[usize]) -> Vec<Vec<Value>> {
    let order = || (0..array.shape.len()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied());
    let (shape, strides) = order().map(|axis| (array.shape[axis], array.strides[axis])).unzip();
    let length = axes.iter().map(|&axis| array.shape[axis]).product();
    elements(&Array { shape, strides, ..array.clone() }).chunks(length).map(<[Value]>::to_vec).collect()
}

fn sprinkle(array: &mut Array, dice: &mut Dice) {
    let special = dice.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0]);
    let rarity = dice.pick(&[1, 3, 50, 1000]);
    for position in array.positions() {
        if dice.rng.usize(..rarity) == 0 {
            array.set(position, Value::Complex(special.into()));
        }
    }
}

fn search(device: &Device, input: &Array, reduce: Reduce, axes: &[usize], dice: &mut Dice) -> Checked {
    let (count, is_top) = if let Reduce::TopK(k) = reduce { (k, true) } else { (1, false) };
    let (keep, tensor) = (dice.one_in(2), input.to(device)?);
    let reduction = Reduction::new(reduce, axes).keep_axes(keep);
    let extent = |axis: usize| match axes.contains(&axis) {
        false => Some(input.shape[axis]),
        true if is_top && axes.last() == Some(&axis) => Some(count),
        true => keep.then_some(1),
    };
    let shape: Vec<usize> = (0..input.shape.len()).filter_map(extent).collect();
    let (values, indices) = if dice.one_in(2) {
        let (values, indices) = reduction.run_with_indices(&tensor)?;
        (Array::of(&values)?, Array::of(&indices)?)
    } else {
        let dtypes = [input.dtype, dice.pick(&[DType::I32, DType::U32, DType::I64])];
        let [values, indices] = dtypes.map(|dtype| Array::scattered(&shape, dtype, Fill::Poison, true, dice));
        let (mut first, mut second) = (values.to(device)?, indices.to(device)?);
        reduction.run_into(&tensor, &mut first, Some(&mut second))?;
        (written(&values, &first)?, written(&indices, &second)?)
    };
    if values.shape != shape || indices.shape != shape {
        return Err(format!("{input:?} gave {values:?} and {indices:?}").into());
    }
    let places = (0..axes[axes.len() - 1]).filter_map(extent).count();
    let places = if is_top { vec![places] } else { vec![] };
    for ((mut row, values), indices) in
        rows(input, axes).into_iter().zip(rows(&values, &places)).zip(rows(&indices, &places))
    {
        if reduce == Reduce::MaxAbs {
            row.iter_mut().for_each(|x| *x = Value::Complex(x.complex().norm().into()));
        }
        let mut order: Vec<usize> = (0..row.len()).collect();
        order.sort_by(|&a, &b| {
            let (x, y) = (row[a].complex().re, row[b].complex().re);
            let rising = match (row[a], row[b]) {
                (Value::Integer(x), Value::Integer(y)) => x.cmp(&y),
                _ if x.is_nan() || y.is_nan() => return y.is_nan().cmp(&x.is_nan()),
                _ => x.partial_cmp(&y).unwrap(),
            };
            if reduce == Reduce::Min { rising } else { rising.reverse() }
        });
        for ((&want, value), index) in order.iter().zip(values).zip(indices) {
            let same = value == row[want] || value.complex().is_nan() && row[want].complex().is_nan();
            if index != Value::Integer(want as i128) || !same {
                return Err(
                    format!("{reduce:?} over {axes:?} of {input:?}: {value:?} at {index:?}, not at {want}").into()
                );
            }
        }
    }
    Ok(())
}

#[test]
fn toolkit_searches_agree_with_a_stable_sort() {
    for_seeds(150, |device, dice| {
        let dtype = if dice.one_in(3) { dice.pick(&DType::ALL[..9]) } else { dice.pick(REAL) };
        let (shape, fill) = (shape(dice), dice.pick(&[Fill::Random, Fill::Random, Fill::Sparse]));
        let (mut input, axes) = (array(&shape, dtype, fill, false, dice), axes(shape.len(), dice));
        if dtype.is_float() && dice.one_in(3) {
            sprinkle(&mut input, dice);
        }
        let k = dice.pick(&[1, 2, 8, 8, 32, 33, 100, usize::MAX]).min(axes.iter().map(|&axis| shape[axis]).product());
        let magnitude = if dtype.is_float() { Reduce::MaxAbs } else { Reduce::Max };
        let reduce = dice.pick(&[Reduce::Min, Reduce::Max, magnitude, Reduce::TopK(k), Reduce::TopK(k)]);
        search(device, &input, reduce, &axes, dice)
    });
}

#[test]
fn toolkit_searches_cut_long_rows_into_parts() {
    for_seeds(4, |device, dice| {
        let (shape, axis) = dice.pick(&[(&[300_001][..], 0), (&[70_000, 4], 0), (&[2, 150_000], 1)]);
        let fill = dice.pick(&[Fill::Random, Fill::Sparse]);
        let input = Array::dense(shape, DType::F32, fill, &mut dice.rng);
        [Reduce::Min, Reduce::TopK(32)].into_iter().try_for_each(|reduce| search(device, &input, reduce, &[axis], dice))
    });
}

#[test]
fn toolkit_reductions_agree_with_plain_loops() {
    use Reduce::*;
    for_seeds(150, |device, dice| {
        let reduce = dice.pick(&[Sum, Product, Mean, Min, Max, MaxAbs, Any, All, LogSumExp]);
        let others: &[DType] = match reduce {
            Min | Max | LogSumExp => &[DType::Bool, DType::I8, DType::U16, DType::I32],
            _ => &[DType::Bool, DType::I8, DType::U32, DType::C64, DType::C128],
        };
        let dtypes = dice.pick(&[REAL, others]);
        let (dtype, mut shape) = (dice.pick(dtypes), shape(dice));
        if reduce == Product {
            shape.iter_mut().for_each(|extent| *extent = (*extent).min(2));
        }
        let inexact = dtype.is_float() || dtype.is_complex();
        let fill = dice.pick(&[if inexact { Fill::Random } else { Fill::Positive }, Fill::Sparse]);
        let (mut input, axes) = (array(&shape, dtype, fill, false, dice), axes(shape.len(), dice));
        if dtype.is_float() && dice.one_in(4) {
            sprinkle(&mut input, dice);
        }
        let result = Reduction::new(reduce, &axes).keep_axes(dice.one_in(2)).run(&input.to(device)?)?;
        let (rows, got) = (rows(&input, &axes), elements(&Array::of(&result)?));
        assert_eq!(rows.len(), got.len());
        for (row, got) in rows.into_iter().zip(got) {
            let row = || row.iter().map(|x| x.complex());
            let (count, size) = (row().count() as f64, row().map(|x| x.norm()).sum::<f64>());
            let greatest = |of: fn(Complex64) -> f64| {
                row().map(of).reduce(|a, b| if a.is_nan() || a > b { a } else { b }).unwrap()
            };
            let total = |of: &dyn Fn(Complex64) -> Complex64| in_halves(&row().map(of).collect::<Vec<_>>());
            let (want, scale): (Complex64, f64) = match reduce {
                Sum => (total(&|x| x), size),
                Mean => (total(&|x| x) / count, size / count),
                Product if dtype.is_complex() => (row().product(), row().map(|x| x.norm()).product()),
                Product => (row().map(|x| x.re).product::<f64>().into(), row().map(|x| x.norm()).product()),
                Min => ((-greatest(|x| -x.re)).into(), 0.0),
                Max => (greatest(|x| x.re).into(), 0.0),
                MaxAbs => (greatest(|x| x.norm()).into(), 1.0),
                Any => (f64::from(row().any(|x| x != 0.0.into())).into(), 0.0),
                All => (f64::from(row().all(|x| x != 0.0.into())).into(), 0.0),
                _ => (total(&|x| x.re.exp().into()).re.ln().into(), 4.0 * (2.0 + count.ln())),
            };
            let slack = if result.dtype() == DType::F16 { 1e-7 } else { 0.0 };
            close(got, want, 16.0 * epsilon(result.dtype()) * scale + slack)
                .map_err(|why| format!("{reduce:?} over {axes:?} of {input:?}: {why}"))?;
        }
        Ok(())
    });
}

#[test]
fn toolkit_softmax_agrees_with_plain_loops() {
    for_seeds(80, |device, dice| {
        let dtype = dice.pick(REAL);
        let shape = if dice.one_in(20) { vec![dice.pick(&[70_000, 600_000])] } else { shape(dice) };
        let (mut input, axis) = (array(&shape, dtype, Fill::Random, true, dice), dice.between(0, shape.len() - 1));
        let (spread, shift) = dice.pick(&[(1.0, 0.0), (8.0, 0.0), (4.0, 3e4), (1e4, -3e4)]);
        input
            .positions()
            .into_iter()
            .for_each(|at| input.set(at, Value::Complex(input.get(at).complex() * spread + shift)));
        if dice.one_in(4) {
            sprinkle(&mut input, dice);
        }
        let got = if dice.one_in(2) {
            Array::of(&input.to(device)?.softmax(axis)?)?
        } else {
            let output = Array::scattered(&shape, dtype, Fill::Poison, true, dice);
            let mut tensor = output.to(device)?;
            softmax_into(&input.to(device)?, axis, &mut tensor)?;
            written(&output, &tensor)?
        };
        for (row, got) in rows(&input, &[axis]).into_iter().zip(rows(&got, &[axis])) {
            let peak = row.iter().map(|x| x.complex().re).fold(f64::NEG_INFINITY, f64::max);
            let gaps = || row.iter().map(|x| x.complex().re - peak);
            let total: f64 = gaps().map(f64::exp).sum();
            for (gap, got) in gaps().zip(got) {
                let (want, least) = (gap.exp() / total, if dtype == DType::F16 { 1e-7 } else { 1e-37 });
                let exact = epsilon(DType::promote([dtype, DType::F32])) * (64.0 - 2.0 * gap.max(-800.0));
                let bound = want * (exact + epsilon(dtype) + row.len() as f64 * f64::EPSILON) + least;
                close(got, want.into(), bound).map_err(|why| format!("axis {axis} of {input:?}: {why}"))?;
            }
        }
        Ok(())
    });
}

#[test]
fn toolkit_empty_reductions_give_their_identity_or_an_error() {
    for device in crate::devices::devices() {
        let empty = Tensor::zeros(&[2, 0], DType::F32, &device).unwrap();
        let run = |reduce| Reduction::new(reduce, &[1]).run(&empty);
        let identities = [(Reduce::Sum, 0.0), (Reduce::Product, 1.0), (Reduce::MaxAbs, 0.0), (Reduce::Any, 0.0)];
        for (reduce, want) in identities.into_iter().chain([(Reduce::All, 1.0), (Reduce::LogSumExp, f32::NEG_INFINITY)])
        {
            assert_eq!(
                run(reduce).unwrap().cast(DType::F32).unwrap().to_vec::<f32>().unwrap(),
                [want; 2],
                "{reduce:?}"
            );
        }
        for failed in [run(Reduce::Min), run(Reduce::Max), run(Reduce::Mean), empty.argmax(&[1])] {
            assert!(matches!(failed, Err(Error::EmptyReduction { .. })), "{failed:?}");
        }
        assert_eq!(empty.top_k(0, 1).unwrap().1.shape(), [2, 0]);
        assert_eq!(empty.argmin(&[0]).unwrap().shape(), [0]);
        assert_eq!(empty.softmax(1).unwrap().shape(), [2, 0]);
    }
}

#[test]
fn toolkit_bad_reductions_are_typed_errors() {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::cpu()).unwrap();
    let (a, complex) = (zeros(&[2, 3], DType::F32), zeros(&[2], DType::C64));
    assert!(matches!(a.sum(&[2]), Err(Error::Axis { axis: 2, rank: 2, .. })));
    assert!(matches!(a.softmax(usize::MAX), Err(Error::Axis { .. })));
    assert!(matches!(a.argmax(&[1, 0, 1]), Err(Error::Descriptor { .. })));
    assert!(matches!(a.top_k(4, 1), Err(Error::TopK { k: 4, extent: 3, .. })));
    assert!(matches!(Reduction::new(Reduce::Sum, &[0]).run_with_indices(&a), Err(Error::NoIndices { .. })));
    for failed in [complex.max(&[0]), complex.argmin(&[0]), complex.softmax(0), complex.log_sum_exp(&[0])] {
        assert!(matches!(failed, Err(Error::UnsupportedDType { .. })), "{failed:?}");
    }
    let into = |mut values: Tensor, mut indices: Option<Tensor>| {
        Reduction::new(Reduce::Max, &[0]).run_into(&a, &mut values, indices.as_mut().map(|tensor| tensor as _))
    };
    let values = || zeros(&[3], DType::F32);
    assert!(matches!(into(zeros(&[2], DType::F32), None), Err(Error::OutputMismatch { .. })));
    assert!(matches!(into(values(), Some(zeros(&[1, 3], DType::I64))), Err(Error::OutputMismatch { .. })));
    assert!(matches!(into(values(), Some(values())), Err(Error::UnsupportedDType { .. })));
    assert!(matches!(
        into(a.select(0, 0).unwrap(), Some(zeros(&[3], DType::I32))),
        Err(Error::OutputOverlapsInput { .. })
    ));
    let repeated = zeros(&[1], DType::I32).broadcast(&[3]).unwrap();
    assert!(matches!(into(values(), Some(repeated)), Err(Error::OutputOverlapsItself { .. })));
}

#[test]
fn toolkit_reductions_keep_signs_extremes_and_equal_values() -> Checked {
    for device in crate::devices::devices() {
        let signed = Tensor::from_vec(vec![-7i32, 5], &[2])?.to(&device)?;
        for (reduce, want) in [(Reduce::Max, 5), (Reduce::MaxAbs, 7)] {
            let mut out = Tensor::zeros(&[], DType::U64, &device)?;
            Reduction::new(reduce, &[0]).run_into(&signed, &mut out, None)?;
            assert_eq!(out.to_vec::<u64>()?, [want], "{device}");
        }
        let wide = Tensor::from_vec(vec![i64::MIN, 4, i64::MAX, i64::MIN], &[4])?.to(&device)?;
        assert_eq!(wide.top_k(3, 0)?.0.to_vec::<i64>()?, [i64::MAX, 4, i64::MIN], "{device}");
        // WGSL lets a quotient be a little off.
        let slack = if device.name().starts_with("wgpu") { 3e-7 } else { 0.0 };
        for (dtype, count) in [(DType::F32, 41), (DType::F64, 49), (DType::C64, 41), (DType::Bool, 49 << 14)] {
            let ones = Tensor::from_vec(vec![1.0f32; count], &[count])?.cast(dtype)?.to(&device)?;
            let mean = ones.mean(&[0])?.cast(DType::C128)?.to_bytes()?;
            assert!((f64::from_ne_bytes(mean[..8].try_into()?) - 1.0).abs() <= slack, "{dtype} on {device}");
        }
    }
    Ok(())
}
