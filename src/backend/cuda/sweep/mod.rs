//! Sweeps of 16-bit factors on Hopper's tensor cores, in the manner of FlashAttention.
//!
//! A warpgroup has 64 rows. One more has TMA bring the tiles of the factors and the values through a ring of slots in shared
//! memory, `wgmma` makes the scores in registers, and the elements go from there to the second product. `source` writes
//! what depends on the step, and the `.cuh` files hold the rest.

mod source;
#[cfg(test)]
mod tests;

pub(crate) use self::source::{ENTRY, Source};
use super::hardware::{Hardware, LAUNCH_SECONDS};
use super::operation::KernelLaunch;
use super::tensor_map::{MOST_DIMENSIONS, TensorMap};
use crate::backend::gpu::generic::{Call, Calls};
use crate::backend::gpu::sweep::{Grid, instructions, state};
use crate::backend::gpu::{Limits, RESERVED_BYTES, Schedule, timing};
use crate::program::sweep::{RowState, Swept};
use crate::program::{ALIGNMENT, Access, Estimate, Input, Place, Pointwise, Step};
use crate::types::{DType, Extents, Strides};

const FAMILY: &str = "tc-sweep";
/// Only this architecture has `wgmma`.
pub(super) const ARCH: u32 = 90;
/// The rows of a warpgroup, and its threads.
const GROUP_ROWS: usize = 64;
const GROUP_THREADS: usize = 128;
/// The elements in a row of a swizzled panel.
const PANEL: usize = 64;
/// The terms of one `wgmma`, and the most along any side of it or of a box of TMA.
const ATOM_TERMS: usize = 16;
const LONGEST_SIDE: usize = 256;
/// The axes of the batch that a tensor map has room for.
const BATCH_AXES: usize = MOST_DIMENSIONS - 2;
/// A stride of a tensor map has fewer elements than this.
const MOST_ELEMENTS: usize = 1 << (usize::BITS / 2 + 6);
/// A ring has one slot that is read, one that the other warpgroup may still read, and the rest on their way.
const FEWEST_SLOTS: usize = 3;
const ENOUGH_SLOTS: usize = 4;
const MOST_SLOTS: usize = 8;
/// The registers of a thread beside its tiles, by the compiler's reports.
const SPARE_REGISTERS: usize = 26;
/// Those that ptxas wants beside the sums of one `wgmma`, with a first factor in registers.
const ATOM_SPARE_REGISTERS: usize = 32;
/// Those of a thread in the warpgroup that starts the copies, which are the fewest that one can have.
const COPYING_REGISTERS: usize = 24;
/// The bytes at the end of shared memory that hold the barriers.
const BARRIER_BYTES: usize = 256;

/// A tile of a factor or of the values in shared memory: panels of rows, each with a [`PANEL`] of contiguous elements.
#[derive(Clone, Copy, Debug)]
struct Operand {
    /// Whether the terms are contiguous, and not the outer axis.
    k_minor: bool,
    outer: usize,
    terms: usize,
}

impl Operand {
    /// The contiguous elements, and the rows of a panel.
    fn sides(&self) -> [usize; 2] {
        if self.k_minor { [self.terms, self.outer] } else { [self.outer, self.terms] }
    }

    fn map(&self, swept: Swept<'_>, (access, [outer, inner]): (&Access, [usize; 2])) -> TensorMap {
        let [minor, major] = if self.k_minor { [inner, outer] } else { [outer, inner] };
        let mut map = TensorMap {
            place: access.place,
            rank: MOST_DIMENSIONS,
            extents: [1; MOST_DIMENSIONS],
            strides: [2 * access.strides[major] as u64; MOST_DIMENSIONS],
            lengths: [PANEL as u32, self.sides()[1] as u32, 1, 1, 1],
            steps: [1; MOST_DIMENSIONS],
        };
        // An axis of the batch that the tensor lacks keeps one coordinate.
        for (dimension, axis) in [minor, major].into_iter().chain(0..swept.row).enumerate() {
            if access.strides[axis] != 0 {
                (map.extents[dimension], map.strides[dimension]) =
                    (swept.step.extents[axis] as u64, 2 * access.strides[axis] as u64);
            }
        }
        map
    }

