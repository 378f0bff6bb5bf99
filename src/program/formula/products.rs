//! Finds the sums of products, across statements too, and orders each as an einsum is ordered.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::draft::{Draft, Mark, Term, distinct};
use super::typing::is_inexact;
use crate::error::Result;
use crate::order::{self, Network, Objective};
use crate::program::{Arg, Node, Op};
use crate::types::{Binary, DType, Mode, Modes, Reducer, Unary};

/// A product that others read too is multiplied out again only while the sum has fewer factors than this.
const MOST_REPEATED: usize = 32;

/// What the order of a product in some dtype is to minimise.
type Goal<'a> = dyn Fn(DType) -> Result<Objective> + 'a;

/// For each value that a pass has replaced, the one with the same modes that stands for it.
pub(super) type Replacements = FxHashMap<usize, usize>;

/// A sum of one product.
#[derive(Default)]
struct Product {
    /// Each is multiplied or divided by. A divisor has no summed mode.
    factors: Vec<(Term, Binary)>,
    summed: Modes,
    /// The statements of the nodes that it is made of, each with the modes that the node sums.
    statements: Vec<(Vec<Arc<str>>, Modes)>,
}

impl Draft {
    /// Replaces each sum of a product by steps of two factors, in the order that is best for `objective`.
    pub fn order_products(&mut self, objective: &Goal<'_>) -> Result<()> {
        self.narrow_diagonals();
        let (reads, expanding) = (self.count_reads(), self.find_expanding());
        let (mut needed, mut products) = (vec![false; reads.len()], FxHashMap::default());
        let root = |draft: &Draft, term: Term| {
            if let Term::Value(value) = term { Some(draft.graph.root(value)) } else { None }
        };
        let results = self.results.iter().filter(|result| !result.desc.is_empty());
        results.filter_map(|result| root(self, result.term)).for_each(|value| needed[value] = true);
        for at in (0..self.graph.nodes.len()).rev() {
            let node = &self.graph.nodes[at];
            if !node.outputs().any(|value| needed[value]) {
                continue;
            }
            let is_addressed = matches!(self.marks[at], Mark::Addressed(_));
            if node.reducer == Reducer::Sum && node.term.is_identity() && self.reduces(node) && !is_addressed {
                let product = self.factors(at, &reads, &expanding, &needed);
                product.factors.iter().filter_map(|factor| root(self, factor.0)).for_each(|value| needed[value] = true);
                products.insert(at, product);
            } else {
                node.inputs.iter().for_each(|read| needed[self.graph.root(read.value)] = true);
            }
        }

        let mut replaced = FxHashMap::default();
        for (at, (mut node, mark)) in self.take_nodes().into_iter().enumerate() {
            let old = node.indices.take().unwrap_or(node.output);
            let new = match products.remove(&at) {
                _ if !needed[old] => continue,
                Some(mut product) => {
                    product.factors.iter_mut().for_each(|factor| factor.0 = self.replacement(factor.0, &replaced));
                    self.contract(product, self.dtype(old), objective)?
                }
                None => self.add_again(node, old, mark, &replaced),
            };
            replaced.insert(old, new);
        }
        for at in 0..self.results.len() {
            self.results[at].term = self.replacement(self.results[at].term, &replaced);
        }
        Ok(())
    }

    /// Adds a node that wrote `old`, with the replacements of its inputs, and returns its new value.
    pub(super) fn add_again(&mut self, mut node: Node, old: usize, mark: Mark, replaced: &Replacements) -> usize {
        let kept = self.modes(Term::Value(old));
        let reduced = distinct(self.loops(&node).into_iter().filter(|mode| !kept.contains(mode)));
        node.inputs.iter_mut().for_each(|read| read.value = self.replaced_value(read.value, replaced));
        self.add(node, &reduced, self.dtype(old), mark)
    }

    /// `value`, or the same view of what has replaced its root.
    pub(super) fn replaced_value(&mut self, value: usize, replaced: &Replacements) -> usize {
        let Some(&new) = replaced.get(&self.graph.root(value)) else { return value };
        let view = self.graph.values[value].view.clone();
        self.view(new, |mode| view.as_ref().map_or(mode, |view| view.seen(mode)))
    }

