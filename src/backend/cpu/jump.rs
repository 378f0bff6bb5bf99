//! What the families that gather share: following positions to a row, and recognising the sums that need no packing.

use std::ops::{Add, Mul};

use smallvec::SmallVec;

use super::isa::Isa;
use super::kernel::KernelArgs;
use super::pack::{PackedLayout, Unpacker};
use super::prefetch::Prefetcher;
use super::tape::Buffers;
use super::tiling::{BlockShape, Offsets, TENSORS};
use crate::program::{Arg, Op, Step};
use crate::types::{Binary, DType, Reducer};

/// A [`Lookup`](crate::program::Lookup), with its stride in bytes.
#[derive(Clone, Copy)]
pub(super) struct Jump {
    /// The number of the input that has the positions.
    pub positions: usize,
    is_wide: bool,
    pub extent: usize,
    pub stride: isize,
}

pub(super) type Jumps = SmallVec<[Jump; 2]>;

impl Jump {
    /// Those of the tensor with this place in [`Step::accesses`].
    pub fn of(step: &Step, tensor: usize) -> Jumps {
        let size = |tensor: usize| step.accesses().nth(tensor).map_or(0, |access| access.dtype.size());
        let jumps = step.lookups_of(tensor).map(|lookup| Jump {
            positions: lookup.positions,
            is_wide: size(lookup.positions) == 8,
            extent: lookup.extent,
            stride: lookup.stride.wrapping_mul(size(tensor) as isize),
        });
        jumps.collect()
    }

    /// The position at `address`. A negative one comes out as greater than any extent.
    ///
    /// # Safety
    /// That is an element of the positions.
    #[inline(always)]
    pub unsafe fn read(&self, address: *const u8) -> usize {
        // SAFETY: as the caller vouches.
        let position =
            unsafe { if self.is_wide { address.cast::<u64>().read() } else { address.cast::<u32>().read().into() } };
        position.try_into().unwrap_or(usize::MAX)
    }
}

/// The bytes by which `jumps` move an element, unless one leaves its axis. `address(i)` is that of the position for jump `i`.
///
/// # Safety
/// As for [`Jump::read`].
#[inline(always)]
pub(super) unsafe fn displacement(jumps: &[Jump], address: impl Fn(usize, &Jump) -> *const u8) -> Option<isize> {
    jumps.iter().enumerate().try_fold(0, |sum, (at, jump)| {
        // SAFETY: as the caller vouches.
        let position = unsafe { jump.read(address(at, jump)) };
        (position < jump.extent).then(|| sum + position as isize * jump.stride)
    })
}

/// The rows of a block, which follow each other along one axis of every tensor.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    /// For each tensor, its first row and the bytes from one row to the next.
    rows: [(*mut u8, isize); TENSORS],
}

impl Walk {
    /// The bytes from one element to the next along `axis`, in each tensor.
    pub fn steps(step: &Step, axis: usize) -> Offsets {
        let mut steps = Offsets::default();
        for (bytes, access) in steps.iter_mut().zip(step.accesses()) {
            *bytes = access.strides[axis] * access.dtype.size() as isize;
        }
        steps
    }

    #[inline(always)]
    pub fn new(call: &KernelArgs<'_>, block: &Offsets, steps: &Offsets) -> Walk {
        Walk { rows: std::array::from_fn(|tensor| (call.at(tensor, block), steps[tensor])) }
    }

    /// The rows that lie so many bytes further on in each tensor.
    #[inline(always)]
    pub fn moved(mut self, bytes: &Offsets) -> Walk {
        self.rows.iter_mut().zip(bytes).for_each(|(row, &bytes)| row.0 = row.0.wrapping_offset(bytes));
        self
    }

    /// Where a row starts, before any jump.
    #[inline(always)]
    pub fn at(&self, tensor: usize, row: usize) -> *mut u8 {
        let (start, step) = self.rows[tensor % TENSORS];
        start.wrapping_offset(row as isize * step)
    }

    /// Where a row starts after its jumps; null if one leaves its axis.
    ///
    /// # Safety
    /// The block has that row.
    #[inline(always)]
    pub unsafe fn gathered(&self, (tensor, jumps): (usize, &[Jump]), row: usize) -> *const u8 {
        // SAFETY: the row exists, and so do its positions.
        let moved = unsafe { displacement(jumps, |_, jump| self.at(jump.positions, row)) };
        moved.map_or(std::ptr::null(), |bytes| self.at(tensor, row).wrapping_offset(bytes))
    }
}

/// Stores a block of sums through a step's epilogue.
pub(super) struct Finisher {
    unpacker: Unpacker,
    /// The places of the epilogue's inputs among the tensors. The output follows them.
    late: std::ops::Range<usize>,
}

impl Finisher {
    /// The sums of each variant of a block lie densely, in the order of its shape.
    pub fn new(isa: Isa, step: &Step, shapes: &[BlockShape]) -> Finisher {
        let layouts: Vec<_> = shapes.iter().map(|shape| PackedLayout::dense(&[shape])).collect();
        let late = step.inputs.len()..step.accesses().count() - 1;
        Finisher { unpacker: Unpacker::new(isa, step, step.compute, &layouts), late }
    }

    pub fn footprint(&self) -> usize {
        self.unpacker.footprint()
    }

    /// # Safety
    /// As for [`Unpacker::store`], for the block with these offsets and this variant.
    #[inline]
    pub unsafe fn store(
        &self,
        call: &KernelArgs<'_>,
        (block, variant): (&Offsets, usize),
        sums: *const u8,
        spares: Buffers,
    ) {
        let ends = (call.at(self.late.end, block), |input| call.at(self.late.start + input, block).cast_const());
        // SAFETY: as the caller vouches.
        unsafe { self.unpacker.store(variant, sums, ends, spares, call.scalars, &Prefetcher::default()) }
    }
}

/// The floats that families multiply and add where they are, with no packing.
pub(super) trait Real: Copy + Default + From<f32> + Add<Output = Self> + Mul<Output = Self> {}

impl Real for f32 {}
impl Real for f64 {}

/// The one or two inputs whose product a step sums, if they are [`Real`] and need no conversion.
pub(super) fn factors(step: &Step) -> Option<(usize, Option<usize>)> {
    let (first, second) = match *step.term.ops() {
        [] if !step.inputs.is_empty() => (0, None),
        [Op::Binary(Binary::Multiply, Arg::Operand(a), Arg::Operand(b))] => (a.into(), Some(b.into())),
        _ => return None,
    };
    let is_bare = |input: usize| step.inputs[input].is_plain() && step.inputs[input].access.dtype == step.compute;
    let is_real = matches!(step.compute, DType::F32 | DType::F64) && [first].into_iter().chain(second).all(is_bare);
    (is_real && step.reducer == Reducer::Sum).then_some((first, second))
}

/// Of those [`factors`], the input with rows that are contiguous along the last kept axis, and any with a weight for each
/// row. No other input varies along that axis.
pub(super) fn weighted_rows(step: &Step) -> Option<(usize, Option<usize>)> {
    let Some(last) = step.kept.checked_sub(1) else { return factors(step) };
    let across = |input: usize| step.inputs[input].access.strides[last];
    let (rows, weights) = match factors(step)? {
        (first, Some(second)) if across(first) != 1 => (second, Some(first)),
        factors => factors,
    };
    let is_apart = (0..step.inputs.len()).all(|input| across(input) == isize::from(input == rows));
    (is_apart && weights != Some(rows)).then_some((rows, weights))
}