    fn bytes(&self) -> usize {
        2 * self.sides()[0].next_multiple_of(PANEL) * self.sides()[1]
    }
}

/// The factors and then the values, each with its outer axis and that of its terms.
fn operands<'a>(swept: Swept<'a>) -> impl Iterator<Item = (&'a Access, [usize; 2])> {
    let factors = (0..swept.depths().len()).flat_map(move |score| {
        let axes = [swept.row, swept.column].map(|outer| [outer, swept.depth(score)]);
        swept.factors(score).map(|input| &input.access).into_iter().zip(axes)
    });
    factors.chain(swept.values().map(|values| (&values.access, [swept.width, swept.column])))
}

/// Whether TMA can read `access` with `axes` as its first two dimensions.
fn suits_tma(swept: Swept<'_>, access: &Access, [minor, major]: [usize; 2]) -> bool {
    let is_pitch = |stride: isize| {
        (0..MOST_ELEMENTS as isize).contains(&stride) && (2 * stride as usize).is_multiple_of(ALIGNMENT)
    };
    let pitches = access.strides[..swept.row].iter().chain([&access.strides[major]]);
    access.aligned && access.strides[minor] == 1 && access.strides[major] > 0 && pitches.copied().all(is_pitch)
}

/// `step`, reading from the workspace each factor or values that TMA cannot read where it lies; and the steps that copy them
/// there, each to a place that is still to be chosen.
fn with_copies(swept: Swept<'_>) -> (Step, Vec<(usize, Step)>) {
    let (mut step, mut copies) = (swept.step.clone(), Vec::new());
    for (input, (access, [outer, inner])) in operands(swept).enumerate() {
        if suits_tma(swept, access, [inner, outer]) || suits_tma(swept, access, [outer, inner]) {
            continue;
        }
        let (mut extents, mut next) = (Extents::from_elem(1, step.extents.len()), 1);
        let mut copy = Access { strides: Strides::from_elem(0, extents.len()), aligned: true, ..access.clone() };
        for axis in [inner, outer].into_iter().chain((0..swept.row).rev().filter(|&axis| access.strides[axis] != 0)) {
            (extents[axis], copy.strides[axis]) = (step.extents[axis], next as isize);
            next = extents[axis].saturating_mul(next).min(MOST_ELEMENTS).next_multiple_of(ALIGNMENT / 2);
        }
        let kept = extents.len();
        copies.push((input, Step::new(extents, kept, [Input::plain(access.clone())], copy.clone()).canonical(0)));
        step.inputs[input].access = copy;
    }
    (step, copies)
}

/// Whether a thread can move two neighbouring elements of `access` along `axis` at once.
fn has_pairs(step: &Step, access: &Access, axis: usize) -> bool {
    let mut others = access.strides.iter().enumerate().filter(|other| other.0 != axis);
    access.aligned
        && access.strides[axis] == 1
        && step.extents[axis].is_multiple_of(2)
        && others.all(|other| other.1 % 2 == 0)
}

/// Whether a thread loads an extra two columns at a time.
fn loads_pairs(swept: Swept<'_>, Input { access, .. }: &Input) -> bool {
    matches!(access.dtype, DType::F16 | DType::BF16)
        && access.strides[swept.row] != 0
        && has_pairs(swept.step, access, swept.column)
}

/// The shapes of a kernel.
#[derive(Clone, Debug)]
struct Tiling {
    grid: Grid,
    /// As [`operands`] lists them.
    operands: Vec<Operand>,
    /// Whether the first factors stay in shared memory. If not, they pass through the ring, a panel of terms at a time.
    is_resident: bool,
    slots: usize,
    /// The blocks that share a multiprocessor.
    resident_blocks: usize,
}

/// All that runs one sweep. The states of its parts come first in the workspace, and then any copies.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    copies: Vec<Call>,
    step: Step,
    tiling: Tiling,
    pub estimate: Estimate,
}

