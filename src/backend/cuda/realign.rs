//! Aligned stand-ins for tensors that do not start on a vector, so that no address changes a sum.
//!
//! Every quote is made as if all tensors were aligned. Most kernels follow its schedule at any address. But the 8-bit
//! instructions and the loaders that pad, pick or scale need aligned factors, and cuBLASLt picks another algorithm without
//! them. Those get copies with the same strides, which lie after the rest of the quote's workspace.

use std::cell::LazyCell;

use smallvec::SmallVec;

use super::hardware::Hardware;
use super::pack::Packed;
use super::quote::{Engine, Quote};
use super::tile::{self, Math};
use crate::program::{Access, Input, Place, Step};
use crate::types::{DType, Layout};

/// The tensors that need a stand-in, as places in [`Step::accesses`].
fn shifted(step: &Step, engine: &Engine, hardware: &Hardware) -> SmallVec<[usize; 4]> {
    let lacks_math = LazyCell::new(|| tile::math(step, hardware).is_none());
    let needs = |tensor: usize, access: &Access| match engine {
        Engine::Library { copies, .. } => !copies[tensor.min(2)],
        Engine::Tensor { copies, math: Math::Bytes, .. } => tensor < 2 && !copies[tensor],
        Engine::Tensor { .. } if step.as_product().is_none() => {
            let gives_positions = step.lookups.iter().any(|lookup| lookup.positions == tensor);
            let is_narrow_factor = tensor < step.inputs.len() && !gives_positions && access.dtype.size() <= 2;
            is_narrow_factor && *lacks_math
        }
        _ => false,
    };
    step.accesses().enumerate().filter(|&(at, access)| !access.aligned && needs(at, access)).map(|it| it.0).collect()
}

/// All that the step may touch of a tensor, with each element once. `None` if its axes overlap in an irregular way.
fn footprint(step: &Step, tensor: usize, access: &Access) -> Option<Layout> {
    let looked_up = step.lookups_of(tensor).map(|lookup| (lookup.extent, lookup.stride));
    let mut axes: Vec<_> = step.extents.iter().copied().zip(access.strides.iter().copied()).chain(looked_up).collect();
    axes.retain(|&(extent, stride)| extent > 1 && stride != 0);
    axes.sort_by_key(|axis| axis.1.unsigned_abs());
    let (mut apart, mut span) = (Vec::<(usize, isize)>::new(), 1usize);
    for (extent, stride) in axes {
        match apart.last_mut().filter(|_| stride.unsigned_abs() < span) {
            // Windows slide along an axis, and make it longer.
            Some((length, pitch)) if stride % *pitch == 0 => {
                *length += (extent - 1) * usize::try_from(stride / *pitch).ok()?;
            }
            Some(_) => return None,
            None => apart.push((extent, stride)),
        }
        span = span.checked_add((extent - 1).checked_mul(stride.unsigned_abs())?)?;
    }
    let (shape, strides) = apart.into_iter().unzip();
    Some(Layout { shape, strides })
}

/// The stand-in for one of [`Step::accesses`]. `origin` counts bytes from the start of all of them.
struct StandIn {
    tensor: usize,
    layout: Layout,
    origin: usize,
}

/// The stand-ins that `step` needs on `engine`, and their bytes. `None` if there can be none.
fn arrange(step: &Step, engine: &Engine, hardware: &Hardware) -> Option<(Vec<StandIn>, usize)> {
    let (tensors, mut all, mut bytes) = (shifted(step, engine, hardware), Vec::new(), 0usize);
    for (tensor, access) in step.accesses().enumerate().filter(|it| tensors.contains(&it.0)) {
        let (layout, size) = (footprint(step, tensor, access)?, access.dtype.size());
        let (before, after) = layout.reach()?;
        let origin = bytes.checked_add(before.checked_mul(size)?.checked_next_multiple_of(256)?)?;
        bytes = after.checked_add(1)?.checked_mul(size)?.checked_add(origin)?.checked_next_multiple_of(256)?;
        all.push(StandIn { tensor, layout, origin });
    }
    Some((all, bytes))
}

/// A quote of the aligned step, with the room for the stand-ins that `step` needs. `None` if there can be none.
pub(super) fn with_room(step: &Step, mut quote: Quote, hardware: &Hardware) -> Option<Quote> {
    let (all, bytes) = arrange(step, &quote.engine, hardware)?;
    if !all.is_empty() {
        quote.estimate.workspace = quote.estimate.workspace.checked_next_multiple_of(256)?.checked_add(bytes)?;
    }
    Some(quote)
}

/// `step` on its stand-ins, with the copies to and from them, if a quote from [`with_room`] has any. The result's `bytes`
/// are where they start.
pub(super) fn stand_ins(step: &Step, quote: &Quote, hardware: &Hardware) -> Option<Packed> {
    let (all, bytes) = arrange(step, &quote.engine, hardware).filter(|(all, _)| !all.is_empty())?;
    let start = quote.estimate.workspace.checked_sub(bytes)?;
    let mut packed = Packed { before: SmallVec::new(), product: step.clone(), after: None, bytes: start };
    for StandIn { tensor, layout: Layout { shape, strides }, origin } in all {
        let access = packed.product.accesses_mut().nth(tensor)?;
        let dtype = if access.dtype.size() == 1 { DType::U8 } else { access.dtype };
        let old = Access { dtype, strides, ..*access };
        (access.place, access.aligned) = (Place::Workspace(start + origin), true);
        let new = Access { place: access.place, aligned: true, ..old.clone() };
        let copy = |from, to| Step::new(shape.clone(), shape.len(), [Input::plain(from)], to).canonical(0);
        match tensor == step.loads().count() {
            true => packed.after = Some(copy(new, old)),
            false => packed.before.push(copy(old, new)),
        }
    }
    Some(packed)
}
