//! A formula, compiled: its phases, and the tensors that they leave to each other.

mod first_call;
mod forms;
mod outline;
mod verdict;

use std::sync::Arc;

use self::forms::{Candidate, own_bytes};
use self::outline::{Outline, Stored, live_bytes};
use self::verdict::Verdict;
pub(crate) use self::verdict::Verdicts;
use super::compiled::Compiled;
use super::options::Options;
use crate::backend::{Backend, Binding, Buffer};
use crate::error::{Error, Result};
use crate::program::formula::{Check, Numbers, Source};
use crate::spec::TensorDesc;
use crate::spec::formula::Bound;
use crate::types::{DType, Scalar};

/// The arguments of a run are the tensors, and then the results.
pub(crate) struct CompiledFormula {
    pub results: Vec<TensorDesc>,
    pub numbers: Numbers,
    /// There is at least one.
    phases: Vec<Phase>,
    /// By phase.
    takes_numbers: Vec<bool>,
    stored: Vec<Stored>,
    /// Each with the stored tensor that has its greatest position.
    checks: Vec<(Arc<Check>, usize)>,
    backend: Arc<dyn Backend>,
}

/// The work that a formula's constant tensors decide alone, done once.
pub(crate) struct Prepared {
    /// By phase.
    is_done: Vec<bool>,
    /// The stored tensors that those phases leave to the others.
    stored: Vec<Option<Buffer>>,
}

/// Where some phases find the stored tensors, by their numbers.
struct Storage<'a> {
    buffers: &'a mut [Option<Buffer>],
    prepared: &'a [Option<Buffer>],
    /// Whether a tensor outlasts the last of the phases that needs it.
    keeps: bool,
}

struct Phase {
    compiled: Compiled,
    /// By argument of the graph, unless no step uses it.
    sources: Vec<Option<Source>>,
    /// By argument, for those that are positions.
    positions: Vec<Option<Buffer>>,
}

fn positions(dtype: DType, count: usize, backend: &dyn Backend) -> Result<Buffer> {
    fn upload<T: bytemuck::Pod>(backend: &dyn Backend, count: usize, each: fn(usize) -> T) -> Result<Buffer> {
        let (mut table, device) = (Vec::new(), backend.capabilities());
        let requested = count * size_of::<T>();
        let exhausted = |_| Error::OutOfMemory { device: device.name.clone(), requested, total: device.total_memory };
        table.try_reserve_exact(count).map_err(exhausted)?;
        table.extend((0..count).map(each));
        backend.upload(bytemuck::cast_slice(&table))
    }
    match dtype {
        DType::F32 => upload(backend, count, |at| at as f32),
        DType::F64 => upload(backend, count, |at| at as f64),
        DType::I32 => upload(backend, count, |at| at as i32),
        _ => upload(backend, count, |at| at as i64),
    }
}

impl Phase {
    /// `limit` is what the stored tensors leave.
    fn new(form: Candidate, options: &Options, limit: usize, backend: &dyn Backend) -> Result<Phase> {
        let Candidate { passes, sources } = form;
        let compiled = Compiled::from_passes(passes, options.compile, limit - own_bytes(&sources))?;
        let table = |source: &Option<Source>| match *source {
            Some(Source::Positions { dtype, count }) => positions(dtype, count, backend).map(Some),
            _ => Ok(None),
        };
        Ok(Phase { compiled, positions: sources.iter().map(table).collect::<Result<_>>()?, sources })
    }

    fn footprint(&self) -> usize {
        let tables = self.sources.iter().filter(|source| matches!(source, Some(Source::Positions { .. })));
        let lists = size_of_val(&self.sources[..]) + size_of_val(&self.positions[..]);
        size_of::<Self>() + lists + self.compiled.footprint() + own_bytes(&tables.copied().collect::<Vec<_>>())
    }

    /// # Safety
    /// As for [`CompiledFormula::run`], after the earlier phases, and with the stored tensors that this one needs.
    unsafe fn run<'a>(
        &self,
        given: &[Binding<'_>],
        stored: &dyn Fn(usize) -> Option<Binding<'a>>,
        scalars: &[Scalar],
        backend: &dyn Backend,
    ) -> Result<()> {
        let allocate = |source: &Option<Source>| match *source {
            Some(Source::Held { bytes }) => backend.allocate(bytes).map(Some),
            _ => Ok(None),
        };
        let held = self.sources.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let Some(&unused) = given.first() else { return Ok(()) };
        let whole = |buffer| Option::map_or(buffer, unused, |own: &Buffer| Binding { memory: own.memory(), offset: 0 });
        let mut arguments: Vec<Binding<'_>> = Vec::with_capacity(self.sources.len());
        for (at, source) in self.sources.iter().enumerate() {
            arguments.push(match *source {
                Some(Source::Given) => given[at],
                Some(Source::Moved { of, offset }) => {
                    Binding { offset: arguments[of].offset.wrapping_add_signed(offset), ..arguments[of] }
                }
                Some(Source::Stored(number)) => stored(number).unwrap_or(unused),
                _ => whole(held[at].as_ref().or(self.positions[at].as_ref())),
            });
        }
        // SAFETY: the caller's promises. A moved origin keeps its affine subscripts inside the tensor, the kernels test all
        // other positions, and what is held or stored is written before it is read.
        unsafe { self.compiled.run(&arguments, scalars, None) }
    }