impl Plan {
    /// `None` if the card or the step does not suit this family.
    pub fn new(step: &Step, hardware: &Hardware, limits: &Limits) -> Option<Plan> {
        let swept = step.as_sweep().filter(|swept| hardware.arch == ARCH && swept.batch().len() <= BATCH_AXES)?;
        let dtype = step.inputs[0].access.dtype;
        let suits = matches!((dtype, step.compute), (DType::F16 | DType::BF16, DType::F32))
            && !swept.depths().is_empty()
            && swept.sweep.scores.iter().all(|term| *term == Pointwise::product(2))
            && swept.sweep.may_round == swept.sweep.has_values
            && operands(swept).all(|(access, _)| access.dtype == dtype)
            && matches!(step.output.dtype, DType::F16 | DType::BF16 | DType::F32);
        let (mut step, copies) = suits.then(|| with_copies(swept))?;
        let tiling = Tiling::new(step.as_sweep()?, hardware)?;
        let mut calls = Calls { start: tiling.grid.workspace(swept).next_multiple_of(256), ..Calls::default() };
        for (input, mut copy) in copies {
            copy.output.place = calls.new_region(2 * (copy.reach(&copy.output).1 + 1));
            step.inputs[input].access.place = copy.output.place;
            calls.step(&copy, &Schedule::sequential(&copy), limits)?;
        }
        let copying: f64 = calls.calls.iter().map(|call| call.seconds).sum();
        let seconds = copying + tiling.seconds(swept, hardware) + tiling.grid.merge_seconds(swept, limits);
        let estimate = Estimate { family: FAMILY, seconds, workspace: calls.end() };
        Some(Plan { copies: calls.calls, step, tiling, estimate })
    }

    pub fn launches(&self) -> Option<Vec<KernelLaunch>> {
        let (swept, of_tree) = (self.step.as_sweep()?, |launch| KernelLaunch::of_tree(launch, |place: Place| place));
        let maps = operands(swept).zip(&self.tiling.operands).map(|(tensor, operand)| Some(operand.map(swept, tensor)));
        let main = KernelLaunch { maps: Some(maps.collect()), ..source::launch(swept, &self.tiling) };
        let copies = self.copies.iter().cloned().map(Call::launch).map(of_tree);
        Some(copies.chain([main]).chain(state::merging(swept, self.tiling.grid).map(of_tree)).collect())
    }
}

impl Tiling {
    fn new(swept: Swept<'_>, hardware: &Hardware) -> Option<Tiling> {
        // Where the tiles are small, more warps hide more of the waits. Tiles of 256 columns were slower on an H200.
        let shapes = [[128, 2, ENOUGH_SLOTS], [64, 2, ENOUGH_SLOTS], [128, 1, FEWEST_SLOTS], [64, 1, FEWEST_SLOTS]];
        let with = |is_resident: bool| {
            let shapes = shapes.into_iter().filter(|shape| is_resident || shape[1] == 1);
            shapes
                .filter(|shape| shape[0] < 2 * swept.sides()[1].max(PANEL))
                .find_map(|shape| Tiling::with(swept, shape, is_resident, hardware))
        };
        with(true).or_else(|| with(false))
    }

    /// The tiling with so many columns, blocks on a multiprocessor and slots at the least, if the card has room for it.
    fn with(
        swept: Swept<'_>,
        [columns, resident_blocks, slots]: [usize; 3],
        is_resident: bool,
        hardware: &Hardware,
    ) -> Option<Tiling> {
        let [rows, _, width] = swept.sides();
        let rows = if rows > GROUP_ROWS { 2 * GROUP_ROWS } else { GROUP_ROWS };
        let width = if swept.sweep.has_values { width.next_multiple_of(ATOM_TERMS).min(LONGEST_SIDE) } else { 1 };
        let terms = |depth: usize| if is_resident { depth.next_multiple_of(ATOM_TERMS) } else { PANEL };
        let tiles = swept.depths().iter().flat_map(|&depth| [[rows, terms(depth)], [columns, terms(depth)]]);
        let operand = |((access, [outer, inner]), tile): ((&Access, [usize; 2]), [usize; 2])| {
            let k_minor = suits_tma(swept, access, [inner, outer]);
            let suits = (k_minor || suits_tma(swept, access, [outer, inner])) && tile[1] <= LONGEST_SIDE;
            suits.then_some(Operand { k_minor, outer: tile[0], terms: tile[1] })
        };
        let operands = operands(swept).zip(tiles.chain([[width, columns]])).map(operand).collect::<Option<_>>()?;
        let grid = Grid::new(swept, [rows, columns, width], resident_blocks * hardware.multiprocessors)?;
        let mut tiling = Tiling { grid, operands, is_resident, slots: 0, resident_blocks };
        let room = (hardware.shared_bytes + RESERVED_BYTES) / resident_blocks - RESERVED_BYTES;
        tiling.slots = (room.checked_sub(tiling.shared_bytes(swept))? / tiling.slot_bytes(swept)).min(MOST_SLOTS);

        let extra = |extra: &Input| match [swept.row, swept.column].map(|axis| extra.access.strides[axis] != 0) {
            [_, false] => 2,
            [true, true] if !loads_pairs(swept, extra) => columns / 2,
            _ => columns / 4,
        };
        let second = if swept.sweep.has_values { width / 2 + columns / 8 } else { 0 };
        let registers = swept.depths().len() * columns / 2 + second + swept.extras().iter().map(extra).sum::<usize>();
        // ptxas also wants each single `wgmma` to fit the registers that a thread starts with.
        let fits = registers + SPARE_REGISTERS <= tiling.registers()
            && columns.max(width) / 2 + ATOM_SPARE_REGISTERS <= tiling.starting_registers();
        (fits && tiling.slots >= slots).then_some(tiling)
    }

