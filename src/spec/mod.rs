//! Descriptors, and every check on them. A value of these types is valid.

pub(crate) mod block_sparse;
mod contraction;
mod desc;
pub(crate) mod formula;
mod gradient;
mod operation;
mod operators;
mod reduction;
mod sparse;
mod window;

pub use block_sparse::BlockStructure;
pub(crate) use contraction::{Contraction, Factor};
pub use desc::TensorDesc;
pub use operation::OperandDesc;
pub(crate) use operation::{Description, Kind, Operation};
pub(crate) use reduction::{AxisReduction, RowOperation, inexact};
pub(crate) use window::Window;
