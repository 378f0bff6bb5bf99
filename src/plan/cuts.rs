//! Slicing any graph: which of its modes can be cut into blocks, and which to cut until it keeps a memory limit.

use std::sync::Arc;

use super::grid;
use super::pass::Pass;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::program::{Graph, Node, Pointwise, Read};
use crate::types::{Binary, Mode, Reducer};

/// Modes, each with the extent of its blocks.
pub(super) type Cuts = Vec<(Mode, usize)>;

/// Slicing gives up when it has lowered this many steps without lessening the peak. One product may need dozens of cuts
/// before its workspace shrinks, but in a long chain each cut is slow to price and helps one step of thousands.
const PATIENCE_STEPS: usize = 2048;

/// How many cuts in a row may fail to lessen the peak of a graph with so many steps.
pub(super) fn patience(steps: usize) -> usize {
    (PATIENCE_STEPS / steps.max(1)).max(2)
}

/// Whether a partial result of `reducer` may stand for one input of `node`: whether its term distributes over that.
fn distributes(node: &Node, reducer: Reducer) -> bool {
    let join = match reducer {
        Reducer::Sum => Binary::Multiply,
        Reducer::Min | Reducer::Max | Reducer::LogSumExp => Binary::Add,
        Reducer::Product => return node.reducer == reducer && node.term.is_identity(),
        Reducer::Select { .. } => return false,
    };
    node.reducer == reducer
        && node.lookups.is_empty()
        && node.sweep.is_none()
        && node.term == Pointwise::fold(node.inputs.iter().skip(1).map(|_| join))
}

/// Whether the results are the same if `graph` runs once for each block of `mode`. That holds if every result has the
/// mode and no node reduces it. It also holds for a single result that lacks it, if the reduction's partial results reach
/// that result through nodes that are linear in them, since they can then be merged there.
pub(super) fn can_slice(graph: &Graph, mode: Mode) -> bool {
    let has = |value: usize| graph.values[value].modes.contains(&mode);
    let mut partial: Vec<Option<Reducer>> = vec![None; graph.values.len()];
    for node in &graph.nodes {
        let reduces = !has(node.output) && node.inputs.iter().any(|read| has(read.value));
        let mut partials = node.inputs.iter().filter_map(|read| Some((read, partial[graph.root(read.value)]?)));
        let is_linear = |read: &Read, reducer: Reducer| {
            let keeps_dtype = graph.values[read.value].dtype.accumulator() == node.compute;
            keeps_dtype && read.prologue.is_identity() && distributes(node, reducer)
        };
        let mut views = node.reads().filter_map(|read| graph.values[read.value].view.as_ref());
        let is_renamed = views.any(|view| view.renames.iter().any(|&(from, to)| from == mode || to == mode));
        let carries = match (partials.next(), partials.next()) {
            (None, _) => false,
            (Some((read, reducer)), None) if is_linear(read, reducer) => true,
            _ => return false,
        };
        let is_result = graph.values[node.output].argument.is_some();
        let is_partial = reduces || carries;
        // A selection counts its indices along whole rows, and fills all its places at once.
        let parts_a_selection = node.reducer.selects() && has(node.output) != has(node.inputs[0].value);
        // A sweep counts its positions from the start of the whole matrix.
        let parts_a_sweep = node.sweep.as_deref().is_some_and(|(sweep, modes)| {
            reduces || mode == modes.column || (mode == modes.row && sweep.counts(&node.term)[0])
        });
        if parts_a_selection
            || parts_a_sweep
            || (reduces && node.scatters())
            || node.needs_whole(graph, mode)
            || is_renamed
            || (carries && (reduces || has(node.output)))
            || node.epilogue.inputs.iter().any(|read| partial[graph.root(read.value)].is_some())
            || (is_partial && !is_result && !(node.epilogue.is_identity() && graph.may_skip_store(node)))
            || (is_result && !has(node.output) && !(is_partial && graph.writers().count() == 1))
        {
            return false;
        }
        partial[node.output] = is_partial.then_some(node.reducer);
    }
    // A result that is also seen under other modes would be read or written outside the slice.
    let index = |value: usize| graph.values[value].argument.as_ref().map(|argument| argument.index);
    let touched = || graph.nodes.iter().flat_map(|node| node.reads().map(|read| read.value).chain(node.outputs()));
    graph.writers().all(|node| touched().all(|value| value == node.output || index(value) != index(node.output)))
}

