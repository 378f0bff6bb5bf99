//! Collects single operations in steps: in the term of a reduction, the prologue of a matrix product's input, or the
//! epilogue of the reduction whose value they take. What is left over is stored.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Policy;
use super::draft::{Draft, Mark, Term, renaming};
use crate::program::{Arg, Epilogue, Lookup, Node, Op, Pointwise, Read};
use crate::types::{Binary, DType, Reducer, Unary};

/// The most operations in an expression, which bounds a kernel's code and its buffers.
const MOST_OPERATIONS: usize = 40;
/// A step of so few points costs no more than its launch, so repeating work in it is free.
const SMALL_VOLUME: f64 = 4096.0;
/// A value that its reader would make more often than this is made once and stored.
const MOST_REPEATS: f64 = 2.0;

/// A node as a reader of its value sees it.
#[derive(Clone)]
struct Opened {
    value: usize,
    node: usize,
    inputs: SmallVec<[usize; 3]>,
    /// Whether the step that it joins is the only way from it to the results.
    is_private: bool,
}

/// The pointwise nodes that become one expression.
#[derive(Default)]
struct Region {
    /// Each comes before its inputs.
    inner: Vec<Opened>,
    /// The values that the expression reads, each with how many private nodes read it.
    leaves: Vec<(usize, usize)>,
    /// The reduction whose epilogue the expression is.
    core: Option<Opened>,
}

impl Region {
    fn read(leaves: &mut Vec<(usize, usize)>, node: &Opened) {
        for &input in &node.inputs {
            match leaves.iter_mut().find(|leaf| leaf.0 == input) {
                Some(leaf) => leaf.1 += usize::from(node.is_private),
                None => leaves.push((input, usize::from(node.is_private))),
            }
        }
    }
}

struct Inliner<'a> {
    draft: &'a mut Draft,
    policy: Policy,
    /// By value: how often it is read, and whether a finished step reads it from memory.
    reads: Vec<usize>,
    stored: Vec<bool>,
    /// By node: whether it is worth making again, and whether it could be in the epilogue of a reduction.
    expanding: Vec<bool>,
    follows_reduction: Vec<bool>,
    has_prologues: bool,
}

fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(unary, _) => matches!(unary, Unary::Negate | Unary::Abs | Unary::Relu | Unary::Conjugate),
        Op::Binary(Binary::Divide, _, divisor) => matches!(divisor, Arg::Scalar(_)),
        Op::Binary(..) | Op::Compare(..) | Op::Select(..) => true,
        Op::Power(..) | Op::Erf(_) => false,
    }
}

impl Draft {
    /// Replaces the nodes by steps, of which the last write the results. Returns whether any product has a prologue.
    pub(super) fn inline(&mut self, policy: Policy) -> bool {
        let mut targets = Vec::new();
        for (at, result) in self.results.clone().into_iter().enumerate().filter(|it| !it.1.desc.is_empty()) {
            let value = self.tensor(result.term, result.desc.dtype());
            self.results[at].term = Term::Value(value);
            targets.push((value, self.argument_for(&result)));
        }
        let (reads, expanding) = (self.count_reads(), self.find_expanding());
        let (stored, follows_reduction) = (vec![false; reads.len()], self.find_followers(&reads));
        let mut inliner =
            Inliner { draft: self, policy, reads, stored, expanding, follows_reduction, has_prologues: false };
        let mut steps: Vec<Node> =
            targets.into_iter().rev().map(|(value, target)| inliner.result(value, target)).collect();
        for at in (0..inliner.draft.graph.nodes.len()).rev() {
            let node = &inliner.draft.graph.nodes[at];
            if node.outputs().any(|value| inliner.stored[value]) {
                let inputs = node.inputs.iter().map(|read| read.value).collect();
                steps.push(inliner.step(Opened { value: node.output, node: at, inputs, is_private: true }));
            }
        }
        let has_prologues = inliner.has_prologues;
        self.take_nodes();
        self.graph.nodes.extend(steps.into_iter().rev());
        has_prologues
    }

