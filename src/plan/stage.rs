//! One graph, lowered and compiled, with the variants that runs turn out to need.

use std::sync::Arc;

use super::variants::Variants;
use crate::backend::{Backend, Binding, CompileOptions, Executable};
use crate::error::{Error, Result};
use crate::program::{Ending, Graph, Program, lower};
use crate::types::Scalar;

pub(crate) struct Stage {
    graph: Graph,
    pub program: Program,
    backend: Arc<dyn Backend>,
    options: CompileOptions,
    /// The most bytes that a variant may lease.
    limit: usize,
    /// The graph as it stands.
    usual: Option<Box<dyn Executable>>,
    variants: Variants<Ending, Box<dyn Executable>>,
}

impl Stage {
    /// Lowers and prices `graph`. Nothing is compiled yet.
    pub fn new(graph: Graph, backend: &Arc<dyn Backend>) -> Result<Stage> {
        let relied_on = graph.values.iter().filter_map(|value| {
            value.argument.as_ref().filter(|argument| argument.aligned).map(|argument| (argument.index, value.dtype))
        });
        Ok(Stage {
            program: lower(graph.clone(), backend.as_ref())?,
            variants: Variants::new(backend.as_ref(), relied_on),
            graph,
            backend: Arc::clone(backend),
            options: CompileOptions::default(),
            limit: usize::MAX,
            usual: None,
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Compiles the kernels. No variant will lease more than `limit` bytes.
    pub fn compile(&mut self, options: CompileOptions, limit: usize) -> Result<()> {
        (self.options, self.limit) = (options, limit);
        self.usual = Some(self.backend.compile(&self.program, options)?);
        Ok(())
    }

    /// Runs the graph. `ending` adds scalars to its last node, and `Store` leaves it as it is.
    ///
    /// # Safety
    /// The arguments are on the backend's device and hold what the graph addresses; nothing else uses those that it
    /// writes; and there is a scalar for each that it names, or two if the ending is not `Store`.
    #[inline(always)]
    pub unsafe fn run(&self, arguments: &[Binding<'_>], ending: Ending, scalars: &[Scalar]) -> Result<()> {
        match self.usual.as_ref().filter(|_| ending == Ending::Store && self.variants.all_aligned(arguments)) {
            // SAFETY: the caller's promises, and the alignment was just checked.
            Some(usual) => unsafe { usual.run(arguments, scalars) },
            // SAFETY: the caller's promises; the variant assumes no alignment that the arguments lack.
            None => unsafe { self.variant(arguments, ending)?.run(arguments, scalars) },
        }
    }

    fn variant(&self, arguments: &[Binding<'_>], ending: Ending) -> Result<Arc<Box<dyn Executable>>> {
        self.variants.get(&ending, arguments, |aligned| {
            let mut graph = self.graph.clone().ended(ending);
            for argument in graph.values.iter_mut().filter_map(|value| value.argument.as_mut()) {
                argument.aligned &= aligned(argument.index);
            }
            let program = lower(graph, self.backend.as_ref())?;
            if program.peak() > self.limit {
                return Err(Error::MemoryLimit { limit: self.limit, needed: program.peak() });
            }
            self.backend.compile(&program, self.options)
        })
    }
}
