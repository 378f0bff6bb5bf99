//! One-call contractions, through the device's cache of plans.

use std::sync::Arc;

use smallvec::SmallVec;

use super::operand::Loan;
use super::plan::{Bindings, bind_output, ending, run_fresh};
use super::{Device, Einsum, Operand, Output, ResultLayout, Tensor};
use crate::error::Result;
use crate::plan::Compiled;
use crate::spec::TensorDesc;
use crate::types::Scalar;

type Loans<'a> = SmallVec<[Loan<'a>; 4]>;

/// Contracts `inputs` as `numpy.einsum` does, on the device where they are, into a new row-major tensor. The plan is
/// cached, so a repeated call neither parses nor plans.
///
/// ```
/// use einfold::{contract, Tensor};
/// let a = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
/// assert_eq!(contract("ij,jk->ik", &[&a, &a])?.to_vec::<i32>()?, [7, 10, 15, 22]);
/// assert!(contract("ij,jk->iz", &[&a, &a]).is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
///
/// # Errors
/// Those of [`Einsum::parse`], [`Einsum::plan`] and [`Plan::run`](super::Plan::run).
pub fn contract(expression: &str, inputs: &[&dyn Operand]) -> Result<Tensor> {
    let mut loans = Loans::new();
    let device = lend(inputs, &mut loans)?;
    let compiled = cached(expression, &loans, None, device)?;
    run_fresh(&compiled, device, loans.iter().map(|loan| loan.binding))
}

/// `output = alpha·contraction + beta·output`, with no temporary. The output may have any strides, so it can be a block
/// of a larger tensor. With `beta` = 0 its old elements are never read. The plan is cached, and serves any scalars and
/// any block of the same form.
///
/// ```
/// use einfold::{contract_into, DType, Device, Tensor};
/// let x = Tensor::from_vec(vec![1.0, 2.0], &[2])?;
/// let mut big = Tensor::zeros(&[2, 3], DType::F64, &Device::cpu())?;
/// contract_into("i,j->ij", &[&x, &x], 0.5, 1.0, &mut big.view_mut()?.slice(1, 1..)?)?;
/// assert_eq!(big.to_vec::<f64>()?, [0.0, 0.5, 1.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), einfold::Error>(())
/// ```
///
/// # Errors
/// Those of [`Einsum::parse`], [`Einsum::plan`] and [`Plan::run_scaled_into`](super::Plan::run_scaled_into).
pub fn contract_into(
    expression: &str,
    inputs: &[&dyn Operand],
    alpha: impl Into<Scalar>,
    beta: impl Into<Scalar>,
    output: &mut dyn Output,
) -> Result<()> {
    let (mut loans, scalars) = (Loans::new(), [alpha.into(), beta.into()]);
    let device = lend(inputs, &mut loans)?;
    let (output, shared) = output.lend_mut()?;
    let mut bindings: Bindings<'_> = loans.iter().map(|loan| loan.binding).collect();
    bind_output(output.desc(), device, &output, shared, &mut bindings)?;
    let compiled = cached(expression, &loans, Some(output.desc()), device)?;
    // SAFETY: the plan was made for these descriptors and this device, and the output is exclusive.
    unsafe { compiled.run(&bindings, ending(&compiled, &scalars)?, &scalars) }
}

/// Borrows the inputs, and returns the device that they are all on.
#[inline(always)]
fn lend<'a>(inputs: &[&'a dyn Operand], loans: &mut Loans<'a>) -> Result<&'a Device> {
    for input in inputs {
        loans.push(input.lend()?);
    }
    let device = loans.first().map_or_else(|| Device::host(), |loan| loan.device);
    loans.iter().try_for_each(|loan| device.check_reaches(loan.device))?;
    Ok(device)
}

#[inline]
fn cached(
    expression: &str,
    inputs: &[Loan<'_>],
    output: Option<&TensorDesc>,
    device: &Device,
) -> Result<Arc<Compiled>> {
    let descs = inputs.iter().map(Loan::desc);
    device.plans().get(expression, descs.clone(), output, || {
        let layout = output.cloned().map_or(ResultLayout::RowMajor, ResultLayout::Like);
        Einsum::parse(expression)?.result_layout(layout).compile(&descs.cloned().collect::<Vec<_>>(), device)
    })
}
