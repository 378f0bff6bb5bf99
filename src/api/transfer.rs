//! Tensors of zeros, and copies of a tensor: dense, on another device, or as plain vectors.

use super::contract::{copy_of, in_own_dtype};
use super::tensor::host_exhausted;
use super::{Device, Tensor};
use crate::backend::Memory;
use crate::error::{Error, Result};
use crate::plan::check_dtypes;
use crate::spec::{TensorDesc, Window};
use crate::types::{DType, Element};

impl Tensor {
    /// A row-major tensor of zeros.
    ///
    /// # Errors
    /// [`Error::SizeOverflow`], [`Error::UnsupportedDType`] and [`Error::OutOfMemory`].
    pub fn zeros(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        check_dtypes(device.backend().as_ref(), [dtype].into_iter())?;
        let len = TensorDesc::new(shape, dtype)?.len();
        // A sum of no terms, which reads nothing.
        let nothing = Tensor::uninitialised(&TensorDesc::new(&[len, 0], dtype)?, device)?;
        in_own_dtype("ij->i", &nothing, &[len])?.reshape(shape)
    }

    /// A row-major tensor on the CPU with a copy of `bytes`, which are in the machine's byte order. For bool, any byte
    /// but 0 is true.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if `shape` takes another number of bytes, [`Error::SizeOverflow`] and
    /// [`Error::OutOfMemory`].
    pub fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Tensor> {
        let desc = TensorDesc::new(shape, dtype)?;
        if bytes.len() != desc.len() * dtype.size() {
            let (needed, given) = (desc.len() * dtype.size(), bytes.len());
            return Err(Error::descriptor(format!("{desc} takes {needed} bytes, but {given} were given")));
        }
        Tensor::filled(desc, Device::host(), |into| {
            into.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// This tensor if it is row-major and not conjugated; otherwise such a copy, on the same device.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], or a failure of the device.
    pub fn contiguous(&self) -> Result<Tensor> {
        let desc = &self.window.desc;
        if desc.is_row_major() && !desc.is_conjugated() { Ok(self.clone()) } else { copy_of(self) }
    }

    /// This tensor if it is on `device`; otherwise a copy there. A dense or broadcast tensor keeps its strides, and one
    /// with gaps becomes row-major.
    ///
    /// # Errors
    /// [`Error::UnsupportedDType`], [`Error::OutOfMemory`], or a failure of either device.
    pub fn to(&self, device: &Device) -> Result<Tensor> {
        if self.device() == device {
            return Ok(self.clone());
        }
        check_dtypes(device.backend().as_ref(), [self.dtype()].into_iter())?;
        let desc = &self.window.desc;
        // A span with gaps holds elements of other tensors, so only a compact one is copied as it lies.
        let (before, span) = desc.span();
        if span > desc.len() {
            return self.contiguous()?.to(device);
        }
        let size = self.dtype().size();
        let (start, bytes) = ((self.offset() - before) * size, span * size);
        let buffer = match self.storage.buffer.memory() {
            Memory::Host(base) => {
                // SAFETY: the span lies inside the storage, which is written in full and not written now.
                device.backend().upload(unsafe { std::slice::from_raw_parts(base.add(start), bytes) })
            }
            Memory::Device(_) if device.is_cpu() => {
                return Tensor::filled(desc.clone(), device, |into| self.download_into(start, into));
            }
            Memory::Device(_) => device.backend().upload(&self.download::<u8>(start, bytes)?),
        }?;
        Ok(Tensor::over(buffer, bytes, Window { desc: desc.clone(), offset: before }, device))
    }

    /// The elements in row-major order, on the host. Waits for the work that makes them.
    ///
    /// # Errors
    /// [`Error::DTypeMismatch`] if `T` is not the tensor's dtype, [`Error::OutOfMemory`], or a failure of the device.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_dtype::<T>()?;
        self.contiguous()?.download_all()
    }

    /// The element at `index`, which has an entry for each axis. On a GPU it waits for the work that makes it.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.get::<i32>(&[1, 0])?, 3);
    /// assert!(a.get::<i32>(&[2, 0]).is_err());
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if the tensor has no such element, and those of [`Tensor::to_vec`].
    pub fn get<T: Element>(&self, index: &[usize]) -> Result<T> {
        let shape = self.shape();
        if index.len() != shape.len() || index.iter().zip(shape).any(|(at, extent)| at >= extent) {
            return Err(Error::descriptor(format!("there is no element {index:?} in shape {shape:?}")));
        }
        let step = |offset: usize, (&at, &stride): (&usize, &isize)| offset.wrapping_add_signed(at as isize * stride);
        self.as_strided(&[], &[], index.iter().zip(self.strides()).fold(self.offset(), step))?.item()
    }

    /// The element of a tensor that has just one, such as the result of a full contraction.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if it has more or none, and those of [`Tensor::to_vec`].
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.window.desc.len() != 1 {
            return Err(Error::descriptor(format!("{} is not a single element", self.window.desc)));
        }
        self.to_vec().map(|elements| elements[0])
    }

    /// The elements in row-major order, as bytes in the machine's order. Waits for the work that makes them.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], or a failure of the device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.contiguous()?.download_all()
    }

    fn download_all<T: Element>(&self) -> Result<Vec<T>> {
        let size = self.dtype().size();
        self.download(self.offset() * size, self.window.desc.len() * size)
    }

    /// `bytes` of the storage from `start` on. `T` is `u8` or the tensor's own type.
    fn download<T: Element>(&self, start: usize, bytes: usize) -> Result<Vec<T>> {
        let mut data = Vec::new();
        data.try_reserve_exact(bytes / size_of::<T>()).map_err(|_| host_exhausted(bytes))?;
        data.resize(bytes / size_of::<T>(), T::default());
        // SAFETY: elements have no padding, and any bytes are valid for them but bool's, which are mended.
        let raw = unsafe { std::slice::from_raw_parts_mut(data.as_mut_ptr().cast::<u8>(), bytes) };
        self.download_into(start, raw).map(|()| data)
    }

    /// Fills `into` from byte `start` of the storage on. Whatever happens, the bytes of bools are 0 or 1.
    pub(super) fn download_into(&self, start: usize, into: &mut [u8]) -> Result<()> {
        assert!(start + into.len() <= self.storage.bytes, "the callers' bytes lie inside the storage");
        // SAFETY: the memory is the device's own, and the bytes were just checked.
        let outcome = unsafe { self.device().backend().download(self.storage.buffer.memory(), start, into) };
        if self.dtype() == DType::Bool {
            into.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        outcome.and_then(|()| self.device().check_positions())
    }
}
