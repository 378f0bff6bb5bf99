//! Generic and specialised kernels give the same bits.

use fastrand::Rng;

use super::{PICK, devices};
use crate::{DType, Device, Einsum, Semiring, Tensor, contract};

/// Random numbers whose sums round differently in almost any other order.
fn numbers(rng: &mut Rng, shape: &[usize], dtype: DType) -> Tensor {
    let parts = shape.iter().product::<usize>() * dtype.size() / dtype.real().size();
    let bytes = (0..parts).flat_map(|_| match (if rng.u8(..16) == 0 { -0.0 } else { rng.f64() - 0.4 }, dtype.real()) {
        (x, DType::F64) => x.to_ne_bytes().to_vec(),
        (x, DType::F32) => (x as f32).to_ne_bytes().to_vec(),
        (x, DType::F16) => half::f16::from_f64(x).to_ne_bytes().to_vec(),
        (x, DType::BF16) => half::bf16::from_f64(x).to_ne_bytes().to_vec(),
        _ => rng.u64(..).to_ne_bytes()[..dtype.size()].to_vec(),
    });
    Tensor::from_bytes(&bytes.collect::<Vec<u8>>(), shape, dtype).unwrap()
}

/// An expression of one to three operands and their shapes, with between `most / 16` and `most` points.
pub(crate) fn random_network(rng: &mut Rng, most: usize) -> (String, Vec<Vec<usize>>) {
    let extents: Vec<usize> = (0..rng.usize(2..7))
        .map(|_| rng.choice([2, 3, 4, 5, 8, 12, 16, 21, 32, 40, 67, 128, 300, 1030]).unwrap())
        .collect();
    let mut terms = vec![Vec::new(); rng.choice([1, 2, 2, 2, 3]).unwrap() + 1];
    let operands = terms.len() - 1;
    for label in 0..extents.len() {
        let owners = [rng.usize(..operands), rng.usize(..=operands), rng.usize(..2 * operands + 2)];
        terms.iter_mut().enumerate().filter(|(term, _)| owners.contains(term)).for_each(|(_, term)| term.push(label));
    }
    let size = |term: &[usize]| term.iter().map(|&label| extents[label]).product::<usize>();
    if !(most / 16..=most).contains(&extents.iter().product()) || terms.iter().any(|term| size(term) > 1 << 19) {
        return random_network(rng, most);
    }
    terms.iter_mut().for_each(|term| rng.shuffle(term));
    let letters: Vec<String> =
        terms.iter().map(|term| term.iter().map(|&label| (b'a' + label as u8) as char).collect()).collect();
    let shapes = terms[..operands].iter().map(|term| term.iter().map(|&label| extents[label]).collect()).collect();
    (format!("{}->{}", letters[..operands].join(","), letters[operands]), shapes)
}

/// A small operator, as the first or the second operand, on one axis of a large tensor.
fn small_operator(rng: &mut Rng) -> (String, Vec<Vec<usize>>) {
    let (outputs, terms, inner) = (rng.usize(2..10), rng.usize(2..8), rng.choice([1, 3, 64]).unwrap());
    let (operator, tensor) = (vec![outputs, terms], vec![rng.usize(1100..3000).div_ceil(inner), terms, inner]);
    match rng.bool() {
        true => ("yk,akb->ayb".into(), vec![operator, tensor]),
        false => ("akb,yk->ayb".into(), vec![tensor, operator]),
    }
}

/// A long sum with few results, whose factors are contiguous along different axes of it.
fn crossed_sum(rng: &mut Rng) -> (String, Vec<Vec<usize>>) {
    let [i, j, g, f] = [17..40, 4..17, 60..300, 9..25].map(|range| rng.usize(range));
    ("igf,jfg->ij".into(), vec![vec![i, g, f], vec![j, f, g]])
}

/// Compares the tiers on one random case, and returns the families of the specialised one.
fn compare(device: &Device, seed: u64) -> Vec<&'static str> {
    let rng = &mut Rng::with_seed(seed);
    let most = if device.name().starts_with("cuda") {
        rng.choice([1 << 14, 1 << 20, 1 << 24, 1 << 27])
    } else {
        rng.choice([1 << 14, 1 << 20, 1 << 21])
    };
    let (expression, shapes) = match seed % 16 {
        3 => crossed_sum(rng),
        7 | 15 => small_operator(rng),
        _ => random_network(rng, most.unwrap()),
    };
    let dtypes = [DType::F32, DType::F32, DType::F64, DType::C64, DType::C128, DType::F16, DType::BF16, DType::I16];
    let dtype = rng.choice(dtypes).filter(|&dtype| device.supports(dtype)).unwrap_or(DType::F32);
    let tensor = |shape: &Vec<usize>| {
        let tensor = numbers(rng, shape, dtype).to(device).unwrap();
        if rng.bool() { tensor.conj() } else { tensor }
    };
    let tensors: Vec<Tensor> = shapes.iter().map(tensor).collect();
    let (inputs, descs): (Vec<_>, Vec<_>) =
        tensors.iter().map(|tensor| (tensor as &dyn crate::Operand, tensor.desc())).unzip();
    let semiring = if dtype == DType::F32 && rng.u8(..4) == 0 { Semiring::MaxPlus } else { Semiring::SumProduct };
    let einsum = Einsum::parse(&expression).unwrap().semiring(semiring);

    let pick = rng
        .choice([None, Some("patch"), Some("simt"), Some("map reduce")])
        .unwrap()
        .map(|family| (family, rng.usize(..6)));
    PICK.set(pick);
    let [generic, specialized] = [false, true].map(|now| einsum.clone().specialize(now).plan(&descs, device).unwrap());
    PICK.set(None);
    // A plan's first run is on generic kernels.
    let [first, second] = [&generic, &specialized].map(|plan| plan.run(&inputs).unwrap().to_bytes().unwrap());
    let pairs = || first.chunks(dtype.size()).zip(second.chunks(dtype.size())).enumerate().filter(|(_, (a, b))| a != b);
    assert!(
        first == second,
        "seed {seed}: {expression} {shapes:?} in {dtype} by {pick:?}: {} differ, first {:x?}\n{specialized}",
        pairs().count(),
        pairs().next()
    );
    if pick.is_none() && semiring == Semiring::SumProduct {
        for _ in 0..2 {
            assert!(
                contract(&expression, &inputs).unwrap().to_bytes().unwrap() == first,
                "seed {seed}: `contract` differs"
            );
            Device::finish_specializing();
        }
    }
    specialized.families()
}

#[test]
fn every_tier_gives_the_same_bits() {
    use rayon::prelude::*;
    let setting = |name: &str| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    let first = setting("EINFOLD_TEST_SEED").unwrap_or(0);
    for device in devices() {
        let seeds = first..first + setting("EINFOLD_TEST_CASES").unwrap_or(80);
        let families: Vec<_> = seeds.into_par_iter().flat_map(|seed| compare(&device, seed)).collect();
        for family in ["map", "reduce", "patch", "simt"] {
            assert!(families.contains(&family), "no case on {device} reached {family}");
        }
    }
}
