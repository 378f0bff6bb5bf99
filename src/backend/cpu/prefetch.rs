//! Asks for the next block's cache lines, a few at a time, while the current block is worked on.
//!
//! The hardware's prefetcher follows a few long runs, and rests while a kernel works within the cache. A block is many
//! short runs, so without this, memory and arithmetic would take turns.

use std::cell::Cell;

use smallvec::SmallVec;

use super::cache::{LINE, l2_panel_bytes};
use super::tiling::{TENSORS, run_length};
use crate::program::{Access, Place, Step};

/// A tensor smaller than this is taken to be in the cache.
const FAR_BYTES: usize = 1 << 20;
/// The bytes that a loop reads between asking for a line and using it: the memory's latency times its bandwidth, and a margin.
pub(super) const LEAD_BYTES: usize = 3 << 10;
/// The most lines in a row of a pattern. With about the root of [`most_lines`], both of its tables stay short.
const ROW_LINES: usize = 96;
/// The hardware's prefetcher follows runs of this many bytes, half a page, well enough.
const FOLLOWED_BYTES: usize = 2048;
/// Rates count the lines for this many cycles.
const RATE_CYCLES: usize = 1024;
/// The lines are spread over a sixth fewer cycles than the model expects, which makes up for its errors.
const HASTY_CYCLES: usize = 1200;

/// The lines of one tensor's block: those at each of `lines` from each of `rows`, in bytes.
pub(super) struct Pattern {
    /// The tensor's place among those of a call.
    tensor: usize,
    rows: Vec<isize>,
    lines: Vec<isize>,
}

/// More lines than these would push the current block out of the L2 cache.
fn most_lines() -> usize {
    l2_panel_bytes() / LINE
}

/// Whether a tensor comes from beyond the core's own caches.
pub(super) fn is_far(step: &Step, access: &Access) -> bool {
    !matches!(access.place, Place::Local(_)) && step.elements(access) >= FAR_BYTES / access.dtype.size()
}

/// Whether a block is one long run of elements with even gaps, as a strided vector's is. The hardware follows that too, and
/// asking for its lines as well took a tenth longer on a Xeon.
pub(super) fn is_spaced_run(shape: &[(usize, usize)], access: &Access) -> bool {
    /// The bytes from one element to the next, past which a page has too few of them to follow.
    const WIDEST_SPACING: usize = 512;
    let size = access.dtype.size();
    let mut axes = shape.iter().filter(|&&(axis, _)| access.strides[axis] != 0);
    let (Some(&(axis, extent)), None) = (axes.next(), axes.next()) else { return false };
    let spacing = access.strides[axis].unsigned_abs() * size;
    (size + 1..=WIDEST_SPACING).contains(&spacing) && extent * spacing >= FOLLOWED_BYTES
}

/// `offsets` once for each of `shifts`, with that added.
fn repeated(offsets: &[isize], shifts: impl Iterator<Item = isize>) -> Vec<isize> {
    shifts.flat_map(|shift| offsets.iter().map(move |offset| offset.wrapping_add(shift))).collect()
}

