//! How threads share rows, and how they find a row's elements.

use std::ops::Range;

use crate::backend::gpu::Limits;
use crate::backend::gpu::kernel::{Builder, Expr, Value};
use crate::program::{Access, Step, pace};

/// The usual threads in a block.
pub(super) const THREADS: usize = 256;

/// A team of lanes takes a *unit*: one row, or a few neighbours that one vector spans. All counts are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Team {
    /// Whether neighbouring threads and a vector's elements are in neighbouring rows, and not along one row.
    pub across: bool,
    pub vector: usize,
    pub lanes: usize,
    /// The teams in a block.
    pub teams: usize,
}

impl Team {
    /// One lane, with the orientation and the longest vector that suit the input. These decide the order of a sum, so
    /// the input counts as aligned, and [`load`] takes a vector apart where it is not.
    pub fn new(step: &Step) -> Team {
        let aligned = step.as_aligned();
        let input = &aligned.as_ref().unwrap_or(step).inputs[0].access;
        let distance = |axis: usize| pace(input.strides[axis]);
        let across = step.kept > 0 && distance(step.kept - 1) < distance(step.extents.len() - 1);
        let mut team =
            Team { across, vector: (16 / input.dtype.size()).min(if across { 4 } else { 8 }), lanes: 1, teams: 1 };
        while !team.moves_vectors(step, input) {
            team.vector /= 2;
        }
        team
    }

    /// Whether every vector of `access` is contiguous and aligned.
    pub fn moves_vectors(&self, step: &Step, access: &Access) -> bool {
        let along = if self.across { step.kept } else { step.extents.len() } - 1;
        let fits = |(axis, &stride): (usize, &isize)| match axis == along {
            true => stride == 1 && step.extents[axis].is_multiple_of(self.vector),
            false => stride.unsigned_abs().is_multiple_of(self.vector),
        };
        self.vector == 1 || (access.aligned && access.strides.iter().enumerate().all(fits))
    }

    /// The rows in a unit.
    pub fn rows(&self) -> usize {
        if self.across { self.vector } else { 1 }
    }

    /// The elements of one row in a vector.
    pub fn run(&self) -> usize {
        if self.across { 1 } else { self.vector }
    }

    pub fn threads(&self) -> usize {
        self.lanes * self.teams
    }

    /// The thread's team among all of the grid, and its lane.
    pub fn seat<'b>(&self, b: &'b Builder) -> (Expr<'b>, Expr<'b>) {
        let (slow, fast) = b.thread().div_rem(if self.across { self.teams } else { self.lanes });
        let (team, lane) = if self.across { (fast, slow) } else { (slow, fast) };
        (b.block() * self.teams + team, lane)
    }

    /// Merges `values` over the team, and leaves the same result in every lane if `merge` is commutative.
    pub fn combine<'b>(
        &self,
        b: &'b Builder,
        limits: &Limits,
        mut values: Vec<Value<'b>>,
        merge: impl Fn(&[Value<'b>], &[Value<'b>]) -> Vec<Value<'b>>,
    ) -> Vec<Value<'b>> {
        let mut arrays = Vec::new();
        for mask in (0..self.lanes.ilog2()).map(|bit| (if self.across { self.teams } else { 1 }) << bit) {
            let others: Vec<Value<'b>> = if limits.subgroup.is_some_and(|width| mask < width) {
                values.iter().map(|value| value.shuffle_xor(mask)).collect()
            } else {
                if arrays.is_empty() {
                    arrays.extend(values.iter().map(|value| b.workgroup(value.dtype, self.threads())));
                }
                arrays.iter().zip(&values).for_each(|(array, &value)| array.set(b.thread(), value));
                b.barrier();
                let others = arrays.iter().map(|array| array.get(b.thread() ^ mask)).collect();
                b.barrier();
                others
            };
            values = merge(&values, &others);
        }
        values
    }
}

/// The offset in `access` of the point that is number `flat`, in row-major order, in the box of `axes`.
pub(crate) fn offset<'b>(b: &'b Builder, step: &Step, axes: Range<usize>, access: &Access, flat: Expr<'b>) -> Expr<'b> {
    let (mut offset, mut rest) = (b.index(0), flat);
    for axis in axes.clone().rev() {
        let coordinate;
        (rest, coordinate) = if axis == axes.start { (rest, rest) } else { rest.div_rem_param(step.extents[axis]) };
        offset += coordinate * if access.strides[axis] == 1 { b.index(1) } else { b.param(access.strides[axis]) };
    }
    offset
}

/// The offset of a row.
pub(super) fn row_offset<'b>(b: &'b Builder, step: &Step, access: &Access, row: Expr<'b>) -> Expr<'b> {
    offset(b, step, 0..step.kept, access, row)
}

/// `count` consecutive elements of the input after its prologue, from `position` on in the row at `origin`.
pub(super) fn load<'b>(
    b: &'b Builder,
    step: &Step,
    origin: Expr<'b>,
    position: Expr<'b>,
    count: usize,
) -> Vec<Value<'b>> {
    let input = &step.inputs[0];
    let at = origin + offset(b, step, step.kept..step.extents.len(), &input.access, position);
    let (tensor, width) = (b.tensor(&input.access), if input.access.aligned { count } else { 1 });
    let elements = (0..count).step_by(width).flat_map(|first| tensor.load(at + first, width));
    elements.map(|element| b.prologue(input, step.compute, element)).collect()
}
