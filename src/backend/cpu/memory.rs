//! The memory of one run: its temporaries and its workspace.

use std::cell::Cell;

use crate::backend::host::{self, HostBuffer};
use crate::error::Error;

/// A thread keeps a lease up to this size for its next run. Larger ones go back to the pool that all threads share.
const KEPT_BYTES: usize = host::POOLED_BYTES;

thread_local! {
    static SPARE: Cell<Option<(HostBuffer, usize)>> = const { Cell::new(None) };
    /// [`KEPT_BYTES`], or more while a [`Reservation`] lasts.
    static KEPT: Cell<usize> = const { Cell::new(KEPT_BYTES) };
}

/// While it lasts, this thread's runs all use one lease. It holds what the thread kept before.
pub(super) struct Reservation(usize);

impl Reservation {
    pub fn new(bytes: usize) -> Option<Reservation> {
        let reservation = Reservation(KEPT.replace(KEPT.get().max(bytes)));
        Lease::new(bytes).map(|_| reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        KEPT.set(self.0);
        drop(Lease(SPARE.try_with(Cell::take).ok().flatten()));
    }
}

/// Initialised bytes that start on a cache line. Kernels compute on padding, and then drop what they made of it.
pub(super) struct Lease(Option<(HostBuffer, usize)>);

impl Lease {
    #[inline]
    pub fn new(bytes: usize) -> Option<Lease> {
        if bytes == 0 {
            return Some(Lease(None));
        }
        let spare = if bytes <= KEPT.get() { SPARE.try_with(Cell::take).ok().flatten() } else { None };
        match spare.filter(|&(_, capacity)| capacity >= bytes) {
            Some(spare) => Some(Lease(Some(spare))),
            None => HostBuffer::initialised(bytes).map(|buffer| Lease(Some((buffer, bytes)))),
        }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), |(buffer, _)| buffer.as_ptr())
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if let Some(kept) = self.0.take().filter(|&(_, capacity)| capacity <= KEPT.get()) {
            // A thread that is ending has nowhere to keep it, and frees it.
            let _ = SPARE.try_with(|spare| spare.set(Some(kept)));
        }
    }
}

#[cold]
pub(super) fn exhausted(requested: usize) -> Error {
    Error::OutOfMemory { device: "cpu".into(), requested, total: host::total_memory() }
}
