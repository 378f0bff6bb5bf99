//! A step as the tile family sees it.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::atom::{Atom, Math};
use super::bytes::{factors, half_dtype, has_pairs, paired, scaled};
use super::jump::{self, Jump};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::gpu::Schedule;
use crate::backend::gpu::kernel::Function;
use crate::backend::gpu::schedule::leaders;
use crate::program::{ALIGNMENT, Access, Input, Op, Role, Step, pace};
use crate::types::{Binary, DType, Precision, Unary};

/// The tensors of `C = epilogue(A·B)`, as indices. A's kept axes give a tile's rows, and B's its columns.
pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const C: usize = 2;

/// The bytes of arguments that may grow with a step: CUDA's 4096, less two tensor maps and the fields of fixed size.
const ARGUMENT_BYTES: usize = 3584;

/// The most instructions in a prologue or an epilogue. A kernel has up to 160 inlined copies of either, and at this
/// size they outgrow the instruction cache and take seconds to compile. A longer function runs in a pass of its own.
const LONGEST_FUNCTION: usize = 128;

/// Extents, steps and work items stay below this, so that the kernel's 32-bit division is exact.
pub(super) const COUNT_LIMIT: usize = 1 << 30;

/// The 16-bit elements in a vector.
pub(super) const HALVES: usize = ALIGNMENT / 2;

/// Indices of axes.
pub(super) type Order = SmallVec<[u8; 16]>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub role: Role,
    pub extent: usize,
    pub strides: [isize; 3],
}

#[derive(Clone, Debug)]
pub(super) struct Tensor {
    pub dtype: DType,
    /// The dtype of its elements in shared memory, which is another for bytes that a loader widens.
    pub staged: DType,
    /// Its axes, fastest first.
    pub order: Order,
    /// The most elements in an aligned vector along the first of them.
    pub vector: usize,
    pub bytes: f64,
    /// The instructions for each element in its prologue, or in the result's epilogue, if it has one.
    pub function: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub axes: SmallVec<[Axis; 8]>,
    pub tensors: [Tensor; 3],
    /// The bytes of the epilogue's inputs.
    pub epilogue_bytes: f64,
    pub math: Math,
    pub compute: DType,
    /// Whether A is the step's second input.
    pub swapped: bool,
    pub schedule: Schedule,
    pub jumps: SmallVec<[Jump; 0]>,
    /// The dtypes of A and B, if each of their elements here is a pair of those. `math` is then `Half`.
    pub pairs: Option<[DType; 2]>,
    /// Which of A and B has scales, and those.
    pub scales: Option<(usize, Access)>,
    /// See [`leading_vector`].
    leading_vector: (usize, bool),
}

/// Whether axes with this role run through this tensor.
pub(super) fn spans(tensor: usize, role: Role) -> bool {
    !matches!((tensor, role), (A, Role::Right) | (B, Role::Left) | (C, Role::Summed))
}

/// Whether the dtype of `input` holds the values of its prologue exactly, so that they can replace its elements.
pub(crate) fn holds_prologue(input: &Input, compute: DType) -> bool {
    let dtype = input.access.dtype;
    let only_selects = |op: &Op| match op {
        Op::Unary(unary, _) => matches!(unary, Unary::Negate | Unary::Abs | Unary::Relu),
        Op::Binary(binary, ..) => matches!(binary, Binary::Min | Binary::Max),
        _ => false,
    };
    let widens = dtype.is_float() && compute.is_float() && dtype.size() < compute.size();
    input.is_plain()
        || dtype == compute
        || (widens && input.prologue.ops().iter().all(only_selects) && input.prologue.scalars().next().is_none())
}

/// The instructions of the prologues of the step's two inputs, and of its epilogue.
fn functions(step: &Step) -> [Option<usize>; 3] {
    let prologue = |input: &Input| (!input.is_plain()).then(|| Function::prologue(input, step.compute));
    let epilogue = (!step.epilogue.is_identity()).then(|| Function::epilogue(step));
    [prologue(&step.inputs[0]), prologue(&step.inputs[1]), epilogue].map(|function| Some(function?.instructions()))
}

/// The elements in a vector along the first axis of a product's sum, and whether blocks pad that axis to whole vectors.
pub(crate) fn leading_vector(step: &Step, math: Math) -> (usize, bool) {
    let leader = leaders(step)[0].map(|(access, _)| access.dtype.size());
    (leader.map_or(1, |size| ALIGNMENT / size), matches!(math, Math::Half | Math::Bytes))
}

/// Whether a kernel has room for the arguments and the functions of the product `step`, and of `more` tensors that its
/// loaders follow.
fn has_room(step: &Step, more: usize) -> bool {
    // An axis has a stride in each tensor, an extent and a divisor. The axis that counts bf16x3 planes may follow.
    let argument_bytes = (step.extents.len() + 1) * (8 * (step.accesses().count() + more) + 16)
        + 24 * more
        + 16 * (step.loads().map(|input| input.prologue.scalars().count() + 1).sum::<usize>()
            + step.epilogue.expression.scalars().count());
    step.is_product()
        && step.kept < step.extents.len()
        && argument_bytes <= ARGUMENT_BYTES
        && step.extents.iter().all(|&extent| extent < COUNT_LIMIT)
        && step.output.dtype.accumulator() == step.compute
        && !step.output.dtype.is_fp8()
        && functions(step).into_iter().flatten().all(|instructions| instructions <= LONGEST_FUNCTION)
}

