//! Tensors on a CUDA card. einfold's work is queued in the order of candle's stream, so nothing waits for the card.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage, Result, Storage, bail};
use einfold::{TensorDesc, View, ViewMut};

use crate::dtype::{to_candle, with_elements, with_variant};
use crate::error::wrapped;
use crate::storage::{Lent, Work, call};

/// The handle that stands for each thread's own default stream.
const PER_THREAD: usize = 2;

/// The most streams whose devices are kept. Each keeps its stream alive, so no handle comes to mean another.
const MOST_STREAMS: usize = 64;

/// einfold's device on the stream of `card`.
pub(crate) fn device(card: &CudaDevice) -> Result<einfold::Device> {
    static OPEN: Mutex<BTreeMap<(usize, usize), einfold::Device>> = Mutex::new(BTreeMap::new());
    let stream = card.cuda_stream();
    let key = (stream.context().ordinal(), stream.cu_stream() as usize);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&key) {
        return Ok(device.clone());
    }
    // A device of einfold's has one stream for all threads. CUDA orders the work on its legacy default stream with that on
    // every thread's own.
    let stream = if key.1 == PER_THREAD { stream.context().default_stream() } else { stream };
    let device = einfold::Device::from_cudarc(stream).map_err(wrapped)?;
    if open.len() >= MOST_STREAMS {
        open.clear();
    }
    open.insert(key, device.clone());
    Ok(device)
}

pub(crate) fn run(
    card: &CudaDevice,
    device: &einfold::Device,
    operands: &[Lent<'_>],
    outputs: &[TensorDesc],
    work: Work<'_>,
) -> Result<Vec<Storage>> {
    let allocate = |desc: &TensorDesc| {
        // SAFETY: the work writes every element before candle gets the storage.
        Ok(with_variant!(to_candle(desc.dtype())?, CudaStorageSlice, |wrap| wrap(unsafe { card.alloc(desc.len()) }?)))
    };
    let (stream, mut slices) = (card.cuda_stream(), outputs.iter().map(allocate).collect::<Result<Vec<_>>>()?);
    // When a use is dropped, cudarc orders other streams' work on that buffer after what has been queued by then.
    let (mut inputs, mut views, mut uses) = (Vec::new(), Vec::new(), Vec::new());
    for operand in operands {
        let Storage::Cuda(storage) = operand.storage else { bail!("an operand of einsum is not on CUDA") };
        let (offset, (start, used)) = with_elements!(&storage.slice, CudaStorageSlice, |slice| {
            (operand.offset_in(slice.len())?, slice.device_ptr(&stream))
        });
        // SAFETY: the elements were found to lie in the storage, which candle writes and frees in its stream's order.
        inputs.push(
            unsafe { View::from_cuda_address(device, start + offset as u64, operand.desc.clone()) }.map_err(wrapped)?,
        );
        uses.push(used);
    }
    for (slice, desc) in slices.iter_mut().zip(outputs) {
        let (start, used) = with_elements!(slice, CudaStorageSlice, |slice| slice.device_ptr_mut(&stream));
        // SAFETY: the slice is new, holds this row-major tensor, and is read and freed in its stream's order.
        views.push(unsafe { ViewMut::from_cuda_address(device, start, desc.clone()) }.map_err(wrapped)?);
        uses.push(used);
    }
    call(&inputs, &mut views, work)?;
    drop(uses);
    Ok(slices.into_iter().map(|slice| Storage::Cuda(CudaStorage { slice, device: card.clone() })).collect())
}
