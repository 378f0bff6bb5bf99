//! The kernel of a patching.

use super::Patching;
use super::padding::Padding;
use super::slots::Problem;
use super::sweep::{Corner, Sweep};
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Packet, Unroll, Value, read, write};
use crate::backend::gpu::registers::Cursor;
use crate::backend::gpu::{Launch, Limits};
use crate::program::ALIGNMENT;
use crate::types::Strides;

/// Padding may make a slot this many times as large. A patch's budget leaves room for that.
const MOST_GROWTH: f64 = 1.3;

struct Emitter<'a, 'b> {
    b: &'b Builder,
    problem: &'a Problem,
    patching: &'a Patching,
    /// One array holds every slot.
    shared: Memory<'b>,
    starts: Vec<usize>,
    paddings: Vec<Padding>,
    /// For each slot in device memory, its walk and its strides there.
    sweeps: Vec<Option<(Sweep<'a>, Vec<Vec<Expr<'b>>>)>>,
}

pub(super) fn build(problem: &Problem, patching: &Patching, limits: &Limits) -> Launch {
    let b = Builder::new("patches", patching.threads, problem.steps.iter().any(Builder::needs_wide));
    let (patch, blocks) = (&patching.patch.extents, patching.patch.count.div_ceil(patching.rounds));
    let padded = |growth: f64| {
        let paddings: Vec<Padding> =
            problem.slots.iter().map(|slot| Padding::choose(problem, patching, slot, growth)).collect();
        let sizes =
            problem.slots.iter().zip(&paddings).map(|(slot, padding)| padding.offset(problem.elements(patch, slot)));
        let (starts, elements) = problem.place(patch, sizes);
        (paddings, starts, elements)
    };
    let fits = Some(padded(MOST_GROWTH)).filter(|(.., elements)| elements * problem.size <= limits.workgroup_memory);
    let (paddings, starts, elements) = fits.unwrap_or_else(|| padded(1.0));
    let sweeps = problem.slots.iter().map(|slot| {
        let sweep = slot.stored.is_some().then(|| Sweep::new(problem, patch, slot))?;
        let strides = sweep.strides(&b);
        Some((sweep, strides))
    });
    let (shared, sweeps) = (b.workgroup(problem.compute, elements), sweeps.collect());
    Emitter { b: &b, problem, patching, shared, starts, paddings, sweeps }.body(blocks);
    b.finish(blocks)
}

