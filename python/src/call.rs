//! The usual calls, in native code from the arguments to the launch.
//!
//! Each function returns `None` for a call that needs a decision: a conversion, another library, autograd, or an error
//! about the arguments. The package then takes the long way, which ends in the same plans.

use einfold::DType;
use numpy::PyUntypedArray;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::lent::{Lent, Loans, Views, sources};
use crate::planning::{Request, Target};
use crate::torch::Torch;
use crate::torch_kernels::Borrowed;
use crate::{block_call, device};

pub type Object<'py> = Bound<'py, PyAny>;

/// Contracts `(expression, *operands)` by NumPy's rules for dtypes. Where plain tensors need nothing but a record for
/// autograd, it returns `NotImplemented`. `order` is NumPy's letter for the layout of a new NumPy array.
#[pyfunction]
#[pyo3(signature = (arguments, out, options, order = 'K'))]
pub fn call<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: Option<&Object<'py>>,
    options: &str,
    order: char,
) -> PyResult<Option<Object<'py>>> {
    let objects: SmallVec<[_; 5]> = arguments.iter().collect();
    let Some((expression, operands)) = split(&objects) else { return Ok(None) };
    if operands[0].is_exact_instance_of::<PyUntypedArray>() {
        return on_arrays(expression, operands, out, options, order as u8);
    }
    let Some(borrowed) = unobserved(operands)? else {
        let is_usual = out.is_none() && options.is_empty();
        return if is_usual { block_call::call(expression, operands, |tensors| unobserved(tensors)) } else { Ok(None) };
    };
    match out {
        None => on_tensors(borrowed, expression, operands, options).map(Some),
        Some(out) => into_tensor(borrowed, expression, operands, out, options),
    }
}

/// As [`call`], but only for tensors on which PyTorch's rules for dtypes agree with NumPy's.
#[pyfunction]
pub fn call_as_torch<'py>(arguments: &Bound<'py, PyTuple>, options: &str) -> PyResult<Option<Object<'py>>> {
    let objects: SmallVec<[_; 5]> = arguments.iter().collect();
    let Some((expression, operands)) = split(&objects) else { return Ok(None) };
    let Some(borrowed) = unobserved(operands)? else { return Ok(None) };
    let (py, dtype) = (arguments.py(), borrowed.loans[0].desc.dtype());
    let agree =
        (dtype.is_float() || dtype.is_complex()) && borrowed.loans.iter().all(|loan| loan.desc.dtype() == dtype);
    if !agree || Torch::get(py)?.is_autocast_enabled(py)? {
        return Ok(None);
    }
    on_tensors(borrowed, expression, operands, options).map(Some)
}

/// The gradients of the `wanted` operands, where nothing needs to see or record them. The last tensor is the cotangent.
#[pyfunction]
pub fn call_backward<'py>(
    py: Python<'py>,
    expression: &str,
    tensors: Vec<Object<'py>>,
    wanted: Vec<usize>,
    options: &str,
) -> PyResult<Option<Vec<Object<'py>>>> {
    match unobserved(&tensors)? {
        Some(borrowed) if !Torch::get(py)?.records(tensors.iter())? => {
            borrowed.gradients(expression, &wanted, options).map(Some)
        }
        _ => Ok(None),
    }
}

/// Whether the engine may read and write these tensors with no word to PyTorch.
#[pyfunction]
pub fn are_plain_tensors(py: Python<'_>, tensors: Vec<Object<'_>>) -> PyResult<bool> {
    Ok(unobserved(&tensors)?.is_some() && !Torch::get(py)?.records(tensors.iter())?)
}

/// The expression, and at least one operand.
#[inline]
fn split<'a, 'py>(objects: &'a [Object<'py>]) -> Option<(&'a str, &'a [Object<'py>])> {
    let (first, operands) = objects.split_first().filter(|(_, operands)| !operands.is_empty())?;
    Some((first.cast_exact::<PyString>().ok()?.to_str().ok()?, operands))
}

/// Whether the engine can write `out` directly, as far as its dtype and its place can tell.
#[inline]
fn suits(out: &Lent<'_>, loans: &[Lent<'_>]) -> bool {
    out.desc.dtype() == DType::promote(loans.iter().map(|loan| loan.desc.dtype())) && out.is_separate(loans)
}

