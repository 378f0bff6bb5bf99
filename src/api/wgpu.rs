//! Reading a tensor back without blocking.

use std::any::Any;
use std::sync::Arc;

use super::{Device, Tensor};
use crate::backend::wgpu::{Context, Wgpu};
use crate::error::{Error, Result};
use crate::types::{DType, Element};

impl Device {
    pub(super) fn wgpu_context(&self) -> Result<&Arc<Context>> {
        let backend: &dyn Any = self.backend().as_ref();
        let mismatch = || Error::DeviceMismatch { expected: "a wgpu device".into(), actual: self.to_string() };
        backend.downcast_ref::<Wgpu>().map(|backend| &backend.0).ok_or_else(mismatch)
    }
}

impl Tensor {
    /// [`Tensor::to_vec`] as a future that any executor can run. On a wgpu device the copy is queued now and nothing
    /// blocks; on another device this call does the waiting, and the future is ready at once.
    ///
    /// ```
    /// # async fn example() -> einfold::Result<()> {
    /// let x = einfold::Tensor::from_vec(vec![1.0f32, 2.0], &[2])?.to(&einfold::Device::wgpu(0)?)?;
    /// assert_eq!(einfold::contract("i,i", &[&x, &x])?.to_vec_async::<f32>().await?, [5.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::to_vec`].
    pub fn to_vec_async<T: Element>(&self) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let (len, size) = (self.window.desc.len(), size_of::<T>());
        let start = || {
            let (Ok(context), 1..) = (self.device().wgpu_context(), len) else { return Ok((self.to_vec()?, None)) };
            self.check_dtype::<T>()?;
            let dense = self.contiguous()?;
            let buffer = context.buffer_of(dense.storage.buffer.memory())?;
            let reading = context.read(buffer, dense.offset() * size, len * size)?.in_background()?;
            Ok((vec![T::default(); len], Some(reading)))
        };
        let started: Result<_> = start();
        async move {
            let (mut data, reading) = started?;
            if let Some(reading) = reading {
                // SAFETY: elements have no padding, and any bytes are valid for them but bool's, which are mended below.
                let raw = unsafe { std::slice::from_raw_parts_mut(data.as_mut_ptr().cast::<u8>(), len * size) };
                reading.copy_to(raw).await?;
                if T::DTYPE == DType::Bool {
                    raw.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                }
            }
            Ok(data)
        }
    }
}
