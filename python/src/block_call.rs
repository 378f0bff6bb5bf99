//! The usual call on block-sparse tensors, in native code from the arguments to the launches.

use einfold::{BlockDesc, BlockStructure, Device, Einsum};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::block_sparse::{BlockPlan, Structure};
use crate::error::OrRaise;
use crate::lent::{Lent, Loans, Views, as_operands, sources};
use crate::torch::Torch;
use crate::torch_kernels::Borrowed;
use crate::{device, run};

type Object<'py> = Bound<'py, PyAny>;

/// The package's `BlockTensor`, once its module is loaded.
static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();

#[pyfunction]
pub fn register_block_tensor(py: Python<'_>, kind: Py<PyType>) {
    CLASS.get_or_init(py, || kind);
}

fn plan(
    py: Python<'_>,
    expression: &str,
    structures: &[Option<BlockStructure>],
    loans: &[Lent<'_>],
    device: &Device,
) -> PyResult<BlockPlan> {
    let describe = |(structure, loan): (&Option<BlockStructure>, &Lent<'_>)| match structure {
        Some(structure) => BlockDesc::new(structure, loan.desc.clone()),
        None => Ok(loan.desc.clone().into()),
    };
    let descs = structures.iter().zip(loans).map(describe).collect::<einfold::Result<Vec<_>>>().or_raise()?;
    py.detach(|| Einsum::parse(expression)?.plan_blocks(&descs, device)).map(BlockPlan).or_raise()
}

/// The contraction, if the first operand is block-sparse and the values of all are plain arrays of NumPy, or plain
/// tensors that `unobserved` lends and autograd does not record.
pub fn call<'py>(
    expression: &str,
    operands: &[Object<'py>],
    unobserved: impl for<'a> Fn(&'a [Object<'py>]) -> PyResult<Option<Borrowed<'a, 'py>>>,
) -> PyResult<Option<Object<'py>>> {
    let py = operands[0].py();
    let Some(class) = CLASS.get(py).map(|class| class.bind(py)).filter(|class| operands[0].is_exact_instance(class))
    else {
        return Ok(None);
    };
    let (mut structures, mut arrays) = (Vec::new(), Vec::new());
    for operand in operands {
        if !operand.is_exact_instance(class) {
            structures.push(None);
            arrays.push(operand.clone());
        } else if operand.getattr(intern!(py, "_is_blank"))?.is_truthy()?
            || !operand.getattr(intern!(py, "_legs"))?.is_none()
        {
            return Ok(None);
        } else {
            structures.push(Some(operand.getattr(intern!(py, "_structure"))?.cast::<Structure>()?.get().0.clone()));
            arrays.push(operand.getattr(intern!(py, "_values"))?);
        }
    }
    let mut views = Views::new();
    let (planned, values) = if let Some(loans) = arrays.iter().map(Lent::if_plain).collect::<Option<Loans<'_>>>() {
        let planned = plan(py, expression, &structures, &loans, device::cpu())?;
        sources(loans, &mut views).or_raise()?;
        let values = planned.released(py, || planned.0.run(&as_operands(&views)))?;
        (planned, run::to_numpy(py, values)?)
    } else if let Some(mut borrowed) = unobserved(&arrays)?
        && !Torch::get(py)?.records(arrays.iter())?
    {
        let planned = plan(py, expression, &structures, &borrowed.loans, borrowed.device())?;
        // SAFETY: the tensor is returned after the run.
        let (values, mut sink) = unsafe { borrowed.fresh(planned.0.output_desc().clone()) }?;
        sources(std::mem::take(&mut borrowed.loans), &mut views).or_raise()?;
        planned.released(py, || planned.0.run_into(&as_operands(&views), &mut sink))?;
        (planned, values)
    } else {
        return Ok(None);
    };
    class.call_method1(intern!(py, "_of"), (planned.structure()?, values)).map(Some)
}
