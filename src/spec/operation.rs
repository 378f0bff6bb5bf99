//! Operations that are described by operands with integer modes, and their checks.

use super::operators::{check_binary, check_reducer, check_unary};
use super::{Contraction, Factor, TensorDesc};
use crate::error::{Error, Result};
use crate::syntax::Expression;
use crate::types::{Binary, DType, Precision, Reduce, Reducer, Semiring, Unary};

/// A tensor's part in an [`Operation`](crate::Operation): its descriptor, a mode for each axis, and a unary operator.
/// Axes with the same mode run together; twice in one input, they take its diagonal.
///
/// ```
/// use einfold::{DType, OperandDesc, TensorDesc, Unary};
/// let matrix = TensorDesc::new(&[2, 3], DType::F32)?;
/// let magnitudes = OperandDesc::new(matrix.clone(), &[0, 1])?.unary(Unary::Abs);
/// assert!(OperandDesc::new(matrix, &[0]).is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperandDesc {
    pub(crate) desc: TensorDesc,
    pub(crate) modes: Vec<i64>,
    unary: Unary,
}

impl OperandDesc {
    /// An operand with no operator.
    ///
    /// # Errors
    /// [`Error::Descriptor`] unless there is one mode for each axis.
    pub fn new(desc: TensorDesc, modes: &[i64]) -> Result<OperandDesc> {
        if modes.len() != desc.shape().len() {
            return Err(Error::descriptor(format!("{} modes were given for {desc}", modes.len())));
        }
        Ok(OperandDesc { desc, modes: modes.to_vec(), unary: Unary::Identity })
    }

    /// The operator on each element: as an input is loaded, or as the output is stored.
    #[must_use]
    pub fn unary(mut self, unary: Unary) -> OperandDesc {
        self.unary = unary;
        self
    }

    /// The dtype of the elements after the operator.
    fn yields(&self) -> DType {
        if self.unary == Unary::Abs { self.desc.dtype().real() } else { self.desc.dtype() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Contraction,
    /// A permutation has no join.
    Elementwise(Vec<Binary>),
    Reduction(Reduce),
}

/// An operation as the user described it, not yet checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Description {
    pub kind: Kind,
    pub inputs: Vec<OperandDesc>,
    pub addend: Option<OperandDesc>,
    pub output: OperandDesc,
    pub compute: Option<DType>,
    pub precision: Precision,
    pub semiring: Semiring,
}

/// A valid operation. Its arguments are the inputs, the output and then the addend.
#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub core: Contraction,
    /// For an elementwise operation, which has a scalar for each input. The others have α, and β with an addend.
    pub joins: Option<Vec<Binary>>,
    pub addend: Option<Factor>,
    /// What the sum is divided by, for a mean.
    pub divisor: Option<f64>,
}

impl Description {
    pub fn new(kind: Kind, inputs: &[OperandDesc], addend: Option<&OperandDesc>, output: &OperandDesc) -> Description {
        let (precision, semiring) = Default::default();
        let (inputs, addend, output) = (inputs.to_vec(), addend.cloned(), output.clone());
        Description { kind, inputs, addend, output, compute: None, precision, semiring }
    }

    /// The inputs' common dtype, or the output's where that holds more.
    fn natural_dtype(&self) -> DType {
        let common = DType::promote(self.inputs.iter().chain(&self.addend).map(OperandDesc::yields));
        let common = if self.kind == Kind::Reduction(Reduce::MaxAbs) { common.real() } else { common };
        let output = self.output.desc.dtype();
        match (common.real().is_float(), output.real().is_float()) {
            _ if matches!(self.kind, Kind::Reduction(Reduce::Any | Reduce::All)) => DType::Bool,
            (true, true) => DType::promote([common, output]),
            (false, true) => output,
            // No unsigned dtype holds a negative number.
            (false, false) if common.is_signed_integer() && output.size() > common.size() => {
                if output.is_signed_integer() { output } else { DType::I64 }
            }
            (false, false) if common == DType::Bool || output.size() > common.size() => output,
            _ => common,
        }
    }

    pub fn check(&self) -> Result<Operation> {
        let expected = match &self.kind {
            Kind::Elementwise(joins) if joins.len() > 2 => {
                return Err(Error::descriptor("an elementwise operation joins at most three operands"));
            }
            Kind::Elementwise(joins) => joins.len() + 1,
            _ => self.inputs.len().max(1),
        };
        if self.inputs.len() != expected {
            return Err(Error::InputCount { expected, actual: self.inputs.len() });
        }
        if self.semiring != Semiring::SumProduct && self.kind != Kind::Contraction {
            return Err(Error::descriptor("only a contraction takes a semiring"));
        }
        let mut operation = self.bind_modes()?;
        let core = &mut operation.core;
        let dtype = self.compute.unwrap_or_else(|| self.natural_dtype()).promoted();
        (core.compute, core.precision) = (dtype.accumulator(), self.precision);
        core.intermediate = if dtype == DType::F16 { DType::F32 } else { dtype };
        match &self.kind {
            Kind::Contraction => core.set_semiring(self.semiring)?,
            Kind::Elementwise(joins) => {
                joins.iter().try_for_each(|&join| check_binary(join, core.compute))?;
                operation.joins = Some(joins.clone());
            }
            Kind::Reduction(reduce) => operation.divisor = set_reduction(core, *reduce)?,
        }
        operation.check_modes()?;
        operation.check_operators()?;
        Ok(operation)
    }