impl Pattern {
    /// The lines of a block of `access`. `None` if asking for them would not pay.
    pub fn new(step: &Step, tensor: usize, access: &Access, shape: &[(usize, usize)]) -> Option<Pattern> {
        let size = access.dtype.size();
        if !is_far(step, access) {
            return None;
        }
        let mut axes: SmallVec<[(isize, usize); 8]> =
            shape.iter().map(|&(axis, extent)| (access.strides[axis] * size as isize, extent)).collect();
        axes.retain(|&mut (stride, _)| stride != 0);
        axes.sort_by_key(|(stride, _)| stride.unsigned_abs());
        // The axes that leave no line out form one run.
        let (mut start, mut run) = (0, size);
        while let Some(&(stride, extent)) = axes.first().filter(|(stride, _)| stride.unsigned_abs() < run + LINE) {
            start += stride.min(0) * (extent as isize - 1);
            run += stride.unsigned_abs() * (extent - 1);
            axes.remove(0);
        }
        // A run need not start on a line, so its last element may lie on one more.
        let last = (run > size && !(run - size).is_multiple_of(LINE)).then_some(run - size);
        let along = run.div_ceil(LINE) + usize::from(last.is_some());
        if axes.iter().fold(along, |count, &(_, extent)| count.saturating_mul(extent)) > most_lines() {
            return None;
        }
        let (mut rows, mut lines) = (vec![start], vec![0]);
        if along <= ROW_LINES {
            lines = (0..run).step_by(LINE).chain(last).map(|offset| offset as isize).collect();
        } else {
            axes.insert(0, (LINE as isize, along));
        }
        for (stride, extent) in axes {
            // An axis that a row cannot hold is cut into even pieces, of which the last overlaps the one before.
            let pieces = if rows.len() > 1 { extent } else { extent.div_ceil(ROW_LINES / lines.len()) };
            let each = extent.div_ceil(pieces);
            lines = repeated(&lines, (0..each).map(|at| at as isize * stride));
            rows = repeated(&rows, (0..pieces).map(|piece| (piece * each).min(extent - each) as isize * stride));
        }
        Some(Pattern { tensor, rows, lines })
    }

    /// The patterns of those of the first `tensors` tensors of `step` whose runs are too short for the hardware.
    pub fn of_scattered(step: &Step, tensors: usize, shape: &[(usize, usize)]) -> Vec<Pattern> {
        let is_scattered = |access: &Access| run_length(shape, access) * access.dtype.size() < FOLLOWED_BYTES;
        let wanted = step.accesses().enumerate().take(tensors).filter(|(_, access)| is_scattered(access));
        wanted.filter_map(|(tensor, access)| Pattern::new(step, tensor, access, shape)).collect()
    }

    pub fn len(&self) -> usize {
        self.rows.len() * self.lines.len()
    }

    /// The bytes that `patterns` hold.
    pub fn footprint(patterns: &[Pattern]) -> usize {
        let tables = patterns.iter().map(|pattern| pattern.rows.capacity() + pattern.lines.capacity());
        size_of_val(patterns) + tables.sum::<usize>() * size_of::<isize>()
    }
}

/// The lines that one thread has still to ask for.
#[derive(Default)]
pub(super) struct Prefetcher<'a> {
    /// What is left of the current row, and the address that it counts from.
    lines: Cell<&'a [isize]>,
    start: Cell<*const u8>,
    /// The patterns that have rows left, and the next row of the first.
    patterns: Cell<&'a [Pattern]>,
    row: Cell<usize>,
    origins: [Cell<*const u8>; TENSORS],
    /// One more than the lines for each [`RATE_CYCLES`] of work, or 0 if no line is left.
    rate: Cell<usize>,
}

impl<'a> Prefetcher<'a> {
    /// Spreads the lines of `patterns` over the next `cycles` of work. `origin` gives the block of each tensor.
    #[inline]
    pub fn aim(&self, patterns: &'a [Pattern], origin: impl Fn(usize) -> *const u8, cycles: usize) {
        patterns.iter().for_each(|pattern| self.origins[pattern.tensor].set(origin(pattern.tensor)));
        self.patterns.set(patterns);
        self.row.set(0);
        self.lines.set(&[]);
        let lines: usize = patterns.iter().map(Pattern::len).sum();
        self.rate.set(if lines == 0 { 0 } else { 1 + lines * HASTY_CYCLES / cycles.max(1) });
    }

    /// How many lines to ask for before each piece of work that takes `cycles`.
    #[inline(always)]
    pub fn quota(&self, cycles: usize) -> usize {
        self.rate.get().checked_sub(1).map_or(0, |rate| rate.wrapping_mul(cycles) / RATE_CYCLES + 1)
    }

