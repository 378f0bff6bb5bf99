//! Builds a plan's tables, and walks its boxes.

use std::ops::Range;

use super::catalogue::cover;
use super::kernel::{self, Index, Operands, Region, Tables};
use super::plan::{A, B, BATCH, C, COLUMNS, NEAR_BYTES, Plan, ROWS, TERMS, accesses, lane_bundle};
use crate::backend::cpu::ahead::{self, Ahead, Line};
use crate::backend::cpu::cascade::{self, Cascade};
use crate::backend::cpu::family::{Call, Job, Split, share};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::pass::{self, Pass};
use crate::backend::cpu::tiling::{Grid, Offsets, Shape, run_length};
use crate::backend::cpu::transfer::{Frame, Loader, Storer};
use crate::program::{Input, Step};
use crate::types::{Binary, DType};

/// The kernel calls for one variant of a box.
struct Recipe {
    tables: Tables,
    regions: Vec<Region>,
}

impl Recipe {
    #[inline]
    unsafe fn run(&self, operands: &Operands<'_, '_>) {
        for region in &self.regions {
            // SAFETY: the caller vouches for the operands, and the region was made for these tables.
            unsafe { (region.kernel)(&self.tables, region, operands) }
        }
    }
}

/// The offsets of each element of a box, given each axis's strides in bytes.
fn indices(shape: &Shape, strides: impl Fn(usize) -> [isize; 3]) -> Vec<Index> {
    let mut indices = vec![Index::default()];
    for &(axis, extent) in shape {
        let [a, b, c] = strides(axis);
        indices.reserve(indices.len() * (extent - 1));
        for at in 0..indices.len() * (extent - 1) {
            let last = indices[at];
            indices.push(Index { a: last.a + a, b: last.b + b, c: last.c + c, repeated: 0 });
        }
    }
    indices
}

impl Plan {
    /// Whether the kernel, and not the loader, conjugates an input.
    fn kernel_conjugates(&self, step: &Step, tensor: usize) -> bool {
        let input = &step.inputs[self.inputs[tensor]];
        input.conjugate && input.is_plain() && self.work.is_complex()
    }

    fn recipe(&self, step: &Step, shapes: &[Shape; 4]) -> Recipe {
        let (tensors, size) = (accesses(step, self.inputs), self.work.size());
        let frames = [A, B, C].map(|tensor| self.packed[tensor].then(|| self.frame(tensor, shapes)));
        let stride = |tensor: usize, axis: usize| match &frames[tensor] {
            Some(frame) => frame.axes.iter().find(|own| own.0 == axis).map_or(0, |own| own.2 as isize),
            None => tensors[tensor].strides[axis],
        };
        let mut tables =
            shapes.each_ref().map(|shape| indices(shape, |axis| [A, B, C].map(|t| stride(t, axis) * size as isize)));
        let (run, lanes, bundle) = (self.run(step, shapes), self.lanes(), lane_bundle(self.mode));
        let vectors = tables[bundle].chunks(run).flat_map(|elements| {
            (0..run).step_by(lanes).map(move |start| {
                let shifted = start.min(run.saturating_sub(lanes));
                Index { repeated: (start - shifted) * size, ..elements[shifted] }
            })
        });
        tables[bundle] = vectors.collect();
        let [batch, rows, columns, terms] = tables;
        let select = |tail: bool| terms.iter().filter(|t| (t.repeated > 0) == tail).map(|t| [t.a, t.b]).collect();
        let conjugated = [A, B].map(|tensor| self.kernel_conjugates(step, tensor));
        let signs = match self.work {
            DType::C64 => kernel::signs::<f32>(conjugated),
            DType::C128 => kernel::signs::<f64>(conjugated),
            _ => Vec::new(),
        };

        // Where `B`'s box is too large for the first cache, all rows use one panel of it before the next is read.
        let by_panel = terms.len() * columns.len() * self.set.bytes > NEAR_BYTES && batch.len() == 1;
        let (mut regions, mut left) = (Vec::new(), 0);
        for across in self.set.column_bands(self.mode, self.widest, columns.len()) {
            let (width, count) = if by_panel { (across.size, across.count) } else { (across.size * across.count, 1) };
            for _ in 0..count {
                let mut top = 0;
                for down in cover(rows.len(), across.with.iter().copied()) {
                    let bottom = top + down.size * down.count;
                    regions.push(Region {
                        kernel: down.with,
                        cycles: self.tile_cycles(down.size, across.size, terms.len()) as usize,
                        rows: top..bottom,
                        columns: left..left + width,
                    });
                    top = bottom;
                }
                left += width;
            }
        }

        let tables = Tables {
            batch,
            rows,
            columns,
            terms: select(false),
            tails: select(true),
            repeated: terms.iter().map(|term| term.repeated).max().unwrap_or(0),
            signs,
        };
        Recipe { tables, regions }
    }

