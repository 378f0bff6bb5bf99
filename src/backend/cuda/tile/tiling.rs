//! A box over the axes, and what follows from it: the warps' shares and the operands' layouts in shared memory.

use smallvec::{SmallVec, smallvec};

use super::bulk::{BARRIER_BYTES, Boxes};
pub(super) use super::problem::Math;
use super::problem::{A, B, C, HALVES, Order, Problem};
use super::walk::Walk;
use crate::backend::cuda::hardware::Hardware;
use crate::program::{ALIGNMENT, Role};

/// The roles, in the order in which arrays hold them.
pub(super) const ROLES: [Role; 4] = [Role::Batch, Role::Left, Role::Right, Role::Summed];
pub(super) const G: usize = Role::Batch as usize;
pub(super) const M: usize = Role::Left as usize;
pub(super) const N: usize = Role::Right as usize;
pub(super) const K: usize = Role::Summed as usize;

/// For each role, the two tensors whose runs its box serves.
const SERVED: [[usize; 2]; 4] = [[A, C], [A, C], [B, C], [A, B]];

/// Extents up to this shape a tile. Larger ones only count tiles, so that they can drift under one kernel.
pub(crate) const SMALL_EXTENT: usize = 128;

/// The bytes in a run of the result from which shifting it pays. Its padding is then under an eighth.
const SHORTEST_SHIFTED: usize = 128;

/// The free choices. A tiling follows from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Knobs {
    /// Whether the second input gives the rows.
    pub swapped: bool,
    pub warpgroup: bool,
    /// For each role, the most elements in the box.
    pub limits: [u16; 4],
    /// For each role, how many of those follow the first of its tensors before the second has a say.
    pub leads: [u16; 4],
    pub warps: u8,
    pub stages: u8,
    /// Whether results leave through shared memory.
    pub staged: bool,
    /// Whether an operand that all tiles share stays in shared memory even if its sum takes several steps.
    pub keeps: bool,
    /// Whether staged results leave during the next tile's products.
    pub defers: bool,
    /// Whether the tensor memory accelerator fetches the operands, if it can.
    pub bulk: bool,
    /// Whether 16-bit operands with unaligned rows are shifted, if they can be.
    pub shifts: bool,
}

/// How an operand's part of a tile gets to shared memory, and how it lies there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    /// Whether neighbouring terms are neighbours in shared memory, and not neighbouring rows or columns.
    pub k_minor: bool,
    /// The elements that a thread loads at once.
    pub vector: usize,
    /// Whether elements pass through registers, being too small for an asynchronous copy.
    pub held: bool,
    /// Whether its rows arrive as the vectors that are aligned in device memory, and are then shifted into place.
    pub shifted: bool,
    /// Whether all tiles use the same elements, which are then loaded once.
    pub resident: bool,
    /// The stages of shared memory that it has: if it is resident, one for each step.
    pub stages: usize,
    /// The rows of one matrix, and the bytes from each to the next.
    pub rows: usize,
    pub pitch: usize,
    /// For `wgmma`, the bytes of a row that lie in one panel: 64 or 128.
    pub width: usize,
    /// The bytes from one matrix of a batch to the next.
    pub matrix: usize,
    /// The bytes of one stage. After the matrices, each shifted row has room for one more vector.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub bytes: usize,
    /// The axis along which another tile continues it.
    pub next: Option<usize>,
}

/// One number for each axis.
pub(super) type PerAxis = SmallVec<[usize; 8]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub math: Math,
    /// The box.
    pub tile: PerAxis,
    /// What a step along each axis adds to the index within its role.
    pub weights: PerAxis,
    /// For each role, the elements in the box.
    pub sizes: [usize; 4],
    /// The warps along the batch, the rows and the columns.
    pub warps: [usize; 3],
    /// What one warp has of each: matrices, sets of 16 rows and sets of 8 columns.
    pub each: [usize; 3],
    pub operands: [Operand; 2],
    /// If the tensor memory accelerator fetches, then it does so for each operand that is not resident.
    pub boxes: [Option<Boxes>; 2],
    /// The elements of the result that a thread stores at once.
    pub vector: usize,
    /// If staged results have no aligned vectors, the axes of their runs, fastest first; else none. Each run then leaves
    /// as the vectors that are aligned in device memory, and the odd elements at its two ends.
    pub shifted: Order,
    /// Whether a thread's two neighbouring columns are stored together, to shared memory if `staged`.
    pub paired: bool,
    pub staged: bool,
    pub stages: usize,
    pub defers: bool,
    /// Whether a step starts its products before its copies, which pays when tiles take many steps.
    pub fetches_late: bool,
    /// The blocks that should fit on a multiprocessor.
    pub blocks: usize,
}

