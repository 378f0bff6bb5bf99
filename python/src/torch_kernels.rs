//! Contractions and gradients of PyTorch's tensors, on its current stream and in memory from its allocator.

use std::sync::Arc;

use einfold::{DType, Output, TensorDesc, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::lent::{Lent, Loans, Views, as_operands, sources};
use crate::planning::{Planned, Request, Target};
use crate::torch::{Place, Torch};

/// Tensors on one device, borrowed.
pub struct Borrowed<'a, 'py> {
    torch: &'static Torch,
    py: Python<'py>,
    ordinal: Option<usize>,
    place: Place,
    pub loans: Loans<'a>,
}

impl<'a, 'py> Borrowed<'a, 'py> {
    #[inline]
    pub fn new(torch: &'static Torch, tensors: &'a [Bound<'py, PyAny>]) -> PyResult<Self> {
        let (first, others) =
            tensors.split_first().ok_or_else(|| PyValueError::new_err("give at least one operand"))?;
        let exported = torch.read(first)?;
        let (py, ordinal) = (first.py(), exported.ordinal);
        let place = torch.place(py, ordinal)?;
        let mut borrowed = Borrowed { torch, py, ordinal, place, loans: Loans::new() };
        // SAFETY: `read` found every element in the tensor's storage, and the device has PyTorch's current stream.
        borrowed.loans.push(unsafe { Lent::at(exported.address, exported.desc, place.device, false) });
        for tensor in others {
            let loan = borrowed.lend(tensor)?;
            borrowed.loans.push(loan);
        }
        Ok(borrowed)
    }

    pub fn device(&self) -> &'static einfold::Device {
        self.place.device
    }

    /// Borrows one more tensor, which must be on the same device.
    #[inline]
    pub fn lend(&self, tensor: &'a Bound<'py, PyAny>) -> PyResult<Lent<'a>> {
        let exported = self.torch.read(tensor)?;
        if exported.ordinal != self.ordinal {
            exported.check_on(self.place.device)?;
        }
        // SAFETY: `read` found every element in the tensor's storage, and the device has PyTorch's current stream.
        Ok(unsafe { Lent::at(exported.address, exported.desc, self.place.device, true) })
    }

    /// A new row-major tensor, and its memory.
    ///
    /// # Safety
    /// The caller drops the tensor only after the last use of the view.
    #[inline]
    pub unsafe fn fresh(&self, desc: TensorDesc) -> PyResult<(Bound<'py, PyAny>, ViewMut<'static>)> {
        let (tensor, address) = self.torch.empty(self.py, &self.place, &desc)?;
        // SAFETY: the tensor is new and has this descriptor. Its allocator reuses it in the order of the current stream.
        Ok((tensor, unsafe { Lent::at(address, desc, self.place.device, true).sink() }?))
    }

    /// Calls `work` with so many bytes of scratch memory, unless that is none.
    #[inline]
    fn with_workspace<T>(
        &self,
        bytes: usize,
        work: impl FnOnce(Option<&mut ViewMut<'_>>) -> PyResult<T>,
    ) -> PyResult<T> {
        self.place.with_scratch(self.py, bytes, |address| {
            let Some(address) = address else { return work(None) };
            let desc = TensorDesc::new(&[bytes], DType::U8).or_raise()?;
            // SAFETY: the memory is new, and is freed after `work` in the order of the current stream.
            work(Some(&mut unsafe { Lent::at(address, desc, self.place.device, true).sink() }?))
        })
    }

    #[inline]
    pub fn plan(&self, expression: &str, options: &str, target: Target) -> PyResult<Arc<Planned>> {
        let inputs = self.loans.iter().map(|loan| &loan.desc);
        Request { expression, options, inputs, target, device: self.place.device }.plan_attached(self.py)
    }

    #[inline]
    pub fn write(&mut self, planned: &Planned, sink: &mut ViewMut<'_>) -> PyResult<()> {
        let (py, mut views) = (self.py, Views::new());
        sources(std::mem::take(&mut self.loans), &mut views).or_raise()?;
        self.with_workspace(planned.workspace_bytes(), |workspace| planned.write(py, &views, &[], sink, workspace))
    }

    /// The contraction, as a new row-major tensor.
    #[inline]
    pub fn contract(mut self, expression: &str, options: &str) -> PyResult<Bound<'py, PyAny>> {
        let planned = self.plan(expression, options, Target::Order(b'C'))?;
        // SAFETY: the tensor is returned after the run.
        let (result, mut sink) = unsafe { self.fresh(planned.output.clone()) }?;
        self.write(&planned, &mut sink)?;
        Ok(result)
    }

    /// The gradients of the `wanted` operands, as new row-major tensors. The last tensor is the cotangent.
    pub fn gradients(mut self, expression: &str, wanted: &[usize], options: &str) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = self.py;
        let cotangent = self.loans.pop().map(Lent::source).transpose().or_raise()?;
        let planned = self.plan(expression, options, Target::Gradients(wanted.into()))?;
        let (Some(cotangent), Some(plan)) = (cotangent, &planned.gradients) else {
            return Err(PyValueError::new_err("give the operands and a cotangent"));
        };
        let fresh = |&operand: &usize| {
            let desc = &self.loans[operand].desc;
            // SAFETY: the tensors are returned after the run.
            unsafe { self.fresh(TensorDesc::new(desc.shape(), desc.dtype()).or_raise()?) }
        };
        let (gradients, mut sinks): (Vec<_>, Vec<_>) = wanted.iter().map(fresh).collect::<PyResult<_>>()?;
        let mut views = Views::new();
        sources(std::mem::take(&mut self.loans), &mut views).or_raise()?;
        let desc = cotangent.desc();
        let bytes =
            if self.place.device.is_cpu() { 0 } else { py.detach(|| plan.workspace_bytes(&desc)).or_raise()? };
        self.with_workspace(bytes, |workspace| {
            let run = || {
                let mut outputs: SmallVec<[_; 4]> = sinks.iter_mut().map(|sink| sink as &mut dyn Output).collect();
                match workspace {
                    Some(workspace) => {
                        plan.run_with_workspace(&as_operands(&views), &cotangent, &mut outputs, workspace)
                    }
                    None => plan.run_into(&as_operands(&views), &cotangent, &mut outputs),
                }
            };
            py.detach(run).or_raise()
        })?;
        Ok(gradients)
    }
}

/// The kernel of the operator `einfold::einsum`.
#[pyfunction]
pub fn torch_einsum<'py>(
    py: Python<'py>,
    expression: &str,
    operands: Vec<Bound<'py, PyAny>>,
    options: &str,
) -> PyResult<Bound<'py, PyAny>> {
    Borrowed::new(Torch::get(py)?, &operands)?.contract(expression, options)
}

/// The kernel of the operator `einfold::einsum_backward`. The last of `tensors` is the cotangent.
#[pyfunction]
pub fn torch_einsum_backward<'py>(
    py: Python<'py>,
    expression: &str,
    tensors: Vec<Bound<'py, PyAny>>,
    wanted: Vec<usize>,
    options: &str,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    Borrowed::new(Torch::get(py)?, &tensors)?.gradients(expression, &wanted, options)
}
