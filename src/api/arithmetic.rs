//! The operators `+`, `-`, `*` and `/`. Each gives a `Result`, since shapes may not fit and devices may fail.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Tensor;
use crate::error::Result;
use crate::types::{Binary, DType, Element, Scalar, Unary};

/// `number` as an operand beside `tensor`. As a Python number does in NumPy, it takes the tensor's dtype unless it is
/// of a higher kind: bool, integer, float and complex rise in that order.
fn beside<T: Element + Into<Scalar>>(tensor: &Tensor, number: T, binary: Binary) -> Result<Tensor> {
    let own = tensor.dtype();
    let dtype = match T::DTYPE {
        kind if kind.is_complex() && own.real().is_float() => DType::promote([own, DType::C64]),
        kind if kind.is_complex() => DType::C128,
        _ if own.real().is_float() => own.promoted(),
        kind if kind.is_float() || binary == Binary::Divide => DType::F64,
        kind if kind.is_integer() && own == DType::Bool => DType::I64,
        _ => own,
    };
    Tensor::scalar(number.into(), dtype, tensor.device())
}

macro_rules! operators {
    ($($operator:ident, $method:ident, $binary:ident;)*) => {$(
        operators!(@tensor Tensor: $operator, $method, $binary);
        operators!(@tensor &Tensor: $operator, $method, $binary);
    )*};
    (@tensor $tensor:ty: $operator:ident, $method:ident, $binary:ident) => {
        impl $operator<&Tensor> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, other: &Tensor) -> Result<Tensor> {
                self.zip(Binary::$binary, other)
            }
        }

        impl $operator<Tensor> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, other: Tensor) -> Result<Tensor> {
                self.zip(Binary::$binary, &other)
            }
        }

        impl<T: Element + Into<Scalar>> $operator<T> for $tensor {
            type Output = Result<Tensor>;
            fn $method(self, number: T) -> Result<Tensor> {
                self.zip(Binary::$binary, &beside(&self, number, Binary::$binary)?)
            }
        }

        operators!(@number f64, $tensor: $operator, $method, $binary);
        operators!(@number i64, $tensor: $operator, $method, $binary);
    };
    // With one float type and one integer type on the left, a literal there needs no suffix.
    (@number $number:ty, $tensor:ty: $operator:ident, $method:ident, $binary:ident) => {
        impl $operator<$tensor> for $number {
            type Output = Result<Tensor>;
            fn $method(self, tensor: $tensor) -> Result<Tensor> {
                beside(&tensor, self, Binary::$binary)?.zip(Binary::$binary, &tensor)
            }
        }
    };
}

operators! {
    Add, add, Add;
    Sub, sub, Subtract;
    Mul, mul, Multiply;
    Div, div, Divide;
}

impl Neg for &Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        self.map(Unary::Negate)
    }
}

impl Neg for Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        -&self
    }
}
