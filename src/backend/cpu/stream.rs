//! The map and reduce families, which run any step: a box at a time, one operator after another, within the cache.

use super::ahead::{self, Ahead, Line};
use super::cascade::{self, Cascade};
use super::family::{Call, Job, LINE, Price, Split, share, traffic};
use super::isa::Isa;
use super::mover::{Method, Mover, Route};
use super::pass::{self, Constant, Pass};
use super::tiling::{Grid, Offsets, Shape, Tiling, run_length, volume};
use super::transfer::{Frame, Loader, Storer, same_bits, widest};
use crate::program::{Access, Epilogue, Input, Step};
use crate::types::{Reducer, Unary};

/// The bytes of one box. A few such buffers fit the first cache.
const BOX_BYTES: usize = 8192;
/// A copy needs no buffer, and longer runs on both sides pay.
const COPY_BYTES: usize = 32768;
/// The buffers for values, an operand, and the loader's and storer's own use.
const BUFFERS: usize = 3;

/// How a step is cut into boxes. In a buffer the kept axes are the fast ones, so reducing is merging rows.
pub(super) struct Plan {
    kept: Tiling,
    summed: Tiling,
    split: Split,
    /// The bytes of a buffer for a whole box, and of one for its results.
    pitches: [usize; 2],
    /// For one box that is in the cache.
    box_cycles: usize,
    pub price: Price,
}

fn is_copy(step: &Step) -> bool {
    let [input] = &step.inputs[..] else { return false };
    input.is_plain()
        && !input.conjugate
        && same_bits(input.access.dtype, step.output.dtype)
        && same_bits(step.compute, step.output.dtype.accumulator())
        && step.kept == step.extents.len()
        && step.epilogue == Epilogue::default()
}

fn copy_method(isa: Isa, step: &Step, shape: &Shape) -> Method {
    let (from, to) = (&step.inputs[0].access.strides, &step.output.strides);
    let routes = shape.iter().map(|&(axis, extent)| Route { extent, from: from[axis], to: to[axis] });
    Method::new(isa, step.output.dtype.size(), routes)
}

/// Grows a box to about `most` elements, each time doubling the run of the tensor that loses most by a short one.
fn grow(step: &Step, most: usize) -> Tiling {
    let mut tiling = Tiling::new(step, 0..step.extents.len());
    if tiling.total() <= most {
        tiling.cuts.iter_mut().for_each(|cut| cut.block = cut.extent);
        return tiling;
    }
    let weights: smallvec::SmallVec<[f64; 4]> = step.accesses().map(|a| step.elements(a) as f64).collect();
    let mut volume = 1;
    while volume * 4 <= most * 3 {
        let open = |access: &Access| {
            let cuts = tiling.cuts.iter().filter(|cut| cut.block < cut.extent && access.strides[cut.axis] != 0);
            let cut = cuts.min_by_key(|cut| access.strides[cut.axis].unsigned_abs())?;
            Some((cut.axis, access.strides[cut.axis].unsigned_abs().saturating_mul(cut.block)))
        };
        // A tensor that no box can make dense counts by its elements in the box.
        let inside = |access: &Access| -> usize {
            tiling.cuts.iter().filter(|cut| access.strides[cut.axis] != 0).map(|cut| cut.block).product()
        };
        let losses = step.accesses().zip(&weights).filter_map(|(access, weight)| {
            open(access).map(|(axis, run)| (weight / run.min(inside(access)) as f64, axis))
        });
        let neediest = losses.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, axis)| axis);
        let Some(axis) = neediest.or_else(|| tiling.cuts.iter().rposition(|cut| cut.block < cut.extent)) else { break };
        let cut = &mut tiling.cuts[axis];
        volume /= cut.block;
        cut.block = if cut.extent <= 3 * cut.block { cut.extent } else { 2 * cut.block };
        volume *= cut.block;
    }
    tiling
}

fn unary_cycles(unary: Unary, vector: f64) -> f64 {
    match unary {
        Unary::Identity => 0.0,
        Unary::Negate | Unary::Abs | Unary::Relu | Unary::Conjugate => vector,
        Unary::Sqrt | Unary::Reciprocal => 6.0 * vector,
        _ => 15.0,
    }
}

/// The cycles that a prologue takes for each element.
pub(super) fn prologue_cycles(step: &Step, input: &Input) -> f64 {
    let vector = step.compute.size() as f64 / 24.0;
    let passes = [input.conjugate, !same_bits(input.access.dtype, step.compute), input.scale.is_some()];
    vector * passes.into_iter().filter(|&pass| pass).count() as f64 + unary_cycles(input.unary, vector)
}

