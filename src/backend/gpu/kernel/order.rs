//! The order of real elements in a search, and positions as elements.

use super::{Expr, Op, Ty, Value};
use crate::types::{DType, Reducer};

impl<'b> Value<'b> {
    /// An index as an element, which memory and shuffles can carry.
    pub fn of_index(index: Expr<'b>) -> Value<'b> {
        let dtype = if index.ty == Ty::I64 { DType::I64 } else { DType::I32 };
        Value::real(dtype, index.cast(Ty::lane(dtype)))
    }

    /// The inverse of [`Value::of_index`].
    pub fn index(self) -> Expr<'b> {
        self.exact()
    }

    /// Whether this comes strictly before `other` in a search for the `Min` or the `Max`. NaN comes first in both.
    pub fn beats(self, reducer: Reducer, other: Value<'b>) -> Expr<'b> {
        let (a, b) = (self.exact(), other.exact());
        let (low, high) = if reducer == Reducer::Min { (a, b) } else { (b, a) };
        match self.dtype {
            DType::Bool => !low & high,
            DType::F32 | DType::F64 => !b.is_nan() & (a.is_nan() | low.lt(high)),
            _ => low.lt(high),
        }
    }

    /// Of a real float.
    pub fn is_nan(self) -> Expr<'b> {
        self.re.is_nan()
    }

    /// The greater of two floats in one instruction; unspecified if either is NaN.
    pub fn quick_max(self, other: Value<'b>) -> Value<'b> {
        self.zip(other, |a, b| a.binary(Op::Max, b))
    }
}
