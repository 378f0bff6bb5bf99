//! The memory of one argument, borrowed for the length of a call.

use std::ops::Range;
use std::ptr;

use einfold::{DType, Device, Operand, TensorDesc, View, ViewMut};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::{arrays, cuda};

/// One argument of a call, for as long as the call's own reference keeps it alive.
#[derive(Clone)]
pub struct Lent<'a> {
    pub desc: TensorDesc,
    place: Place<'a>,
    writeable: bool,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Host(*mut u8),
    Cuda(&'a Device, usize),
    Own(&'a einfold::Tensor),
}

pub type Loans<'a> = SmallVec<[Lent<'a>; 3]>;

impl<'a> Lent<'a> {
    /// `None` if the dtype, the byte order or the alignment rules out borrowing the array.
    #[inline]
    pub fn of_array(array: &'a Bound<'_, PyUntypedArray>) -> Option<Lent<'a>> {
        let (origin, desc) = arrays::layout(array)?;
        Some(Lent { desc, place: Place::Host(origin), writeable: arrays::is_writeable(array) })
    }

    /// A NumPy array of no subclass that can be borrowed.
    #[inline]
    pub fn if_exact(object: &'a Bound<'_, PyAny>) -> Option<Lent<'a>> {
        Lent::of_array(object.cast_exact::<PyUntypedArray>().ok()?)
    }

    /// A NumPy array of no subclass that any device can use as it is. Booleans need a look at their bytes.
    #[inline]
    pub fn if_plain(object: &'a Bound<'_, PyAny>) -> Option<Lent<'a>> {
        Lent::if_exact(object).filter(|loan| loan.desc.dtype() != DType::Bool)
    }

    pub fn of_tensor(tensor: &'a einfold::Tensor) -> Lent<'a> {
        Lent { desc: tensor.desc(), place: Place::Own(tensor), writeable: false }
    }

    /// Another library's memory, on the CPU or on a CUDA card.
    ///
    /// # Safety
    /// The elements that `desc` addresses around `address` are valid for `'a`. On a card, their library writes and frees
    /// them in the order of the device's stream, or after the package has waited for that.
    #[inline]
    pub unsafe fn at(address: usize, desc: TensorDesc, device: &'a Device, writeable: bool) -> Lent<'a> {
        let place = match device.is_cpu() {
            true => Place::Host(ptr::with_exposed_provenance_mut(address)),
            false => Place::Cuda(device, address),
        };
        Lent { desc, place, writeable }
    }

    #[inline]
    pub fn source(self) -> einfold::Result<View<'a>> {
        match self.place {
            // SAFETY: the memory outlives `'a`. As in NumPy, the user must not write it from another thread meanwhile.
            Place::Host(origin) => unsafe { View::from_raw(origin, self.desc) },
            // SAFETY: the caller of `at` promised this.
            Place::Cuda(device, address) => unsafe { cuda::view(device, address as u64, self.desc) },
            Place::Own(tensor) => Ok(tensor.view()),
        }
    }

    /// `None` if the memory is read-only.
    ///
    /// # Safety
    /// No operand of the same run overlaps this one.
    #[inline]
    pub unsafe fn try_sink(self) -> Option<einfold::Result<ViewMut<'a>>> {
        match self.place {
            // SAFETY: as in `source`, and the caller's promise.
            Place::Host(origin) if self.writeable => Some(unsafe { ViewMut::from_raw(origin, self.desc) }),
            Place::Cuda(device, address) if self.writeable => {
                // SAFETY: as in `source`, and the caller's promise.
                Some(unsafe { cuda::view_mut(device, address as u64, self.desc) })
            }
            _ => None,
        }
    }

    /// # Safety
    /// As for [`Lent::try_sink`].
    #[inline]
    pub unsafe fn sink(self) -> PyResult<ViewMut<'a>> {
        // SAFETY: the caller's promise.
        unsafe { self.try_sink() }.ok_or_else(|| PyValueError::new_err("the output is read-only"))?.or_raise()
    }

    /// Whether the bytes that this one spans meet those of no operand.
    pub fn is_separate(&self, operands: &[Lent<'_>]) -> bool {
        let own = self.bytes();
        operands.iter().map(Lent::bytes).all(|bytes| own.start.max(bytes.start) >= own.end.min(bytes.end))
    }

    /// The addresses from the lowest element to the end of the highest; none for a tensor of the engine's own.
    fn bytes(&self) -> Range<usize> {
        match self.place {
            Place::Own(_) => 0..0,
            Place::Host(origin) => span(origin.addr(), &self.desc),
            Place::Cuda(_, address) => span(address, &self.desc),
        }
    }
}

/// The addresses from the lowest element to the end of the highest, where the element at coordinate zero is at `origin`.
#[inline]
pub fn span(origin: usize, desc: &TensorDesc) -> Range<usize> {
    if desc.is_empty() {
        return 0..0;
    }
    let size = desc.dtype().size();
    let mut bytes = origin..origin.saturating_add(size);
    for (&extent, &stride) in desc.shape().iter().zip(desc.strides()) {
        let end = if stride < 0 { &mut bytes.start } else { &mut bytes.end };
        *end = end.saturating_add_signed((extent - 1) as isize * stride * size as isize);
    }
    bytes
}

pub type Views<'a> = SmallVec<[View<'a>; 3]>;

#[inline]
pub fn sources<'a>(loans: Loans<'a>, views: &mut Views<'a>) -> einfold::Result<()> {
    for loan in loans {
        views.push(loan.source()?);
    }
    Ok(())
}

#[inline]
pub fn as_operands<'a>(views: &'a [View<'_>]) -> SmallVec<[&'a dyn Operand; 4]> {
    views.iter().map(|view| view as &dyn Operand).collect()
}
