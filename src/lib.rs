//! An einsum tensor contraction engine.
#![allow(dead_code, unused_imports)]

mod backend;
mod error;
mod order;
mod program;
mod types;

pub use error::{Error, Result};
pub use types::{Binary, DType, Element, Label, Precision, Scalar, Unary};
