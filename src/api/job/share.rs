//! Slices in fixed pieces, which devices take as they become free and the host adds in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use super::checkpoint::{Checkpoint, State};
use super::sum::Sum;
use super::worker::{Piece, Queue, Worker};
use super::{Job, Progress};
use crate::api::plan::Bindings;
use crate::api::{Operand, View};
use crate::error::{Error, Result};
use crate::plan::Budget;
use crate::spec::TensorDesc;
use crate::types::Reducer;

/// A run has at most this many chunks, and fewer if a block for each would make more bytes than the next figure.
const MOST_CHUNKS: u64 = 4096;
const PIECES_BYTES: u64 = 1 << 30;
/// The host merges chunks one after another, and a log-sum-exp that is merged so soon stops growing.
const MOST_LOG_CHUNKS: u64 = 64;
/// The watcher is called at least this often.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// A piece and the number of the worker that made it, or why a worker gave up.
type Delivery = Result<(Piece, usize)>;

/// The sum so far.
struct Ledger {
    total: Sum,
    reducer: Reducer,
    state: State,
    /// The first slice that is not in the total.
    next: u64,
    checkpoint: Option<Checkpoint>,
}

impl Ledger {
    /// Adds the piece that comes next, and gives back its buffer.
    fn add(&mut self, Piece { slices, block, sum }: Piece, queue: &Queue) -> Result<Sum> {
        self.total.merge(block.offset(self.total.strides()), &sum, &block, self.reducer);
        self.next = slices.end;
        self.state.done += u64::from(self.next == queue.start(self.state.done + 1));
        if self.checkpoint.as_ref().is_some_and(Checkpoint::is_due) {
            self.save(queue)?;
        }
        Ok(sum)
    }

    /// Saves the checkpoint, unless a chunk is only partly in the total.
    fn save(&mut self, queue: &Queue) -> Result<()> {
        let checkpoint = self.checkpoint.as_mut().filter(|_| self.next == queue.start(self.state.done));
        checkpoint.map_or(Ok(()), |checkpoint| checkpoint.save(&self.state, Some(&self.total)))
    }
}

