//! A point in a stream that the host can poll or await.

use std::ffi::c_void;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;

use cudarc::driver::sys::{self, CUresult, CUstream};

use super::driver::{Context, Handle};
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

/// A point in a stream that wakes nobody. A [`Fence`] holds up its stream until the host has run its callback, which took
/// 150 µs on an H100; this costs the stream nothing.
pub(crate) struct Event {
    context: &'static Context,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// The point after all the work that is queued now.
    pub fn new(queue: &Queue) -> Result<Event> {
        let (context, mut handle) = (&queue.card.context, std::ptr::null_mut());
        let _entered = context.enter();
        // SAFETY: the context is current.
        let status = unsafe { sys::cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) };
        let event = context.check("creating an event", status).map(|()| Event { context, handle: Handle(handle) })?;
        // SAFETY: the event and the stream are alive, and belong to the context.
        context.check("queuing an event", unsafe { sys::cuEventRecord(handle, queue.stream()) }).map(|()| event)
    }
}

impl crate::backend::Fence for Event {
    fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter();
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => self.context.check("queued work", status).map(|()| true),
        }
    }

    fn wait(&self) -> Result<()> {
        let _entered = self.context.enter();
        // SAFETY: the event is alive.
        self.context.check("queued work", unsafe { sys::cuEventSynchronize(self.handle.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the event is not used again, and the driver keeps it until the stream has passed it.
        unsafe { sys::cuEventDestroy_v2(self.handle.0) };
    }
}
