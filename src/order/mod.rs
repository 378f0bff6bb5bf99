//! Network to contraction tree. Pure and seeded; knows nothing of strides or backends.

mod exact;
mod graph;
mod greedy;
pub(crate) mod path;

use std::collections::BTreeMap;
use std::ops::Range;

use self::exact::Exact;
use self::graph::{Contraction, Edge, Graph, log_sum};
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

/// Steps of two operands. The inputs are 0 to n-1, and each step makes the next id.
pub(crate) type Pairs = Vec<[usize; 2]>;

/// A contraction order. The inputs are 0 to n-1, and each pair makes the next id; one input needs no pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Tree {
    pub pairs: Pairs,
    /// Modes that are cut into slices, each with the extent of one slice; the last slice may be shorter.
    pub sliced: Vec<(Mode, usize)>,
}

/// What an order is to minimise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Objective {
    /// Multiply-adds.
    Flops,
    /// The largest result, then multiply-adds.
    Size,
    /// Multiply-adds, plus `traffic` of them for each element of a result, which is written and read again.
    Time { traffic: f64 },
}

impl Objective {
    /// The price of an element of a result, in multiply-adds.
    fn traffic(self) -> f64 {
        match self {
            // Enough to break ties.
            Objective::Flops => 1e-6,
            Objective::Size => 1e6,
            Objective::Time { traffic } => traffic,
        }
    }

    /// The figure to minimise, from the logarithms of the multiply-adds, of all results' elements and of the largest's.
    fn score(self, flops: f64, elements: f64, width: f64) -> f64 {
        match self {
            Objective::Size => width + 1e-3 * flops,
            _ => log_sum(&[flops, elements + self.traffic().log2()]),
        }
    }
}

impl Network {
    fn graph(&self) -> Graph {
        let mut open = vec![false; self.extents.len()];
        self.output.iter().for_each(|&mode| open[mode] = true);
        let edge =
            |mode: Mode, degree| Edge { weight: (self.extents[mode] as f64).log2(), degree, open: open[mode], mode };
        Graph::new(self.inputs.iter().map(|modes| modes.iter().copied()), edge)
    }

    /// Orders each parenthesised group, and then what is left, with `plan`. Groups take its first answer.
    fn by_groups(&self, mut plan: impl FnMut(&Graph) -> Vec<Pairs>) -> Vec<Pairs> {
        let graph = self.graph();
        if self.groups.is_empty() {
            return plan(&graph);
        }
        let mut state = Contraction::new(&graph);
        // Each live tensor, by the first input within it.
        let mut live: BTreeMap<usize, usize> = (0..graph.len()).map(|id| (id, id)).collect();
        for group in self.groups.iter().filter(|group| (2..graph.len()).contains(&group.len())) {
            let (firsts, ids): (Vec<usize>, Vec<usize>) = live.range(group.clone()).unzip();
            if ids.len() > 1 {
                let made = state.extend(&ids, &plan(&state.subgraph(&ids))[0]);
                for first in firsts {
                    live.remove(&first);
                }
                live.insert(group.start, made);
            }
        }
        let ids: Vec<usize> = live.into_values().collect();
        let complete = |pairs: &Pairs| {
            let mut state = state.clone();
            state.extend(&ids, pairs);
            state.pairs
        };
        plan(&state.subgraph(&ids)).iter().map(complete).collect()
    }
}

/// Good orders to price on a device, the fewest multiply-adds first. There is at least one.
pub(crate) fn candidates(network: &Network) -> Vec<Tree> {
    let orders = match network.inputs.len() {
        0 | 1 => vec![Vec::new()],
        2 => vec![vec![[0, 1]]],
        _ => network.by_groups(orders),
    };
    orders.into_iter().map(|pairs| Tree { pairs, sliced: Vec::new() }).collect()
}

fn orders(graph: &Graph) -> Vec<Pairs> {
    if graph.len() > 8 {
        let rng = &mut fastrand::Rng::with_seed(0);
        let trials = [greedy::greedy(graph, 0.0, 0.0, rng), greedy::eliminate(graph, 0.0, 0.0, rng)];
        let best = trials.into_iter().min_by_key(|state| greedy::key(state.cost(Objective::Flops)));
        if let Some(best) = best.filter(|best| graph.len() > 13 || best.cost(Objective::Flops) < 24.0) {
            return vec![best.pairs];
        }
    }
    let exact = Exact::of(graph, Objective::Flops);
    let mut orders = vec![exact.best()];
    // Pricing an order takes about as long as this many multiply-adds for each of its steps.
    const PRICING: f64 = 65536.0;
    let count = (exact.least() / (PRICING * graph.len() as f64)).min(12.0) as usize;
    if count > 1 {
        let frugal = Exact::of(graph, Objective::Time { traffic: 64.0 });
        for pairs in frugal.several(count * 2 / 3, 3.0).into_iter().chain(exact.several(count, 2.0)) {
            if orders.len() < count && !orders.contains(&pairs) {
                orders.push(pairs);
            }
        }
    }
    orders
}

#[cfg(test)]
mod tests;
