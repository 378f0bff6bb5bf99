//! A step as the patch kernel sees it.

use smallvec::SmallVec;

use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::tile::atom::{Atom, Math};
use crate::backend::cuda::tile::bytes::half_dtype;
use crate::backend::cuda::tile::problem::{self, COUNT_LIMIT};
use crate::backend::cuda::tile::tiling::ROLES;
use crate::backend::gpu::{Schedule, parts};
use crate::program::{ALIGNMENT, Access, Place, Role, Step, unsigned_pace};
use crate::types::{DType, Strides};

pub(super) const MOST_AXES: usize = 12;

/// The indices of the result, and of the dense parts that stand for it in a split sum, after those of the two inputs.
pub(super) const RESULT: usize = 2;
pub(super) const PARTIAL: usize = 3;

/// The kernel's offsets are unsigned 32-bit numbers of elements.
pub(super) const OFFSET_LIMIT: usize = 1 << 32;

/// A tensor has a say in the order of the patches if it is at least this share of the largest.
const MAJOR_SHARE: f64 = 0.125;

/// Boxes along an axis with a stride under this often end inside a line.
const NEAR_BYTES: usize = 512;

pub(super) type PerAxis = [usize; MOST_AXES];
type Roles = SmallVec<[Role; MOST_AXES]>;
pub(super) type Axes = SmallVec<[usize; MOST_AXES]>;

#[derive(Clone, Debug)]
pub(super) struct Tensor {
    pub dtype: DType,
    pub strides: PerAxis,
    /// The axes along which it moves, fastest first.
    pub order: Axes,
    pub aligned: bool,
    /// The elements from one part of a split sum to the next; 0 for the other tensors.
    pub apart: usize,
    /// The axis along which it is contiguous, and the most elements in an aligned vector along that.
    pub unit: Option<(usize, usize)>,
    pub bytes: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub extents: Axes,
    pub roles: Roles,
    pub tensors: [Tensor; 4],
    /// The axes of each role in the order of its index, fastest first.
    pub sides: [Axes; 4],
    /// The kept axes in the order in which blocks take their patches, fastest first.
    pub loops: Axes,
    pub math: Math,
    /// A copy has none.
    pub atom: Option<&'static Atom>,
    pub compute: DType,
    /// The dtype of the inputs' elements in registers, where bytes take 16 bits.
    pub held: DType,
}

impl Tensor {
    fn new(step: &Step, access: &Access, apart: usize) -> Tensor {
        let mut strides = [0; MOST_AXES];
        strides.iter_mut().zip(&access.strides).for_each(|(own, stride)| *own = stride.unsigned_abs());
        let mut order: Axes = (0..step.extents.len()).filter(|&axis| strides[axis] > 0).collect();
        order.sort_by_key(|&axis| strides[axis]);
        let widest = if access.aligned { ALIGNMENT / access.dtype.size() } else { 1 };
        let unit = order.split_first().filter(|(first, _)| strides[**first] == 1).map(|(&first, rest)| {
            (first, 1 << rest.iter().fold(widest | apart, |bits, &axis| bits | strides[axis]).trailing_zeros())
        });
        let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
        Tensor { dtype: access.dtype, strides, order, aligned: access.aligned, apart, unit, bytes }
    }
}

