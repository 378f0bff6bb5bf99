//! What bindings to other languages need, to allocate results themselves and to pass host memory with no needless copy.

use std::ptr::NonNull;

use super::contract::copy_of;
use super::{Device, Einsum, Tensor, View};
use crate::backend::Memory;
use crate::error::Result;
use crate::plan::check_dtypes;
use crate::spec::{TensorDesc, Window};

impl Einsum {
    /// Checks the operands' descriptors and gives the result's, without planning. A free layout is given as row-major.
    /// Constants may be left out, as for [`Einsum::plan`].
    ///
    /// ```
    /// use einfold::{DType, Einsum, TensorDesc};
    /// let a = TensorDesc::new(&[2, 3], DType::F32)?;
    /// assert_eq!(Einsum::parse("ij->j")?.result_desc(&[a])?.shape(), [3]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Einsum::plan`] that depend on no device.
    pub fn result_desc(&self, inputs: &[TensorDesc]) -> Result<TensorDesc> {
        let every = inputs.len() == self.expression.inputs.len();
        Ok(if every { self.bind(inputs) } else { self.bind_with_constants(inputs) }?.output.desc)
    }
}

impl Tensor {
    /// The address of the element at coordinate zero, if the tensor is on the CPU. It stays valid while the storage
    /// lives. Write through it only while no other tensor has the same storage.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3], &[3])?;
    /// assert_eq!(a.host_ptr().unwrap().as_ptr().cast_const(), a.as_slice::<i32>()?.as_ptr().cast());
    /// # Ok::<(), einfold::Error>(())
    /// ```
    pub fn host_ptr(&self) -> Option<NonNull<u8>> {
        let Memory::Host(start) = self.storage.buffer.memory() else { return None };
        NonNull::new(start.wrapping_add(self.offset() * self.dtype().size()))
    }
}

impl View<'_> {
    /// A copy on `device`, with the strides that [`Tensor::to`] would give it.
    ///
    /// ```
    /// use einfold::{Device, View};
    /// let copy = View::new(&[1, 2, 3, 4], &[2, 2])?.permute(&[1, 0])?.to(&Device::cpu())?;
    /// assert_eq!(copy.to_vec::<i32>()?, [1, 3, 2, 4]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::to`].
    pub fn to(&self, device: &Device) -> Result<Tensor> {
        let desc = &self.window.desc;
        check_dtypes(device.backend().as_ref(), [desc.dtype()].into_iter())?;
        let (before, span) = desc.span();
        let mut moving = desc.layout().axes().filter(|&(extent, stride)| extent > 1 && stride != 0).collect::<Vec<_>>();
        moving.sort_unstable_by_key(|&(_, stride)| stride.unsigned_abs());
        // The elements in a gap are not borrowed, so only a span with none may be read as it lies.
        let filled =
            moving.iter().try_fold(1, |next, &(extent, stride)| (stride.unsigned_abs() == next).then(|| next * extent));
        let (Memory::Host(base), true) = (self.memory, filled == Some(span)) else {
            return copy_of(self)?.to(device);
        };
        let size = desc.dtype().size();
        // SAFETY: the view borrows every element of its span, which is not empty.
        let bytes = unsafe { std::slice::from_raw_parts(base.add((self.window.offset - before) * size), span * size) };
        let window = Window { desc: desc.clone(), offset: before };
        Ok(Tensor::over(device.backend().upload(bytes)?, bytes.len(), window, device))
    }
}
