//! An expression bound to descriptors: ellipses expanded, extents reconciled, dtypes promoted.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::TensorDesc;
use crate::error::{Error, Result};
use crate::syntax::{Expression, Term};
use crate::types::{Binary, DType, Label, Mode, Modes, Precision, Reducer, Strides, Unary};

/// One tensor of an operation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Factor {
    pub desc: TensorDesc,
    /// One for each axis.
    pub modes: Modes,
    /// Applied as an input is loaded, or as the output is stored.
    pub unary: Unary,
}

impl Factor {
    /// The modes along which the tensor varies, each once, and their strides. A diagonal is a sum of strides, and an
    /// axis of extent 1 is left out, which broadcasts it.
    pub fn walk(&self) -> (Modes, Strides) {
        let (mut modes, mut strides) = (Modes::new(), Strides::new());
        for (&mode, (_, stride)) in self.modes.iter().zip(self.desc.layout().axes()).filter(|(_, axis)| axis.0 > 1) {
            match modes.iter().position(|&seen| seen == mode) {
                Some(at) => strides[at] += stride,
                None => {
                    modes.push(mode);
                    strides.push(stride);
                }
            }
        }
        (modes, strides)
    }
}

/// `output = reduce(join(inputs))` over labelled tensors, where `join` distributes over `reducer`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Contraction {
    /// By mode.
    pub labels: Vec<Label>,
    /// By mode, after broadcasting.
    pub extents: Vec<usize>,
    pub inputs: Vec<Factor>,
    /// Writable, with distinct modes.
    pub output: Factor,
    /// The runs of inputs in parentheses, inner ones first.
    pub groups: Vec<Range<usize>>,
    pub join: Binary,
    pub reducer: Reducer,
    pub compute: DType,
    /// How intermediates are stored.
    pub intermediate: DType,
    pub precision: Precision,
}

/// What is known of one label so far.
struct Seen {
    label: Label,
    extent: usize,
    /// The operand that gave the extent.
    operand: usize,
    count: usize,
}

impl Contraction {
    /// A sum of products with a fresh row-major result. `strict` refuses to broadcast an extent of 1.
    pub fn new(expression: &Expression, descs: &[TensorDesc], strict: bool) -> Result<Contraction> {
        if descs.len() != expression.inputs.len() {
            return Err(Error::InputCount { expected: expression.inputs.len(), actual: descs.len() });
        }
        let mut index: FxHashMap<Label, Mode> = FxHashMap::default();
        let (mut seen, mut inputs) = (Vec::<Seen>::new(), Vec::with_capacity(descs.len()));
        let mut ellipsis_rank = 0;
        for (operand, (term, desc)) in expression.inputs.iter().zip(descs).enumerate() {
            let (rank, named) = (desc.shape().len(), term.labels.len());
            if rank < named || (rank > named && term.ellipsis.is_none()) {
                return Err(Error::Rank { operand, rank, labels: named });
            }
            ellipsis_rank = ellipsis_rank.max(rank - named);
            let mut modes = Modes::new();
            for (label, &extent) in expand(term, rank - named).zip(desc.shape()) {
                let mode = *index.entry(label).or_insert_with(|| {
                    seen.push(Seen { label, extent, operand, count: 0 });
                    seen.len() - 1
                });
                let diagonal = modes.iter().position(|&earlier| earlier == mode).map(|axis| desc.shape()[axis]);
                if let Some(first) = diagonal.filter(|&first| first != extent) {
                    return Err(Error::Extent { label, operands: [operand; 2], extents: [first, extent] });
                }
                seen[mode].meet(extent, operand, strict)?;
                modes.push(mode);
            }
            inputs.push(Factor { desc: desc.clone(), modes, unary: Unary::Identity });
        }
        let output = expression.output.clone().unwrap_or_else(|| implicit_output(&seen));
        let modes: Modes = expand(&output, ellipsis_rank).map(|label| index[&label]).collect();
        let shape: Vec<usize> = modes.iter().map(|&mode| seen[mode].extent).collect();
        let dtype = DType::promote(descs.iter().map(TensorDesc::dtype));
        Ok(Contraction {
            labels: seen.iter().map(|seen| seen.label).collect(),
            extents: seen.iter().map(|seen| seen.extent).collect(),
            inputs,
            output: Factor { desc: TensorDesc::new(&shape, dtype)?, modes, unary: Unary::Identity },
            groups: expression.groups.clone(),
            join: Binary::Multiply,
            reducer: Reducer::Sum,
            compute: dtype.accumulator(),
            // f16 lacks the range for intermediates; bf16 has it.
            intermediate: if dtype == DType::F16 { DType::F32 } else { dtype },
            precision: Precision::Full,
        })
    }

