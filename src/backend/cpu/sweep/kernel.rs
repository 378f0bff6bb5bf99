//! Runs the plan of a sweep. A *strip* is the rows of one tile in one entry of the batch, and a *unit* one part of a strip.

use std::ops::Range;

use smallvec::SmallVec;

use super::assembler::Constant;
use super::lanes::{self, Instruction, VECTOR, Vectors};
use super::plan::{Load, Plan, Stage};
use crate::backend::cpu::cache::l2_bytes;
use crate::backend::cpu::cost::SplitK;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernel::{Kernel, KernelArgs, ORIGINS, share};
use crate::backend::cpu::pack::{PackedLayout, Packer, Unpacker};
use crate::backend::cpu::pass;
use crate::backend::cpu::prefetch::{Pattern, Prefetcher};
use crate::backend::cpu::tape::Buffers;
use crate::program::sweep::{Band, Swept};
use crate::program::{Access, Step};
use crate::types::{DType, Extents, Reducer};

/// The bytes of a tensor along the axes of the batch, the rows and the columns.
struct Steps {
    batch: SmallVec<[isize; 4]>,
    row: isize,
    column: isize,
}

/// Its variants are for a whole strip and for the last one of an entry.
struct Loader {
    packer: Packer,
    input: usize,
    to: usize,
}

enum Work {
    Passes(Vec<Instruction>),
    Load(Loader),
    Product { input: usize, tiles: [usize; 2], kernel: Box<dyn Kernel>, shared: usize },
}

struct Sweep {
    dtype: DType,
    padding: Reducer,
    band: Band,
    batch: Extents,
    /// The rows and the columns of the matrix, and of a tile.
    sides: [usize; 2],
    tile: [usize; 2],
    split: SplitK,
    strips: usize,
    tasks: usize,
    steps: Vec<Steps>,
    loaders: Vec<Loader>,
    works: [Vec<Work>; 3],
    /// For each output, the field that it starts at.
    unpackers: Vec<(Unpacker, usize)>,
    /// The lines of a tile's factors and values, and whether a strip finds them in the cache after the one before.
    patterns: Vec<Pattern>,
    are_kept: bool,
    cycles: usize,
    states: [Vectors; 2],
    fields: usize,
    merge: Vec<Instruction>,
    finish: Vec<Instruction>,
    constants: Vec<(Constant, Vectors)>,
    positions: [Option<usize>; 2],
    spares: [usize; 2],
    nested: usize,
}

/// Where a strip lies.
struct Strip {
    origins: [*mut u8; ORIGINS],
    rows: Range<usize>,
    /// 1 if it has fewer rows than a tile, and else 0.
    variant: usize,
}

impl Plan {
    /// The layouts of a block along two axes, for a whole strip and for the last.
    fn layouts(
        &self,
        swept: Swept<'_>,
        axes: [usize; 2],
        pitch: usize,
        length: impl Fn(usize) -> usize,
    ) -> [PackedLayout; 2] {
        [self.tile[0], (swept.sides()[0] - 1) % self.tile[0] + 1].map(|rows| {
            let [inner, outer] = axes.map(|axis| if axis == swept.row { rows } else { length(axis) });
            let axes = [(axes[0], inner, 1), (axes[1], outer, pitch)].into_iter().filter(|axis| axis.1 > 1);
            PackedLayout { axes: axes.collect(), len: pitch * outer }
        })
    }

