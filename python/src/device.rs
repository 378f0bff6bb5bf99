//! Devices.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::cuda;
use crate::error::OrRaise;
use crate::signature::Signature;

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

    /// A CUDA card that queues its work on another library's stream, which the package keeps alive for good.
    #[staticmethod]
    fn on_stream(py: Python<'_>, ordinal: usize, stream: usize) -> PyResult<Device> {
        py.detach(|| cuda::on_stream(ordinal, stream)).or_raise().map(Device)
    }

    #[staticmethod]
    fn add_library_folder(folder: PathBuf) {
        cuda::add_library_folder(folder);
    }

    /// Whether the device has the dtypes of these operands and of their result.
    fn holds(&self, signature: &Signature) -> bool {
        self.0.clone().or_cpu_for(signature.0.iter().map(einfold::TensorDesc::dtype)) == self.0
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
