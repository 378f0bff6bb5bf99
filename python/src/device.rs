//! Devices.

use pyo3::prelude::*;

use crate::error::OrRaise;

/// A place where plans run. It is compared by identity, so the package keeps one object for each.
#[pyclass(frozen, module = "einfold._native")]
pub struct Device(pub einfold::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Device> {
        py.detach(|| name.parse()).or_raise().map(Device)
    }

    #[staticmethod]
    fn with_threads(threads: usize) -> PyResult<Device> {
        einfold::Device::cpu_with_threads(threads).or_raise().map(Device)
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn is_cpu(&self) -> bool {
        self.0.is_cpu()
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).or_raise()
    }
}
