//! The engine's errors as the exceptions that NumPy raises.

use einfold::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(einfold._native, PathError, PyRuntimeError, "A contraction path does not fit the operands.");

/// Turns the engine's result into Python's.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for einfold::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

#[cold]
fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::UnsupportedDType { .. } | Error::DTypeMismatch { .. } => PyTypeError::new_err(message),
        Error::MemoryLimit { .. } | Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::Path { .. } => PathError::new_err(message),
        _ if error.is_bad_input() => PyValueError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
