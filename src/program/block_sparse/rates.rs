//! A device as a few numbers, which price the steps of a block-sparse contraction.

use super::pairing::Meeting;
use super::table::{Kind, Problem, ProblemTable};

/// Prices count the multiply-adds that a large matrix product does in the same time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rates {
    /// Of reading or writing an element in memory.
    pub element: f64,
    /// Of a multiply-add in a table of sums.
    pub summed: f64,
    /// Of starting on a segment there.
    pub segment: f64,
    pub launch: f64,
    /// A product takes as long as if it had so many more rows, and so many more columns.
    pub side: f64,
    /// Of transposing an element of a product's factor, as a share of the price of transposing one of its result.
    pub transposed: f64,
    /// For each `Kind`, the outputs that keep the device busy. The sums of a table with fewer are split.
    pub busy_outputs: [f64; 3],
    /// For each `Kind`, the fewest and the most terms in a part of a split sum.
    pub part_terms: [[usize; 2]; 3],
    /// The bytes of the largest tensor that a kernel can address.
    pub largest: usize,
    /// A run that would take more bytes is sliced if that costs little.
    pub preferred: usize,
    /// The bytes of temporaries that stay in the cache. A product that falls into independent parts is cut to about that.
    pub cached: usize,
    /// Whether temporaries may share a buffer.
    pub shares_arena: bool,
}

/// A product takes as long as if each segment had so many more terms. Merged blocks make fewer segments than keys, so it
/// is less than a kernel's own overhead.
const EXTRA_TERMS: f64 = 2.0;

/// The passes over its factors that a product is taken to make: about half of all factors are copied first.
const FACTOR_PASSES: f64 = 2.0;

impl Rates {
    /// The price of a step whose result has so many elements: as a table of sums, and as one of products.
    pub(super) fn prices(&self, meeting: &Meeting, result: f64) -> [f64; 2] {
        let (sectors, factors) = (meeting.sectors.iter().filter(|sector| sector.blocks[1] > 0), meeting.elements);
        let padded = sectors.map(|sector| {
            (sector.sides[0] + self.side) * (sector.sides[1] + self.side) * (sector.terms + EXTRA_TERMS) * sector.batch
        });
        let [sums, products] = [1.0, FACTOR_PASSES]
            .map(|passes| passes * self.launch + self.element * (passes * (factors[0] + factors[1]) + result));
        [sums + self.summed * meeting.multiply_adds() + self.segment * meeting.pairs(), products + padded.sum::<f64>()]
    }

    /// The price of a table that has been made.
    pub fn of_table(&self, table: &ProblemTable) -> f64 {
        let price = |problem: &Problem| {
            let ([columns, rows, batch, _], outputs) =
                (problem.extents.map(|extent| extent as f64), problem.outputs() as f64);
            let terms = table.terms(problem) as f64;
            match table.kind {
                Kind::Products => self.element * outputs + (rows + self.side) * (columns + self.side) * batch * terms,
                Kind::Sums | Kind::Dots => (2.0 * self.element + self.summed * terms) * outputs,
            }
        };
        self.launch + self.segment * table.segments.len() as f64 + table.problems.iter().map(price).sum::<f64>()
    }

    /// The price of the cheaper way.
    pub fn price(&self, meeting: &Meeting, result: f64) -> f64 {
        let [sums, products] = self.prices(meeting, result);
        sums.min(products)
    }
}
