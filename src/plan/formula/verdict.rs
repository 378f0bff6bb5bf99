//! Whether the gathers and scatters of a run kept inside their tensors. A GPU tells that only once its work is done.

use std::sync::{Arc, Mutex, PoisonError};

use crate::backend::{Backend, Binding, Buffer, Fence};
use crate::error::{Error, Result};
use crate::program::ALIGNMENT;
use crate::program::formula::Check;

/// With so many verdicts unread, a run waits for the device. That bounds their memory, and how late an error comes.
const MOST_UNREAD: usize = 1024;

/// The greatest position that one subscript gave in one run, in the device's memory. The verdicts of many runs lie side
/// by side in one buffer, so that one transfer reads them all.
pub(crate) struct Verdict {
    check: Arc<Check>,
    buffer: Arc<Buffer>,
    /// In bytes.
    start: usize,
}

impl Verdict {
    /// Verdicts from slot `first` of a buffer on.
    fn in_row(checks: &[Arc<Check>], buffer: &Arc<Buffer>, first: usize) -> Vec<Verdict> {
        let verdict =
            |(slot, check)| Verdict { check: Arc::clone(check), buffer: Arc::clone(buffer), start: slot * ALIGNMENT };
        (first..).zip(checks).map(verdict).collect()
    }

    /// Verdicts with a buffer of their own.
    pub(super) fn apart(checks: &[Arc<Check>], backend: &dyn Backend) -> Result<Vec<Verdict>> {
        Ok(Verdict::in_row(checks, &Arc::new(backend.allocate(checks.len() * ALIGNMENT)?), 0))
    }

    /// Where a run writes the position.
    pub(super) fn binding(&self) -> Binding<'_> {
        Binding { memory: self.buffer.memory(), offset: self.start / self.check.dtype.size() }
    }

    fn judge(&self, bytes: &[u8]) -> Result<()> {
        let Check { dtype, ref subscript, ref tensor, axis, extent } = *self.check;
        let bytes = &bytes[..dtype.size()];
        let position: i128 = match (dtype.size(), dtype.is_signed_integer()) {
            (4, true) => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            (4, false) => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
            (_, true) => bytemuck::pod_read_unaligned::<i64>(bytes).into(),
            (_, false) => bytemuck::pod_read_unaligned::<u64>(bytes).into(),
        };
        if (0..extent as i128).contains(&position) {
            return Ok(());
        }
        Err(Error::Position { subscript: subscript.clone(), position, tensor: tensor.clone(), axis, extent })
    }

    /// Waits for the runs, and reports the first position that was out of range.
    ///
    /// # Safety
    /// Work that has been queued writes each of the verdicts.
    pub(super) unsafe fn read_all(verdicts: &[Verdict], backend: &dyn Backend) -> Result<()> {
        // The host's memory must not be read between the positions, where nothing has written it.
        let is_host = backend.capabilities().is_host;
        let follows = |a: &Verdict, b: &Verdict| !is_host && Arc::ptr_eq(&a.buffer, &b.buffer) && a.start < b.start;
        for row in verdicts.chunk_by(follows) {
            let (first, last) = (&row[0], &row[row.len() - 1]);
            let mut bytes = vec![0; last.start + last.check.dtype.size() - first.start];
            // SAFETY: the bytes lie in the buffer, and the positions among them are written before the download starts.
            unsafe { backend.download(first.buffer.memory(), first.start, &mut bytes) }?;
            row.iter().try_for_each(|verdict| verdict.judge(&bytes[verdict.start - first.start..]))?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct State {
    unread: Vec<Verdict>,
    /// Behind the last of their runs.
    fence: Option<Arc<dyn Fence>>,
    /// A buffer of [`MOST_UNREAD`] slots, and the first that has not been given out.
    free: Option<(Arc<Buffer>, usize)>,
}

/// The verdicts on one device that nobody has read yet.
#[derive(Default)]
pub(crate) struct Verdicts(Mutex<State>);

impl Verdicts {
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The places to which one run writes its greatest positions.
    pub(super) fn reserve(&self, checks: &[Arc<Check>], backend: &dyn Backend) -> Result<Vec<Verdict>> {
        if checks.is_empty() {
            return Ok(Vec::new());
        }
        if backend.capabilities().is_host || backend.is_recording() || checks.len() > MOST_UNREAD {
            return Verdict::apart(checks, backend);
        }
        self.with(|state| {
            let (buffer, first) = match state.free.take().filter(|(_, first)| first + checks.len() <= MOST_UNREAD) {
                Some(free) => free,
                None => (Arc::new(backend.allocate(MOST_UNREAD * ALIGNMENT)?), 0),
            };
            Ok(Verdict::in_row(checks, &state.free.insert((buffer, first + checks.len())).0, first))
        })
    }

    /// Takes the verdicts of a run. The CPU's are read at once. Those of recorded work are dropped, as it has not run.
    ///
    /// # Safety
    /// As for [`Verdict::read_all`].
    pub(super) unsafe fn add(&self, verdicts: Vec<Verdict>, backend: &dyn Backend) -> Result<()> {
        if backend.capabilities().is_host {
            // SAFETY: the caller's promise.
            return unsafe { Verdict::read_all(&verdicts, backend) };
        }
        if verdicts.is_empty() || backend.is_recording() {
            return Ok(());
        }
        let fence = backend.marker()?;
        self.with(|state| {
            state.unread.extend(verdicts);
            state.fence = fence;
        });
        Ok(())
    }

    /// Waits for the runs that have verdicts, and reports the first position that was out of range. Each is reported once.
    pub fn read(&self, backend: &dyn Backend) -> Result<()> {
        if self.with(|state| state.unread.is_empty()) || backend.is_recording() {
            return Ok(());
        }
        // SAFETY: `add` was promised that of each.
        unsafe { Verdict::read_all(&self.with(|state| std::mem::take(&mut state.unread)), backend) }
    }

    /// [`Verdicts::read`], if those runs have ended or are many.
    pub(super) fn poll(&self, backend: &dyn Backend) -> Result<()> {
        let (count, fence) = self.with(|state| (state.unread.len(), state.fence.clone()));
        if count == 0 || backend.is_recording() {
            return Ok(());
        }
        let is_due = count >= MOST_UNREAD || fence.map_or(Ok(true), |fence| fence.is_done())?;
        if is_due { self.read(backend) } else { Ok(()) }
    }
}