/// How tensor cores run `step`, if a tile kernel can hold it with its prologues and its epilogue. It is never
/// [`Math::Bytes`], which [`takes_pairs`] offers beside it.
pub(crate) fn math(given: &Step, hardware: &Hardware) -> Option<Math> {
    let step = &*jump::strided(given)?;
    let more = given.lookups.len().max(given.inputs.len() - step.inputs.len());
    if !step.compute.real().is_float() || !has_room(step, more) {
        return None;
    }
    let half = half_dtype(step);
    let is_convertible = |dtype: DType| dtype.real().is_float() && (dtype != DType::BF16 || hardware.arch >= 80);
    let is_factor = |input: &Input| match input.access.dtype {
        dtype if dtype.is_byte() => half.is_some() && input.is_plain(),
        dtype => {
            is_convertible(dtype)
                && dtype.real().size() <= step.compute.real().size()
                && holds_prologue(input, step.compute)
        }
    };
    if !step.inputs.iter().all(is_factor) || !is_convertible(step.output.dtype) {
        return None;
    }
    let allowed = [
        (Math::Half, half.is_some()),
        (Math::Tf32, step.compute.real() == DType::F32 && step.precision == Precision::Tf32),
        (Math::Double, hardware.fast_f64),
    ];
    let has_atom = |math: Math| Atom::find(math, half.unwrap_or(step.compute), hardware.arch).is_some();
    allowed.into_iter().find(|&(math, is_allowed)| is_allowed && has_atom(math)).map(|(math, _)| math)
}

/// Whether [`Math::Bytes`] can run `step` as it lies in memory.
pub(crate) fn takes_pairs(step: &Step, hardware: &Hardware) -> bool {
    let has_atom = |math| Atom::for_bytes(math, factors(step), hardware.arch).is_some();
    // An epilogue works in the accumulators, which have 32 bits.
    has_pairs(step)
        && (step.compute.size() <= 4 || step.epilogue.is_identity())
        && has_room(step, 0)
        && [Math::Half, Math::Warpgroup].into_iter().any(has_atom)
        && paired(step).is_some()
}

/// The product with strides whose elements a kernel moves for `given`.
pub(super) fn product(given: &Step, math: Math) -> Option<Cow<'_, Step>> {
    if math == Math::Bytes { paired(given).map(Cow::Owned) } else { jump::strided(given) }
}

impl Problem {
    /// `given` has a [`math`].
    pub fn new(given: &Step, (math, schedule): (Math, &Schedule), swapped: bool) -> Problem {
        let (product, jumps) = (product(given, math), jump::jumps(given, swapped));
        let step = product.as_deref().unwrap_or(given);
        let (mut accesses, mut functions) =
            ([&step.inputs[0].access, &step.inputs[1].access, &step.output], functions(step));
        if swapped {
            accesses.swap(A, B);
            functions.swap(A, B);
        }
        let axis = |axis: usize| {
            let role = match (step.role(axis), swapped) {
                (Role::Left, true) => Role::Right,
                (Role::Right, true) => Role::Left,
                (role, _) => role,
            };
            Axis { role, extent: step.extents[axis], strides: accesses.map(|access| access.strides[axis]) }
        };
        let axes: SmallVec<[Axis; 8]> = (0..step.extents.len()).map(axis).collect();
        let mut tensors = [A, B, C].map(|tensor| Tensor::new(step, accesses[tensor], tensor, &axes, functions[tensor]));
        for Jump { spec, lookup, .. } in &jumps {
            // Windows overlap and picks repeat, so the tensor itself may be smaller than the strides make it.
            let rows: f64 = given.lookups_of(lookup.tensor).map(|lookup| lookup.extent as f64).product();
            let own = &mut tensors[spec.tensor].bytes;
            *own = own.min(rows * bytes(given, &given.inputs[lookup.tensor].access));
        }
        let epilogue_bytes = step.epilogue.inputs.iter().map(|input| bytes(step, &input.access)).sum();
        let (schedule, leading_vector) = (schedule.clone(), leading_vector(step, math));
        for tensor in tensors[..C].iter_mut().filter(|tensor| tensor.dtype.is_byte()) {
            tensor.staged = half_dtype(step).unwrap_or(tensor.dtype);
        }
        let pairs = (math == Math::Bytes).then(|| [A, B].map(|tensor| factors(given)[tensor ^ usize::from(swapped)]));
        let scales = scaled(given).map(|scaled| (scaled.weight ^ usize::from(swapped), scaled.scales));
        let (math, compute) = (if pairs.is_some() { Math::Half } else { math }, step.compute);
        Problem {
            axes,
            tensors,
            epilogue_bytes,
            math,
            compute,
            swapped,
            schedule,
            jumps,
            pairs,
            scales,
            leading_vector,
        }
    }

