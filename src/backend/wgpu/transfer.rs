//! Copies between the host and the device.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use wgpu::BufferUsages;

use super::context::Context;
use super::memory::{self, DeviceBuffer};
use crate::backend::gpu::lock;
use crate::error::{Error, Result};

/// The most bytes that are staged at once, where the caller waits anyway.
const STAGE: usize = 64 << 20;

/// Copies start and end on whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

pub(super) fn upload(context: &Arc<Context>, bytes: &[u8]) -> Result<DeviceBuffer> {
    let buffer = DeviceBuffer::lease(context, bytes.len())?;
    // A write goes ahead of the next submission, whose work may still use the buffer's old contents.
    context.guarded(|| context.flush())??;
    let (words, tail) = bytes.split_at(bytes.len() / WORD * WORD);
    for (number, part) in words.chunks(STAGE).enumerate() {
        if number > 0 {
            context.finish()?;
        }
        context.guarded(|| context.queue.write_buffer(&buffer.raw, (number * STAGE) as u64, part))?;
    }
    if !tail.is_empty() {
        let mut word = [0; WORD];
        word[..tail.len()].copy_from_slice(tail);
        context.guarded(|| context.queue.write_buffer(&buffer.raw, words.len() as u64, &word))?;
    }
    Ok(buffer)
}

pub(super) fn download(context: &Arc<Context>, buffer: &DeviceBuffer, start: usize, into: &mut [u8]) -> Result<()> {
    into.chunks_mut(STAGE).enumerate().try_for_each(|(number, part)| {
        let reading = context.read(buffer, start + number * STAGE, part.len())?;
        context.wait(reading.submission.clone())?;
        pollster::block_on(reading.copy_to(part))
    })
}

/// A copy to host memory that has been queued.
pub(crate) struct Reading {
    context: Arc<Context>,
    staging: wgpu::Buffer,
    /// Where the wanted bytes start in the staging buffer.
    skip: usize,
    submission: wgpu::SubmissionIndex,
    arrival: Arc<Mutex<Arrival>>,
}

#[derive(Default)]
struct Arrival {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
}

fn arrive(arrival: &Mutex<Arrival>, outcome: Result<()>) {
    let waker = {
        let mut arrival = lock(arrival);
        arrival.outcome.get_or_insert(outcome);
        arrival.waker.take()
    };
    waker.into_iter().for_each(Waker::wake);
}

impl Context {
    /// Queues a copy of `bytes` of `buffer` from `start` on.
    pub fn read(self: &Arc<Self>, buffer: &DeviceBuffer, start: usize, bytes: usize) -> Result<Reading> {
        if self.is_recording() {
            return Err(Error::descriptor("a tensor cannot be read while recording; submit the encoder first"));
        }
        if !buffer.raw.usage().contains(BufferUsages::COPY_SRC) {
            return Err(Error::descriptor("a wgpu buffer needs the usage COPY_SRC to be read back"));
        }
        let skip = start % WORD;
        let size = (skip + bytes).next_multiple_of(WORD) as u64;
        let staging = memory::create(self, size.max(16), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let arrival = Arc::new(Mutex::new(Arrival::default()));
        let (signal, failure) = (Arc::clone(&arrival), self.failure("the device was lost before the result was read"));
        let submission = self.guarded(|| {
            let mut encoder = self.encoder();
            encoder.copy_buffer_to_buffer(&buffer.raw, (start - skip) as u64, &staging, 0, size);
            let submission = self.submit(Some(encoder));
            staging.map_async(wgpu::MapMode::Read, .., move |outcome| arrive(&signal, outcome.map_err(|_| failure)));
            submission
        })??;
        Ok(Reading { context: Arc::clone(self), staging, skip, submission, arrival })
    }
}

impl Reading {
    /// Has a thread wait for the device, so that the copy arrives whether or not the application polls.
    pub fn in_background(self) -> Result<Reading> {
        let (context, arrival) = (Arc::clone(&self.context), Arc::clone(&self.arrival));
        let submission = self.submission.clone();
        let wait = move || context.wait(submission).unwrap_or_else(|error| arrive(&arrival, Err(error)));
        std::thread::Builder::new().spawn(wait).map_err(|error| self.context.failure(error))?;
        Ok(self)
    }

    /// Fills `into`, which has the length that was asked for, once the copy has arrived.
    pub async fn copy_to(self, into: &mut [u8]) -> Result<()> {
        let arrived = poll_fn(|task| {
            let mut arrival = lock(&self.arrival);
            arrival.waker = Some(task.waker().clone());
            arrival.outcome.take().map_or(Poll::Pending, Poll::Ready)
        });
        arrived.await?;
        let view = self.staging.get_mapped_range(..).map_err(|error| self.context.failure(error))?;
        into.copy_from_slice(&view[self.skip..][..into.len()]);
        Ok(())
    }
}