/// The largest cut of an axis within `room` that wastes little. It may round the extent up.
fn cut(extent: usize, granule: usize, room: usize) -> usize {
    let room = room.max(1);
    if extent > SMALL_EXTENT {
        let power = 1 << room.min(extent.next_power_of_two()).ilog2();
        return if power >= 16 && power * 3 / 2 <= room.min(extent) { power * 3 / 2 } else { power };
    }
    let granule = granule.min(1 << room.ilog2());
    let pieces = extent.div_ceil(room / granule * granule);
    let even = |pieces: usize| extent.div_ceil(pieces).next_multiple_of(granule);
    let covered = |tile: usize| extent.next_multiple_of(tile);
    let (first, second) = (even(pieces), even(pieces + 1));
    if covered(second) * 9 < covered(first) * 8 { second } else { first }
}

/// Grows the box along `axes` while the role has at most `limit` elements. With `run` it stops where a run would end.
fn grow(
    problem: &Problem,
    granules: &[usize],
    tile: &mut [usize],
    axes: impl Iterator<Item = usize> + Clone,
    limit: usize,
    run: bool,
) {
    let mut size: usize = axes.clone().map(|axis| tile[axis]).product();
    for index in axes {
        let (axis, others) = (&problem.axes[index], size / tile[index]);
        tile[index] = tile[index].max(cut(axis.extent, granules[index], limit / others));
        size = others * tile[index];
        if run && tile[index] < axis.extent {
            break;
        }
    }
}

/// The least `pitch >= bytes` that is an odd multiple of `unit`, so that neighbouring rows start in other banks.
fn odd_multiple(bytes: usize, unit: usize) -> usize {
    (bytes.div_ceil(unit) | 1) * unit
}

impl Tiling {
    /// `None` if the choices need more registers or shared memory than there are.
    pub fn new(problem: &Problem, knobs: &Knobs, hardware: &Hardware) -> Option<Tiling> {
        let math = if knobs.warpgroup { Math::Warpgroup } else { problem.math };
        let mut tile: PerAxis = smallvec![1; problem.axes.len()];
        let granules = problem.granules(knobs.shifts);
        for (index, role) in ROLES.into_iter().enumerate() {
            let [first, second] = SERVED[index].map(|tensor| problem.axes_of(tensor, role));
            let limit = usize::from(knobs.limits[index]);
            grow(problem, &granules, &mut tile, first.clone(), limit.min(knobs.leads[index].into()), true);
            grow(problem, &granules, &mut tile, second, limit, true);
            grow(problem, &granules, &mut tile, first, limit, false);
        }
        let (mut weights, mut sizes) = Self::flatten(problem, &tile, knobs.staged);
        if let Some(axis) = problem.plane_axis() {
            (tile[axis], weights[axis]) = (math.planes(), sizes[K].next_multiple_of(math.depth()));
            sizes[K] *= math.planes();
        }
        let (warps, each) = Self::share(problem, math, sizes, knobs.warps.into())?;
        let mut tiling = Tiling {
            operands: [A, B].map(|_| Operand::EMPTY),
            boxes: [None, None],
            vector: 1,
            shifted: Order::new(),
            paired: false,
            staged: knobs.staged,
            stages: knobs.stages.into(),
            blocks: 1,
            defers: knobs.defers && knobs.staged,
            fetches_late: math.is_warpgroup() || problem.size(Role::Summed) > SMALL_EXTENT,
            math,
            tile,
            weights,
            sizes,
            warps,
            each,
        };
        tiling.operands = [A, B].map(|tensor| tiling.operand(problem, tensor, knobs.keeps));
        for tensor in [A, B].into_iter().filter(|_| knobs.shifts) {
            tiling.shift(problem, tensor);
        }
        if let Some(axis) = problem.unit_axis(C) {
            let whole =
                1 << (problem.tensors[C].vector | tiling.tile[axis] | problem.axes[axis].extent).trailing_zeros();
            let columns = problem.axes[axis].role == Role::Right && tiling.weights[axis] == 1;
            let even = tiling.tile[axis].is_multiple_of(2) && problem.tensors[C].dtype.size() <= 8;
            tiling.paired = columns && even && (knobs.staged || whole >= 2);
            tiling.vector = if knobs.staged { whole } else { 1 + usize::from(tiling.paired) };
        }
        let size = problem.tensors[C].dtype.size();
        if knobs.staged && tiling.vector * size <= 4 {
            tiling.shifted = tiling.shiftable(problem);
            tiling.vector = if tiling.shifted.is_empty() { tiling.vector } else { ALIGNMENT / size };
        }
        // Narrow stores take too many registers beside the next tile's sums.
        tiling.defers &= tiling.vector * size >= 8;
        if tiling.holds() {
            tiling.stages = 2;
            tiling.operands.iter_mut().filter(|operand| !operand.resident).for_each(|operand| operand.stages = 2);
        }
        if knobs.bulk && math.is_warpgroup() {
            let streams = |tensor: usize| !tiling.operands[tensor].resident;
            let boxes = [A, B].map(|tensor| streams(tensor).then(|| Boxes::new(problem, &tiling, tensor)).flatten());
            if [A, B].into_iter().all(|tensor| boxes[tensor].is_some() == streams(tensor)) {
                tiling.boxes = boxes;
            }
        }
        let shared = tiling.operand_bytes() + tiling.staging_bytes(problem) + tiling.barrier_bytes();
        let registers = tiling.registers(problem);
        if shared > hardware.shared_bytes || registers > 255 {
            return None;
        }
        // Each block costs a further kibibyte of shared memory.
        let by_memory = (hardware.shared_bytes + 1024) / (shared + 1024);
        let by_registers = 65536 / (tiling.threads() * registers.next_multiple_of(8));
        tiling.blocks = by_memory.min(by_registers).min(1024 / tiling.threads());
        (tiling.blocks > 0).then_some(tiling)
    }

