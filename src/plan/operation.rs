//! Plans for descriptor operations.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::body::Body;
use super::variants::Variants;
use super::{Compiled, Given, Options, check_dtypes, choose};
use crate::backend::{Backend, Binding, Executable};
use crate::error::{Error, Result};
use crate::order::Tree;
use crate::program::{Ending, Form, Graph, Program, lower};
use crate::spec::{Factor, Operation, TensorDesc};
use crate::types::{Scalar, Unary};

pub(crate) struct CompiledOperation {
    pub spec: Operation,
    /// For a contraction that must be sliced: its plain value, which is then the one factor of `last`.
    sliced: Option<Compiled>,
    /// The operation that writes the output.
    last: Operation,
    tree: Tree,
    /// With every α at 1, and β not 0.
    program: Program,
    backend: Arc<dyn Backend>,
    options: Options,
    variants: Variants<Form, Box<dyn Executable>>,
}

fn bytes(desc: &TensorDesc) -> usize {
    desc.len() * desc.dtype().size()
}

impl CompiledOperation {
    pub fn new(spec: Operation, options: &Options, backend: &Arc<dyn Backend>) -> Result<CompiledOperation> {
        let (core, device) = (&spec.core, backend.as_ref());
        check_dtypes(device, core.dtypes().chain(spec.addend.iter().map(|addend| addend.desc.dtype())))?;
        let (mut last, mut tree, mut sliced, limit) = (spec.clone(), Tree::default(), None, options.limit(device));
        if spec.joins.is_none() && core.inputs.len() > 1 {
            let body;
            (tree, body) = choose::order(core, options, limit, backend)?;
            if let Body::Sliced(_) = body {
                let desc = TensorDesc::new(core.output.desc.shape(), core.compute)?;
                let (held, mut plain) = (bytes(&desc), core.clone());
                plain.output = Factor { desc, modes: core.output.modes.clone(), unary: Unary::Identity };
                last.core.inputs = vec![plain.output.clone()];
                let mut options = options.with_given(Given::Start(std::mem::take(&mut tree)));
                options.memory_limit = Some(limit.saturating_sub(held));
                sliced = Some(Compiled::new(plain, &options, backend).map_err(|error| match error {
                    Error::MemoryLimit { needed, .. } => {
                        Error::MemoryLimit { limit, needed: needed.saturating_add(held) }
                    }
                    other => other,
                })?);
            }
        }
        let addend = last.addend.as_ref().map(|_| last.core.inputs.len() + 1);
        let form = Form { scaled: [false; 3], addend };
        let program = lower(Graph::operation(&last, &tree.pairs, form, &|_| true), device)?;
        let factors = last.core.inputs.iter().chain([&core.output]).chain(&spec.addend);
        let variants = Variants::new(device, factors.map(|factor| factor.desc.dtype()).enumerate());
        let (backend, options) = (Arc::clone(backend), options.clone());
        let compiled = CompiledOperation { spec, sliced, last, tree, program, backend, options, variants };
        compiled.variants.get(&form, &[], |_| compiled.compile(&compiled.program))?;
        Ok(compiled)
    }

    /// The bytes of the sliced contraction's value.
    fn held(&self) -> usize {
        self.sliced.as_ref().map_or(0, |sliced| bytes(&sliced.spec.output.desc))
    }

    pub fn peak(&self) -> usize {
        self.held() + self.sliced.as_ref().map_or(0, Compiled::peak).max(self.program.peak())
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let (limit, needed) = (self.options.limit(self.backend.as_ref()), self.held() + program.peak());
        if needed > limit {
            return Err(Error::MemoryLimit { limit, needed });
        }
        self.backend.compile(program, self.options.compile)
    }

    pub fn check_scalars(&self, scalars: &[Scalar]) -> Result<()> {
        let (expected, dtype) = (self.spec.scalars(), self.spec.core.compute);
        if scalars.len() != expected {
            return Err(Error::ScalarCount { expected, actual: scalars.len() });
        }
        if !scalars.iter().all(|scalar| scalar.fits(dtype)) {
            return Err(Error::UnsupportedDType { dtype, reason: "it cannot hold the scalars that were given".into() });
        }
        Ok(())
    }

    /// Runs on the inputs, the output and the addend. Without an argument for the addend, it is the output.
    ///
    /// # Safety
    /// The arguments are on the backend's device and match the descriptors; nothing else uses the output; and the
    /// scalars have passed `check_scalars`.
    pub unsafe fn run(&self, arguments: &[Binding<'_>], scalars: &[Scalar]) -> Result<()> {
        let Some(sliced) = &self.sliced else {
            // SAFETY: the caller's promises.
            return unsafe { self.run_last(arguments, scalars) };
        };
        let (buffer, (inputs, rest)) =
            (self.backend.allocate(self.held())?, arguments.split_at(sliced.spec.inputs.len()));
        let value = [Binding { memory: buffer.memory(), offset: 0 }];
        // SAFETY: the caller's promises, and the new buffer holds the value, which is written before it is read.
        unsafe {
            sliced.run(&[inputs, &value].concat(), Ending::Store, &[])?;
            self.run_last(&[&value, rest].concat(), scalars)
        }
    }

    /// # Safety
    /// As for `run`, with the arguments of `last`.
    unsafe fn run_last(&self, arguments: &[Binding<'_>], scalars: &[Scalar]) -> Result<()> {
        let (spec, mut scalars) = (&self.last, SmallVec::<[Scalar; 3]>::from_slice(scalars));
        scalars.extend(spec.divisor.map(Scalar::from));
        let factors = if spec.joins.is_some() { scalars.len() } else { 1 };
        let form = Form {
            scaled: std::array::from_fn(|at| at < factors && scalars[at].parts() != (1.0, 0.0)),
            addend: spec.addend.as_ref().filter(|_| !scalars[1].is_zero()).map(|_| arguments.len() - 1),
        };
        let executable = self.variants.get(&form, arguments, |aligned| {
            self.compile(&lower(Graph::operation(spec, &self.tree.pairs, form, aligned), self.backend.as_ref())?)
        })?;
        // SAFETY: the caller's promises; the variant assumes no alignment that the arguments lack.
        unsafe { executable.run(arguments, &scalars) }
    }
}

impl fmt::Display for CompiledOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sliced.iter().try_for_each(|sliced| writeln!(f, "{sliced}"))?;
        let (operands, device) = (self.last.operands().count(), &self.backend.capabilities().name);
        write!(f, "{operands} operands → {} on {device}\n{}", self.spec.core.output.desc, self.program)
    }
}
