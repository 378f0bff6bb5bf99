//! One graph, lowered and compiled, with the variants that misaligned arguments need.

use std::sync::Arc;

use smallvec::SmallVec;

use super::scratch::Scratch;
use crate::backend::{Backend, Binding, CompileOptions, Executable};
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::program::{ALIGNMENT, CostModel, Estimate, Graph, Group, Node, Place, Program, Step, Value, lower};
use crate::types::Scalar;

/// The variants that are kept: one for each alignment of five arguments.
const VARIANTS: usize = 32;

/// The arguments that do not start on an `ALIGNMENT` boundary.
type Misaligned = SmallVec<[usize; 4]>;

/// A device's cost model that charges so much for workspace that the fusions and layouts with the least are chosen.
struct Frugal<'a>(&'a dyn Backend);

impl Frugal<'_> {
    /// A kilobyte of workspace outweighs any step that is small enough for its workspace to matter.
    const SECONDS_A_BYTE: f64 = 1e-3;

    /// `graph` lowered for the least workspace, with its true prices.
    fn lower(&self, graph: Graph) -> Result<Program> {
        let mut program = lower(graph, self)?;
        for (estimate, group) in program.estimates.iter_mut().zip(&program.groups) {
            *estimate = self.0.estimate(group).unwrap_or(*estimate);
        }
        Ok(program)
    }
}

impl CostModel for Frugal<'_> {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        let estimate = self.0.estimate(group)?;
        Some(Estimate { seconds: estimate.seconds + Self::SECONDS_A_BYTE * estimate.workspace as f64, ..estimate })
    }

    fn shares_arena(&self) -> bool {
        self.0.shares_arena()
    }
}

pub(super) struct Stage {
    /// Empty once the stage is compiled.
    pub graph: Graph,
    pub program: Program,
    backend: Arc<dyn Backend>,
    options: CompileOptions,
    /// The most bytes that a variant may lease.
    limit: usize,
    /// The arguments that the kernels take to be aligned, each with the bytes of an element.
    aligned: Vec<(usize, usize)>,
    /// The graph as it stands, once it is compiled.
    usual: Option<Box<dyn Executable>>,
    variants: Cache<Misaligned, Arc<dyn Executable>>,
}

impl Stage {
    /// Lowers and prices `graph`. Nothing is compiled yet.
    pub fn new(graph: Graph, backend: &Arc<dyn Backend>) -> Result<Stage> {
        let aligned = graph.values.iter().filter(|_| backend.capabilities().needs_alignment).filter_map(|value| {
            let argument = value.argument.as_ref().filter(|argument| argument.aligned)?;
            Some((argument.index, value.dtype.size()))
        });
        Ok(Stage {
            program: lower(graph.clone(), backend.as_ref())?,
            aligned: aligned.collect(),
            graph,
            backend: Arc::clone(backend),
            options: CompileOptions::default(),
            limit: usize::MAX,
            usual: None,
            variants: Cache::new(VARIANTS),
        })
    }

    /// Lowers the graph again for the least workspace, and keeps that program if its peak is lower.
    pub fn economise(&mut self) -> Result<()> {
        if self.graph.nodes.len() > 1 && self.program.workspace() > 0 {
            let frugal = Frugal(self.backend.as_ref()).lower(self.graph.clone())?;
            if frugal.peak() < self.program.peak() {
                self.program = frugal;
            }
        }
        Ok(())
    }

    /// Compiles the kernels. No variant will lease more than `limit` bytes.
    pub fn compile(&mut self, options: CompileOptions, limit: usize) -> Result<()> {
        (self.options, self.limit) = (CompileOptions { memory_limit: Some(limit), ..options }, limit);
        let usual = self.usual.insert(self.backend.compile(&self.program, self.options)?);
        self.program.estimates.iter_mut().zip(usual.families()).for_each(|(estimate, family)| estimate.family = family);
        self.graph = Graph::default();
        self.program.groups.shrink_to_fit();
        self.program.mentions.shrink_to_fit();
        Ok(())
    }

    /// The bytes that a caller may lend to a run on aligned arguments.
    pub fn scratch_bytes(&self) -> usize {
        self.usual.as_ref().map_or(0, |usual| usual.scratch_bytes())
    }

    /// About the host memory that the stage points to.
    pub fn footprint(&self) -> usize {
        self.graph.values.capacity() * size_of::<Value>()
            + self.graph.nodes.capacity() * size_of::<Node>()
            + self.program.footprint()
            + self.usual.as_ref().map_or(0, |usual| usual.footprint())
    }

    /// Runs the graph, in `scratch` if that is large enough.
    ///
    /// # Safety
    /// The arguments are on the backend's device and hold what the graph addresses, and nothing else uses those that it
    /// writes. There is a scalar for each that it names. Any scratch memory is the device's, and nothing else uses it.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        arguments: &[Binding<'_>],
        scalars: &[Scalar],
        scratch: Option<Scratch<'_>>,
    ) -> Result<()> {
        // SAFETY: the caller's promises; the executable assumes no alignment that the arguments lack.
        let run = |executable: &dyn Executable| unsafe {
            executable.run_in(arguments, scalars, scratch.and_then(|lent| lent.peek(executable.scratch_bytes())))
        };
        match self.usual.as_ref().filter(|_| self.misaligned(arguments).next().is_none()) {
            Some(usual) => run(usual.as_ref()),
            None => run(self.variant(arguments)?.as_ref()),
        }
    }

    #[inline(always)]
    fn misaligned<'a>(&'a self, arguments: &'a [Binding<'_>]) -> impl Iterator<Item = usize> + 'a {
        let is_off = |&&(index, size): &&(usize, usize)| {
            arguments.get(index).is_some_and(|argument| !argument.offset.wrapping_mul(size).is_multiple_of(ALIGNMENT))
        };
        self.aligned.iter().filter(is_off).map(|&(index, _)| index)
    }

    fn variant(&self, arguments: &[Binding<'_>]) -> Result<Arc<dyn Executable>> {
        self.variants.get_or_make(self.misaligned(arguments).collect(), |misaligned| {
            // The steps stay as they are, so that no address changes a sum. Only their workspace may grow.
            let mut program = self.program.clone();
            for (group, estimate) in program.groups.iter_mut().zip(&mut program.estimates) {
                for access in group.steps.iter_mut().flat_map(Step::accesses_mut) {
                    access.aligned &= !matches!(access.place, Place::Argument(index) if misaligned.contains(&index));
                }
                *estimate = self.backend.estimate(group).unwrap_or(*estimate);
            }
            let needed = program.peak();
            if needed > self.limit {
                // There is no room for aligned copies, so the backend must find kernels that need none.
                program.estimates.clone_from(&self.program.estimates);
            }
            let variant = self.backend.compile(&program, self.options)?;
            if needed > self.limit && variant.scratch_bytes() > self.limit.max(self.scratch_bytes()) {
                return Err(Error::MemoryLimit { limit: self.limit, needed });
            }
            Ok((variant.into(), 1))
        })
    }
}
