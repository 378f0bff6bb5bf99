//! Decides which of a product's tensors are packed. The thresholds are estimates, as the cost model's weights are.

use super::blocking::places;
use super::microkernel::VectorAxis;
use super::plan::{A, B, C, COLUMNS, Plan, ROWS, TERMS, accesses, lane_bundle};
use crate::backend::cpu::cache::{LINE, l1_block_bytes};
use crate::backend::cpu::tiling::{BlockShape, leading_run, run_length, volume};
use crate::program::{Access, Step};

/// So many uses of each element pay for packing a block that the L1 cache would not keep where it lies.
const SCATTERED_REUSE: usize = 8;
/// So many vectors of columns pay for packing an `A` that is merely untidy, and so many rows for such a `B`.
const TIDYING_REUSE: [usize; 2] = [5, 96];
/// A block with no more terms than this has too few runs to be untidy.
const TIDY_DEPTH: usize = 32;

/// Whether the L1 cache would not keep a block of an input that is read again and again, with so many
/// `lines` for each term.
fn is_scattered(access: &Access, terms: &BlockShape, lines: usize) -> bool {
    let size = access.dtype.size();
    let along_terms = run_length(terms, access) * size >= LINE;
    let span: usize = terms.iter().map(|&(axis, e)| access.strides[axis].unsigned_abs() * size * (e - 1)).sum();
    !along_terms
        && span > l1_block_bytes()
        && lines * volume(terms) > places(access, terms.iter().map(|&(axis, _)| axis))
}

impl Plan {
    /// Decides which tensors go through buffers.
    pub(super) fn choose_packing(&mut self, step: &Step, shapes: &[BlockShape; 4]) {
        let (lanes, runs) = (self.lanes(), &shapes[lane_bundle(self.along)][..self.run_axes]);
        let reuse = [self.tilings[COLUMNS].total(), self.tilings[ROWS].total()];
        for (tensor, access) in accesses(step, self.inputs).into_iter().enumerate() {
            let is_broken = self.has_lanes(tensor) && leading_run(runs, access) < lanes;
            let gains = || {
                let vectors = if self.along == VectorAxis::Columns && tensor == A { lanes } else { 1 };
                let (reuse, size) = (reuse[tensor] / vectors, access.dtype.size());
                let across =
                    if self.along == VectorAxis::Columns && tensor == B { self.set.stacks[0].len() } else { 1 };
                // Vectors that do not start on a line end on one more.
                let lines = 1 + (across * self.set.bytes / LINE).max(1);
                let is_untidy =
                    || leading_run(&shapes[TERMS], access) * size < 2 * LINE && volume(&shapes[TERMS]) > TIDY_DEPTH;
                step.elements(access) > l1_block_bytes() / size
                    && (reuse > SCATTERED_REUSE && is_scattered(access, &shapes[TERMS], lines)
                        || reuse > TIDYING_REUSE[tensor] && is_untidy())
            };
            self.packed[tensor] = self.converts(step, tensor) || is_broken || tensor != C && (self.shares || gains());
        }
    }

    /// Packs each tensor whose runs are shorter than the block's, so that no lane is wasted between them.
    pub(super) fn pack_short_runs(&mut self, step: &Step, shapes: &[BlockShape; 4]) {
        let runs = &shapes[lane_bundle(self.along)][..self.run_axes];
        for (tensor, access) in accesses(step, self.inputs).into_iter().enumerate() {
            self.packed[tensor] |= self.has_lanes(tensor) && leading_run(runs, access) < volume(runs);
        }
    }
}
