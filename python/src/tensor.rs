//! Operands: NumPy arrays, other libraries' arrays, and the engine's own tensors.

use std::ops::Range;
use std::ptr;

use einfold::{Operand, TensorDesc, View, ViewMut};
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use smallvec::SmallVec;

use crate::device::Device;
use crate::error::OrRaise;
use crate::{arrays, cuda, dlpack};

/// An operand or an output that is not a NumPy array.
#[pyclass(frozen, module = "einfold._native")]
pub struct Tensor(Held);

enum Held {
    Own(einfold::Tensor),
    Exported { exported: dlpack::Exported, device: einfold::Device, _capsule: Py<PyCapsule> },
}

#[pymethods]
impl Tensor {
    /// Borrows the memory behind a DLPack capsule, which is on `device`.
    #[staticmethod]
    #[pyo3(signature = (capsule, device, conjugated = false))]
    fn from_dlpack(capsule: Bound<'_, PyCapsule>, device: &Device, conjugated: bool) -> PyResult<Tensor> {
        let mut exported = dlpack::read(&capsule)?;
        let home = exported.ordinal.map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"));
        if home != device.0.name() {
            return Err(PyValueError::new_err(format!("an array is on {home}, but the work is on {}", device.0)));
        }
        if conjugated {
            exported.desc = exported.desc.conj();
        }
        Ok(Tensor(Held::Exported { exported, device: device.0.clone(), _capsule: capsule.unbind() }))
    }

    /// A copy of an operand on `device`.
    #[staticmethod]
    fn copy_of(operand: &Bound<'_, PyAny>, device: &Device) -> PyResult<Tensor> {
        let view = Lent::new(operand)?.source()?;
        operand.py().detach(|| view.to(&device.0)).or_raise().map(Tensor::from)
    }

    /// Whether the bytes that `out` spans meet those of no operand.
    #[staticmethod]
    pub fn is_separate(out: &Bound<'_, PyAny>, operands: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let out = Lent::new(out)?.bytes();
        operands.iter().try_fold(true, |separate, operand| {
            let bytes = Lent::new(&operand)?.bytes();
            Ok(separate && out.start.max(bytes.start) >= out.end.min(bytes.end))
        })
    }
}

impl From<einfold::Tensor> for Tensor {
    fn from(tensor: einfold::Tensor) -> Tensor {
        Tensor(Held::Own(tensor))
    }
}

impl Tensor {
    pub fn own(&self) -> PyResult<&einfold::Tensor> {
        match &self.0 {
            Held::Own(tensor) => Ok(tensor),
            Held::Exported { .. } => Err(PyValueError::new_err("a constant must be a copy, not borrowed memory")),
        }
    }
}

/// A NumPy array that takes over a new tensor on the CPU.
pub fn into_array(py: Python<'_>, tensor: einfold::Tensor) -> PyResult<Bound<'_, PyUntypedArray>> {
    let origin = tensor.host_ptr().ok_or_else(|| PyValueError::new_err("the tensor is not on the CPU"))?;
    let desc = tensor.desc();
    // SAFETY: the owner keeps the tensor's storage alive, and is never used as an operand.
    unsafe { arrays::over(Bound::new(py, Tensor(Held::Own(tensor)))?.into_any(), origin.as_ptr(), &desc) }
}

#[inline]
fn plain(array: &Bound<'_, PyUntypedArray>) -> PyResult<(*mut u8, TensorDesc)> {
    arrays::layout(array).ok_or_else(|| PyTypeError::new_err("the array's dtype or alignment is not supported"))
}

/// One argument of a call, for as long as the call's own reference keeps it alive.
pub struct Lent<'a> {
    pub desc: TensorDesc,
    place: Place<'a>,
    writeable: bool,
}

enum Place<'a> {
    Host(*mut u8),
    Cuda(&'a einfold::Device, usize),
    Own(&'a einfold::Tensor),
}

impl<'a> Lent<'a> {
    #[inline]
    pub fn new(object: &'a Bound<'_, PyAny>) -> PyResult<Lent<'a>> {
        if let Ok(array) = object.cast::<PyUntypedArray>() {
            let (origin, desc) = plain(array)?;
            return Ok(Lent { desc, place: Place::Host(origin), writeable: arrays::is_writeable(array) });
        }
        Ok(match &object.cast::<Tensor>()?.get().0 {
            Held::Own(tensor) => Lent { desc: tensor.desc(), place: Place::Own(tensor), writeable: false },
            Held::Exported { exported, device, .. } => {
                let place = match exported.ordinal {
                    Some(_) => Place::Cuda(device, exported.address),
                    None => Place::Host(ptr::with_exposed_provenance_mut(exported.address)),
                };
                Lent { desc: exported.desc.clone(), place, writeable: exported.writeable }
            }
        })
    }

    #[inline]
    pub fn source(self) -> PyResult<View<'a>> {
        match self.place {
            // SAFETY: the object outlives `'a`. As in NumPy, the user must not write it from another thread meanwhile.
            Place::Host(origin) => unsafe { View::from_raw(origin, self.desc) }.or_raise(),
            // SAFETY: the capsule outlives `'a`, and the array's library frees it in the order of the device's stream
            // or after the package has waited for that.
            Place::Cuda(device, address) => unsafe { cuda::view(device, address as u64, self.desc) }.or_raise(),
            Place::Own(tensor) => Ok(tensor.view()),
        }
    }

    /// # Safety
    /// No operand of the same run overlaps this one.
    pub unsafe fn sink(self) -> PyResult<ViewMut<'a>> {
        match self.place {
            // SAFETY: as in `source`, and the caller's promise.
            Place::Host(origin) if self.writeable => unsafe { ViewMut::from_raw(origin, self.desc) }.or_raise(),
            Place::Cuda(device, address) if self.writeable => {
                // SAFETY: as in `source`, and the caller's promise.
                unsafe { cuda::view_mut(device, address as u64, self.desc) }.or_raise()
            }
            _ => Err(PyValueError::new_err("the output is read-only")),
        }
    }

    /// The addresses from the lowest element to the end of the highest; none for a tensor of the engine's own.
    pub fn bytes(&self) -> Range<usize> {
        let origin = match self.place {
            _ if self.desc.is_empty() => return 0..0,
            Place::Own(_) => return 0..0,
            Place::Host(origin) => origin.addr(),
            Place::Cuda(_, address) => address,
        };
        let size = self.desc.dtype().size();
        let mut bytes = origin..origin + size;
        for (&extent, &stride) in self.desc.shape().iter().zip(self.desc.strides()) {
            let end = if stride < 0 { &mut bytes.start } else { &mut bytes.end };
            *end = end.saturating_add_signed((extent - 1) as isize * stride * size as isize);
        }
        bytes
    }
}

pub type Views<'a> = SmallVec<[View<'a>; 3]>;

#[inline]
pub fn lend<'a>(objects: &'a [Bound<'_, PyAny>], views: &mut Views<'a>) -> PyResult<()> {
    for object in objects {
        views.push(Lent::new(object)?.source()?);
    }
    Ok(())
}

#[inline]
pub fn as_operands<'a>(views: &'a [View<'_>]) -> SmallVec<[&'a dyn Operand; 4]> {
    views.iter().map(|view| view as &dyn Operand).collect()
}
