//! The share of a patch that one warp takes at a time, and the vectors in which its threads move their elements.

use super::problem::Problem;
use crate::backend::cuda::tile::atom::Math;
use crate::backend::cuda::tile::problem::{A, B, C};
use crate::backend::cuda::tile::tiling::{G, M, N};

/// The registers of a thread beside its sums, fragments and offsets.
const OTHER_REGISTERS: usize = 30;

/// The elements of a tensor that a thread moves at once, and the role along which they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Vector {
    pub role: usize,
    pub width: usize,
}

impl Vector {
    pub const NONE: Vector = Vector { role: G, width: 1 };

    pub fn along(self, role: usize) -> usize {
        if self.role == role { self.width } else { 1 }
    }
}

/// One warp's work at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Job {
    /// Its matrices, sets of 16 rows and sets of 8 columns.
    pub each: [usize; 3],
    /// For A, B and the result.
    pub vectors: [Vector; 3],
    /// For each of those, how many columns of a set a thread holds.
    pub columns: [usize; 3],
}

impl Job {
    /// A job of another shape, with as much of this one's vectors as a thread's elements then fill.
    pub fn narrowed(self, each: [usize; 3]) -> Job {
        let narrowed = |tensor: usize| {
            let Vector { role, width } = self.vectors[tensor];
            let held = [each[G], 2 * each[M], each[N] * self.columns[tensor], width][role];
            let width = 1 << (width | held).trailing_zeros();
            if width > 1 { Vector { role, width } } else { Vector::NONE }
        };
        Job { each, vectors: [narrowed(A), narrowed(B), narrowed(C)], ..self }
    }

    /// The fewest consecutive indices of a role that a lane must have for the vectors.
    pub fn span(&self, role: usize) -> usize {
        let span = |tensor: usize| self.vectors[tensor].along(role) / if role == N { self.columns[tensor] } else { 1 };
        span(A).max(span(B)).max(span(C)).max(1)
    }

    /// An estimate of the registers that a thread needs.
    pub fn registers(&self, problem: &Problem) -> usize {
        let ([g, m, n], [a, b]) = (self.each, [A, B].map(|tensor| self.vectors[tensor].along(G)));
        let held = match problem.math {
            _ if problem.is_copy() => g * m * n * problem.tensors[A].dtype.size().max(4) + 2 * m + 3 * n,
            Math::Half => 4 * g * m * n + 4 * m * a + 2 * n * b,
            _ => problem.parts() * (8 * g * m * n + 4 * (1 + a) + 2 * n * (1 + b)),
        };
        held + 2 * g + 2 * m + n + OTHER_REGISTERS
    }
}
