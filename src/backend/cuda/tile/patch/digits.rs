//! The mixed-radix numbers from which a patch kernel fills its tables, and the word in which it checks ragged axes.

use super::patching::{Patching, field_bits};
use super::problem::{PerAxis, Problem};
use crate::backend::cuda::tile::arguments::Divisor;
use crate::backend::cuda::tile::problem::{A, B, C};
use crate::backend::cuda::tile::tiling::{G, K, M, N};

/// Lists of digits, each with its radix and with what one step of it adds to four numbers.
#[derive(Default)]
pub(super) struct Digits {
    pub starts: Vec<u32>,
    pub radices: Vec<Divisor>,
    pub values: Vec<u32>,
}

impl Digits {
    /// Values wrap. One that does belongs to a box past the end of its tensor, and is never followed.
    fn list(&mut self, digits: impl Iterator<Item = (usize, [usize; 4])>) {
        self.starts.push(self.radices.len() as u32);
        for (radix, values) in digits.filter(|digit| digit.0 > 1) {
            self.radices.push(Divisor(radix));
            self.values.extend(values.map(|value| value as u32));
        }
    }
}

/// The word that has a field of bits for each ragged axis, under a guard bit.
pub(super) struct Fields {
    /// For each axis, what a step along it adds; 0 if it is not ragged.
    pub units: PerAxis,
    pub guards: usize,
    /// The limits of a box that lies inside the tensors.
    pub limits: usize,
}

impl Fields {
    pub fn new(problem: &Problem, tile: &PerAxis) -> Fields {
        let (mut fields, mut unit) = (Fields { units: PerAxis::default(), guards: 1, limits: 1 }, 2);
        for axis in (0..problem.extents.len()).filter(|&axis| !problem.extents[axis].is_multiple_of(tile[axis])) {
            let guard = unit << field_bits(tile[axis]);
            (fields.units[axis], fields.guards) = (unit, fields.guards | guard);
            (fields.limits, unit) = (fields.limits | guard | ((tile[axis] - 1) * unit), 2 * guard);
        }
        fields
    }

    /// The bits of an axis's field.
    pub fn mask(&self, tile: &PerAxis, axis: usize) -> usize {
        self.units[axis] * ((1 << field_bits(tile[axis])) - 1)
    }
}

pub(super) fn digits(problem: &Problem, patching: &Patching, fields: &Fields) -> Digits {
    let (tile, mut digits) = (&patching.knobs.tile, Digits::default());
    let tensors = [A, B, C].map(|tensor| patching.tensor(problem, tensor));
    for (tensor, image) in tensors.iter().zip(&patching.images) {
        digits.list(tensor.order[image.piece.axes..].iter().map(|&axis| {
            (tile[axis], [image.strides[axis] * tensor.dtype.size(), tensor.strides[axis], 0, fields.units[axis]])
        }));
    }
    for (role, near) in [(G, [A, B]), (M, [A, C]), (N, [if problem.is_copy() { A } else { B }, C]), (K, [A, B])] {
        digits.list(patching.axes(problem, role).map(|axis| {
            let is_imaged = |tensor: usize| tensor != C || !patching.knobs.direct;
            let [x, y] = near.map(|tensor| if is_imaged(tensor) { patching.images[tensor].strides[axis] } else { 0 });
            let result = if is_imaged(C) { &patching.images[C].strides } else { &tensors[C].strides };
            (tile[axis], [x, y, result[axis], fields.units[axis]])
        }));
    }
    for axes in [&problem.loops, problem.summed()] {
        digits.list(axes.iter().map(|&axis| {
            let [a, b, c] = tensors.map(|tensor| tensor.strides[axis] * tile[axis]);
            let lacking = patching.counts[axis] * tile[axis] - problem.extents[axis];
            (patching.counts[axis], [a, b, c, lacking * fields.units[axis]])
        }));
    }
    // One more list ends the last, and keeps the arrays from being empty.
    digits.list([(2, [0; 4])].into_iter());
    digits
}