#[inline]
fn on_arrays<'py>(
    expression: &str,
    operands: &[Object<'py>],
    out: Option<&Object<'py>>,
    options: &str,
    order: u8,
) -> PyResult<Option<Object<'py>>> {
    let (py, mut loans, mut views) = (operands[0].py(), Loans::new(), Views::new());
    // The CPU's products take any byte but 0 for true, as NumPy does, and give 0 or 1. So boolean factors need no look at
    // their bytes, which would take longer than a sum that ends early. A lone operand may only be copied.
    let are_factors = operands.len() > 1;
    for operand in operands {
        let Some(loan) = (if are_factors { Lent::if_exact(operand) } else { Lent::if_plain(operand) }) else {
            return Ok(None);
        };
        loans.push(loan);
    }
    let plan = |target| {
        let inputs = loans.iter().map(|loan| &loan.desc);
        Request { expression, options, inputs, target, device: device::cpu() }.plan_attached(py)
    };
    let Some(out) = out else {
        let planned = plan(Target::Order(order))?;
        sources(loans, &mut views).or_raise()?;
        return planned.run(py, &views).map(Some);
    };
    let Some(target) = Lent::if_plain(out).filter(|target| suits(target, &loans)) else { return Ok(None) };
    let Some(planned) = unless_refused(py, plan(Target::Like(target.desc.clone())))? else { return Ok(None) };
    // SAFETY: `suits` ruled out an overlap.
    let mut sink = unsafe { target.sink() }?;
    sources(loans, &mut views).or_raise()?;
    planned.write(py, &views, &[], &mut sink, None)?;
    Ok(Some(out.clone()))
}

/// `None` for a `ValueError`: an output that the engine refuses may yet take a copy of the result.
fn unless_refused<T>(py: Python<'_>, outcome: PyResult<T>) -> PyResult<Option<T>> {
    match outcome {
        Err(error) if error.is_instance_of::<PyValueError>(py) => Ok(None),
        other => other.map(Some),
    }
}

/// The tensors, if they are plain ones that hold their own elements, and nothing needs to see the call.
#[inline]
pub fn unobserved<'a, 'py>(tensors: &'a [Object<'py>]) -> PyResult<Option<Borrowed<'a, 'py>>> {
    let Some(torch) = tensors.first().map(Torch::owner_of).transpose()?.flatten() else { return Ok(None) };
    if !tensors.iter().all(|tensor| torch.is_plain(tensor)) || torch.is_observed(tensors[0].py())? {
        return Ok(None);
    }
    // PyTorch's dispatcher resolves the tensors that are lazy or wrapped, and the kernel then refuses the others.
    Ok(Borrowed::new(torch, tensors).ok())
}

#[inline]
fn on_tensors<'py>(
    borrowed: Borrowed<'_, 'py>,
    expression: &str,
    operands: &[Object<'py>],
    options: &str,
) -> PyResult<Object<'py>> {
    let py = operands[0].py();
    if Torch::get(py)?.records(operands.iter())? {
        return Ok(py.NotImplemented().into_bound(py));
    }
    borrowed.contract(expression, options)
}

fn into_tensor<'a, 'py>(
    mut borrowed: Borrowed<'a, 'py>,
    expression: &str,
    operands: &[Object<'py>],
    out: &'a Object<'py>,
    options: &str,
) -> PyResult<Option<Object<'py>>> {
    let (py, torch) = (out.py(), Torch::get(out.py())?);
    if !torch.is_plain(out) || torch.records(operands.iter().chain([out]))? {
        return Ok(None);
    }
    let Some(target) = borrowed.lend(out).ok().filter(|target| suits(target, &borrowed.loans)) else { return Ok(None) };
    let like = Target::Like(target.desc.clone());
    let Some(planned) = unless_refused(py, borrowed.plan(expression, options, like))? else { return Ok(None) };
    // Autograd then notices if it saved the old elements.
    torch.increment_version.call1(py, (out,))?;
    // SAFETY: `suits` ruled out an overlap.
    borrowed.write(&planned, &mut unsafe { target.sink() }?)?;
    Ok(Some(out.clone()))
}
