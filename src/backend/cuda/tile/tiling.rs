//! A box over the axes, and what follows from it: the warps' shares, the pipeline, and the resources of a block.

use smallvec::SmallVec;

pub(super) use super::atom::Math;
use super::operand::{Operand, SWIZZLE_PERIOD};
use super::problem::{A, B, C, HALVES, Order, Problem};
use super::thread_map::ThreadMap;
use super::tma::{BARRIER_BYTES, Boxes};
use super::{registers, shape};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::gpu::RESERVED_BYTES;
use crate::program::{ALIGNMENT, Role};

/// The roles, in the order in which arrays hold them.
pub(super) const ROLES: [Role; 4] = [Role::Batch, Role::Left, Role::Right, Role::Summed];
pub(super) const G: usize = Role::Batch as usize;
pub(super) const M: usize = Role::Left as usize;
pub(super) const N: usize = Role::Right as usize;
pub(super) const K: usize = Role::Summed as usize;

/// Extents up to this shape a tile. Larger ones only count tiles, so that dynamic shapes share one kernel.
pub(crate) const SMALL_EXTENT: usize = 128;

/// The bytes in a run of the result from which realigning it pays. Its padding is then under an eighth.
const SHORTEST_REALIGNED: usize = 128;

/// The threads that a multiprocessor holds on every supported card; sm_75 has no more.
const MULTIPROCESSOR_THREADS: usize = 1024;

/// The most columns of one `wgmma`.
const WGMMA_COLUMNS: usize = 256;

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
    pub resident_steps: bool,
    /// Whether staged results leave during the next tile's products.
    pub defers: bool,
    /// Whether the tensor memory accelerator fetches the operands, if it can.
    pub tma: bool,
    /// Whether 16-bit operands with misaligned rows are realigned, if they can be.
    pub realigns: bool,
    /// Whether long axes are cut into equal pieces, and not at round numbers.
    pub even: bool,
}

/// A stretch of a box that is contiguous in device memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stretch {
    pub bytes: usize,
    /// The axis along which another tile continues it.
    pub next: Option<usize>,
}

/// One number for each axis.
pub(super) type PerAxis = SmallVec<[usize; 8]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub math: Math,
    /// See [`Problem::promotes`].
    pub promotes: bool,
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
    /// If staged results have no aligned vectors, the axes of their runs, fastest first; else none. Each run then
    /// leaves as the vectors that are aligned in device memory, and the odd elements at its two ends.
    pub realigned_axes: Order,
    /// Whether a thread's two neighbouring columns are stored together, to shared memory if `staged`.
    pub paired: bool,
    pub staged: bool,
    pub stages: usize,
    pub defers: bool,
    /// Whether a step starts its products before its copies, which pays when tiles take many steps.
    pub fetches_late: bool,
    /// The blocks that should fit on a multiprocessor.
    pub blocks: usize,
    /// If a further warpgroup starts TMA's copies, the registers that each of its threads keeps, and that each of the others
    /// then has.
    pub producer: Option<[usize; 2]>,
}

