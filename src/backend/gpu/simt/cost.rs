//! The shapes worth trying, and the modelled time of each.

use super::problem::Problem;
use super::thread_map::{self, Bit, ThreadMap};
use super::{BATCH, COLUMNS, LEAST_SIDE, MATRIX_GAIN, ROWS, SUM, TileShape, matrices};
use crate::backend::gpu::timing::{self, CACHE_BYTES, LATENCY, LINE, REGISTERS, SECTOR, SEMIRING_FACTOR, WARP};
use crate::backend::gpu::{Limits, RESERVED_BYTES};

/// The threads along the batch, the rows and the columns.
const THREADS: &[[usize; 3]] = &[
    [1, 16, 16],
    [1, 8, 16],
    [1, 16, 8],
    [1, 8, 8],
    [1, 32, 4],
    [1, 4, 32],
    [1, 64, 2],
    [1, 2, 64],
    [8, 4, 8],
    [8, 4, 4],
    [32, 2, 2],
];

/// A thread's rows and columns.
const HELD: &[[usize; 2]] = &[[8, 8], [8, 4], [4, 8], [4, 4], [2, 2]];

/// The registers of a thread beside its tile and its loads, without and with cooperative matrices, and the most in all.
const BASE_REGISTERS: usize = 32;
const MATRIX_BASE_REGISTERS: usize = 40;
const MOST_REGISTERS: usize = 200;
/// Left to itself, a compiler spends so many registers on shapes that need `GREEDY_REGISTERS` that few blocks fit.
const GREEDY_REGISTERS: usize = 128;
const GREEDY_SLOWDOWN: f64 = 1.25;
/// The most blocks on a multiprocessor.
const MOST_RESIDENT: usize = 16;
/// The instructions for a tile, for a stage, for a load or a store, and for a digit of the sum or of another side.
const TILE_INSTRUCTIONS: f64 = 60.0;
const STAGE_INSTRUCTIONS: f64 = 16.0;
const ACCESS_INSTRUCTIONS: f64 = 4.0;
const SUM_DIGIT_INSTRUCTIONS: f64 = 5.0;
const DIGIT_INSTRUCTIONS: f64 = 6.0;
/// So many tiles in a row find the other input in the cache.
const SHARING_TILES: f64 = 16.0;
/// A multiprocessor has so many warp schedulers. An instruction takes one of them `ISSUE_CYCLES`, and the active warps
/// share `STALL_CYCLES` more.
const SCHEDULERS: f64 = 4.0;
const ISSUE_CYCLES: f64 = 1.05;
const STALL_CYCLES: f64 = 1.5;

/// The shapes that fit the device and the problem, and whose stages do not straddle its parts.
pub(super) fn shapes(problem: &Problem<'_>, by_matrices: bool, limits: &Limits) -> Vec<TileShape> {
    let (lengths, parts) = (problem.sides.each_ref().map(|side| side.length), problem.parts());
    if lengths[ROWS].min(lengths[COLUMNS]) < LEAST_SIDE {
        return Vec::new();
    }
    let oversized = |shape: &TileShape| shape.tile().iter().zip(lengths).any(|(&tile, length)| tile / 2 >= length);
    let fits = |shape: TileShape| {
        shape.bytes(problem) <= limits.workgroup_memory && registers(problem, &shape) <= MOST_REGISTERS
    };
    let mut shapes = Vec::new();
    if by_matrices {
        shapes.extend(matrices::shapes(problem, limits).into_iter().map(|shape| TileShape { parts, ..shape }));
    }
    for (&threads, &held) in
        THREADS.iter().flat_map(|threads| HELD.iter().map(move |held| (threads, held))).filter(|_| !by_matrices)
    {
        let shape = |depth| TileShape { threads, held, depth, parts, matrices: None };
        // The shallowest stage is a last resort.
        shapes.extend(
            [4, 8, 16].into_iter().filter(|&depth| depth > 4 || lengths[SUM] == 4 || !fits(shape(8))).map(shape),
        );
    }
    shapes
        .retain(|shape| !oversized(shape) && fits(*shape) && (parts == 1 || problem.chunk.is_multiple_of(shape.depth)));
    shapes
}

/// The `count` best shapes with their seconds, fastest first.
pub(super) fn best(problem: &Problem<'_>, by_matrices: bool, limits: &Limits, count: usize) -> Vec<(f64, TileShape)> {
    let shapes = shapes(problem, by_matrices, limits).into_iter();
    let mut priced: Vec<_> = shapes.filter_map(|shape| Some((price(problem, shape, limits)?, shape))).collect();
    priced.sort_by(|a, b| a.0.total_cmp(&b.0));
    priced.truncate(count);
    priced
}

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

