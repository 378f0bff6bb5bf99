//! A step, as a loop nest without labels.

use smallvec::SmallVec;

use super::Lookup;
use super::pointwise::{Arg, Op, Pointwise};
use super::sweep::Sweep;
use crate::types::{Binary, DType, Extents, Precision, Reducer, Strides};

/// The alignment, in bytes, of fresh buffers and temporaries that kernels may rely on.
pub(crate) const ALIGNMENT: usize = 16;

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Place {
    /// Bound by the caller at run time, with its origin.
    Argument(usize),
    /// An intermediate in device memory: an index into `Program::temporaries`.
    Temporary(usize),
    /// An intermediate that stays on chip: an index into `Group::locals`.
    Local(usize),
    /// Scratch memory of one group, from this byte of its workspace on. Only a backend's own steps lie there.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code, reason = "only a GPU has such steps"))]
    Workspace(usize),
}

/// How a step walks one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub place: Place,
    pub dtype: DType,
    /// One for each axis of the step, in elements from the origin. 0 means that the tensor lacks the axis or is
    /// broadcast along it. They may be negative; an input's may overlap.
    pub strides: Strides,
    /// Whether the origin lies on an [`ALIGNMENT`] boundary. Only reliable where `Capabilities::needs_alignment`.
    pub aligned: bool,
}

/// The key that sorts axes by their strides in one tensor: the fastest first, and those that it lacks last.
pub(crate) fn pace(stride: isize) -> usize {
    unsigned_pace(stride.unsigned_abs())
}

/// The [`pace`] of a stride of this magnitude.
pub(crate) fn unsigned_pace(stride: usize) -> usize {
    stride.wrapping_sub(1)
}

/// A load and its prologue.
///
/// The element is converted to the compute dtype, as NumPy's `astype` does. A complex element never meets a real
/// compute dtype, unless the prologue starts with a magnitude, which then comes before the conversion.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Input {
    pub access: Access,
    /// Whether the element is conjugated before all else. Only set for complex dtypes.
    pub conjugate: bool,
    /// A function of the element as operand 0. It never starts with `Conjugate`: that is folded into `conjugate`.
    pub prologue: Pointwise,
}

/// What becomes of a reduced value before it is stored. `I` is how the other tensors are read.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue<I = Input> {
    /// Tensors with stride 0 on the reduced axes. One may be the output itself, with the same place and strides, so
    /// each element is read before it is written, once.
    pub inputs: Vec<I>,
    /// A function of the reduced value as operand 0, and of the inputs as the operands after it.
    pub expression: Pointwise,
}

/// An epilogue of the form `α·value + β·addend`, which is all that BLAS has.
#[cfg(feature = "cuda")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linear<'a> {
    /// An index into the run's scalars; without one the factor is 1.
    pub alpha: Option<usize>,
    pub beta: Option<usize>,
    pub addend: Option<&'a Input>,
}

/// `output = epilogue(reduce(term(prologue(inputs))))` over a box of axes.
///
/// Steps come out of [`Step::canonical`]: no extent is 0 or 1, axes that are contiguous in every tensor are merged,
/// kept axes are sorted by falling output stride, and reduced ones by falling stride in the largest input.
///
/// A step that selects has one input, and neither a term nor an epilogue. An index counts its reduced axes in row-major
/// order, so they are never reordered. If it has several places, its last kept axis numbers them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    /// The kept axes, then the reduced ones. There may be none of either.
    pub extents: Extents,
    /// How many axes are kept. The output has stride 0 on the others and never overlaps itself or an input.
    pub kept: usize,
    /// With no input there is no reduced axis, and the value is the reducer's identity.
    pub inputs: SmallVec<[Input; 2]>,
    /// A function of the inputs. It uses all but those that give positions.
    pub term: Pointwise,
    pub reducer: Reducer,
    /// The dtype of all arithmetic; never f16 or bf16. Integers wrap at its width.
    pub compute: DType,
    pub precision: Precision,
    pub epilogue: Epilogue,
    /// The value is converted to this dtype, rounding to nearest.
    pub output: Access,
    /// The second output of [`Reducer::Select`], if it is wanted: an integer tensor of 32 or 64 bits. For an online
    /// sweep it is the peak.
    pub indices: Option<Box<Access>>,
    pub lookups: Vec<Lookup>,
    /// If it is set, the axes, the inputs and the term are as it says.
    pub sweep: Option<Box<Sweep>>,
}

