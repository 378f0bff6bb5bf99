//! One-call contractions, through the device's cache of plans.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;
use smallvec::SmallVec;

use super::binding::{Bindings, bind_output};
use super::operand::Loan;
use super::plan::{ending, run_fresh};
use super::{Device, Einsum, Operand, Output, ResultLayout, Tensor};
use crate::error::Result;
use crate::plan::{Cached, ContractionPlan};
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
    let plan = &cached(expression, &loans, None, device)?.plan;
    run_fresh(plan, device, loans.iter().map(|loan| loan.binding))
}

/// As [`contract`], for a `Vec` or any other sequence of operands of one type.
///
/// ```
/// use einfold::{contract_iter, Tensor};
/// let chain = vec![Tensor::from_vec(vec![1, 1, 0, 1], &[2, 2])?; 3];
/// assert_eq!(contract_iter("ij,jk,kl->il", &chain)?.to_vec::<i32>()?, [1, 3, 0, 1]);
/// # Ok::<(), einfold::Error>(())
/// ```
///
/// # Errors
/// As for [`contract`].
pub fn contract_iter(expression: &str, inputs: impl IntoIterator<Item = impl Operand>) -> Result<Tensor> {
    let inputs: SmallVec<[_; 4]> = inputs.into_iter().collect();
    contract(expression, &inputs.iter().map(|input| input as &dyn Operand).collect::<SmallVec<[_; 4]>>())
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
    let plan = &cached(expression, &loans, Some(output.desc()), device)?.plan;
    // SAFETY: the plan was made for these descriptors and this device, and the output is exclusive.
    unsafe { plan.ended(ending(plan, &scalars)?)?.run(&bindings, &scalars, None) }
}

/// A row-major copy of `operand` on its device, in its own dtype.
pub(super) fn copy_of(operand: &dyn Operand) -> Result<Tensor> {
    in_own_dtype("...", operand, operand.lend()?.desc().shape())
}

/// [`contract`] of one operand into a result of this shape, which keeps the operand's dtype even if that is fp8.
pub(super) fn in_own_dtype(expression: &str, operand: &dyn Operand, shape: &[usize]) -> Result<Tensor> {
    let loan = operand.lend()?;
    if !loan.desc().dtype().is_fp8() {
        return contract(expression, &[operand]);
    }
    let mut result = Tensor::uninitialised(&TensorDesc::new(shape, loan.desc().dtype())?, loan.device)?;
    contract_into(expression, &[operand], 1, 0, &mut result)?;
    Ok(result)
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

/// A call's expression, and whether the caller gave the output. The plan itself knows the descriptors.
type Call = (String, bool);

#[inline]
fn cached(
    expression: &str,
    inputs: &[Loan<'_>],
    output: Option<&TensorDesc>,
    device: &Device,
) -> Result<Arc<Cached<Call, ContractionPlan>>> {
    let (descs, mut hasher) = (|| inputs.iter().map(Loan::desc), FxHasher::default());
    expression.hash(&mut hasher);
    descs().chain(output).for_each(|desc| desc.summarise(&mut hasher));
    let fits = |(text, into): &Call, ContractionPlan { spec, .. }: &ContractionPlan| {
        (text.as_str(), *into, spec.inputs.len()) == (expression, output.is_some(), inputs.len())
            && descs().zip(&spec.inputs).all(|(desc, factor)| desc.matches(&factor.desc))
            && output.is_none_or(|desc| desc.matches(&spec.output.desc))
    };
    device.plans().find(hasher.finish(), fits, || {
        let layout = output.cloned().map_or(ResultLayout::RowMajor, ResultLayout::Like);
        let einsum = Einsum::parse(expression)?.result_layout(layout).specialize(false);
        let compiled = einsum.compile(&descs().cloned().collect::<Vec<_>>(), device)?;
        // A call with a given output may go on to compile the plan with α and β too.
        let bytes = compiled.footprint() * (1 + usize::from(output.is_some())) + expression.len();
        Ok(((expression.to_owned(), output.is_some()), compiled, bytes))
    })
}

impl Device {
    /// Sets how many bytes of plans the device keeps for [`contract`] and the other calls that take no plan; 64 MiB
    /// unless set. A full cache forgets plans at random, so a program that needs a little more slows down a little.
    /// 0 empties the cache and turns it off.
    pub fn set_plan_cache_bytes(&self, bytes: usize) {
        self.plans().set_bytes(bytes);
    }
}
