//! A formula's reductions: their dtypes, and the nodes that they are made of.

use super::draft::{Draft, Mark, Term};
use super::typing::{Typed, is_inexact};
use crate::error::Error;
use crate::program::rows::{normalised_power, shifted_power};
use crate::program::{Node, Op, sweep};
use crate::syntax::formula::Reduction;
use crate::types::{Binary, DType, Mode, Modes, Reduce, Reducer, Scalar, Unary};

/// A sum is split into at most this many sums of its terms.
const MOST_ADDENDS: usize = 64;

/// The narrower of the integers in which kernels count to `count`.
pub(super) fn counter(count: usize) -> DType {
    if i32::try_from(count).is_ok() { DType::I32 } else { DType::I64 }
}

/// The dtype of a sum or a product of many such terms.
pub(super) fn widened(dtype: DType) -> DType {
    match dtype {
        _ if is_inexact(dtype) => dtype.promoted(),
        _ if dtype.is_integer() && !dtype.is_signed_integer() => DType::U64,
        _ => DType::I64,
    }
}

impl Draft {
    /// The reduction of `x` along `modes`. A fault in its dtype is a text.
    pub(super) fn reduction(
        &mut self,
        reduction: Reduction,
        modes: &[Mode],
        x: Typed,
    ) -> Result<Result<Typed, String>, Error> {
        let (exact, is_empty) = (!is_inexact(x.dtype), modes.iter().any(|&mode| self.graph.extents[mode] == 0));
        let dtype = match reduction {
            Reduction::Value(Reduce::Sum | Reduce::Product) => widened(x.dtype),
            Reduction::Value(Reduce::Mean | Reduce::LogSumExp) | Reduction::Softmax if exact => DType::F64,
            Reduction::Value(Reduce::Mean) => x.dtype.promoted(),
            _ if x.dtype.is_complex() => return Ok(Err(format!("this takes real numbers, not {}", x.dtype))),
            Reduction::Value(Reduce::LogSumExp) | Reduction::Softmax => x.dtype.promoted(),
            _ => x.dtype,
        };
        let term = x.within(dtype);
        let term = match reduction {
            Reduction::Value(Reduce::Sum) if is_empty => self.literal(0),
            Reduction::Value(Reduce::Product) if is_empty => self.literal(1),
            Reduction::Value(Reduce::LogSumExp) if is_empty => self.literal(f64::NEG_INFINITY),
            Reduction::Value(reduce) | Reduction::Position(reduce) if is_empty => {
                return Err(Error::EmptyReduction { reduce });
            }
            Reduction::Value(Reduce::Sum) => self.sum(term, modes, dtype),
            Reduction::Value(Reduce::Mean) => {
                let (sum, count) = (self.sum(term, modes, dtype), self.size(modes));
                let m = self.math(dtype);
                m.divide(sum, m.number(count))
            }
            Reduction::Value(Reduce::LogSumExp) => self.log_sum_exp(term, modes, dtype),
            // One mode at a time, the gradient of an extreme finds its lowest index in the order written.
            Reduction::Value(reduce) => {
                modes.iter().rev().fold(term, |term, &mode| self.reduce(term, &[mode], reduce.reducer(), dtype))
            }
            Reduction::Position(reduce) => self.select(term, modes[0], reduce == Reduce::Max, dtype),
            Reduction::Softmax => self.softmax(term, modes[0], dtype),
        };
        let dtype = if matches!(reduction, Reduction::Position(_)) { DType::I64 } else { dtype };
        Ok(Ok(match x.weak {
            Some(weak) => Typed::weak(term, dtype, weak.has_index, f64::INFINITY),
            None => Typed::strong(self.tensor(term, dtype), dtype),
        }))
    }

    /// Reduces along `modes`, which are not empty ranges. Along one that `x` lacks, all the terms are equal.
    pub(super) fn reduce(&mut self, x: Term, modes: &[Mode], reducer: Reducer, dtype: DType) -> Term {
        let own = self.modes(x);
        let (present, absent): (Modes, Modes) = modes.iter().copied().partition(|mode| own.contains(mode));
        let mut total = match x {
            Term::Value(value) if !present.is_empty() => {
                let node = Node { reducer, ..self.node(&[value], dtype.accumulator()) };
                Term::Value(self.add(node, &present, dtype, Mark::None))
            }
            _ => x,
        };
        for mode in absent {
            let (count, m) = (self.graph.extents[mode] as u64, self.math(dtype));
            total = match reducer {
                Reducer::Sum if count > 1 => m.multiply(total, m.number(count)),
                Reducer::Product => m.raise(total, count),
                _ => total,
            };
        }
        total
    }

