//! Long runs: progress, cancellation, ranges of slices, several devices and checkpoints.

mod checkpoint;
mod digest;
mod share;
mod sum;
mod worker;

use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::ptr::NonNull;

use self::sum::Sum;
use super::operand::Source;
use super::plan::{Bindings, bind_output};
use super::{Device, Einsum, Operand, Output, Plan, Tensor};
use crate::backend::{Binding, Memory};
use crate::error::{Error, Result};
use crate::plan::{Compiled, Given};
use crate::program::Ending;
use crate::spec::TensorDesc;
use crate::types::Unary;

/// How far a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The slices that are finished, with those that a checkpoint held.
    pub done: u64,
    /// The slices of the whole run.
    pub total: u64,
}

type Watcher<'a> = Box<dyn FnMut(Progress) -> ControlFlow<()> + 'a>;

/// One run of a plan, with the options that long runs need. [`Plan::job`] makes one.
///
/// ```
/// use std::ops::ControlFlow;
/// use einfold::{Device, Einsum, Tensor};
/// let x = Tensor::from_vec((1..=8).collect(), &[8])?;
/// let plan = Einsum::parse("i,i")?.min_slices(4).plan(&[x.desc(), x.desc()], &Device::cpu())?;
/// let whole = plan.job(&[&x, &x]).progress(|at| { println!("{at:?}"); ControlFlow::Continue(()) }).run()?;
/// let [low, high] = [0..1, 1..4].map(|slices| plan.job(&[&x, &x]).run_slices(slices));
/// assert_eq!(low?.to_vec::<i32>()?[0] + high?.to_vec::<i32>()?[0], whole.to_vec::<i32>()?[0]);
/// # Ok::<(), einfold::Error>(())
/// ```
#[must_use]
pub struct Job<'a> {
    plan: &'a Plan,
    inputs: Vec<&'a dyn Operand>,
    devices: Vec<Device>,
    checkpoint: Option<PathBuf>,
    watcher: Option<Watcher<'a>>,
}

impl Plan {
    /// A run on `inputs` that can report progress, be cancelled, use several devices, or keep a checkpoint.
    pub fn job<'a>(&'a self, inputs: &[&'a dyn Operand]) -> Job<'a> {
        Job { plan: self, inputs: inputs.to_vec(), devices: Vec::new(), checkpoint: None, watcher: None }
    }

    /// The descriptor of a sum of slices.
    fn sum_desc(&self) -> Result<TensorDesc> {
        TensorDesc::new(self.compiled.spec.output.desc.shape(), self.compiled.spec.compute)
    }

    /// The same slices, compiled to write a plain sum of this descriptor.
    fn writing(&self, desc: &TensorDesc) -> Result<Compiled> {
        let Compiled { spec, tree, options, .. } = &*self.compiled;
        let mut spec = spec.clone();
        (spec.output.desc, spec.output.unary) = (desc.clone(), Unary::Identity);
        Compiled::new(spec, &options.with_given(Given::Exactly(tree.clone())), self.device.backend())
    }
}

impl<'a> Job<'a> {
    /// Calls `watcher` on the calling thread as slices finish. If it breaks, the run stops after the slices that are
    /// under way, with [`Error::Cancelled`].
    pub fn progress(mut self, watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a) -> Job<'a> {
        self.watcher = Some(Box::new(watcher));
        self
    }

