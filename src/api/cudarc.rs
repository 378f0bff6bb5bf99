//! cudarc's streams as devices, and its buffers as operands and outputs.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::cuda::around;
use super::operand::{Loan, Sink, Source};
use super::{Device, Operand, Output, View, ViewMut};
use crate::backend::cuda;
use crate::error::{Error, Result};
use crate::spec::{TensorDesc, Window};
use crate::types::Element;

impl Device {
    /// The card of `stream`, with its work queued on that stream. Each call makes a new device, so keep it.
    ///
    /// ```no_run
    /// use einfold::{CudarcView, CudarcViewMut, Device, contract_into};
    /// let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
    /// let (a, mut c) = (stream.clone_htod(&[1.0f32; 6])?, stream.alloc_zeros::<f32>(4)?);
    /// let device = Device::from_cudarc(stream.clone())?;
    /// let a = CudarcView::new(&device, &a, &[2, 3])?;
    /// contract_into("ij,kj->ik", &[&a, &a], 1, 0, &mut CudarcViewMut::new(&device, &mut c, &[2, 2])?)?;
    /// assert_eq!(stream.clone_dtoh(&c)?, [3.0; 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Device::cuda`], and [`Error::Descriptor`] if the stream is not of the card's primary context or is the
    /// per-thread default stream.
    pub fn from_cudarc(stream: Arc<CudaStream>) -> Result<Device> {
        const PER_THREAD: usize = 2;
        let (ordinal, raw) = (stream.context().ordinal(), stream.cu_stream() as usize);
        if !stream.context().is_primary() || raw == PER_THREAD {
            return Err(Error::descriptor(
                "the stream must be of the card's primary context, and the same on all threads",
            ));
        }
        // SAFETY: the context was checked, and the device keeps the stream alive.
        unsafe { cuda::open_on_stream(ordinal, raw, Box::new(stream)) }.map(Device::new)
    }

    /// This device's stream, if it can use a buffer that was allocated on `other`.
    fn cudarc_stream(&self, other: &CudaStream) -> Result<&Arc<CudaStream>> {
        let stream = self.as_cuda()?.stream_owner().and_then(|owner| owner.downcast_ref::<Arc<CudaStream>>());
        let stream =
            stream.ok_or_else(|| Error::descriptor("cudarc's buffers need a device from `Device::from_cudarc`"))?;
        if stream.context().cu_ctx() != other.context().cu_ctx() {
            let actual = format!("another context on cuda:{}", other.context().ordinal());
            return Err(Error::DeviceMismatch { expected: self.to_string(), actual });
        }
        Ok(stream)
    }
}

/// A cudarc buffer, borrowed for reading. cudarc orders other streams' work after the calls made while this lives.
pub struct CudarcView<'a> {
    view: View<'a>,
    _use: SyncOnDrop<'a>,
}

/// A cudarc buffer, borrowed for writing. cudarc orders other streams' work after the calls made while this lives.
pub struct CudarcViewMut<'a> {
    view: ViewMut<'a>,
    _use: SyncOnDrop<'a>,
}

impl<'a> CudarcView<'a> {
    /// All of `buffer`, row-major.
    ///
    /// # Errors
    /// As for [`View::new`]; and [`Error::Descriptor`] or [`Error::DeviceMismatch`] unless `device` is from
    /// [`Device::from_cudarc`] and has the buffer's context.
    pub fn new<T: Element>(device: &'a Device, buffer: &'a impl DevicePtr<T>, shape: &[usize]) -> Result<Self> {
        let whole = Window::whole(TensorDesc::new(shape, T::DTYPE)?, buffer.len())?;
        let (origin, _use) = buffer.device_ptr(device.cudarc_stream(buffer.stream())?);
        let (window, memory) = around(device, origin, whole.desc)?;
        Ok(CudarcView { view: View { window, memory, device }, _use })
    }

    /// The elements as a view, which can be permuted and sliced.
    pub fn view(&self) -> View<'_> {
        self.view.clone()
    }
}

impl<'a> CudarcViewMut<'a> {
    /// All of `buffer`, row-major.
    ///
    /// # Errors
    /// As for [`CudarcView::new`].
    pub fn new<T: Element>(device: &'a Device, buffer: &'a mut impl DevicePtrMut<T>, shape: &[usize]) -> Result<Self> {
        let whole = Window::whole(TensorDesc::new(shape, T::DTYPE)?, buffer.len())?;
        let (origin, _use) = buffer.device_ptr_mut(device.cudarc_stream(buffer.stream())?);
        let (window, memory) = around(device, origin, whole.desc)?;
        Ok(CudarcViewMut { view: ViewMut { window, memory, device }, _use })
    }

    /// The elements as a view, which can be narrowed to a block.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.view.view_mut()
    }
}

impl Operand for CudarcView<'_> {}

impl Source for CudarcView<'_> {
    fn lend(&self) -> Result<Loan<'_>> {
        self.view.lend()
    }
}

impl Output for CudarcViewMut<'_> {}

impl Sink for CudarcViewMut<'_> {
    fn lend_mut(&mut self) -> Result<(Loan<'_>, bool)> {
        self.view.lend_mut()
    }
}
