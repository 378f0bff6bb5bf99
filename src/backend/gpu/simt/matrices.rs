//! Products of f16 by cooperative matrices, which run on a GPU's matrix units.
//!
//! Each subgroup has a patch of the tile. Its sums leave one matrix at a time through workgroup memory, from where its
//! threads take them as ordinary values.

use super::decomposition::Sink;
use super::problem::Problem;
use super::{COLUMNS, ROWS, SUM, TileShape};
use crate::backend::gpu::kernel::{Builder, Expr, Matrix, Memory};
use crate::backend::gpu::{Limits, Matrices};
use crate::types::DType;

/// The rows or the columns that a tile may have.
const SIDES: [usize; 4] = [16, 32, 64, 128];

/// The shapes that multiply by matrices, if the device has those and the step suits them.
pub(super) fn shapes(problem: &Problem<'_>, limits: &Limits) -> Vec<TileShape> {
    let step = problem.step;
    let halves = step.inputs.iter().all(|input| input.access.dtype == DType::F16 && input.is_plain());
    if limits.matrices.is_none() || !halves || !step.is_product() || step.compute != DType::F32 {
        return Vec::new();
    }
    let mut shapes = Vec::new();
    for (rows, columns) in SIDES.into_iter().flat_map(|rows| SIDES.map(|columns| (rows, columns))) {
        for (down, depth) in [8, 16].into_iter().flat_map(|down| [16, 32, 64].map(|depth| (down, depth))) {
            let (threads, held) = ([1, down, 16], [rows / down, columns / 16]);
            shapes.push(TileShape { threads, held, grains: held, depth, parts: 1, matrices: limits.matrices });
        }
    }
    shapes.retain(|shape| patch(shape).is_some());
    shapes
}

/// The rows and the columns that one subgroup has: as square as may be, for the fewest loads.
pub(super) fn patch(shape: &TileShape) -> Option<[usize; 2]> {
    let (Matrices { side, threads }, tile) = (shape.matrices?, shape.tile());
    let subgroups = shape.block() / threads;
    let patches = (0..=subgroups.ilog2()).map(|down| [tile[ROWS] >> down, tile[COLUMNS] / (subgroups >> down)]);
    patches.filter(|patch| patch[0].min(patch[1]) >= side).min_by_key(|patch| patch[0] + patch[1])
}

/// The elements of workgroup memory through which sums leave.
pub(super) fn exit(shape: &TileShape) -> usize {
    shape.matrices.map_or(0, |Matrices { side, threads }| shape.block() / threads * side * side)
}

/// The sums of a subgroup's patch.
pub(super) struct Sums<'b> {
    b: &'b Builder,
    shape: &'b TileShape,
    unit: Matrices,
    patch: [usize; 2],
    /// The patch's first row and column in the tile.
    corner: [Expr<'b>; 2],
    /// Row by row.
    matrices: Vec<Matrix<'b>>,
}

impl<'b> Sums<'b> {
    /// `None` unless the shape multiplies by matrices.
    pub fn new(b: &'b Builder, shape: &'b TileShape) -> Option<Sums<'b>> {
        let (unit, patch) = (shape.matrices?, patch(shape)?);
        let (down, across) = (b.thread() / unit.threads).div_rem(shape.tile()[COLUMNS] / patch[1]);
        let matrices = (0..patch[0] * patch[1] / unit.side.pow(2)).map(|_| b.matrix(unit.side)).collect();
        Some(Sums { b, shape, unit, patch, corner: [down * patch[0], across * patch[1]], matrices })
    }

    /// Adds the products of one stage. Each input comes with where that stage starts.
    pub fn multiply(&self, problem: &Problem<'_>, inputs: [(Memory<'b>, Expr<'b>); 2]) {
        let side = self.unit.side;
        for term in (0..self.shape.depth).step_by(side) {
            let [rows, columns] = [0, 1].map(|input| {
                let ((memory, start), strides) = (inputs[input], self.shape.stage(input, problem).strides);
                let (outer, along) = (strides[ROWS + input], strides[SUM]);
                let factor = |at: usize| {
                    let index = start + (self.corner[input] + at) * outer + term * along;
                    memory.factor(side, input == 1, index, [[outer, along], [along, outer]][input])
                };
                (0..self.patch[input]).step_by(side).map(factor).collect::<Vec<_>>()
            });
            let pairs = rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column)));
            self.matrices.iter().zip(pairs).for_each(|(sum, (row, column))| sum.add_product(row, column));
        }
    }

    pub fn store(&self, sink: &Sink<'_, 'b>) {
        let (b, Matrices { side, threads }) = (self.b, self.unit);
        let (memory, each) = (b.workgroup(DType::F32, exit(self.shape)), side * side / threads);
        let (width, (down, across)) = (sink.problem.store_width(each), (b.thread() % threads * each).div_rem(side));
        let batch = sink.locate(super::BATCH, b.index(0));
        for (first, matrices) in (0..).step_by(side).zip(self.matrices.chunks(self.patch[1] / side)) {
            let row = sink.locate(ROWS, self.corner[0] + down + first);
            for (first, matrix) in (0..).step_by(side).zip(matrices) {
                matrix.store(memory, b.thread() / threads * (side * side), [side, 1]);
                b.barrier();
                let totals = memory.load(b.thread() * each, each);
                b.barrier();
                for (first, totals) in (first..).step_by(width).zip(totals.chunks(width)) {
                    let column = sink.locate(COLUMNS, self.corner[1] + across + first);
                    sink.store([&batch, &row, &column], totals);
                }
            }
        }
    }
}
