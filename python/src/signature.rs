//! What a plan depends on: the operands' descriptors, as a key for Python's caches.

use einfold::{DType, TensorDesc};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use std::hash::BuildHasher;

use crate::arrays;
use crate::error::OrRaise;
use crate::tensor::Lent;

/// The dtype, shape and strides of each operand.
#[pyclass(frozen, eq, module = "einfold._native")]
#[derive(PartialEq)]
pub struct Signature(pub SmallVec<[TensorDesc; 2]>);

#[pymethods]
impl Signature {
    #[new]
    fn new(operands: &Bound<'_, PyTuple>) -> PyResult<Signature> {
        operands.iter().map(|operand| Ok(Lent::new(&operand)?.desc)).collect::<PyResult<_>>().map(Signature)
    }

    /// `None` unless every operand is a NumPy array that can be used as it is. Booleans need a look at their bytes.
    #[staticmethod]
    fn if_plain(operands: &Bound<'_, PyTuple>) -> Option<Signature> {
        let mut descs = SmallVec::new();
        for operand in operands.iter_borrowed() {
            let (_, desc) = arrays::layout(&*operand.cast::<PyUntypedArray>().ok()?)?;
            descs.push(Some(desc).filter(|desc| desc.dtype() != DType::Bool)?);
        }
        Some(Signature(descs))
    }

    /// Row-major operands that do not exist yet.
    #[staticmethod]
    fn dense(shapes: Vec<Vec<usize>>, dtype: &str) -> PyResult<Signature> {
        let dtype = arrays::named(dtype).ok_or_else(|| PyTypeError::new_err(format!("{dtype} is not supported")))?;
        shapes.iter().map(|shape| TensorDesc::new(shape, dtype)).collect::<Result<_, _>>().or_raise().map(Signature)
    }

    #[getter]
    fn shapes(&self) -> Vec<&[usize]> {
        self.0.iter().map(TensorDesc::shape).collect()
    }

    /// The name of the promoted dtype.
    #[getter]
    fn dtype(&self) -> &'static str {
        arrays::name(self.promoted())
    }

    /// The bytes in an element of the promoted dtype.
    #[getter]
    fn itemsize(&self) -> usize {
        self.promoted().size()
    }

    #[getter]
    fn is_row_major(&self) -> bool {
        self.0.iter().all(TensorDesc::is_row_major)
    }

    #[getter]
    fn is_column_major(&self) -> bool {
        self.0.iter().all(TensorDesc::is_column_major)
    }

    fn __hash__(&self) -> u64 {
        FxBuildHasher.hash_one(&self.0)
    }
}

impl Signature {
    fn promoted(&self) -> DType {
        DType::promote(self.0.iter().map(TensorDesc::dtype))
    }
}
