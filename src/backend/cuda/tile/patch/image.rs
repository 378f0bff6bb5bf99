//! How a tensor's box lies in shared memory: in the order of device memory, as *pieces* that are dense in both.
//!
//! Each stride of an image equals the tensor's modulo a vector. So every piece starts as far into a vector as it does
//! in device memory, and is copied as aligned vectors with no shift.

use super::problem::{MOST_AXES, PerAxis, Problem, Tensor};
use crate::backend::gpu::timing::{LINE, SECTOR};
use crate::program::ALIGNMENT;

/// Unless a search says otherwise, a piece ends where its bytes are a multiple of this. Longer ones would put its rows
/// in the same banks.
const CONFLICTING_BYTES: usize = 64;

/// From this length on, a misaligned piece's vectors are dealt to the threads from the start of a sector, so that no
/// two warps share one.
const LONG_PIECE_BYTES: usize = 256;

/// The stretches of a box that are contiguous in device memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Run {
    /// How many of the tensor's fastest axes it spans. All but the last are whole.
    pub axes: usize,
    pub bytes: usize,
    /// The power of two, up to a line, that divides the offset of each in bytes.
    pub alignment: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Image {
    /// The longest run, and the part of it that is a piece.
    pub run: Run,
    pub piece: Run,
    pub pieces: usize,
    /// In elements.
    pub strides: PerAxis,
    pub bytes: usize,
}

/// For each of a tensor's axes, in its order, the vectors that are added to the stride against bank conflicts.
pub(super) type Gaps = [u8; MOST_AXES];

impl Run {
    /// The longest run over at most `most` axes.
    pub fn new(problem: &Problem, tensor: &Tensor, tile: &PerAxis, most: usize) -> Run {
        let (size, mut axes, mut length, mut cut) = (tensor.dtype.size(), 0, 1, 0);
        for &axis in tensor.order.iter().take(most) {
            if tensor.strides[axis] != length {
                break;
            }
            (axes, length) = (axes + 1, length * tile[axis]);
            if tile[axis] < problem.extents[axis] {
                cut = length;
                break;
            }
        }
        let offsets = tensor.order[axes..].iter().fold(cut | tensor.apart, |bits, &axis| bits | tensor.strides[axis]);
        let bits = (offsets * size) | if tensor.aligned { LINE } else { size };
        Run { axes, bytes: length * size, alignment: 1 << bits.trailing_zeros() }
    }

    /// The aligned units of so many bytes that it touches on average.
    pub fn units(&self, unit: usize) -> f64 {
        let alignment = self.alignment.min(unit);
        (self.bytes.next_multiple_of(alignment) + unit - alignment) as f64 / unit as f64
    }

    /// Whether it starts and ends on vectors, in a ragged box too.
    pub fn is_whole_vectors(&self, problem: &Problem, tensor: &Tensor) -> bool {
        let whole = tensor.order[..self.axes].last().map_or(0, |&axis| tensor.strides[axis] * problem.extents[axis]);
        (self.alignment | self.bytes | (whole * tensor.dtype.size())).is_multiple_of(ALIGNMENT)
    }

    /// The boundary in bytes from which its vectors are counted, and the most that they are.
    pub fn vectors(&self) -> (usize, usize) {
        let boundary = if self.alignment < SECTOR && self.bytes >= LONG_PIECE_BYTES { SECTOR } else { ALIGNMENT };
        (boundary, (self.bytes + boundary - self.alignment.min(ALIGNMENT)).next_multiple_of(boundary) / ALIGNMENT)
    }
}

impl Image {
    /// The image that is priced before bank conflicts are counted.
    pub fn plain(problem: &Problem, tensor: &Tensor, tile: &PerAxis) -> Image {
        let run = Run::new(problem, tensor, tile, MOST_AXES);
        let ends_piece = |&axes: &usize| {
            let bytes = tensor.strides[tensor.order[axes]] * tensor.dtype.size();
            bytes.is_multiple_of(CONFLICTING_BYTES) && run.alignment >= ALIGNMENT
        };
        let piece = (1..run.axes).find(ends_piece).map_or(run, |axes| Run::new(problem, tensor, tile, axes));
        let mut gaps = Gaps::default();
        let next = (piece.axes..tensor.order.len()).find(|&at| tile[tensor.order[at]] > 1);
        next.into_iter().for_each(|at| gaps[at] = u8::from(piece.bytes.is_multiple_of(SECTOR)));
        Image::new(tensor, tile, [run, piece], &gaps)
    }

    pub fn new(tensor: &Tensor, tile: &PerAxis, [run, piece]: [Run; 2], gaps: &Gaps) -> Image {
        let (size, mut strides) = (tensor.dtype.size(), [0; MOST_AXES]);
        tensor.order[..piece.axes].iter().for_each(|&axis| strides[axis] = tensor.strides[axis]);
        // A piece is fetched as whole vectors, so no two share one.
        let slack = ALIGNMENT - piece.alignment.min(ALIGNMENT);
        let (mut reach, mut pieces) = (piece.bytes + slack, 1);
        for (at, &axis) in tensor.order.iter().enumerate().skip(piece.axes).filter(|(_, axis)| tile[**axis] > 1) {
            let congruent = reach + (tensor.strides[axis] * size).wrapping_sub(reach) % ALIGNMENT;
            let stride = congruent + usize::from(gaps[at]) * ALIGNMENT;
            (strides[axis], reach, pieces) = (stride / size, reach + (tile[axis] - 1) * stride, pieces * tile[axis]);
        }
        Image { run, piece, pieces, strides, bytes: reach.next_multiple_of(ALIGNMENT) }
    }
}