/// The cycles that the epilogue takes for each element.
pub(super) fn epilogue_cycles(step: &Step) -> f64 {
    let vector = step.compute.size() as f64 / 24.0;
    let Epilogue { alpha, addend, unary } = &step.epilogue;
    let passes = [alpha.is_some(), !same_bits(step.output.dtype, step.compute)];
    vector * passes.into_iter().filter(|&pass| pass).count() as f64
        + addend.as_ref().map_or(0.0, |addend| 2.0 * vector + prologue_cycles(step, addend))
        + unary_cycles(*unary, vector)
}

impl Plan {
    pub fn new(isa: Isa, step: &Step) -> Plan {
        let (copies, size) = (is_copy(step), step.compute.size());
        let all = grow(step, if copies { COPY_BYTES / step.output.dtype.size() } else { BOX_BYTES / widest(step) });
        let largest = step.inputs.iter().map(|input| &input.access).max_by_key(|access| step.elements(access));
        let mut kept = Tiling { cuts: all.cuts[..step.kept].iter().rev().copied().collect() };
        let summed = Tiling { cuts: all.cuts[step.kept..].iter().rev().copied().collect() };
        if let Some(largest) = largest.filter(|_| !summed.cuts.is_empty()) {
            kept.sort_by(largest);
        }
        let (results, rows, whole) = (kept.shape(), summed.shape(), all.shape());
        let (frame, result_frame) = (Frame::dense(&[&results, &rows]), Frame::dense(&[&results]));
        let (boxes, terms) = (all.count() as f64, step.outputs() as f64 * step.terms() as f64);
        // Boxes at the edges are not full.
        let full = terms / frame.len as f64;
        let moves = |frame: &Frame, access, gathers| frame.method(isa, access, gathers).map_or(0.0, |m| m.cycles());
        let mut cycles = 100.0 + 60.0 * boxes;
        if copies {
            cycles += full * copy_method(isa, step, &results).cycles();
        } else {
            let vector = size as f64 / if step.compute.is_complex() { 12.0 } else { 24.0 };
            for input in &step.inputs {
                cycles += full * moves(&frame, &input.access, true) + terms * prologue_cycles(step, input);
            }
            cycles += (terms * vector + 20.0 * boxes) * step.joins.len() as f64;
            if step.terms() > 1 {
                cycles += terms * if step.reducer == Reducer::LogSumExp { 50.0 } else { vector };
                cycles += boxes * 25.0 * f64::from(volume(&rows).ilog2() + 1);
            }
            let stores = moves(&result_frame, &step.output, false) / result_frame.len as f64;
            cycles += step.outputs() as f64 * (stores + epilogue_cycles(step));
        }
        let box_cycles = (cycles / full) as usize;
        for access in step.accesses() {
            let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
            cycles += traffic(access, bytes, bytes, run_length(&whole, access) * access.dtype.size());
        }
        let pitches = [frame.len, result_frame.len].map(|len| (len * widest(step)).next_multiple_of(LINE));
        let result_bytes = kept.count().saturating_mul(pitches[1]);
        let split = Split::new(summed.count(), kept.count(), result_bytes, cycles);
        let price = Price {
            family: if step.terms() > 1 { "reduce" } else { "map" },
            cycles,
            scratch: if copies { 0 } else { BUFFERS * pitches[0] + cascade::levels(split.each) * pitches[1] },
            shared: if split.parts > 1 { split.parts * result_bytes } else { 0 },
            tasks: kept.count() * split.parts,
            bytes: step.bytes(),
        };
        Plan { kept, summed, split, pitches, box_cycles, price }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Job> {
        // Several tasks for each worker even out their speeds.
        let tasks = if workers == 1 { 1 } else { self.price.tasks.min(8 * workers) };
        let (results, rows) = (self.kept.variants(), self.summed.variants());
        let kept = Grid::new(step, &self.kept);
        let shape: Shape = self.kept.shape().into_iter().chain(self.summed.shape()).collect();
        // The hardware follows long runs well enough.
        let scattered = |access: &Access| run_length(&shape, access) * access.dtype.size() < 2048;
        let wanted = step
            .accesses()
            .enumerate()
            .filter(|&(tensor, access)| scattered(access) && (tensor < step.inputs.len() || self.summed.count() == 1));
        let lines = wanted.flat_map(|(tensor, access)| ahead::lines(step, tensor, access, &shape)).collect();
        let forecast = Forecast { lines, cycles: self.box_cycles };
        if is_copy(step) {
            let movers = results.iter().map(|shape| Mover::new(isa, copy_method(isa, step, shape), false)).collect();
            return Box::new(Permutation { grid: kept, movers, forecast, tasks });
        }
        let frames: Vec<_> = results.iter().flat_map(|k| rows.iter().map(move |s| Frame::dense(&[k, s]))).collect();
        let result_frames: Vec<_> = results.iter().map(|shape| Frame::dense(&[shape])).collect();
        let loader = |input| Loader::new(isa, input, step.compute, step.compute, &frames);
        Box::new(Stream {
            kept,
            summed: Grid::new(step, &self.summed),
            widths: results.iter().map(|shape| volume(shape)).collect(),
            heights: rows.iter().map(|shape| volume(shape)).collect(),
            loaders: step.inputs.iter().map(loader).collect(),
            joins: step.joins.iter().map(|&join| pass::binary(isa, step.compute, join)).collect(),
            merge: pass::merge(isa, step.compute, step.reducer),
            identity: pass::identity(step.reducer, step.compute),
            storer: Storer::new(isa, step, step.compute, &result_frames),
            output: step.accesses().count() - 1,
            size: step.compute.size(),
            split: self.split,
            pitches: self.pitches,
            forecast,
            tasks,
        })
    }
}

/// The lines of a box that are worth asking for while the box before it is worked on.
struct Forecast {
    lines: Vec<Line>,
    cycles: usize,
}

impl Forecast {
    #[inline]
    fn aim<'a>(&'a self, ahead: &Ahead<'a>, call: &Call<'_>, next: impl FnOnce() -> Offsets) {
        if !self.lines.is_empty() {
            let offsets = next();
            ahead.aim(&self.lines, |tensor| call.at(tensor, &offsets), self.cycles);
        }
    }
}