    pub(super) fn replacement(&mut self, term: Term, replaced: &Replacements) -> Term {
        if let Term::Value(value) = term { Term::Value(self.replaced_value(value, replaced)) } else { term }
    }

    /// The factors of the sum that is node `sum`: through products, quotients and the sums that nothing else reads.
    fn factors(&mut self, sum: usize, reads: &[usize], expanding: &[bool], needed: &[bool]) -> Product {
        let (compute, output) = (self.graph.nodes[sum].compute, self.graph.nodes[sum].output);
        let (mut product, kept) = (Product::default(), self.modes(Term::Value(output)));
        // Each value comes with whether this sum is the only way from it to the results.
        let mut pending = vec![(output, true)];
        while let Some((value, is_private)) = pending.pop() {
            let is_private = value == output || (is_private && reads[self.graph.root(value)] == 1);
            let has_room = product.factors.len() + pending.len() < MOST_REPEATED;
            let is_free = |&at: &usize| value == output || !needed[self.graph.nodes[at].output];
            let writer = self.writer(value).filter(is_free).filter(|&at| is_private || (expanding[at] && has_room));
            let Some(writer) = writer.filter(|&at| self.multiplies(at, compute)) else {
                product.factors.push((Term::Value(value), Binary::Multiply));
                continue;
            };
            let (node, inputs) = (self.graph.nodes[writer].clone(), self.open(value, writer));
            let term = |arg: Arg| match arg {
                Arg::Scalar(index) => Term::Number(index.into()),
                Arg::Operand(index) | Arg::Result(index) => Term::Value(inputs[usize::from(index)]),
            };
            let (first, second) = match *node.term.ops() {
                [Op::Binary(join, a, b)] => (term(a), Some((term(b), join))),
                [Op::Unary(_, x)] => (term(x), Some((self.literal(-1), Binary::Multiply))),
                _ => (Term::Value(inputs[0]), None),
            };
            if second.is_some_and(|(x, join)| join == Binary::Divide && self.modes(x).iter().any(|m| !kept.contains(m)))
            {
                product.factors.push((Term::Value(value), Binary::Multiply));
                continue;
            }
            for (term, join) in second.into_iter().chain([(first, Binary::Multiply)]) {
                match (term, join) {
                    (Term::Value(value), Binary::Multiply) => pending.push((value, is_private)),
                    _ => product.factors.push((term, join)),
                }
            }
            let seen = self.modes(Term::Value(value));
            product
                .statements
                .push((node.statements, self.span(inputs).into_iter().filter(|mode| !seen.contains(mode)).collect()));
        }
        let modes = distinct(product.factors.iter().flat_map(|factor| self.modes(factor.0)));
        product.summed = modes.into_iter().filter(|mode| !kept.contains(mode)).collect();
        product
    }

    /// Whether the node is a sum, a product or a quotient that can become part of a sum in `compute`.
    fn multiplies(&self, at: usize, compute: DType) -> bool {
        let node = &self.graph.nodes[at];
        // A product of floats loses nothing in a wider float.
        let widens = is_inexact(node.compute)
            && DType::promote([node.compute, compute]) == compute
            && node.term.as_join() == Some(Binary::Multiply)
            && node.inputs.iter().all(|read| DType::promote([self.dtype(read.value), node.compute]) == node.compute);
        let is_exact = compute == DType::I64 && self.is_made_of_bytes(at, true);
        let is_multiplicative = matches!(
            node.term.ops(),
            [] | [Op::Binary(Binary::Multiply | Binary::Divide, ..) | Op::Unary(Unary::Negate, _)]
        );
        is_multiplicative && node.reducer == Reducer::Sum && (self.fits(at, compute) || widens || is_exact)
    }