fn registers(problem: &Problem<'_>, shape: &TileShape) -> usize {
    let ([rows, columns], tile) = (shape.held, shape.tile());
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

/// The number of aligned pieces of `granule` bytes that all the combinations of `bits` touch.
fn granules(bits: impl IntoIterator<Item = Bit>, granule: usize) -> f64 {
    f64::from(1u32 << bits.into_iter().filter(|bit| (granule..usize::MAX).contains(&bit.stride)).count())
}

/// The modelled time; `None` if the blocks are more than a grid has.
fn price(problem: &Problem<'_>, shape: TileShape, limits: &Limits) -> Option<f64> {
    let (step, size) = (problem.step, problem.staged().size());
    let [rows, columns] = shape.held.map(|held| held as f64);
    let (depth, warps, vector) = (shape.depth as f64, (shape.block() / WARP) as f64, 16 / size);
    let digits = |side: usize| problem.sides[side].digits.len() as f64;
    let tiles = [BATCH, ROWS, COLUMNS].map(|side| shape.tiles(problem, side) as f64);

    // For one stage: a warp's instructions and its cycles in the nearest cache, and the block's bytes from the next.
    let reads = shape.held.map(|held| held.div_ceil(vector) as f64).iter().sum::<f64>();
    let each = timing::instructions(step, limits) * if step.is_product() { 1.0 } else { SEMIRING_FACTOR };
    let (mut instructions, mut cycles, mut cached) = match matrices::patch(&shape) {
        Some([down, across]) => (
            depth * rows * columns / MATRIX_GAIN + STAGE_INSTRUCTIONS,
            depth * (down + across) as f64 * 2.0 / LINE as f64,
            0.0,
        ),
        None => (depth * (rows * columns * each + reads) + STAGE_INSTRUCTIONS, depth * reads * 2.0, 0.0),
    };
    let (mut setup, mut far) = (TILE_INSTRUCTIONS, 0.0);
    for input in 0..2 {
        let (map, access) = (ThreadMap::new(problem, &shape, input), &problem.input(input).access);
        let [within, threads, loads] = map.split();
        let count = f64::from(1u32 << loads.len());
        let bytes = map.vector * shape.stage(input, problem).dtype.size();
        let stores = if map.stays_whole { bytes.div_ceil(16) } else { map.vector } as f64;
        let warp = within.iter().chain(threads.iter().take(5)).copied();
        instructions += count * (ACCESS_INSTRUCTIONS + SUM_DIGIT_INSTRUCTIONS * digits(SUM) + 2.0 * stores);
        cycles += count * (2.0 * granules(warp, LINE) + bytes.max(4) as f64 / if map.stays_whole { 4.0 } else { 2.0 });
        cached += granules(map.bits().iter().copied(), SECTOR) * SECTOR as f64;
        setup += count * DIGIT_INSTRUCTIONS * (digits(BATCH) + digits(ROWS + input));
        let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
        let run = granules(map.bits().iter().copied(), SECTOR) / granules(map.bits().iter().copied(), 2 * LINE)
            * SECTOR as f64;
        let passes =
            if bytes / tiles[BATCH] > CACHE_BYTES { (tiles[COLUMNS - input] / SHARING_TILES).max(1.0) } else { 1.0 };
        far += bytes * passes * timing::run_penalty(run as usize, &access.strides, access.dtype.size());
    }

    // The same for the stores of one tile.
    let runs =
        shape.matrices.map_or(shape.held.map(|held| held.min(vector)), |unit| [1, unit.side.pow(2) / unit.threads]);
    let width = problem.vector(&step.output, COLUMNS, 0).min(runs[1]);
    let lanes = thread_map::seating(problem, &shape).into_iter().take(5).map(|(side, place)| {
        Bit::of(problem, &step.output, side, place + if side == BATCH { 0 } else { runs[side - ROWS].ilog2() as usize })
    });
    let stores = rows * columns / width as f64;
    let atomics = timing::store_factor(limits, width * step.output.dtype.size());
    let (stored, lines) = (
        stores * granules(lanes.clone(), SECTOR) * SECTOR as f64 * atomics,
        2.0 * stores * granules(lanes, LINE).max(width as f64),
    );
    setup += ACCESS_INSTRUCTIONS * stores
        + DIGIT_INSTRUCTIONS * (rows * digits(ROWS) + columns / width as f64 * digits(COLUMNS));
    let output = step.outputs() as f64 * step.output.dtype.size() as f64;

    let (stages, tiles) = (shape.tiles(problem, SUM), tiles.iter().product::<f64>());
    let (resident, processors) = (resident(problem, &shape, limits) as f64, limits.multiprocessors as f64);
    let seconds = |parts: usize| {
        let (blocks, turns) = (tiles * parts as f64, stages.div_ceil(parts) as f64);
        // Few warps cannot hide each other's waits.
        let active = warps * resident.min((blocks / processors).ceil());
        let busy = timing::cycles(limits, blocks) * warps;
        let busy = if !limits.caps_registers && registers(problem, &shape) >= GREEDY_REGISTERS {
            GREEDY_SLOWDOWN * busy
        } else {
            busy
        };
        let times = [
            (far + output) / limits.bandwidth,
            timing::cached(limits, blocks * (turns * cached + warps * stored)),
            busy * (turns * instructions + setup) / SCHEDULERS
                * (ISSUE_CYCLES + STALL_CYCLES / active)
                * (SCHEDULERS / active).max(1.0),
            busy * (turns * cycles + lines),
            (blocks / (resident * processors)).ceil() * LATENCY * (turns + 1.0),
        ];
        let partial = 2.0 * (parts * step.compute.size()) as f64 * step.outputs() as f64 / limits.bandwidth;
        limits.launch_seconds
            + timing::overlapped(&times)
            + if parts > 1 { limits.launch_seconds + partial } else { 0.0 }
    };
    (tiles * shape.parts as f64 <= f64::from(i32::MAX)).then(|| seconds(shape.parts))
}