    /// Asks for the next `quota` lines.
    #[inline(always)]
    pub fn issue(&self, quota: usize) {
        if quota > 0 {
            match self.lines.get().split_at_checked(quota) {
                Some((now, later)) => self.advance(now, later),
                None if self.rate.get() > 0 => self.issue_across_rows(quota),
                None => {}
            }
        }
    }

    /// As [`Prefetcher::issue`], with no call, which would move a tile's sums out of their registers.
    #[inline(always)]
    pub fn issue_inline(&self, mut quota: usize) {
        while quota > 0 {
            let (now, later) = self.lines.get().split_at(quota.min(self.lines.get().len()));
            self.advance(now, later);
            quota -= now.len();
            if quota == 0 {
                return;
            }
            let Some((pattern, others)) = self.patterns.get().split_first() else { return self.rate.set(0) };
            let row = self.row.get();
            let offset = pattern.rows.get(row).copied().unwrap_or(0);
            self.start.set(self.origins[pattern.tensor % TENSORS].get().wrapping_offset(offset));
            self.lines.set(&pattern.lines);
            self.row.set(row + 1);
            if row + 1 >= pattern.rows.len() {
                self.row.set(0);
                self.patterns.set(others);
            }
        }
    }

    #[inline(always)]
    fn advance(&self, now: &[isize], later: &'a [isize]) {
        let start = self.start.get();
        self.lines.set(later);
        for &line in now {
            prefetch::<false>(start.wrapping_offset(line));
        }
    }

    #[cold]
    #[inline(never)]
    fn issue_across_rows(&self, quota: usize) {
        self.issue_inline(quota);
    }
}

/// Asks for a line in the L1 cache if `NEAR`, else in the second.
#[inline(always)]
pub(super) fn prefetch<const NEAR: bool>(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAR { _mm_prefetch::<_MM_HINT_T0>(_address.cast()) } else { _mm_prefetch::<_MM_HINT_T1>(_address.cast()) }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        if NEAR {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::program::Input;
    use crate::types::DType;

    #[test]
    fn only_one_long_axis_with_small_gaps_is_a_spaced_run() {
        let is_spaced = |strides: [isize; 2], extent: usize| {
            let access =
                Access { place: Place::Argument(0), dtype: DType::F64, strides: strides[..].into(), aligned: true };
            is_spaced_run(&[(0, extent), (1, 4)], &access)
        };
        assert!(is_spaced([2, 0], 1000) && is_spaced([-16, 0], 1000));
        for (strides, extent) in [([1, 0], 1000), ([2, 0], 50), ([1000, 0], 1000), ([2, 5000], 1000)] {
            assert!(!is_spaced(strides, extent), "{strides:?}");
        }
    }

    #[test]
    fn a_pattern_names_every_line_of_its_block_and_no_other() {
        let strides = [1 << 20, -(1 << 14), 1][..].into();
        let access = Access { place: Place::Argument(0), dtype: DType::F64, strides, aligned: true };
        let step = Step::new([64, 64, 1 << 13][..].into(), 3, [Input::plain(access.clone())], access.clone());
        for extents in [[3, 5, 16], [7, 61, 24], [1, 3, 4000], [61, 40, 1]] {
            let pattern = Pattern::new(&step, 0, &access, &[0, 1, 2].map(|axis| (axis, extents[axis]))).unwrap();
            let offsets = (0..3).fold(vec![0], |offsets, axis| {
                repeated(&offsets, (0..extents[axis] as isize).map(|at| 8 * at * access.strides[axis]))
            });
            let lines = |offsets: Vec<isize>| offsets.iter().map(|offset| offset >> 6).collect::<BTreeSet<_>>();
            let (want, got) = (lines(offsets), lines(repeated(&pattern.lines, pattern.rows.iter().copied())));
            // A long run is followed by the line that it would reach if it did not start on one.
            let spare = if extents[2] > 8 * ROW_LINES { extents[0] * extents[1] } else { 0 };
            assert!(got.is_superset(&want) && got.len() == want.len() + spare, "{extents:?}");
            assert!(pattern.rows.len() + pattern.lines.len() < 200);
        }
    }
}
