//! Operands that Hopper's tensor memory accelerator (TMA) fetches, as boxes of a tensor map.
//!
//! The accelerator writes rows of a panel with the swizzle that `wgmma` reads, and fills what lies outside the tensor
//! with zeros. One thread starts each copy, and the warps need not meet at every step.

use smallvec::{SmallVec, smallvec};

use super::problem::{Axis, HALVES, Problem};
use super::thread_map::take_digit;
use super::tiling::{K, M, N, PerAxis, ROLES, Tiling};
use crate::backend::cuda::tensor_map::{MOST_DIMENSIONS, TensorMap};
use crate::program::{Place, Role};

/// The most elements along one dimension of a box, and the bound on a stride of 16-bit elements, as the driver has
/// them.
const LONGEST: usize = 256;
const STRIDE_LIMIT: i64 = 1 << 39;

/// The most elements from one that a box takes to the next, along a dimension.
const LONGEST_STEP: isize = 8;
/// The most boxes in a stage of an operand. One thread starts them all, so more would hold up the step.
const MOST_COPIES: usize = 8;

/// The shared memory for the barriers of all stages.
pub(super) const BARRIER_BYTES: usize = 128;

/// Dimensions of a map: each the number of one of a box's, and any jump whose axis it is.
type Mapped = SmallVec<[(u8, Option<u8>); MOST_DIMENSIONS]>;

/// How one stage of an operand is cut into equal boxes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Boxes {
    /// Each axis, and a box's length along it.
    pub dimensions: SmallVec<[(u8, u16); MOST_DIMENSIONS]>,
    /// The axes of a jump share a dimension, along which they move the box. So the accelerator does the padding.
    pub mapped: Mapped,
}

impl Boxes {
    /// `None` unless boxes give the operand's layout in shared memory.
    pub fn new(problem: &Problem, tiling: &Tiling, tensor: usize) -> Option<Boxes> {
        let (operand, unit) = (&tiling.operands[tensor], problem.unit_axis(tensor)?);
        let (tile, weights, row) = (&tiling.tile, &tiling.weights, operand.swizzle / 2);
        let along = ROLES[if operand.k_minor { K } else { [M, N][tensor] }];
        // A row that ends early is filled with zeros only at the end of the tensor.
        let whole_rows = tile[unit].is_multiple_of(row) || tile[unit] >= problem.axes[unit].extent;
        let leads = problem.axes[unit].role == along && weights[unit] == 1;
        if problem.tensors[tensor].vector < HALVES
            || operand.via_registers
            || problem.widens(tensor)
            || !whole_rows
            || !leads
        {
            return None;
        }
        let mut axes: PerAxis = problem.tensors[tensor].axes().skip(1).collect();
        axes.sort_by_key(|&axis| weights[axis]);
        let (mut boxes, mut rows) = (Boxes { dimensions: smallvec![(unit as u8, row as u16)], mapped: smallvec![] }, 1);
        for axis in axes {
            let (stride, is_column) = (problem.axes[axis].strides[tensor], problem.axes[axis].role == along);
            if stride == 0 && tile[axis] == 1 {
                continue;
            }
            let continues = !is_column && weights[axis] == rows;
            let length = if continues { tile[axis] / tile[axis].div_ceil(LONGEST) } else { 1 };
            // Each box starts a panel, or a group of eight rows.
            let aligned =
                length == tile[axis] || (weights[axis] * length).is_multiple_of(if is_column { row } else { 8 });
            // Rows that overlap or run backwards are left to the threads.
            let jump = problem.jumps_of(tensor).find(|(_, jump)| jump.spec.steps[axis] != 0);
            let pitch = jump.map_or(stride, |(_, jump)| jump.lookup.stride);
            let apart = (problem.axes[unit].extent as i64..STRIDE_LIMIT).contains(&(pitch as i64));
            if !apart || !tile[axis].is_multiple_of(length) || !aligned {
                return None;
            }
            rows *= length;
            boxes.dimensions.push((axis as u8, length as u16));
        }
        boxes.mapped = boxes.merge_jumps(problem, tile, tensor)?;
        (boxes.mapped.len() <= MOST_DIMENSIONS && boxes.count(tile) <= MOST_COPIES).then_some(boxes)
    }

    /// The dimensions of the map. `None` unless each jump has axes of its own, and a box spans at most one of those.
    fn merge_jumps(&self, problem: &Problem, tile: &[usize], tensor: usize) -> Option<Mapped> {
        let mut mapped: Mapped = (0..self.dimensions.len()).map(|at| (at as u8, None)).collect();
        for (number, jump) in problem.jumps_of(tensor) {
            let own = || self.lengths().enumerate().filter(|(_, (axis, _))| jump.spec.steps[*axis] != 0);
            let (lead, _) = own().max_by_key(|(_, (_, length))| *length)?;
            for (at, (axis, length)) in own() {
                let (step, Axis { role, extent, strides }) = (jump.spec.steps[axis], problem.axes[axis]);
                let spans_well = at == lead && (1..=LONGEST_STEP).contains(&step) && length * step as usize <= LONGEST;
                // Past the end of the axis a box finds other elements, which must not enter a sum.
                let is_whole = role != Role::Summed || extent.is_multiple_of(tile[axis]);
                let place = mapped.iter().position(|own| *own == (at as u8, None))?;
                if !(length == 1 || spans_well) || !is_whole || at == 0 || strides[tensor] != step * jump.lookup.stride
                {
                    return None;
                }
                if at == lead { mapped[place].1 = Some(number as u8) } else { _ = mapped.remove(place) }
            }
        }
        Some(mapped)
    }

    /// Each axis with a box's length along it.
    pub fn lengths(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        self.dimensions.iter().map(|&(axis, length)| (axis.into(), length.into()))
    }

    pub fn count(&self, tile: &[usize]) -> usize {
        self.lengths().map(|(axis, length)| tile[axis].div_ceil(length)).product()
    }

    /// Where a box starts in the tile, along each dimension.
    pub fn corner<'a>(&'a self, tile: &'a [usize], mut number: usize) -> impl Iterator<Item = (usize, usize)> + 'a {
        self.lengths().map(move |(axis, length)| (axis, take_digit(&mut number, tile[axis].div_ceil(length)) * length))
    }

    /// The bytes that arrive in a stage, with those that are filled in.
    pub fn bytes(&self, tile: &[usize]) -> usize {
        2 * self.count(tile) * self.lengths().map(|(_, length)| length).product::<usize>()
    }

    pub fn map(&self, problem: &Problem, tensor: usize, place: Place) -> TensorMap {
        let (rank, ones) = (self.mapped.len(), [1; MOST_DIMENSIONS]);
        let mut map = TensorMap { place, rank, extents: [1; _], strides: [0; _], lengths: ones, steps: ones };
        for (dimension, &(at, jump)) in self.mapped.iter().enumerate() {
            let (axis, length) = (usize::from(self.dimensions[usize::from(at)].0), self.dimensions[usize::from(at)].1);
            let (extent, stride, step) = match jump.map(|number| &problem.jumps[usize::from(number)]) {
                Some(jump) => {
                    (jump.lookup.extent, jump.lookup.stride, if length > 1 { jump.spec.steps[axis] } else { 1 })
                }
                None => (problem.axes[axis].extent, problem.axes[axis].strides[tensor], 1),
            };
            (map.extents[dimension], map.strides[dimension]) = (extent as u64, 2 * stride as u64);
            (map.lengths[dimension], map.steps[dimension]) = (u32::from(length) * step as u32, step as u32);
        }
        map
    }
}
