//! The gradients of a contraction.

use std::fmt;
use std::sync::Arc;

use super::operand::Source;
use super::plan::Bindings;
use super::{Operand, Plan, Tensor};
use crate::error::{Error, Result};
use crate::plan::CompiledGradient;

/// The gradients of a [`Plan`] for some of its operands. They share the plan's intermediates and each other's, so all
/// of them together cost about twice the contraction.
///
/// Each gradient is row-major, with the shape and dtype of its operand. For complex values it is
/// `conj(∂result/∂operand)ᵀ·cotangent`, as in PyTorch, and a real operand takes the real part.
///
/// ```
/// use einfold::{Device, Einsum, Tensor};
/// let a = Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let x = Tensor::from_vec(vec![5.0, 6.0], &[2])?;
/// let plan = Einsum::parse("ii,i")?.plan(&[a.desc(), x.desc()], &Device::cpu())?;
/// let one = Tensor::from_vec(vec![1.0], &[])?;
/// let (result, gradients) = plan.gradient(&[0, 1])?.run_with_result(&[&a, &x], &one)?;
/// assert_eq!(result.to_vec::<f64>()?, [29.0]);
/// assert_eq!(gradients[0].to_vec::<f64>()?, [5.0, 0.0, 0.0, 6.0]);
/// assert_eq!(gradients[1].to_vec::<f64>()?, [1.0, 4.0]);
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
pub struct GradientPlan {
    forward: Plan,
    compiled: Arc<CompiledGradient>,
}

impl Plan {
    /// Plans the gradients for these of a run's operands, to be returned in this order. They keep to the plan's memory
    /// limit. Their kernels are compiled by the first run.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if an operand is missing or named twice, or the plan is rescaled or has another semiring;
    /// [`Error::UnsupportedDType`] if one of these operands holds integers.
    pub fn gradient(&self, operands: &[usize]) -> Result<GradientPlan> {
        let count = self.compiled.spec.inputs.len() - self.constants.as_ref().map_or(0, |bound| bound.tensors.len());
        if let Some(operand) = operands.iter().find(|&&operand| operand >= count) {
            return Err(Error::descriptor(format!("there is no operand {operand} among the {count} that a run takes")));
        }
        Ok(GradientPlan { forward: self.clone(), compiled: Arc::new(CompiledGradient::new(&self.compiled, operands)?) })
    }
}

impl GradientPlan {
    /// The gradients, from all the plan's `inputs` and a cotangent with the result's shape and dtype and any strides.
    ///
    /// # Errors
    /// As for [`Plan::run`], where the cotangent counts as the operand after the inputs.
    pub fn run(&self, inputs: &[&dyn Operand], cotangent: &dyn Operand) -> Result<Vec<Tensor>> {
        self.launch(inputs, cotangent, false)
    }

    /// The plan's result too, from the same intermediates.
    ///
    /// # Errors
    /// As for [`GradientPlan::run`].
    pub fn run_with_result(&self, inputs: &[&dyn Operand], cotangent: &dyn Operand) -> Result<(Tensor, Vec<Tensor>)> {
        let mut outputs = self.launch(inputs, cotangent, true)?;
        Ok((outputs.remove(0), outputs))
    }

    /// The result if it is wanted, and then the gradients.
    fn launch(&self, inputs: &[&dyn Operand], cotangent: &dyn Operand, with_result: bool) -> Result<Vec<Tensor>> {
        let (device, result) = (&self.forward.device, &self.forward.compiled.spec.output.desc);
        let (mut bound, cotangent) = (Bindings::new(), cotangent.lend()?);
        self.forward.bind(inputs, &mut bound)?;
        device.check_reaches(cotangent.device)?;
        if (cotangent.desc().shape(), cotangent.desc().dtype()) != (result.shape(), result.dtype()) {
            let (expected, actual) = (format!("{}{:?}", result.dtype(), result.shape()), cotangent.desc().to_string());
            return Err(Error::OperandMismatch { operand: inputs.len(), expected, actual });
        }
        let gradients = self.compiled.gradients.iter().map(|gradient| &gradient.desc);
        let descs = with_result.then_some(result).into_iter().chain(gradients);
        let outputs = descs.map(|desc| Tensor::fresh(desc, device)).collect::<Result<Vec<_>>>()?;
        let mut bindings: Vec<_> = bound.to_vec();
        if !with_result {
            bindings.push(cotangent.binding);
        }
        for output in &outputs {
            bindings.push(output.lend()?.binding);
        }
        bindings.insert(bound.len() + 1, cotangent.binding);
        // SAFETY: the operands were checked, and the outputs are new and made from the plan's own descriptors.
        unsafe { self.compiled.run(&bindings, cotangent.desc(), with_result) }?;
        Ok(outputs)
    }
}

/// Shows the steps of [`GradientPlan::run_with_result`] for a cotangent that lies as the result does.
impl fmt::Display for GradientPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.compiled.route(&self.forward.output_desc(), true) {
            Ok(route) => route.fmt(f),
            Err(error) => error.fmt(f),
        }
    }
}

impl fmt::Debug for GradientPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GradientPlan({} of {:?})", self.compiled.gradients.len(), self.forward)
    }
}
