//! Products by the dot-product instructions.

use std::io::Write;

use super::*;

/// A random product of two of `factors` into one of `results`, with any order of axes, gaps and reversals.
fn random_product(rng: &mut Rng, factors: &[DType], results: &[DType]) -> Step {
    // The axes are a batch, rows, columns and two of terms. Each tensor has all but those that are listed for it.
    let sizes = [&[1, 1, 3][..], &[1, 5, 14, 40], &[1, 7, 37, 80], &[1, 1, 3], &[8, 12, 76, 300]];
    let extents = sizes.map(|own| *rng.choice(own).unwrap());
    let [a, b, output] = [(0, &[2][..]), (1, &[1]), (2, &[3, 4])].map(|(index, lacking)| {
        let mut order: Vec<usize> = (0..5).rev().filter(|axis| !lacking.contains(axis)).collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let (mut strides, mut next) = (Strides::from_elem(0, 5), 1);
        for axis in order {
            strides[axis] = next * if rng.u8(..16) == 0 { -1 } else { 1 };
            next = next * extents[axis] as isize + isize::from(rng.u8(..8) == 0);
        }
        let dtype = *rng.choice(if index < 2 { factors } else { results }).unwrap();
        Access { place: Place::Argument(index), dtype, strides, aligned: false }
    });
    Step::new(extents.into_iter().collect(), 3, [a, b].map(Input::plain), output).canonical(0)
}

/// Holds random products against a plain loop, if the processor has the `instruction`.
fn check(instruction: &str, has_it: bool, factors: &[DType], results: &[DType]) {
    if !has_it {
        return writeln!(std::io::stderr(), "skipped {instruction}: the processor lacks it").unwrap();
    }
    let mut checked = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let step = random_product(rng, factors, results);
        let Some(words) = product::Words::new(Isa::best(), &step) else { continue };
        let (arguments, want) = expectation(rng, &step);
        let got = run_kernel(&*words.compile(Isa::best(), rng.usize(1..4)), words.cost(), &step, &arguments);
        assert!(got == want, "seed {seed}: {step:?}");
        checked += 1;
    }
    assert!(checked > 40, "{checked}");
}

#[test]
fn products_of_bytes_match_a_plain_loop() {
    let results = [DType::I32, DType::I32, DType::I8, DType::U16, DType::I64];
    check("AVX-512 VNNI", is_x86_feature_detected!("avx512vnni"), &[DType::I8, DType::U8], &results);
}

#[test]
fn products_of_bf16_match_a_plain_loop() {
    check("AVX-512 BF16", is_x86_feature_detected!("avx512bf16"), &[DType::BF16], &[DType::BF16, DType::F32]);
}
