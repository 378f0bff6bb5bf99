//! NumPy's arrays: reading their layout, and making new ones.

use std::ffi::c_int;
use std::ptr;

use einfold::{DType, TensorDesc};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use smallvec::SmallVec;

/// Each dtype under the name that NumPy, PyTorch, CuPy and JAX share.
pub const NAMES: [(DType, &str); 17] = [
    (DType::Bool, "bool"),
    (DType::I8, "int8"),
    (DType::I16, "int16"),
    (DType::I32, "int32"),
    (DType::I64, "int64"),
    (DType::U8, "uint8"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
    (DType::F8E4M3, "float8_e4m3fn"),
    (DType::F8E5M2, "float8_e5m2"),
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F64, "float64"),
    (DType::C64, "complex64"),
    (DType::C128, "complex128"),
];

fn row(dtype: DType) -> usize {
    NAMES.iter().position(|&(known, _)| known == dtype).expect("every dtype comes from this table")
}

pub fn name(dtype: DType) -> &'static str {
    NAMES[row(dtype)].1
}

pub fn named(name: &str) -> PyResult<DType> {
    let found = NAMES.iter().find(|&&(_, known)| known == name);
    found.map(|&(dtype, _)| dtype).ok_or_else(|| PyTypeError::new_err(format!("dtype {name} is not supported")))
}

/// The dtype with this kind, in NumPy's letters, and this many bytes.
pub fn of_kind(kind: u8, size: usize) -> Option<DType> {
    Some(match (kind, size) {
        (b'b', 1) => DType::Bool,
        (b'i', 1 | 2 | 4 | 8) => [DType::I8, DType::I16, DType::I32, DType::I64][size.ilog2() as usize],
        (b'u', 1 | 2 | 4 | 8) => [DType::U8, DType::U16, DType::U32, DType::U64][size.ilog2() as usize],
        (b'f', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (b'c', 8) => DType::C64,
        (b'c', 16) => DType::C128,
        _ => return None,
    })
}

fn dtype(descr: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    if descr.is_native_byteorder() == Some(false) {
        return None;
    }
    // The floats of `ml_dtypes` are known by their names alone.
    let by_name = || {
        let own = descr.typeobj().name().ok()?;
        let is_it = |&dtype: &DType| dtype.size() == descr.itemsize() && own == name(dtype);
        [DType::BF16, DType::F8E4M3, DType::F8E5M2].into_iter().find(is_it)
    };
    of_kind(descr.kind(), descr.itemsize()).or_else(by_name)
}

/// The origin and the descriptor, unless the dtype, the byte order or the alignment rules out borrowing the array.
#[inline]
pub fn layout(array: &Bound<'_, PyUntypedArray>) -> Option<(*mut u8, TensorDesc)> {
    let dtype = dtype(&array.dtype()).filter(|_| array.is_aligned())?;
    let shift = dtype.size().trailing_zeros();
    let mut strides = SmallVec::<[isize; 8]>::new();
    for (&extent, &bytes) in array.shape().iter().zip(array.strides()) {
        if extent > 1 && bytes.trailing_zeros() < shift {
            return None;
        }
        strides.push(bytes >> shift);
    }
    Some((origin(array), TensorDesc::strided(array.shape(), &strides, dtype).ok()?))
}

#[inline]
pub fn origin(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: the pointer is that of a live array.
    unsafe { (*array.as_array_ptr()).fields.data.cast() }
}

pub fn is_writeable(array: &Bound<'_, PyUntypedArray>) -> bool {
    // SAFETY: the pointer is that of a live array.
    unsafe { (*array.as_array_ptr()).fields.flags & NPY_ARRAY_WRITEABLE != 0 }
}

/// A new array whose elements are still to be written. `desc` is dense, with positive strides.
#[inline]
pub fn empty<'py>(py: Python<'py>, desc: &TensorDesc) -> PyResult<Bound<'py, PyUntypedArray>> {
    static DESCRS: [PyOnceLock<Py<PyArrayDescr>>; NAMES.len()] = [const { PyOnceLock::new() }; NAMES.len()];
    let make = || PyArrayDescr::new(py, name(desc.dtype())).map(Bound::unbind);
    let descr = DESCRS[row(desc.dtype())].get_or_try_init(py, make)?.bind(py).clone();
    let size = desc.dtype().size() as isize;
    let mut shape: SmallVec<[isize; 8]> = desc.shape().iter().map(|&extent| extent as isize).collect();
    let mut strides: SmallVec<[isize; 8]> = desc.strides().iter().map(|stride| stride.wrapping_mul(size)).collect();
    // SAFETY: there is an extent and a stride for each axis, the call takes over `descr`, and it makes an array
    // with as many elements as a dense layout addresses.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descr.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_mut_ptr(),
            strides.as_mut_ptr(),
            ptr::null_mut(),
            0,
            ptr::null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}

/// The array, or its element if it has no axis, as NumPy's own functions return it.
#[inline]
pub fn returned(array: Bound<'_, PyUntypedArray>) -> PyResult<Bound<'_, PyAny>> {
    if array.ndim() == 0 { array.get_item(()) } else { Ok(array.into_any()) }
}
