//! What everything on one device shares, and the rule that wgpu's failures become errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use super::backlog::Backlog;
use super::cut::Bounds;
use super::memory::{DeviceBuffer, Pool};
use super::pipeline::Pipelines;
use crate::backend::gpu::{Limits, lock};
use crate::backend::{Capabilities, Memory};
use crate::error::{Error, Result};

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub capabilities: Capabilities,
    pub limits: Limits,
    pub(super) bounds: Bounds,
    /// The process that has the driver's threads. A fork of it would wait for them for ever.
    process: u32,
    /// The most blocks along one axis of the grid.
    pub(super) grid_side: usize,
    pub(super) uniform_alignment: usize,
    pub(super) largest_buffer: u64,
    pub(super) backlog: Mutex<Backlog>,
    pub(super) pool: Mutex<Pool>,
    pub(super) pipelines: Pipelines,
    /// The encoder of each thread that is recording instead of submitting.
    pub(super) recordings: Mutex<FxHashMap<ThreadId, wgpu::CommandEncoder>>,
}

impl Context {
    pub(super) fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        capabilities: Capabilities,
        limits: Limits,
        bounds: Bounds,
    ) -> Context {
        let (backlog, pool, pipelines, recordings) = Default::default();
        let given = device.limits();
        Context {
            grid_side: given.max_compute_workgroups_per_dimension as usize,
            uniform_alignment: given.min_uniform_buffer_offset_alignment as usize,
            largest_buffer: given.max_buffer_size.min(capabilities.total_memory as u64) / 16 * 16,
            process: std::process::id(),
            device,
            queue,
            capabilities,
            limits,
            bounds,
            backlog,
            pool,
            pipelines,
            recordings,
        }
    }

    pub(super) fn failure(&self, log: impl ToString) -> Error {
        Error::Launch { device: self.capabilities.name.clone(), log: log.to_string() }
    }

    pub(super) fn out_of_memory(&self, requested: usize, total: usize) -> Error {
        Error::OutOfMemory { device: self.capabilities.name.clone(), requested, total }
    }

    fn check_process(&self) -> Result<()> {
        let advice = "it was opened before this process was forked; spawn processes instead, or open it after the fork";
        if self.process == std::process::id() { Ok(()) } else { Err(self.failure(advice)) }
    }

    /// Runs `work`, and catches what wgpu would hand to the application's handler, which by default panics.
    pub(super) fn scoped<T>(&self, work: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let outer = self.device.push_error_scope(Validation);
        let middle = self.device.push_error_scope(Internal);
        let inner = self.device.push_error_scope(OutOfMemory);
        let result = work();
        let errors = [inner, middle, outer].map(|scope| pollster::block_on(scope.pop()));
        errors.into_iter().flatten().next().map_or(Ok(result), Err)
    }

    pub(super) fn guarded<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.check_process()?;
        self.scoped(work).map_err(|error| self.failure(error))
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("einfold") })
    }

    pub(super) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        self.check_process()?;
        let until = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // wgpu reports a device that is lost during the wait only by panicking.
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(until))) {
            Ok(status) => status.map(|_| self.caught_up()).map_err(|error| self.failure(error)),
            Err(_) => Err(self.failure("the device was lost")),
        }
    }

    /// Waits for all that is queued.
    pub(super) fn finish(&self) -> Result<()> {
        self.wait(self.guarded(|| self.submit(None))??)
    }

    pub fn buffer_of<'a>(&self, memory: Memory<'a>) -> Result<&'a DeviceBuffer> {
        match memory {
            Memory::Device(buffer) => buffer.downcast_ref(),
            Memory::Host(_) => None,
        }
        .ok_or_else(|| self.failure("a buffer belongs to another backend"))
    }

    pub(super) fn is_recording(&self) -> bool {
        lock(&self.recordings).contains_key(&thread::current().id())
    }

    /// Runs `work`, during which this thread's runs go into `encoder` and are not submitted.
    #[cfg(feature = "wgpu-31")]
    pub fn record<T>(&self, encoder: &mut wgpu::CommandEncoder, work: impl FnOnce() -> T) -> T {
        /// Hands the encoder back, also when `work` panics.
        struct Loan<'a> {
            context: &'a Context,
            home: &'a mut wgpu::CommandEncoder,
            outer: Option<wgpu::CommandEncoder>,
        }
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                let (mut recordings, thread) = (lock(&self.context.recordings), thread::current().id());
                if let Some(encoder) = recordings.remove(&thread) {
                    *self.home = encoder;
                }
                recordings.extend(self.outer.take().map(|outer| (thread, outer)));
            }
        }
        let lent = std::mem::replace(encoder, self.encoder());
        let outer = lock(&self.recordings).insert(thread::current().id(), lent);
        let _loan = Loan { context: self, home: encoder, outer };
        work()
    }
}
