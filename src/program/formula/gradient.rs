//! Reverse-mode differentiation of a graph whose nodes are single operations.
//!
//! The gradient of `x` is `conj(∂y/∂x)ᵀ·cotangent`, so a real loss falls fastest against it.

use rustc_hash::FxHashMap;

use super::draft::{Draft, Mark, Term, Whole, distinct};
use super::math::Math;
use super::reductions::counter;
use super::typing::is_inexact;
use crate::program::{Arg, Comparison, Node, Op};
use crate::types::{Binary, DType, Mode, Modes, Reducer, Unary};

/// The gradient so far of each value that is no view, in that value's modes.
type Adjoints = FxHashMap<usize, Term>;

impl Draft {
    /// Adds the nodes for the gradients of the operands that are `wanted`. Each seed is a result and its cotangent.
    pub(super) fn differentiate(&mut self, seeds: &[(Whole, Term)], wanted: &[Whole]) -> Vec<Term> {
        let value = |whole: &Whole| if let Term::Value(value) = whole.term { Some(value) } else { None };
        let mut varies = vec![false; self.graph.values.len()];
        wanted.iter().filter_map(value).for_each(|operand| varies[operand] = true);
        for (node, &mark) in self.graph.nodes.iter().zip(&self.marks) {
            let flows = is_inexact(self.dtype(node.output)) && mark != Mark::Constant;
            varies[node.output] = flows && node.inputs.iter().any(|read| varies[self.graph.root(read.value)]);
        }
        let (mut adjoints, forward) = (Adjoints::default(), self.graph.nodes.len());
        for (result, cotangent) in seeds {
            if let Some(value) = value(result).filter(|&value| varies[self.graph.root(value)]) {
                self.contribute(&mut adjoints, value, *cotangent, &result.modes, result.desc.dtype());
            }
        }
        for at in (0..forward).rev() {
            let node = self.graph.nodes[at].clone();
            let Some(&adjoint) = adjoints.get(&node.output) else { continue };
            self.statements = node.statements.iter().map(|name| format!("{name}'").into()).collect();
            let own = self.dtype(node.output);
            let dtype = if own.accumulator() == node.compute { own.promoted() } else { node.compute };
            if let Mark::Addressed(addressing) = self.marks[at] {
                let (partial, loops) = self.transposed(&node, addressing, adjoint, dtype);
                self.contribute(&mut adjoints, node.inputs[0].value, partial, &loops, dtype);
                continue;
            }
            // A softmax's maximum and sum are accounted for by the rule for its last step.
            let inputs = if self.marks[at] == Mark::Row { 1 } else { node.inputs.len() };
            for (input, read) in node.inputs[..inputs].iter().enumerate() {
                if varies[self.graph.root(read.value)] {
                    let partial = self.partial(at, input, adjoint, dtype);
                    self.contribute(&mut adjoints, read.value, partial, &self.loops(&node), dtype);
                }
            }
        }
        let zero = self.literal(0);
        wanted
            .iter()
            .map(|operand| value(operand).and_then(|value| adjoints.get(&value).copied()).unwrap_or(zero))
            .collect()
    }

    /// Adds `partial`, which is a gradient at each point of `loops` in the arithmetic of `dtype`, to that of `value`.
    fn contribute(&mut self, adjoints: &mut Adjoints, value: usize, partial: Term, loops: &[Mode], dtype: DType) {
        let (root, own) = (self.graph.root(value), self.graph.values[value].modes.clone());
        let is_shared = |mode: &Mode| !own.contains(mode) && self.graph.extents[*mode] > 1;
        let summed = self.sum(partial, &loops.iter().copied().filter(is_shared).collect::<Modes>(), dtype);
        let (summed, dtype) = (self.tensor(summed, dtype), self.dtype(root));
        let drops_part = self.dtype(summed).is_complex() && !dtype.is_complex();
        let summed = if drops_part { self.convert(summed, dtype, Mark::None) } else { summed };

        // A view's modes get back their first names. Off its diagonal, the view sees nothing.
        let axes: Vec<(Mode, Mode)> =
            self.graph.values[root].modes.iter().map(|&m| (m, self.graph.seen(value, m))).collect();
        let first = |seen: Mode| axes.iter().find(|axis| axis.1 == seen).map_or(seen, |axis| axis.0);
        let mut term = Term::Value(self.view(summed, first));
        for &(mode, seen) in axes.iter().filter(|axis| first(axis.1) != axis.0) {
            let counter = counter(self.graph.extents[mode]);
            let [a, b] = [mode, first(seen)].map(|mode| self.position(mode, counter));
            let is_diagonal = self.math(counter).compare(Comparison::Equal, a, b);
            let m = self.math(dtype);
            term = m.select(is_diagonal, term, m.number(0));
        }
        let total = adjoints.get(&root).map_or(term, |&earlier| self.math(dtype).add(earlier, term));
        adjoints.insert(root, total);
    }