    fn loader(&self, isa: Isa, swept: Swept<'_>, Load { input, axes, pitch, to }: Load, columns: usize) -> Loader {
        let length = |axis: usize| match axis {
            _ if axis == swept.column => columns,
            _ if axis == swept.width => 1,
            _ => swept.step.extents[axis],
        };
        let (layouts, compute) = (self.layouts(swept, axes, pitch, length), swept.step.compute);
        Loader { packer: Packer::new(isa, &swept.step.inputs[input], compute, compute, &layouts), input, to }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let swept = step.as_sweep().unwrap_or_else(|| unreachable!("the plan was made for this step"));
        let ([rows, columns, _], [head, totals]) = (swept.sides(), swept.fields());
        let steps = |access: &Access| {
            let bytes = |axis: usize| access.strides[axis].wrapping_mul(access.dtype.size() as isize);
            Steps { batch: (0..swept.row).map(bytes).collect(), row: bytes(swept.row), column: bytes(swept.column) }
        };
        let works = [0, 1, 2].map(|variant| {
            let count = if variant == 2 { (columns - 1) % self.tile[1] + 1 } else { self.tile[1] };
            let work = |stage: &Stage| match stage {
                Stage::Passes(passes) => Work::Passes(passes.clone()),
                Stage::Load(load) => Work::Load(self.loader(isa, swept, *load, count)),
                &Stage::Product { input, tiles, ref step, ref plan } => {
                    Work::Product { input, tiles, kernel: plan.compile(isa, step, 1), shared: plan.cost().shared }
                }
            };
            self.stages[variant].iter().map(work).collect()
        });
        let layouts = self.layouts(swept, [swept.row, swept.width], self.tile[0], |axis| step.extents[axis]);
        let unpacker = |output: &Access| {
            Unpacker::new(isa, &Step { output: output.clone(), ..step.clone() }, step.compute, &layouts)
        };
        let outputs = [&step.output].into_iter().chain(step.indices.as_deref());
        let scores = (0..swept.depths().len()).map(|score| (2 * score + 1, swept.depth(score)));
        let (mut patterns, mut bytes) = (Vec::new(), 0);
        for (input, axis) in scores.chain(swept.values().map(|_| (swept.first_extra() - 1, swept.width))) {
            let (access, shape) =
                (&step.inputs[input].access, [(swept.column, self.tile[1]), (axis, step.extents[axis])]);
            patterns.extend(Pattern::new(step, input, access, &shape));
            bytes += columns * step.extents[axis] * access.dtype.size();
        }
        Box::new(Sweep {
            dtype: step.compute,
            padding: swept.padding(),
            band: swept.sweep.band,
            batch: swept.batch().into(),
            sides: [rows, columns],
            tile: self.tile,
            split: self.split,
            strips: self.cost.tasks / self.split.parts,
            tasks: self.cost.tasks_for(workers),
            steps: step.accesses().map(steps).collect(),
            loaders: self.loads.iter().map(|&load| self.loader(isa, swept, load, 0)).collect(),
            works,
            unpackers: outputs.map(unpacker).zip(if totals > 0 { head } else { 0 }..).collect(),
            patterns,
            are_kept: bytes <= l2_bytes(),
            cycles: self.cycles as usize,
            states: self.states,
            fields: head + totals,
            merge: self.merge.clone(),
            finish: self.finish.clone(),
            constants: self.constants.clone(),
            positions: self.positions,
            spares: self.spares,
            nested: self.nested,
        })
    }
}

impl Sweep {
    fn strip(&self, call: &KernelArgs<'_>, number: usize) -> Strip {
        let down = self.sides[0].div_ceil(self.tile[0]);
        let (mut entry, first, mut origins) = (number / down, number % down * self.tile[0], call.origins);
        let mut advance = |by: usize, step: &dyn Fn(&Steps) -> isize| {
            for (origin, steps) in origins.iter_mut().zip(&self.steps) {
                *origin = origin.wrapping_offset(step(steps).wrapping_mul(by as isize));
            }
        };
        advance(first, &|steps| steps.row);
        for (axis, &extent) in self.batch.iter().enumerate().rev() {
            advance(entry % extent, &|steps| steps.batch[axis]);
            entry /= extent;
        }
        let rows = first..self.sides[0].min(first + self.tile[0]);
        Strip { origins, variant: usize::from(rows.len() < self.tile[0]), rows }
    }

    fn origin(&self, strip: &Strip, input: usize, column: usize) -> *mut u8 {
        strip.origins[input].wrapping_offset(self.steps[input].column.wrapping_mul(column as isize))
    }

    /// The tiles that one part of a strip visits.
    fn tiles(&self, strip: &Strip, part: usize) -> Range<usize> {
        let live = self.band.columns(strip.rows.clone(), self.sides[1], false);
        let own = self.split.blocks(part, live.end.div_ceil(self.tile[1]));
        own.start.max(live.start / self.tile[1])..own.end
    }