    /// Orders the axes within each role: first the one that an operand's vectors need, then as the result likes them.
    fn flatten(problem: &Problem, tile: &[usize], staged: bool) -> (PerAxis, [usize; 4]) {
        let (mut weights, mut sizes): (PerAxis, _) = (smallvec![0; tile.len()], [1; 4]);
        let mut place = |axis: usize| {
            if weights[axis] == 0 {
                let size = &mut sizes[problem.axes[axis].role as usize];
                weights[axis] = *size;
                *size *= tile[axis];
            }
        };
        let inputs = if problem.tensors[A].bytes >= problem.tensors[B].bytes { [A, B] } else { [B, A] };
        for tensor in inputs {
            let wanted = staged || problem.tensors[tensor].dtype.size() == 2;
            match problem.unit_axis(tensor) {
                Some(axis) if wanted || problem.axes[axis].role == Role::Summed => place(axis),
                _ => {}
            }
        }
        problem.tensors[C].axes().chain(problem.tensors[inputs[0]].axes()).for_each(place);
        (weights, sizes)
    }

    /// Divides the box among `count` warps so that they multiply and load the least.
    fn share(problem: &Problem, math: Math, sizes: [usize; 4], count: usize) -> Option<([usize; 3], [usize; 3])> {
        let needed = [sizes[G], sizes[M].div_ceil(16), sizes[N].div_ceil(8)];
        let shares = |warps: [usize; 3]| (warps, [G, M, N].map(|role| needed[role].div_ceil(warps[role])));
        let best = if math.is_warpgroup() {
            Some(shares([1, count, 1])).filter(|_| sizes[G] == 1 && sizes[N] <= 256)
        } else {
            let divisors =
                |of: usize| [1, 2, 3, 4, 6, 8, 12, 16].into_iter().filter(move |&divisor| of.is_multiple_of(divisor));
            let batches = divisors(count).take_while(|&g| g <= sizes[G]);
            let all = batches.flat_map(|g| divisors(count / g).map(move |m| [g, m, count / g / m]));
            all.map(shares).min_by_key(|&(warps, [g, m, n])| (g * (m * n + 2 * m + n), warps[G]))
        };
        best.filter(|&(_, each)| sum_registers(problem, math, each) <= if math == Math::Planes { 192 } else { 160 })
    }