    /// Whether each step's products are summed on their own, and then added to the tile's sums in full f32.
    pub fn promotes(&self) -> bool {
        self.math == Math::Bf16x3 || (self.pairs.is_some() && self.compute.is_float())
    }

    /// Whether a loader widens the bytes of this tensor.
    pub fn widens(&self, tensor: usize) -> bool {
        self.tensors[tensor].staged != self.tensors[tensor].dtype
    }

    /// The scales of this tensor, if it has any.
    pub fn scales_of(&self, tensor: usize) -> Option<&Access> {
        self.scales.as_ref().filter(|scales| scales.0 == tensor).map(|scales| &scales.1)
    }

    /// The schedule with blocks of about `limit` terms, if those give the same bits; else as it is. `granule` is what
    /// keeps the vectors along its first axis whole.
    pub fn blocks(&self, limit: usize, granule: usize) -> Schedule {
        // Where each block is summed on its own, its size shows in the bits.
        let ways = [(granule, true), self.leading_vector].into_iter().filter(|_| !self.promotes());
        let mut resized = ways.filter_map(|(vector, pads)| self.schedule.resized(limit, vector, pads));
        resized.next().unwrap_or_else(|| self.schedule.clone())
    }

    /// The input of `step` that is A or B.
    pub fn factor<'a>(&self, step: &'a Step, tensor: usize) -> &'a Input {
        &step.inputs[tensor ^ usize::from(self.swapped)]
    }

    pub fn jumps_of(&self, tensor: usize) -> impl Iterator<Item = (usize, &Jump)> + Clone {
        self.jumps.iter().enumerate().filter(move |(_, jump)| jump.spec.tensor == tensor)
    }

    /// The axis that counts planes, which every tile covers.
    pub fn plane_axis(&self) -> Option<usize> {
        (self.math == Math::Bf16x3).then(|| self.axes.len() - 1)
    }

    /// The axes of `tensor` with this role, fastest first, without the one that counts planes.
    pub fn axes_of(&self, tensor: usize, role: Role) -> impl Iterator<Item = usize> + Clone + '_ {
        self.tensors[tensor].axes().filter(move |&axis| self.axes[axis].role == role && Some(axis) != self.plane_axis())
    }

    /// The product of the extents with this role.
    pub fn size(&self, role: Role) -> usize {
        self.axes.iter().filter(|axis| axis.role == role).fold(1, |size, axis| size.saturating_mul(axis.extent))
    }

    /// The axis along which `tensor` is contiguous.
    pub fn unit_axis(&self, tensor: usize) -> Option<usize> {
        self.tensors[tensor].axes().next().filter(|&axis| self.axes[axis].strides[tensor] == 1)
    }

    /// The contiguous axis of `tensor`, if that is a 16-bit input whose rows along the axis do not all start on a
    /// vector.
    pub fn misaligned_rows(&self, tensor: usize) -> Option<usize> {
        let misaligned = self.math == Math::Half && tensor != C && self.tensors[tensor].vector < HALVES;
        let misaligned = misaligned && !self.widens(tensor) && self.jumps_of(tensor).next().is_none();
        self.unit_axis(tensor).filter(|&axis| misaligned && self.axes[axis].role != Role::Batch)
    }

    /// Tiles cut each axis at multiples of these, so that vectors along it stay whole.
    pub fn granules(&self, realigns: bool) -> SmallVec<[usize; 8]> {
        let mut granules = smallvec![1; self.axes.len()];
        for (index, tensor) in self.tensors.iter().enumerate() {
            if let Some(axis) = tensor.axes().next() {
                let vector = if realigns && self.misaligned_rows(index).is_some() { HALVES } else { tensor.vector };
                granules[axis] = vector.max(granules[axis]);
            }
        }
        granules
    }
}

fn bytes(step: &Step, access: &Access) -> f64 {
    step.elements(access) as f64 * access.dtype.size() as f64
}

impl Tensor {
    fn new(step: &Step, access: &Access, tensor: usize, axes: &[Axis], function: Option<usize>) -> Tensor {
        let stride = |axis: u8| access.strides[usize::from(axis)];
        let mut order: Order = (0..axes.len() as u8).filter(|&a| spans(tensor, axes[usize::from(a)].role)).collect();
        order.sort_by_key(|&axis| pace(stride(axis)));
        let vector = match order.split_first() {
            Some((&first, rest)) if access.aligned && stride(first) == 1 => {
                let widest = ALIGNMENT / access.dtype.size();
                1 << rest.iter().fold(widest, |bits, &axis| bits | stride(axis).unsigned_abs()).trailing_zeros()
            }
            _ => 1,
        };
        Tensor { dtype: access.dtype, staged: access.dtype, order, vector, bytes: bytes(step, access), function }
    }

    pub fn axes(&self) -> impl Iterator<Item = usize> + Clone + '_ {
        self.order.iter().map(|&axis| usize::from(axis))
    }
}