    /// For each node, whether it is a reduction or a function of one, with the same size and no other reader between.
    fn find_followers(&self, reads: &[usize]) -> Vec<bool> {
        let mut follows: Vec<bool> = Vec::new();
        for (at, node) in self.graph.nodes.iter().enumerate() {
            let leads = |read: &Read| {
                let is_private = reads[self.graph.root(read.value)] <= 2;
                let same_size = self.elements(read.value) == self.elements(node.output);
                is_private && same_size && self.writer(read.value).is_some_and(|writer| follows[writer])
            };
            follows.push(self.fits(at, node.compute) && (self.reduces(node) || node.inputs.iter().any(leads)));
        }
        follows
    }
}

impl Inliner<'_> {
    fn node(&self, at: usize) -> &Node {
        &self.draft.graph.nodes[at]
    }

    /// Whether all that read `value` are the `private` readers in the step at hand.
    fn owns(&self, value: usize, private: usize) -> bool {
        let root = self.draft.graph.root(value);
        self.reads[root] == private && !self.stored[root]
    }

    fn open(&mut self, value: usize, node: usize, is_private: bool) -> Opened {
        Opened { value, node, inputs: self.draft.open(value, node), is_private }
    }

    fn load(&mut self, value: usize) -> Read {
        self.stored[self.draft.graph.root(value)] = true;
        Read::plain(value)
    }

    /// The step that writes `value` to the result `target`: that which makes the value, or else a copy.
    fn result(&mut self, value: usize, target: usize) -> Node {
        let dtype = self.draft.dtype(target);
        let is_same = self.draft.dtype(value) == dtype && self.draft.elements(value) == self.draft.elements(target);
        let can_write = |node: &Node| {
            let is_diagonal = self.draft.elements(value) < self.draft.elements(node.output);
            node.indices.is_none() && !(node.sweep.is_some() && is_diagonal)
        };
        match self.draft.writer(value).filter(|&at| is_same && self.owns(value, 1) && can_write(self.node(at))) {
            Some(writer) => {
                let top = self.open(value, writer, true);
                Node { output: target, ..self.step(top) }
            }
            None => {
                let statements = self.draft.writer(value).map_or(Vec::new(), |at| self.node(at).statements.clone());
                Node { statements, ..Node::new(&[self.load(value)], dtype.accumulator(), target) }
            }
        }
    }

    /// The step that ends with the node `top`.
    fn step(&mut self, top: Opened) -> Node {
        let mut node = self.node(top.node).clone();
        if let Some(sweep) = &mut node.sweep {
            let own = self.draft.span(node.inputs.iter().map(|read| read.value));
            sweep.1.rename(renaming(&own, &self.draft.span(top.inputs.iter().copied())));
        }
        if matches!(self.draft.marks[top.node], Mark::Row | Mark::Sweep)
            || node.reducer.selects()
            || node.inputs.is_empty()
        {
            return Node { inputs: top.inputs.iter().map(|&value| self.load(value)).collect(), ..node };
        }
        if self.draft.reduces(&node) || node.scatters() {
            // Slicing may give the step one more read, of the total so far.
            return self.reduction(top, self.policy.most_reads - 1);
        }
        let region = self.grow(top, node.compute, self.policy.most_reads - 1, true);
        let (expression, mut statements) = (self.express(&region), self.statements(&region));
        let lookups = self.lookups(&region);
        let inputs: Vec<Read> = region.leaves.iter().map(|leaf| self.load(leaf.0)).collect();
        let Some(core) = region.core else {
            return Node { inputs: inputs.into(), term: expression, lookups, statements, ..node };
        };
        let core = self.reduction(core, self.policy.most_reads - inputs.len().max(1));
        statements.splice(0..0, core.statements.iter().cloned());
        Node { epilogue: Epilogue { inputs, expression }, output: node.output, statements, ..core }
    }

    /// The step for a reduction, with no epilogue and at most `budget` reads.
    fn reduction(&mut self, mut top: Opened, budget: usize) -> Node {
        let node = self.node(top.node).clone();
        if self.draft.expands_product(&node) {
            let mut statements = Vec::new();
            let (positions, lookups) = self.draft.gather_factors(&mut top.inputs, top.value, budget.saturating_sub(2));
            let all = top.inputs.iter().chain(&positions);
            let inputs = all.map(|&value| self.factor(value, node.compute, &mut statements)).collect();
            statements.extend(node.statements.iter().cloned());
            return Node { inputs, statements, lookups, ..node };
        }
        // Like reductions along one mode after another are one.
        while let [only] = top.inputs[..]
            && let Some(inner) = self.draft.writer(only).filter(|&at| self.draft.fits(at, node.compute))
            && node.reducer != Reducer::Sum
            && self.node(inner).reducer == node.reducer
            && self.owns(only, 1)
        {
            top.inputs = self.draft.open(only, inner);
        }
        let region = self.grow(top, node.compute, budget, false);
        let (term, lookups, statements) = (self.express(&region), self.lookups(&region), self.statements(&region));
        Node { inputs: region.leaves.iter().map(|leaf| self.load(leaf.0)).collect(), term, lookups, statements, ..node }
    }

    /// How a matrix product reads `value`: through a prologue if it is a function of one tensor, or else as it is.
    fn factor(&mut self, value: usize, compute: DType, statements: &mut Vec<Arc<str>>) -> Read {
        let is_function = |&at: &usize| self.draft.fits(at, compute) && !self.draft.reduces(self.node(at));
        let Some(writer) = self.draft.writer(value).filter(is_function) else { return self.load(value) };
        let (is_private, follows) = (self.owns(value, 1), self.follows_reduction[writer]);
        let top = self.open(value, writer, is_private);
        let region = self.grow(top, compute, self.policy.most_reads, false);
        let (prologue, &[(leaf, _)]) = (self.express(&region), &region.leaves[..]) else { return self.load(value) };
        let read = match prologue.ops() {
            [] => self.load(leaf),
            [Op::Unary(Unary::Conjugate, _)] => {
                Read { conjugate: self.draft.dtype(leaf).is_complex(), ..self.load(leaf) }
            }
            [Op::Unary(Unary::Conjugate, _), ..] => return self.load(value),
            _ if !self.policy.prologues || !is_private || follows => return self.load(value),
            _ => Read { prologue, ..self.load(leaf) },
        };
        self.has_prologues |= !read.prologue.is_identity();
        statements.extend(self.statements(&region));
        read
    }

    /// The region of `top` with at most `budget` leaves. Later nodes are decided first, so that all the readers of a value
    /// that can join have joined by the time that it is decided.
    fn grow(&mut self, top: Opened, compute: DType, budget: usize, takes_core: bool) -> Region {
        let volume = self.draft.size(&self.draft.span(top.inputs.iter().copied()));
        let (mut region, mut refused) = (Region::default(), Vec::new());
        Region::read(&mut region.leaves, &top);
        region.inner.push(top);
        loop {
            let undecided = region.leaves.iter().enumerate().filter(|(_, leaf)| !refused.contains(&leaf.0));
            let latest = undecided.filter_map(|(at, leaf)| Some((self.draft.writer(leaf.0)?, at))).max();
            let Some((writer, at)) = latest else { return self.ordered(region) };
            let ((value, private), node) = (region.leaves[at], self.node(writer));
            let (is_private, repeats) = (self.owns(value, private), volume / self.draft.elements(value));
            refused.push(value);
            let is_gather = self.draft.marks[writer] == Mark::Gather && self.can_load(&region, value, writer, compute);
            if !(is_gather || self.draft.fits(writer, compute)) || self.stored[node.output] {
                continue;
            }
            if self.draft.reduces(node) {
                // The core needs reads of its own in place of this one.
                let has_room = region.leaves.len() + node.inputs.len() <= budget + 2;
                let is_free = region.core.is_none() && self.lookups(&region).is_empty();
                if takes_core && is_free && is_private && repeats == 1.0 && has_room {
                    region.leaves.remove(at);
                    region.core = Some(self.open(value, writer, true));
                }
                continue;
            }
            let is_once = repeats <= MOST_REPEATS || volume <= SMALL_VOLUME;
            let is_remade = self.expanding[writer] && (is_once || node.term.ops().iter().all(is_cheap));
            // A step has one core, so a function of another reduction is better off in that one's epilogue.
            let has_own_core = region.core.is_some() && self.follows_reduction[writer];
            let pays = match is_gather {
                true => is_once || self.draft.repeats_gathers(),
                false => node.term.is_identity() || is_remade || (is_private && is_once && !has_own_core),
            };
            if !pays || region.inner.len() == MOST_OPERATIONS {
                continue;
            }
            let (opened, mut leaves) = (self.open(value, writer, is_private), region.leaves.clone());
            leaves.remove(at);
            Region::read(&mut leaves, &opened);
            let core_reads = region.core.as_ref().map(|core| core.inputs.len() - 1);
            let spare = self.draft.spare_reads(leaves.iter().map(|leaf| leaf.0).filter(|_| core_reads.is_none()));
            if leaves.len() + core_reads.unwrap_or(0) <= budget + spare {
                region.leaves = leaves;
                region.inner.push(opened);
            }
        }
    }

    /// Whether the step of `region` can make the gather `writer`, which it reads as `value`, as it loads an input.
    fn can_load(&self, region: &Region, value: usize, writer: usize, compute: DType) -> bool {
        let (graph, gather, top) = (&self.draft.graph, self.node(writer), &region.inner[0]);
        let along = self.draft.span(gather.inputs[1..].iter().map(|read| read.value));
        let is_kept = |&mode: &usize| graph.values[top.value].modes.contains(&graph.seen(value, mode));
        // An input has one set of positions, and an epilogue has none.
        region.inner.iter().all(|opened| opened.node != writer)
            && region.core.is_none()
            && (compute.is_complex() || !self.draft.dtype(value).is_complex())
            && !(self.node(top.node).scatters() && along.iter().any(is_kept))
    }

    /// `region` with its value as the first leaf, if it has no operation. The other leaves are then positions.
    fn ordered(&self, mut region: Region) -> Region {
        if region.core.is_none() && region.inner.iter().all(|opened| self.node(opened.node).term.is_identity()) {
            let mut value = region.inner[0].inputs[0];
            while let Some(opened) = region.inner.iter().find(|opened| opened.value == value) {
                value = opened.inputs[0];
            }
            region.leaves.sort_by_key(|leaf| leaf.0 != value);
        }
        region
    }

    /// The lookups of the region's nodes, for a step whose inputs are the leaves.
    fn lookups(&self, region: &Region) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for Opened { node, inputs, .. } in &region.inner {
            let leaf = |input: usize| {
                let found = inputs.get(input).and_then(|value| region.leaves.iter().position(|leaf| leaf.0 == *value));
                found.unwrap_or(region.leaves.len())
            };
            let own = self.node(*node).lookups.iter();
            lookups.extend(own.map(|it| Lookup { tensor: leaf(it.tensor), positions: leaf(it.positions), ..*it }));
        }
        lookups
    }

    /// The region as a function of its core, if it has one, and then of its leaves.
    fn express(&self, region: &Region) -> Pointwise {
        let operands = region.core.iter().map(|core| core.value).chain(region.leaves.iter().map(|leaf| leaf.0));
        let mut args: FxHashMap<usize, Arg> = operands.zip((0..).map(Arg::operand)).collect();
        let mut expression = Pointwise::default();
        for Opened { value, node, inputs, .. } in region.inner.iter().rev() {
            let arg = expression.inline(&self.node(*node).term, |operand| args[&inputs[operand]]);
            args.insert(*value, arg);
        }
        expression
    }

    fn statements(&self, region: &Region) -> Vec<Arc<str>> {
        region.inner.iter().rev().flat_map(|opened| self.node(opened.node).statements.iter().cloned()).collect()
    }
}