/// A step that only moves elements.
struct Permutation {
    grid: Grid,
    movers: Vec<Mover>,
    forecast: Forecast,
    tasks: usize,
}

impl Job for Permutation {
    fn tasks(&self) -> usize {
        self.tasks
    }

    unsafe fn run<'a>(&'a self, call: &Call<'_>, task: usize, _: *mut u8, ahead: &Ahead<'a>) {
        for index in share(self.grid.count, task, self.tasks).take_while(|_| !call.stop.is_set()) {
            let (offsets, variant) = self.grid.locate(index, Offsets::default());
            self.forecast.aim(ahead, call, || self.grid.locate(index + 1, Offsets::default()).0);
            // SAFETY: the grid gives a box of both tensors, and the output overlaps no input.
            unsafe { self.movers[variant].run(call.at(1, &offsets), call.at(0, &offsets), ahead) }
        }
    }
}

struct Stream {
    kept: Grid,
    summed: Grid,
    /// The elements in each variant of the kept box, and of the summed box.
    widths: Vec<usize>,
    heights: Vec<usize>,
    loaders: Vec<Loader>,
    joins: Vec<Pass>,
    merge: Pass,
    identity: Constant,
    storer: Storer,
    /// The output's place among the tensors.
    output: usize,
    size: usize,
    split: Split,
    pitches: [usize; 2],
    forecast: Forecast,
    tasks: usize,
}

impl Stream {
    fn buffers(&self, scratch: *mut u8) -> [*mut u8; BUFFERS + 1] {
        std::array::from_fn(|at| scratch.wrapping_add(at * self.pitches[0]))
    }

    /// Where part `part` of the sum for kept box `index` waits for the others.
    fn partial(&self, call: &Call<'_>, index: usize, part: usize) -> *mut u8 {
        call.shared.wrapping_add((index * self.split.parts + part) * self.pitches[1])
    }

