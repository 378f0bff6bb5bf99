//! Prefix sums over the threads of a block.

use super::THREADS;
use crate::backend::gpu::Limits;
use crate::backend::gpu::kernel::{Builder, Expr};
use crate::types::DType;

/// Without subgroups, so many threads add up each other's numbers in workgroup memory.
const TEAM: usize = 16;

/// The sum of `value` over the threads before this one, and over all. `dtype` holds those. It has a barrier.
pub(super) fn scan<'b>(b: &'b Builder, limits: &Limits, dtype: DType, value: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
    let width = limits.subgroup.unwrap_or(TEAM);
    let ((team, lane), mut before, mut total) = (b.thread().div_rem(width), b.index(0), value);
    let add_up = |own: Expr<'b>, count: usize, get: &dyn Fn(usize) -> Expr<'b>| {
        (0..count).fold((b.index(0), b.index(0)), |(before, total), at| {
            let number = get(at);
            (before + b.index(at).lt(own).select(number, 0), total + number)
        })
    };
    if limits.subgroup.is_some() {
        for mask in (0..width.ilog2()).map(|round| 1usize << round) {
            let other = total.shuffle_xor(mask);
            (before, total) = (before + (lane & mask).equals(mask).select(other, 0), total + other);
        }
    } else {
        let values = b.workgroup(dtype, THREADS);
        values.set_index(b.thread(), value);
        b.barrier();
        (before, total) = add_up(lane, width, &|at| values.get_index(team * width + at));
    }
    let totals = b.workgroup(dtype, THREADS / width);
    b.when(lane.equals(0), || totals.set_index(team, total));
    b.barrier();
    let (earlier, all) = add_up(team, THREADS / width, &|at| totals.get_index(at));
    (before + earlier, all)
}
