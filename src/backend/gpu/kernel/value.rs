//! Tensor elements of any compute dtype, as machine numbers.

use super::{Builder, Expr, Op, Ty, Var};
use crate::backend::gpu::Parameter;
use crate::types::DType;

/// One element. Its dtype is never f16 or bf16.
///
/// Integers are held unsigned, so that they wrap, and the bits above a narrow one are unspecified until it is compared,
/// converted or stored.
#[derive(Clone, Copy)]
pub(crate) struct Value<'b> {
    pub dtype: DType,
    pub(super) re: Expr<'b>,
    pub(super) im: Option<Expr<'b>>,
}

/// A mutable element.
#[derive(Clone, Copy)]
pub(crate) struct Variable<'b> {
    dtype: DType,
    re: Var<'b>,
    im: Option<Var<'b>>,
}

impl<'b> Variable<'b> {
    pub fn get(self) -> Value<'b> {
        Value { dtype: self.dtype, re: self.re.get(), im: self.im.map(Var::get) }
    }

    pub fn set(self, value: Value<'b>) {
        for (var, part) in [self.re].into_iter().chain(self.im).zip(value.parts()) {
            var.set(part);
        }
    }
}

pub(crate) fn read<'b>(variables: &[Variable<'b>]) -> Vec<Value<'b>> {
    variables.iter().map(|variable| variable.get()).collect()
}

pub(crate) fn write<'b>(variables: &[Variable<'b>], values: Vec<Value<'b>>) {
    variables.iter().zip(values).for_each(|(variable, value)| variable.set(value));
}

/// The type of each part of a value.
fn part_ty(dtype: DType) -> Ty {
    if dtype == DType::Bool { Ty::Bool } else { Ty::lane(dtype.accumulator()) }
}

impl Builder {
    /// A whole number as an element.
    pub fn value(&self, dtype: DType, number: i64) -> Value<'_> {
        Value::from_part(dtype, self.integer(part_ty(dtype), number))
    }

    /// A constant of a real float.
    pub fn real(&self, dtype: DType, number: f64) -> Value<'_> {
        Value::real(dtype, self.float(part_ty(dtype), number))
    }

    /// One of the run's scalars.
    pub fn scalar(&self, index: usize, dtype: DType) -> Value<'_> {
        let ty = Ty::lane(dtype);
        let part = |imaginary| self.parameter(ty, Parameter::Scalar { index, dtype, imaginary });
        Value { dtype, re: part(false).cast(part_ty(dtype)), im: dtype.is_complex().then(|| part(true)) }
    }

    pub fn variable<'b>(&'b self, first: Value<'b>) -> Variable<'b> {
        Variable { dtype: first.dtype, re: self.var(first.re), im: first.im.map(|im| self.var(im)) }
    }
}

impl<'b> Value<'b> {
    pub(super) fn real(dtype: DType, re: Expr<'b>) -> Value<'b> {
        Value { dtype, re, im: None }
    }

    pub(super) fn complex(re: Expr<'b>, im: Expr<'b>) -> Value<'b> {
        Value { dtype: if re.ty == Ty::F32 { DType::C64 } else { DType::C128 }, re, im: Some(im) }
    }

    /// The element with this real part, and no imaginary one.
    pub(super) fn from_part(dtype: DType, re: Expr<'b>) -> Value<'b> {
        Value { dtype: dtype.accumulator(), re, im: dtype.is_complex().then(|| re.like(0)) }
    }

    pub(super) fn parts(self) -> impl Iterator<Item = Expr<'b>> {
        [self.re].into_iter().chain(self.im)
    }

    pub(super) fn map(self, f: impl Fn(Expr<'b>) -> Expr<'b>) -> Value<'b> {
        Value { dtype: self.dtype, re: f(self.re), im: self.im.map(f) }
    }

    pub(super) fn zip(self, other: Value<'b>, f: impl Fn(Expr<'b>, Expr<'b>) -> Expr<'b>) -> Value<'b> {
        debug_assert_eq!(self.dtype, other.dtype);
        Value { dtype: self.dtype, re: f(self.re, other.re), im: self.im.zip(other.im).map(|(a, b)| f(a, b)) }
    }

    /// The real part as a machine number with the same value and sign.
    pub(super) fn exact(self) -> Expr<'b> {
        if !self.dtype.is_integer() {
            return self.re;
        }
        let spare = 8 * (self.re.ty.size() - self.dtype.size());
        let top = self.re << spare;
        (if self.dtype.is_signed_integer() { top.cast(top.ty.signed()) } else { top }) >> spare
    }

    /// NumPy's `astype`, except that f16 and bf16 stand for f32: a store rounds to them.
    pub fn convert(self, dtype: DType) -> Value<'b> {
        let (dtype, ty) = (dtype.accumulator(), part_ty(dtype));
        match self.im {
            _ if dtype == self.dtype => self,
            Some(im) if dtype.is_complex() => Value::complex(self.re.cast(ty), im.cast(ty)),
            Some(im) if dtype == DType::Bool => Value::real(dtype, self.re.cast(ty) | im.cast(ty)),
            _ if self.re.ty.is_float() && dtype.is_integer() && !matches!(dtype, DType::U32 | DType::U64) => {
                Value::real(dtype, self.re.call(Op::Cast, ty.signed(), &[]).cast(ty))
            }
            _ if self.dtype.is_byte() && dtype == DType::F32 => {
                let sign = self.re.like(if self.dtype == DType::I8 { 0x80usize } else { 0 });
                Value::real(dtype, self.re.call(Op::UnpackByte, ty, &[sign]))
            }
            _ if self.dtype.is_signed_integer() && ty == Ty::U64 => {
                Value::real(dtype, self.exact().cast(Ty::I64).cast(ty))
            }
            _ => Value::from_part(dtype, self.exact().cast(ty)),
        }
    }

    pub fn conjugate(self) -> Value<'b> {
        Value { im: self.im.map(|im| -im), ..self }
    }

    /// This value where `condition` holds, else `otherwise`.
    pub fn or_else(self, condition: Expr<'b>, otherwise: Value<'b>) -> Value<'b> {
        self.zip(otherwise, |a, b| condition.select(a, b))
    }

    /// See [`Expr::shuffle_xor`].
    pub fn shuffle_xor(self, mask: usize) -> Value<'b> {
        self.map(|part| part.shuffle_xor(mask))
    }

    /// `self · factor + addend`.
    pub fn mul_add(self, factor: Value<'b>, addend: Value<'b>) -> Value<'b> {
        let (a, b, c) = (self.re, factor.re, addend.re);
        match (self.im, factor.im, addend.im) {
            (Some(ai), Some(bi), Some(ci)) => {
                Value::complex((-ai).mul_add(bi, a.mul_add(b, c)), ai.mul_add(b, a.mul_add(bi, ci)))
            }
            _ if self.dtype == DType::Bool => Value::real(self.dtype, (a & b) | c),
            _ => Value::real(self.dtype, a.mul_add(b, c)),
        }
    }
}
