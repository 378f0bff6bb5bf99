//! Packs the blocks of an input that is gathered: row by row, each from where its positions say.

use smallvec::SmallVec;

use super::cache::LINE;
use super::isa::Isa;
use super::jump::{Jump, Jumps, displacement};
use super::pack::{PackedLayout, prologue};
use super::prefetch::prefetch;
use super::tape::{Buffers, Tape};
use crate::program::Step;
use crate::types::Scalar;

/// So many rows are found, and asked of the memory, before the first of them is copied.
const ROWS_AHEAD: usize = 32;
/// So many bytes at the start of a row are asked for. The hardware's prefetcher finds the rest.
const PREFETCHED_BYTES: usize = 512;

/// Elements of `size` bytes that lie `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub size: usize,
    pub len: usize,
    pub step: isize,
}

impl Row {
    /// Asks for the first lines of the row at `start`.
    #[inline(always)]
    pub fn prefetch(&self, start: *const u8) {
        let bytes = if self.step == self.size as isize { PREFETCHED_BYTES.min(self.len * self.size) } else { 1 };
        // A row need not start on a line, so it may end on one more.
        let (mut line, end) = (start.wrapping_sub(start.addr() % LINE), start.wrapping_add(bytes));
        while line < end {
            prefetch::<true>(line);
            line = line.wrapping_add(LINE);
        }
    }

    /// Copies `count` rows side by side to `to`. `start(i)` is where row `i` starts, or null for a row of zeros.
    ///
    /// # Safety
    /// The rows can be read, and `to` has room for them and overlaps none.
    #[inline(always)]
    pub unsafe fn copy(&self, to: *mut u8, count: usize, start: impl Fn(usize) -> *const u8) {
        let mut starts = [std::ptr::null(); ROWS_AHEAD];
        for first in (0..count).step_by(ROWS_AHEAD) {
            let starts = &mut starts[..ROWS_AHEAD.min(count - first)];
            for (row, own) in (first..).zip(starts.iter_mut()) {
                *own = start(row);
                self.prefetch(*own);
            }
            let copy = match self.size {
                1 => Row::copy_each::<1>,
                2 => Row::copy_each::<2>,
                4 => Row::copy_each::<4>,
                8 => Row::copy_each::<8>,
                _ => Row::copy_each::<16>,
            };
            // SAFETY: as the caller vouches.
            unsafe { copy(self, to.add(first * self.len * self.size), starts) };
        }
    }

    unsafe fn copy_each<const SIZE: usize>(&self, to: *mut u8, starts: &[*const u8]) {
        for (row, &from) in starts.iter().enumerate() {
            // SAFETY: as for `copy`. An array of bytes needs no alignment.
            unsafe {
                let (to, from) = (to.cast::<[u8; SIZE]>().add(row * self.len), from.cast::<[u8; SIZE]>());
                match (self.len, self.step) {
                    _ if from.is_null() => to.write_bytes(0, self.len),
                    (1, _) => to.write(from.read()),
                    (len, 0) => std::slice::from_raw_parts_mut(to, len).fill(from.read()),
                    (len, step) if step == SIZE as isize => to.copy_from_nonoverlapping(from, len),
                    (len, step) => {
                        (0..len).for_each(|at| to.add(at).write(from.byte_offset(at as isize * step).read()))
                    }
                }
            }
        }
    }
}

/// One variant of a block, as rows along which at most one position changes.
struct Rows {
    row: Row,
    /// The jump whose position changes along a row, and the bytes between those positions.
    moving: Option<(usize, isize)>,
    /// For each row, its bytes from the block's origin: in the input, and then in the positions of each jump.
    offsets: Vec<isize>,
}

impl Rows {
    /// `axes` has each axis of the block from the innermost: its extent, and its bytes in the input and in each positions.
    fn new(size: usize, jumps: usize, axes: impl Iterator<Item = (usize, Vec<isize>)>) -> Rows {
        let (mut len, mut steps, mut offsets) = (1, vec![0; 1 + jumps], vec![0; 1 + jumps]);
        for (extent, own) in axes.filter(|axis| axis.0 > 1) {
            let starts = len == 1 && own[1..].iter().filter(|&&stride| stride != 0).count() <= 1;
            let continues = own.iter().zip(&steps).all(|(stride, step)| *stride == step * len as isize);
            if offsets.len() == own.len() && (starts || continues) {
                (len, steps) = (len * extent, if starts { own } else { steps });
                continue;
            }
            let moved =
                |at: usize| offsets.iter().zip(own.iter().cycle()).map(move |(from, by)| from + at as isize * by);
            offsets = (0..extent).flat_map(moved).collect();
        }
        let moving = steps[1..].iter().copied().enumerate().find(|&(_, step)| step != 0);
        Rows { row: Row { size, len, step: steps[0] }, moving, offsets }
    }

