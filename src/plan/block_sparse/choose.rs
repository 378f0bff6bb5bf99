//! Chooses the order of a block-sparse contraction by the blocks that really meet.
//!
//! The dense planner proposes a few orders. Each is priced by pairing its blocks, and the best is improved by rotations.

use std::rc::Rc;

use crate::error::{Error, Result};
use crate::order::{self, Network, Objective, Pairs, SearchSettings};
use crate::program::block_sparse::{Meeting, Pattern, Rates, Sections, Uses};
use crate::spec::block_sparse::BlockContraction;
use crate::types::{Mode, Modes};

/// The most passes of rotations over a tree.
const SWEEPS: usize = 8;

/// The blocks and pairs that rotations may visit: so many times those of the order itself, and so many more.
const EFFORT: f64 = 8.0;
const LEAST_EFFORT: f64 = 1e4;

/// The dense network with the extent of each mode taken from its sections.
pub(crate) fn network(spec: &BlockContraction, extent: impl Fn(&[usize]) -> usize) -> Network {
    let extents: Vec<usize> = spec.sections.iter().map(|sections| extent(sections).max(1)).collect();
    let distinct = |modes: &Modes| -> Modes {
        let own = modes.iter().enumerate().filter(|&(at, mode)| extents[*mode] > 1 && !modes[..at].contains(mode));
        own.map(|(_, &mode)| mode).collect()
    };
    let inputs: Vec<Modes> = spec.inputs.iter().map(|input| distinct(&input.modes)).collect();
    let mut output = distinct(&spec.output);
    output.retain(|mode| inputs.iter().any(|own| own.contains(mode)));
    Network { inputs, output, extents, groups: spec.groups.clone() }
}

#[derive(Clone)]
struct Node {
    pattern: Rc<Pattern>,
    /// `None` for an input.
    children: Option<[usize; 2]>,
    price: f64,
}

/// An order, with the blocks of its result.
pub(super) struct Chosen {
    pub pairs: Pairs,
    pub result: Rc<Pattern>,
}

struct Pricer<'a> {
    sections: &'a Sections,
    rates: &'a Rates,
    /// The blocks and pairs that were visited so far.
    visited: f64,
}

impl Pricer<'_> {
    /// The step on two nodes, unless it costs `bound` or more.
    fn join(&mut self, nodes: [&Node; 2], keeps: impl Fn(Mode) -> bool, bound: f64) -> Result<Option<Node>> {
        let patterns = nodes.map(|node| &*node.pattern);
        let meeting = Meeting::new(patterns, keeps, self.sections);
        self.visited += (1 + patterns[0].count + patterns[1].count) as f64;
        if self.rates.price(&meeting, 0.0) >= bound {
            return Ok(None);
        }
        let pattern = meeting.pair(patterns, false)?.result;
        self.visited += meeting.pairs() + pattern.count as f64;
        let price = self.rates.price(&meeting, pattern.elements(self.sections));
        Ok((price < bound).then(|| Node { pattern: Rc::new(pattern), children: None, price }))
    }

    /// The tree of an order, unless it costs `bound` or more. Its root comes last.
    fn tree(&mut self, leaves: &[Node], output: &Modes, pairs: &Pairs, mut bound: f64) -> Result<Option<Vec<Node>>> {
        let mut uses = Uses::new(self.sections.len(), leaves.iter().map(|leaf| &leaf.pattern.modes).chain([output]));
        let mut nodes = leaves.to_vec();
        for &pair in pairs {
            pair.iter().for_each(|&id| uses.remove(&nodes[id].pattern.modes));
            let Some(node) = self.join(pair.map(|id| &nodes[id]), |mode| uses.of(mode) > 0, bound)? else {
                return Ok(None);
            };
            uses.add(&node.pattern.modes);
            bound -= node.price;
            nodes.push(Node { children: Some(pair), ..node });
        }
        Ok(Some(nodes))
    }

    /// Turns `(a·b)·c` at `top` into `(a·c)·b`, for the first choice of the three that is cheaper.
    fn rotate(&mut self, nodes: &mut [Node], top: usize) -> Option<()> {
        let [left, right] = nodes[top].children?;
        for (inner, c) in [(left, right), (right, left)] {
            let Some([first, second]) = nodes[inner].children else { continue };
            for (a, b) in [(first, second), (second, first)] {
                let (kept, bound) = (&nodes[top].pattern.modes, nodes[top].price + nodes[inner].price);
                let keeps = |mode: Mode| kept.contains(&mode) || nodes[b].pattern.modes.contains(&mode);
                let Ok(Some(lower)) = self.join([&nodes[a], &nodes[c]], keeps, bound) else { continue };
                let upper = self.join([&lower, &nodes[b]], |mode| kept.contains(&mode), bound - lower.price);
                let Ok(Some(upper)) = upper else { continue };
                nodes[inner] = Node { children: Some([a, c]), ..lower };
                nodes[top] = Node { children: Some([inner, b]), ..upper };
                return Some(());
            }
        }
        None
    }
}

