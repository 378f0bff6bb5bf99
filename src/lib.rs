//! An einsum tensor contraction engine.
#![allow(dead_code, unused_imports)]

mod api;
mod backend;
mod error;
mod order;
mod plan;
mod program;
mod spec;
mod syntax;
mod types;

#[cfg(feature = "cuda")]
pub use api::CudaFence;
#[cfg(feature = "cudarc-0-19")]
pub use api::{CudarcView, CudarcViewMut};
pub use api::{Device, Einsum, Operand, Output, Plan, ResultLayout, Tensor, View, ViewMut, contract, contract_into};
pub use api::{Job, Objective, Order, Progress, Search};
pub use backend::stop::Canceller;
pub use error::{Error, Result};
pub use spec::TensorDesc;
pub use types::{Binary, DType, Element, Label, Precision, Scalar, Unary};

pub use api::{GradientPlan, Mirrored, Operation, OperationPlan, Pending, Reduction, softmax_into};
pub use spec::OperandDesc;
pub use types::{Reduce, Semiring};
