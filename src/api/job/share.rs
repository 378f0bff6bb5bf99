//! Slices in fixed chunks, which devices take as they become free and the host adds in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::checkpoint::{Checkpoint, State};
use super::part::Part;
use super::{Job, Pacer, Progress};
use crate::api::operand::Source;
use crate::api::plan::Bindings;
use crate::api::{Device, Operand, Order, Tensor, contract};
use crate::backend::Binding;
use crate::error::{Error, Result};
use crate::plan::{Compiled, Given, Run};
use crate::program::Ending;
use crate::spec::TensorDesc;
use crate::types::Unary;

/// A run has at most this many chunks, and fewer if together their parts would have more bytes than the next figure.
const MOST_CHUNKS: u64 = 4096;
const PARTS_BYTES: u64 = 1 << 30;
/// The watcher is called at least this often.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// What the devices and the host share.
struct Queue {
    slices: Range<u64>,
    chunks: u64,
    /// The first chunk that no device has taken.
    next: AtomicU64,
    /// The slices that are finished.
    done: AtomicU64,
    stop: AtomicBool,
}

impl Queue {
    /// How many slices come before `chunk`.
    fn before(&self, chunk: u64) -> u64 {
        (u128::from(self.slices.end - self.slices.start) * u128::from(chunk) / u128::from(self.chunks)) as u64
    }
}

/// One device's kernels and operands.
struct Worker<'a> {
    device: Device,
    compiled: Arc<Compiled>,
    /// Empty if the device reaches the caller's own.
    copies: Vec<Tensor>,
    originals: &'a [Binding<'a>],
}

// SAFETY: the bindings are of operands, which are only read, and which stay borrowed until the threads have ended.
unsafe impl Sync for Worker<'_> {}

impl Job<'_> {
    /// The sum of `slices`, or of all of them.
    pub(super) fn gather(&mut self, slices: Option<Range<u64>>) -> Result<Part> {
        let plan = self.plan;
        let mut bindings = Bindings::new();
        plan.bind(&self.inputs, &mut bindings)?;
        let constants = plan.constants.iter().flat_map(|constants| &constants.tensors);
        let operands: Vec<&dyn Operand> = self.inputs.iter().copied().chain(constants.map(|c| c as _)).collect();
        let desc = TensorDesc::new(plan.compiled.spec.output.desc.shape(), plan.compiled.spec.compute)?;

        let mut checkpoint = match &self.checkpoint {
            Some(file) => Some(Checkpoint::new(file, &plan.compiled, &operands, slices.clone())?),
            None => None,
        };
        let stored = checkpoint.as_ref().map(|checkpoint| checkpoint.load(&desc)).transpose()?.flatten();
        let order = stored.as_ref().map_or_else(|| plan.compiled_order(), |state| state.order.clone());
        let devices = if self.devices.is_empty() { std::slice::from_ref(&plan.device) } else { &self.devices };
        let worker = |device| self.worker(device, &order, &desc, &operands, &bindings);
        let workers: Vec<Worker> = devices.iter().map(worker).collect::<Result<_>>()?;

        let count = workers[0].compiled.slices();
        let (direct, whole) = (self.is_direct() && self.watcher.is_none(), slices.is_none());
        let slices = slices.unwrap_or(0..count);
        let affordable = (PARTS_BYTES / (desc.len() * desc.dtype().size()).max(1) as u64).clamp(8, MOST_CHUNKS);
        let chunks = if self.is_direct() { 1 } else { affordable.min(slices.end - slices.start) };
        let mut state = stored.unwrap_or(State { order, chunks, done: 0, total: None });
        if let Some(checkpoint) = &mut checkpoint {
            if (!whole && count != plan.slices()) || state.chunks > slices.end - slices.start {
                return Err(checkpoint.refuse("its slices are not those of this run"));
            }
            // An unwritable file shows itself now, and not after hours.
            checkpoint.save(&state)?;
        }
        let (next, done, stop) = (AtomicU64::new(state.done), AtomicU64::new(0), AtomicBool::new(false));
        let queue = Queue { slices, chunks: state.chunks, next, done, stop };
        queue.done.store(queue.before(state.done), Relaxed);
        if direct {
            workers[0].work(&queue, &mut |_, part| state.total = Some(part))?;
            return state.total.ok_or(Error::Cancelled);
        }

        let outcome = std::thread::scope(|scope| {
            // The receiver is dropped first, also in a panic, which frees any device that is waiting to deliver.
            let (sender, receiver) = mpsc::sync_channel(0);
            for worker in &workers {
                let (sender, queue) = (sender.clone(), &queue);
                scope.spawn(move || {
                    let mut deliver =
                        |chunk, part| _ = queue.stop.fetch_or(sender.send(Ok((chunk, part))).is_err(), Relaxed);
                    if let Err(error) = worker.work(queue, &mut deliver) {
                        sender.send(Err(error)).ok();
                    }
                });
            }
            drop(sender);
            let outcome = self.collect(&queue, &receiver, &mut state, checkpoint.as_mut());
            queue.stop.store(true, Relaxed);
            outcome
        });
        let saved = checkpoint.map_or(Ok(()), |mut checkpoint| checkpoint.save(&state));
        outcome.and(saved).and(state.total.ok_or(Error::Cancelled))
    }

    fn worker<'a>(
        &self,
        device: &Device,
        order: &Order,
        part: &TensorDesc,
        operands: &[&dyn Operand],
        originals: &'a [Binding<'a>],
    ) -> Result<Worker<'a>> {
        let own = &self.plan.compiled;
        let mut spec = own.spec.clone();
        (spec.output.desc, spec.output.unary) = (part.clone(), Unary::Identity);
        let reaches = device.check_reaches(&self.plan.device).is_ok();
        for factor in spec.inputs.iter_mut().filter(|_| !reaches) {
            factor.desc = TensorDesc::new(factor.desc.shape(), factor.desc.dtype())?;
        }
        let compiled = if *device == self.plan.device && spec == own.spec && order.tree == own.tree {
            Arc::clone(own)
        } else {
            let options = own.options.with_given(Given::Exactly(order.tree.clone()));
            Arc::new(Compiled::new(spec, &options, device.backend())?)
        };
        let copies = operands.iter().filter(|_| !reaches).map(|&operand| contract("...", &[operand])?.to(device));
        Ok(Worker { device: device.clone(), compiled, copies: copies.collect::<Result<_>>()?, originals })
    }

    /// Adds the chunks in order as they arrive, until all have.
    fn collect(
        &mut self,
        queue: &Queue,
        receiver: &Receiver<Result<(u64, Part)>>,
        state: &mut State,
        mut checkpoint: Option<&mut Checkpoint>,
    ) -> Result<()> {
        let (mut early, total) = (BTreeMap::new(), queue.before(queue.chunks));
        self.report(Progress { done: queue.before(state.done), total })?;
        while state.done < queue.chunks {
            match receiver.recv_timeout(HEARTBEAT) {
                Ok(delivery) => early.extend([delivery?]),
                Err(RecvTimeoutError::Timeout) => {}
                // A thread panicked, and the scope passes that on.
                Err(RecvTimeoutError::Disconnected) => return Err(Error::Cancelled),
            }
            while let Some(part) = early.remove(&state.done) {
                // Should the sum fail, the state that is left is the empty one, which is still true.
                let done = std::mem::take(&mut state.done);
                state.total = Some(part.added_to(state.total.take(), self.plan.compiled.spec.reducer)?);
                state.done = done + 1;
                if let Some(checkpoint) = checkpoint.as_mut().filter(|checkpoint| checkpoint.is_due()) {
                    checkpoint.save(state)?;
                }
            }
            self.report(Progress { done: queue.done.load(Relaxed), total })?;
        }
        Ok(())
    }
}

