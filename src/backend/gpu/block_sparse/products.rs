//! The records of a table of products, and the portable kernel for them.
//!
//! | Records of | Entries |
//! |---|---|
//! | A tile | its first segment, their end, its output's offset and pitch; its rows, its columns, the first of either; its entry of the batch, its stages |
//! | A segment | for either factor its offset and its strides along its side, the terms and the batch; the terms |

use std::cmp::Reverse;

use super::{Blocks, Records};
use crate::backend::gpu::kernel::{Builder, Expr, Unroll};
use crate::program::Place;
use crate::program::block_sparse::ProblemTable;
use crate::types::DType;

pub(crate) const TILE_ENTRIES: usize = 12;
pub(crate) const SEGMENT_ENTRIES: usize = 12;

/// The rows of tiles that advance along the columns together, so that they share both factors in the L2 cache.
const RASTER_ROWS: usize = 8;

/// What a kernel's blocks of threads can each do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    /// The most rows and columns.
    pub sides: [usize; 2],
    /// The kernel does so many rows and columns at once, and skips those that a tile lacks.
    pub grains: [usize; 2],
    /// The terms of a stage. No stage has two segments.
    pub depth: usize,
}

/// The rows of one thread of the portable kernel, and its columns.
const HELD: usize = 4;
const SIDE: usize = 64;
const THREADS: usize = (SIDE / HELD) * (SIDE / HELD);
pub(super) const PORTABLE: Tile = Tile { sides: [SIDE; 2], grains: [SIDE; 2], depth: 16 };

/// For either factor, whether most of its elements lie closer along the terms than along its side.
pub(crate) fn terms_first(table: &ProblemTable) -> [bool; 2] {
    let mut balance = [0.0; 2];
    for problem in &table.problems {
        for segment in table.segments_of(problem) {
            for (factor, walk) in segment.factors.iter().enumerate() {
                let is_closer =
                    problem.extents[1 - factor] == 1 || (segment.terms > 1 && walk.step < walk.strides[1 - factor]);
                balance[factor] += problem.outputs() as f64 * segment.terms as f64 * if is_closer { 1.0 } else { -1.0 };
            }
        }
    }
    balance.map(|balance| balance > 0.0)
}

/// Appends the table's records. A side is cut into tiles of about one size, and the longest sums start first.
pub(crate) fn describe(table: &ProblemTable, tile: Tile, records: &mut Records) -> Blocks {
    let segments = records.end();
    for segment in &table.segments {
        for (factor, walk) in segment.factors.iter().enumerate() {
            records.push([walk.offset, walk.strides[1 - factor], walk.step, walk.strides[2]]);
        }
        records.push([segment.terms, 0, 0, 0]);
    }
    let stages = |problem| table.segments_of(problem).iter().map(|own| own.terms.div_ceil(tile.depth)).sum::<usize>();
    let (start, mut problems) =
        (records.end(), table.problems.iter().map(|own| (stages(own), own)).collect::<Vec<_>>());
    problems.sort_by_key(|&(stages, _)| Reverse(stages));
    for (stages, problem) in problems {
        let [first, end] = [problem.segments.start, problem.segments.end].map(|at| segments + at * SEGMENT_ENTRIES);
        let [rows, columns] = [0, 1].map(|side| {
            let (extent, grain) = (problem.extents[1 - side], tile.grains[side]);
            let (count, grains) = (extent.div_ceil(tile.sides[side]), extent.div_ceil(grain));
            let edge = |at: usize| extent.min((at * grains).div_ceil(count) * grain);
            (0..count).map(|at| edge(at)..edge(at + 1)).collect::<Vec<_>>()
        });
        let [_, pitch, next, _] = problem.strides;
        for (entry, band) in
            (0..problem.extents[2]).flat_map(|entry| rows.chunks(RASTER_ROWS).map(move |band| (entry, band)))
        {
            for (rows, columns) in columns.iter().flat_map(|columns| band.iter().map(move |rows| (rows, columns))) {
                records.push([first, end, problem.offset + entry * next + rows.start * pitch + columns.start, pitch]);
                records.push([rows.len(), columns.len(), rows.start, columns.start]);
                records.push([entry, stages, 0, 0]);
            }
        }
    }
    Blocks::new(start..records.end(), TILE_ENTRIES)
}