    /// Copies the rows side by side to `to`, each element from its own position along the `moving` jump.
    ///
    /// # Safety
    /// `from` and `positions` are the block's origins in tensors that hold it, and `to` has room for it.
    unsafe fn pick<const SIZE: usize>(
        &self,
        (moving, step): (usize, isize),
        (jumps, positions): (&[Jump], &[*const u8]),
        from: *const u8,
        to: *mut u8,
    ) {
        let (Row { len, step: affine, .. }, jump) = (self.row, jumps[moving]);
        let mut still = Jumps::from_slice(jumps);
        still.remove(moving);
        for (row, offsets) in self.offsets.chunks_exact(1 + jumps.len()).enumerate() {
            let address = |at: usize| positions[at].wrapping_offset(offsets[1 + at]);
            // SAFETY: as the caller vouches. An element is read only if every position is inside its axis.
            unsafe {
                let to = std::slice::from_raw_parts_mut(to.cast::<[u8; SIZE]>().add(row * len), len);
                let moved = displacement(&still, |at, _| address(at + usize::from(at >= moving)));
                let Some(moved) = moved else {
                    to.fill([0; SIZE]);
                    continue;
                };
                let (mut from, mut positions) = (from.wrapping_offset(offsets[0] + moved), address(moving));
                for element in to {
                    let position = jump.read(positions);
                    *element = match position < jump.extent {
                        true => from.wrapping_offset(position as isize * jump.stride).cast::<[u8; SIZE]>().read(),
                        false => [0; SIZE],
                    };
                    (from, positions) = (from.wrapping_offset(affine), positions.wrapping_offset(step));
                }
            }
        }
    }
}

pub(super) struct Gatherer {
    input: usize,
    jumps: Jumps,
    variants: Vec<Rows>,
    tape: Tape,
}

impl Gatherer {
    /// `None` if the input is not gathered. The layouts are dense.
    pub fn new(isa: Isa, step: &Step, input: usize, layouts: &[PackedLayout]) -> Option<Gatherer> {
        let jumps = Some(Jump::of(step, input)).filter(|jumps| !jumps.is_empty())?;
        let strides = |axis: usize| -> Vec<isize> {
            let tensors = [input].into_iter().chain(jumps.iter().map(|jump| jump.positions));
            tensors.map(|at| &step.inputs[at].access).map(|it| it.strides[axis] * it.dtype.size() as isize).collect()
        };
        let rows = |layout: &PackedLayout| {
            let axes = layout.axes.iter().map(|&(axis, extent, _)| (extent, strides(axis)));
            Rows::new(step.inputs[input].access.dtype.size(), jumps.len(), axes)
        };
        let (variants, tape) = (layouts.iter().map(rows).collect(), prologue(isa, &step.inputs[input], step.compute));
        Some(Gatherer { input, jumps, variants, tape })
    }

    pub fn footprint(&self) -> usize {
        size_of_val(self)
            + self.variants.iter().map(|rows| size_of_val(rows) + size_of_val(&rows.offsets[..])).sum::<usize>()
    }

    /// As [`Packer::load`](super::pack::Packer::load), where `origin(i)` is that of the block in input `i`.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn load(
        &self,
        variant: usize,
        origin: impl Fn(usize) -> *const u8,
        (buffer, spares): (*mut u8, Buffers),
        scalars: &[Scalar],
    ) -> *const u8 {
        let (rows @ Rows { row, offsets, .. }, record) = (&self.variants[variant], 1 + self.jumps.len());
        let (to, count) = (if self.tape.is_empty() { buffer } else { spares.at(0) }, offsets.len() / record);
        let (from, positions): (_, SmallVec<[_; 2]>) =
            (origin(self.input), self.jumps.iter().map(|jump| origin(jump.positions)).collect());
        let (jumps, positions) = (&self.jumps[..], &positions[..]);
        // SAFETY: as the caller vouches. The offsets stay inside the block, and a jump inside its axis.
        unsafe {
            if let Some(moving) = rows.moving {
                let pick = match row.size {
                    1 => Rows::pick::<1>,
                    2 => Rows::pick::<2>,
                    4 => Rows::pick::<4>,
                    8 => Rows::pick::<8>,
                    _ => Rows::pick::<16>,
                };
                pick(rows, moving, (jumps, positions), from, to);
            } else {
                row.copy(to, count, |at| {
                    let offsets = &offsets[at * record..][..record];
                    let moved = displacement(jumps, |jump, _| positions[jump].wrapping_offset(offsets[1 + jump]));
                    moved.map_or(std::ptr::null(), |bytes| from.wrapping_offset(offsets[0] + bytes))
                });
            }
            self.tape.run(to, (spares, count * row.len), Some(buffer), scalars, |_, _, _| to)
        }
    }
}
