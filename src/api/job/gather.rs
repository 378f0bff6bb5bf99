//! A run whose slices the host merges: it lends the operands to each device, and keeps the checkpoint.

use std::ops::Range;
use std::path::Path;

use super::checkpoint::{Checkpoint, State};
use crate::api::binding::Bindings;
use crate::api::contract::copy_of;
use crate::api::operand::Source;
use crate::api::{Device, Operand, Plan, Tensor, View};
use crate::backend::Binding;
use crate::error::Result;
use crate::plan::job::{Crew, Observer, Seat, Stretch, Total};
use crate::spec::TensorDesc;

/// What to run, and where. The contraction has terms to compute.
pub(super) struct Gathering<'a> {
    pub plan: &'a Plan,
    pub inputs: &'a [&'a dyn Operand],
    /// With none, the plan's own.
    pub devices: &'a [Device],
    pub checkpoint: Option<&'a Path>,
    /// Takes the slices that are done, and all.
    pub progress: Option<&'a mut dyn FnMut(u64, u64) -> Result<()>>,
}

struct Scribe<'a> {
    state: State,
    checkpoint: Option<Checkpoint>,
    progress: Option<&'a mut dyn FnMut(u64, u64) -> Result<()>>,
}

impl Observer for Scribe<'_> {
    fn progress(&mut self, done: u64, total: u64) -> Result<()> {
        self.progress.as_mut().map_or(Ok(()), |progress| progress(done, total))
    }

    fn reached(&mut self, chunks: u64, total: &Total, last: bool) -> Result<()> {
        self.state.done = chunks;
        let due = self.checkpoint.as_mut().filter(|checkpoint| last || checkpoint.is_due());
        due.map_or(Ok(()), |checkpoint| checkpoint.save(&self.state, Some(total)))
    }
}

/// A row-major copy of `operand` on `device`.
fn copy(operand: &View<'_>, device: &Device) -> Result<Tensor> {
    let desc = &operand.window.desc;
    if desc.is_row_major() && !desc.is_conjugated() { operand.to(device) } else { copy_of(operand)?.to(device) }
}

impl Gathering<'_> {
    /// What `slices` make, or all of them, in the memory that `total` gives for `desc` once all is checked. `held` bytes
    /// of the memory limit are taken already.
    pub fn run(
        self,
        slices: Option<Range<u64>>,
        (desc, held): (&TensorDesc, usize),
        total: impl FnOnce(&TensorDesc) -> Result<Total>,
    ) -> Result<Total> {
        let Gathering { plan, inputs, progress, .. } = self;
        plan.bind(inputs, &mut Bindings::new())?;
        let operands = inputs.iter().copied().chain(plan.constants().iter().map(|tensor| tensor as &dyn Operand));
        let operands: Vec<View<'_>> = operands.map(|operand| Ok(View::of(&operand.lend()?))).collect::<Result<_>>()?;
        let checkpoint = self.checkpoint.map(|file| Checkpoint::new(file, &plan.inner, &operands, slices.clone()));
        let mut checkpoint = checkpoint.transpose()?;
        let stored = checkpoint.as_mut().map(|file| file.load(desc.len() * desc.dtype().size())).transpose()?.flatten();

        let is_direct = self.devices.is_empty() && checkpoint.is_none();
        let devices = if self.devices.is_empty() { std::slice::from_ref(&plan.device) } else { self.devices };
        let has_copies = |device: &Device| device.check_reaches(&plan.device).is_err();
        let seats: Vec<_> =
            devices.iter().map(|it| Seat { backend: it.backend(), has_copies: has_copies(it) }).collect();
        let mut order = stored.as_ref().map_or_else(|| plan.compiled_order(), |state| state.order.clone());
        // Slices that a checkpoint or the caller has numbered stay as they are.
        let crew = Crew::hire(&plan.inner, &order.tree, &seats, stored.is_none() && slices.is_none(), held)?;
        order.tree.clone_from(&crew.tree);

        let renumbered = slices.is_some() && crew.slices() != plan.slices();
        let (slices, is_new) = (slices.unwrap_or(0..crew.slices()), stored.is_none());
        let count = slices.end - slices.start;
        let state = stored.unwrap_or(State { order, chunks: if is_direct { 1 } else { crew.chunks(count) }, done: 0 });
        if let Some(checkpoint) = &mut checkpoint {
            if renumbered || state.chunks > count {
                return Err(checkpoint.refuse("its slices are not those of this run"));
            }
            // An unwritable file shows itself now, and not after hours.
            is_new.then(|| checkpoint.save(&state, None)).transpose()?;
        }
        let mut total = total(desc)?;
        total.clear(plan.inner.spec.reducer, plan.inner.options.rescale)?;
        checkpoint.as_mut().map(|checkpoint| checkpoint.restore(&mut total)).transpose()?;

        let lend = |seat: usize, work: &mut dyn FnMut(&[Binding<'_>]) -> Result<()>| {
            let wanted = operands.iter().filter(|_| has_copies(&devices[seat]));
            let copies = wanted.map(|operand| copy(operand, &devices[seat])).collect::<Result<Vec<Tensor>>>()?;
            let originals = operands.iter().filter(|_| copies.is_empty()).map(Source::lend);
            let loans = copies.iter().map(Source::lend).chain(originals);
            work(&loans.map(|loan| Ok(loan?.binding)).collect::<Result<Vec<_>>>()?)
        };
        let (stretch, threaded) =
            (Stretch { slices, chunks: state.chunks, done: state.done }, !is_direct || progress.is_some());
        // SAFETY: the operands were checked against the plan and are borrowed, and a seat that has copies gets them.
        unsafe { crew.run(stretch, &mut total, &lend, &mut Scribe { state, checkpoint, progress }, threaded) }?;
        Ok(total)
    }
}
