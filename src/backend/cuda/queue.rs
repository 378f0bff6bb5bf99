//! A stream, and memory that is allocated and freed in its order.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::card::Card;
use super::driver::{Context, Handle};
use crate::error::{Error, Result};
use crate::program::ALIGNMENT;

/// Something that must stay alive while the device uses it.
pub(crate) type Owner = Box<dyn Any + Send + Sync>;

/// Freed memory that waits for the next allocation, on any of a card's streams.
pub(crate) struct Pool(Handle<sys::CUmemPoolHandle_st>);

impl Pool {
    /// `None` where the driver has no pools, and every allocation is a call to it.
    pub fn new(context: &Context) -> Option<Pool> {
        if !context.has_pools {
            return None;
        }
        let mut pool = ptr::null_mut();
        // Past this much, freed memory goes back to the driver at the next synchronisation.
        let mut kept = context.total_memory as u64 / 4;
        let _entered = context.enter();
        // SAFETY: zero is a valid value of every field, and the attribute is a `u64`.
        unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            // The location is a kind and an ordinal, under names that differ between versions of the bindings.
            let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.ordinal as i32];
            (&raw mut properties.location).cast::<[i32; 2]>().write(location);
            sys::cuMemPoolCreate(&mut pool, &properties).result().ok()?;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut kept).cast());
        }
        Some(Pool(Handle(pool)))
    }
}

/// A stream on a card. All of a device's work goes through one, in the order of the calls.
pub(crate) struct Queue {
    pub card: &'static Card,
    stream: Handle<sys::CUstream_st>,
    /// What keeps a user's stream alive. Without it the stream is ours.
    pub owner: Option<Owner>,
}

impl Queue {
    pub fn new(card: &'static Card) -> Result<Queue> {
        let (_entered, mut stream) = (card.context.enter(), ptr::null_mut());
        // SAFETY: the context is current.
        let status = unsafe { sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32) };
        card.context.check("creating a stream", status)?;
        Ok(Queue { card, stream: Handle(stream), owner: None })
    }

    /// # Safety
    /// `stream` belongs to the card's primary context, and lives as long as `owner`.
    pub unsafe fn borrowing(card: &'static Card, stream: usize, owner: Owner) -> Queue {
        Queue { card, stream: Handle(stream as sys::CUstream), owner: Some(owner) }
    }

    pub fn stream(&self) -> sys::CUstream {
        self.stream.0
    }

    /// Whether the stream is a user's, who may be capturing it.
    pub fn is_borrowed(&self) -> bool {
        self.owner.is_some()
    }

    /// Leases memory on a 256-byte boundary. It ends on a whole vector, as the card fetches one to copy a part of it.
    #[inline]
    pub fn lease(&self, bytes: usize) -> Result<Lease<'_>> {
        let (context, mut address) = (&self.card.context, 0);
        if bytes == 0 {
            return Ok(Lease { queue: self, address });
        }
        let (_entered, whole) = (context.enter(), bytes.min(context.total_memory).next_multiple_of(ALIGNMENT));
        // SAFETY: the context is current, and the pool and the stream are its own.
        let status = unsafe {
            match &self.card.pool {
                _ if bytes > context.total_memory => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
                Some(pool) => sys::cuMemAllocFromPoolAsync(&mut address, whole, pool.0.0, self.stream()),
                None => sys::cuMemAlloc_v2(&mut address, whole),
            }
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(Error::OutOfMemory {
                device: context.name.clone(),
                requested: bytes,
                total: context.total_memory,
            });
        }
        context.check("allocating", status).map(|()| Lease { queue: self, address })
    }

    /// Frees leased memory after the work that is queued.
    fn release(&self, address: u64) {
        if address != 0 {
            let _entered = self.card.context.enter();
            // SAFETY: `lease` gave out this address, and nothing queues work on it again.
            unsafe {
                match self.card.pool {
                    Some(_) => sys::cuMemFreeAsync(address, self.stream()),
                    None => sys::cuMemFree_v2(address),
                }
            };
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.card.context.enter();
        // SAFETY: the stream is alive.
        self.card.context.check("waiting for queued work", unsafe { sys::cuStreamSynchronize(self.stream()) })
    }

    /// # Safety
    /// The bytes at `address` are allocated.
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let _entered = self.card.context.enter();
        // SAFETY: the caller vouches for the target, and the source outlives the wait below.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream()) };
        self.card.context.check("copying to the device", status)?;
        self.synchronize()
    }

    /// # Safety
    /// The bytes at `address` are allocated.
    pub unsafe fn download(&self, address: u64, into: &mut [u8]) -> Result<()> {
        let _entered = self.card.context.enter();
        // SAFETY: the caller vouches for the source, and the target outlives the wait below.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), address, into.len(), self.stream()) };
        self.card.context.check("copying from the device", status)?;
        self.synchronize()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owner.is_none() {
            let _entered = self.card.context.enter();
            // SAFETY: the stream is ours, and the driver lets its queued work finish.
            unsafe { sys::cuStreamDestroy_v2(self.stream()) };
        }
    }
}

/// Memory for the length of one call.
pub(crate) struct Lease<'a> {
    queue: &'a Queue,
    pub address: u64,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.queue.release(self.address);
    }
}

/// The memory behind a tensor.
pub(crate) struct DeviceBuffer {
    pub address: u64,
    /// The queue that frees it.
    queue: Option<Arc<Queue>>,
}

impl DeviceBuffer {
    /// The whole address space.
    pub const ALL: DeviceBuffer = DeviceBuffer { address: 0, queue: None };

    pub fn allocate(queue: &Arc<Queue>, bytes: usize) -> Result<DeviceBuffer> {
        let address = std::mem::take(&mut queue.lease(bytes)?.address);
        Ok(DeviceBuffer { address, queue: Some(queue.clone()) })
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            queue.release(self.address);
        }
    }
}
