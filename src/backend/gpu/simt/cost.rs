//! The modelled time of a shape.
//!
//! The weights were fitted to 6,000 timings of random products on an H200 under Vulkan. On products that they were not
//! fitted to, the shape that they chose took 1.1 times as long as the best of some twenty.

use super::problem::Problem;
use super::runs::Runs;
use super::thread_map::{self, Bit, ThreadMap};
use super::{BATCH, COLUMNS, MATRIX_GAIN, ROWS, SUM, TileShape, matrices};
use crate::backend::gpu::schedule::bytes;
use crate::backend::gpu::timing::{self, CACHE_BYTES, LATENCY, LINE, REGISTERS, SECTOR, SEMIRING_FACTOR, WARP};
use crate::backend::gpu::{Limits, RESERVED_BYTES, parts};
use crate::program::Access;

/// The registers of a thread beside its tile and its loads, without and with cooperative matrices, and the most in all.
const BASE_REGISTERS: usize = 32;
const MATRIX_BASE_REGISTERS: usize = 40;
pub(super) const MOST_REGISTERS: usize = 200;
/// The most blocks on a multiprocessor.
const MOST_RESIDENT: usize = 16;
/// Each word that a thread has on its way to a stage slows it by this share, and a stage of over eight terms by the second.
/// Both make a compiler spend more registers than are counted here.
const HELD_WORD_SHARE: f64 = 0.018;
const DEEP_STAGE_SHARE: f64 = 0.04;
/// With cooperative matrices it does so only for shapes that need so many registers, which are slower by this factor.
const GREEDY_REGISTERS: usize = 128;
const GREEDY_SLOWDOWN: f64 = 1.25;

/// The instructions for a tile, a stage, a load, a store to a stage and a store of results.
const TILE_INSTRUCTIONS: f64 = 38.0;
const STAGE_INSTRUCTIONS: f64 = 27.0;
const LOAD_INSTRUCTIONS: f64 = 10.0;
const STASH_INSTRUCTIONS: f64 = 8.0;
const STORE_INSTRUCTIONS: f64 = 29.0;
/// The instructions to divide a digit off a term's position, and off that of a row or a column.
const SUM_DIGIT_INSTRUCTIONS: f64 = 5.7;
const DIGIT_INSTRUCTIONS: f64 = 7.3;
/// A multiprocessor has so many warp schedulers. An instruction takes one of them `ISSUE_CYCLES`, and the active warps
/// share `STALL_CYCLES` more.
const SCHEDULERS: f64 = 4.0;
const ISSUE_CYCLES: f64 = 1.2;
const STALL_CYCLES: f64 = 0.45;

/// The cycles of the nearest cache for a load from a stage, for each turn of a store to one, and for a line of results.
/// A line that is loaded takes one.
const READ_CYCLES: f64 = 1.3;
const STASH_CYCLES: f64 = 1.4;
const STORED_LINE_CYCLES: f64 = 2.5;
/// What a loaded sector costs the shared cache, and each one that a store touches beyond its own bytes. A stored one
/// costs 1.
const FETCHED_SECTORS: f64 = 0.66;
const PARTIAL_SECTORS: f64 = 0.58;

/// So many tiles in a row find the other input in the cache.
const SHARING_TILES: f64 = 16.0;
/// For an input and for the result: how much longer than a copy their bytes take, and the bytes that each run wastes, if it
/// starts on a pair of sectors and if it does not.
const READING: [f64; 3] = [1.4, 6.0, 14.0];
const WRITING: [f64; 3] = [1.5, 17.0, 73.0];
/// The same factor for the pass that merges parts.
const MERGING: f64 = 1.3;

/// The kept sides in the order in which blocks walk them, so that neighbours share the larger input and memory's lines.
pub(super) fn order(problem: &Problem<'_>, shape: &TileShape) -> [usize; 3] {
    let [near, far] =
        if problem.sides[ROWS].length < problem.sides[COLUMNS].length { [ROWS, COLUMNS] } else { [COLUMNS, ROWS] };
    let interleaved = problem
        .step
        .accesses()
        .any(|access| (1..64).contains(&problem.sides[BATCH].stride(access, shape.threads[BATCH].ilog2() as usize)));
    if interleaved { [BATCH, near, far] } else { [near, far, BATCH] }
}

