//! Block-sparse tensors, and their contractions.

mod contract;
mod plan;
mod tensor;

pub use contract::{BlockOperand, contract_blocks, contract_each};
pub use plan::{BlockDesc, BlockPlan};
pub use tensor::BlockTensor;
