//! An einsum tensor contraction engine for the CPU, CUDA and wgpu. Wherever `numpy.einsum` accepts a call, it gives the
//! same shape, dtype and values, on every device.
//!
//! ```
//! use einfold::{Device, Einsum, Tensor, contract};
//!
//! let a = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?;
//! let gram = contract("ik,jk->ij", &[&a, &a])?; // runs where the operands are
//! assert_eq!(gram.to_vec::<f32>()?, [14.0, 32.0, 32.0, 77.0]);
//!
//! let device = Device::auto(); // CUDA, else a hardware wgpu adapter, else the CPU
//! let a = a.to(&device)?;
//! let plan = Einsum::parse("ik,jk->ij")?.plan(&[a.desc(), a.desc()], &device)?;
//! println!("{plan}");
//! assert_eq!(plan.run(&[&a, &a])?.to_vec::<f32>()?, gram.to_vec::<f32>()?);
//! # Ok::<(), einfold::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Contract in one call | [`contract`], [`contract_iter`], [`contract_into`] |
//! | Set options, and plan once for many runs | [`Einsum`], [`Plan`] |
//! | Hold or borrow data | [`Tensor`], [`View`], [`ViewMut`] |
//! | Choose the hardware | [`Device`], [`Precision`] |
//! | Order and run a large network | [`Search`], [`Order`], [`Job`] |
//! | Permute, combine and reduce | [`Operation`], [`Reduction`] |
//! | Put functions, sums and softmax between products | [`Formula`] |
//! | Gather, scatter and convolve; contract a sparse tensor | [`Formula`], [`SparseTensor`] |
//! | Keep only the blocks that a symmetry allows | [`BlockTensor`], [`contract_blocks`], [`contract_each`] |
//! | Differentiate | [`GradientPlan`] |
//! | Tell what went wrong | [`Error`] |
//!
//! The backends are the features `cuda` and `wgpu`. Both are on by default, and neither needs a GPU or a toolkit to
//! build. The manual is in the package's `docs` folder.

mod api;
mod backend;
mod cache;
mod error;
mod json_size;
#[cfg(doctest)]
mod manual;
mod order;
mod parallel;
mod plan;
mod program;
mod spec;
mod syntax;
mod types;

#[cfg(feature = "files")]
pub use api::TensorFile;
pub use api::contract_iter;
#[cfg(feature = "cudarc-0-19")]
pub use api::{CudarcView, CudarcViewMut};
pub use api::{Device, Einsum, Operand, Output, Plan, ResultLayout, Tensor, View, ViewMut, contract, contract_into};
pub use api::{Job, Objective, Order, Progress, Search};
#[cfg(all(feature = "files", any(feature = "cuda", feature = "wgpu")))]
pub use api::{Profile, Timings};
pub use backend::stop::Canceller;
pub use error::{Error, Result};
pub use spec::TensorDesc;
pub use types::{Binary, DType, Element, Label, Precision, Scalar, Unary};

pub use api::{BlockDesc, BlockOperand, BlockPlan, BlockTensor, contract_blocks, contract_each};
pub use spec::BlockStructure;

pub use api::{Formula, FormulaPlan, SparseTensor};
pub use api::{GradientPlan, Mirrored, Operation, OperationPlan, Pending, Reduction, softmax_into};
pub use spec::OperandDesc;
pub use types::{Reduce, Semiring};
