//! Waiting for queued work: by blocking, by polling, or as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

use super::Device;
use crate::backend::Fence;
use crate::error::Result;

/// The work that was queued on a device up to some moment. Wait for it, poll it, or `.await` it on any executor.
/// Dropping it cancels nothing.
///
/// ```
/// use einfold::{Device, Tensor};
/// let device = Device::cpu();
/// let a = Tensor::from_vec(vec![1.0f32; 4], &[2, 2])?.to(&device)?;
/// let square = a.matmul(&a)?;
/// let pending = device.pending()?;
/// pending.wait()?;
/// assert!(pending.is_done()?);
/// # Ok::<(), einfold::Error>(())
/// ```
pub struct Pending {
    /// `None` if nothing was queued.
    fence: Option<Arc<dyn Fence>>,
    /// Set once a thread waits on a future's behalf.
    watch: Option<Arc<Mutex<Watch>>>,
}

struct Watch {
    waker: Waker,
    outcome: Option<Result<()>>,
}

impl Device {
    /// The work that is queued on the device now. Later work does not delay it. The CPU never has any.
    ///
    /// # Errors
    /// [`Error::Launch`](crate::Error::Launch) if the device has failed.
    pub fn pending(&self) -> Result<Pending> {
        Ok(Pending { fence: self.backend().fence()?, watch: None })
    }
}

impl Pending {
    /// Whether the work is done, without blocking.
    ///
    /// # Errors
    /// [`Error::Launch`](crate::Error::Launch) if some of it failed.
    pub fn is_done(&self) -> Result<bool> {
        self.fence.as_ref().map_or(Ok(true), |fence| fence.is_done())
    }

    /// Blocks until the work is done.
    ///
    /// # Errors
    /// As for [`Pending::is_done`].
    pub fn wait(&self) -> Result<()> {
        self.fence.as_ref().map_or(Ok(()), |fence| fence.wait())
    }
}

impl Future for Pending {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(watch) = &self.watch {
            let mut watch = watch.lock().unwrap_or_else(PoisonError::into_inner);
            watch.waker.clone_from(context.waker());
            return watch.outcome.clone().map_or(Poll::Pending, Poll::Ready);
        }
        let fence = match &self.fence {
            Some(fence) if !fence.is_done()? => Arc::clone(fence),
            _ => return Poll::Ready(Ok(())),
        };
        // Drivers wake nobody of their own accord, so a thread blocks in the task's place.
        let watch = Arc::new(Mutex::new(Watch { waker: context.waker().clone(), outcome: None }));
        let shared = Arc::clone(&watch);
        let thread = std::thread::Builder::new().name("einfold-wait".into()).spawn(move || {
            let outcome = fence.wait();
            let mut watch = shared.lock().unwrap_or_else(PoisonError::into_inner);
            watch.outcome = Some(outcome);
            let waker = watch.waker.clone();
            drop(watch);
            waker.wake();
        });
        match thread {
            Ok(_) => self.watch = Some(watch),
            Err(_) => context.waker().wake_by_ref(),
        }
        Poll::Pending
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{OnceLock, mpsc};
    use std::task::Wake;

    use super::*;
    use crate::error::Error;

    struct Gate(OnceLock<Result<()>>);

    impl Fence for Gate {
        fn is_done(&self) -> Result<bool> {
            Ok(self.0.get().is_some())
        }

        fn wait(&self) -> Result<()> {
            self.0.wait().clone()
        }
    }

    struct Bell(mpsc::Sender<()>);

    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }

    #[test]
    fn the_latest_waker_is_woken_with_the_outcome() {
        for outcome in [Ok(()), Err(Error::Launch { device: "gate".into(), log: "lost".into() })] {
            let (gate, (sender, rung)) = (Arc::new(Gate(OnceLock::new())), mpsc::channel());
            let mut pending = Pending { fence: Some(gate.clone()), watch: None };
            let bell = Waker::from(Arc::new(Bell(sender)));
            let mut poll = |waker| Pin::new(&mut pending).poll(&mut Context::from_waker(waker));
            assert_eq!((poll(Waker::noop()), poll(&bell)), (Poll::Pending, Poll::Pending));
            gate.0.set(outcome.clone()).unwrap();
            rung.recv().unwrap();
            assert_eq!(poll(&bell), Poll::Ready(outcome));
        }
    }
}