    fn state_bytes(&self) -> usize {
        self.fields * self.states[0].across
    }

    fn spares(&self, scratch: *mut u8) -> Buffers {
        Buffers { start: scratch.wrapping_add(self.spares[0]), pitch: self.spares[1] }
    }

    /// # Safety
    /// `scratch` is that of a task.
    unsafe fn fill_constants(&self, call: &KernelArgs<'_>, scratch: *mut u8) {
        for &(constant, Vectors { start, .. }) in &self.constants {
            let value = match constant {
                Constant::Scalar(index) => call.scalars[index],
                Constant::Literal(value) => value.into(),
            };
            let size = self.dtype.size();
            // SAFETY: the constant has a vector of its own.
            unsafe { pass::fill(scratch.add(start), &pass::constant(value, self.dtype), size, VECTOR / size) };
        }
    }

    /// Lists the positions along one side of a tile, if they are needed.
    ///
    /// # Safety
    /// `scratch` is that of a task.
    unsafe fn count(&self, side: usize, first: usize, scratch: *mut u8) {
        let Some(to) = self.positions[side].map(|start| scratch.wrapping_add(start)) else { return };
        for (at, position) in (first as i32..).take(self.tile[side]).enumerate() {
            // SAFETY: the list has room for a side of a tile.
            unsafe {
                if self.dtype == DType::F32 {
                    *to.cast::<f32>().add(at) = position as f32
                } else {
                    *to.cast::<f64>().add(at) = position.into()
                }
            }
        }
    }

    /// # Safety
    /// The loader is this sweep's for the tile at `column`, and `scratch` is that of a task.
    unsafe fn load(&self, loader: &Loader, call: &KernelArgs<'_>, (strip, column): (&Strip, usize), scratch: *mut u8) {
        let (to, from) = (scratch.wrapping_add(loader.to), self.origin(strip, loader.input, column));
        // SAFETY: the block lies in its tensor, and its buffer and the spares hold it.
        unsafe {
            let loaded = loader.packer.load(
                strip.variant,
                from,
                (to, self.spares(scratch)),
                call.scalars,
                &Prefetcher::default(),
            );
            if loaded != to {
                to.copy_from_nonoverlapping(loaded, loader.packer.bytes(strip.variant));
            }
        }
    }

    /// Gives a strip the state of no columns, and loads what it has for all of them.
    ///
    /// # Safety
    /// `scratch` is that of a task.
    unsafe fn start(&self, call: &KernelArgs<'_>, strip: &Strip, scratch: *mut u8) {
        let (state, size) = (scratch.wrapping_add(self.states[0].start), self.dtype.size());
        // SAFETY: all these lie in the scratch memory. A state with several fields starts with zeros in all but the first.
        unsafe {
            state.write_bytes(0, self.state_bytes());
            pass::fill(state, &pass::identity(self.padding, self.dtype), size, self.tile[0]);
            self.count(0, strip.rows.start, scratch);
            for loader in &self.loaders {
                // Lanes without a row must not hold subnormal numbers, which are slow to multiply.
                for buffer in [loader.to, self.spares[0]].into_iter().filter(|_| strip.variant == 1) {
                    scratch.add(buffer).write_bytes(0, loader.packer.bytes(1));
                }
                self.load(loader, call, (strip, 0), scratch);
            }
        }
    }