impl Job<'_> {
    /// The sum of `slices`, or of all of them, in the memory that `total` gives once all is checked. `held` bytes of
    /// the memory limit are taken already. The contraction has terms to compute.
    pub(super) fn gather(
        &mut self,
        slices: Option<Range<u64>>,
        held: usize,
        total: impl FnOnce(&TensorDesc) -> Result<Sum>,
    ) -> Result<Sum> {
        let (plan, compiled, desc) = (self.plan, &*self.plan.compiled, self.plan.sum_desc()?);
        plan.bind(&self.inputs, &mut Bindings::new())?;
        let constants = plan.constants.iter().flat_map(|constants| &constants.tensors).map(|c| c as &dyn Operand);
        let operands = self.inputs.iter().copied().chain(constants).map(|operand| Ok(operand.lend()?.view()));
        let operands: Vec<View<'_>> = operands.collect::<Result<_>>()?;

        let checkpoint =
            self.checkpoint.as_ref().map(|file| Checkpoint::new(file, compiled, &operands, slices.clone()));
        let mut checkpoint = checkpoint.transpose()?;
        let stored = checkpoint.as_mut().map(|file| file.load(desc.len() * desc.dtype().size())).transpose()?.flatten();
        let mut order = stored.as_ref().map_or_else(|| plan.compiled_order(), |state| state.order.clone());
        let devices = if self.devices.is_empty() { std::slice::from_ref(&plan.device) } else { &self.devices };
        let hire = |budget: Budget| {
            let mut tree = order.tree.clone();
            // Slices that a checkpoint or the caller has numbered stay as they are.
            for device in devices.iter().filter(|_| stored.is_none() && slices.is_none() && budget.blocks > 0) {
                tree = budget.fit(compiled, tree, device.backend())?;
            }
            let worker = |device| Worker::new((compiled, &plan.device), &tree, budget, &operands, device);
            let workers: Vec<Worker<'_>> = devices.iter().map(worker).collect::<Result<_>>()?;
            Ok((tree, workers))
        };
        // Copies and parts of the result are kept within the limit where they can be, but never refused for it.
        let mut hired = hire(Worker::budget(compiled, held));
        for budget in [Worker::budget(compiled, 0), Budget::NONE] {
            if matches!(hired, Err(Error::MemoryLimit { .. })) {
                hired = hire(budget);
            }
        }
        let workers;
        (order.tree, workers) = hired?;

        let (count, block) = (workers[0].plan.compiled.slices(), &workers[0].plan.block);
        let (renumbered, slices) = (slices.is_some() && count != plan.slices(), slices.unwrap_or(0..count));
        let most = if compiled.spec.reducer == Reducer::LogSumExp { MOST_LOG_CHUNKS } else { MOST_CHUNKS };
        let affordable = (PIECES_BYTES / (block.len() * block.dtype().size()) as u64).clamp(8, most);
        let blocks = count / workers[0].plan.block_of(0).end;
        let wanted = if self.is_direct() { 1 } else { affordable.max(blocks).min(slices.end - slices.start) };
        let is_new = stored.is_none();
        let state = stored.unwrap_or(State { order, chunks: wanted, done: 0 });
        if let Some(checkpoint) = &mut checkpoint {
            if renumbered || state.chunks > slices.end - slices.start {
                return Err(checkpoint.refuse("its slices are not those of this run"));
            }
            // An unwritable file shows itself now, and not after hours.
            is_new.then(|| checkpoint.save(&state, None)).transpose()?;
        }

        let (queue, reducer) = (Queue::new(slices, state.chunks, state.done), compiled.spec.reducer);
        let mut total = total(&desc)?;
        total.clear(reducer, compiled.options.rescale);
        checkpoint.as_mut().map(|checkpoint| checkpoint.restore(&mut total)).transpose()?;
        let mut ledger = Ledger { total, reducer, next: queue.start(state.done), state, checkpoint };
        let outcome = if self.is_direct() && self.watcher.is_none() {
            workers[0].work(&queue, &mut |piece| ledger.add(piece, &queue))
        } else {
            self.share(&workers, &queue, &mut ledger)
        };
        outcome.and(ledger.save(&queue)).map(|()| ledger.total)
    }

    /// Runs each worker on a thread of its own.
    fn share(&mut self, workers: &[Worker<'_>], queue: &Queue, ledger: &mut Ledger) -> Result<()> {
        thread::scope(|scope| {
            // The host's ends of the channels are dropped first, also in a panic, which frees any waiting worker.
            let ((sender, receiver), mut returns) = (mpsc::sync_channel(0), Vec::new());
            let started = workers.iter().enumerate().try_for_each(|(number, worker)| {
                let (sender, (give_back, returned)) = (sender.clone(), mpsc::channel());
                returns.push(give_back);
                let serve = move || serve(worker, number, queue, &sender, &returned);
                thread::Builder::new().spawn_scoped(scope, serve).map(drop)
            });
            drop(sender);
            let started = started.map_err(|error| Error::Launch { device: "cpu".into(), log: error.to_string() });
            let outcome = started.and_then(|()| self.collect(queue, &receiver, &returns, ledger));
            queue.stop.store(true, Relaxed);
            outcome
        })
    }

    /// Adds the pieces in order as they arrive, until all have.
    fn collect(
        &mut self,
        queue: &Queue,
        receiver: &Receiver<Delivery>,
        returns: &[Sender<Sum>],
        ledger: &mut Ledger,
    ) -> Result<()> {
        let (mut early, total) = (BTreeMap::new(), queue.len());
        self.report(Progress { done: ledger.next - queue.slices.start, total })?;
        while ledger.next < queue.slices.end {
            match receiver.recv_timeout(HEARTBEAT) {
                Ok(delivery) => early.extend([delivery.map(|(piece, worker)| (piece.slices.start, (piece, worker)))?]),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(Error::Cancelled),
            }
            while let Some((piece, worker)) = early.remove(&ledger.next) {
                returns[worker].send(ledger.add(piece, queue)?).ok();
            }
            self.report(Progress { done: queue.done.load(Relaxed), total })?;
        }
        Ok(())
    }
}

/// Delivers a worker's pieces. It waits for a buffer to come back once it has as many as the memory limit allows, and
/// only then takes the next piece; so the piece that the host waits for is always being made.
fn serve(worker: &Worker<'_>, number: usize, queue: &Queue, sender: &SyncSender<Delivery>, returned: &Receiver<Sum>) {
    let mut spare = worker.most_pieces() - 1;
    let mut deliver = |piece| {
        sender.send(Ok((piece, number))).map_err(|_| Error::Cancelled)?;
        match returned.try_recv() {
            Ok(sum) => Ok(sum),
            Err(_) if spare == 0 => returned.recv().map_err(|_| Error::Cancelled),
            Err(_) => {
                spare -= 1;
                Sum::new(&worker.plan.block)
            }
        }
    };
    // The host must hear of a panic too, or it and the other workers would wait for this one's piece.
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.work(queue, &mut deliver)));
    match outcome {
        Ok(outcome) => _ = outcome.map_err(|error| sender.send(Err(error)).is_ok()),
        Err(panic) => {
            sender.send(Err(Error::Cancelled)).ok();
            std::panic::resume_unwind(panic)
        }
    }
}