impl Tiling {
    /// `None` if the choices need more registers or shared memory than there are.
    pub fn new(problem: &Problem, knobs: &Knobs, hardware: &Hardware) -> Option<Tiling> {
        let math = if knobs.warpgroup { Math::Warpgroup } else { problem.math };
        if problem.promotes() && !math.is_warpgroup() {
            return None;
        }
        let mut tile = shape::tile(problem, knobs);
        let (mut weights, mut sizes) = shape::flatten(problem, &tile, knobs.staged);
        if let Some(axis) = problem.plane_axis() {
            (tile[axis], weights[axis]) = (math.planes(), sizes[K].next_multiple_of(math.depth()));
            sizes[K] *= math.planes();
        }
        let (warps, each) = Self::share(problem, math, sizes, knobs.warps.into())?;
        let mut tiling = Tiling {
            operands: [A, B].map(|_| Operand::EMPTY),
            boxes: [None, None],
            vector: 1,
            realigned_axes: Order::new(),
            paired: false,
            staged: knobs.staged,
            stages: knobs.stages.into(),
            blocks: 1,
            producer: None,
            defers: knobs.defers && knobs.staged,
            fetches_late: math.is_warpgroup() || problem.size(Role::Summed) > SMALL_EXTENT,
            math,
            promotes: problem.promotes(),
            tile,
            weights,
            sizes,
            warps,
            each,
        };
        tiling.operands = [A, B].map(|tensor| Operand::new(problem, &tiling, tensor, knobs.resident_steps));
        for tensor in [A, B].into_iter().filter(|_| knobs.realigns) {
            tiling.realign(problem, tensor);
        }
        [A, B].into_iter().for_each(|tensor| tiling.add_narrow_stages(problem, tensor));
        if let Some(axis) = problem.unit_axis(C) {
            let whole =
                1 << (problem.tensors[C].vector | tiling.tile[axis] | problem.axes[axis].extent).trailing_zeros();
            let columns = problem.axes[axis].role == Role::Right && tiling.weights[axis] == 1;
            let even = tiling.tile[axis].is_multiple_of(2) && problem.tensors[C].dtype.size() <= 8;
            tiling.paired = columns && even && (knobs.staged || whole >= 2);
            tiling.vector = if knobs.staged { whole } else { 1 + usize::from(tiling.paired) };
        }
        let size = problem.tensors[C].dtype.size();
        // Stores of a word or less are slower than realigned vectors, which shift by an even number of bytes.
        if knobs.staged && size > 1 && tiling.vector * size <= 4 {
            tiling.realigned_axes = tiling.realignable(problem);
            tiling.vector = if tiling.realigned_axes.is_empty() { tiling.vector } else { ALIGNMENT / size };
        }
        // Narrow stores take too many registers beside the next tile's sums.
        tiling.defers &= tiling.vector * size >= 8;
        if tiling.loads_via_registers() {
            tiling.stages = 2;
            tiling.operands.iter_mut().filter(|operand| !operand.resident).for_each(|operand| operand.stages = 2);
        }
        // Only the threads' own copies can pass through a prologue.
        if knobs.tma && math.is_warpgroup() && [A, B].iter().all(|&t| problem.tensors[t].function.is_none()) {
            let streams = |tensor: usize| !tiling.operands[tensor].resident;
            let boxes = [A, B].map(|tensor| streams(tensor).then(|| Boxes::new(problem, &tiling, tensor)).flatten());
            if [A, B].into_iter().all(|tensor| boxes[tensor].is_some() == streams(tensor)) {
                tiling.boxes = boxes;
            }
        }
        let shared = tiling.operand_bytes() + tiling.staging_bytes(problem) + tiling.barrier_bytes();
        let by_memory = (hardware.shared_bytes + RESERVED_BYTES) / (shared + RESERVED_BYTES);
        let registers = tiling.registers(problem);
        tiling.blocks =
            by_memory.min(tiling.blocks_by_registers(registers)).min(MULTIPROCESSOR_THREADS / tiling.threads());
        tiling.producer = tiling.producer_registers(problem, registers);
        (tiling.blocks > 0).then_some(tiling)
    }

    /// Divides the box among `count` warps so that they multiply and load the least.
    fn share(problem: &Problem, math: Math, sizes: [usize; 4], count: usize) -> Option<([usize; 3], [usize; 3])> {
        let mut needed = [sizes[G], sizes[M].div_ceil(16), sizes[N].div_ceil(8)];
        if math.is_warpgroup() && problem.compute.is_integer() && needed[N] > 4 {
            // Past 32 columns, the integer `wgmma` has only multiples of 16.
            needed[N] = needed[N].next_multiple_of(2);
        }
        let shares = |warps: [usize; 3]| (warps, [G, M, N].map(|role| needed[role].div_ceil(warps[role])));
        let best = if math.is_warpgroup() {
            Some(shares([1, count, 1])).filter(|_| sizes[G] == 1 && sizes[N] <= WGMMA_COLUMNS)
        } else {
            let divisors =
                |of: usize| [1, 2, 3, 4, 6, 8, 12, 16].into_iter().filter(move |&divisor| of.is_multiple_of(divisor));
            let batches = divisors(count).take_while(|&g| g <= sizes[G]);
            let all = batches.flat_map(|g| divisors(count / g).map(move |m| [g, m, count / g / m]));
            all.map(shares).min_by_key(|&(warps, [g, m, n])| (g * (m * n + 2 * m + n), warps[G]))
        };
        best.filter(|&(_, each)| registers::hold_sums(problem, math, each))
    }

    /// The axes of the result's runs, if those are long enough to be realigned.
    fn realignable(&self, problem: &Problem) -> Order {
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
        if length * problem.tensors[C].dtype.size() < SHORTEST_REALIGNED { Order::new() } else { axes }
    }

    pub fn is_realigned(&self, tensor: usize) -> bool {
        self.operands.get(tensor).map_or(!self.realigned_axes.is_empty(), |operand| operand.realigned)
    }

    /// The elements in a realigned run.
    pub fn realigned_length(&self) -> usize {
        self.realigned_axes.iter().map(|&axis| self.tile[usize::from(axis)]).product()
    }

