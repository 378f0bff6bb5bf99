//! Descriptors, and every check on them. A value of these types is valid.

mod contraction;
mod desc;
mod window;

pub(crate) use contraction::{Contraction, Factor};
pub use desc::TensorDesc;
pub(crate) use window::Window;