    fn describe(&self, names: &[&str]) -> String {
        let steps = self.compiled.describe_named(&|mut index| {
            while let Some(Source::Moved { of, .. }) = self.sources[index] {
                index = of;
            }
            match self.sources[index] {
                Some(Source::Given) => names[index].to_owned(),
                Some(Source::Positions { .. }) => "positions".to_owned(),
                Some(Source::Stored(number)) => format!("stored{number}"),
                _ => format!("held{index}"),
            }
        });
        match own_bytes(&self.sources) {
            0 => steps,
            bytes => format!("{steps}\nand {bytes} bytes for positions, and for values that are held between passes"),
        }
    }
}

impl CompiledFormula {
    pub fn new(bound: &Bound<'_>, options: &Options, backend: &Arc<dyn Backend>) -> Result<CompiledFormula> {
        let (outline, mut options) =
            (Outline::choose(bound, options.limit(backend.as_ref()), backend)?, options.clone());
        options.compile.specialize |= first_call::is_first_heavy(bound, outline.seconds(), backend.as_ref());
        let Outline { results, checks, drafts, stored, forms } = outline;
        let phases = forms.into_iter().map(|(form, limit)| Phase::new(form, &options, limit, backend.as_ref()));
        Ok(CompiledFormula {
            results,
            phases: phases.collect::<Result<_>>()?,
            takes_numbers: (0..drafts.count()).map(|phase| drafts.takes_numbers(phase)).collect(),
            stored,
            checks: checks.into_iter().map(Arc::new).zip(drafts.checked.iter().copied()).collect(),
            numbers: drafts.into_numbers(),
            backend: Arc::clone(backend),
        })
    }

    /// The bytes that a run needs beside its tensors and results.
    pub fn peak(&self) -> usize {
        let peak = |(at, phase): (usize, &Phase)| {
            phase.compiled.peak().saturating_add(own_bytes(&phase.sources)).saturating_add(live_bytes(&self.stored, at))
        };
        self.phases.iter().enumerate().map(peak).max().unwrap_or(0)
    }

    /// The most slices of any phase.
    pub fn slices(&self) -> u64 {
        self.phases.iter().map(|phase| phase.compiled.slices()).max().unwrap_or(1)
    }

    pub fn flops(&self) -> f64 {
        self.phases.iter().map(|phase| phase.compiled.flops()).sum()
    }

