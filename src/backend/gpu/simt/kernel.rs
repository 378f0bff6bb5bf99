//! The kernel of a shape.

use super::decomposition::{Decomposition, Operand, Sink};
use super::matrices::Sums;
use super::problem::Problem;
use super::shape::Stage;
use super::thread_map::{self, ThreadMap};
use super::{BATCH, COLUMNS, ROWS, SUM, TileShape, cost};
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Packet, Unroll, Value, Variable};
use crate::backend::gpu::{Launch, Limits};
use crate::types::Binary;

/// With several parts, the step stores to the workspace, where each part has its own result.
pub(super) fn build(problem: &Problem<'_>, shape: &TileShape, limits: &Limits) -> Launch {
    let step = problem.step;
    let large = step.outputs().saturating_mul(shape.parts) > 1 << 30 || step.terms() > 1 << 30;
    let b = Builder::new("simt", shape.block(), limits.wide_indices && (large || Builder::needs_wide(step)));
    b.resident_blocks(cost::resident(problem, shape, limits).min(4 * 128 / shape.block()));
    Block::new(&b, problem, shape).run();
    b.finish([BATCH, ROWS, COLUMNS].map(|side| shape.tiles(problem, side)).iter().product::<usize>() * shape.parts)
}

/// One input's way from device memory to its two stages.
struct Feed<'b> {
    input: usize,
    operand: Operand<'b>,
    map: ThreadMap,
    stages: Memory<'b>,
    layout: Stage,
    /// Of the thread's first element, in the tile.
    coordinates: [Expr<'b>; 4],
    /// The number of each of the thread's loads, and the offset of its batch and its row or column. Those past the end
    /// take the first instead, since their results are never stored.
    bases: Vec<(usize, Expr<'b>)>,
}

/// What all the parts of the kernel share.
struct Block<'b> {
    b: &'b Builder,
    problem: &'b Problem<'b>,
    shape: &'b TileShape,
    sides: [Decomposition<'b>; 4],
    /// Where the tile starts on each side.
    corner: [Expr<'b>; 4],
    /// Where the block's terms end.
    end: Expr<'b>,
    part: Expr<'b>,
}

/// The thread's coordinates, where `places` has the side and the place of each bit of its number.
fn coordinates<'b>(b: &'b Builder, places: &[(usize, usize)]) -> [Expr<'b>; 4] {
    let (mut coordinates, mut taken) = ([b.index(0); 4], 0);
    for field in places.chunk_by(|low, high| *high == (low.0, low.1 + 1)) {
        coordinates[field[0].0] += ((b.thread() >> taken) % (1usize << field.len())) * (1usize << field[0].1);
        taken += field.len();
    }
    coordinates
}

impl<'b> Block<'b> {
    fn new(b: &'b Builder, problem: &'b Problem<'b>, shape: &'b TileShape) -> Block<'b> {
        let (mut corner, mut rest) = ([b.index(0); 4], b.block());
        for side in cost::order(problem, shape) {
            if !problem.sides[side].digits.is_empty() {
                let tile;
                (rest, tile) = rest.div_rem_param(shape.tiles(problem, side));
                corner[side] = tile * shape.tile()[side];
            }
        }
        let sides = [BATCH, ROWS, COLUMNS, SUM].map(|side| Decomposition::new(b, problem, side));
        let mut end = sides[SUM].length;
        if shape.parts > 1 {
            let chunk = b.param(problem.chunk);
            corner[SUM] = rest * chunk;
            end = end.min(corner[SUM] + chunk);
        }
        Block { b, problem, shape, sides, corner, end, part: rest }
    }

    fn run(&self) {
        let (b, step) = (self.b, self.problem.step);
        let feeds = [0, 1].map(|input| self.feed(input));
        if let Some(sums) = Sums::new(b, self.shape) {
            self.each_stage(&feeds, |stage| {
                sums.multiply(self.problem, feeds.each_ref().map(|feed| (feed.stages, stage * feed.layout.elements)));
            });
            return sums.store(&self.sink());
        }
        let seat = coordinates(b, &thread_map::seating(self.problem, self.shape));
        let count = self.shape.held[0] * self.shape.held[1];
        let totals: Vec<_> = (0..count).map(|_| b.variable(b.identity(step.reducer, step.compute))).collect();
        self.each_stage(&feeds, |stage| self.multiply(&feeds, seat, stage, &totals));
        self.store(seat, &totals);
    }

    /// Runs `multiply` on one stage after another, while the loads of the next are under way.
    fn each_stage(&self, feeds: &[Feed<'b>; 2], multiply: impl Fn(Expr<'b>)) {
        let (b, depth) = (self.b, self.shape.depth);
        let first = feeds.each_ref().map(|feed| self.fetch(feed, self.corner[SUM]));
        feeds.iter().zip(&first).for_each(|(feed, loads)| self.stash(feed, loads, b.index(0)));
        let stage = b.var(b.index(0));
        b.stride(self.corner[SUM], self.end, depth, Unroll::By(1), |term| {
            let (current, next) = (stage.get(), feeds.each_ref().map(|feed| self.fetch(feed, term + depth)));
            b.barrier();
            multiply(current);
            feeds.iter().zip(&next).for_each(|(feed, loads)| self.stash(feed, loads, current ^ 1));
            stage.set(current ^ 1);
        });
    }

    fn feed(&self, input: usize) -> Feed<'b> {
        let (b, problem) = (self.b, self.problem);
        let map = ThreadMap::new(problem, self.shape, input);
        let operand = Operand::new(b, problem, &problem.input(input).access);
        let [_, threads, loads] = map.split();
        let coordinates = coordinates(b, &threads.iter().map(|bit| (bit.side, bit.place)).collect::<Vec<_>>());
        let base = |load: usize| {
            let offset = |side: usize| {
                let (first, end) = (thread_map::spread(loads, load)[side], self.shape.tile()[side]);
                let mut index = coordinates[side] + first;
                if first + thread_map::spread(threads, usize::MAX)[side] >= end {
                    index = index.lt(end).select(index, 0);
                }
                operand.offset(side, &self.sides[side].position(self.corner[side] + index))
            };
            (load, offset(BATCH) + offset(ROWS + input))
        };
        let bases = map.loads(self.shape).map(base).collect();
        let layout = self.shape.stage(input, problem);
        let stages = b.workgroup(layout.dtype, 2 * layout.elements);
        Feed { input, operand, map, stages, layout, coordinates, bases }
    }

    /// Starts the loads of the stage that begins at `term`. Each comes with whether its terms exist.
    fn fetch(&self, feed: &Feed<'b>, term: Expr<'b>) -> Vec<(Expr<'b>, Packet<'b>)> {
        let loads = feed.map.split()[2];
        let load = |&(load, base): &(usize, Expr<'b>)| {
            let position =
                self.sides[SUM].position(term + feed.coordinates[SUM] + thread_map::spread(loads, load)[SUM]);
            let mut guard = position.inside & self.moves(feed);
            if self.shape.parts > 1 {
                guard = guard & term.lt(self.end);
            }
            let index = base + feed.operand.unchecked_offset(SUM, &position);
            (guard, feed.operand.memory.fetch(guard, index, feed.map.vector))
        };
        feed.bases.iter().map(load).collect()
    }

    fn moves(&self, feed: &Feed<'b>) -> Expr<'b> {
        let all = feed.map.threads == self.shape.block();
        if all { self.b.boolean(true) } else { self.b.thread().lt(feed.map.threads) }
    }

    /// Applies the prologue to what was loaded, and stores it in a stage.
    fn stash(&self, feed: &Feed<'b>, fetched: &[(Expr<'b>, Packet<'b>)], stage: Expr<'b>) {
        let (b, step, input) = (self.b, self.problem.step, self.problem.input(feed.input));
        let ([within, threads, loads], layout) = (feed.map.split(), &feed.layout);
        let slots: Vec<_> = threads.iter().map(|bit| (bit.side, layout.slot(bit.side, bit.place))).collect();
        let at = coordinates(b, &slots);
        let [batch, term, outer] = [BATCH, SUM, ROWS + feed.input].map(|side| at[side] * layout.strides[side]);
        let first = stage * layout.elements + (batch + term + outer);
        b.when(self.moves(feed), || {
            for (&(load, _), (exists, packet)) in feed.bases.iter().zip(fetched) {
                let to = |element: usize| {
                    first + (thread_map::distance(layout, loads, load) + thread_map::distance(layout, within, element))
                };
                if self.shape.matrices.is_some() {
                    match feed.map.stays_whole {
                        true => feed.stages.put(to(0), packet),
                        false => (0..feed.map.vector).for_each(|at| feed.stages.put(to(at), &packet.half(at))),
                    }
                    continue;
                }
                let prepare = |element| {
                    let value = b.prologue(input, step.compute, element);
                    let loads_zero = step.is_product() && input.is_plain();
                    let padded = if loads_zero { value } else { value.or_else(*exists, self.padding(feed.input)) };
                    padded.convert(feed.stages.dtype)
                };
                let values: Vec<_> = packet.unpack().into_iter().map(prepare).collect();
                let whole = if feed.map.stays_whole { values.len() } else { 1 };
                for (element, run) in (0..).step_by(whole).zip(values.chunks(whole)) {
                    feed.stages.store(to(element), run);
                }
            }
        });
    }

    /// What stands for an input past the last term, such that the two join to the reducer's identity.
    fn padding(&self, input: usize) -> Value<'b> {
        let (b, step) = (self.b, self.problem.step);
        match step.as_product().map(|product| product.join) {
            _ if (input == 1) == self.problem.swapped || step.is_product() => b.identity(step.reducer, step.compute),
            Some(Binary::Add | Binary::Subtract) => b.value(step.compute, 0),
            Some(Binary::Multiply | Binary::Divide) => b.value(step.compute, 1),
            Some(Binary::Min | Binary::Max | Binary::LogAddExp) | None => b.identity(step.reducer, step.compute),
        }
    }

    /// Merges the terms of one stage into the thread's totals.
    fn multiply(&self, feeds: &[Feed<'b>; 2], seat: [Expr<'b>; 4], stage: Expr<'b>, totals: &[Variable<'b>]) {
        let (b, step, depth) = (self.b, self.problem.step, self.shape.depth);
        b.repeat(depth, Unroll::By(depth), |term| {
            let [rows, columns] = feeds.each_ref().map(|feed| {
                let (Stage { strides, elements, .. }, run) = (feed.layout, feed.layout.run());
                let (side, held) = (ROWS + feed.input, self.shape.held[feed.input]);
                let start = stage * elements + (seat[BATCH] * strides[BATCH] + seat[side] * run) + term * strides[SUM];
                let load = |at: usize| {
                    feed.stages.load(start + at * self.shape.threads[side], (held - at).next_power_of_two().min(run))
                };
                (0..held).step_by(run).flat_map(load).take(held).map(|it| it.convert(step.compute)).collect::<Vec<_>>()
            });
            let pairs = rows.iter().flat_map(|&row| columns.iter().map(move |&column| (row, column)));
            for (total, (row, column)) in totals.iter().zip(pairs) {
                total.set(b.accumulate(
                    step,
                    total.get(),
                    &if self.problem.swapped { [column, row] } else { [row, column] },
                ));
            }
        });
    }

    fn sink(&self) -> Sink<'_, 'b> {
        let (b, problem, step) = (self.b, self.problem, self.problem.step);
        let output = Operand::new(b, problem, &step.output);
        let inputs = step.epilogue.inputs.iter().map(|input| Operand::new(b, problem, &input.access)).collect();
        let origin = if self.shape.parts > 1 { self.part * b.param(step.outputs()) } else { b.index(0) };
        Sink { b, problem, sides: &self.sides, corner: self.corner, origin, output, inputs }
    }

    fn store(&self, seat: [Expr<'b>; 4], totals: &[Variable<'b>]) {
        let sink = self.sink();
        let width = self.problem.store_width(self.shape.grains[1]);
        let held = |input: usize, at: usize| {
            let (side, grain) = (ROWS + input, self.shape.grains[input]);
            sink.locate(side, seat[side] * grain + (at / grain * grain * self.shape.threads[side] + at % grain))
        };
        let batch = sink.locate(BATCH, seat[BATCH]);
        let columns: Vec<_> = (0..self.shape.held[1]).step_by(width).map(|at| held(1, at)).collect();
        for (at, totals) in totals.chunks(self.shape.held[1]).enumerate() {
            let row = held(0, at);
            for (column, totals) in columns.iter().zip(totals.chunks(width)) {
                sink.store([&batch, &row, column], &totals.iter().map(|total| total.get()).collect::<Vec<_>>());
            }
        }
    }
}