fn emit(b: &Builder, table: &ProblemTable, (records, dtype): (Place, DType), start: usize) {
    // The padding spreads the terms of a stage over the banks.
    const PITCH: usize = SIDE + HELD;
    // Both stages fit the 16 KiB of workgroup memory that every device has.
    let (depth, terms_first) = (64 / dtype.size(), terms_first(table));
    let tile = b.param(start) + b.block() * TILE_ENTRIES;
    let ([first, end, origin, pitch], shape) = (b.record(records, tile), b.record(records, tile + 4));
    let entry = b.record(records, tile + 8)[0];
    let factors = [table.x, table.y.unwrap_or(table.x)].map(|place| b.buffer(place, dtype));
    let stages = [0, 1].map(|_| b.workgroup(dtype, depth * PITCH));
    // For each of the thread's loads of either factor: its term in the stage, and its row or column.
    let loads: [Vec<[Expr<'_>; 2]>; 2] = terms_first.map(|terms_first| {
        let elements = (0..SIDE * depth / THREADS).map(|load| b.thread() + load * THREADS);
        elements.map(|at| if terms_first { [at % depth, at / depth] } else { [at / SIDE, at % SIDE] }).collect()
    });
    let (slow, fast) = b.thread().div_rem(SIDE / HELD);
    let seat = [slow * HELD, fast * HELD];
    let totals: Vec<_> = (0..HELD * HELD).map(|_| b.variable(b.value(dtype, 0))).collect();
    b.stride(first, end, SEGMENT_ENTRIES, Unroll::By(1), |segment| {
        let (walks, terms) =
            ([0, 4].map(|at: usize| b.record(records, segment + at)), b.record(records, segment + 8)[0]);
        b.stride(0, terms, depth, Unroll::By(1), |done| {
            let fetched = [0, 1].map(|factor| {
                let [offset, along, step, next] = walks[factor];
                let fetch = |&[term, row]: &[_; 2]| {
                    let (term, row): (Expr<'_>, Expr<'_>) = (done + term, row);
                    let at = offset + entry * next + (shape[2 + factor] + row) * along + term * step;
                    factors[factor].load_if(term.lt(terms) & row.lt(shape[factor]), at, 1)[0]
                };
                loads[factor].iter().map(fetch).collect::<Vec<_>>()
            });
            b.barrier();
            for ((stage, loads), values) in stages.iter().zip(&loads).zip(fetched) {
                loads.iter().zip(values).for_each(|(&[term, row], value)| stage.set(term * PITCH + row, value));
            }
            b.barrier();
            b.when(seat[0].lt(shape[0]) & seat[1].lt(shape[1]), || {
                b.repeat((terms - done).min(depth), Unroll::By(4), |term| {
                    let [rows, columns] = [0, 1].map(|factor| stages[factor].load(term * PITCH + seat[factor], HELD));
                    let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
                    totals.iter().zip(pairs).for_each(|(total, (x, y))| total.set(x.mul_add(*y, total.get())));
                });
            });
        });
    });
    let output = b.buffer(table.output, dtype);
    for (at, total) in totals.iter().enumerate() {
        let [row, column] = [seat[0] + at / HELD, seat[1] + at % HELD];
        b.when(row.lt(shape[0]) & column.lt(shape[1]), || output.set(origin + row * pitch + column, total.get()));
    }
}

/// The portable kernel whose first block has the tile at entry `start`.
pub(super) fn kernel(table: &ProblemTable, records: &Records, start: usize) -> Builder {
    let builder = Builder::new("table_of_products", THREADS, records.is_wide);
    emit(&builder, table, (records.place, records.dtype), start);
    builder
}
