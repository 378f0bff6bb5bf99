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

/// A submission that takes the host longer than this has waited for the device.
const LONGEST_SUBMISSION: Duration = Duration::from_micros(250);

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

impl Backlog {
    /// Whether the device has enough left to do at `now` that the work in the encoder can wait for more.
    fn can_wait(&self, now: Instant) -> bool {
        let left = self.busy_until.map_or(Duration::ZERO, |end| end.saturating_duration_since(now));
        left.as_secs_f64() > LEAD + self.seconds / 2.0 && !self.exposed && self.seconds < MOST_SECONDS
    }

    /// Notes that the host spent the time from `start` to `end` on submitting the encoder's work.
    ///
    /// The device is not taken to advance meanwhile. Otherwise a host that submits more slowly than the device works
    /// would never seem ahead, and would pay for a submission on every run.
    fn submitted(&mut self, start: Instant, end: Instant) {
        let seconds = Duration::try_from_secs_f64(std::mem::take(&mut self.seconds) + GAP).unwrap_or_default();
        let earlier = self.busy_until.and_then(|until| until.checked_add((end - start).min(LONGEST_SUBMISSION)));
        self.busy_until = earlier.max(Some(end)).and_then(|free| free.checked_add(seconds));
    }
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
        if backlog.can_wait(Instant::now()) {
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
        let start = Instant::now();
        // Dropping the pass ends it.
        let held = backlog.open.take().map(|(_, encoder)| encoder);
        let buffers = [held, last].map(|encoder| encoder.map(wgpu::CommandEncoder::finish));
        let submission = self.queue.submit(buffers.into_iter().flatten());
        backlog.submitted(start, Instant::now());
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

#[cfg(test)]
mod tests {
    use super::*;

    const RUNS: usize = 1000;

    /// The submissions for `RUNS` runs of 20 µs, on a simulated clock. The host spends `between` microseconds before each
    /// run, and `submitting` on each submission.
    fn submissions(between: u64, submitting: u64) -> usize {
        let (mut backlog, mut now, mut count) = (Backlog::default(), Instant::now(), 0);
        for _ in 0..RUNS {
            now += Duration::from_micros(between);
            backlog.seconds += 20e-6;
            if !backlog.can_wait(now) {
                let start = now;
                now += Duration::from_micros(submitting);
                backlog.submitted(start, now);
                count += 1;
            }
        }
        count
    }

    #[test]
    fn only_runs_in_quick_succession_are_gathered_however_slowly_the_host_submits() {
        for submitting in [10, 70, 200] {
            assert!(submissions(7, submitting) < RUNS / 20, "{submitting} µs");
            assert_eq!(submissions(100, submitting), RUNS, "{submitting} µs");
        }
    }
}
