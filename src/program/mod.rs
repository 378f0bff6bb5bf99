//! Tree to steps: which to fuse, how to lay out intermediates, and how long each lives.

mod arena;
pub(crate) mod block_sparse;
mod contract;
mod cost;
pub(crate) mod formula;
mod fuse;
mod gradient;
mod graph;
mod group;
mod layout;
mod lookup;
mod lower;
mod operation;
mod pointwise;
mod product;
mod reduction;
mod report;
mod rows;
mod step;
pub(crate) mod sweep;
mod unit;

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use arena::{Life, place};
pub(crate) use contract::Ending;
pub(crate) use cost::{CostModel, Estimate};
pub(crate) use graph::{Argument, Graph, Node, Read, Value, View};
pub(crate) use group::{Group, Local};
pub(crate) use layout::for_writer as natural_layouts;
pub(crate) use lookup::{Lookup, Positions, SortedTable};
pub(crate) use lower::lower;
pub(crate) use operation::Form;
pub(crate) use pointwise::{Arg, Comparison, Op, Pointwise};
pub(crate) use product::Role;
pub(crate) use report::{Mention, Table};
pub(crate) use rows::Selection;
#[cfg(feature = "cuda")]
pub(crate) use step::Linear;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use step::unsigned_pace;
pub(crate) use step::{ALIGNMENT, Access, Epilogue, Input, Place, Step, pace};

/// Where a temporary lies. Temporaries whose lives do not overlap share bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Temporary {
    /// An index into [`Program::arenas`].
    pub arena: usize,
    /// Bytes from the arena's start. It is a multiple of 256 if the temporary has that many, else of [`ALIGNMENT`].
    pub offset: usize,
    pub bytes: usize,
}

/// Groups to run in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub groups: Vec<Group>,
    /// The cost model's answer for each group.
    pub estimates: Vec<Estimate>,
    /// For a formula, the statements that each group holds a part of.
    pub statements: Vec<String>,
    pub temporaries: Vec<Temporary>,
    /// The bytes of each buffer that a run leases for its temporaries.
    pub arenas: Vec<usize>,
    /// The tensors of each step in turn, for printing.
    pub mentions: Vec<Mention>,
}

impl Program {
    /// The largest workspace of any group.
    pub fn workspace(&self) -> usize {
        self.estimates.iter().map(|estimate| estimate.workspace).max().unwrap_or(0)
    }

    /// The bytes that a run needs beside its arguments.
    pub fn peak(&self) -> usize {
        self.arenas.iter().fold(self.workspace(), |sum, &bytes| sum.saturating_add(bytes))
    }

    /// About the host memory that the program points to.
    pub fn footprint(&self) -> usize {
        let fused = self.groups.iter().filter(|group| group.steps.spilled());
        self.groups.capacity() * size_of::<Group>()
            + size_of_val(&self.mentions[..])
            + fused.map(|group| group.steps.capacity() * size_of::<Step>()).sum::<usize>()
    }

    pub fn seconds(&self) -> f64 {
        self.estimates.iter().map(|estimate| estimate.seconds).sum()
    }
}
