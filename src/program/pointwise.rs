//! Pointwise expressions: what a step computes from a few elements, before and after its reduction.

use smallvec::SmallVec;

use crate::types::{Binary, Unary};

/// What an operation takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arg {
    /// One of the elements that the expression is applied to.
    Operand(u16),
    /// One of the run's scalars.
    Scalar(u16),
    /// The result of an earlier operation.
    Result(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Unary(Unary, Arg),
    Binary(Binary, Arg, Arg),
    /// 1 where the comparison holds, else 0. The dtype is never bool, and complex numbers are not ordered.
    Compare(Comparison, Arg, Arg),
    /// The second where the first, which is 0 or 1, is not 0; else the third.
    Select(Arg, Arg, Arg),
    /// Of real floats, as C's `pow`. Integers wrap, and their negative powers are rounded towards 0.
    Power(Arg, Arg),
    /// The error function of a real float.
    Erf(Arg),
}

/// Only `NotEqual` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Comparison {
    Less,
    LessOrEqual,
    Equal,
    NotEqual,
}

/// A function of numbered operands, as a list of operations in the step's compute dtype. Its value is that of the last
/// operation. Without operations it is operand 0, unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Pointwise {
    ops: SmallVec<[Op; 1]>,
}

impl Arg {
    pub fn operand(index: usize) -> Arg {
        Arg::Operand(index as u16)
    }

    pub fn scalar(index: usize) -> Arg {
        Arg::Scalar(index as u16)
    }
}

impl Op {
    pub fn args(self) -> impl Iterator<Item = Arg> {
        let (args, count) = match self {
            Op::Unary(_, only) | Op::Erf(only) => ([only; 3], 1),
            Op::Binary(_, a, b) | Op::Compare(_, a, b) | Op::Power(a, b) => ([a, b, b], 2),
            Op::Select(condition, a, b) => ([condition, a, b], 3),
        };
        args.into_iter().take(count)
    }

    /// The operation with each argument renamed.
    pub fn map(self, rename: impl Fn(Arg) -> Arg) -> Op {
        match self {
            Op::Unary(unary, only) => Op::Unary(unary, rename(only)),
            Op::Binary(binary, first, second) => Op::Binary(binary, rename(first), rename(second)),
            Op::Compare(comparison, first, second) => Op::Compare(comparison, rename(first), rename(second)),
            Op::Select(condition, first, second) => Op::Select(rename(condition), rename(first), rename(second)),
            Op::Power(base, exponent) => Op::Power(rename(base), rename(exponent)),
            Op::Erf(only) => Op::Erf(rename(only)),
        }
    }
}

impl FromIterator<Op> for Pointwise {
    fn from_iter<T: IntoIterator<Item = Op>>(ops: T) -> Pointwise {
        Pointwise { ops: ops.into_iter().collect() }
    }
}

impl Pointwise {
    /// Operands 0, 1, 2 and so on, joined from the left: there is one more of them than of `joins`.
    pub fn fold(joins: impl IntoIterator<Item = Binary>) -> Pointwise {
        (1..).zip(joins).fold(Pointwise::default(), |left, (operand, join)| left.binary(join, Arg::Operand(operand)))
    }

