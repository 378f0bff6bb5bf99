//! Kernels as a small typed tree, and the builder that makes them.
//!
//! A [`Builder`] records statements. An [`Expr`] is one machine number, a [`Value`] is one tensor element in a
//! compute dtype, and a [`Memory`] is a buffer or a workgroup array. Each is computed where it is made and never
//! changes; like a `let`, it must not be used after the end of the branch or loop that made it.

mod builder;
mod conditions;
mod expr;
#[cfg(feature = "cuda")]
mod function;
mod lookup;
mod matrix;
mod memory;
mod operators;
mod order;
mod records;
mod tree;
mod value;

pub(crate) use builder::{Builder, Unroll, Var};
pub(crate) use expr::{Divisor, Expr, IntoExpr, reciprocal};
#[cfg(feature = "cuda")]
pub(crate) use function::Function;
pub(crate) use lookup::{Numbering, Point};
pub(crate) use matrix::Matrix;
pub(crate) use memory::{Memory, Packet};
pub(crate) use tree::{Array, Buffer, Id, Kernel, MatrixOp, Node, Op, Space, Statement, Submatrix, Transfer, Ty};
pub(crate) use value::{Value, Variable, read, write};
