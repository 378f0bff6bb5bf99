//! What users hold and call. It checks their arguments, and knows nothing of how a plan is made.

mod constants;
mod contract;
mod device;
mod einsum;
mod job;
#[cfg(feature = "ndarray-0-17")]
mod ndarray;
mod operand;
mod order;
mod plan;
mod planning;
mod raw;
mod tensor;
mod transfer;
mod view;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use contract::{contract, contract_into};
pub use device::Device;
pub use einsum::{Einsum, ResultLayout};
pub use job::{Job, Progress};
pub use operand::{Operand, Output};
pub use order::Order;
pub use plan::Plan;
pub use planning::{Objective, Search};
pub use tensor::Tensor;
pub use view::{View, ViewMut};
