//! Seeded random cases against the oracle, on each backend.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use einfold::{DType, Device, Tensor};

use crate::devices::{device, report, setting};
use crate::reference::{Array, Case, Dice, Fill, Oracle, Slicing, Value};

/// A run stops early once this many cases have failed.
const MOST_FAULTS: usize = 25;

#[derive(Default)]
struct Tally {
    passed: u64,
    /// How many cases each kernel family took part in.
    families: BTreeMap<&'static str, u64>,
    faults: Vec<String>,
}

/// Runs `EINFOLD_TEST_CASES` cases, or else `usual`, from seed `EINFOLD_TEST_SEED` on. On a GPU most of the time goes
/// to compiling kernels, which threads do side by side.
fn agree(backend: &str, usual: u64) {
    let Some(device) = device(backend) else { return };
    let first = setting("EINFOLD_TEST_SEED").unwrap_or(0);
    let end = first + setting("EINFOLD_TEST_CASES").unwrap_or(usual);
    let (next, tally) = (AtomicU64::new(first), Mutex::new(Tally::default()));
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= end || tally.lock().unwrap().faults.len() >= MOST_FAULTS {
                break;
            }
            let mut dice = Dice::new(seed, &[]);
            let work = 1 << dice.pick(&[12, 14, 16, 16, 18, 18, 20, 20, 22, 26]);
            let case = Case::draw(&mut dice, work);
            // A tight limit on a large case would make millions of slices.
            let slicing = if work <= 1 << 14 { Slicing::draw(&mut dice) } else { Slicing::None };
            let verdict = catch_unwind(AssertUnwindSafe(|| slicing.check(&case, &device)));
            let mut tally = tally.lock().unwrap();
            match verdict.unwrap_or_else(|_| Err(format!("panicked\n{case:?}\n{slicing:?}"))) {
                Ok(Some(plan)) => {
                    let families = std::collections::BTreeSet::from_iter(plan.families());
                    families.into_iter().for_each(|family| *tally.families.entry(family).or_default() += 1);
                    tally.passed += 1;
                }
                Ok(None) => {}
                Err(fault) => tally.faults.push(format!("EINFOLD_TEST_SEED={seed} on {device}: {fault}")),
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let Tally { passed, families, faults } = tally.into_inner().unwrap();
    report(format_args!("{passed} of {} cases passed on {device}; by family: {families:?}", end - first));
    assert!(faults.is_empty(), "{} cases failed:\n\n{}", faults.len(), faults.join("\n\n"));
    assert!(2 * passed >= end - first, "most cases were refused");
}

#[test]
fn cpu_agrees_with_the_oracle() {
    agree("cpu", 2000);
}

#[test]
fn cuda_agrees_with_the_oracle() {
    agree("cuda", 200);
}

#[test]
fn wgpu_agrees_with_the_oracle() {
    agree("wgpu", 100);
}

#[test]
fn the_oracle_knows_a_product_and_rejects_a_near_miss() {
    let array = |values: [f32; 4]| Array::of(&Tensor::from_vec(values.to_vec(), &[2, 2]).unwrap()).unwrap();
    let oracle = Oracle::new("ij,jk", &[array([1.0, 2.0, 3.0, 4.0]), array([5.0, 6.0, 7.0, 8.0])]);
    let check = |values| oracle.check_scaled(&array(values), Value::Integer(1), None);
    check([19.0, 22.0, 43.0, 50.0]).unwrap();
    assert!(check([19.0, 43.0, 22.0, 50.0]).is_err());
    assert!(check([19.0, 22.0, 43.0, 50.001]).is_err());
    assert!(check([19.0, f32::NAN, 43.0, 50.0]).is_err());
}

#[test]
fn the_oracle_rejects_a_result_of_other_operands_in_every_dtype() {
    let mut rng = fastrand::Rng::with_seed(1);
    for &dtype in DType::ALL {
        let [a, b] = [0; 2].map(|_| Array::dense(&[9, 3], dtype, Fill::Random, &mut rng));
        let [x, y] = [&a, &b].map(|array| array.to(&Device::cpu()).unwrap());
        let oracle = Oracle::new("ik,jk->ij", &[a, b]);
        oracle.check(&einfold::contract("ik,jk->ij", &[&x, &y]).unwrap()).unwrap();
        assert!(oracle.check(&einfold::contract("ik,jk->ij", &[&y, &x]).unwrap()).is_err(), "{dtype}");
    }
}