    /// How many blocks the columns and the rows are cut into, so that each worker gets a few.
    fn block_counts(&self, workers: usize) -> [usize; 2] {
        let boxes = [COLUMNS, ROWS].map(|bundle| self.tilings[bundle].count());
        let mut counts = [0, 1].map(|side| boxes[side].div_ceil(self.blocks[side]));
        let others = self.tilings[BATCH].count() * self.split.parts;
        let wanted = if workers == 1 { 1 } else { 4 * workers };
        // Cutting the columns reads `A` again, and cutting the rows `B`.
        let weights = [A, B].map(|tensor| if self.packed[tensor] { 3.0 } else { 1.0 });
        let length = |side: usize, count: usize| {
            self.tilings[[COLUMNS, ROWS][side]].total() as f64 / count as f64 / weights[side]
        };
        loop {
            let pieces = others.saturating_mul(counts[0] * counts[1]);
            if pieces >= 2 * wanted || pieces >= wanted && pieces.is_multiple_of(workers) {
                return counts;
            }
            let open = (0..2).filter(|&side| counts[side] < boxes[side]);
            match open.max_by(|&x, &y| length(x, counts[x]).total_cmp(&length(y, counts[y]))) {
                Some(side) => counts[side] += 1,
                None => return counts,
            }
        }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Job> {
        let variants = self.tilings.each_ref().map(|tiling| tiling.variants());
        let sizes = variants.each_ref().map(Vec::len);
        let radices = [sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1];
        let all: Vec<[Shape; 4]> = (0..sizes[0] * radices[0])
            .map(|variant| std::array::from_fn(|at| variants[at][variant / radices[at] % sizes[at]].clone()))
            .collect();
        let mut recipes: Vec<_> = all.iter().map(|shapes| self.recipe(step, shapes)).collect();
        let grids = self.tilings.each_ref().map(|tiling| Grid::new(step, tiling));
        if !self.packed.contains(&true) && grids.iter().all(|grid| grid.count == 1) {
            return Box::new(Single { recipe: recipes.swap_remove(0), inputs: self.inputs });
        }
        let frames = |tensor: usize| -> Vec<Frame> { all.iter().map(|shapes| self.frame(tensor, shapes)).collect() };
        let loaders = [A, B].map(|tensor| {
            let input = &step.inputs[self.inputs[tensor]];
            let input = Input { conjugate: input.conjugate && !self.kernel_conjugates(step, tensor), ..input.clone() };
            self.packed[tensor].then(|| Loader::new(isa, &input, step.compute, self.work, &frames(tensor)))
        });
        let sums = self.packed[C].then(|| {
            let frames = frames(C);
            let lengths = frames.iter().map(|frame| frame.len).collect();
            let add = pass::binary(isa, self.work, Binary::Add);
            Sums { storer: Storer::new(isa, step, self.work, &frames), lengths, add, size: self.work.size() }
        });
        let blocks = self.block_counts(workers);
        let pieces = grids[BATCH].count * self.split.parts * blocks[0] * blocks[1];
        let output = step.accesses().count() - 1;
        let (mut lines, mut line_ranges) = (Vec::new(), [0..0, 0..0, 0..0]);
        let shape: Shape = all[0].iter().flatten().copied().collect();
        // In this order, the tensors that are new to a visit lie side by side.
        for tensor in if sums.is_some() && grids[TERMS].count > 1 { [A, B, C] } else { [A, C, B] } {
            let (start, number) = (lines.len(), [self.inputs[A], self.inputs[B], output][tensor]);
            let access = accesses(step, self.inputs)[tensor];
            let own = ahead::lines(step, number, access, &shape);
            // The hardware follows long runs of an input, and with little arithmetic there is nothing to overlap.
            let streams =
                tensor != C && !self.packed[tensor] && run_length(&shape, access) * access.dtype.size() >= 1024;
            if !streams || self.box_cycles > 10 * own.len() {
                lines.extend(own);
            }
            line_ranges[tensor] = start..lines.len();
        }
        Box::new(Product {
            lines,
            line_ranges,
            box_cycles: self.box_cycles,
            grids,
            radices,
            recipes,
            loaders,
            sums,
            inputs: self.inputs,
            output,
            blocks,
            across: self.blocks[0],
            split: self.split,
            levels: self.levels(),
            pitches: self.pitches,
            pieces,
            tasks: if workers == 1 { 1 } else { pieces.min(16 * workers) },
        })
    }
}

/// A product of one box with nothing to pack, where the way to the kernel is most of the time.
struct Single {
    recipe: Recipe,
    inputs: [usize; 2],
}

impl Job for Single {
    fn tasks(&self) -> usize {
        1
    }

