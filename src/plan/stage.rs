//! One graph, lowered and compiled, with the variants that runs turn out to need.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::backend::{Backend, Binding, CompileOptions, Executable};
use crate::error::{Error, Result};
use crate::program::{ALIGNMENT, Ending, Graph, Program, Read, lower};
use crate::types::Scalar;

const MOST_VARIANTS: usize = 32;

pub(crate) struct Stage {
    graph: Graph,
    pub program: Program,
    backend: Arc<dyn Backend>,
    /// The arguments that the kernels take to be aligned, each with the bytes of an element.
    aligned: Vec<(usize, usize)>,
    options: CompileOptions,
    /// The most bytes that a variant may lease.
    limit: usize,
    /// The graph as it stands.
    usual: OnceLock<Box<dyn Executable>>,
    /// The others, oldest first.
    variants: Mutex<Vec<Arc<Variant>>>,
}

struct Variant {
    ending: Ending,
    misaligned: Vec<usize>,
    executable: Box<dyn Executable>,
}

/// `graph` with the scalars of `ending` on its last node.
pub(super) fn ended(mut graph: Graph, ending: Ending) -> Graph {
    if let Some(last) = graph.nodes.last_mut().filter(|_| ending != Ending::Store) {
        // An empty sum is exactly zero, whatever α is.
        last.alpha = (!last.inputs.is_empty()).then_some(0);
        last.addend = (ending == Ending::Accumulate).then_some(Read { scale: Some(1), ..Read::plain(last.output) });
    }
    graph
}

impl Stage {
    /// Lowers and prices `graph`. Nothing is compiled yet.
    pub fn new(graph: Graph, backend: &Arc<dyn Backend>) -> Result<Stage> {
        let relied_on = graph.values.iter().filter(|_| backend.capabilities().needs_alignment).filter_map(|value| {
            value.argument.as_ref().filter(|argument| argument.aligned).map(|a| (a.index, value.dtype.size()))
        });
        Ok(Stage {
            program: lower(graph.clone(), backend.as_ref())?,
            aligned: relied_on.collect(),
            graph,
            backend: Arc::clone(backend),
            options: CompileOptions::default(),
            limit: usize::MAX,
            usual: OnceLock::new(),
            variants: Mutex::default(),
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Compiles the kernels. No variant will lease more than `limit` bytes.
    pub fn compile(&mut self, options: CompileOptions, limit: usize) -> Result<()> {
        (self.options, self.limit) = (options, limit);
        self.usual = OnceLock::from(self.backend.compile(&self.program, options)?);
        Ok(())
    }

    /// Runs the graph. `ending` adds scalars to its last node, and `Store` leaves it as it is.
    ///
    /// # Safety
    /// The arguments are on the backend's device and hold what the graph addresses; nothing else uses those that it
    /// writes; and there is a scalar for each that it names, or two if the ending is not `Store`.
    #[inline]
    pub unsafe fn run(&self, arguments: &[Binding<'_>], ending: Ending, scalars: &[Scalar]) -> Result<()> {
        match self.usual.get().filter(|_| ending == Ending::Store && self.misaligned(arguments).next().is_none()) {
            // SAFETY: the caller's promises, and the alignment was just checked.
            Some(usual) => unsafe { usual.run(arguments, scalars) },
            // SAFETY: the caller's promises; the variant assumes no alignment that the arguments lack.
            None => unsafe { self.variant(arguments, ending)?.executable.run(arguments, scalars) },
        }
    }

    #[inline]
    fn misaligned<'a>(&'a self, arguments: &'a [Binding<'_>]) -> impl Iterator<Item = usize> + 'a {
        let off = |&&(index, size): &&(usize, usize)| {
            arguments.get(index).is_some_and(|argument| !argument.offset.wrapping_mul(size).is_multiple_of(ALIGNMENT))
        };
        self.aligned.iter().filter(off).map(|&(index, _)| index)
    }

    fn variant(&self, arguments: &[Binding<'_>], ending: Ending) -> Result<Arc<Variant>> {
        let mut variants = self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |variant: &&Arc<Variant>| {
            variant.ending == ending && self.misaligned(arguments).eq(variant.misaligned.iter().copied())
        };
        if let Some(variant) = variants.iter().find(fits) {
            return Ok(Arc::clone(variant));
        }
        let misaligned: Vec<usize> = self.misaligned(arguments).collect();
        let mut graph = ended(self.graph.clone(), ending);
        for argument in graph.values.iter_mut().filter_map(|value| value.argument.as_mut()) {
            argument.aligned &= !misaligned.contains(&argument.index);
        }
        let program = lower(graph, self.backend.as_ref())?;
        if program.peak() > self.limit {
            return Err(Error::MemoryLimit { limit: self.limit, needed: program.peak() });
        }
        let variant =
            Arc::new(Variant { ending, misaligned, executable: self.backend.compile(&program, self.options)? });
        if variants.len() == MOST_VARIANTS {
            variants.remove(0);
        }
        variants.push(Arc::clone(&variant));
        Ok(variant)
    }
}
