//! One device's share of a job: it takes pieces of the slices, and sums each into a block on the host.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Pacer;
use super::sum::Sum;
use crate::api::operand::Source;
use crate::api::{Device, Tensor, View, contract};
use crate::backend::{Binding, Memory};
use crate::error::{Error, Result};
use crate::order::Tree;
use crate::plan::{Block, Blockwise, Budget, Compiled, Run};
use crate::program::Ending;
use crate::spec::TensorDesc;
use crate::types::Reducer;

/// What the devices and the host share. The slices form even chunks, at whose ends a checkpoint can be saved. A device
/// takes a *piece* at a time: the slices of one chunk that add to one block of the result.
pub(super) struct Queue {
    pub slices: Range<u64>,
    pub chunks: u64,
    /// The first slice that no device has taken.
    next: AtomicU64,
    /// The slices that are finished.
    pub done: AtomicU64,
    pub stop: AtomicBool,
}

/// Consecutive slices, and their sum.
pub(super) struct Piece {
    pub slices: Range<u64>,
    pub block: Block,
    pub sum: Sum,
}

impl Queue {
    /// A queue whose first `done` chunks are finished.
    pub fn new(slices: Range<u64>, chunks: u64, done: u64) -> Queue {
        let queue = Queue { slices, chunks, next: 0.into(), done: 0.into(), stop: false.into() };
        queue.next.store(queue.start(done), Relaxed);
        queue.done.store(queue.start(done) - queue.slices.start, Relaxed);
        queue
    }

    pub fn len(&self) -> u64 {
        self.slices.end - self.slices.start
    }

    /// The first slice of `chunk`.
    pub fn start(&self, chunk: u64) -> u64 {
        self.slices.start + (u128::from(self.len()) * u128::from(chunk) / u128::from(self.chunks)) as u64
    }

    /// The next piece's slices and block, unless none is left or the job has stopped.
    fn take(&self, plan: &Blockwise) -> Option<(Range<u64>, Block)> {
        loop {
            let start = self.next.load(Relaxed);
            if start >= self.slices.end || self.stop.load(Relaxed) {
                return None;
            }
            let scaled = u128::from(start - self.slices.start + 1) * u128::from(self.chunks);
            let (next_chunk, block) = (scaled.div_ceil(self.len().into()) as u64, plan.block_of(start));
            let end = self.start(next_chunk).min(block.end);
            if self.next.compare_exchange(start, end, Relaxed, Relaxed).is_ok() {
                return Some((start..end, block));
            }
        }
    }
}

/// One device's kernels and operands.
pub(super) struct Worker<'a> {
    device: Device,
    pub plan: Blockwise,
    /// Those of the caller.
    operands: &'a [View<'a>],
    reaches: bool,
}

impl<'a> Worker<'a> {
    /// The buffers that a worker on any device can do with: one for the piece in hand, one on a GPU to make it in, and
    /// one for a slice with an exponent of its own.
    pub fn budget(plan: &Compiled, held: usize) -> Budget {
        Budget { blocks: 2 + usize::from(plan.options.rescale), held }
    }

