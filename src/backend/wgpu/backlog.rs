//! Gathers short runs into one submission while the device is busy anyway.
//!
//! A submission costs the host and the device tens of microseconds each, as much as a pass over 100 MB. Work is held
//! back only while the model says that earlier work is still running, and whatever reads, writes or waits sends it on.

use std::time::{Duration, Instant};

use super::context::Context;
use crate::backend::gpu::lock;
use crate::error::Result;

/// The most modelled seconds that are held back.
const MOST_SECONDS: f64 = 4e-3;

/// The seconds that a submission adds on the device.
const GAP: f64 = 40e-6;

/// Work is sent on when the device has less than this left to do.
const LEAD: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Backlog {
    encoder: Option<wgpu::CommandEncoder>,
    /// The modelled time of what the encoder holds.
    seconds: f64,
    /// When the submitted work ends, by the model.
    busy_until: Option<Instant>,
    /// Whether the application can submit to the queue too, so that all of our work must be in it already.
    exposed: bool,
}

/// Call these inside [`Context::guarded`].
impl Context {
    /// Queues what `encode` records, which is modelled to take `seconds`.
    pub(super) fn enqueue(&self, seconds: f64, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        encode(backlog.encoder.get_or_insert_with(|| self.encoder()));
        backlog.seconds += seconds;
        let busy = backlog.busy_until.is_some_and(|end| end > Instant::now() + LEAD);
        if busy && !backlog.exposed && backlog.seconds < MOST_SECONDS {
            return Ok(());
        }
        self.send(&mut backlog, None).map(drop)
    }

    /// Submits all that was held back, and then `last`.
    pub(super) fn submit(&self, last: Option<wgpu::CommandEncoder>) -> Result<wgpu::SubmissionIndex> {
        self.send(&mut lock(&self.backlog), last)
    }

    /// Submits what was held back, if anything.
    pub(super) fn flush(&self) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        if backlog.encoder.is_some() { self.send(&mut backlog, None).map(drop) } else { Ok(()) }
    }

    fn send(&self, backlog: &mut Backlog, last: Option<wgpu::CommandEncoder>) -> Result<wgpu::SubmissionIndex> {
        let buffers = [backlog.encoder.take(), last].map(|encoder| encoder.map(wgpu::CommandEncoder::finish));
        let submission = self.queue.submit(buffers.into_iter().flatten());
        let seconds = Duration::try_from_secs_f64(std::mem::take(&mut backlog.seconds) + GAP).unwrap_or_default();
        backlog.busy_until = backlog.busy_until.max(Some(Instant::now())).and_then(|start| start.checked_add(seconds));
        submission.ok_or_else(|| self.failure("the device was lost"))
    }
}

impl Context {
    /// Notes that the device was seen to catch up, whatever the model says.
    pub(super) fn caught_up(&self) {
        lock(&self.backlog).busy_until = None;
    }

    /// From now on, every run is submitted before it returns.
    #[cfg(feature = "wgpu-31")]
    pub fn expose(&self) {
        lock(&self.backlog).exposed = true;
        // This fails only on a lost device, which the next call reports.
        _ = self.guarded(|| self.flush());
    }
}
