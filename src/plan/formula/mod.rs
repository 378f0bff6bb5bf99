//! A formula, compiled: its phases, and the tensors that they leave to each other.

mod first_call;
mod forms;
mod verdict;

use std::sync::Arc;

use self::forms::{Candidate, own_bytes};
pub(crate) use self::verdict::{Verdict, Verdicts};
use super::compiled::{self, Compiled, check_dtypes};
use super::options::Options;
use super::roofline::Roofline;
use crate::backend::{Backend, Binding, Buffer};
use crate::error::{Error, Result};
use crate::program::formula::{Check, Draft, Numbers, Source};
use crate::spec::TensorDesc;
use crate::spec::formula::Bound;
use crate::types::{DType, Scalar};

/// The arguments of a run are the tensors, and then the results.
pub(crate) struct CompiledFormula {
    pub results: Vec<TensorDesc>,
    pub numbers: Numbers,
    /// There is at least one.
    phases: Vec<Phase>,
    stored: Vec<Stored>,
    /// Each with the stored tensor that has its greatest position.
    checks: Vec<(Arc<Check>, usize)>,
    backend: Arc<dyn Backend>,
}

/// A tensor that one phase leaves to others.
struct Stored {
    bytes: usize,
    /// The phase that writes it, and the last that needs it.
    life: [usize; 2],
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

/// The bytes of the stored tensors that exist during a phase.
fn live_bytes(stored: &[Stored], phase: usize) -> usize {
    let live = stored.iter().filter(|stored| (stored.life[0]..=stored.life[1]).contains(&phase));
    live.fold(0, |sum, stored| sum.saturating_add(stored.bytes))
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
    unsafe fn run(
        &self,
        given: &[Binding<'_>],
        stored: &[Option<Buffer>],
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
                Some(Source::Stored(number)) => whole(stored[number].as_ref()),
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
        let (mut draft, limit) = (Draft::new(bound)?, options.limit(backend.as_ref()));
        let results = draft.result_descs();
        check_dtypes(backend.as_ref(), results.iter().map(TensorDesc::dtype))?;
        draft.order_products(&|dtype| {
            check_dtypes(backend.as_ref(), [dtype].into_iter())?;
            Ok(Roofline::of_dtype(dtype, bound.precision, backend)?.objective())
        })?;
        let (checks, drafts) = (draft.checks.clone(), draft.into_phases()?);
        let stored: Vec<Stored> =
            drafts.stored.iter().zip(drafts.lives()).map(|(&bytes, life)| Stored { bytes, life }).collect();
        let form = |phase: usize| {
            let live = live_bytes(&stored, phase);
            let missed = |needed: usize| Err(Error::MemoryLimit { limit, needed: needed.saturating_add(live) });
            match forms::choose(&drafts.draft(phase), limit.saturating_sub(live), backend) {
                Err(Error::MemoryLimit { needed, .. }) => missed(needed),
                Ok(_) if live > limit => missed(0),
                form => form.map(|form| (form, limit - live)),
            }
        };
        let forms = compiled::all((0..drafts.count()).map(form))?;
        let (seconds, mut options) =
            (forms.iter().map(|form| compiled::seconds(&form.0.passes)).sum(), options.clone());
        options.compile.specialize |= first_call::is_first_heavy(bound, seconds, backend.as_ref());
        let phases = forms.into_iter().map(|(form, limit)| Phase::new(form, &options, limit, backend.as_ref()));
        Ok(CompiledFormula {
            results,
            phases: phases.collect::<Result<_>>()?,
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

    /// Runs every phase, and returns what tells whether its positions were in range.
    ///
    /// # Safety
    /// As for [`Compiled::run`], with arguments that match the descriptors, and a scalar for each of the formula's numbers.
    pub unsafe fn run(&self, given: &[Binding<'_>], numbers: &[Scalar]) -> Result<Vec<Verdict>> {
        let (scalars, backend) = (self.numbers.evaluate(numbers), self.backend.as_ref());
        let mut buffers: Vec<Option<Buffer>> = self.stored.iter().map(|_| None).collect();
        for (at, phase) in self.phases.iter().enumerate() {
            for (buffer, _) in buffers.iter_mut().zip(&self.stored).filter(|(_, stored)| stored.life[1] < at) {
                *buffer = None;
            }
            for (buffer, stored) in buffers.iter_mut().zip(&self.stored).filter(|(_, stored)| stored.life[0] == at) {
                *buffer = Some(backend.allocate(stored.bytes)?);
            }
            // SAFETY: the caller's promises, and each stored tensor exists throughout its life.
            unsafe { phase.run(given, &buffers, &scalars, backend) }?;
        }
        // SAFETY: a phase has written each check's greatest position, if the formula has any argument.
        let verdict = |(check, at): &(Arc<Check>, usize)| Some(unsafe { Verdict::new(check, buffers[*at].take()?) });
        Ok(self.checks.iter().filter(|_| !given.is_empty()).filter_map(verdict).collect())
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
