//! Working inside a wgpu application: its device, its buffers and its command encoders.

use std::sync::Arc;

use super::{Device, Tensor};
use crate::backend::Buffer;
use crate::backend::wgpu::{DeviceBuffer, Wgpu};
use crate::error::{Error, Result};
use crate::plan::check_dtypes;
use crate::spec::{TensorDesc, Window};

impl Device {
    /// A device that works on the application's own, within the limits and the features that it was opened with.
    /// Each call makes a new device, with its own caches and tensors.
    ///
    /// ```
    /// use einfold::{DType, Device, Tensor, TensorDesc, contract_into};
    /// # fn example(device: wgpu::Device, queue: wgpu::Queue, points: wgpu::Buffer, lengths: wgpu::Buffer)
    /// # -> einfold::Result<()> {
    /// let gpu = Device::from_wgpu(device.clone(), queue.clone())?;
    /// let points = Tensor::from_wgpu_buffer(points, &TensorDesc::new(&[1000, 3], DType::F32)?, 0, &gpu)?;
    /// let mut lengths = Tensor::from_wgpu_buffer(lengths, &TensorDesc::new(&[1000], DType::F32)?, 0, &gpu)?;
    /// let mut encoder = device.create_command_encoder(&Default::default());
    /// gpu.record_wgpu(&mut encoder, || contract_into("pi,pi->p", &[&points, &points], 1, 0, &mut lengths))?;
    /// queue.submit([encoder.finish()]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::BackendUnavailable`] if a limit is too low for the kernels; `wgpu::Limits::default()` is enough.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Result<Device> {
        let backend = Wgpu::new("wgpu (the application's)".into(), device, queue)?;
        backend.0.expose();
        Ok(Device::new(Arc::new(backend)))
    }

    /// The wgpu device and its queue, if this is a wgpu device.
    pub fn as_wgpu(&self) -> Option<(&wgpu::Device, &wgpu::Queue)> {
        self.wgpu_context().ok().inspect(|context| context.expose()).map(|context| (&context.device, &context.queue))
    }

    /// Calls `work`. Whatever it runs on this device and thread is recorded into `encoder` instead of being submitted,
    /// so the results hold their values only after the application submits that encoder.
    ///
    /// # Errors
    /// [`Error::DeviceMismatch`] if this is no wgpu device, and those of `work`, where reading a tensor back fails.
    pub fn record_wgpu<T>(&self, encoder: &mut wgpu::CommandEncoder, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.wgpu_context()?.record(encoder, work)
    }
}

impl Tensor {
    /// A tensor over the application's buffer, with no copy. Element `offset` of the buffer is at coordinate zero. The
    /// buffer needs the usage `STORAGE`, and `COPY_SRC` to be read back; only its whole 4-byte words count.
    ///
    /// # Errors
    /// [`Error::DeviceMismatch`] if `device` is no wgpu device, [`Error::UnsupportedDType`], [`Error::Descriptor`] if
    /// the usage is missing, and [`Error::BufferTooSmall`]. A buffer of another device fails when it is used.
    pub fn from_wgpu_buffer(buffer: wgpu::Buffer, desc: &TensorDesc, offset: usize, device: &Device) -> Result<Tensor> {
        let context = device.wgpu_context()?;
        check_dtypes(device.backend().as_ref(), [desc.dtype()].into_iter())?;
        if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
            return Err(Error::descriptor("a wgpu buffer needs the usage STORAGE to be a tensor"));
        }
        let bytes = buffer.size() as usize / 4 * 4;
        let window = Window::new(desc.clone(), offset, bytes / desc.dtype().size())?;
        Ok(Tensor::over(Buffer::Device(Box::new(DeviceBuffer::foreign(context, buffer))), bytes, window, device))
    }

    /// The buffer that holds the tensor, if it is on a wgpu device. [`Tensor::offset`] and the strides say where its
    /// elements lie; the buffer may be longer. A clone of the buffer stays valid after the tensor is dropped.
    pub fn wgpu_buffer(&self) -> Option<&wgpu::Buffer> {
        let context = self.device().wgpu_context().ok()?;
        context.buffer_of(self.storage.buffer.memory()).ok().map(DeviceBuffer::share)
    }
}
