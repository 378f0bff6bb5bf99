//! How each operand's part of a tile gets to shared memory, and how it lies there.

use super::atom::Math;
use super::problem::{HALVES, Problem};
use super::tiling::{G, K, M, N, ROLES, SMALL_EXTENT, Tiling};
use crate::backend::gpu::timing::LINE;
use crate::program::{ALIGNMENT, Role};

/// The bytes after which the 128-byte swizzle repeats.
pub(super) const SWIZZLE_PERIOD: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    /// Whether neighbouring terms are neighbours in shared memory, and not neighbouring rows or columns.
    pub k_minor: bool,
    /// The elements that a thread loads at once.
    pub vector: usize,
    /// Whether elements pass through registers, being too small for an asynchronous copy.
    pub via_registers: bool,
    /// Whether its rows arrive as the vectors that are aligned in device memory, and are then shifted into place.
    pub realigned: bool,
    /// Whether all tiles use the same elements, which are then loaded once.
    pub resident: bool,
    /// The stages of shared memory that it has: if it is resident, one for each step.
    pub stages: usize,
    /// The rows of one matrix, and the bytes from each to the next.
    pub rows: usize,
    pub pitch: usize,
    /// For `wgmma`, the bytes of a row that lie in one panel: 64 or 128.
    pub swizzle: usize,
    /// The bytes from one matrix of a batch to the next.
    pub matrix: usize,
    /// The bytes of one stage. After the matrices, each realigned row has room for one more vector.
    pub bytes: usize,
    /// For an operand whose copies are widened, the bytes of a stage of those; else 0. Only that ring is deep, and the
    /// widened matrices have a short one.
    pub narrow_bytes: usize,
}

/// The least `pitch >= bytes` that is an odd multiple of `unit`, so that neighbouring rows start in other banks.
fn odd_multiple(bytes: usize, unit: usize) -> usize {
    (bytes.div_ceil(unit) | 1) * unit
}

impl Operand {
    pub const EMPTY: Operand = Operand {
        k_minor: true,
        vector: 1,
        via_registers: false,
        realigned: false,
        resident: false,
        stages: 0,
        rows: 0,
        pitch: 0,
        swizzle: 0,
        matrix: 0,
        bytes: 0,
        narrow_bytes: 0,
    };

    /// With `resident_steps`, an operand that all tiles share is resident even if its sum takes several steps.
    pub fn new(problem: &Problem, tiling: &Tiling, tensor: usize, resident_steps: bool) -> Operand {
        let (outer_role, size) = ([M, N][tensor], problem.tensors[tensor].staged.size());
        let unit = problem.unit_axis(tensor).filter(|&axis| tiling.tile[axis] > 1);
        let k_minor = unit.is_none_or(|axis| problem.axes[axis].role != ROLES[outer_role]);
        let kept = |axis: usize| {
            resident_steps && problem.axes[axis].role == Role::Summed && problem.size(Role::Summed) <= SMALL_EXTENT
        };
        let is_shared = problem.tensors[tensor].axes().all(|axis| kept(axis) || !tiling.loops(problem, axis));
        let resident = is_shared && problem.tensors[tensor].function.is_none() && problem.scales_of(tensor).is_none();
        let (mut vector, mut via_registers) = (1, size == 2);
        if let Some(axis) = unit {
            let widest = 1 << (problem.tensors[tensor].vector | tiling.tile[axis]).trailing_zeros();
            // Nothing waits to widen a resident operand's copies, and older cards cannot cut a copy at an odd byte.
            let may_copy = !problem.widens(tensor) || (!resident && problem.axes[axis].extent.is_multiple_of(2));
            let is_vector = widest * problem.tensors[tensor].dtype.size() >= 4;
            if tiling.weights[axis] == 1 && problem.axes[axis].role != Role::Batch && is_vector && may_copy {
                (vector, via_registers) = (widest, false);
            } else if via_registers {
                vector = 1 << (widest | problem.axes[axis].extent).trailing_zeros();
            }
        }
        let (outer, depth) = (tiling.padded(outer_role), tiling.padded(K));
        let (rows, columns) = if k_minor { (outer, depth) } else { (depth, outer) };
        let swizzle = if k_minor && columns * size % 128 == 64 { 64 } else { 128 };
        // The pitch lets a warp load its fragments without bank conflicts, where no swizzle does that.
        let pitch = match (tiling.math, size, k_minor) {
            (Math::Warpgroup | Math::Bf16x3, ..) => (columns * size).next_multiple_of(swizzle),
            (_, 2, _) | (_, 4, true) => odd_multiple(columns * size, 16),
            (_, 16, true) => odd_multiple(columns * size, 64),
            _ => odd_multiple(columns * size, 32),
        };
        let matrix = if tiling.sizes[G] > 1 { odd_multiple(rows * pitch, 16) } else { rows * pitch };
        let stages = if resident { tiling.count(problem, true) } else { tiling.stages };
        let bytes = matrix * tiling.padded(G);
        Operand {
            k_minor,
            vector,
            via_registers,
            realigned: false,
            resident,
            stages,
            rows,
            pitch,
            swizzle,
            matrix,
            bytes,
            narrow_bytes: 0,
        }
    }
}

impl Tiling {
    /// Gives an operand room for its bytes as they arrive, if it has some that are copied asynchronously.
    pub fn add_narrow_stages(&mut self, problem: &Problem, tensor: usize) {
        if problem.widens(tensor) && !self.operands[tensor].via_registers {
            let (map, operand) = (self.thread_map(tensor, &problem.tensors[tensor].order), &mut self.operands[tensor]);
            operand.narrow_bytes = (map.passes() * map.threads() * operand.vector).next_multiple_of(LINE);
        }
    }

    /// Makes an operand a realigned one, if its rows are whole vectors in shared memory and one warp can take each.
    pub fn realign(&mut self, problem: &Problem, tensor: usize) {
        let suits = |&axis: &usize| {
            self.weights[axis] == 1 && self.tile[axis].is_multiple_of(HALVES) && self.tile[axis] <= 32 * HALVES
        };
        if self.operands[tensor].resident || problem.misaligned_rows(tensor).filter(suits).is_none() {
            return;
        }
        self.operands[tensor] =
            Operand { vector: HALVES, via_registers: false, realigned: true, ..self.operands[tensor] };
        let map = self.thread_map(tensor, &problem.tensors[tensor].order);
        // A swizzled matrix starts on a whole period of its pattern.
        let boundary = if self.math.is_warpgroup() { SWIZZLE_PERIOD } else { ALIGNMENT };
        self.operands[tensor].bytes += (map.passes() * map.rows() * ALIGNMENT).next_multiple_of(boundary);
    }
}
