//! Which intermediates never reach device memory.
//!
//! There are two ways. A writer can be *inlined*: its inputs join its reader's, in one step. Or the two can be
//! *grouped*: they run block by block along modes that both keep. The cost model decides.

use smallvec::{SmallVec, smallvec};

use super::graph::{Graph, Node, Read};
use super::unit::Unit;
use super::{CostModel, Pointwise};
use crate::types::{Modes, Reducer};

/// The most inputs of an inlined step, and the most steps in a group. With its output, each must fit the eight tensors
/// that a CPU's job takes and that WebGPU grants a kernel.
const MOST_INPUTS: usize = 4;
const MOST_STEPS: usize = 6;
/// Inlining repeats the writer's work; past this factor it is not worth pricing.
const MOST_REPEATS: f64 = 64.0;
/// A group of fewer points than this is not priced. Its intermediates stay in a CPU's cache anyway, and a GPU would take
/// as long as the launch of a kernel that must first be compiled.
const LEAST_GROUP_POINTS: f64 = 65536.0;
/// A backend tries about so many blockings of a group, and prices each step for each.
const GROUP_BLOCKINGS: f64 = 2.0;

/// Fuses each unit with the writers of its inputs, for as long as that saves modelled time. Also tells which of the
/// resulting units are new.
pub(super) fn fuse(graph: &Graph, units: Vec<Unit>, model: &dyn CostModel) -> (Vec<Unit>, Vec<bool>) {
    let mut reads = vec![0; graph.values.len()];
    units.iter().flat_map(|unit| unit.sources(graph)).for_each(|value| reads[value] += 1);
    let mut is_viewed = vec![false; graph.values.len()];
    graph.values.iter().flat_map(|value| &value.view).for_each(|view| is_viewed[view.of] = true);
    let mut writers: Vec<Option<usize>> = vec![None; graph.values.len()];
    let mut done: Vec<Option<(Unit, bool)>> = Vec::with_capacity(units.len());
    for mut unit in units {
        let (mut is_new, selects) = (false, unit.last().reducer.selects());
        loop {
            let mut best: Option<(f64, Slots, Unit)> = None;
            for slots in private_writers(graph, &unit, &reads, &writers, &done).into_iter().filter(|_| !selects) {
                let parts: SmallVec<[&Unit; 2]> =
                    slots.iter().flat_map(|&slot| &done[slot]).map(|own| &own.0).collect();
                let apart = unit.seconds + parts.iter().map(|part| part.seconds).sum::<f64>();
                let is_shared = reads[parts[0].last().output] > 1;
                for mut fused in fusions(graph, &parts, &unit, is_shared, apart / model.least_stake()) {
                    fused.seconds = fused.cost(graph, model);
                    let gain = apart - fused.seconds;
                    if gain > best.as_ref().map_or(0.0, |best| best.0) {
                        best = Some((gain, slots.clone(), fused));
                    }
                }
            }
            let Some((_, slots, fused)) = best else { break };
            slots.iter().for_each(|&slot| done[slot] = None);
            (unit, is_new) = (fused, true);
        }
        let last = unit.last();
        let is_bare = last.epilogue.is_identity() && !selects && graph.may_skip_store(last);
        if graph.values[last.output].argument.is_none() && is_bare && !is_viewed[last.output] {
            writers[last.output] = Some(done.len());
        }
        done.push(Some((unit, is_new)));
    }
    done.into_iter().flatten().unzip()
}

/// The ways to fuse `reader` with `writers` that are worth pricing, where their time pays for `affordable` steps.
///
/// A value that `is_shared` by several reads makes a group that works on whole rows. That is cheap to price, and gains
/// at any size.
fn fusions(graph: &Graph, writers: &[&Unit], reader: &Unit, is_shared: bool, affordable: f64) -> Vec<Unit> {
    if writers.iter().chain([&reader]).any(|unit| !unit.last().lookups.is_empty() || unit.last().sweep.is_some()) {
        return Vec::new();
    }
    if is_shared {
        return grouped(graph, writers, reader, true);
    }
    let nodes = || writers[0].nodes.iter().chain(&reader.nodes);
    let mut units = Vec::new();
    if affordable >= reader.nodes.len() as f64 {
        units.extend(inlined(graph, writers[0], reader));
    }
    let groups = (affordable / (GROUP_BLOCKINGS * nodes().count() as f64)) as usize;
    if groups > 0 && nodes().map(|node| volume(graph, node)).sum::<f64>() >= LEAST_GROUP_POINTS {
        units.extend(grouped(graph, writers, reader, false).into_iter().take(groups));
    }
    units
}

/// Positions in the list of finished units, in rising order.
type Slots = SmallVec<[usize; 2]>;

