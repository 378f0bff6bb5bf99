//! A small input whose layout scatters a tile's loads, copied first into the layout that the tiles want.
//!
//! Every row of tiles loads that input again, so the copy repays its launch many times. It changes no bit.

use smallvec::SmallVec;

use crate::backend::gpu::registers::fastest_first;
use crate::backend::gpu::schedule::bytes;
use crate::backend::gpu::timing::SECTOR;
use crate::backend::gpu::{Limits, Schedule};
use crate::program::{Access, Input, Place, Role, Step};
use crate::types::Strides;

/// An input is only copied if that takes at most this share of the product's time.
const MOST_SHARE: f64 = 0.12;

/// The input that may be worth copying before a product that takes about `seconds`: the smaller, unless it is
/// contiguous for a sector or more along its own axes, or along the same reduced axis as the larger.
pub(in crate::backend::gpu) fn scattered_input(step: &Step, seconds: f64, limits: &Limits) -> Option<usize> {
    let smaller = usize::from(bytes(step, &step.inputs[1].access) < bytes(step, &step.inputs[0].access));
    let [own, other] = [smaller, 1 - smaller].map(|input| &step.inputs[input].access);
    let &axis = fastest_first(&own.strides).first()?;
    let is_along = match step.role(axis) {
        Role::Batch => false,
        Role::Summed => {
            fastest_first(&other.strides).into_iter().find(|&it| step.role(it) == Role::Summed) == Some(axis)
        }
        role => step.axes(role).next_back() == Some(axis),
    };
    let is_dense = is_along && own.strides[axis] == 1 && step.extents[axis] * own.dtype.size() >= SECTOR;
    let copying = limits.launch_seconds + 2.0 * bytes(step, own) as f64 / limits.bandwidth;
    (!is_dense && own.dtype == step.compute && copying <= MOST_SHARE * seconds).then_some(smaller)
}

/// The step that copies `input` to `place`, and the product that reads it there: with its own axes fastest, as the
/// result has them, and then the reduced ones in the order of `schedule`.
pub(in crate::backend::gpu) fn copied(step: &Step, input: usize, schedule: &Schedule, place: Place) -> (Step, Step) {
    let old = &step.inputs[input].access;
    let own = step.axes([Role::Left, Role::Right][input]).rev();
    let axes = own.chain(schedule.spans.iter().map(|span| span.axis)).chain(step.axes(Role::Batch).rev());
    let (mut strides, mut next) = (Strides::from_elem(0, step.extents.len()), 1);
    for axis in axes.filter(|&axis| old.strides[axis] != 0) {
        (strides[axis], next) = (next, next * step.extents[axis] as isize);
    }
    let new = Access { place, dtype: old.dtype, strides, aligned: true };
    let extents = step.extents.iter().zip(&old.strides).map(|(&extent, &stride)| if stride == 0 { 1 } else { extent });
    let extents: SmallVec<_> = extents.collect();
    let copy = Step::new(extents, step.extents.len(), [Input::plain(old.clone())], new.clone()).canonical(0);
    let mut product = step.clone();
    product.inputs[input].access = new;
    (copy, product)
}