    unsafe fn run<'a>(&'a self, call: &Call<'_>, _: usize, _: *mut u8, ahead: &Ahead<'a>) {
        let [a, b] = self.inputs.map(|input| call.origins[input & 1].cast_const());
        // SAFETY: the box is the whole step.
        unsafe { self.recipe.run(&Operands { a, b, c: call.origins[2], accumulates: false, ahead }) }
    }
}

/// For an output that goes through buffers.
struct Sums {
    storer: Storer,
    /// The elements of each variant's buffer.
    lengths: Vec<usize>,
    add: Pass,
    size: usize,
}

struct Product {
    grids: [Grid; 4],
    /// What the variant of each bundle's box counts in the variant of the whole.
    radices: [usize; 4],
    recipes: Vec<Recipe>,
    loaders: [Option<Loader>; 2],
    sums: Option<Sums>,
    inputs: [usize; 2],
    /// The output's place among the tensors.
    output: usize,
    /// The number of blocks of columns, and of rows.
    blocks: [usize; 2],
    /// The most boxes in a block of columns.
    across: usize,
    split: Split,
    levels: usize,
    pitches: [usize; 4],
    /// A piece is a block of the output for one box of the batch, and one part of the sum.
    pieces: usize,
    /// The far lines of a full box, and which of them are each tensor's.
    lines: Vec<Line>,
    line_ranges: [Range<usize>; 3],
    box_cycles: usize,
    tasks: usize,
}

/// A box of some bundles: its offsets and its variant.
type Spot = (Offsets, usize);

impl Product {
    #[inline]
    fn locate(&self, bundle: usize, index: usize, (origin, variant): Spot) -> Spot {
        let (offsets, own) = self.grids[bundle].locate(index, origin);
        (offsets, variant + own * self.radices[bundle])
    }

    /// Where part `part` of the sum for a box of the batch, the rows and the columns waits for the others.
    fn partial(&self, call: &Call<'_>, [entry, row, column]: [usize; 3], part: usize) -> *mut u8 {
        let index = (entry * self.grids[ROWS].count + row) * self.grids[COLUMNS].count + column;
        call.shared.wrapping_add((index * self.split.parts + part) * self.pitches[C])
    }

    unsafe fn store(
        &self,
        call: &Call<'_>,
        sums: &Sums,
        (offsets, variant): &Spot,
        values: *const u8,
        scratch: *mut u8,
        ahead: &Ahead<'_>,
    ) {
        let ends = (call.at(self.output, offsets), call.at(2, offsets).cast_const());
        let buffers = [0, 1, 2].map(|at| scratch.wrapping_add(at * self.pitches[3]));
        // SAFETY: the scratch memory starts with the three buffers for conversions.
        unsafe { sums.storer.store(*variant, values, ends, buffers, call.scalars, ahead) }
    }

    /// Calls `each` for the boxes of a piece, until it returns false.
    #[inline]
    fn walk(&self, mut piece: usize, each: &mut impl FnMut(Visit) -> bool) -> bool {
        let [row_block, column_block, part] = [self.blocks[1], self.blocks[0], self.split.parts].map(|count| {
            let at;
            (piece, at) = if count == 1 { (piece, 0) } else { (piece / count, piece % count) };
            at
        });
        let rows = share(self.grids[ROWS].count, row_block, self.blocks[1]);
        let columns = share(self.grids[COLUMNS].count, column_block, self.blocks[0]);
        let terms = self.split.boxes(part, self.grids[TERMS].count);
        let entry = self.locate(BATCH, piece, Spot::default());
        terms.clone().enumerate().all(|(done, term)| {
            let term = self.locate(TERMS, term, entry);
            rows.clone().enumerate().all(|(down, row)| {
                let row_spot = self.locate(ROWS, row, term);
                columns.clone().enumerate().all(|(across, column)| {
                    each(Visit {
                        spot: self.locate(COLUMNS, column, row_spot),
                        at: [piece, row, column],
                        within: [down, across],
                        block: [rows.len(), columns.len()],
                        part,
                        done,
                        terms: terms.len(),
                    })
                })
            })
        })
    }

    /// The lines that `visit` needs and the visits before it did not.
    fn lines(&self, visit: &Visit) -> &[Line] {
        let [down, across] = visit.within;
        let new = [across == 0, down == 0, self.sums.is_none() || visit.done + 1 == visit.terms];
        let mut ranges = self.line_ranges.iter().zip(new).filter(|(range, new)| *new && !range.is_empty());
        let first = ranges.next().map_or(0..0, |(range, _)| range.clone());
        &self.lines[ranges.fold(first, |all, (range, _)| all.start.min(range.start)..all.end.max(range.end))]
    }

