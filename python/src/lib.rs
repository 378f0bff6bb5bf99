//! `einfold._native`: the crate's public API over NumPy arrays, PyTorch tensors, DLPack capsules and XLA buffers. The
//! Python package decides what an unusual call means; this module borrows memory, plans and runs.

mod adopt;
mod arrays;
mod block_call;
mod block_sparse;
#[path = "../../src/cache.rs"]
mod cache;
mod call;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod device;
mod dlpack;
mod error;
mod formula;
mod interrupt;
mod keep_order;
mod lent;
mod options;
mod order;
mod plan;
mod planning;
mod run;
mod signature;
mod tensor;
mod torch;
mod torch_kernels;
mod xla;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("DTYPES", crate::arrays::NAMES.map(|(_, name)| name))
    }

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    use crate::{
        block_call::register_block_tensor,
        block_sparse::{BlockPlan, Structure, resident},
        call::{are_plain_tensors, call, call_as_torch, call_backward},
        device::{Device, check_positions, find_wheels, finish_specializing, get_num_threads, set_num_threads},
        error::PathError,
        formula::{
            Constants, FormulaPlan, call_formula, formula_names, formula_results, sparse_formula, torch_formula,
        },
        order::{draw, find_order},
        plan::Plan,
        planning::set_plan_cache_bytes,
        signature::{Signature, check},
        tensor::Tensor,
        torch::check_storage,
        torch_kernels::{torch_einsum, torch_einsum_backward},
        xla::xla_handler,
    };
}
