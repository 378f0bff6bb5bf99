//! The gradients of a plan.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::OrRaise;
use crate::tensor::{Tensor, Views, as_operands, lend};

/// Gradients for some operands, which share their intermediates.
#[pyclass(frozen, module = "einfold._native")]
pub struct Gradients(pub einfold::GradientPlan);

#[pymethods]
impl Gradients {
    /// Takes the plan's operands and then the cotangent.
    fn run(&self, operands: &Bound<'_, PyTuple>) -> PyResult<Vec<Tensor>> {
        let objects: Vec<_> = operands.iter().collect();
        let mut views = Views::new();
        lend(&objects, &mut views)?;
        let (cotangent, inputs) = views.split_last().ok_or_else(|| PyValueError::new_err("give a cotangent"))?;
        let gradients = operands.py().detach(|| self.0.run(&as_operands(inputs), cotangent)).or_raise()?;
        Ok(gradients.into_iter().map(Tensor::from).collect())
    }
}
