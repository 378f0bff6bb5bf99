//! Slicing an order, a little at a time, until what it really needs fits the limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::body::Body;
use super::{Given, Options, grid};
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::order::{self, Cap, Network, Objective, Tree};
use crate::parallel::in_parallel;
use crate::program::Graph;
use crate::spec::Contraction;
use crate::types::Mode;

/// Orders with a result of more than 2 to this many elements are not worth lowering.
const WIDEST: f64 = 40.0;

/// The time to price one order from which the others are priced in parallel.
const WORTH_THREADS: Duration = Duration::from_millis(2);

/// An order, and its stages unless it is too large to lower.
type Priced = (Tree, Option<Body>);

pub(super) struct Fitter<'a> {
    pub spec: &'a Contraction,
    pub network: &'a Network,
    pub options: &'a Options,
    pub limit: usize,
    pub backend: &'a Arc<dyn Backend>,
}

impl Fitter<'_> {
    pub fn price(&self, mut tree: Tree) -> Result<Priced> {
        grid::tidy(&mut tree.sliced, &self.network.extents);
        let used = |mode: &Mode| self.network.inputs.iter().any(|modes| modes.contains(mode));
        tree.sliced.retain(|(mode, _)| !self.spec.is_empty() && (used(mode) || self.network.output.contains(mode)));
        match Body::new(self.spec, &tree, self.options.rescale, self.backend) {
            Err(Error::SizeOverflow { .. }) => Ok((tree, None)),
            lowered => Ok((tree, Some(lowered?))),
        }
    }

    /// Prices each tree. A GPU's cost model searches for kernels, so where the first takes long, the rest get threads.
    pub fn price_all(&self, trees: Vec<Tree>) -> Result<Vec<Priced>> {
        let (start, mut trees) = (Instant::now(), trees.into_iter());
        let first = trees.next().map(|tree| self.price(tree));
        let rest = trees.as_slice();
        if rest.len() < 2 || self.backend.capabilities().is_host || start.elapsed() < WORTH_THREADS {
            return first.into_iter().chain(trees.map(|tree| self.price(tree))).collect();
        }
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let rest = in_parallel(threads, rest.len(), |at| self.price(rest[at].clone()));
        first.into_iter().chain(rest).collect()
    }

    pub fn accepts(&self, body: Option<&Body>) -> bool {
        body.is_some_and(|body| body.peak() <= self.limit && body.slices() >= self.options.min_slices)
    }

    /// Slices further until the order is accepted; with an objective, the order may change too. The inner error is the
    /// least memory that any slicing on the way needed.
    pub fn shrink(&self, mut priced: Priced, reorder: Option<Objective>) -> Result<Result<(Tree, Body), usize>> {
        let (mut needed, mut fitted) = (usize::MAX, None);
        loop {
            let (tree, body) = priced;
            let peak = body.as_ref().map_or(usize::MAX, Body::peak);
            needed = needed.min(peak);
            let next = match &body {
                _ if self.accepts(body.as_ref()) || matches!(self.options.given, Some(Given::Exactly(_))) => None,
                Some(_) if peak <= self.limit => self.halve(&tree, false),
                Some(body) if body.workspace() > peak / 2 => self.halve(&tree, false),
                _ => self.cap_results(&tree, body.as_ref(), reorder).or_else(|| self.halve(&tree, true)),
            };
            // Having fewer slices than were wished for is no failure.
            fitted = body.filter(|_| peak <= self.limit).map(|body| (tree, body)).or(fitted);
            match next.filter(|next| self.network.slices(next) < 63.0) {
                Some(next) => priced = self.price(next)?,
                None => return Ok(fitted.ok_or(needed)),
            }
        }
    }

    /// Halves the largest result, at the least cost that the slicer finds.
    fn cap_results(&self, tree: &Tree, body: Option<&Body>, reorder: Option<Objective>) -> Option<Tree> {
        let largest = body.map_or(usize::MAX, Body::largest) / self.spec.intermediate.size();
        let cap = Cap {
            elements: (largest as f64 / 2.0).clamp(1.0, WIDEST.exp2()),
            whole: false,
            spares_result: !body.is_some_and(Body::buffers_result),
        };
        let objective = reorder.unwrap_or(Objective::Time { traffic: 8.0 });
        let start = Tree { pairs: tree.pairs.clone(), sliced: Vec::new() };
        let mut next = order::slice(&self.network.narrowed(tree), &start, objective, cap, reorder.is_some());
        if next.sliced.is_empty() {
            return None;
        }
        let earlier = tree.sliced.iter().filter(|old| next.sliced.iter().all(|new| new.0 != old.0));
        next.sliced = earlier.chain(&next.sliced).copied().collect();
        Some(next)
    }

    /// Halves the mode that most of the work runs over, or most of the intermediates' memory. Unlike the slicer, this
    /// also shrinks the steps of operands, and so their workspace.
    fn halve(&self, tree: &Tree, by_memory: bool) -> Option<Tree> {
        let graph = Graph::contract(self.spec, &tree.pairs, &|_| true);
        let blocks = self.network.narrowed(tree).extents;
        let mut weights = vec![0.0; blocks.len()];
        for node in &graph.nodes {
            let inputs = node.inputs.iter().map(|read| read.value).filter(|_| !by_memory);
            let stored = !by_memory || graph.values[node.output].argument.is_none();
            let mut modes: Vec<Mode> =
                inputs.chain([node.output]).flat_map(|v| graph.values[v].modes.clone()).collect();
            modes.sort_unstable();
            modes.dedup();
            let volume: f64 = modes.iter().map(|&mode| blocks[mode] as f64).product();
            modes.iter().for_each(|&mode| weights[mode] += if stored { volume } else { 1e-9 });
        }
        let rank = |mode: Mode| (weights[mode], blocks[mode], self.network.output.contains(&mode));
        let useful = (0..blocks.len()).filter(|&mode| blocks[mode] > 1 && weights[mode] > 0.0 && !self.spec.is_empty());
        let Some(mode) = useful.reduce(|best, mode| if rank(mode) > rank(best) { mode } else { best }) else {
            return by_memory.then(|| self.halve(tree, false)).flatten();
        };
        let others = tree.sliced.iter().copied().filter(|old| old.0 != mode);
        Some(Tree { pairs: tree.pairs.clone(), sliced: others.chain([(mode, blocks[mode].div_ceil(2))]).collect() })
    }
}
