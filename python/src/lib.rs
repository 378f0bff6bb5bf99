//! `einfold._native`: the crate's public API over NumPy arrays and DLPack capsules. The Python package decides what a
//! call means; this module borrows memory, plans and runs.

mod arrays;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod device;
mod dlpack;
mod error;
mod gradient;
mod interrupt;
mod order;
mod plan;
mod signature;
mod tensor;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use crate::{
        device::Device, error::PathError, gradient::Gradients, order::draw, order::find_path, plan::Plan, plan::check,
        signature::Signature, tensor::Tensor,
    };
}