    fn operand(&self, problem: &Problem, tensor: usize, keeps: bool) -> Operand {
        let (outer_role, size) = ([M, N][tensor], problem.tensors[tensor].dtype.size());
        let unit = problem.unit_axis(tensor).filter(|&axis| self.tile[axis] > 1);
        let k_minor = unit.is_none_or(|axis| problem.axes[axis].role != ROLES[outer_role]);
        let (mut vector, mut held) = (1, size == 2);
        if let Some(axis) = unit {
            let widest = 1 << (problem.tensors[tensor].vector | self.tile[axis]).trailing_zeros();
            if self.weights[axis] == 1 && problem.axes[axis].role != Role::Batch && widest * size >= 4 {
                (vector, held) = (widest, false);
            } else if held {
                vector = 1 << (widest | problem.axes[axis].extent).trailing_zeros();
            }
        }
        let (outer, depth) = (self.padded(outer_role), self.padded(K));
        let (rows, columns) = if k_minor { (outer, depth) } else { (depth, outer) };
        let width = if k_minor && columns * size % 128 == 64 { 64 } else { 128 };
        let pitch = match (self.math, size, k_minor) {
            (Math::Warpgroup | Math::Planes, ..) => (columns * size).next_multiple_of(width),
            (_, 2, _) | (_, 4, true) => odd_multiple(columns * size, 16),
            (_, 16, true) => odd_multiple(columns * size, 64),
            _ => odd_multiple(columns * size, 32),
        };
        let matrix = if self.sizes[G] > 1 { odd_multiple(rows * pitch, 16) } else { rows * pitch };
        let kept = |axis: usize| {
            keeps && problem.axes[axis].role == Role::Summed && problem.size(Role::Summed) <= SMALL_EXTENT
        };
        let resident = problem.tensors[tensor].axes().all(|axis| kept(axis) || !self.loops(problem, axis));
        let stages = if resident { self.count(problem, true) } else { self.stages };
        let bytes = matrix * self.padded(G);
        Operand { k_minor, vector, held, shifted: false, resident, stages, rows, pitch, width, matrix, bytes }
    }

    /// Makes an operand a shifted one, if its rows are whole vectors in shared memory and one warp can take each.
    fn shift(&mut self, problem: &Problem, tensor: usize) {
        let suits = |&axis: &usize| {
            self.weights[axis] == 1 && self.tile[axis].is_multiple_of(HALVES) && self.tile[axis] <= 32 * HALVES
        };
        if self.operands[tensor].resident || problem.unaligned_rows(tensor).filter(suits).is_none() {
            return;
        }
        self.operands[tensor] = Operand { vector: HALVES, held: false, shifted: true, ..self.operands[tensor] };
        let walk = self.walk(tensor, &problem.tensors[tensor].order);
        // A swizzled matrix starts on a whole period of its pattern.
        let boundary = if self.math.is_warpgroup() { 1024 } else { ALIGNMENT };
        self.operands[tensor].bytes += (walk.passes() * walk.rows() * ALIGNMENT).next_multiple_of(boundary);
    }

    /// The axes of the result's runs, if those are long enough to be shifted.
    fn shiftable(&self, problem: &Problem) -> Order {
        let (mut axes, mut length) = (Order::new(), 1);
        for axis in problem.tensors[C].axes() {
            if problem.axes[axis].strides[C] != length as isize || self.tile[axis] == 1 {
                break;
            }
            axes.push(axis as u8);
            length *= self.tile[axis];
            if self.tile[axis] != problem.axes[axis].extent || self.loops(problem, axis) {
                break;
            }
        }
        if length * problem.tensors[C].dtype.size() < SHORTEST_SHIFTED { Order::new() } else { axes }
    }

    pub fn is_shifted(&self, tensor: usize) -> bool {
        self.operands.get(tensor).map_or(!self.shifted.is_empty(), |operand| operand.shifted)
    }

    /// The elements in a shifted run.
    pub fn shifted_length(&self) -> usize {
        self.shifted.iter().map(|&axis| self.tile[usize::from(axis)]).product()
    }

    /// How threads move the box of a tensor whose axes have this order. A shifted run counts as its first axis.
    pub fn walk(&self, tensor: usize, order: &Order) -> Walk {
        match tensor {
            C if self.is_shifted(C) => {
                self.walk_runs(order, self.shifted_length().next_multiple_of(self.vector), self.vector)
            }
            A | B if self.is_shifted(tensor) => {
                Walk::with_rows_in_warps(order.iter().map(|&axis| axis.into()), &self.tile, HALVES, self.threads())
            }
            _ => {
                let vector = self.operands.get(tensor).map_or(self.vector, |operand| operand.vector);
                Walk::new(order.iter().map(|&axis| axis.into()), &self.tile, vector, self.threads())
            }
        }
    }

    /// A walk that has `length` elements for each shifted run.
    pub fn walk_runs(&self, order: &Order, length: usize, vector: usize) -> Walk {
        let mut tile = self.tile.clone();
        for (number, &axis) in self.shifted.iter().enumerate() {
            tile[usize::from(axis)] = if number == 0 { length } else { 1 };
        }
        Walk::new(order.iter().map(|&axis| axis.into()), &tile, vector, self.threads())
    }

    /// Whether the kernel counts tiles along `axis`.
    pub fn loops(&self, problem: &Problem, axis: usize) -> bool {
        let extent = problem.axes[axis].extent;
        self.tile[axis] < extent || extent > SMALL_EXTENT
    }

