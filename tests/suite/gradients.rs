//! Gradients against finite differences of a plain loop, on every device.

use einfold::{DType, Device, Einsum, Error, Operand, Semiring, Tensor};
use num_complex::Complex64 as C;

use crate::reference::{Array, Dice, Fill};
use crate::toolkit::{Checked, close, elements, epsilon, for_seeds};

/// Row-major elements, with a label and an extent for each axis.
#[derive(Clone)]
struct Plain {
    axes: Vec<(usize, usize)>,
    elements: Vec<C>,
}

/// The real part of the sum over all labels of the product of all tensors.
fn loss(tensors: &[Plain], extents: &[usize]) -> f64 {
    let term = |flat: usize| {
        let coordinate = |label: usize| flat / extents[..label].iter().product::<usize>() % extents[label];
        let at = |t: &Plain| t.elements[t.axes.iter().fold(0, |at, &(label, n)| at * n + coordinate(label) % n)];
        tensors.iter().map(at).product::<C>().re
    };
    (0..extents.iter().product()).map(term).sum()
}

/// Checks the gradients of the loss `Re Σ conj(cotangent)·result` for `wanted`.
fn check(
    device: &Device,
    einsum: Einsum,
    terms: &[Vec<usize>],
    arrays: &[Array],
    wanted: &[usize],
    dice: &mut Dice,
) -> Checked<String> {
    let tensors = arrays.iter().map(|array| array.to(device)).collect::<Result<Vec<_>, _>>()?;
    let operands: Vec<&dyn Operand> = tensors.iter().map(|tensor| tensor as _).collect();
    let plan = einsum.plan(&tensors.iter().map(Tensor::desc).collect::<Vec<_>>(), device)?;
    let (result, gradient) = (plan.output_desc(), plan.gradient(wanted)?);
    let cotangent = Array::scattered(result.shape(), result.dtype(), Fill::Random, false, dice);
    let (value, gradients) = match dice.one_in(2) {
        true => gradient.run_with_result(&operands, &cotangent.to(device)?)?,
        false => (plan.run(&operands)?, gradient.run(&operands, &cotangent.to(device)?)?),
    };

    let plain = |(array, term): (&Array, &Vec<usize>)| Plain {
        axes: term.iter().copied().zip(array.shape.iter().copied()).collect(),
        elements: elements(array).iter().map(|x| x.complex()).collect(),
    };
    let mut all: Vec<Plain> =
        arrays.iter().chain([&Array { conjugated: true, ..cotangent }]).zip(terms).map(plain).collect();
    let extent =
        |label| all.iter().flat_map(|t| &t.axes).find(|axis| axis.0 == label && axis.1 != 1).map_or(1, |axis| axis.1);
    let extents: Vec<usize> = (0..5).map(extent).collect();
    let sizes = all
        .iter()
        .map(|t| Plain { elements: t.elements.iter().map(|x| (0.1 + x.norm()).into()).collect(), ..t.clone() });
    let coarsest = arrays.iter().map(|array| epsilon(array.dtype)).fold(1e-13, f64::max);
    let bound = 8.0 * coarsest * loss(&sizes.collect::<Vec<_>>(), &extents);
    let fault = |why| format!("{einsum} of {arrays:?} for {wanted:?}: {why}\n{gradient}");

    let weights = &all[arrays.len()].elements;
    let weighted: C = elements(&Array::of(&value)?).iter().zip(weights).map(|(x, w)| x.complex() * w).sum();
    close(crate::reference::Value::Complex(weighted.re.into()), loss(&all, &extents).into(), bound).map_err(fault)?;
    assert_eq!(gradients.len(), wanted.len());
    for (&operand, got) in wanted.iter().zip(&gradients) {
        assert_eq!((got.shape(), got.dtype()), (&arrays[operand].shape[..], arrays[operand].dtype));
        let got = elements(&Array::of(got)?);
        for at in (0..got.len()).step_by(got.len() / 30 + 1) {
            // The loss is linear in each element, so a whole step loses nothing.
            let mut slope = |step: C| {
                let own = all[operand].elements[at];
                let [after, before] = [own + step, own - step].map(|moved| {
                    all[operand].elements[at] = moved;
                    loss(&all, &extents)
                });
                all[operand].elements[at] = own;
                (after - before) / 2.0
            };
            let imaginary = if arrays[operand].dtype.is_complex() { slope(C::I) } else { 0.0 };
            close(got[at], C::new(slope(C::ONE), imaginary), 4.0 * bound).map_err(fault)?;
        }
    }
    Ok(gradient.to_string())
}

