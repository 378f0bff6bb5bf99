//! Network to contraction tree. Pure and seeded; knows nothing of strides or backends.

use std::ops::Range;

use crate::types::{Mode, Modes};

/// Which tensor has which modes. No tensor repeats a mode, and every output mode is in some input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Network {
    pub inputs: Vec<Modes>,
    pub output: Modes,
    /// By mode; none is 0.
    pub extents: Vec<usize>,
    /// Runs of inputs, from parentheses, that must each be contracted to one tensor first. They nest, inner ones first.
    pub groups: Vec<Range<usize>>,
}

/// A contraction order. The inputs are 0 to n-1, and each pair makes the next id; one input needs no pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tree {
    pub pairs: Vec<[usize; 2]>,
    /// Modes that are cut into slices, each with the extent of one slice; the last slice may be shorter.
    pub sliced: Vec<(Mode, usize)>,
}

/// Good orders to price on a device, the fewest multiply-adds first. There is at least one.
pub(crate) fn candidates(network: &Network) -> Vec<Tree> {
    let n = network.inputs.len();
    let pairs = (1..n).map(|i| [if i == 1 { 0 } else { n + i - 2 }, i]).collect();
    vec![Tree { pairs, sliced: Vec::new() }]
}
