//! The scalars of a formula's run: those that are given, its literals, and what the host works out from the two.

use num_complex::Complex64;
use rustc_hash::FxHashMap;

use super::typing::holds;
use crate::error::{Error, Result};
use crate::program::{Arg, Comparison, Op};
use crate::types::{Binary, DType, Scalar, Unary};

#[derive(Clone, Copy, Debug)]
enum Number {
    Literal(Scalar),
    /// An operation on earlier numbers, in this dtype.
    Derived(Op, DType),
}

/// The numbers that a run is given come first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Numbers {
    /// The kind of each number that a run is given.
    pub given: Vec<DType>,
    others: Vec<Number>,
    literals: FxHashMap<[u64; 3], usize>,
    derived: FxHashMap<(Op, DType), usize>,
    /// The integers that take the dtype of a tensor beside them, and so must fit it in each run.
    narrowed: Vec<(usize, DType)>,
}

impl Numbers {
    fn push(&mut self, number: Number) -> usize {
        self.others.push(number);
        self.given.len() + self.others.len() - 1
    }

    pub(super) fn literal(&mut self, value: Scalar) -> usize {
        let key = [value.parts().0.to_bits(), value.parts().1.to_bits(), value.wrapped()];
        let index = self.literals.get(&key).copied().unwrap_or_else(|| self.push(Number::Literal(value)));
        *self.literals.entry(key).or_insert(index)
    }

    /// The literals infinity and NaN. Every draft has them, since its phases may need them and can add no number.
    pub(super) fn non_finite(&mut self) -> [usize; 2] {
        [f64::INFINITY, f64::NAN].map(|value| self.literal(value.into()))
    }

    /// The value of a number, if it is the same in every run.
    pub(super) fn known(&self, index: usize) -> Option<Scalar> {
        match self.others[index.checked_sub(self.given.len())?] {
            Number::Literal(value) => Some(value),
            Number::Derived(..) => None,
        }
    }

    /// The number that `op` makes of others; `None` if that is left to the device.
    pub(super) fn derive(&mut self, op: Op, dtype: DType) -> Option<usize> {
        let known = |arg: Arg| if let Arg::Scalar(index) = arg { self.known(index.into()) } else { None };
        let value = fold(op, dtype, |arg| known(arg).unwrap_or(1.into()))?;
        if op.args().all(|arg| known(arg).is_some()) {
            return Some(self.literal(value));
        }
        let index = self.derived.get(&(op, dtype)).copied().unwrap_or_else(|| self.push(Number::Derived(op, dtype)));
        Some(*self.derived.entry((op, dtype)).or_insert(index))
    }

    /// Has each run check that a number fits an integer dtype.
    pub(super) fn narrow(&mut self, index: usize, dtype: DType) {
        if !self.narrowed.contains(&(index, dtype)) {
            self.narrowed.push((index, dtype));
        }
    }

    /// Refuses `values`, which are [evaluated](Numbers::evaluate), if one would wrap in the dtype that it takes.
    pub fn check(&self, values: &[Scalar]) -> Result<()> {
        let Some(&(index, dtype)) = self.narrowed.iter().find(|&&(index, dtype)| !holds(dtype, values[index])) else {
            return Ok(());
        };
        let value = values[index].wrapped() as i64;
        Err(Error::descriptor(format!("the number {value} does not fit {dtype}, the dtype of the tensor beside it")))
    }

    /// All the numbers, from those that are given.
    pub fn evaluate(&self, given: &[Scalar]) -> Vec<Scalar> {
        let mut values = given.to_vec();
        for number in &self.others {
            let get = |arg: Arg| if let Arg::Scalar(index) = arg { values[usize::from(index)] } else { 0.into() };
            values.push(match *number {
                Number::Literal(value) => value,
                Number::Derived(op, dtype) => fold(op, dtype, get).unwrap_or(f64::NAN.into()),
            });
        }
        values
    }
}

/// As the kernels have it: it wraps, and a negative power is rounded towards zero.
fn whole_power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    (0..i64::BITS).rev().fold(1, |power: i64, bit| {
        power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    })
}

/// `op` in 64 bits. Whether there is an answer depends on the operation and the dtype alone.
fn fold(op: Op, dtype: DType, get: impl Fn(Arg) -> Scalar) -> Option<Scalar> {
    let (real, whole) = (|arg| get(arg).parts().0, |arg| get(arg).wrapped() as i64);
    let complex = |arg| Complex64::new(get(arg).parts().0, get(arg).parts().1);
    Some(match op {
        Op::Select(condition, a, b) => get(if get(condition).is_zero() { b } else { a }),
        _ if dtype.is_complex() => {
            let value = match op {
                Op::Unary(Unary::Negate, x) => -complex(x),
                Op::Binary(Binary::Add, a, b) => complex(a) + complex(b),
                Op::Binary(Binary::Subtract, a, b) => complex(a) - complex(b),
                Op::Binary(Binary::Multiply, a, b) => complex(a) * complex(b),
                _ => return None,
            };
            Scalar::complex(value.re, value.im)
        }
        Op::Compare(comparison, a, b) => {
            let order = if dtype.is_float() { real(a).partial_cmp(&real(b)) } else { Some(whole(a).cmp(&whole(b))) };
            Scalar::from(match comparison {
                Comparison::Less => order.is_some_and(|order| order.is_lt()),
                Comparison::LessOrEqual => order.is_some_and(|order| order.is_le()),
                Comparison::Equal => order.is_some_and(|order| order.is_eq()),
                Comparison::NotEqual => order.is_none_or(|order| order.is_ne()),
            })
        }
        _ if dtype.is_float() => Scalar::from(match op {
            Op::Unary(Unary::Negate, x) => -real(x),
            Op::Unary(Unary::Abs, x) => real(x).abs(),
            Op::Unary(Unary::Sqrt, x) => real(x).sqrt(),
            Op::Unary(Unary::Reciprocal, x) => real(x).recip(),
            Op::Unary(Unary::Exp, x) => real(x).exp(),
            Op::Unary(Unary::Log, x) => real(x).ln(),
            Op::Unary(Unary::Sin, x) => real(x).sin(),
            Op::Unary(Unary::Cos, x) => real(x).cos(),
            Op::Unary(Unary::Tanh, x) => real(x).tanh(),
            Op::Binary(Binary::Add, a, b) => real(a) + real(b),
            Op::Binary(Binary::Subtract, a, b) => real(a) - real(b),
            Op::Binary(Binary::Multiply, a, b) => real(a) * real(b),
            Op::Binary(Binary::Divide, a, b) => real(a) / real(b),
            Op::Power(a, b) => real(a).powf(real(b)),
            _ => return None,
        }),
        _ => Scalar::from(match op {
            Op::Unary(Unary::Negate, x) => whole(x).wrapping_neg(),
            Op::Unary(Unary::Abs, x) => whole(x).wrapping_abs(),
            Op::Binary(Binary::Add, a, b) => whole(a).wrapping_add(whole(b)),
            Op::Binary(Binary::Subtract, a, b) => whole(a).wrapping_sub(whole(b)),
            Op::Binary(Binary::Multiply, a, b) => whole(a).wrapping_mul(whole(b)),
            Op::Binary(Binary::Min, a, b) => whole(a).min(whole(b)),
            Op::Binary(Binary::Max, a, b) => whole(a).max(whole(b)),
            Op::Power(a, b) => whole_power(whole(a), whole(b)),
            _ => return None,
        }),
    })
}