    /// About the memory that the plan holds between runs.
    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.phases.iter().map(Phase::footprint).sum::<usize>()
    }

    /// Runs the phases that `is_due` picks, where each stored tensor is either among the `buffers` or `prepared`.
    /// Returns the verdicts of their checks.
    ///
    /// # Safety
    /// The `given` arguments that those phases use are as for [`CompiledFormula::run`], and so are the scalars. Every
    /// stored tensor that they read is written by one of them, or is prepared.
    unsafe fn run_phases(
        &self,
        (given, scalars): (&[Binding<'_>], &[Scalar]),
        is_due: impl Fn(usize) -> bool,
        stored: Storage<'_>,
        reserve: impl FnOnce(&[Arc<Check>]) -> Result<Vec<Verdict>>,
    ) -> Result<Vec<Verdict>> {
        let (backend, Storage { buffers, prepared, keeps }) = (self.backend.as_ref(), stored);
        let checks = self.checks.iter().filter(|(_, number)| is_due(self.stored[*number].life[0]) && !given.is_empty());
        let (checks, checked): (Vec<Arc<Check>>, Vec<usize>) = checks.cloned().unzip();
        let verdicts = reserve(&checks)?;
        for (at, phase) in self.phases.iter().enumerate().filter(|(at, _)| is_due(*at)) {
            for (buffer, _) in buffers.iter_mut().zip(&self.stored).filter(|(_, it)| !keeps && it.life[1] < at) {
                *buffer = None;
            }
            for (number, stored) in self.stored.iter().enumerate() {
                if stored.life[0] == at && !checked.contains(&number) {
                    buffers[number] = Some(backend.allocate(stored.bytes)?);
                }
            }
            let stored = |number: usize| match buffers[number].as_ref().or_else(|| prepared.get(number)?.as_ref()) {
                Some(buffer) => Some(Binding { memory: buffer.memory(), offset: 0 }),
                None => checked.iter().position(|&own| own == number).map(|check| verdicts[check].binding()),
            };
            // SAFETY: the caller's promises, and each stored tensor exists throughout its life.
            unsafe { phase.run(given, &stored, scalars, backend) }?;
        }
        Ok(verdicts)
    }

    /// Runs the phases that depend on the `constants` alone, and keeps what they leave to the others.
    ///
    /// # Errors
    /// [`Error::Position`] if a position that they decide is out of range. That waits for the device.
    ///
    /// # Safety
    /// There is an entry for each tensor. Those that are set are on the device and match their descriptors.
    pub unsafe fn prepare(&self, constants: &[Option<Binding<'_>>]) -> Result<Prepared> {
        let (mut is_done, backend) = (vec![false; self.phases.len()], self.backend.as_ref());
        let mut stored: Vec<Option<Buffer>> = self.stored.iter().map(|_| None).collect();
        let Some(&unused) = constants.iter().flatten().next() else { return Ok(Prepared { is_done, stored }) };
        for (at, phase) in self.phases.iter().enumerate() {
            let is_constant = |(index, source): (usize, &Option<Source>)| match *source {
                Some(Source::Given) => constants.get(index).is_some_and(Option::is_some),
                Some(Source::Stored(number)) => {
                    self.stored[number].life[0] == at || is_done[self.stored[number].life[0]]
                }
                _ => true,
            };
            is_done[at] = !self.takes_numbers[at] && phase.sources.iter().enumerate().all(is_constant);
        }
        let given: Vec<_> = constants.iter().map(|constant| constant.unwrap_or(unused)).collect();
        let scalars = self.numbers.evaluate(&vec![0.into(); self.numbers.given.len()]);
        let storage = Storage { buffers: &mut stored, prepared: &[], keeps: true };
        // SAFETY: those phases use constants alone, and what has been made of them. Their work writes the verdicts.
        unsafe {
            let reserve = |checks: &[Arc<Check>]| Verdict::apart(checks, backend);
            Verdict::read_all(&self.run_phases((&given, &scalars), |at| is_done[at], storage, reserve)?, backend)?;
        }
        for (number, buffer) in stored.iter_mut().enumerate() {
            let is_own = |source: &Option<Source>| matches!(*source, Some(Source::Stored(own)) if own == number);
            if !self.phases.iter().zip(&is_done).any(|(phase, is_done)| !is_done && phase.sources.iter().any(is_own)) {
                *buffer = None;
            }
        }
        Ok(Prepared { is_done, stored })
    }

    /// Runs every phase that has not been `prepared`, and leaves to `verdicts` whether their positions were in range.
    ///
    /// # Safety
    /// As for [`Compiled::run`], with arguments that match the descriptors, and a scalar for each of the formula's numbers.
    /// What is prepared is this formula's.
    pub unsafe fn run(
        &self,
        given: &[Binding<'_>],
        numbers: &[Scalar],
        prepared: Option<&Prepared>,
        verdicts: &Verdicts,
    ) -> Result<()> {
        let (scalars, backend) = (self.numbers.evaluate(numbers), self.backend.as_ref());
        self.numbers.check(&scalars)?;
        verdicts.poll(backend)?;
        let buffers = &mut self.stored.iter().map(|_| None).collect::<Vec<_>>();
        let storage = Storage { buffers, prepared: prepared.map_or(&[], |it| &it.stored), keeps: false };
        let is_due = |phase: usize| prepared.is_none_or(|it| !it.is_done[phase]);
        // SAFETY: the caller's promises, and the phases write their verdicts.
        unsafe {
            let own =
                self.run_phases((given, &scalars), is_due, storage, |checks| verdicts.reserve(checks, backend))?;
            verdicts.add(own, backend)
        }
    }

    /// The steps, for people to read. `names` are those of the tensors, and then of the results.
    pub fn describe(&self, names: &[&str]) -> String {
        let steps = self.phases.iter().map(|phase| phase.describe(names)).collect::<Vec<_>>().join("\nthen:\n");
        match (0..self.phases.len()).map(|phase| live_bytes(&self.stored, phase)).max() {
            None | Some(0) => steps,
            Some(bytes) => format!("{steps}\nand up to {bytes} bytes for stored tensors"),
        }
    }
}
