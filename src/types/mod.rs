//! The vocabulary of every later stage: dtypes, scalars, layouts, labels and operators.

mod algebra;
mod dtype;
mod element;
mod fp8;
mod label;
mod layout;
pub(crate) mod limits;
mod operator;
mod scalar;

pub use algebra::{Reduce, Semiring};
pub use dtype::DType;
pub use element::Element;
pub(crate) use fp8::Fp8;
pub use label::Label;
pub(crate) use label::{Mode, Modes};
pub(crate) use layout::{Extents, Layout, Strides};
pub(crate) use operator::Reducer;
pub use operator::{Binary, Precision, Unary};
pub use scalar::Scalar;