impl<'b> Emitter<'_, 'b> {
    fn body(self, blocks: usize) {
        let (b, problem) = (self.b, self.problem);
        let inputs = (0..problem.slots.len()).filter(|&slot| problem.slots[slot].uses[0].1.is_some());
        let inputs: Vec<usize> = inputs.collect();
        let varies = |&slot: &usize| !problem.is_constant(&self.patching.patch.extents, &problem.slots[slot]);
        let varying: Vec<usize> = inputs.iter().copied().filter(varies).collect();
        let first = self.corner(b.block(), b.boolean(true));
        self.stage(&inputs, self.fetch(&inputs, &first));
        if self.patching.rounds == 1 {
            b.barrier();
            return self.compute(&first);
        }
        let (count, blocks) = (b.param(self.patching.patch.count), b.param(blocks));
        b.stride(b.block(), count, blocks, Unroll::By(1), |number| {
            b.barrier();
            let next = self.fetch(&varying, &self.corner(number + blocks, (number + blocks).lt(count)));
            self.compute(&self.corner(number, b.boolean(true)));
            b.barrier();
            self.stage(&varying, next);
        });
    }

    fn corner(&self, mut number: Expr<'b>, exists: Expr<'b>) -> Corner<'b> {
        let (b, patch, extents) = (self.b, &self.patching.patch.extents, &self.problem.steps[0].extents);
        let slowest = (0..patch.len()).find(|&axis| patch[axis] < extents[axis]);
        let mut axes = vec![(b.index(0), b.index(0)); patch.len()];
        for axis in (0..patch.len()).rev().filter(|&axis| patch[axis] < extents[axis]) {
            let (higher, digit) = match Some(axis) == slowest {
                true => (number, number),
                false => number.div_rem_param(extents[axis].div_ceil(patch[axis])),
            };
            axes[axis] = (digit * patch[axis], (b.param(extents[axis]) - digit * patch[axis]).min(patch[axis]));
            number = higher;
        }
        Corner { axes, exists }
    }

    /// The dense index of each vector that this thread sweeps, and whether the slot has it.
    fn vectors(&self, sweep: &Sweep<'_>) -> Vec<(Expr<'b>, Expr<'b>)> {
        let vector = |first: usize| {
            let number = self.b.thread() + first;
            let all = first + self.patching.threads <= sweep.vectors;
            (number * sweep.width, if all { self.b.boolean(true) } else { number.lt(sweep.vectors) })
        };
        (0..sweep.vectors).step_by(self.patching.threads).map(vector).collect()
    }

    /// Starts loading these inputs' patch. What lies outside a tensor is zeros, and reaches no stored result.
    fn fetch(&self, slots: &[usize], corner: &Corner<'b>) -> Vec<Vec<Packet<'b>>> {
        let packets = |&slot: &usize| {
            let Some((sweep, strides)) = &self.sweeps[slot] else { return Vec::new() };
            let memory = self.b.tensor(self.problem.access(self.problem.slots[slot].uses[0]));
            let packet = |(element, held): (Expr<'b>, Expr<'b>)| {
                let (inside, indices) = sweep.locate(self.b, strides, corner, element);
                memory.fetch(held & inside, indices[0], sweep.width)
            };
            self.vectors(sweep).into_iter().map(packet).collect()
        };
        slots.iter().map(packets).collect()
    }

    /// Applies the prologues to fetched inputs, and puts them in workgroup memory.
    fn stage(&self, slots: &[usize], packets: Vec<Vec<Packet<'b>>>) {
        for (&slot, packets) in slots.iter().zip(packets) {
            let ((step, Some(input)), Some((sweep, _))) = (self.problem.slots[slot].uses[0], &self.sweeps[slot]) else {
                continue;
            };
            let (input, padding) = (&self.problem.steps[step].inputs[input], &self.paddings[slot]);
            let width = padding.width(sweep.width);
            for ((element, held), packet) in self.vectors(sweep).into_iter().zip(packets) {
                self.b.when(held, || {
                    let prologue = |value| self.b.prologue(input, self.problem.compute, value);
                    let values: Vec<Value<'b>> = packet.unpack().into_iter().map(prologue).collect();
                    for (at, values) in values.chunks(width).enumerate() {
                        self.shared.store(padding.index(element + at * width) + self.starts[slot], values);
                    }
                });
            }
        }
    }

    /// Runs the steps on the staged patch, and stores the result.
    fn compute(&self, corner: &Corner<'b>) {
        let (b, slot) = (self.b, self.problem.slots.len() - 1);
        for at in 0..self.problem.steps.len() {
            self.step(at);
            b.barrier();
        }
        let (step, padding) = (&self.problem.steps[self.problem.steps.len() - 1], &self.paddings[slot]);
        let Some((sweep, strides)) = &self.sweeps[slot] else { return };
        let width = padding.width(sweep.width);
        for (element, held) in self.vectors(sweep) {
            let (inside, indices) = sweep.locate(b, strides, corner, element);
            b.when(held & inside, || {
                let load = |at: usize| self.shared.load(padding.index(element + at) + self.starts[slot], width);
                let late = step.epilogue.inputs.iter().zip(&indices[1..]);
                let late: Vec<_> = late.map(|(input, &at)| b.tensor(&input.access).load(at, sweep.width)).collect();
                let totals = (0..sweep.width).step_by(width).flat_map(load).enumerate();
                let finish =
                    |(at, total): (usize, _)| b.epilogue(step, total, late.iter().map(|elements| elements[at]));
                b.tensor(&step.output).store(indices[0], &totals.map(finish).collect::<Vec<_>>());
            });
        }
    }

    fn step(&self, at: usize) {
        let (b, problem) = (self.b, self.problem);
        let (step, tiling) = (&problem.steps[at], &self.patching.tilings[at]);
        let (kept, reduced) = (0..step.kept, step.kept..step.extents.len());
        let layout = |input| {
            let slot = problem.slot(at, input);
            let dense = problem.dense_strides(&self.patching.patch.extents, &problem.slots[slot], (at, input));
            (self.starts[slot], self.paddings[slot].strides(&dense))
        };
        let layouts: Vec<(usize, Strides)> = (0..step.inputs.len()).map(Some).chain([None]).map(layout).collect();
        let (items, threads) = (tiling.items(&kept), self.patching.threads);
        b.repeat(items.div_ceil(threads), Unroll::By(1), |pass| {
            let item = pass * threads + b.thread();
            b.when(if items.is_multiple_of(threads) { b.boolean(true) } else { item.lt(items) }, || {
                let cursor = Cursor::new(b, tiling, true).at(&kept, item);
                let walks = layouts
                    .iter()
                    .map(|(start, s)| cursor.walk(self.shared, b.index(*start), s, ALIGNMENT / problem.size));
                let mut walks: Vec<_> = walks.collect();
                // A local is read as it is, so its reader's prologue is still to come.
                for (index, input) in step.inputs.iter().enumerate() {
                    if problem.slots[problem.slot(at, Some(index))].stored.is_none() {
                        walks[index].set_prologue(input, step.compute);
                    }
                }
                let (inputs, output) = walks.split_at(step.inputs.len());
                let totals = match tiling.items(&reduced) {
                    1 => cursor.accumulate(step, inputs, None),
                    turns => {
                        let variables = cursor.totals(step);
                        let unroll = (256 / tiling.held(0..reduced.end)).clamp(1, 8);
                        b.repeat(turns, Unroll::By(unroll), |turn| {
                            let totals = cursor.at(&reduced, turn).accumulate(step, inputs, Some(read(&variables)));
                            write(&variables, totals);
                        });
                        read(&variables)
                    }
                };
                cursor.store(step.kept, b.boolean(true), (&output[0], &[]), &totals, |total, _| b.settled(step, total));
            });
        });
    }
}