impl Input {
    /// The tensor as it is.
    pub fn plain(access: Access) -> Input {
        Input { access, conjugate: false, prologue: Pointwise::default() }
    }

    /// Whether the load does no more than convert and conjugate.
    pub fn is_plain(&self) -> bool {
        self.prologue.is_identity()
    }

    /// For a complex element of a real step: the magnitude that it starts with, and the rest of the prologue.
    pub fn magnitude_first(&self, compute: DType) -> Option<(crate::types::Unary, Pointwise)> {
        let [Op::Unary(magnitude, _), rest @ ..] = self.prologue.ops() else { return None };
        let renumber = |arg| match arg {
            Arg::Result(0) => Arg::Operand(0),
            Arg::Result(index) => Arg::Result(index - 1),
            other => other,
        };
        (magnitude.is_magnitude() && self.access.dtype.is_complex() && !compute.is_complex())
            .then(|| (*magnitude, rest.iter().map(|op| op.map(renumber)).collect()))
    }
}

impl<I> Default for Epilogue<I> {
    fn default() -> Self {
        Pointwise::default().into()
    }
}

impl<I> From<Pointwise> for Epilogue<I> {
    fn from(expression: Pointwise) -> Self {
        Epilogue { inputs: Vec::new(), expression }
    }
}

impl<I> Epilogue<I> {
    /// `α·value + addend`. Any β belongs to the addend's prologue.
    pub fn linear(alpha: Option<usize>, addend: Option<I>) -> Self {
        let scaled = Pointwise::default().scaled(alpha);
        let expression = if addend.is_some() { scaled.binary(Binary::Add, Arg::Operand(1)) } else { scaled };
        Epilogue { inputs: addend.into_iter().collect(), expression }
    }

    /// This epilogue, and then `next` on its value.
    pub fn then(mut self, next: Epilogue<I>) -> Self {
        let (value, own) = (self.expression.result(), self.inputs.len());
        self.expression.inline(&next.expression, |index| if index == 0 { value } else { Arg::operand(own + index) });
        self.inputs.extend(next.inputs);
        self
    }

    /// Whether the reduced value is stored as it is.
    pub fn is_identity(&self) -> bool {
        self.expression.is_identity()
    }
}

#[cfg(feature = "cuda")]
impl Epilogue {
    pub fn as_linear(&self) -> Option<Linear<'_>> {
        let (alpha, addend) = (self.expression.scalars().next(), self.inputs.first());
        let beta = addend.and_then(|addend| addend.prologue.scalars().next());
        let is_linear = self.expression == Epilogue::linear(alpha, addend).expression
            && addend.is_none_or(|addend| addend.prologue == Pointwise::default().scaled(beta));
        is_linear.then_some(Linear { alpha, beta, addend })
    }
}

impl Step {
    /// A sum of products with no epilogue; of one input, a sum or a copy.
    pub fn new(extents: Extents, kept: usize, inputs: impl IntoIterator<Item = Input>, output: Access) -> Step {
        let inputs: SmallVec<[Input; 2]> = inputs.into_iter().collect();
        Step {
            extents,
            kept,
            term: Pointwise::product(inputs.len()),
            inputs,
            reducer: Reducer::Sum,
            compute: output.dtype.accumulator(),
            precision: Precision::Full,
            epilogue: Epilogue::default(),
            output,
            indices: None,
            lookups: Vec::new(),
            sweep: None,
        }
    }

    /// The inputs, and then those of the epilogue.
    pub fn loads(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().chain(&self.epilogue.inputs)
    }