    /// How threads move the box of a tensor whose axes have this order. A realigned run counts as its first axis.
    pub fn thread_map(&self, tensor: usize, order: &Order) -> ThreadMap {
        match tensor {
            C if self.is_realigned(C) => {
                self.map_of_runs(order, self.realigned_length().next_multiple_of(self.vector), self.vector)
            }
            A | B if self.is_realigned(tensor) => {
                ThreadMap::with_rows_in_warps(order.iter().map(|&axis| axis.into()), &self.tile, HALVES, self.threads())
            }
            _ => {
                let vector = self.operands.get(tensor).map_or(self.vector, |operand| operand.vector);
                ThreadMap::new(order.iter().map(|&axis| axis.into()), &self.tile, vector, self.threads())
            }
        }
    }

    /// A thread map that has `length` elements for each realigned run.
    pub fn map_of_runs(&self, order: &Order, length: usize, vector: usize) -> ThreadMap {
        let mut tile = self.tile.clone();
        for (number, &axis) in self.realigned_axes.iter().enumerate() {
            tile[usize::from(axis)] = if number == 0 { length } else { 1 };
        }
        ThreadMap::new(order.iter().map(|&axis| axis.into()), &tile, vector, self.threads())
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

    /// The number of boxes along `axis`.
    pub fn count_along(&self, problem: &Problem, axis: usize) -> usize {
        problem.axes[axis].extent.div_ceil(self.tile[axis])
    }

    /// The number of steps along the axes that are summed, or of tiles along the others.
    pub fn count(&self, problem: &Problem, summed: bool) -> usize {
        let axes = (0..problem.axes.len()).filter(|&axis| (problem.axes[axis].role == Role::Summed) == summed);
        axes.fold(1, |count, axis| count.saturating_mul(self.count_along(problem, axis)))
    }

    /// The longest stretch of `tensor` in the box that is contiguous in device memory.
    pub fn run(&self, problem: &Problem, tensor: usize) -> Stretch {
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
        Stretch { bytes: elements * problem.tensors[tensor].dtype.size(), next }
    }

    /// The size of a role, rounded up to what the warps cover.
    pub fn padded(&self, role: usize) -> usize {
        match role {
            K => self.sizes[K].next_multiple_of(self.math.depth() * self.math.planes()),
            _ => self.warps[role] * self.each[role] * [1, 16, 8][role],
        }
    }

    /// The threads that multiply, without those of a producer.
    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// The elements of `tensor` in the box.
    pub fn elements(&self, tensor: usize) -> usize {
        let [first, second] = [[M, K], [N, K], [M, N]][tensor];
        self.sizes[G] * self.sizes[first] * self.sizes[second]
    }

    /// Whether registers hold an operand of the next step.
    pub fn loads_via_registers(&self) -> bool {
        self.operands.iter().any(|operand| operand.via_registers && !operand.resident)
    }

    pub fn uses_tma(&self) -> bool {
        self.boxes.iter().any(Option::is_some)
    }

    pub fn barrier_bytes(&self) -> usize {
        if self.uses_tma() { BARRIER_BYTES } else { 0 }
    }

    /// The steps whose asynchronous products may still be under way when the next step starts. Each keeps a stage busy,
    /// which only a ring of four stages can afford.
    pub fn steps_in_flight(&self) -> usize {
        usize::from(self.math == Math::Warpgroup && !self.promotes && self.stages > 3)
    }

    /// How many steps the copies run ahead of the products.
    pub fn prefetch(&self) -> usize {
        self.stages - usize::from(self.producer.is_none()) - self.steps_in_flight()
    }

    /// The bytes of shared memory for all the stages of one operand.
    pub fn ring_bytes(&self, tensor: usize) -> usize {
        match self.operands[tensor] {
            Operand { narrow_bytes: 0, bytes, stages, .. } => bytes * stages,
            Operand { narrow_bytes, bytes, stages, .. } => {
                self.widened_stages() * bytes + (narrow_bytes * stages).next_multiple_of(SWIZZLE_PERIOD)
            }
        }
    }

    /// The stages that a widened operand needs: one to write, and those that other warps may still be reading.
    pub fn widened_stages(&self) -> usize {
        2 + self.steps_in_flight()
    }

    pub fn operand_bytes(&self) -> usize {
        self.ring_bytes(A) + self.ring_bytes(B)
    }

    /// The bytes of shared memory that the result may take on its way out, with an eighth and a row of banks more to
    /// pad it against conflicts.
    pub fn staging_bytes(&self, problem: &Problem) -> usize {
        let bytes = self.elements(C) * problem.tensors[C].dtype.size();
        if self.staged { (bytes + bytes / 8 + 128).next_multiple_of(16) } else { 0 }
    }
}