    /// Whether a tile may reach past the end of `axis`.
    pub fn is_ragged(&self, problem: &Problem, axis: usize) -> bool {
        let extent = problem.axes[axis].extent;
        self.tile[axis] > 1 && (extent > SMALL_EXTENT || !extent.is_multiple_of(self.tile[axis]))
    }

    /// The number of tiles along the axes that are summed, or along the others.
    pub fn count(&self, problem: &Problem, summed: bool) -> usize {
        let axes = problem.axes.iter().zip(&self.tile).filter(|(axis, _)| (axis.role == Role::Summed) == summed);
        axes.fold(1, |count, (axis, &tile)| count.saturating_mul(axis.extent.div_ceil(tile)))
    }

    /// The longest stretch of `tensor` in the box that is contiguous in device memory.
    pub fn run(&self, problem: &Problem, tensor: usize) -> Run {
        let (mut elements, mut next) = (1, None);
        for index in problem.tensors[tensor].axes() {
            let axis = &problem.axes[index];
            if axis.strides[tensor].unsigned_abs() != elements {
                break;
            }
            elements *= self.tile[index].min(axis.extent);
            if self.tile[index] < axis.extent {
                next = Some(index);
                break;
            }
        }
        Run { bytes: elements * problem.tensors[tensor].dtype.size(), next }
    }

    /// The size of a role, rounded up to what the warps cover.
    pub fn padded(&self, role: usize) -> usize {
        match role {
            K => self.sizes[K].next_multiple_of(self.math.depth() * self.math.planes()),
            _ => self.warps[role] * self.each[role] * [1, 16, 8][role],
        }
    }

    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// The elements of `tensor` in the box.
    pub fn elements(&self, tensor: usize) -> usize {
        let [first, second] = [[M, K], [N, K], [M, N]][tensor];
        self.sizes[G] * self.sizes[first] * self.sizes[second]
    }

    /// Whether registers hold an operand of the next step.
    pub fn holds(&self) -> bool {
        self.operands.iter().any(|operand| operand.held && !operand.resident)
    }

    pub fn is_bulk(&self) -> bool {
        self.boxes.iter().any(Option::is_some)
    }

    pub fn barrier_bytes(&self) -> usize {
        if self.is_bulk() { BARRIER_BYTES } else { 0 }
    }

    /// How many steps the copies run ahead of the products. Asynchronous products keep one more stage busy.
    pub fn ahead(&self) -> usize {
        self.stages - 1 - usize::from(self.math == Math::Warpgroup && self.stages > 3)
    }

    /// The bytes of shared memory for all the stages of one operand.
    pub fn ring_bytes(&self, tensor: usize) -> usize {
        self.operands[tensor].bytes * self.operands[tensor].stages
    }

    pub fn operand_bytes(&self) -> usize {
        self.ring_bytes(A) + self.ring_bytes(B)
    }

    /// The bytes of shared memory that the result may take on its way out, with padding against bank conflicts.
    pub fn staging_bytes(&self, problem: &Problem) -> usize {
        let bytes = self.elements(C) * problem.tensors[C].dtype.size();
        if self.staged { (bytes + bytes / 8 + 128).next_multiple_of(16) } else { 0 }
    }

    /// An estimate of the registers that a thread needs.
    fn registers(&self, problem: &Problem) -> usize {
        let parts = 1 + usize::from(problem.compute.is_complex());
        let factors = match self.math {
            Math::Warpgroup | Math::Planes => 0,
            Math::Half => 4 * self.each[M] + 2 * self.each[N],
            Math::Tf32 => parts * (8 + 2 * self.each[N]),
            Math::Double => parts * (16 + 4 * self.each[N]),
        };
        let held = [A, B].into_iter().filter(|&tensor| self.operands[tensor].held && !self.operands[tensor].resident);
        let held: usize = held.map(|t| self.elements(t) / self.operands[t].vector.min(2) / self.threads() + 4).sum();
        sum_registers(problem, self.math, self.each) + factors + held + 40
    }
}

fn sum_registers(problem: &Problem, math: Math, each: [usize; 3]) -> usize {
    (4 * each.iter().product::<usize>())
        << (u8::from(matches!(math, Math::Double | Math::Planes)) + u8::from(problem.compute.is_complex()))
}

impl Operand {
    const EMPTY: Operand = Operand {
        k_minor: true,
        vector: 1,
        held: false,
        shifted: false,
        resident: false,
        stages: 0,
        rows: 0,
        pitch: 0,
        width: 0,
        matrix: 0,
        bytes: 0,
    };
}