    /// Reconciles the extents of all the operands, the output among them.
    fn bind_modes(&self) -> Result<Operation> {
        let operands = || self.inputs.iter().chain(&self.addend).chain([&self.output]);
        let modes = operands().map(|operand| &operand.modes[..]);
        let expression = Expression::from_integers(modes, Some(&self.output.modes))?;
        let descs: Vec<TensorDesc> = operands().map(|operand| operand.desc.clone()).collect();
        let mut core = Contraction::new(&expression, &descs, false)?;
        core.inputs.iter_mut().zip(operands()).for_each(|(factor, operand)| factor.unary = operand.unary);
        let (shape, output) = (core.output.desc.shape(), &self.output.desc);
        if shape != output.shape() {
            return Err(Error::OutputMismatch { expected: format!("of shape {shape:?}"), actual: output.to_string() });
        }
        output.check_writable()?;
        let mut others = core.inputs.split_off(self.inputs.len());
        core.output = others.swap_remove(others.len() - 1);
        Ok(Operation { core, joins: None, addend: others.pop(), divisor: None })
    }
}

/// Returns the count of a mean.
fn set_reduction(core: &mut Contraction, reduce: Reduce) -> Result<Option<f64>> {
    let reduced = (0..core.extents.len()).filter(|mode| !core.output.modes.contains(mode));
    let terms: f64 = reduced.map(|mode| core.extents[mode] as f64).product();
    let (input, compute) = (&mut core.inputs[0], core.compute);
    let unsupported = |reason: &str| Err(Error::UnsupportedDType { dtype: compute, reason: reason.into() });
    core.reducer = reduce.reducer();
    check_reducer(core.reducer, compute)?;
    match reduce {
        Reduce::TopK(_) => return Err(Error::descriptor("top-k has no mode for its k; use `Reduction`")),
        Reduce::Mean if !compute.real().is_float() => return unsupported("a mean needs a floating-point dtype"),
        Reduce::Any | Reduce::All if compute != DType::Bool => return unsupported("any and all compute in bool"),
        Reduce::Mean | Reduce::Min | Reduce::Max if terms == 0.0 => return Err(Error::EmptyReduction { reduce }),
        Reduce::MaxAbs | Reduce::Any | Reduce::All => {
            if !matches!(input.unary, Unary::Identity | Unary::Abs) {
                return Err(Error::descriptor(format!("{reduce:?} takes no operator on its input")));
            }
            if reduce == Reduce::MaxAbs || input.desc.dtype().is_complex() {
                input.unary = Unary::Abs;
            }
            if reduce == Reduce::MaxAbs && terms == 0.0 {
                core.reducer = Reducer::Sum;
            }
        }
        _ => {}
    }
    Ok((reduce == Reduce::Mean).then_some(terms))
}

impl Operation {
    /// The inputs and then the addend, as a run takes them.
    pub fn operands(&self) -> impl Iterator<Item = &Factor> {
        self.core.inputs.iter().chain(&self.addend)
    }

    pub fn scalars(&self) -> usize {
        if self.joins.is_some() { self.core.inputs.len() } else { 1 + usize::from(self.addend.is_some()) }
    }

    fn check_modes(&self) -> Result<()> {
        let core = &self.core;
        let fault = |mode: usize, what: &str| Err(Error::descriptor(format!("mode {} {what}", core.labels[mode])));
        let unreduced = core.inputs.iter().filter(|_| self.joins.is_some()).chain(&self.addend);
        for (&mode, &extent) in unreduced.flat_map(|factor| factor.modes.iter().zip(factor.desc.shape())) {
            if extent != 1 && !core.output.modes.contains(&mode) {
                return fault(mode, "is not reduced here, so the output must have it");
            }
        }
        if core.inputs.len() > 1 && self.joins.is_none() {
            let mut walked = vec![false; core.extents.len()];
            core.inputs.iter().flat_map(|factor| factor.walk().0).for_each(|mode| walked[mode] = true);
            if let Some(mode) = core.output.walk().0.into_iter().find(|&mode| !walked[mode]) {
                return fault(mode, "of the output has its extent in no factor");
            }
        }
        Ok(())
    }

    fn check_operators(&self) -> Result<()> {
        let (compute, output) = (self.core.compute, &self.core.output);
        let loses = |from: DType, unary: Unary, to: DType| from.is_complex() && !to.is_complex() && unary != Unary::Abs;
        let lost = |dtype| {
            Err(Error::UnsupportedDType { dtype, reason: "the imaginary parts would be lost; take `Abs`".into() })
        };
        for factor in self.operands() {
            check_unary(factor.unary, compute)?;
            if loses(factor.desc.dtype(), factor.unary, compute) {
                return lost(compute);
            }
        }
        if loses(compute, output.unary, output.desc.dtype()) {
            return lost(output.desc.dtype());
        }
        check_unary(output.unary, compute)
    }
}
