//! Reads arrays through DLPack. A capsule is never consumed: whoever holds it keeps the producer's memory alive.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use einfold::{DType, Device, TensorDesc};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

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

/// `DLPackExchangeAPI`, as far as it is used. The array stands for functions that are not called.
#[repr(C)]
struct ExchangeTable {
    major: u32,
    minor: u32,
    previous: *const c_void,
    managed: [*const c_void; 3],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Raw) -> c_int;

/// A library's C function that describes one of its arrays, at a fraction of the cost of a capsule.
pub struct Exchange(Describe);

impl Exchange {
    /// `None` if this type of array does not offer version 1 of the interface.
    pub fn of_type(kind: &Bound<'_, PyAny>) -> Option<Exchange> {
        let capsule = kind.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<ExchangeTable>();
        // SAFETY: the table lives as long as the process and starts with the major version. Version 1 has this layout.
        unsafe { if table.cast::<u32>().read() == 1 { table.as_ref().describe.map(Exchange) } else { None } }
    }

    /// # Safety
    /// `array` is an instance of the type that offered the function.
    #[inline]
    pub unsafe fn read(&self, array: &Bound<'_, PyAny>) -> PyResult<Exported> {
        let mut raw = MaybeUninit::zeroed();
        // SAFETY: the caller's promise. The function fills `raw`, or sets an exception and returns another status than 0.
        unsafe {
            match self.0(array.as_ptr(), raw.as_mut_ptr()) {
                0 => described(raw.assume_init_ref(), 0),
                _ => Err(PyErr::fetch(array.py())),
            }
        }
    }
}

/// The bits of `Versioned::flags` which say that writing is forbidden, or would reach only a copy.
const READ_ONLY_OR_COPIED: u64 = 0b11;

/// Where the elements of another library's array are.
pub struct Exported {
    pub address: usize,
    pub desc: TensorDesc,
    /// The CUDA card, or `None` for host memory.
    pub ordinal: Option<usize>,
    pub writeable: bool,
}

impl Exported {
    /// Checks that the memory is on `device`.
    pub fn check_on(&self, device: &Device) -> PyResult<()> {
        let home = self.ordinal.map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"));
        if home != device.name() {
            return Err(PyValueError::new_err(format!("an array is on {home}, but the work is on {device}")));
        }
        Ok(())
    }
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
    described(raw, flags)
}

/// `raw` is a tensor that its producer filled.
#[inline]
fn described(raw: &Raw, flags: u64) -> PyResult<Exported> {
    let ordinal = match raw.device_type {
        // Plain and pinned host memory.
        1 | 3 => None,
        // Plain and managed CUDA memory.
        2 | 13 => Some(raw.device_id as usize),
        other => return Err(PyTypeError::new_err(format!("DLPack device type {other} is neither the CPU nor CUDA"))),
    };
    // SAFETY: DLPack gives `rank` extents, and as many strides unless they are null.
    let numbers = |list: *const i64| (0..raw.rank).map(move |axis| unsafe { list.add(axis as usize).read() });
    let shape: SmallVec<[usize; 8]> = numbers(raw.shape).map(|extent| extent as usize).collect();
    let dtype = dtype(raw)?;
    let desc = if raw.strides.is_null() {
        TensorDesc::new(&shape, dtype)
    } else {
        // CuPy divides a negative stride in bytes as if it were unsigned. Going back to bytes restores its sign.
        let shift = dtype.size().trailing_zeros();
        let signed = |stride: i64| (stride as isize) << shift >> shift;
        TensorDesc::strided(&shape, &numbers(raw.strides).map(signed).collect::<SmallVec<[isize; 8]>>(), dtype)
    };
    if raw.data.is_null() && !shape.contains(&0) {
        return Err(PyBufferError::new_err("the array has elements, but no memory that holds them"));
    }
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
        10 if bits == 8 => Some(DType::F8E4M3),
        12 if bits == 8 => Some(DType::F8E5M2),
        _ => None,
    };
    dtype.ok_or_else(|| PyTypeError::new_err(format!("DLPack dtype {code} of {lanes}×{bits} bits is not supported")))
}
