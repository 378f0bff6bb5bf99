//! Block-sparse tensors: which blocks they have, and an expression bound to them.

mod charges;
mod contraction;
mod structure;

pub(crate) use contraction::{BlockContraction, Storage};
pub use structure::BlockStructure;
pub(crate) use structure::check_blocks;
