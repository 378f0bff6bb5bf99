//! The plan of a block-sparse contraction: its order, the blocks of its result, and slices that keep the memory limit.

mod choose;
mod slice;

use std::fmt;

pub(crate) use self::choose::network;
use self::slice::Slicer;
use crate::backend::{Backend, Binding, Executable};
use crate::error::{Error, Result};
use crate::order::{Pairs, SearchSettings};
use crate::program::block_sparse::{Kind, Operands, Stored};
use crate::spec::block_sparse::{BlockContraction, Storage};
use crate::spec::{BlockStructure, TensorDesc};
use crate::types::DType;

/// All that a plan depends on, beside its device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub spec: BlockContraction,
    /// That of the arithmetic, and of every argument.
    pub dtype: DType,
    /// The most bytes that a run may take, and how many of those its caller takes for copies of the arguments.
    pub limit: usize,
    pub reserved: usize,
    /// Whether the caller keeps the result in a narrower dtype, so that a run needs room for a copy in this one.
    pub narrows: bool,
    pub given: Option<Pairs>,
    pub search: Option<SearchSettings>,
}

/// What a printed plan says of one table.
struct Summary {
    kind: Kind,
    problems: usize,
    segments: usize,
    multiply_adds: f64,
}

pub(crate) struct BlockSparsePlan {
    pub result: Storage,
    pub pairs: Pairs,
    /// They run one after another.
    slices: Vec<Box<dyn Executable>>,
    /// The most bytes that a slice leases, and the same with any copy of the result.
    leased: usize,
    pub peak: usize,
    /// The tables of all slices.
    pub launches: usize,
    pub multiply_adds: f64,
    /// Those of the first slice.
    summaries: Vec<Summary>,
}

impl BlockSparsePlan {
    pub fn new(request: &Request, backend: &dyn Backend) -> Result<BlockSparsePlan> {
        let (Request { spec, dtype, .. }, rates) = (request, &backend.table_rates(request.dtype));
        let inputs = spec.inputs.iter().enumerate();
        let stored = inputs.map(|(at, input)| Stored::argument(at, &input.modes, &input.storage, &spec.sections));
        let mut tensors = stored.collect::<Result<Vec<_>>>()?;
        let patterns: Vec<_> = tensors.iter().map(|tensor| &tensor.pattern).collect();
        let choose::Chosen { pairs, result } =
            choose::choose(spec, &patterns, (request.given.as_ref(), request.search), rates)?;
        let result = match &spec.result {
            Some(given) => given.clone(),
            None => {
                let (sections, axes): (Vec<_>, _) =
                    (spec.output.iter().map(|&m| &spec.sections[m]).collect(), result.axes(&spec.output));
                let block = |block| axes.iter().map(|&axis| result.block(block)[axis]).collect::<Vec<_>>();
                Storage::Blocks(BlockStructure::new(&sections, (0..result.count).map(block))?)
            }
        };
        let storages = spec.inputs.iter().map(|input| &input.storage).chain([&result]);
        let arguments =
            storages.map(|own| Ok(TensorDesc::new(&own.shape(), *dtype)?.len())).collect::<Result<Vec<_>>>()?;
        // Listing the tiles of a tensor that no buffer could hold would take minutes.
        let (device, requested) = (backend.capabilities(), arguments.iter().max().map_or(0, |n| n * dtype.size()));
        if requested > device.total_memory.min(rates.largest) {
            let (device, total) = (device.name.clone(), device.total_memory.min(rates.largest));
            return Err(Error::OutOfMemory { device, requested, total });
        }
        tensors.push(Stored::argument(tensors.len(), &spec.output, &result, &spec.sections)?);
        let copied = if request.narrows { arguments[spec.inputs.len()] * dtype.size() } else { 0 };
        let slicer = Slicer { request, pairs: &pairs, rates, backend, result: copied };
        let programs = slicer.programs(&Operands::new(spec.sections.clone(), &tensors, arguments))?;
        let peak = programs.iter().map(|program| slicer.peak(program)).max().unwrap_or(0);
        if peak > device.total_memory {
            return Err(Error::OutOfMemory {
                device: device.name.clone(),
                requested: peak,
                total: device.total_memory,
            });
        }
        let tables = || programs.iter().flat_map(|program| &program.tables);
        let summaries = programs[0].tables.iter().map(|table| Summary {
            kind: table.kind,
            problems: table.problems.len(),
            segments: table.segments.len(),
            multiply_adds: if table.y.is_some() { table.work() } else { 0.0 },
        });
        let (launches, summaries) = (tables().count(), summaries.collect());
        let multiply_adds = tables().filter(|table| table.y.is_some()).map(|table| table.work()).sum();
        let slices = programs.into_iter().map(|program| backend.compile_tables(program)).collect::<Result<_>>()?;
        Ok(BlockSparsePlan { result, pairs, slices, leased: peak - copied, peak, launches, multiply_adds, summaries })
    }

    pub fn slices(&self) -> usize {
        self.slices.len()
    }

    /// About the memory that the plan points to.
    pub fn footprint(&self) -> usize {
        let structure = self.result.structure().map_or(0, BlockStructure::footprint);
        structure + size_of_val(&self.summaries[..]) + self.slices.iter().map(|own| own.footprint()).sum::<usize>()
    }

    /// The CPU finishes first; a GPU queues the work.
    ///
    /// # Safety
    /// There is an argument for each input and then one for the result. Each is on the plan's device, row-major, and has
    /// the request's dtype and the shape of its storage. Nothing else uses the result.
    pub unsafe fn run(&self, arguments: &[Binding<'_>], backend: &dyn Backend) -> Result<()> {
        let _reservation = if self.slices() > 1 { backend.reserve(self.leased)? } else { None };
        // SAFETY: the tables address only what the storages describe.
        self.slices.iter().try_for_each(|slice| unsafe { slice.run_in(arguments, &[], None) })
    }
}

impl fmt::Display for BlockSparsePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "order {:?}, {:.3e} multiply-adds, {} bytes", self.pairs, self.multiply_adds, self.peak)?;
        if self.slices() > 1 {
            writeln!(f, "the first of {} slices:", self.slices())?;
        }
        write!(f, "{:10}{:>10}{:>10}{:>15}", "table", "problems", "segments", "multiply-adds")?;
        self.summaries.iter().try_for_each(|Summary { kind, problems, segments, multiply_adds }| {
            let name = ["sums", "dots", "products"][*kind as usize];
            write!(f, "\n{name:10}{problems:10}{segments:10}{multiply_adds:15.0}")
        })
    }
}