    /// Joins the inputs of one box and reduces its rows. The last operation writes to `last`, if there is one.
    /// Returns where the row of results is.
    unsafe fn evaluate(
        &self,
        call: &Call<'_>,
        offsets: &Offsets,
        [kept, summed]: [usize; 2],
        last: Option<*mut u8>,
        scratch: *mut u8,
        ahead: &Ahead<'_>,
    ) -> *const u8 {
        let [own, operand, spare, _] = self.buffers(scratch);
        let (width, mut height) = (self.widths[kept], self.heights[summed]);
        let (variant, row) = (kept * self.heights.len() + summed, width * self.size);
        // SAFETY: each buffer holds a box, and `last` a row. A merge writes over its first source or apart from both.
        unsafe {
            let Some(first) = self.loaders.first() else {
                for at in 0..width {
                    own.add(at * self.size).copy_from_nonoverlapping(self.identity.as_ptr().cast(), self.size);
                }
                return own;
            };
            let mut values = first.load(variant, call.at(0, offsets), [own, spare], call.scalars, ahead);
            for (input, join) in (1..).zip(&self.joins) {
                let other =
                    self.loaders[input].load(variant, call.at(input, offsets), [operand, spare], call.scalars, ahead);
                let to = last.filter(|_| height == 1 && input == self.joins.len()).unwrap_or(own);
                ahead.fetch(ahead.quota(row * height / 24));
                join(to, values, other, width * height);
                values = to;
            }
            while height > 1 {
                let (pairs, left) = (height / 2, height.div_ceil(2));
                let to = last.filter(|_| left == 1).unwrap_or(own);
                ahead.fetch(ahead.quota(row * pairs / 24));
                (self.merge)(to, values, values.add(left * row), pairs * width);
                if left > pairs && values != own {
                    own.add(pairs * row).copy_from_nonoverlapping(values.add(pairs * row), row);
                }
                (values, height) = (to, left);
            }
            values
        }
    }

    unsafe fn store(
        &self,
        call: &Call<'_>,
        offsets: &Offsets,
        variant: usize,
        values: *const u8,
        scratch: *mut u8,
        ahead: &Ahead<'_>,
    ) {
        let [own, operand, spare, total] = self.buffers(scratch);
        let ends = (call.at(self.output, offsets), call.at(self.loaders.len(), offsets).cast_const());
        // SAFETY: the storer gets three buffers that do not hold the values.
        unsafe {
            let buffers = [operand, spare, if values == own { total } else { own }];
            self.storer.store(variant, values, ends, buffers, call.scalars, ahead);
        }
    }
}

impl Job for Stream {
    fn tasks(&self) -> usize {
        self.tasks
    }

    unsafe fn run<'a>(&'a self, call: &Call<'_>, task: usize, scratch: *mut u8, ahead: &Ahead<'a>) {
        let [.., total] = self.buffers(scratch);
        for piece in share(self.kept.count * self.split.parts, task, self.tasks).take_while(|_| !call.stop.is_set()) {
            let (part, index) =
                if self.split.parts == 1 { (0, piece) } else { (piece / self.kept.count, piece % self.kept.count) };
            let (origin, kept) = self.kept.locate(index, Offsets::default());
            let (len, size, merge) = (self.widths[kept], self.size, self.merge);
            // SAFETY: the grids give boxes of the tensors, and the plan sized the buffers for them.
            unsafe {
                if self.summed.count == 1 {
                    let last = self.storer.is_idle(kept).then(|| call.at(self.output, &origin));
                    self.forecast.aim(ahead, call, || self.kept.locate(index + 1, Offsets::default()).0);
                    let values = self.evaluate(call, &origin, [kept, 0], last, scratch, ahead);
                    self.store(call, &origin, kept, values, scratch, ahead);
                    continue;
                }
                let cascade = Cascade { start: total, pitch: self.pitches[1], len, size, merge };
                let boxes = self.split.boxes(part, self.summed.count);
                for (at, index) in boxes.clone().enumerate() {
                    if call.stop.is_set() {
                        return;
                    }
                    let (offsets, summed) = self.summed.locate(index, origin);
                    self.forecast.aim(ahead, call, || self.summed.locate(index + 1, origin).0);
                    let values = self.evaluate(call, &offsets, [kept, summed], None, scratch, ahead);
                    if cascade::restarts(at) {
                        total.copy_from_nonoverlapping(values, len * size);
                    } else {
                        merge(total, total, values, len);
                    }
                    cascade.carry(at, boxes.len());
                }
                if self.split.parts > 1 {
                    self.partial(call, index, part).copy_from_nonoverlapping(total, len * size);
                } else {
                    self.store(call, &origin, kept, total, scratch, ahead);
                }
            }
        }
    }

    unsafe fn finish(&self, call: &Call<'_>, scratch: *mut u8) {
        for index in 0..self.kept.count {
            let (origin, kept) = self.kept.locate(index, Offsets::default());
            let total = self.partial(call, index, 0);
            // SAFETY: every part has been written.
            unsafe {
                for part in 1..self.split.parts {
                    (self.merge)(total, total, self.partial(call, index, part), self.widths[kept]);
                }
                self.store(call, &origin, kept, total, scratch, &Ahead::default());
            }
        }
    }
}
