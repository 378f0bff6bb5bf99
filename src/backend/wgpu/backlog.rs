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

/// Work is sent on when the device has only these seconds left to do, beside half the work's own: the more there is,
/// the longer it takes to submit.
const LEAD: f64 = 100e-6;

#[derive(Default)]
pub(super) struct Backlog {
    /// All runs share one pass, as each pass becomes a command buffer of its own, which costs the device microseconds.
    open: Option<(wgpu::ComputePass<'static>, wgpu::CommandEncoder)>,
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
    pub(super) fn enqueue(&self, seconds: f64, encode: impl FnOnce(&mut wgpu::ComputePass<'_>)) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        let (pass, _) = backlog.open.get_or_insert_with(|| {
            let mut encoder = self.encoder();
            (encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default()).forget_lifetime(), encoder)
        });
        encode(pass);
        backlog.seconds += seconds;
        let left = backlog.busy_until.map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now()));
        let busy = left.as_secs_f64() > LEAD + backlog.seconds / 2.0;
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
        if backlog.open.is_some() { self.send(&mut backlog, None).map(drop) } else { Ok(()) }
    }

    fn send(&self, backlog: &mut Backlog, last: Option<wgpu::CommandEncoder>) -> Result<wgpu::SubmissionIndex> {
        // Dropping the pass ends it.
        let held = backlog.open.take().map(|(_, encoder)| encoder);
        let buffers = [held, last].map(|encoder| encoder.map(wgpu::CommandEncoder::finish));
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