    /// Compiles `plan`, whose operands are on `home`, in the order `tree`. Nothing is allocated yet.
    pub fn new(
        (plan, home): (&Compiled, &Device),
        tree: &Tree,
        budget: Budget,
        operands: &'a [View<'a>],
        device: &Device,
    ) -> Result<Worker<'a>> {
        let (mut spec, reaches) = (plan.spec.clone(), device.check_reaches(home).is_ok());
        for factor in spec.inputs.iter_mut().filter(|_| !reaches) {
            factor.desc = TensorDesc::new(factor.desc.shape(), factor.desc.dtype())?;
        }
        let plan = Blockwise::new(&spec, tree, &plan.options, budget, device.backend())?;
        Ok(Worker { device: device.clone(), plan, operands, reaches })
    }

    /// How many of its pieces may exist at once, within the memory limit; at least one.
    pub fn most_pieces(&self) -> usize {
        let others = usize::from(!self.device.is_cpu()) + usize::from(self.plan.compiled.options.rescale);
        self.plan.room.saturating_sub(others).max(1)
    }

    /// Takes pieces until none is left. `deliver` takes each, and gives the buffer for the next.
    pub fn work(&self, queue: &Queue, deliver: &mut dyn FnMut(Piece) -> Result<Sum>) -> Result<()> {
        let Blockwise { compiled, block: desc, .. } = &self.plan;
        let copy = |operand: &View<'_>| match &operand.window.desc {
            desc if desc.is_row_major() && !desc.is_conjugated() => operand.to(&self.device),
            _ => contract("...", &[operand])?.to(&self.device),
        };
        let copies: Vec<Tensor> = self.operands.iter().filter(|_| !self.reaches).map(copy).collect::<Result<_>>()?;
        let views: Vec<View<'_>> = copies.iter().map(Tensor::view).collect();
        let views = if self.reaches { self.operands } else { &views };
        let inputs = views.iter().map(|view| Ok(view.lend()?.binding)).collect::<Result<Vec<_>>>()?;
        let mut maker = Maker {
            compiled,
            inputs: &inputs,
            // SAFETY: the originals were checked against the descriptors, and the copies are row-major as theirs say.
            run: unsafe { compiled.begin(&inputs) }?,
            on_device: (!self.device.is_cpu()).then(|| Tensor::uninitialised(desc, &self.device)).transpose()?,
            pacer: Pacer::new(compiled, &self.device),
            queue,
        };
        let mut term = compiled.options.rescale.then(|| Sum::new(desc)).transpose()?;
        let mut sum = Sum::new(desc)?;
        while let Some((slices, block)) = queue.take(&self.plan) {
            if let Some(term) = &mut term {
                sum.clear(Reducer::Sum, true);
                for slice in slices.clone() {
                    maker.make(slice..slice + 1, &block, term)?;
                    sum.merge(0, term, &block, Reducer::Sum);
                }
            } else {
                maker.make(slices.clone(), &block, &mut sum)?;
            }
            sum = deliver(Piece { slices, block, sum })?;
        }
        Ok(())
    }
}

/// A worker's run, once it has begun.
struct Maker<'a> {
    compiled: &'a Compiled,
    inputs: &'a [Binding<'a>],
    run: Option<Run<'a>>,
    /// A full block, unless the device writes to the host.
    on_device: Option<Tensor>,
    pacer: Pacer<'a>,
    queue: &'a Queue,
}

impl Maker<'_> {
    /// Writes the sum of `slices`, which all belong to `block`, to `sum`, which has room for a full one.
    fn make(&mut self, slices: Range<u64>, block: &Block, sum: &mut Sum) -> Result<()> {
        let Maker { compiled, inputs, run, on_device, pacer, queue } = self;
        let memory: Memory<'_> = match on_device {
            Some(tensor) => tensor.storage.buffer.memory(),
            None => sum.memory(),
        };
        // The run moves its output to the block's corner, which is to be the start of the buffer.
        let output = Binding { memory, offset: block.offset(&block.strides).wrapping_neg() };
        let mut after = || {
            pacer.settle(false)?;
            queue.done.fetch_add(1, Relaxed);
            if queue.stop.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
        };
        let ending = (Ending::Store, &[][..]);
        // SAFETY: the inputs fit the plan, and the slices exist. They write one block, with the strides of the buffer.
        let scale = unsafe {
            match run {
                None => compiled.run_watched(&[inputs, &[output][..]].concat(), ending, &mut after).map(|()| None)?,
                Some(run) => run.slices(slices, output, ending, &mut after).and_then(|()| run.scale())?,
            }
        };
        if let Some(tensor) = on_device {
            sum.fill(|bytes| tensor.download_into(0, bytes))?;
        }
        scale.into_iter().for_each(|scale| sum.rescale(block, scale));
        Ok(())
    }
}
