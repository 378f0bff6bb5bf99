//! A formula as a graph, by passes that each take a graph to a graph.
//!
//! `translate` makes one node for each operation, `gradient` differentiates those, `products` orders the sums of
//! products, and `phases` cuts the graph where a computed subscript needs a tensor whole. In each phase, `sweeps` joins
//! reductions with the products before them, `inline` collects pointwise nodes in the terms and epilogues of others, and `modes` gives a reader the modes of its writer, so that the
//! two can be fused and sliced together. `masks` then cuts away what a comparison of indices masks.

mod addressing;
mod band;
mod choices;
mod diagonals;
mod draft;
mod functions;
mod gradient;
mod grouping;
mod hoisting;
mod inline;
mod masks;
mod math;
mod modes;
mod numbers;
mod online;
mod phases;
mod products;
mod reductions;
mod scores;
mod storage;
mod subscripts;
mod sweeps;
mod translate;
mod typing;

pub(crate) use self::choices::{Choice, Choices};
pub(crate) use self::draft::{Draft, Source};
pub(crate) use self::numbers::Numbers;
pub(crate) use self::phases::Phases;
pub(crate) use self::subscripts::Check;
use super::Graph;

/// The choices that the planner makes by pricing their outcomes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    /// Whether the device is the CPU, on which 16-bit floats gain nothing.
    pub is_host: bool,
    /// The most tensors that a step reads.
    pub most_reads: usize,
    /// Whether a function of one tensor is applied as a matrix product loads it, and not stored first.
    pub prologues: bool,
    /// A reduction that is this many times smaller than the largest intermediate is held whole, between passes that can
    /// then be sliced apart.
    pub holds: Option<usize>,
    /// Whether a value that is read under other indices is made again, whatever that costs.
    pub remakes: bool,
}

/// A graph that is ready to be lowered, and what its arguments are.
pub(crate) struct Finished {
    pub graph: Graph,
    pub sources: Vec<Source>,
    /// Whether [`Policy::prologues`] made a difference.
    pub has_prologues: bool,
}

impl Draft {
    /// The graph of one phase.
    pub fn finish(mut self, policy: Policy) -> Finished {
        let has_prologues = self.inline(policy);
        self.choose_storage(policy);
        let graph = modes::unify(&self, policy.remakes);
        Finished { graph, sources: self.sources, has_prologues }
    }
}
