//! Tries orders, lowers and prices them, and compiles the best.

mod cache;
mod choose;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use cache::Cache;

use crate::backend::{Backend, Binding, CompileOptions, Executable};
use crate::error::{Error, Result};
use crate::order::Tree;
use crate::program::{ALIGNMENT, Ending, Graph, Program, lower};
use crate::spec::Contraction;
use crate::types::{DType, Scalar};

/// The user's say in planning.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Whether the planner chooses the result's layout.
    pub free_layout: bool,
    pub compile: CompileOptions,
}

/// A compiled contraction.
pub(crate) struct Compiled {
    pub spec: Contraction,
    tree: Tree,
    pub program: Program,
    backend: Arc<dyn Backend>,
    needs_alignment: bool,
    options: CompileOptions,
    /// Stores the result, with every argument aligned.
    usual: Box<dyn Executable>,
    /// The others that runs have needed, oldest first.
    variants: Mutex<Vec<Arc<Variant>>>,
}

struct Variant {
    ending: Ending,
    /// By argument; empty if all are aligned.
    misaligned: Vec<bool>,
    executable: Box<dyn Executable>,
}

/// Checks that the device has every one of `dtypes`.
pub(crate) fn check_dtypes(backend: &dyn Backend, mut dtypes: impl Iterator<Item = DType>) -> Result<()> {
    let device = backend.capabilities();
    dtypes.try_for_each(|dtype| match device.unsupported.iter().find(|(lacked, _)| *lacked == dtype) {
        Some((_, feature)) => {
            Err(Error::UnsupportedDType { dtype, reason: format!("{} lacks {feature}", device.name) })
        }
        None => Ok(()),
    })
}

impl Compiled {
    pub fn new(mut spec: Contraction, options: &Options, backend: &Arc<dyn Backend>) -> Result<Compiled> {
        check_dtypes(backend.as_ref(), spec.dtypes())?;
        let (tree, mut program) = choose::order(&spec, backend.as_ref())?;
        if options.free_layout {
            choose::result_layout(&mut spec, &tree, &mut program, backend.as_ref())?;
        }
        tracing::debug!(steps = program.groups.len(), peak = program.peak(), seconds = program.seconds(), "planned");
        Ok(Compiled {
            usual: backend.compile(&program, options.compile)?,
            spec,
            tree,
            program,
            backend: Arc::clone(backend),
            needs_alignment: backend.capabilities().needs_alignment,
            options: options.compile,
            variants: Mutex::default(),
        })
    }

    /// Runs on the inputs and then the output.
    ///
    /// # Safety
    /// The arguments are on the backend's device and match the descriptors; nothing else uses the output; and there
    /// are two scalars unless the ending is `Store`.
    #[inline]
    pub unsafe fn run(&self, arguments: &[Binding<'_>], ending: Ending, scalars: &[Scalar]) -> Result<()> {
        if ending == Ending::Store && !(self.needs_alignment && self.misaligned(arguments).any(|is| is)) {
            // SAFETY: the caller's promises, and the alignment was just checked.
            return unsafe { self.usual.run(arguments, scalars) };
        }
        // SAFETY: the caller's promises; the variant assumes no alignment that the arguments lack.
        unsafe { self.variant(arguments, ending)?.executable.run(arguments, scalars) }
    }

    fn misaligned<'a>(&'a self, arguments: &'a [Binding<'_>]) -> impl Iterator<Item = bool> + 'a {
        let factors = self.spec.inputs.iter().chain([&self.spec.output]);
        factors.zip(arguments).map(|(factor, argument)| {
            self.needs_alignment && !argument.offset.wrapping_mul(factor.desc.dtype().size()).is_multiple_of(ALIGNMENT)
        })
    }

    fn variant(&self, arguments: &[Binding<'_>], ending: Ending) -> Result<Arc<Variant>> {
        let aligned = !self.misaligned(arguments).any(|is| is);
        let mut variants = self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |variant: &&Arc<Variant>| {
            variant.ending == ending
                && variant.misaligned.is_empty() == aligned
                && (aligned || self.misaligned(arguments).eq(variant.misaligned.iter().copied()))
        };
        if let Some(variant) = variants.iter().find(fits) {
            return Ok(Arc::clone(variant));
        }
        let misaligned: Vec<bool> = if aligned { Vec::new() } else { self.misaligned(arguments).collect() };
        let graph = Graph::contract(&self.spec, &self.tree.pairs, ending, &|index| aligned || !misaligned[index]);
        let executable = self.backend.compile(&lower(graph, self.backend.as_ref())?, self.options)?;
        let variant = Arc::new(Variant { ending, misaligned, executable });
        if variants.len() == MOST_VARIANTS {
            variants.remove(0);
        }
        variants.push(Arc::clone(&variant));
        Ok(variant)
    }
}

const MOST_VARIANTS: usize = 32;

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operands, device) = (self.spec.inputs.len(), &self.backend.capabilities().name);
        write!(f, "{operands} operands → {} on {device}\n{}", self.spec.output.desc, self.program)
    }
}
