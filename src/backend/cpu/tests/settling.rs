//! Sums of bools, which end once their results are true.

use super::*;
use crate::backend::cpu::settling::HAS_SETTLED;

/// Checks `out[i, j] = any[k](a[i, k] and b[j, k])` by every plan, where `a(i, k)` and `b(j, k)` give the bytes. Returns
/// for each plan whether it found a settled block.
fn check([m, n, k]: [usize; 3], a: impl Fn(usize, usize) -> u8, b: impl Fn(usize, usize) -> u8) -> Vec<bool> {
    let strides: [&[isize]; 3] = [&[k as isize, 0, 1], &[0, k as isize, 1], &[n as isize, 1, 0]];
    let step = product(DType::Bool, &[m, n, k], 2, &strides).canonical(0);
    let [a, b]: [Vec<u8>; 2] =
        [(0..m * k).map(|at| a(at / k, at % k)).collect(), (0..n * k).map(|at| b(at / k, at % k)).collect()];
    let any = |at: usize| a[at / n * k..][..k].iter().zip(&b[at % n * k..]).any(|(&x, &y)| x != 0 && y != 0);
    let want: Vec<u8> = (0..m * n).map(|at| any(at).into()).collect();
    let (arguments, mut settled) = ([a, b, vec![7; m * n]].map(|bytes| (bytes, 0)), Vec::new());
    for isa in Isa::available() {
        let mut run = |kernel: Box<dyn kernel::Kernel>, cost: cost::Cost| {
            HAS_SETTLED.set(false);
            assert!(run_kernel(&*kernel, cost, &step, &arguments) == want, "{isa:?} by {cost:?}: {step:?}");
            settled.push(HAS_SETTLED.get());
        };
        let reduce = map_reduce::Plan::new(isa, &step);
        run(reduce.compile(isa, &step, 1), reduce.cost);
        product::all(isa, &step, &mut |plan| run(plan.compile(isa, &step, 1), plan.cost));
    }
    settled
}

#[test]
fn a_sum_ends_early_only_where_every_result_is_true() {
    for [m, n, k] in [[1, 1, 300_000], [200, 1, 1500], [70, 40, 1100], [5, 17, 30_000]] {
        // Any byte but 0 is true, though 2 and 4 have no bit in common.
        let dense = check([m, n, k], |_, _| 2, |_, _| 4);
        assert!(dense[0] && (n == 1 || dense[1..].contains(&true)), "{m}×{n}×{k}: {dense:?}");
        assert!(!check([m, n, k], |_, term| term as u8 % 2, |_, term| 1 - term as u8 % 2).contains(&true));
        // One row has only its last term, and another has none.
        check([m, n, k], |row, term| u8::from(row != 1 && (row != m / 2 || term == k - 1)), |_, _| 1);
        // Each row has a single term, at a place of its own.
        check([m, n, k], |row, term| u8::from(term == (row * 7919 + 5000) % k), |_, _| 1);
    }
}

#[test]
fn a_sum_that_its_first_term_settles_is_1() {
    let (width, isa) = (20_000, Isa::best());
    let step = product(DType::Bool, &[width, 3], 1, &[&[1, width as isize], &[1, 0]]);
    let (plan, arguments) = (map_reduce::Plan::new(isa, &step), [(vec![2; 3 * width], 0), (vec![7; width], 0)]);
    assert!(run_kernel(&*plan.compile(isa, &step, 1), plan.cost, &step, &arguments) == vec![1; width]);
}