    /// The sum along `modes`. Where `x` adds a matrix product's terms to others, each is summed apart.
    pub(super) fn sum(&mut self, x: Term, modes: &[Mode], dtype: DType) -> Term {
        let mut addends = vec![(x, Binary::Add)];
        let (mut at, mut has_product) = (0, false);
        while let Some(&(term, sign)) = addends.get(at).filter(|_| addends.len() < MOST_ADDENDS && !modes.is_empty()) {
            at += 1;
            let Term::Value(value) = term else { continue };
            let Some(writer) = self.writer(value).filter(|&writer| self.fits(writer, dtype.accumulator())) else {
                continue;
            };
            let node = &self.graph.nodes[writer];
            has_product |= self.expands_product(node);
            if let [Op::Binary(join @ (Binary::Add | Binary::Subtract), ..)] = *node.term.ops()
                && node.compute != DType::Bool
                && let [left, right] = self.open(value, writer)[..]
            {
                at -= 1;
                addends[at].0 = Term::Value(left);
                addends.insert(at + 1, (Term::Value(right), if join == sign { Binary::Add } else { Binary::Subtract }));
            }
        }
        if !has_product {
            return self.reduce(x, modes, Reducer::Sum, dtype);
        }
        let first = self.reduce(addends[0].0, modes, Reducer::Sum, dtype);
        addends[1..].iter().fold(first, |total, &(term, sign)| {
            let part = self.reduce(term, modes, Reducer::Sum, dtype);
            self.math(dtype).binary(sign, total, part)
        })
    }

    /// `log Σ exp(x - shift) + shift`. The shift is the greatest term, kept finite so that infinities do not cancel.
    fn log_sum_exp(&mut self, x: Term, modes: &[Mode], dtype: DType) -> Term {
        let (compute, greatest) = (dtype.accumulator(), self.reduce(x, modes, Reducer::Max, dtype));
        let largest = Scalar::from(sweep::largest(compute));
        let m = self.math(compute);
        let finite =
            m.binary(Binary::Min, m.binary(Binary::Max, greatest, m.negate(m.number(largest))), m.number(largest));
        let finite = self.tensor(finite, compute);
        let shift = Term::Value(self.convert(finite, compute, Mark::Constant));
        let m = self.math(compute);
        let power = m.unary(Unary::Exp, m.subtract(x, shift));
        let total = self.reduce(power, modes, Reducer::Sum, compute);
        let m = self.math(dtype);
        m.add(m.unary(Unary::Log, total), shift)
    }

    /// The position of the greatest or the least along `mode`.
    pub(super) fn select(&mut self, x: Term, mode: Mode, greatest: bool, dtype: DType) -> Term {
        match x {
            Term::Value(value) if self.modes(x).contains(&mode) => {
                let node = Node {
                    reducer: Reducer::Select { greatest, count: 1 },
                    ..self.node(&[value], dtype.accumulator())
                };
                Term::Value(self.add(node, &[mode], counter(self.graph.extents[mode]), Mark::None))
            }
            _ => self.literal(0),
        }
    }

    fn softmax(&mut self, x: Term, mode: Mode, dtype: DType) -> Term {
        if !self.modes(x).contains(&mode) {
            let (count, m) = (self.graph.extents[mode] as u64, self.math(dtype));
            return m.divide(m.unary(Unary::Exp, m.subtract(x, x)), m.number(count));
        }
        let (x, compute) = (self.tensor(x, dtype), dtype.accumulator());
        let peak = self.add(Node { reducer: Reducer::Max, ..self.node(&[x], compute) }, &[mode], compute, Mark::Row);
        let total =
            self.add(Node { term: shifted_power(), ..self.node(&[x, peak], compute) }, &[mode], compute, Mark::Row);
        let last = Node { term: normalised_power(), ..self.node(&[x, peak, total], compute) };
        Term::Value(self.add(last, &[], dtype, Mark::Row))
    }
}