    /// The tensors of [`Step::loads`], and then the outputs.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.loads().map(|input| &input.access).chain([&self.output]).chain(self.indices.as_deref())
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let loads = self.inputs.iter_mut().chain(&mut self.epilogue.inputs);
        loads.map(|input| &mut input.access).chain([&mut self.output]).chain(self.indices.as_deref_mut())
    }

    /// The step with every tensor aligned; `None` if they are already. Sums are planned on this, so that no address changes
    /// them.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn as_aligned(&self) -> Option<Step> {
        let mut aligned = self.accesses().any(|access| !access.aligned).then(|| self.clone())?;
        aligned.accesses_mut().for_each(|access| access.aligned = true);
        Some(aligned)
    }

    /// How many of the first axes number the rows of terms: all the kept ones but that of a selection's places.
    pub fn row_axes(&self) -> usize {
        self.kept - usize::from(self.reducer.places() > 1)
    }

    /// The number of output elements.
    pub fn outputs(&self) -> usize {
        self.extents[..self.kept].iter().fold(1, |n, &extent| n.saturating_mul(extent))
    }

    /// The number of terms in each output element.
    pub fn terms(&self) -> usize {
        self.extents[self.kept..].iter().fold(1, |n, &extent| n.saturating_mul(extent))
    }

    /// The number of elements of `access` that the step visits.
    pub fn elements(&self, access: &Access) -> usize {
        let axes = self.extents.iter().zip(&access.strides);
        axes.filter(|&(_, &stride)| stride != 0).fold(1, |n, (&extent, _)| n.saturating_mul(extent))
    }

    /// How many elements the step reaches before the origin of `access`, and after it.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn reach(&self, access: &Access) -> (usize, usize) {
        let layout = crate::types::Layout { shape: self.extents.clone(), strides: access.strides.clone() };
        layout.reach().unwrap_or((0, isize::MAX as usize))
    }

    /// The same for the tensor with this place in [`Step::accesses`], with what its lookups may add.
    #[cfg(feature = "wgpu")]
    pub fn reach_with_lookups(&self, tensor: usize, access: &Access) -> (usize, usize) {
        self.lookups_of(tensor).fold(self.reach(access), |(before, after), lookup| {
            let span = (lookup.extent - 1).saturating_mul(lookup.stride.unsigned_abs());
            if lookup.stride < 0 { (before.saturating_add(span), after) } else { (before, after.saturating_add(span)) }
        })
    }

    /// Real floating-point operations: a multiply-add is two, and a complex one eight.
    pub fn flops(&self) -> f64 {
        if let Some(swept) = self.as_sweep() {
            return swept.flops();
        }
        let (joins, sum) = (self.term.ops().len() as f64, f64::from(u8::from(self.kept < self.extents.len())));
        let each = if self.compute.is_complex() { 6.0 * joins + 2.0 * sum } else { joins + sum };
        self.outputs() as f64 * self.terms() as f64 * each
    }

    /// The fewest bytes that must move through device memory.
    pub fn bytes(&self) -> f64 {
        if !self.lookups.is_empty() {
            return self.as_strided().bytes();
        }
        let stored = self.accesses().filter(|access| !matches!(access.place, Place::Local(_)));
        stored.map(|access| self.elements(access) as f64 * access.dtype.size() as f64).sum()
    }

    /// Drops unit axes, sorts and merges the rest. The first `fixed` axes, which must be kept, stay as they are.
    pub fn canonical(mut self, fixed: usize) -> Step {
        let mut axes: SmallVec<[usize; 16]> = (fixed..self.extents.len()).filter(|&a| self.extents[a] != 1).collect();
        let mut inputs: SmallVec<[&Access; 4]> = self.inputs.iter().map(|input| &input.access).collect();
        inputs.sort_by_key(|access| std::cmp::Reverse(self.elements(access)));
        let rows = self.row_axes();
        axes.sort_by_key(|&axis| {
            let walkers = [&self.output].into_iter().chain(inputs.iter().copied());
            let stride = walkers.map(|access| access.strides[axis].unsigned_abs()).find(|&stride| stride != 0);
            let is_pinned = axis >= rows && self.reducer.selects();
            (axis >= rows, std::cmp::Reverse(stride.filter(|_| !is_pinned)))
        });
        // Each run is its extent and its fastest axis, whose strides it takes.
        let mut runs: SmallVec<[(usize, usize); 16]> = (0..fixed).map(|axis| (self.extents[axis], axis)).collect();
        for axis in axes {
            let extent = self.extents[axis];
            let continues = |outer: usize| {
                outer >= fixed
                    && (outer < rows, outer < self.kept) == (axis < rows, axis < self.kept)
                    && self.accesses().all(|a| a.strides[axis].checked_mul(extent as isize) == Some(a.strides[outer]))
            };
            match runs.last_mut() {
                Some(run) if continues(run.1) && run.0 <= isize::MAX as usize / extent => *run = (run.0 * extent, axis),
                _ => runs.push((extent, axis)),
            }
        }
        drop(inputs);
        for access in self.accesses_mut() {
            access.strides = runs.iter().map(|&(_, axis)| access.strides[axis]).collect();
        }
        self.kept = runs.iter().filter(|&&(_, axis)| axis < self.kept).count();
        self.extents = runs.iter().map(|&(extent, _)| extent).collect();
        self
    }
}