    /// Whether the node is an i32 that a byte is cast to, or with `may_multiply` a product of two bytes. Neither wraps.
    fn is_made_of_bytes(&self, at: usize, may_multiply: bool) -> bool {
        let node = &self.graph.nodes[at];
        let is_byte = |value: usize| {
            matches!(self.dtype(value), DType::I8 | DType::U8)
                || (may_multiply && self.writer(value).is_some_and(|writer| self.is_made_of_bytes(writer, false)))
        };
        let has_form = match node.inputs[..] {
            [_] => node.term.is_identity(),
            _ => may_multiply && node.term.as_join() == Some(Binary::Multiply),
        };
        has_form
            && self.fits(at, DType::I32)
            && !self.reduces(node)
            && node.inputs.iter().all(|read| is_byte(read.value))
    }

    /// Adds the nodes of `product`. The factors that have no summed mode are applied to the sum.
    fn contract(&mut self, product: Product, dtype: DType, objective: &Goal<'_>) -> Result<usize> {
        let Product { factors, summed, statements } = product;
        let is_inner = |factor: &(Term, Binary)| self.modes(factor.0).iter().any(|mode| summed.contains(mode));
        let (inner, outer): (Vec<_>, Vec<_>) = factors.into_iter().partition(is_inner);
        let mut tensors: Vec<usize> = inner.iter().map(|factor| self.tensor(factor.0, dtype)).collect();
        let modes = self.span(tensors.iter().copied());
        let number = |mode: &Mode| modes.iter().position(|own| own == mode).unwrap_or(0);
        let network = Network {
            inputs: tensors.iter().map(|&value| self.graph.values[value].modes.iter().map(number).collect()).collect(),
            output: modes.iter().filter(|mode| !summed.contains(mode)).map(number).collect(),
            extents: modes.iter().map(|&mode| self.graph.extents[mode]).collect(),
            groups: Vec::new(),
        };
        let pairs = match tensors.len() {
            1 => Vec::new(),
            2 => vec![[0, 1]],
            _ => order::best(&network, objective(dtype)?, None, None).pairs,
        };
        // f16 lacks the range for values that the formula does not name; bf16 has it.
        let between = if dtype == DType::F16 { DType::F32 } else { dtype };
        let mut users = vec![0usize; modes.len()];
        network.inputs.iter().chain([&network.output]).flatten().for_each(|&mode| users[mode] += 1);
        let mut step = |draft: &mut Draft, inputs: &[usize], is_last: bool| {
            inputs.iter().flat_map(|&value| &draft.graph.values[value].modes).for_each(|mode| users[number(mode)] -= 1);
            let (reduced, kept): (Modes, Modes) =
                draft.span(inputs.iter().copied()).into_iter().partition(|mode| users[number(mode)] == 0);
            kept.iter().for_each(|mode| users[number(mode)] += 1);
            // A step belongs to the statements whose sums it does. The last also takes those that have no sum.
            let sums = |name: &Arc<str>| statements.iter().any(|other| other.0.contains(name) && !other.1.is_empty());
            let is_own = |(names, modes): &&(Vec<Arc<str>>, Modes)| {
                modes.iter().any(|mode| reduced.contains(mode))
                    || ((is_last || reduced.is_empty()) && !names.iter().any(sums))
            };
            draft.statements = statements.iter().rev().filter(is_own).flat_map(|own| own.0.clone()).collect();
            if draft.statements.is_empty() {
                draft.statements.clone_from(&statements[0].0);
            }
            let own = if is_last && outer.is_empty() { dtype } else { between };
            match inputs {
                [only] if reduced.is_empty() => *only,
                _ => draft.add(draft.node(inputs, dtype.accumulator()), &reduced, own, Mark::None),
            }
        };
        for (at, pair) in pairs.iter().enumerate() {
            // A mode that one factor alone has is summed first, unless that would keep rows from being grouped.
            let is_grouped = self.may_group(pair.map(|id| tensors[id]));
            let inputs = pair.map(|id| if is_grouped { tensors[id] } else { step(self, &[tensors[id]], false) });
            tensors.push(step(self, &inputs, at + 1 == pairs.len()));
        }
        let sum = if pairs.is_empty() { step(self, &tensors, true) } else { tensors[tensors.len() - 1] };
        let last = outer.len();
        let scaled = (1..).zip(outer).fold(Term::Value(sum), |total, (count, (factor, join))| {
            self.math(if count == last { dtype } else { between }).binary(join, total, factor)
        });
        Ok(self.tensor(scaled, dtype))
    }
}