/// `cuts` with one more mode halved: the one that most of the intermediates' memory runs over, or else most of the work.
/// Cutting by work also shrinks the steps of arguments, and so their workspace. `None` if no mode is `allowed`.
pub(super) fn halve(
    graph: &Graph,
    cuts: &[(Mode, usize)],
    by_memory: bool,
    allowed: &mut dyn FnMut(Mode) -> bool,
) -> Option<Cuts> {
    let mut blocks = graph.extents.clone();
    cuts.iter().for_each(|&(mode, block)| blocks[mode] = block);
    let (mut weights, mut in_result) = (vec![0.0; blocks.len()], vec![false; blocks.len()]);
    for node in &graph.nodes {
        let output = &graph.values[node.output];
        let inputs = node.inputs.iter().map(|read| &graph.values[read.value]).filter(|_| !by_memory);
        let mut modes: Vec<Mode> = inputs.chain([output]).flat_map(|value| value.modes.iter().copied()).collect();
        modes.sort_unstable();
        modes.dedup();
        // A result takes no memory, but its modes are a last resort.
        let counts = !by_memory || output.argument.is_none();
        let weight = if counts { modes.iter().map(|&mode| blocks[mode] as f64).product() } else { 1e-9 };
        modes.iter().for_each(|&mode| weights[mode] += weight);
        output.modes.iter().for_each(|&mode| in_result[mode] |= output.argument.is_some());
    }
    let mut useful: Vec<Mode> = (0..blocks.len()).filter(|&mode| blocks[mode] > 1 && weights[mode] > 0.0).collect();
    useful.sort_by_key(|&mode| std::cmp::Reverse((weights[mode].to_bits(), blocks[mode], in_result[mode])));
    let Some(mode) = useful.into_iter().find(|&mode| allowed(mode)) else {
        return by_memory.then(|| halve(graph, cuts, false, allowed)).flatten();
    };
    Some(cuts.iter().copied().filter(|cut| cut.0 != mode).chain([(mode, blocks[mode].div_ceil(2))]).collect())
}

/// `graph` as one pass within `limit` bytes, sliced as far as that takes.
///
/// # Errors
/// [`Error::MemoryLimit`], with the least that any slicing on the way needed.
pub(super) fn fit(graph: &Graph, limit: usize, backend: &Arc<dyn Backend>) -> Result<Pass> {
    let (mut cuts, mut needed, mut stalled) = (Cuts::new(), usize::MAX, 0);
    let mut known: Vec<Option<bool>> = Vec::new();
    loop {
        grid::tidy(&mut cuts, &graph.extents);
        let mut pass = Pass::new(graph.clone(), &cuts, false, backend)?;
        if let Some(pass) = pass.as_mut().filter(|pass| pass.peak() > limit) {
            pass.economise()?;
        }
        if let Some(pass) = pass.take_if(|pass| pass.peak() <= limit) {
            return Ok(pass);
        }
        let peak = pass.as_ref().map_or(usize::MAX, Pass::peak);
        (stalled, needed) = (if peak < needed || pass.is_none() { 0 } else { stalled + 1 }, needed.min(peak));
        known.resize(graph.extents.len(), None);
        let mut allowed = |mode: Mode| *known[mode].get_or_insert_with(|| can_slice(graph, mode));
        let finer = halve(graph, &cuts, !pass.is_some_and(|pass| pass.is_mostly_workspace()), &mut allowed);
        let count =
            |cuts: &Cuts| cuts.iter().map(|&(m, block)| graph.extents[m].div_ceil(block) as f64).product::<f64>();
        let hopeful = |cuts: &Cuts| stalled <= patience(graph.nodes.len()) && count(cuts) < i64::MAX as f64;
        cuts = finer.filter(hopeful).ok_or(Error::MemoryLimit { limit, needed })?;
    }
}
