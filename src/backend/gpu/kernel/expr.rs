//! Machine numbers, with Rust's operators and constant folding.

use std::ops;

use super::{Builder, Id, Node, Op, Ty};
use crate::backend::gpu::Parameter;

/// A handle to a number in a kernel. Both sides of an operator have one type; a Rust number takes the other side's.
/// On integers, `/` and `%` are for operands that are not negative. `&`, `|` and `!` also serve conditions.
#[derive(Clone, Copy)]
pub(crate) struct Expr<'b> {
    pub(super) builder: &'b Builder,
    pub(super) id: Id,
    pub(super) ty: Ty,
}

/// An expression, or a Rust number that becomes a constant of the type that its context needs.
pub(crate) trait IntoExpr<'b>: Copy {
    fn into_expr(self, builder: &'b Builder, ty: Ty) -> Expr<'b>;
}

impl<'b> IntoExpr<'b> for Expr<'b> {
    fn into_expr(self, _: &'b Builder, _: Ty) -> Expr<'b> {
        self
    }
}

impl<'b> IntoExpr<'b> for f64 {
    fn into_expr(self, builder: &'b Builder, ty: Ty) -> Expr<'b> {
        builder.float(ty, self)
    }
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl<'b> IntoExpr<'b> for $rust {
            fn into_expr(self, builder: &'b Builder, ty: Ty) -> Expr<'b> {
                builder.integer(ty, self as i64)
            }
        }
    )*};
}
integers!(i32, isize, usize);

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: IntoExpr<'b>> ops::$name<T> for Expr<'b> {
            type Output = Expr<'b>;
            fn $method(self, other: T) -> Expr<'b> {
                self.binary(Op::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
operators!(Shl shl ShiftLeft, Shr shr ShiftRight);

impl<'b, T: IntoExpr<'b>> ops::AddAssign<T> for Expr<'b> {
    fn add_assign(&mut self, other: T) {
        *self = *self + other;
    }
}

impl<'b, T: IntoExpr<'b>> ops::Div<T> for Expr<'b> {
    type Output = Expr<'b>;
    fn div(self, other: T) -> Expr<'b> {
        let other = self.like(other);
        match other.constant() {
            _ if self.ty.is_float() => self.binary(Op::Divide, other),
            Some(divisor) if divisor.count_ones() == 1 => self.binary(Op::ShiftRight, divisor.ilog2() as usize),
            _ => self.unsigned().binary(Op::Divide, other.unsigned()).cast(self.ty),
        }
    }
}

impl<'b, T: IntoExpr<'b>> ops::Rem<T> for Expr<'b> {
    type Output = Expr<'b>;
    fn rem(self, other: T) -> Expr<'b> {
        let other = self.like(other);
        match other.constant() {
            Some(divisor) if divisor.count_ones() == 1 => self & (other - 1),
            _ => self.unsigned().binary(Op::Remainder, other.unsigned()).cast(self.ty),
        }
    }
}

impl<'b> ops::Neg for Expr<'b> {
    type Output = Expr<'b>;
    fn neg(self) -> Expr<'b> {
        if self.ty.is_float() { self.apply(Op::Negate) } else { self.like(0) - self }
    }
}

impl<'b> ops::Not for Expr<'b> {
    type Output = Expr<'b>;
    fn not(self) -> Expr<'b> {
        debug_assert_eq!(self.ty, Ty::Bool);
        self.constant().map_or_else(|| self.apply(Op::Not), |value| self.builder.boolean(value == 0))
    }
}

impl<'b> Expr<'b> {
    /// The value, if this is an integer or a condition that is known now.
    pub fn constant(self) -> Option<i64> {
        match self.node() {
            Node::Constant(bits) if !self.ty.is_float() => Some(bits as i64),
            _ => None,
        }
    }

    pub fn lt(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        self.binary(Op::Less, other)
    }

    pub fn le(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        self.binary(Op::LessOrEqual, other)
    }

    pub fn equals(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        self.binary(Op::Equal, other)
    }

    pub fn min(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        self.binary(Op::Min, other)
    }

    pub fn max(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        self.binary(Op::Max, other)
    }

