//! The order of an intermediate's axes: one that its writer and its reader both move in long runs.

use super::CostModel;
use super::graph::{Graph, Node};
use super::unit::Unit;
use crate::types::{Mode, Modes};

/// Below this size an intermediate stays in cache, and its layout hardly matters.
const WORTH_PRICING_BYTES: usize = 32 << 10;

/// The memory orders of the node's inputs, largest first.
fn input_orders(graph: &Graph, node: &Node, except: Option<usize>) -> Vec<Modes> {
    let mut values: Vec<usize> = node.inputs.iter().map(|read| read.value).filter(|&v| Some(v) != except).collect();
    values.sort_by_key(|&value| std::cmp::Reverse(graph.bytes(value)));
    values.into_iter().map(|value| graph.memory_order(value)).collect()
}

/// Those of `modes` that `keep` accepts, in the order in which `orders` first name them.
fn ordered(modes: &[Mode], orders: &[&Modes], keep: impl Fn(&Mode) -> bool) -> Modes {
    let mut result = Modes::new();
    for mode in orders.iter().copied().flatten().chain(modes) {
        if modes.contains(mode) && keep(mode) && !result.contains(mode) {
            result.push(*mode);
        }
    }
    result
}

fn joined(parts: &[&[Mode]]) -> Modes {
    parts.iter().copied().flatten().copied().collect()
}

/// Layouts that suit the writer. In the first, its largest input's order stays, and the new modes take the place of
/// the reduced ones. The others are the two layouts of a batched matrix product.
pub(crate) fn for_writer(graph: &Graph, node: &Node) -> Vec<Modes> {
    let modes = &graph.values[node.output].modes;
    let orders = input_orders(graph, node, None);
    let Some((large, others)) = orders.split_first() else { return vec![modes.clone()] };
    let others: Vec<&Modes> = others.iter().collect();
    let new = ordered(modes, &others, |mode| !large.contains(mode));
    let old = ordered(modes, &[large], |mode| large.contains(mode));
    let at = large.iter().position(|mode| !modes.contains(mode)).unwrap_or(0);
    let (batch, own): (Modes, Modes) =
        old.iter().copied().partition(|mode| others.iter().any(|order| order.contains(mode)));
    vec![joined(&[&old[..at], &new, &old[at..]]), joined(&[&batch, &own, &new]), joined(&[&batch, &new, &own])]
}

/// Layouts that make `value` an operand of a batched matrix product for `node`.
fn for_reader(graph: &Graph, node: &Node, value: usize) -> Vec<Modes> {
    let (modes, output) = (&graph.values[value].modes, graph.memory_order(node.output));
    let others = input_orders(graph, node, Some(value));
    let others: Vec<&Modes> = others.iter().collect();
    let shared = |mode: &Mode| others.iter().any(|order| order.contains(mode));
    let batch = ordered(modes, &[&output], |mode| output.contains(mode) && shared(mode));
    let summed = ordered(modes, &others, |mode| !output.contains(mode));
    let mut layouts = Vec::new();
    for order in [&output, modes] {
        let free = ordered(modes, &[order], |mode| output.contains(mode) && !shared(mode));
        layouts.extend([joined(&[&batch, &free, &summed]), joined(&[&batch, &summed, &free])]);
    }
    layouts
}

/// Gives every intermediate the layout that its writer likes best.
pub(super) fn follow_writers(graph: &mut Graph, nodes: &[Node]) {
    for node in nodes {
        if graph.values[node.output].argument.is_none() {
            graph.values[node.output].modes = for_writer(graph, node).swap_remove(0);
        }
    }
}

/// Prices other layouts of each large intermediate: from the result backwards, as its layout is given, then forwards.
pub(super) fn improve(graph: &mut Graph, units: &[Unit], model: &dyn CostModel) {
    let mut readers = vec![Vec::new(); graph.values.len()];
    for unit in units {
        unit.sources().for_each(|value| readers[value].push(unit));
    }
    for writer in units.iter().rev().chain(units) {
        let value = writer.last().output;
        if graph.values[value].argument.is_some() || graph.bytes(value) < WORTH_PRICING_BYTES {
            continue;
        }
        let mut layouts = vec![graph.values[value].modes.clone()];
        layouts.extend(for_writer(graph, writer.last()));
        for node in readers[value].iter().flat_map(|unit| &unit.nodes) {
            if node.inputs.iter().any(|read| read.value == value) {
                layouts.extend(for_reader(graph, node, value));
            }
        }
        let mut best = (f64::INFINITY, 0);
        for (index, layout) in layouts.iter().enumerate().filter(|(i, layout)| !layouts[..*i].contains(layout)) {
            graph.values[value].modes.clone_from(layout);
            let seconds: f64 = readers[value].iter().chain([&writer]).map(|unit| unit.price(graph, model)).sum();
            if seconds < best.0 {
                best = (seconds, index);
            }
        }
        graph.values[value].modes = layouts.swap_remove(best.1);
    }
}
