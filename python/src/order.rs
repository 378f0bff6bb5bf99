//! The planner's options, and the planner alone.

use std::time::Duration;

use einfold::{Einsum, Order, Precision, Search};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::interrupt;

/// The fields of the package's `Search`.
#[derive(FromPyObject)]
pub struct Budget {
    seconds: Option<f64>,
    trials: Option<u64>,
    seed: u64,
}

impl Budget {
    fn search(&self) -> PyResult<Search> {
        let time = self.seconds.map(Duration::try_from_secs_f64).transpose();
        let time = time.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(time.map_or_else(|| Search::trials(self.trials.unwrap_or(1)), Search::time).seed(self.seed))
    }
}

/// The fields of the package's `Options` that the engine reads.
#[derive(FromPyObject)]
pub struct Options {
    strict: bool,
    tf32: bool,
    pub max_bytes: Option<usize>,
    min_slices: u64,
    path: Option<Vec<Vec<usize>>>,
    pub search: Option<Budget>,
    saved: Option<String>,
}

impl Options {
    /// Applies all but the memory limit.
    pub fn apply(&self, einsum: Einsum) -> PyResult<Einsum> {
        let precision = if self.tf32 { Precision::Tf32 } else { Precision::Full };
        let mut einsum = einsum.strict(self.strict).precision(precision).min_slices(self.min_slices);
        if let Some(path) = &self.path {
            einsum = einsum.path(path);
        }
        if let Some(budget) = &self.search {
            einsum = einsum.search(budget.search()?);
        }
        if let Some(saved) = &self.saved {
            einsum = einsum.order(&Order::from_json(saved).or_raise()?);
        }
        Ok(einsum)
    }
}

/// The path of a network, in opt_einsum's form.
#[pyfunction]
pub fn find_path(
    py: Python<'_>,
    terms: Vec<Vec<i64>>,
    output: Vec<i64>,
    shapes: Vec<Vec<usize>>,
    search: Option<Budget>,
) -> PyResult<Vec<Vec<usize>>> {
    let mut einsum = Einsum::from_labels(&terms, Some(&output)).or_raise()?;
    if let Some(budget) = &search {
        einsum = einsum.search(budget.search()?);
    }
    interrupt::detached(py, search.is_some(), move || Ok(einsum.find_order(&shapes)?.path()))
}

/// The picture of a saved order.
#[pyfunction]
pub fn draw(saved: &str) -> PyResult<String> {
    Ok(Order::from_json(saved).or_raise()?.to_svg())
}
