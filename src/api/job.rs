//! Long runs: progress, cancellation, ranges of slices, several devices and checkpoints.

mod checkpoint;
mod part;
mod share;

use std::ops::{ControlFlow, Range};
use std::path::PathBuf;

use self::part::Part;
use super::plan::{Bindings, bind_output};
use super::{Device, Operand, Output, Plan, Tensor};
use crate::error::{Error, Result};
use crate::plan::Compiled;
use crate::program::Ending;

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
}

impl<'a> Job<'a> {
    /// Calls `watcher` on the calling thread as slices finish. If it breaks, the run stops after the slices that are
    /// under way, with [`Error::Cancelled`].
    pub fn progress(mut self, watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a) -> Job<'a> {
        self.watcher = Some(Box::new(watcher));
        self
    }

    /// Shares the slices among these devices, in place of the plan's own. Each gets a copy of the operands and takes
    /// chunks of slices at its own pace; the chunks are fixed, and the host adds them in a fixed order. The plan's
    /// slicing must fit the memory limit on each.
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
    pub fn run(self) -> Result<Tensor> {
        self.plan.bind(&self.inputs, &mut Bindings::new())?;
        let mut result = Tensor::uninitialised(self.plan.fresh_desc()?, &self.plan.device)?;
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
        if !self.is_direct() {
            // SAFETY: the output was checked against the plan's descriptor and device, and is exclusive.
            return unsafe { self.gather(None)?.store(&compiled.spec.output, output.binding, device) };
        }
        let (mut done, total, mut pacer) = (0, compiled.slices(), Pacer::new(compiled, device));
        self.report(Progress { done, total })?;
        let mut after = || {
            done += 1;
            let finished = self.watcher.is_some() && pacer.settle(done == total)?;
            if finished { self.report(Progress { done, total }) } else { Ok(()) }
        };
        // SAFETY: every argument was checked against its descriptor and the device, and the output is exclusive.
        unsafe { compiled.run_watched(&bindings, (Ending::Store, &[]), &mut after) }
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
        self.gather(Some(slices))?.tensor.to(&self.plan.device)
    }

    /// The result as a mantissa and a power of two, for a plan made with [`Einsum::rescale`](super::Einsum::rescale).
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
        let Part { tensor, exponent } = self.gather(None)?.normalised(1.0)?;
        Ok((tensor.to(&self.plan.device)?, if exponent == Part::ZERO { 0 } else { exponent }))
    }

    fn is_direct(&self) -> bool {
        self.devices.is_empty() && self.checkpoint.is_none()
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