    /// `then` where this condition holds, else `otherwise`.
    pub fn select(self, then: Expr<'b>, otherwise: impl IntoExpr<'b>) -> Expr<'b> {
        let otherwise = then.like(otherwise);
        match self.constant() {
            Some(0) => otherwise,
            None if then.id != otherwise.id => self.call(Op::Select, then.ty, &[then, otherwise]),
            _ => then,
        }
    }

    /// `self · factor + addend`, rounded once where the device can.
    pub fn mul_add(self, factor: Expr<'b>, addend: Expr<'b>) -> Expr<'b> {
        if self.ty.is_float() { self.call(Op::MultiplyAdd, self.ty, &[factor, addend]) } else { self * factor + addend }
    }

    /// The quotient and the remainder of a non-negative index by a constant.
    pub fn div_rem(self, divisor: usize) -> (Expr<'b>, Expr<'b>) {
        let quotient = self / divisor;
        (quotient, if divisor.is_power_of_two() { self % divisor } else { self - quotient * divisor })
    }

    /// The same by a divisor that the launch passes, as a multiplier and a shift.
    pub fn div_rem_param(self, divisor: usize) -> (Expr<'b>, Expr<'b>) {
        self.builder.divisor(divisor).div_rem(self)
    }

    /// This number in the thread of the subgroup whose number differs by `mask`. Every thread of the subgroup must
    /// get here, and `Limits::subgroup` must exceed `mask`.
    pub fn shuffle_xor(self, mask: usize) -> Expr<'b> {
        let word = if self.ty == Ty::Bool { self.cast(Ty::U32) } else { self };
        self.builder.pinned(word.ty, Node::ShuffleXor(word.id, mask)).cast(self.ty)
    }

    /// Converts by value. Integers wrap.
    pub fn cast(self, ty: Ty) -> Expr<'b> {
        match self.constant() {
            _ if ty == self.ty => self,
            Some(value) if self.ty != Ty::U64 || !ty.is_float() => self.builder.integer(ty, value),
            _ if ty == Ty::Bool && self.ty.is_float() => self.binary(Op::NotEqual, 0) | self.is_nan(),
            _ if ty == Ty::Bool => self.binary(Op::NotEqual, 0),
            _ if self.ty == Ty::Bool => self.select(self.builder.integer(ty, 1), 0),
            _ => self.call(Op::Cast, ty, &[]),
        }
    }

    pub(super) fn is_nan(self) -> Expr<'b> {
        self.call(Op::IsNan, Ty::Bool, &[])
    }

    pub(super) fn apply(self, op: Op) -> Expr<'b> {
        self.call(op, self.ty, &[])
    }

    pub(super) fn call(self, op: Op, ty: Ty, others: &[Expr<'b>]) -> Expr<'b> {
        self.builder.pure(ty, Node::Apply(op, [self].iter().chain(others).map(|operand| operand.id).collect()))
    }

    /// `other` in this expression's type.
    pub(super) fn like(self, other: impl IntoExpr<'b>) -> Expr<'b> {
        let other = other.into_expr(self.builder, self.ty);
        debug_assert_eq!(self.ty, other.ty);
        other
    }

    pub(super) fn binary(self, op: Op, other: impl IntoExpr<'b>) -> Expr<'b> {
        let other = self.like(other);
        let compares = matches!(op, Op::Less | Op::LessOrEqual | Op::Equal | Op::NotEqual);
        let ty = if compares { Ty::Bool } else { self.ty };
        self.fold(op, ty, other).unwrap_or_else(|| self.call(op, ty, &[other]))
    }

    fn unsigned(self) -> Expr<'b> {
        self.cast(self.ty.unsigned())
    }

    fn node(self) -> Node {
        self.builder.state.borrow().launch.kernel.nodes[self.id].1.clone()
    }

    /// The two sides, if this is an integer plus a constant.
    pub(super) fn offset(self) -> Option<(Expr<'b>, Expr<'b>)> {
        let Node::Apply(Op::Add, sides) = self.node() else { return None };
        let (base, constant) = (Expr { id: sides[0], ..self }, Expr { id: sides[1], ..self });
        constant.constant().map(|_| (base, constant))
    }

    /// Simplifies integers and conditions. Constant terms move outwards, where they become an instruction's offset.
    fn fold(self, op: Op, ty: Ty, other: Expr<'b>) -> Option<Expr<'b>> {
        let commutes = matches!(op, Op::Add | Op::Multiply | Op::And | Op::Or | Op::Xor);
        match (op, self.constant(), other.constant()) {
            (_, Some(a), Some(b)) => {
                let widen = |value: i64| if self.ty == Ty::U64 { i128::from(value as u64) } else { value.into() };
                evaluate(op, widen(a), widen(b)).map(|value| self.builder.integer(ty, value as i64))
            }
            (_, Some(_), None) if commutes => Some(other.binary(op, self)),
            (Op::Add | Op::Subtract | Op::Or | Op::Xor | Op::ShiftLeft | Op::ShiftRight, _, Some(0)) => Some(self),
            (Op::Multiply, _, Some(1)) => Some(self),
            (Op::Multiply | Op::And, _, Some(0)) => Some(other),
            (Op::And, _, Some(1)) if ty == Ty::Bool => Some(self),
            (Op::Or, _, Some(1)) if ty == Ty::Bool => Some(other),
            (Op::Multiply, _, Some(_)) => self.offset().map(|(base, constant)| base * other + constant * other),
            (Op::Add, _, Some(_)) => self.offset().map(|(base, constant)| base + (constant + other)),
            (Op::Add, _, None) => match (self.offset(), other.offset()) {
                (Some((base, constant)), _) => Some(base + other + constant),
                (_, Some((base, constant))) => Some(self + base + constant),
                _ => None,
            },
            _ => None,
        }
    }
}

/// A divisor that the launch passes, for many divisions to share.
#[derive(Clone, Copy)]
pub(crate) struct Divisor<'b> {
    value: Expr<'b>,
    multiplier: Expr<'b>,
    shift: Expr<'b>,
}

impl Builder {
    pub fn divisor(&self, divisor: usize) -> Divisor<'_> {
        let (multiplier, shift) = reciprocal(divisor, 8 * self.index_ty().size());
        let pass = |bits: u64| self.parameter(self.index_ty().unsigned(), Parameter::Bits(bits));
        Divisor { multiplier: pass(multiplier), shift: pass(shift.into()), value: self.param(divisor) }
    }
}

impl<'b> Divisor<'b> {
    /// The divisor whose value, multiplier and shift are the three entries of the launch's table from `first` on.
    pub fn from_table(b: &'b Builder, first: impl IntoExpr<'b>) -> Divisor<'b> {
        let first = b.index(first);
        let [value, multiplier, shift] = [0, 1, 2].map(|at: usize| b.entry(first + at));
        Divisor { value, multiplier: multiplier.unsigned(), shift: shift.unsigned() }
    }

    /// The divisor whose value, multiplier and shift start a record.
    pub fn from_record([value, multiplier, shift, _]: [Expr<'b>; 4]) -> Divisor<'b> {
        Divisor { value, multiplier: multiplier.unsigned(), shift: shift.unsigned() }
    }

    /// The quotient and the remainder of a non-negative index.
    pub fn div_rem(self, index: Expr<'b>) -> (Expr<'b>, Expr<'b>) {
        let high = index.unsigned().binary(Op::MultiplyHigh, self.multiplier);
        let quotient = ((high + index.unsigned()) >> self.shift).cast(index.ty);
        (quotient, index - quotient * self.value)
    }
}

fn evaluate(op: Op, a: i128, b: i128) -> Option<i128> {
    Some(match op {
        Op::Add => a + b,
        Op::Subtract => a - b,
        Op::Multiply => a.wrapping_mul(b),
        Op::Divide => a.checked_div(b)?,
        Op::Remainder => a.checked_rem(b)?,
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        Op::ShiftLeft => a << b,
        Op::ShiftRight => a >> b,
        Op::Less => (a < b).into(),
        Op::LessOrEqual => (a <= b).into(),
        Op::Equal => (a == b).into(),
        Op::NotEqual => (a != b).into(),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        _ => return None,
    })
}

/// A multiplier and a shift such that `n / divisor = (high(n · multiplier) + n) >> shift` for `n < 2^(bits - 1)`.
pub(crate) fn reciprocal(divisor: usize, bits: usize) -> (u64, u32) {
    let shift = divisor.next_power_of_two().ilog2();
    let divisor = divisor as u128;
    (((((1 << shift) - divisor) << bits) / divisor + 1) as u64, shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multipliers_divide_exactly() {
        let mut rng = fastrand::Rng::with_seed(3);
        for bits in [32, 64] {
            let top = (1u64 << (bits - 1)) - 1;
            for _ in 0..20_000 {
                let divisor = (rng.u64(..=top) >> rng.usize(..bits)).max(1);
                let (multiplier, shift) = reciprocal(divisor as usize, bits);
                for n in [0, divisor - 1, divisor, top, top / divisor * divisor - 1, rng.u64(..=top)] {
                    let high = ((u128::from(n) * u128::from(multiplier)) >> bits) as u64;
                    assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
                }
            }
        }
    }

    #[test]
    fn constants_fold_and_parameters_stay_out_of_the_key() {
        let b = Builder::new("test", 32, false);
        assert_eq!((b.thread() * 1 + 0).id, b.thread().id);
        assert_eq!(((b.thread() + 2) * 3 + 1).id, (b.thread() * 3 + 7).id);
        assert_eq!((b.index(17) / 5).constant(), Some(3));
        let build = |divisor| {
            let b = Builder::new("test", 32, false);
            b.var(b.block().div_rem_param(divisor).1);
            b.finish(1)
        };
        assert_eq!(build(1).kernel, build(1000).kernel);
        assert_ne!(build(1).parameters, build(1000).parameters);
    }
}