    /// The gradient of one input of a node at each point of its loops, where `adjoint` is that of its output.
    fn partial(&mut self, node: usize, input: usize, adjoint: Term, dtype: DType) -> Term {
        let (mark, node) = (self.marks[node], self.graph.nodes[node].clone());
        let (x, y) = (Term::Value(node.inputs[0].value), Term::Value(node.output));
        if mark == Mark::Row {
            let rows = self.modes(Term::Value(node.inputs[1].value));
            let along = distinct(self.loops(&node).into_iter().filter(|mode| !rows.contains(mode)));
            let weighted = self.math(dtype).multiply(adjoint, y);
            let mean = self.reduce(weighted, &along, Reducer::Sum, dtype);
            let m = self.math(dtype);
            return m.multiply(m.subtract(adjoint, mean), y);
        }
        let kept = self.modes(y);
        match (self.loops(&node).into_iter().find(|mode| !kept.contains(mode)), node.reducer, node.term.ops()) {
            (Some(mode), Reducer::Min | Reducer::Max, _) => {
                let winner = self.select(x, mode, node.reducer == Reducer::Max, dtype);
                let counter = counter(self.graph.extents[mode]);
                let position = self.position(mode, counter);
                let wins = self.math(counter).compare(Comparison::Equal, position, winner);
                let m = self.math(dtype);
                m.select(wins, adjoint, m.number(0))
            }
            (Some(mode), Reducer::Product, _) => {
                let others = self.product_of_others(x, mode, dtype);
                let m = self.math(dtype);
                m.multiply(adjoint, m.conjugate(others))
            }
            (.., &[op]) => pointwise(&self.math(dtype), &node, op, Arg::operand(input), adjoint, dtype),
            _ => adjoint,
        }
    }

    /// For each term of a product along `mode`, the product of the others, without a division by zero.
    fn product_of_others(&mut self, x: Term, mode: Mode, dtype: DType) -> Term {
        let dtype = dtype.accumulator();
        let m = self.math(dtype);
        let is_zero = m.is_zero(x);
        let (nonzero, zero) = (m.select(is_zero, m.number(1), x), m.select(is_zero, x, m.number(1)));
        let flag = m.select(is_zero, m.number(1), m.number(0));
        let [product, zeros, count] = [(nonzero, Reducer::Product), (zero, Reducer::Product), (flag, Reducer::Sum)]
            .map(|(term, reducer)| self.reduce(term, &[mode], reducer, dtype));
        let m = self.math(dtype);
        let others_are_nonzero = m.compare(Comparison::Equal, count, flag);
        m.multiply(m.divide(product, nonzero), m.select(others_are_nonzero, m.number(1), zeros))
    }
}

/// The gradient of the argument `wanted` of `op`, which is the term of `node`, where `g` is that of its value.
fn pointwise(m: &Math<'_>, node: &Node, op: Op, wanted: Arg, g: Term, dtype: DType) -> Term {
    let term = |arg: Arg| match arg {
        Arg::Scalar(index) => Term::Number(index.into()),
        Arg::Operand(index) | Arg::Result(index) => Term::Value(node.inputs[usize::from(index)].value),
    };
    let (y, zero, one) = (Term::Value(node.output), m.number(0), m.number(1));
    let times = |derivative: Term| m.multiply(g, m.conjugate(derivative));
    let over = |denominator: Term| m.divide(g, m.conjugate(denominator));
    let less = |a: Term, b: Term| m.compare(Comparison::Less, a, b);
    match op {
        Op::Unary(unary, x) => {
            let x = term(x);
            match unary {
                Unary::Negate => m.negate(g),
                Unary::Conjugate => m.conjugate(g),
                Unary::Abs if dtype.is_complex() => m.select(m.is_zero(x), zero, m.multiply(g, m.divide(x, y))),
                Unary::Abs => m.multiply(g, m.subtract(less(zero, x), less(x, zero))),
                Unary::Sqrt => over(m.multiply(y, m.number(2))),
                Unary::Exp => times(y),
                Unary::Log => over(x),
                Unary::Sin => times(m.unary(Unary::Cos, x)),
                Unary::Cos => m.negate(times(m.unary(Unary::Sin, x))),
                Unary::Tanh => times(m.subtract(one, m.multiply(y, y))),
                Unary::Sigmoid => times(m.multiply(y, m.subtract(one, y))),
                Unary::Relu => m.select(less(zero, x), g, zero),
                Unary::Reciprocal => m.negate(times(m.multiply(y, y))),
                Unary::Identity | Unary::Size => g,
            }
        }
        Op::Binary(binary, a, b) => {
            let (is_first, a, b) = (a == wanted, term(a), term(b));
            match binary {
                Binary::Subtract if !is_first => m.negate(g),
                Binary::Multiply => times(if is_first { b } else { a }),
                Binary::Divide if is_first => over(b),
                Binary::Divide => m.negate(times(m.divide(y, b))),
                Binary::Min | Binary::Max => {
                    let second_wins = if binary == Binary::Max { less(a, b) } else { less(b, a) };
                    if is_first { m.select(second_wins, zero, g) } else { m.select(second_wins, g, zero) }
                }
                Binary::LogAddExp => times(m.unary(Unary::Exp, m.subtract(if is_first { a } else { b }, y))),
                Binary::Add | Binary::Subtract => g,
            }
        }
        Op::Power(base, exponent) => {
            let (is_base, base, exponent) = (base == wanted, term(base), term(exponent));
            let (other, derivative) = match is_base {
                true => (exponent, m.multiply(m.power(base, m.subtract(exponent, one)), exponent)),
                false => (base, m.multiply(y, m.unary(Unary::Log, base))),
            };
            m.select(m.is_zero(other), zero, times(derivative))
        }
        Op::Erf(x) => {
            let bell = m.unary(Unary::Exp, m.negate(m.multiply(term(x), term(x))));
            times(m.multiply(bell, m.number(std::f64::consts::FRAC_2_SQRT_PI)))
        }
        Op::Select(condition, a, _) if a == wanted => m.select(term(condition), g, zero),
        Op::Select(condition, ..) => m.select(term(condition), zero, g),
        Op::Compare(..) => zero,
    }
}