fn einsum(terms: &[Vec<usize>]) -> Einsum {
    let labels: Vec<Vec<i64>> = terms.iter().map(|term| term.iter().map(|&label| label as i64).collect()).collect();
    Einsum::from_labels(&labels[..terms.len() - 1], Some(&labels[terms.len() - 1])).unwrap()
}

#[test]
fn toolkit_gradients_agree_with_finite_differences() {
    use DType::*;
    for_seeds(150, |device, dice| {
        let extents: Vec<usize> = (0..5).map(|_| if dice.one_in(40) { 0 } else { dice.between(1, 4) }).collect();
        let dtypes: &[DType] = dice.pick(&[&[F64][..], &[F32], &[C128], &[C64], &[F32, F64, C64], &[BF16], &[F16]]);
        let mut terms: Vec<Vec<usize>> =
            (0..dice.between(1, 5)).map(|_| (0..dice.between(0, 3)).map(|_| dice.between(0, 4)).collect()).collect();
        let array = |term: &Vec<usize>| {
            let thin = dice.between(0, 20);
            let shape: Vec<usize> = term.iter().map(|&label| if label == thin { 1 } else { extents[label] }).collect();
            let array = Array::scattered(&shape, dice.pick(dtypes), Fill::Random, false, dice);
            Array { conjugated: array.dtype.is_complex() && dice.one_in(3), ..array }
        };
        let arrays: Vec<Array> = terms.iter().map(array).collect();
        let mut wanted: Vec<usize> = (0..terms.len()).filter(|_| !dice.one_in(4)).collect();
        let mut output: Vec<usize> = (0..5).filter(|label| terms.concat().contains(label) && dice.one_in(3)).collect();
        dice.shuffle(&mut wanted);
        dice.shuffle(&mut output);
        terms.push(output);
        check(device, einsum(&terms), &terms, &arrays, &wanted, dice).map(drop)
    });
}

#[test]
fn toolkit_gradients_share_intermediates_unless_memory_forbids_it() -> Checked {
    let terms = [vec![0, 1, 1], vec![1, 2], vec![2, 3, 4], vec![3, 0], vec![]];
    let shapes: [&[usize]; 4] = [&[7, 7, 7], &[7, 7], &[7, 7, 2], &[7, 7]];
    for device in crate::devices::devices() {
        let (dice, all) = (&mut Dice::new(1, &[]), [0, 1, 2, 3]);
        let arrays = shapes.map(|shape| Array::dense(shape, DType::C64, Fill::Random, &mut dice.rng));
        check(&device, einsum(&terms), &terms, &arrays, &all, dice)?;
        if device.is_cpu() {
            let mut apart = 0;
            for limit in [600, 1000, 1500, 2200, 3300, 5000] {
                match check(&device, einsum(&terms).memory_limit(limit), &terms, &arrays, &all, dice) {
                    Err(error) if matches!(error.downcast_ref(), Some(Error::MemoryLimit { .. })) => {}
                    steps => apart += usize::from(steps?.starts_with("each apart")),
                }
            }
            assert!(apart > 0);
        }
    }
    let matrix = einfold::TensorDesc::new(&[64, 64], DType::F64)?;
    let chain = Einsum::parse("ab,bc,cd,de,ef,fg")?.plan(&vec![matrix; 6], &Device::cpu())?;
    assert!(chain.gradient(&[0, 1, 2, 3, 4, 5])?.to_string().starts_with("all together"));
    Ok(())
}

#[test]
fn toolkit_bad_gradients_are_typed_errors() -> Checked {
    let (x, n) = (Tensor::from_vec(vec![1.0, 2.0], &[2])?, Tensor::from_vec(vec![3, 4], &[2])?);
    let plan = |semiring| Einsum::parse("i,i->i")?.semiring(semiring).plan(&[x.desc(), n.desc()], &Device::cpu());
    let usual = plan(Semiring::SumProduct)?;
    assert_eq!(usual.gradient(&[0])?.run(&[&x, &n], &x)?[0].to_vec::<f64>()?, [3.0, 8.0]);
    assert!(matches!(usual.gradient(&[1]), Err(Error::UnsupportedDType { .. })));
    for refused in [usual.gradient(&[2]), usual.gradient(&[0, 0]), plan(Semiring::MaxPlus)?.gradient(&[0])] {
        assert!(matches!(refused, Err(Error::Descriptor { .. })), "{refused:?}");
    }
    assert!(matches!(usual.gradient(&[0])?.run(&[&x, &n], &n), Err(Error::OperandMismatch { operand: 2, .. })));
    Ok(())
}