pub(super) fn registers(problem: &Problem<'_>, shape: &TileShape) -> usize {
    let ([rows, columns], tile) = (shape.held, shape.room());
    let staged = (tile[BATCH] * (tile[ROWS] + tile[COLUMNS]) * shape.depth).div_ceil(shape.block());
    if shape.matrices.is_some() {
        return rows * columns + staged / 2 + MATRIX_BASE_REGISTERS;
    }
    (rows * columns + rows + columns + staged) * problem.staged().size() / 4 + BASE_REGISTERS
}

/// How many blocks fit on a multiprocessor together.
pub(super) fn resident(problem: &Problem<'_>, shape: &TileShape, limits: &Limits) -> usize {
    let by_registers = REGISTERS / (registers(problem, shape) * shape.block());
    by_registers.min(limits.multiprocessor_memory / (shape.bytes(problem) + RESERVED_BYTES)).clamp(1, MOST_RESIDENT)
}

/// What some code asks of a multiprocessor and of the shared cache, for each warp.
#[derive(Default)]
struct Work {
    instructions: f64,
    /// Of the nearest cache, which workgroup memory is a part of.
    cycles: f64,
    sectors: f64,
}

/// A shape's work, as it is added up.
struct Tally<'a> {
    problem: &'a Problem<'a>,
    shape: &'a TileShape,
    /// What is done for each stage, and once for each tile.
    stage: Work,
    tile: Work,
    /// The time in device memory, as bytes of a copy.
    far_bytes: f64,
    /// The words that a thread loads for one stage.
    held_words: f64,
}

impl Tally<'_> {
    /// The divisions that a position on a side takes.
    fn divisions(&self, side: usize) -> f64 {
        self.problem.sides[side].digits.len().saturating_sub(1) as f64
    }

    /// Adds `count` bytes of a tensor, which a tile moves in `runs`.
    fn add_far(&mut self, access: &Access, count: f64, runs: Runs, [factor, even, ragged]: [f64; 3]) {
        let wasted = if timing::is_ragged(runs.bytes, &access.strides, access.dtype.size()) { ragged } else { even };
        self.far_bytes += count * (factor + wasted / runs.bytes as f64);
    }

    /// Adds an input's way from device memory through a stage to the threads' registers.
    fn add_input(&mut self, input: usize) {
        let Tally { problem, shape, .. } = *self;
        let (map, access, side) = (ThreadMap::new(problem, shape, input), &problem.input(input).access, ROWS + input);
        let ([within, threads, loads], stage) = (map.split(), shape.stage(input, problem));
        let (lanes, size) = (&threads[..threads.len().min(WARP.ilog2() as usize)], stage.dtype.size());
        let count = (map.loads(shape).count() * map.threads) as f64 / shape.block() as f64;
        let whole = if map.stays_whole { map.vector.min(16 / size) } else { 1 };
        let stashes = count * (map.vector / whole) as f64;
        let terms = f64::from(1u32 << loads.iter().filter(|bit| bit.side == SUM).count());
        self.stage.instructions += LOAD_INSTRUCTIONS * count
            + STASH_INSTRUCTIONS * stashes
            + SUM_DIGIT_INSTRUCTIONS * terms * self.divisions(SUM);
        self.tile.instructions += DIGIT_INSTRUCTIONS * count / terms * (self.divisions(BATCH) + self.divisions(side));
        self.held_words += count * (map.vector * access.dtype.size()).div_ceil(4) as f64;

        let reading = match matrices::patch(shape) {
            Some(patch) => (patch[input] * size) as f64 / LINE as f64,
            None => READ_CYCLES * shape.held[input].div_ceil(stage.run()) as f64,
        };
        let conflicts = timing::conflicts(|lane| thread_map::distance(&stage, lanes, lane), whole, size);
        let lines = Runs::new(within.iter().chain(lanes).copied(), access, LINE).units();
        self.stage.cycles += shape.depth as f64 * reading + STASH_CYCLES * stashes * conflicts + count * lines;

        let runs = Runs::new(map.bits().iter().copied(), access, SECTOR);
        let share = (shape.tile()[side] * WARP) as f64 / (shape.room()[side] * shape.block()) as f64;
        self.stage.sectors += FETCHED_SECTORS * share * runs.units();
        let (own, tiles) = (bytes(problem.step, access) as f64, |side| shape.tiles(problem, side) as f64);
        let passes = if own / tiles(BATCH) > CACHE_BYTES { tiles(COLUMNS - input) / SHARING_TILES } else { 1.0 };
        self.add_far(access, own * passes.max(1.0), runs, READING);
    }

    /// Adds the stores of the results, which come to `count` bytes in all.
    fn add_output(&mut self, count: f64, limits: &Limits) {
        let (Tally { problem, shape, .. }, output) = (&*self, &self.problem.step.output);
        let bit = |side: usize, place: usize| Bit::of(problem, output, side, place);
        let bits = |side: usize, extent: usize| (0..extent.ilog2() as usize).map(move |place| bit(side, place));
        let [rows, columns] = shape.matrices.map_or(shape.grains, |unit| [1, unit.side.pow(2) / unit.threads]);
        let (width, seats) = (problem.store_width(columns), thread_map::seating(problem, shape));
        let lanes = seats.iter().take(WARP.ilog2() as usize);
        let lanes = lanes.map(|&(side, place)| bit(side, place + [1, rows, columns][side].ilog2() as usize));
        let units = |unit: usize| Runs::new(lanes.clone().chain(bits(COLUMNS, width)), output, unit).units();
        let (own, across) = (width * output.dtype.size(), shape.held[1] as f64 / width as f64);
        let (stores, sectors) = (shape.held[0] as f64 * across, units(SECTOR) * timing::store_factor(limits, own));
        let divisions = shape.held[0] as f64 * self.divisions(ROWS) + across * self.divisions(COLUMNS);
        let tile = [BATCH, ROWS, COLUMNS].into_iter().flat_map(|side| bits(side, shape.room()[side]));
        let (lines, runs) = (units(LINE), Runs::new(tile, output, SECTOR));
        self.tile.instructions += STORE_INSTRUCTIONS * stores + DIGIT_INSTRUCTIONS * divisions;
        self.tile.cycles += STORED_LINE_CYCLES * stores * lines;
        self.tile.sectors += stores * (sectors + PARTIAL_SECTORS * (sectors - (WARP * own / SECTOR) as f64).max(0.0));
        self.add_far(output, count, runs, WRITING);
    }
}