    /// The product of `count` operands.
    pub fn product(count: usize) -> Pointwise {
        Pointwise::fold((1..count).map(|_| Binary::Multiply))
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn is_identity(&self) -> bool {
        self.ops.is_empty()
    }

    /// The expression's value, as the argument of a further operation.
    pub fn result(&self) -> Arg {
        self.ops.len().checked_sub(1).map_or(Arg::Operand(0), |last| Arg::Result(last as u16))
    }

    /// Appends `op`, which becomes the expression's value, and returns that.
    pub fn push(&mut self, op: Op) -> Arg {
        self.ops.push(op);
        self.result()
    }

    /// The expression with `arg` as its value.
    pub fn ending_with(mut self, arg: Arg) -> Pointwise {
        if self.result() != arg {
            self.push(Op::Unary(Unary::Identity, arg));
        }
        self
    }

    /// `unary(self)`.
    pub fn unary(mut self, unary: Unary) -> Pointwise {
        if unary != Unary::Identity {
            self.push(Op::Unary(unary, self.result()));
        }
        self
    }

    /// `binary(self, right)`.
    pub fn binary(mut self, binary: Binary, right: Arg) -> Pointwise {
        self.push(Op::Binary(binary, self.result(), right));
        self
    }

    /// `self` times this scalar of the run, if there is one.
    pub fn scaled(self, scalar: Option<usize>) -> Pointwise {
        scalar.into_iter().fold(self, |value, index| value.binary(Binary::Multiply, Arg::scalar(index)))
    }

    /// Appends the operations of `other`, with `operand(i)` in place of its operand `i`, and returns its value.
    pub fn inline(&mut self, other: &Pointwise, operand: impl Fn(usize) -> Arg) -> Arg {
        let first = self.ops.len() as u16;
        let rename = |arg: Arg| match arg {
            Arg::Operand(index) => operand(index.into()),
            Arg::Result(index) => Arg::Result(first + index),
            Arg::Scalar(_) => arg,
        };
        self.ops.extend(other.ops.iter().map(|op| op.map(rename)));
        rename(other.result())
    }

    /// The operator, if the expression is just that operator on operands 0 and 1.
    pub(super) fn as_join(&self) -> Option<Binary> {
        match self.ops[..] {
            [Op::Binary(join, Arg::Operand(0), Arg::Operand(1))] => Some(join),
            _ => None,
        }
    }

    /// The indices of the run's scalars that the expression uses.
    pub fn scalars(&self) -> impl Iterator<Item = usize> + '_ {
        let args = self.ops.iter().flat_map(|op| op.args());
        args.filter_map(|arg| if let Arg::Scalar(index) = arg { Some(index.into()) } else { None })
    }

    /// Whether the value depends on `arg`.
    pub fn uses(&self, arg: Arg) -> bool {
        self.ops.iter().flat_map(|op| op.args()).chain([self.result()]).any(|other| other == arg)
    }

    /// Whether an operation after number `at` takes `arg`.
    pub fn is_used_after(&self, arg: Arg, at: usize) -> bool {
        self.ops[at + 1..].iter().any(|op| op.args().any(|other| other == arg))
    }

    /// The most values that are alive at once, if operand 0 is there from the start, any other is fetched at its first
    /// use, and a result may replace an argument that is not used again.
    pub fn most_alive(&self) -> usize {
        let (mut alive, mut most) = (SmallVec::<[Arg; 8]>::from_slice(&[Arg::Operand(0)]), 1);
        for (at, op) in self.ops.iter().enumerate() {
            for arg in op.args() {
                if !alive.contains(&arg) {
                    alive.push(arg);
                }
            }
            most = most.max(alive.len());
            alive.retain(|arg| self.is_used_after(*arg, at));
            alive.push(Arg::Result(at as u16));
            most = most.max(alive.len());
        }
        most
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inlining_renumbers_results_and_replaces_operands() {
        let mut outer = Pointwise::product(2);
        let (product, inner) = (outer.result(), Pointwise::default().unary(Unary::Exp).scaled(Some(3)));
        assert_eq!(outer.inline(&inner, |_| product), Arg::Result(2));
        assert_eq!(outer, Pointwise::product(2).unary(Unary::Exp).scaled(Some(3)));
        assert_eq!(outer.inline(&Pointwise::default(), |_| Arg::Operand(1)), Arg::Operand(1));
    }

    #[test]
    fn a_value_stays_alive_until_its_last_use() {
        let sigmoid = Pointwise::default().unary(Unary::Sigmoid);
        assert_eq!(sigmoid.most_alive(), 1);
        assert_eq!(sigmoid.binary(Binary::Multiply, Arg::Operand(0)).most_alive(), 2);
        assert_eq!(Pointwise::product(5).most_alive(), 2);
        assert_eq!(Pointwise::product(2).binary(Binary::Add, Arg::Operand(1)).most_alive(), 2);
        assert_eq!(Pointwise::product(3).binary(Binary::Add, Arg::Operand(0)).most_alive(), 3);
    }
}