/// The sets of writers that could join `reader`, as nothing else reads what they write. A set is one writer; or two, if
/// the second and `reader` both read the first, as a softmax's sum and its quotient both read its maximum.
fn private_writers(
    graph: &Graph,
    reader: &Unit,
    reads: &[usize],
    writers: &[Option<usize>],
    done: &[Option<(Unit, bool)>],
) -> SmallVec<[Slots; 4]> {
    let reads_in = |unit: &Unit, value: usize| unit.sources(graph).filter(|&source| source == value).count();
    let written = || reader.sources(graph).filter_map(|value| Some((value, writers[value]?)));
    let mut sets = SmallVec::<[Slots; 4]>::new();
    for (_, slot) in written().filter(|&(value, _)| reads_in(reader, value) == reads[value]) {
        let Some((writer, _)) = done[slot].as_ref().filter(|_| !sets.contains(&smallvec![slot])) else { continue };
        sets.push(smallvec![slot]);
        for (value, first) in written() {
            let theirs = reads_in(writer, value);
            if theirs > 0 && theirs + reads_in(reader, value) == reads[value] {
                sets.push(smallvec![first, slot]);
            }
        }
    }
    sets
}

/// The size of the node's loop nest.
fn volume(graph: &Graph, node: &Node) -> f64 {
    let values = node.inputs.iter().map(|read| read.value).chain([node.output]);
    let mut modes: Modes = values.flat_map(|value| graph.values[value].modes.iter().copied()).collect();
    modes.sort_unstable();
    modes.dedup();
    modes.iter().map(|&mode| graph.extents[mode] as f64).product()
}

/// `reader` with the inputs of `writer` in place of its output, if that means the same.
fn inlined(graph: &Graph, writer: &Unit, reader: &Unit) -> Option<Unit> {
    let [inner] = &writer.nodes[..] else { return None };
    let read = Read::plain(inner.output);
    let at = reader.nodes.iter().position(|node| node.inputs.contains(&read))?;
    let outer = &reader.nodes[at];
    let products = |node: &Node| {
        node.reducer == Reducer::Sum
            && node.compute == inner.compute
            && node.term == Pointwise::product(node.inputs.len())
    };
    let count = inner.inputs.len() + outer.inputs.len() - 1;
    if !products(inner) || !products(outer) || inner.inputs.is_empty() || count > MOST_INPUTS {
        return None;
    }
    // Each mode must keep its part: one that the writer sums may not meet its namesake, nor a broadcast one vanish.
    let modes = |value: usize| &graph.values[value].modes;
    let around = || outer.inputs.iter().map(|read| read.value).chain([outer.output]).flat_map(modes);
    let inside = || inner.inputs.iter().flat_map(|read| modes(read.value));
    let kept = modes(inner.output);
    if inside().any(|mode| !kept.contains(mode) && around().any(|other| other == mode))
        || kept.iter().any(|mode| !inside().any(|other| other == mode))
    {
        return None;
    }
    let inputs = inner.inputs.iter().chain(outer.inputs.iter().filter(|&other| *other != read)).cloned().collect();
    let statements = [&inner.statements[..], &outer.statements].concat();
    let node = Node { inputs, term: Pointwise::product(count), statements, ..outer.clone() };
    if volume(graph, &node) > MOST_REPEATS * (volume(graph, inner) + volume(graph, outer)) {
        return None;
    }
    let mut fused = reader.clone();
    fused.nodes[at] = node;
    Some(fused)
}

/// The writers and the reader as one group, for each sensible choice of outer modes. Only a group that works on whole
/// rows may have none.
fn grouped(graph: &Graph, writers: &[&Unit], reader: &Unit, by_rows: bool) -> Vec<Unit> {
    let nodes = writers.iter().flat_map(|writer| &writer.nodes).chain(&reader.nodes);
    let is_written = |read: &Read| writers.iter().any(|writer| writer.last().output == read.value);
    if nodes.clone().count() > MOST_STEPS || reader.last().epilogue.inputs.iter().any(is_written) {
        return Vec::new();
    }
    let mut outer = graph.values[reader.last().output].modes.clone();
    for node in nodes.clone() {
        outer.retain(|mode| graph.values[node.output].modes.contains(mode));
    }
    let mut unit = Unit { nodes: nodes.cloned().collect(), outer, seconds: 0.0 };
    // A source that lacks an outer mode is read again for each of its values, so try without it, largest source first.
    let mut sources: Vec<usize> = unit.sources(graph).collect();
    sources.sort_by_key(|&value| std::cmp::Reverse(graph.bytes(value)));
    let mut units: Vec<Unit> = Vec::new();
    for source in [None].into_iter().chain(sources.into_iter().map(Some)) {
        unit.outer.retain(|mode| source.is_none_or(|value| graph.values[value].modes.contains(mode)));
        if (by_rows || !unit.outer.is_empty()) && units.last().is_none_or(|last| last.outer != unit.outer) {
            units.push(unit.clone());
        }
    }
    units
}
