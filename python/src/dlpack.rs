//! Reads DLPack capsules. They are never consumed: whoever holds the capsule keeps the producer's memory alive.

use std::ffi::c_void;

use einfold::{DType, TensorDesc};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arrays;
use crate::error::OrRaise;

/// `DLTensor`, with its device and its data type spelled out.
#[repr(C)]
struct Raw {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. The older `DLManagedTensor` simply starts with its tensor.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Raw,
}

/// The bits of `Versioned::flags` which say that writing is forbidden, or would reach only a copy.
const READ_ONLY_OR_COPIED: u64 = 0b11;

/// What a capsule describes.
pub struct Exported {
    pub address: usize,
    pub desc: TensorDesc,
    /// The CUDA card, or `None` for host memory.
    pub ordinal: Option<usize>,
    pub writeable: bool,
}

pub fn read(capsule: &Bound<'_, PyCapsule>) -> PyResult<Exported> {
    let (raw, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Versioned>();
        // SAFETY: a capsule of this name starts with the major version, whatever that is.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(PyBufferError::new_err(format!("the array has DLPack version {major}, and only 1 is known")));
        }
        // SAFETY: version 1 has this layout, and the capsule keeps it alive.
        let managed = unsafe { managed.as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        // SAFETY: a capsule of this name starts with a tensor, and keeps it alive.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Raw>().as_ref() }, 0)
    };
    let ordinal = match raw.device_type {
        // Plain and pinned host memory.
        1 | 3 => None,
        // Plain and managed CUDA memory.
        2 | 13 => Some(raw.device_id as usize),
        other => return Err(PyTypeError::new_err(format!("DLPack device type {other} is neither the CPU nor CUDA"))),
    };
    // SAFETY: DLPack gives `rank` extents, and as many strides unless they are null.
    let numbers = |list: *const i64| (0..raw.rank).map(move |axis| unsafe { list.add(axis as usize).read() });
    let shape: Vec<usize> = numbers(raw.shape).map(|extent| extent as usize).collect();
    let desc = if raw.strides.is_null() {
        TensorDesc::new(&shape, dtype(raw)?)
    } else {
        let strides: Vec<isize> = numbers(raw.strides).map(|stride| stride as isize).collect();
        TensorDesc::strided(&shape, &strides, dtype(raw)?)
    };
    let address = raw.data.expose_provenance().wrapping_add(raw.byte_offset as usize);
    Ok(Exported { address, desc: desc.or_raise()?, ordinal, writeable: flags & READ_ONLY_OR_COPIED == 0 })
}

fn dtype(&Raw { code, bits, lanes, .. }: &Raw) -> PyResult<DType> {
    let of_kind = |kind| arrays::of_kind(kind, usize::from(bits / 8));
    let dtype = match code {
        _ if lanes != 1 || bits % 8 != 0 => None,
        0 => of_kind(b'i'),
        1 => of_kind(b'u'),
        2 => of_kind(b'f'),
        4 if bits == 16 => Some(DType::BF16),
        5 => of_kind(b'c'),
        6 => of_kind(b'b'),
        _ => None,
    };
    dtype.ok_or_else(|| PyTypeError::new_err(format!("DLPack dtype {code} of {lanes}×{bits} bits is not supported")))
}
