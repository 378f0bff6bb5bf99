//! Any GPU, through wgpu: Vulkan, Metal or DX12.

mod adapter;
mod backlog;
mod block_sparse;
#[cfg(feature = "files")]
pub(crate) mod calibrate;
mod compile;
mod context;
mod cut;
mod executable;
mod fence;
mod memory;
mod pipeline;
mod rates;
#[cfg(test)]
mod tests;
mod transfer;

use std::sync::Arc;

pub(crate) use adapter::{has_hardware, open};
pub(crate) use context::Context;
pub(crate) use memory::DeviceBuffer;

use super::{Backend, Buffer, Capabilities, CompileOptions, Executable, Fence, Memory};
use crate::error::Result;
use crate::program::block_sparse::{Rates, TableProgram};
use crate::program::{CostModel, Estimate, Group, Program};
use crate::types::DType;

/// One wgpu device and its queue.
pub(crate) struct Wgpu(pub Arc<Context>);

impl CostModel for Wgpu {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        cut::estimate(group, &self.0.limits, &self.0.bounds)
    }

    /// With its output, that is as many as every adapter can bind.
    fn most_reads(&self) -> usize {
        5
    }

    fn shares_arena(&self) -> bool {
        false
    }
}

impl Backend for Wgpu {
    fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::Device(Box::new(DeviceBuffer::lease(&self.0, bytes)?)))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        Ok(Buffer::Device(Box::new(transfer::upload(&self.0, bytes)?)))
    }

    unsafe fn download(&self, memory: Memory<'_>, start: usize, into: &mut [u8]) -> Result<()> {
        transfer::download(&self.0, self.0.buffer_of(memory)?, start, into)
    }

    fn compile(&self, program: &Program, options: CompileOptions) -> Result<Box<dyn Executable>> {
        compile::compile(&self.0, program, options)
    }

    fn table_rates(&self, dtype: DType) -> Rates {
        self.rates(dtype)
    }

    fn compile_tables(&self, program: TableProgram) -> Result<Box<dyn Executable>> {
        self.tables(program)
    }

    fn is_recording(&self) -> bool {
        self.0.is_recording()
    }

    fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(Some(Arc::new(fence::Submission::new(&self.0)?)))
    }

    fn synchronize(&self) -> Result<()> {
        self.0.finish()
    }
}