    /// Multiplies one box. `held` says where the boxes of `A` and `B` that were loaded before are.
    unsafe fn visit(&self, call: &Call<'_>, visit: &Visit, held: &mut Held, scratch: *mut u8, ahead: &Ahead<'_>) {
        let Visit { spot: (offsets, variant), within: [down, across], block: [rows, columns], done, terms, .. } =
            *visit;
        let buffer_a = scratch.wrapping_add(3 * self.pitches[3]);
        let buffers_b = buffer_a.wrapping_add(self.pitches[A]);
        let buffers_c = buffers_b.wrapping_add(self.across * self.pitches[B]);
        // SAFETY: the grids give boxes of the tensors, and the plan sized the buffers for the blocks.
        unsafe {
            let load = |tensor: usize, buffer: *mut u8| {
                let from = call.at(self.inputs[tensor], &offsets).cast_const();
                let pack = |loader: &Loader| loader.load(variant, from, [buffer, scratch], call.scalars, ahead);
                self.loaders[tensor].as_ref().map_or(from, pack)
            };
            if across == 0 {
                held.a = load(A, buffer_a);
            }
            // A box of `B` is packed just before its first use, which then finds it in the first cache.
            if down == 0 {
                held.b[across] = load(B, buffers_b.add(if rows > 1 { across * self.pitches[B] } else { 0 }));
            }
            let (a, b, recipe) = (held.a, held.b[across], &self.recipes[variant]);
            let Some(sums) = &self.sums else {
                return recipe.run(&Operands { a, b, c: call.at(self.output, &offsets), accumulates: done > 0, ahead });
            };
            let slot = if self.grids[TERMS].count > 1 { (down * columns + across) * self.levels } else { 0 };
            let (c, len) = (buffers_c.add(slot * self.pitches[C]), sums.lengths[variant]);
            recipe.run(&Operands { a, b, c, accumulates: !cascade::restarts(done), ahead });
            Cascade { start: c, pitch: self.pitches[C], len, size: sums.size, merge: sums.add }.carry(done, terms);
            if done + 1 == terms && self.split.parts > 1 {
                self.partial(call, visit.at, visit.part).copy_from_nonoverlapping(c, len * sums.size);
            } else if done + 1 == terms {
                self.store(call, sums, &visit.spot, c, scratch, ahead);
            }
        }
    }
}

/// One box of all four bundles.
#[derive(Clone, Copy)]
struct Visit {
    spot: Spot,
    /// Its box of the batch, of the rows and of the columns.
    at: [usize; 3],
    /// Its row and column within its block, and the size of that block.
    within: [usize; 2],
    block: [usize; 2],
    /// Its part of the sum, the boxes of that part before it, and their number in all.
    part: usize,
    done: usize,
    terms: usize,
}

struct Held {
    a: *const u8,
    b: [*const u8; MOST_ACROSS],
}

/// The most boxes in a block of columns.
pub(super) const MOST_ACROSS: usize = 32;

impl Job for Product {
    fn tasks(&self) -> usize {
        self.tasks
    }

    unsafe fn run<'a>(&'a self, call: &Call<'_>, task: usize, scratch: *mut u8, ahead: &Ahead<'a>) {
        let mut held = Held { a: std::ptr::null(), b: [std::ptr::null(); MOST_ACROSS] };
        // Each visit waits until the next is known, so that it can ask for that one's lines.
        let mut waiting = None;
        let mut each = |next: Visit| {
            // SAFETY: as the caller vouches; each piece belongs to one task, and its visits keep their order.
            unsafe {
                if self.lines.is_empty() {
                    self.visit(call, &next, &mut held, scratch, ahead);
                } else if let Some(visit) = waiting.replace(next) {
                    ahead.aim(self.lines(&next), |tensor| call.at(tensor, &next.spot.0), self.box_cycles);
                    self.visit(call, &visit, &mut held, scratch, ahead);
                }
            }
            !call.stop.is_set()
        };
        if share(self.pieces, task, self.tasks).all(|piece| self.walk(piece, &mut each))
            && let Some(visit) = waiting
        {
            // SAFETY: as above.
            unsafe { self.visit(call, &visit, &mut held, scratch, ahead) }
        }
    }

    unsafe fn finish(&self, call: &Call<'_>, scratch: *mut u8) {
        let Some(sums) = &self.sums else { return };
        let [entries, rows, columns] = [BATCH, ROWS, COLUMNS].map(|bundle| self.grids[bundle].count);
        for index in 0..entries * rows * columns {
            let at = [index / columns / rows, index / columns % rows, index % columns];
            let spot = [BATCH, ROWS, COLUMNS].into_iter().fold(Spot::default(), |spot, b| self.locate(b, at[b], spot));
            let total = self.partial(call, at, 0);
            // SAFETY: every part has been written.
            unsafe {
                for part in 1..self.split.parts {
                    (sums.add)(total, total, self.partial(call, at, part), sums.lengths[spot.1]);
                }
                self.store(call, sums, &spot, total, scratch, &Ahead::default());
            }
        }
    }
}
