//! The CUDA backend. The driver, NVRTC and cuBLASLt are loaded at run time.
//!
//! `quote` chooses how a group is summed: by the portable families, by `tile` or by `gemm`, with copies from `pack`.
//! `route` finds specialised kernels for a quote and `generic` generic ones; none of these needs a card. `compile` makes
//! an `executable` of them, with `kernels` that are `prebuilt`, on `disk` or from `nvrtc`.

mod block_sparse;
#[cfg(feature = "files")]
pub(crate) mod calibrate;
mod card;
mod command;
mod compile;
mod correction;
mod cublas;
mod disk;
mod driver;
mod executable;
mod fence;
mod gemm;
mod generic;
mod graph;
mod hardware;
mod kernels;
mod libraries;
mod nvrtc;
mod operation;
mod pack;
mod prebuilt;
mod queue;
mod quote;
mod realign;
mod review;
mod route;
mod sweep;
mod tensor_map;
#[cfg(test)]
mod tests;
mod text;
mod tile;
mod tune;

use std::sync::Arc;

use super::gpu::lock;
use super::{Backend, Buffer, Capabilities, CompileOptions, Executable, Memory};
use crate::error::Result;
use crate::program::block_sparse::{Rates, TableProgram};
use crate::program::{CostModel, Estimate, Group, Program};
use crate::types::DType;
use card::Card;
pub(crate) use executable::address;
use fence::Fence;
pub(crate) use libraries::add_folder as add_library_folder;
use queue::{DeviceBuffer, Owner, Queue};

/// A step's workspace is at most the card's memory divided by this.
const WORKSPACE_SHARE: usize = 8;

/// One stream on one card.
pub(crate) struct Cuda {
    queue: Arc<Queue>,
    capabilities: Capabilities,
}

/// The card with this ordinal, on a stream of its own.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    let card = Card::get(ordinal)?;
    // A caller may still choose another device, and so must learn now that NVRTC is missing.
    let stamp = &card.kernels.toolchain(&card.context)?.stamp;
    Ok(Arc::new(Cuda::new(Queue::new(card)?, stamp)))
}

/// The card with this ordinal, on a user's stream.
///
/// # Safety
/// `stream` belongs to the card's primary context, and lives as long as `owner`.
pub(crate) unsafe fn open_on_stream(ordinal: usize, stream: usize, owner: Owner) -> Result<Arc<dyn Backend>> {
    let card = Card::get(ordinal)?;
    let stamp = format!("{}, driver {}", card.context.product, card.context.version);
    // SAFETY: the caller vouches for the stream.
    Ok(Arc::new(Cuda::new(unsafe { Queue::borrowing(card, stream, owner) }, &stamp)))
}

/// Memory that starts at address 0, in which any address is an offset.
pub(crate) fn all_memory() -> Memory<'static> {
    static ALL: DeviceBuffer = DeviceBuffer::ALL;
    Memory::Device(&ALL)
}

impl Cuda {
    pub fn stream(&self) -> usize {
        self.queue.stream() as usize
    }

    #[cfg(feature = "cudarc-0-19")]
    pub fn stream_owner(&self) -> Option<&Owner> {
        self.queue.owner.as_ref()
    }

    /// cuBLASLt counts as present, since finding out means loading it. Where it is not, compiling takes the next quote.
    fn allowance(&self) -> route::Allowance {
        route::Allowance { workspace: self.capabilities.total_memory / WORKSPACE_SHARE, library: true }
    }

    fn new(queue: Queue, stamp: &str) -> Cuda {
        let context = &queue.card.context;
        let (hardware, gibibytes) = (&context.hardware, context.total_memory as f64 / f64::from(1 << 30));
        let is_stored = !std::ptr::eq(hardware.weights, &*tile::weights::BUILT_IN);
        let profile = if is_stored { hardware.weights.profile.mention() } else { String::new() };
        let capabilities = Capabilities {
            name: context.name.clone(),
            description: format!(
                "{stamp}, sm_{}, {} multiprocessors, {gibibytes:.0} GiB{profile}",
                hardware.arch, hardware.multiprocessors
            ),
            total_memory: context.total_memory,
            is_host: false,
            needs_alignment: true,
            unsupported: Vec::new(),
        };
        Cuda { queue: Arc::new(queue), capabilities }
    }
}

impl CostModel for Cuda {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        self.queue.card.model.estimate(group, self.allowance())
    }

    fn seconds(&self, group: &Group) -> f64 {
        self.queue.card.model.rough_quote(group, self.allowance()).map_or(f64::INFINITY, |quote| quote.estimate.seconds)
    }

    fn stores_sweeps(&self) -> bool {
        self.queue.card.model.hardware.arch == sweep::ARCH
    }
}

impl Backend for Cuda {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn spare_windows(&self) -> usize {
        // A kernel takes 64 buffers, and these leave room for the rest of a step.
        56
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::Device(Box::new(DeviceBuffer::allocate(&self.queue, bytes)?)))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = DeviceBuffer::allocate(&self.queue, bytes.len())?;
        if !bytes.is_empty() {
            // SAFETY: the buffer has that many bytes.
            unsafe { self.queue.upload(buffer.address, bytes) }?;
        }
        Ok(Buffer::Device(Box::new(buffer)))
    }

    unsafe fn download(&self, memory: Memory<'_>, start: usize, into: &mut [u8]) -> Result<()> {
        if into.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.queue.download(address(memory)? + start as u64, into) }
    }

    fn compile(&self, program: &Program, options: CompileOptions) -> Result<Box<dyn Executable>> {
        compile::compile(&self.queue, program, options)
    }

    fn table_rates(&self, dtype: DType) -> Rates {
        self.rates(dtype)
    }

    fn compile_tables(&self, program: TableProgram) -> Result<Box<dyn Executable>> {
        self.tables(program)
    }

    fn is_recording(&self) -> bool {
        executable::is_captured_by_user(&self.queue)
    }

    fn fence(&self) -> Result<Option<Arc<dyn super::Fence>>> {
        Ok(Some(Arc::new(Fence::new(&self.queue)?)))
    }

    fn marker(&self) -> Result<Option<Arc<dyn super::Fence>>> {
        Ok(Some(Arc::new(fence::Event::new(&self.queue)?)))
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }
}