/// The steps of a tree with `leaves` inputs, each subtree finished before the next.
fn steps(nodes: &[Node], leaves: usize) -> Pairs {
    let (mut tops, mut pending) = (Vec::new(), vec![nodes.len() - 1]);
    while let Some(id) = pending.pop() {
        if let Some(children) = nodes[id].children {
            tops.push((id, children));
            pending.extend(children);
        }
    }
    let mut ids: Vec<usize> = (0..nodes.len()).collect();
    tops.iter().rev().zip(leaves..).for_each(|(&(id, _), new)| ids[id] = new);
    tops.iter().rev().map(|(_, children)| children.map(|child| ids[child])).collect()
}

/// The orders to start from: the best for whole extents and for those of a typical block, and that from left to right.
fn proposals(spec: &BlockContraction, rates: &Rates, search: Option<SearchSettings>) -> Vec<Pairs> {
    let count = spec.inputs.len();
    let in_turn: Pairs = (1..count).map(|next| [if next == 1 { 0 } else { count + next - 2 }, next]).collect();
    if count < 3 {
        return vec![in_turn];
    }
    let whole = |sections: &[usize]| sections.iter().sum::<usize>();
    // The mean extent of the section in which an index lies.
    let typical =
        |own: &[usize]| (own.iter().map(|&n| (n as f64).powi(2)).sum::<f64>() / whole(own).max(1) as f64) as usize;
    let objective = Objective::time_on_a_core(2.0 * rates.element);
    let best = |network: Network, search| order::best(&network, objective, None, search).pairs;
    let mut orders = vec![best(network(spec, whole), search), best(network(spec, typical), None)];
    orders.extend(spec.groups.is_empty().then_some(in_turn));
    orders
}

/// The order for inputs with these blocks. One that is `given` is kept, and so are parentheses.
pub(super) fn choose(
    spec: &BlockContraction,
    inputs: &[&Rc<Pattern>],
    (given, search): (Option<&Pairs>, Option<SearchSettings>),
    rates: &Rates,
) -> Result<Chosen> {
    let uses = Uses::new(spec.sections.len(), inputs.iter().map(|input| &input.modes).chain([&spec.output]));
    let leaf = |input: &&Rc<Pattern>| match input.modes.iter().all(|&mode| uses.of(mode) > 1) {
        true => Rc::clone(input),
        false => Rc::new(input.reduced(|mode| uses.of(mode) > 1).0),
    };
    let leaves: Vec<Node> =
        inputs.iter().map(leaf).map(|pattern| Node { pattern, children: None, price: 0.0 }).collect();
    let orders = given.map_or_else(|| proposals(spec, rates, search), |given| vec![given.clone()]);
    let mut pricer = Pricer { sections: &spec.sections, rates, visited: 0.0 };
    let (mut best, mut failure, mut effort) = (Vec::new(), None, 0.0);
    for (_, pairs) in orders.iter().enumerate().filter(|&(at, pairs)| !orders[..at].contains(pairs)) {
        let bound = if best.is_empty() { f64::INFINITY } else { best.iter().map(|node: &Node| node.price).sum() };
        pricer.visited = 0.0;
        match pricer.tree(&leaves, &spec.output, pairs, bound) {
            Ok(Some(nodes)) => (best, effort) = (nodes, EFFORT * pricer.visited + LEAST_EFFORT),
            Ok(None) => {}
            Err(error) => failure = Some(error),
        }
    }
    if best.is_empty() {
        return Err(failure.unwrap_or_else(|| Error::descriptor("the contraction is too large to price")));
    }
    pricer.visited = 0.0;
    for _ in 0..if given.is_none() && spec.groups.is_empty() { SWEEPS } else { 0 } {
        let mut improved = false;
        for top in (leaves.len()..best.len()).rev() {
            improved |= pricer.visited < effort && pricer.rotate(&mut best, top).is_some();
        }
        if !improved {
            break;
        }
    }
    let pairs = given.cloned().unwrap_or_else(|| steps(&best, leaves.len()));
    Ok(Chosen { pairs, result: Rc::clone(&best[best.len() - 1].pattern) })
}
