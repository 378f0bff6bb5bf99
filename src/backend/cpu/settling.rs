//! Ends a sum of bools early. Its first true term settles it, so a block whose results are all true needs no more terms.

use std::slice;

use super::tiling::Tiling;
use crate::program::{Access, Step};
use crate::types::{DType, Reducer};

/// A shortened block has at least so many terms for each result: two cache lines of bools.
const FEWEST_TERMS: usize = 128;

#[cfg(test)]
thread_local! {
    /// Whether this thread has found a settled block.
    pub(super) static HAS_SETTLED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether a true term settles the step's sums. A gather goes on regardless, since a later position may be bad.
pub(super) fn settles(step: &Step) -> bool {
    step.compute == DType::Bool && matches!(step.reducer, Reducer::Sum | Reducer::Max) && step.lookups.is_empty()
}

/// Trades a block's terms for results, so that it settles before it has read whole rows of the `largest` input.
pub(super) fn shorten(kept: &mut Tiling, summed: &mut Tiling, largest: &Access) {
    let volume = kept.volume() * summed.volume();
    let terms = FEWEST_TERMS.max(volume / kept.total());
    // Rows that are barely longer would be cut for little gain.
    if summed.volume() > 2 * terms {
        summed.cuts.iter_mut().for_each(|cut| cut.block = 1);
        summed.sort_by(largest);
        summed.fill(terms, 1);
        kept.fill(volume / summed.volume(), 1);
    }
}

/// Whether no element is zero.
///
/// # Safety
/// `sums` holds `len` elements.
#[inline]
pub(super) unsafe fn is_settled<T: Copy + Default + PartialEq>(sums: *const T, len: usize) -> bool {
    /// The elements of a chunk are compared as vectors, with no branch between them.
    const CHUNK: usize = 64;
    // SAFETY: as the caller vouches.
    let mut chunks = unsafe { slice::from_raw_parts(sums, len) }.chunks(CHUNK);
    let is_settled = chunks.all(|chunk| chunk.iter().fold(true, |all, &sum| all & (sum != T::default())));
    #[cfg(test)]
    HAS_SETTLED.set(HAS_SETTLED.get() || is_settled);
    is_settled
}
