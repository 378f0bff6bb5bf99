//! The ways in which a tensor's layout slows a tile kernel, for its rough price.

use crate::backend::cuda::pack;
use crate::backend::cuda::tile::Math;
use crate::backend::gpu::schedule::leaders;
use crate::backend::gpu::timing::SECTOR;
use crate::program::{ALIGNMENT, Access, Role, Step};

/// What a tensor's layout costs a tile kernel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flaw {
    None,
    /// It is contiguous along the batch, so a tile holds many small matrices.
    Interleaved,
    /// Its 16-bit rows do not start on vectors.
    Misaligned,
    /// The other input is contiguous along another reduced axis.
    Crossed,
    /// Its rows are short, or leave much of the sum's blocks empty.
    Fragmented,
    /// It is the result of a sum shorter than one instruction, and its rows start inside sectors. On an H200 tiles stored
    /// such a result at 1.8 TB/s.
    Straddling,
    /// Its bytes are widened in shared memory, which keeps TMA out.
    Widened,
}

impl Flaw {
    /// What the flaw leaves of the arithmetic's rate, and of the speed at which the flawed tensor moves.
    pub fn effect(self, is_half: bool) -> [f64; 2] {
        match (self, is_half) {
            (Flaw::None, _) => [1.0, 1.0],
            (Flaw::Interleaved, true) => [0.12, 0.45],
            (Flaw::Interleaved, false) => [0.5, 0.8],
            (Flaw::Misaligned, _) => [0.45, 0.8],
            (Flaw::Crossed, true) => [0.15, 0.45],
            (Flaw::Crossed, false) => [0.6, 0.8],
            (Flaw::Fragmented, true) => [0.6, 0.85],
            (Flaw::Fragmented, false) => [0.85, 0.95],
            (Flaw::Straddling, _) => [1.0, 0.45],
            (Flaw::Widened, _) => [0.55, 0.7],
        }
    }
}

/// `padding` is the ratio of the sum's positions to its terms.
pub(super) fn flaws(step: &Step, padding: f64) -> [Flaw; 3] {
    const MUCH_PADDING: f64 = 1.1;
    let is_padded = padding > MUCH_PADDING && step.extents.len() > step.kept + 1;
    let crossed = leaders(step)[1].map(|(access, _)| access);
    [&step.inputs[0].access, &step.inputs[1].access, &step.output].map(|access: &Access| {
        let Some(axis) = pack::fastest_axis(access) else { return Flaw::None };
        let others = access.strides.iter().enumerate().filter(|&(other, _)| other != axis);
        let pitches = others.fold(0, |bits, (_, stride)| bits | stride.unsigned_abs());
        let is_input = !std::ptr::eq(access, &step.output);
        if step.role(axis) == Role::Batch {
            Flaw::Interleaved
        } else if crossed.is_some_and(|crossed| std::ptr::eq(crossed, access)) {
            Flaw::Crossed
        } else if is_input && access.dtype.is_byte() && (access.strides[axis] != 1 || pitches % 4 != 0) {
            // Bytes that no asynchronous copy can take pass through registers, as those of a crossed input do.
            Flaw::Crossed
        } else if is_input && access.dtype.size() == 2 && (access.strides[axis] != 1 || pitches % (ALIGNMENT / 2) != 0)
        {
            Flaw::Misaligned
        } else if is_input && (is_padded || step.extents[axis] * access.dtype.size() < SECTOR) {
            Flaw::Fragmented
        } else if !is_input
            && step.terms() < Math::Double.depth()
            && !(pitches * access.dtype.size()).is_multiple_of(SECTOR)
        {
            Flaw::Straddling
        } else if is_input && access.dtype.is_byte() {
            Flaw::Widened
        } else {
            Flaw::None
        }
    })
}
