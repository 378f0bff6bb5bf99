//! What users hold and call. It checks their arguments, and knows nothing of how a plan is made.
//!
//! Imports point one way: `device`, `operand`, `view`, `tensor`, `binding`, `plan`, `einsum`, `contract`, and then the rest.

mod arithmetic;
mod binding;
mod block_sparse;
#[cfg(all(feature = "files", any(feature = "cuda", feature = "wgpu")))]
mod calibration;
mod constants;
mod contract;
mod create;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cudarc-0-19")]
mod cudarc;
mod default_device;
mod device;
mod einsum;
#[cfg(feature = "faer-0-24")]
mod faer;
#[cfg(feature = "files")]
mod files;
mod formula;
mod gradient;
mod job;
mod methods;
mod mirrored;
#[cfg(feature = "nalgebra-0-35")]
mod nalgebra;
#[cfg(feature = "ndarray-0-17")]
mod ndarray;
mod numerals;
mod operand;
mod operation;
mod order;
mod pending;
mod plan;
mod planning;
mod raw;
mod reduction;
mod show;
mod sparse;
mod specializing;
mod tensor;
mod transfer;
mod view;
#[cfg(feature = "wgpu")]
mod wgpu;
#[cfg(feature = "wgpu-31")]
mod wgpu_interop;

pub use block_sparse::{BlockDesc, BlockOperand, BlockPlan, BlockTensor, contract_blocks, contract_each};
#[cfg(all(feature = "files", any(feature = "cuda", feature = "wgpu")))]
pub use calibration::{Profile, Timings};
pub use contract::{contract, contract_into, contract_iter};
#[cfg(feature = "cudarc-0-19")]
pub use cudarc::{CudarcView, CudarcViewMut};
pub use device::Device;
pub use einsum::{Einsum, ResultLayout};
#[cfg(feature = "files")]
pub use files::TensorFile;
pub use formula::{Formula, FormulaPlan};
pub use gradient::GradientPlan;
pub use job::{Job, Progress};
pub use mirrored::Mirrored;
pub use operand::{Operand, Output};
pub use operation::{Operation, OperationPlan};
pub use order::Order;
pub use pending::Pending;
pub use plan::Plan;
pub use planning::{Objective, Search};
pub use reduction::{Reduction, softmax_into};
pub use sparse::SparseTensor;
pub use tensor::Tensor;
pub use view::{View, ViewMut};
