//! The one kind of step, as a loop nest without labels, and groups of steps.

use smallvec::SmallVec;

use crate::types::{Binary, DType, Extents, Precision, Reducer, Strides, Unary};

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

/// A load and its prologue: `scale · unary(convert(element))`, in the compute dtype.
///
/// Conversion is NumPy's `astype`. A complex element never meets a real compute dtype, unless `unary` is a
/// magnitude, which then comes first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Input {
    pub access: Access,
    /// Whether the element is conjugated before all else. Only set for complex dtypes.
    pub conjugate: bool,
    /// Never `Conjugate` directly on an element: that is folded into `conjugate`.
    pub unary: Unary,
    /// An index into the run's scalars.
    pub scale: Option<usize>,
}

/// What happens to a reduced value before it is stored: `unary(alpha · value + addend)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    /// An index into the run's scalars: what a sum of one input is divided by first, to give its mean.
    pub divisor: Option<usize>,
    /// An index into the run's scalars.
    pub alpha: Option<usize>,
    /// `β · op(C)`, with stride 0 on the reduced axes. It may be the output itself, with the same place and strides,
    /// so each element is read before it is written, once. With β = 0 the caller runs a program without it.
    pub addend: Option<Input>,
    pub unary: Unary,
}

/// `output = epilogue(reduce(join(prologue(inputs))))` over a box of axes.
///
/// Steps come out of [`Step::canonical`]: no extent is 0 or 1, axes that are contiguous in every tensor are merged,
/// kept axes are sorted by falling output stride, and reduced ones by falling stride in the largest input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    /// The kept axes, then the reduced ones. There may be none of either.
    pub extents: Extents,
    /// How many axes are kept. The output has stride 0 on the others and never overlaps itself or an input.
    pub kept: usize,
    /// With no input there is no reduced axis, and the value is the reducer's identity.
    pub inputs: SmallVec<[Input; 2]>,
    /// Folds the inputs from the left: one fewer than they are.
    pub joins: SmallVec<[Binary; 2]>,
    pub reducer: Reducer,
    /// The dtype of all arithmetic; never f16 or bf16. Integers wrap at its width.
    pub compute: DType,
    pub precision: Precision,
    pub epilogue: Epilogue,
    /// The value is converted to this dtype, rounding to nearest.
    pub output: Access,
}

/// The part that an axis plays in a product of two inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Kept, and in both inputs or in neither.
    Batch,
    /// Kept, and in the first input only.
    Left,
    /// Kept, and in the second input only.
    Right,
    /// Reduced. One of the inputs may lack it.
    Summed,
}

impl Input {
    /// Whether the prologue does no more than convert and conjugate.
    pub fn is_plain(&self) -> bool {
        self.unary == Unary::Identity && self.scale.is_none()
    }
}

impl Step {
    /// The inputs, the addend and then the output.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.inputs.iter().chain(&self.epilogue.addend).map(|input| &input.access).chain([&self.output])
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let loads = self.inputs.iter_mut().chain(&mut self.epilogue.addend);
        loads.map(|input| &mut input.access).chain([&mut self.output])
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

    /// Real floating-point operations: a multiply-add is two, and a complex one eight.
    pub fn flops(&self) -> f64 {
        let (joins, sum) = (self.joins.len() as f64, f64::from(u8::from(self.kept < self.extents.len())));
        let each = if self.compute.is_complex() { 6.0 * joins + 2.0 * sum } else { joins + sum };
        self.outputs() as f64 * self.terms() as f64 * each
    }

    /// The fewest bytes that must move through device memory.
    pub fn bytes(&self) -> f64 {
        let stored = self.accesses().filter(|access| !matches!(access.place, Place::Local(_)));
        stored.map(|access| self.elements(access) as f64 * access.dtype.size() as f64).sum()
    }

    /// Whether this is a sum of products of two inputs, whatever their prologues and the epilogue.
    pub fn is_product(&self) -> bool {
        self.joins[..] == [Binary::Multiply] && self.reducer == Reducer::Sum
    }

    /// The role of `axis` in a step with two inputs.
    pub fn role(&self, axis: usize) -> Role {
        let has = |input: usize| self.inputs[input].access.strides[axis] != 0;
        match (axis < self.kept, has(0), has(1)) {
            (false, ..) => Role::Summed,
            (true, true, false) => Role::Left,
            (true, false, true) => Role::Right,
            _ => Role::Batch,
        }
    }

    /// The axes with this role, slowest first.
    pub fn axes(&self, role: Role) -> impl DoubleEndedIterator<Item = usize> + '_ {
        (0..self.extents.len()).filter(move |&axis| self.role(axis) == role)
    }

    /// Drops unit axes, sorts and merges the rest. The first `fixed` axes, which must be kept, stay as they are.
    pub fn canonical(mut self, fixed: usize) -> Step {
        let mut axes: SmallVec<[usize; 16]> = (fixed..self.extents.len()).filter(|&a| self.extents[a] != 1).collect();
        let mut inputs: SmallVec<[&Access; 4]> = self.inputs.iter().map(|input| &input.access).collect();
        inputs.sort_by_key(|access| std::cmp::Reverse(self.elements(access)));
        axes.sort_by_key(|&axis| {
            let walkers = [&self.output].into_iter().chain(inputs.iter().copied());
            let stride = walkers.map(|access| access.strides[axis].unsigned_abs()).find(|&stride| stride != 0);
            (axis >= self.kept, std::cmp::Reverse(stride))
        });
        // Each run is its extent and its fastest axis, whose strides it takes.
        let mut runs: SmallVec<[(usize, usize); 16]> = (0..fixed).map(|axis| (self.extents[axis], axis)).collect();
        for axis in axes {
            let extent = self.extents[axis];
            let continues = |outer: usize| {
                outer >= fixed
                    && (outer < self.kept) == (axis < self.kept)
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

/// An intermediate of a group, for one coordinate of the outer axes. It is dense, and written by one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Local {
    pub dtype: DType,
    pub elements: usize,
}

/// Steps that a backend runs as one unit: for each coordinate of the outer axes, all the steps in order.
///
/// A single step has no outer axis and no local. In a longer group every step but the last writes a local, which has
/// stride 0 on the outer axes; and only the last has an epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Group {
    /// How many leading axes all the steps share. They are kept, and have the same extents in each.
    pub outer: usize,
    pub steps: SmallVec<[Step; 1]>,
    pub locals: Vec<Local>,
}

impl Group {
    pub fn single(step: Step) -> Group {
        Group { outer: 0, steps: smallvec::smallvec![step], locals: Vec::new() }
    }

    pub fn flops(&self) -> f64 {
        self.steps.iter().map(Step::flops).sum()
    }

    pub fn bytes(&self) -> f64 {
        self.steps.iter().map(Step::bytes).sum()
    }

    /// How many scalars a run must be given.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn scalars(&self) -> usize {
        let indices = self.steps.iter().flat_map(|Step { inputs, epilogue, .. }| {
            inputs.iter().chain(&epilogue.addend).map(|input| input.scale).chain([epilogue.alpha, epilogue.divisor])
        });
        indices.flatten().max().map_or(0, |last| last + 1)
    }
}