impl Worker<'_> {
    /// Takes chunks until none is left.
    fn work(&self, queue: &Queue, deliver: &mut dyn FnMut(u64, Part)) -> Result<()> {
        let copies = self.copies.iter().map(|copy| Ok(copy.lend()?.binding)).collect::<Result<Vec<_>>>()?;
        let inputs = if copies.is_empty() { self.originals } else { &copies };
        // SAFETY: the originals were checked against the descriptors, and the copies are row-major as theirs say.
        let mut run = unsafe { self.compiled.begin(inputs) }?;
        let mut pacer = Pacer::new(&self.compiled, &self.device);
        let mut after = || {
            pacer.settle(false)?;
            queue.done.fetch_add(1, Relaxed);
            if queue.stop.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
        };
        loop {
            let chunk = queue.next.fetch_add(1, Relaxed);
            if chunk >= queue.chunks || queue.stop.load(Relaxed) {
                return Ok(());
            }
            let slices = queue.slices.start + queue.before(chunk)..queue.slices.start + queue.before(chunk + 1);
            // Each rescaled slice has an exponent of its own.
            let step = if self.compiled.options.rescale { 1 } else { slices.end - slices.start };
            let mut sum = None;
            for start in (slices.start..slices.end).step_by(usize::try_from(step).unwrap_or(usize::MAX)) {
                let part = self.part(inputs, run.as_mut(), start..start + step, &mut after)?;
                sum = Some(part.added_to(sum, self.compiled.spec.reducer)?);
            }
            sum.into_iter().for_each(|sum| deliver(chunk, sum));
        }
    }

    fn part(
        &self,
        inputs: &[Binding<'_>],
        run: Option<&mut Run<'_>>,
        slices: Range<u64>,
        after: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Part> {
        let tensor = Tensor::uninitialised(&self.compiled.spec.output.desc, &self.device)?;
        let (output, ending) = (tensor.lend()?.binding, (Ending::Store, &[][..]));
        // SAFETY: the inputs fit the plan, the output is new and made from its descriptor, and the slices exist.
        let scale = unsafe {
            match run {
                None => self.compiled.run_watched(&[inputs, &[output]].concat(), ending, after).map(|()| None)?,
                Some(run) => {
                    run.clear(output)?;
                    run.slices(slices, output, ending, after)?;
                    run.scale()?
                }
            }
        };
        let tensor = if self.device.is_cpu() { tensor } else { tensor.to(Device::host())? };
        match scale {
            Some(scale) => Part { tensor, exponent: scale.exponent }.normalised(scale.fraction),
            None => Ok(Part { tensor, exponent: 0 }),
        }
    }
}
