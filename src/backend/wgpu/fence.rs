//! A submission to wait for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Context;
use crate::backend::Fence;
use crate::error::Result;

pub(super) struct Submission {
    context: Arc<Context>,
    index: wgpu::SubmissionIndex,
    done: Arc<AtomicBool>,
}

impl Submission {
    /// An empty submission behind all the others.
    pub fn new(context: &Arc<Context>) -> Result<Submission> {
        let done = Arc::new(AtomicBool::new(false));
        let index = context.guarded(|| {
            let (encoder, done) = (context.encoder(), Arc::clone(&done));
            encoder.on_submitted_work_done(move || done.store(true, Ordering::Release));
            context.submit(Some(encoder))
        })??;
        Ok(Submission { context: Arc::clone(context), index, done })
    }
}

impl Fence for Submission {
    fn is_done(&self) -> Result<bool> {
        // wgpu reports a lost device only by panicking.
        match catch_unwind(AssertUnwindSafe(|| self.context.device.poll(wgpu::PollType::Poll))) {
            Ok(Ok(_)) => Ok(self.done.load(Ordering::Acquire)),
            Ok(Err(error)) => Err(self.context.failure(error)),
            Err(_) => Err(self.context.failure("the device was lost")),
        }
    }

    fn wait(&self) -> Result<()> {
        // Another thread may have taken the callback, and not have run it yet.
        self.context.wait(self.index.clone()).map(|()| self.done.store(true, Ordering::Release))
    }
}