    fn threads(&self) -> usize {
        (self.grid.tile[0] / GROUP_ROWS + 1) * GROUP_THREADS
    }

    /// The registers of each thread at the launch. They come in eights.
    fn starting_registers(&self) -> usize {
        timing::REGISTERS / (self.resident_blocks * self.threads()) / 8 * 8
    }

    /// Those of a thread that has rows, once the warpgroup that copies has given up its own.
    fn registers(&self) -> usize {
        let left = self.starting_registers() * self.threads() - COPYING_REGISTERS * GROUP_THREADS;
        (left / (self.threads() - GROUP_THREADS) / 8 * 8).min(u8::MAX.into())
    }

    /// The bytes of the first factors of so many scores, if they stay in shared memory.
    fn resident_bytes(&self, scores: usize) -> usize {
        self.operands[..2 * scores].iter().step_by(2).filter(|_| self.is_resident).map(Operand::bytes).sum()
    }

    fn slot_bytes(&self, swept: Swept<'_>) -> usize {
        let (factors, values) = self.operands.split_at(2 * swept.depths().len());
        let passing =
            factors.chunks(2).map(|pair| pair[usize::from(self.is_resident)..].iter().map(Operand::bytes).sum());
        passing.chain(values.iter().map(Operand::bytes)).max().unwrap_or(1)
    }

    fn shared_bytes(&self, swept: Swept<'_>) -> usize {
        self.resident_bytes(swept.depths().len()) + self.slots * self.slot_bytes(swept) + BARRIER_BYTES
    }

    fn seconds(&self, swept: Swept<'_>, hardware: &Hardware) -> f64 {
        /// The share of the tensor cores' peak that long sweeps reached on an H100.
        const PEAK_SHARE: f64 = 0.8;
        /// The share of the shorter of a tile's products and its other instructions that the longer does not hide.
        const EXPOSED: f64 = 0.4;
        /// The cycles from a block's start to its first product, with those of its stores.
        const START_CYCLES: f64 = 4000.0;
        let [rows, columns, width] = self.grid.tile;
        let terms: usize = swept.depths().iter().map(|depth| depth.next_multiple_of(ATOM_TERMS)).sum();
        let reducing = if swept.state() == RowState::Online { 8.0 } else { 3.0 };
        let each = [
            (terms + width) as f64 / (PEAK_SHARE * hardware.half_rate()),
            (instructions(&swept.sweep.inside) + reducing + swept.extras().len() as f64) / hardware.single_rate(),
        ];
        let tile = (rows * columns) as f64 * (each[0].max(each[1]) + EXPOSED * each[0].min(each[1]));
        let block = self.grid.visits(swept) * tile + START_CYCLES / self.resident_blocks as f64;
        let busy = self.grid.blocks.div_ceil(hardware.multiprocessors) as f64 * block / hardware.clock;
        LAUNCH_SECONDS + busy.max(swept.step.bytes() / hardware.bandwidth)
    }
}