    /// Gives the result this dtype. The arithmetic widens to it; only a real float may be rounded to a narrower one.
    pub fn set_result_dtype(&mut self, dtype: DType) -> Result<()> {
        let own = self.output.desc.dtype();
        let common = DType::promote(self.inputs.iter().map(|input| input.desc.dtype()).chain([dtype]));
        if common != dtype && !(common.is_float() && dtype.is_float()) {
            return Err(Error::UnsupportedDType { dtype, reason: format!("it cannot hold a result of {own}") });
        }
        (self.compute, self.intermediate) =
            (common.accumulator(), if common == DType::F16 { DType::F32 } else { common });
        self.output.desc = TensorDesc::new(self.output.desc.shape(), dtype)?;
        Ok(())
    }

    /// Gives the result the strides of `desc`, which must have its shape and dtype. An fp8 output asks for a result
    /// that is summed in f32 to be rounded to it.
    pub fn set_output(&mut self, desc: &TensorDesc) -> Result<()> {
        let own = &self.output.desc;
        let rounds = desc.dtype().is_fp8() && self.compute == DType::F32;
        if desc.shape() != own.shape() || (desc.dtype() != own.dtype() && !rounds) {
            let expected = format!("{}{:?}", own.dtype(), own.shape());
            return Err(Error::OutputMismatch { expected, actual: desc.to_string() });
        }
        desc.check_writable()?;
        self.output.desc = desc.clone();
        Ok(())
    }

    /// Whether there is no term to compute: the result is empty, or the sum is.
    pub fn is_empty(&self) -> bool {
        self.extents.contains(&0)
    }

    /// Every dtype that a device must have to run this.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> + '_ {
        self.inputs.iter().chain([&self.output]).map(|factor| factor.desc.dtype()).chain([self.compute])
    }
}

impl Seen {
    fn meet(&mut self, extent: usize, operand: usize, strict: bool) -> Result<()> {
        self.count += 1;
        if self.extent == 1 && extent != 1 && !strict {
            (self.extent, self.operand) = (extent, operand);
        }
        if extent == self.extent || (extent == 1 && !strict) {
            return Ok(());
        }
        Err(Error::Extent { label: self.label, operands: [self.operand, operand], extents: [self.extent, extent] })
    }
}

/// The term's labels, with `covered` axes in place of its ellipsis.
fn expand(term: &Term, covered: usize) -> impl Iterator<Item = Label> + '_ {
    let (before, after) = term.labels.split_at(term.ellipsis.unwrap_or(0));
    let dots = (0..term.ellipsis.map_or(0, |_| covered)).rev().map(Label::Ellipsis);
    before.iter().copied().chain(dots).chain(after.iter().copied())
}

/// The ellipsis, then the labels that occur once, sorted.
fn implicit_output(seen: &[Seen]) -> Term {
    let single = seen.iter().filter(|seen| seen.count == 1 && !matches!(seen.label, Label::Ellipsis(_)));
    let mut labels: Vec<Label> = single.map(|seen| seen.label).collect();
    labels.sort_unstable();
    Term { labels, ellipsis: Some(0) }
}