    /// Shares the slices among these devices, in place of the plan's own. Each gets a copy of the operands and takes
    /// chunks of slices at its own pace; the chunks are fixed, and the host adds them in a fixed order. The memory limit
    /// holds on each device for its intermediates. The run slices further if that makes its parts of the result fit too.
    pub fn devices(mut self, devices: &[Device]) -> Job<'a> {
        self.devices = devices.to_vec();
        self
    }

    /// Keeps the order and the sum so far in this file. If the file exists, the run goes on from there, in the stored
    /// order, and gives the result that one unbroken run would have. The file stays when the run ends.
    pub fn checkpoint(mut self, file: impl Into<PathBuf>) -> Job<'a> {
        self.checkpoint = Some(file.into());
        self
    }

    /// As [`Plan::run`].
    ///
    /// # Errors
    /// Those of [`Plan::run`]; [`Error::Cancelled`]; [`Error::MemoryLimit`] if one of the devices is too small;
    /// [`Error::Checkpoint`] if the file is damaged or belongs to other operands; and [`Error::Io`].
    pub fn run(mut self) -> Result<Tensor> {
        let Plan { compiled, device, .. } = self.plan;
        self.plan.bind(&self.inputs, &mut Bindings::new())?;
        let desc = self.plan.fresh_desc()?;
        compiled.check_not_rescaled()?;
        if self.is_shared() && self.sum_is_result()? {
            return self.gather(None, 0, Sum::new)?.into_tensor(device);
        }
        let mut result = Tensor::uninitialised(desc, device)?;
        self.run_into(&mut result).map(|()| result)
    }

    /// As [`Plan::run_into`]. After a cancellation, the output's elements are unspecified.
    ///
    /// # Errors
    /// Those of [`Job::run`] and [`Plan::run_into`].
    pub fn run_into(mut self, output: &mut dyn Output) -> Result<()> {
        let Plan { compiled, device, .. } = self.plan;
        let mut bindings = Bindings::new();
        self.plan.bind(&self.inputs, &mut bindings)?;
        let (output, shared) = output.lend_mut()?;
        bind_output(&compiled.spec.output.desc, device, &output, shared, &mut bindings)?;
        compiled.check_not_rescaled()?;
        // SAFETY: every argument was checked against its descriptor and the device, and the output is exclusive.
        unsafe {
            if self.is_shared() {
                return self.gather_into(output.binding);
            }
            self.watched(compiled.slices(), |after| compiled.run_watched(&bindings, (Ending::Store, &[]), after))
        }
    }

    /// Calls `run`, which calls its argument after each of `total` slices on the plan's own device.
    fn watched(&mut self, total: u64, run: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<()>) -> Result<()> {
        let Plan { compiled, device, .. } = self.plan;
        let (mut done, mut pacer) = (0, Pacer::new(compiled, device));
        self.report(Progress { done, total })?;
        run(&mut || {
            done += 1;
            let finished = self.watcher.is_some() && pacer.settle(done == total)?;
            if finished { self.report(Progress { done, total }) } else { Ok(()) }
        })
    }

    /// Adds up all the slices on the host, and writes their sum to `output`.
    ///
    /// # Safety
    /// `output` is on the plan's device, matches its descriptor, and nothing else uses it.
    unsafe fn gather_into(&mut self, output: Binding<'_>) -> Result<()> {
        let (Plan { compiled, device, .. }, desc) = (self.plan, self.plan.sum_desc()?);
        if let (Memory::Host(base), true) = (output.memory, self.sum_is_result()?)
            && let Some(origin) = NonNull::new(base.wrapping_add(output.offset * desc.dtype().size()))
        {
            // SAFETY: the caller's promises, and the output has the sum's descriptor.
            return self.gather(None, 0, |desc| Ok(unsafe { Sum::over(origin, desc) })).map(drop);
        }
        // The sum is a second copy of the result on its device, so room is left for it on the host, where it is made.
        let bytes = desc.len() * desc.dtype().size();
        let (mut spec, result) = (Einsum::parse("...")?.bind(&[desc])?, &compiled.spec.output);
        (spec.output.desc, spec.output.unary) = (result.desc.clone(), result.unary);
        let store = Compiled::new(spec, &Default::default(), device.backend())?;
        let needed = bytes.saturating_add(store.peak());
        let sum = self.gather(None, if device.is_cpu() { needed } else { 0 }, Sum::new)?.into_tensor(device)?;
        // SAFETY: the copy was planned for the sum, and the caller promises the rest.
        unsafe { store.run(&[sum.lend()?.binding, output], Ending::Store, &[]) }
    }

    /// Whether the sum of all slices needs no conversion to be the result.
    fn sum_is_result(&self) -> Result<bool> {
        let result = &self.plan.compiled.spec.output;
        Ok(result.unary == Unary::Identity && result.desc.matches(&self.plan.sum_desc()?))
    }

    /// The part of the result that these slices make, out of the [`Plan::slices`] in all. The parts of ranges that
    /// cover all slices add up to the result. A part is row-major, and f32 where the result is f16 or bf16.
    ///
    /// # Errors
    /// Those of [`Job::run`], and [`Error::Descriptor`] if the range is empty or runs past the last slice.
    pub fn run_slices(mut self, slices: Range<u64>) -> Result<Tensor> {
        if slices.is_empty() || slices.end > self.plan.slices() {
            return Err(Error::descriptor(format!("{slices:?} is not a range of the {} slices", self.plan.slices())));
        }
        self.plan.compiled.check_not_rescaled()?;
        if self.is_shared() {
            return self.gather(Some(slices), 0, Sum::new)?.into_tensor(&self.plan.device);
        }
        self.part(slices)
    }

    /// The sum of `slices`, made where it stays: on the plan's own device.
    fn part(&mut self, slices: Range<u64>) -> Result<Tensor> {
        let (plan, desc, mut inputs) = (self.plan, self.plan.sum_desc()?, Bindings::new());
        plan.bind(&self.inputs, &mut inputs)?;
        let other = (!self.sum_is_result()?).then(|| plan.writing(&desc)).transpose()?;
        let (compiled, part) = (other.as_ref().unwrap_or(&plan.compiled), Tensor::uninitialised(&desc, &plan.device)?);
        let (output, ending) = (part.lend()?.binding, (Ending::Store, &[][..]));
        // SAFETY: the inputs were checked, the output is new and has the descriptor that was compiled for, and the
        // slices exist.
        self.watched(slices.end - slices.start, |after| unsafe {
            let Some(mut run) = compiled.begin(&inputs)? else {
                return compiled.run_watched(&[&inputs[..], &[output]].concat(), ending, after);
            };
            run.clear(output)?;
            run.slices(slices, output, ending, after)
        })?;
        Ok(part)
    }

    /// The result as a mantissa and a power of two, for a plan made with [`Einsum::rescale`].
    /// The mantissa is row-major, f32 where the result would be f16 or bf16, and has its largest part in 1 to 2.
    ///
    /// ```
    /// use einfold::{Device, Einsum, Tensor};
    /// let x = Tensor::from_vec(vec![2f32.powi(100); 3], &[3])?;
    /// let plan = Einsum::parse("i,i,i->")?.rescale(true).plan(&[x.desc(), x.desc(), x.desc()], &Device::cpu())?;
    /// let (mantissa, exponent) = plan.job(&[&x, &x, &x]).run_rescaled()?;
    /// assert_eq!((mantissa.to_vec::<f32>()?[0], exponent), (1.5, 301));
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Job::run`], and [`Error::Descriptor`] if the plan does not rescale.
    pub fn run_rescaled(mut self) -> Result<(Tensor, i64)> {
        if !self.plan.compiled.options.rescale {
            return Err(Error::descriptor("the plan does not rescale; make it with `Einsum::rescale`"));
        }
        if self.plan.compiled.spec.is_empty() {
            return Ok((self.part(0..1)?, 0));
        }
        let mut sum = self.gather(None, 0, Sum::new)?;
        sum.normalise();
        let exponent = sum.exponent;
        Ok((sum.into_tensor(&self.plan.device)?, exponent))
    }

    fn is_direct(&self) -> bool {
        self.devices.is_empty() && self.checkpoint.is_none()
    }

    /// Whether the host adds up the slices. With no terms there is nothing to share or to save.
    fn is_shared(&self) -> bool {
        !self.is_direct() && !self.plan.compiled.spec.is_empty()
    }

    fn report(&mut self, progress: Progress) -> Result<()> {
        match self.watcher.as_mut().map(|watcher| watcher(progress)) {
            Some(ControlFlow::Break(())) => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }
}

/// Waits for a device now and then, so that progress counts work that is done and not just queued.
struct Pacer<'a> {
    device: &'a Device,
    every: u64,
    queued: u64,
}

impl<'a> Pacer<'a> {
    /// The modelled seconds of work between waits.
    const QUEUE: f64 = 0.02;

    fn new(compiled: &Compiled, device: &'a Device) -> Self {
        let slices = Self::QUEUE * compiled.slices() as f64 / compiled.seconds();
        Pacer { device, every: if device.is_cpu() { 1 } else { (slices as u64).clamp(1, 1024) }, queued: 0 }
    }

    /// Counts a slice. Returns whether all that were counted are now finished.
    fn settle(&mut self, last: bool) -> Result<bool> {
        self.queued += 1;
        if self.queued < self.every && !last {
            return Ok(false);
        }
        self.queued = 0;
        self.device.synchronize().map(|()| true)
    }
}