/// The modelled time; `None` if the blocks are more than a grid has.
pub(super) fn price(problem: &Problem<'_>, shape: &TileShape, limits: &Limits) -> Option<f64> {
    let (step, parts) = (problem.step, shape.parts);
    let each = match shape.matrices {
        Some(_) => 1.0 / MATRIX_GAIN,
        None => timing::instructions(step, limits) * if step.is_product() { 1.0 } else { SEMIRING_FACTOR },
    };
    let arithmetic = (shape.depth * shape.held[0] * shape.held[1]) as f64 * each;
    let [stage, tile] = [STAGE_INSTRUCTIONS + arithmetic, TILE_INSTRUCTIONS]
        .map(|instructions| Work { instructions, ..Work::default() });
    let (mut tally, partial) =
        (Tally { problem, shape, stage, tile, far_bytes: 0.0, held_words: 0.0 }, parts::bytes(step, parts) as f64);
    (0..2).for_each(|input| tally.add_input(input));
    tally.add_output(partial.max(bytes(step, &step.output) as f64), limits);

    let blocks =
        [BATCH, ROWS, COLUMNS].map(|side| shape.tiles(problem, side) as f64).iter().product::<f64>() * parts as f64;
    let (turns, warps) = (shape.tiles(problem, SUM).div_ceil(parts) as f64, (shape.block() / WARP) as f64);
    let total = |of: fn(&Work) -> f64| warps * (turns * of(&tally.stage) + of(&tally.tile));
    let queued = (blocks / limits.multiprocessors as f64).ceil();
    let (resident, busy) = (queued.min(resident(problem, shape, limits) as f64), timing::cycles(limits, blocks));
    let times = [
        tally.far_bytes / limits.bandwidth,
        timing::cached(limits, blocks * total(|work| work.sectors) * SECTOR as f64),
        // Few warps cannot hide each other's waits.
        busy * total(|work| work.instructions) / SCHEDULERS * (ISSUE_CYCLES + STALL_CYCLES / (warps * resident)),
        busy * total(|work| work.cycles),
        queued / resident * LATENCY * (turns + 0.5),
    ];
    let crowding = match (shape.matrices, 1.0 + HELD_WORD_SHARE * tally.held_words) {
        (Some(_), _) if registers(problem, shape) >= GREEDY_REGISTERS => GREEDY_SLOWDOWN,
        (Some(_), _) => 1.0,
        (None, factor) => factor * if shape.depth > 8 { 1.0 + DEEP_STAGE_SHARE } else { 1.0 },
    };
    let merge = if parts > 1 { limits.launch_seconds + MERGING * partial / limits.bandwidth } else { 0.0 };
    (blocks <= f64::from(i32::MAX)).then(|| limits.launch_seconds + crowding * timing::overlapped(&times) + merge)
}
