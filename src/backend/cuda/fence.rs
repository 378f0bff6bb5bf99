//! A point in a stream that the host can poll or await.

use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;

use cudarc::driver::sys::{self, CUresult, CUstream};

use super::driver::Context;
use super::lock;
use super::queue::Queue;
use crate::error::Result;

#[derive(Default)]
struct State {
    status: Option<CUresult>,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Signal {
    state: Mutex<State>,
    reached: Condvar,
}

pub(crate) struct Fence {
    context: &'static Context,
    signal: Arc<Signal>,
}

/// Runs on a thread of the driver's, which must not call the driver.
unsafe extern "C" fn reached(_: CUstream, status: CUresult, signal: *mut c_void) {
    // SAFETY: `Fence::new` gave this reference away, and the driver calls once.
    let signal = unsafe { Arc::from_raw(signal.cast::<Signal>()) };
    let waker = std::mem::replace(&mut *lock(&signal.state), State { status: Some(status), waker: None }).waker;
    signal.reached.notify_all();
    waker.into_iter().for_each(Waker::wake);
}

impl Fence {
    /// The point after all the work that is queued now.
    pub fn new(queue: &Queue) -> Result<Fence> {
        let (context, signal) = (&queue.card.context, Arc::new(Signal::default()));
        let (_entered, given) = (context.enter(), Arc::into_raw(signal.clone()));
        // SAFETY: the stream is alive. Unlike a host function, a callback also runs after a failure.
        let status = unsafe { sys::cuStreamAddCallback(queue.stream(), Some(reached), given.cast_mut().cast(), 0) };
        context.check("queuing a fence", status).map(|()| Fence { context, signal }).inspect_err(|_| {
            // SAFETY: the driver refused the callback, so the reference is still ours.
            drop(unsafe { Arc::from_raw(given) });
        })
    }

    /// The outcome, if the point has been reached. If not, `waker` is woken when it is.
    pub fn poll(&self, waker: Option<&Waker>) -> Option<Result<()>> {
        let mut state = lock(&self.signal.state);
        if let Some(waker) = waker {
            state.waker = Some(waker.clone());
        }
        state.status.map(|status| self.context.check("queued work", status))
    }

    pub fn wait(&self) -> Result<()> {
        let state = self.signal.reached.wait_while(lock(&self.signal.state), |state| state.status.is_none());
        let status = state.unwrap_or_else(PoisonError::into_inner).status;
        status.map_or(Ok(()), |status| self.context.check("queued work", status))
    }
}

impl crate::backend::Fence for Fence {
    fn is_done(&self) -> Result<bool> {
        self.poll(None).transpose().map(|reached| reached.is_some())
    }

    fn wait(&self) -> Result<()> {
        Fence::wait(self)
    }
}