    /// Merges one tile into the strip's state.
    ///
    /// # Safety
    /// As for [`Kernel::run`], after the strip has been started. The tile exists.
    unsafe fn visit<'a>(
        &'a self,
        call: &KernelArgs<'_>,
        (strip, column): (&Strip, usize),
        scratch: *mut u8,
        prefetcher: &Prefetcher<'a>,
    ) {
        let (end, inside) = (column + self.tile[1], self.band.columns(strip.rows.clone(), self.sides[1], true));
        let variant = if end > self.sides[1] { 2 } else { usize::from(column < inside.start || end > inside.end) };
        let mut inner = KernelArgs { shared: scratch.wrapping_add(self.nested), ..*call };
        // SAFETY: the work was planned for this variant of a tile, in this layout of the scratch memory.
        unsafe {
            self.count(1, column, scratch);
            for work in &self.works[variant] {
                match work {
                    Work::Passes(passes) => lanes::run(passes, scratch),
                    Work::Load(loader) => self.load(loader, call, (strip, column), scratch),
                    Work::Product { input, tiles: [from, to], kernel, shared } => {
                        inner.origins[..3].copy_from_slice(&[
                            self.origin(strip, *input, column),
                            scratch.add(*from),
                            scratch.add(*to),
                        ]);
                        kernel.run(&inner, 0, inner.shared.add(*shared), prefetcher);
                        if *shared > 0 && !call.stop.is_set() {
                            kernel.finish(&inner, inner.shared.add(*shared));
                        }
                    }
                }
            }
            lanes::run(&self.merge, scratch);
        }
    }

    /// Writes the outputs of a strip from its state.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and no other thread has the strip.
    unsafe fn store(&self, call: &KernelArgs<'_>, strip: &Strip, scratch: *mut u8) {
        let outputs = &strip.origins[self.steps.len() - self.unpackers.len()..];
        // SAFETY: the fields lie in the scratch memory as the unpackers' layouts say, and there is no epilogue.
        unsafe {
            lanes::run(&self.finish, scratch);
            for ((unpacker, field), &to) in self.unpackers.iter().zip(outputs) {
                let (values, idle) = (scratch.add(self.states[0].from(*field).start), Prefetcher::default());
                unpacker.store(
                    strip.variant,
                    values,
                    (to, |_| values.cast_const()),
                    self.spares(scratch),
                    call.scalars,
                    &idle,
                );
            }
        }
    }
}

impl Kernel for Sweep {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        let work = |work: &Work| match work {
            Work::Passes(passes) => size_of_val(&passes[..]),
            Work::Load(loader) => loader.packer.footprint(),
            Work::Product { kernel, .. } => kernel.footprint(),
        };
        size_of_val(self) + Pattern::footprint(&self.patterns) + self.works.iter().flatten().map(work).sum::<usize>()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let (parts, wide) = (self.split.parts, self.tile[1]);
        // SAFETY: as the caller vouches. Each unit has a state of its own in the shared memory if there are several parts.
        unsafe {
            self.fill_constants(call, scratch);
            for unit in share(self.strips * parts, task, self.tasks) {
                let (strip, next) = (self.strip(call, unit / parts), self.strip(call, (unit + 1) / parts));
                let tiles = self.tiles(&strip, unit % parts);
                self.start(call, &strip, scratch);
                for tile in tiles.clone() {
                    let (ahead, own) = if tile + 1 < tiles.end {
                        (&strip, tile + 1)
                    } else {
                        (&next, self.tiles(&next, (unit + 1) % parts).start)
                    };
                    if ahead.rows.start == 0 || !self.are_kept {
                        prefetcher.aim(&self.patterns, |input| self.origin(ahead, input, own * wide), self.cycles);
                    }
                    self.visit(call, (&strip, tile * wide), scratch, prefetcher);
                    if call.stop.is_set() {
                        return;
                    }
                }
                match parts {
                    1 => self.store(call, &strip, scratch),
                    _ => call
                        .shared
                        .add(unit * self.state_bytes())
                        .copy_from_nonoverlapping(scratch.add(self.states[0].start), self.state_bytes()),
                }
            }
        }
    }

    unsafe fn finish(&self, call: &KernelArgs<'_>, scratch: *mut u8) {
        // SAFETY: as the caller vouches. Every unit has left its state in the shared memory.
        unsafe {
            self.fill_constants(call, scratch);
            for strip in 0..self.strips {
                for part in 0..self.split.parts {
                    let state = call.shared.add((strip * self.split.parts + part) * self.state_bytes());
                    scratch.add(self.states[part.min(1)].start).copy_from_nonoverlapping(state, self.state_bytes());
                    lanes::run(if part > 0 { &self.merge } else { &[] }, scratch);
                }
                self.store(call, &self.strip(call, strip), scratch);
            }
        }
    }
}