impl Problem {
    /// `None` unless `step` is a bare product of two tensors of one dtype or with bytes, or a bare copy, and its
    /// tensors run forwards.
    pub fn new(step: &Step, hardware: &Hardware) -> Option<Problem> {
        let is_addressable =
            |access: &Access| access.strides.iter().all(|&stride| stride >= 0) && step.reach(access).1 < OFFSET_LIMIT;
        let suits = hardware.arch >= 80
            && step.extents.len() <= MOST_AXES
            && step.extents.iter().chain([&step.terms()]).all(|&count| count < COUNT_LIMIT)
            && step.inputs.len() <= 2
            && step.lookups.is_empty()
            && step.inputs.iter().all(|input| input.is_plain())
            && step.epilogue.is_identity()
            && step.accesses().all(is_addressable);
        let (first, second) =
            (&step.inputs.first().filter(|_| suits)?.access, step.inputs.get(1).map(|input| &input.access));
        let dtype = match second {
            Some(_) => half_dtype(step).unwrap_or(first.dtype),
            _ if step.output.dtype.is_byte() => DType::U16,
            _ => step.output.dtype,
        };
        let is_half = matches!(dtype, DType::F16 | DType::BF16) || first.dtype.is_byte();
        let math = if is_half { Math::Half } else { Math::Double };
        let atom = match second {
            Some(second) if step.inputs.len() == 2 && (is_half || [second.dtype, step.compute] == [dtype; 2]) => {
                Some(Atom::find(problem::math(step, hardware).filter(|&own| own == math)?, dtype, hardware.arch)?)
            }
            None if is_copy(step) => None,
            _ => return None,
        };
        // A copy has a second input with no axes, which is never loaded.
        let none = Access { strides: Strides::from_elem(0, step.extents.len()), ..first.clone() };
        let partial = parts::one(step, Place::Workspace(0)).output;
        let tensors = [(first, 0), (second.unwrap_or(&none), 0), (&step.output, 0), (&partial, step.outputs())]
            .map(|(access, apart)| Tensor::new(step, access, apart));
        let roles = match atom {
            Some(_) => (0..step.extents.len()).map(|axis| step.role(axis)).collect(),
            None => roles_of_copy(step, &tensors),
        };
        let sides = ROLES.map(|role| side(&roles, &tensors[..PARTIAL], role));

        // Patches that share a large tensor's lines in the cache, or else its box, are taken at the same time.
        let largest = tensors[..PARTIAL].iter().map(|tensor| tensor.bytes).fold(0.0, f64::max);
        let major = || tensors[..PARTIAL].iter().filter(|tensor| tensor.bytes >= MAJOR_SHARE * largest);
        let mut loops: Axes = (0..step.kept).collect();
        loops.sort_by_key(|&axis| {
            let lacking = major().filter(|tensor| tensor.strides[axis] == 0).map(|tensor| tensor.bytes as usize).max();
            let nearest = major().map(|tensor| tensor.strides[axis]).filter(|&stride| stride > 0).min();
            let is_near = nearest.is_some_and(|stride| stride * dtype.size() < NEAR_BYTES);
            (!is_near, std::cmp::Reverse(lacking), nearest)
        });
        let extents = step.extents.iter().copied().collect();
        Some(Problem { extents, roles, tensors, sides, loops, math, atom, compute: step.compute, held: dtype })
    }

    pub fn is_copy(&self) -> bool {
        self.atom.is_none()
    }

    /// Whether threads hold this tensor's elements as they do sums: by rows and columns. A copy's input is held so.
    pub fn is_held_as_sums(&self, tensor: usize) -> bool {
        tensor == RESULT || (tensor == 0 && self.is_copy())
    }

    /// The problem with its terms in the order of `schedule`.
    pub fn following(mut self, schedule: &Schedule) -> Problem {
        self.sides[Role::Summed as usize] = schedule.spans.iter().map(|span| span.axis).collect();
        self
    }

    /// The real numbers in an element.
    pub fn parts(&self) -> usize {
        1 + usize::from(self.compute.is_complex() && !self.is_copy())
    }

    pub fn summed(&self) -> &Axes {
        &self.sides[Role::Summed as usize]
    }
}

/// Whether the step moves floating-point elements or bytes from one tensor to another, and changes none.
fn is_copy(step: &Step) -> bool {
    let [input] = &step.inputs[..] else { return false };
    let dtype = input.access.dtype;
    step.kept == step.extents.len()
        && step.term.is_identity()
        && !input.conjugate
        && input.access.place != step.output.place
        && match step.output.dtype {
            DType::F16 | DType::BF16 if dtype.is_byte() => true,
            own => own == dtype && (dtype == DType::U8 || (dtype.real().is_float() && !dtype.is_fp8())),
        }
        && (step.compute == step.output.dtype.accumulator() && step.output.strides.iter().all(|&stride| stride > 0))
}

/// The axes of a copy as columns and rows. The result and the input claim their fastest axes in turn, until there are
/// enough columns; all the rest are rows.
fn roles_of_copy(step: &Step, tensors: &[Tensor; 4]) -> Roles {
    const ENOUGH_COLUMNS: usize = 24;
    let (mut roles, mut columns) = (Roles::from_elem(Role::Left, step.extents.len()), 1);
    let first = tensors[RESULT].order.first();
    let leader = tensors[0].order.iter().find(|&axis| Some(axis) != first);
    for &axis in tensors[RESULT].order.iter().filter(|&axis| Some(axis) != leader) {
        if columns < ENOUGH_COLUMNS {
            (roles[axis], columns) = (Role::Right, columns * step.extents[axis]);
        }
    }
    roles
}

/// A role's axes as the tensor has them that is contiguous along one; of several such, or of none, the largest.
fn side(roles: &[Role], tensors: &[Tensor], role: Role) -> Axes {
    let mut axes: Axes = (0..roles.len()).filter(|&axis| roles[axis] == role).collect();
    let say = |tensor: &&Tensor| {
        let has_role = axes.iter().any(|&axis| tensor.strides[axis] > 0);
        let is_contiguous = tensor.unit.is_some_and(|(axis, _)| roles[axis] == role);
        // Every element of a larger input is loaded by the same instructions, so a far smaller one gives way.
        (has_role, (tensor.bytes * if is_contiguous { 1.0 / MAJOR_SHARE } else { 1.0 }) as usize)
    };
    let leader = tensors.iter().max_by_key(say).unwrap_or(&tensors[0]);
    axes.sort_by_key(|&axis| unsigned_pace(leader.strides[axis]));
    axes
}
