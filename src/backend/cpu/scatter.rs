//! The scatter family. Each task owns a part of the output, and adds the terms that belong there in their own order. So
//! nothing is sorted, no two threads write one element, and the bits do not depend on how the output is divided.

use std::marker::PhantomData;
use std::num::Wrapping;
use std::ops::{Add, Range};

use num_complex::{Complex32, Complex64};
use smallvec::SmallVec;

use super::cache::LINE;
use super::cost::{Cost, MEMORY_BYTES_A_CYCLE, PASS_BYTES_A_CYCLE, START_CYCLES};
use super::gather::Row;
use super::isa::{Isa, Routine};
use super::jump::{Jump, Jumps, Real, displacement, weighted_rows};
use super::kernel::{Kernel, KernelArgs, share};
use super::pack::{prologue, spare_buffers, widest};
use super::prefetch::Prefetcher;
use super::tape::{self, Buffers, Tape};
use super::tiling::{BlockGrid, Offsets, Tiling};
use crate::program::{Input, Step};
use crate::types::DType;

/// The bytes of a buffer, which holds the rows of a batch of entries. A few fit the L1 cache.
const BUFFER_BYTES: usize = 8192;
/// The most bytes of a row, so that a batch has several.
const ROW_BYTES: usize = 2048;
/// The most entries in a batch.
const BATCH: usize = 256;
/// Where rows are added from where they are, they are asked of the memory so many entries ahead.
const AHEAD: usize = 12;
/// The cycles to find one entry's row in one tensor.
const ROW_CYCLES: f64 = 6.0;
/// The most parts along the scattered axis. Each reads all the positions, so more would gain little.
const MOST_PARTS: usize = 32;

/// An *entry* is a point of the reduced axes, and its *row* is what it adds along a block of the fastest kept axis.
pub(super) struct Plan {
    kept: Tiling,
    pub cost: Cost,
}

fn buffer_count(step: &Step) -> usize {
    step.term.most_alive() + spare_buffers(step)
}

impl Plan {
    pub fn new(step: &Step) -> Plan {
        let mut kept = Tiling::new(step, (0..step.kept).rev());
        if let Some(fastest) = kept.cuts.first_mut() {
            fastest.limit(ROW_BYTES / widest(step), 1);
        }
        let size = step.compute.size() as f64;
        let (rows, points) = (kept.count() as f64 * step.terms() as f64, step.outputs() as f64 * step.terms() as f64);
        let passes = step.accesses().count() as f64;
        let targets = step.lookups_of(step.inputs.len()).map(|lookup| lookup.extent);
        let bytes = step.bytes() + size * step.outputs() as f64 * targets.clone().map(|n| n as f64).product::<f64>();
        let each =
            passes * size / PASS_BYTES_A_CYCLE + tape::cycles(&step.term, step.compute, size / PASS_BYTES_A_CYCLE);
        let cost = Cost {
            family: "scatter",
            cycles: START_CYCLES + rows * passes * ROW_CYCLES + points * each + bytes / MEMORY_BYTES_A_CYCLE,
            scratch: buffer_count(step) * pitch(step, &kept),
            shared: 0,
            tasks: kept.count().saturating_mul(targets.max().unwrap_or(1).min(MOST_PARTS)),
            bytes,
        };
        Plan { kept, cost }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let mut entries = Tiling::new(step, (step.kept..step.extents.len()).rev());
        entries.cuts.iter_mut().take(1).for_each(|cut| cut.block = cut.extent);
        let steps = |tiling: &Tiling| {
            let mut steps = Offsets::default();
            for (bytes, access) in steps.iter_mut().zip(step.accesses()) {
                *bytes = tiling.cuts.first().map_or(0, |cut| access.strides[cut.axis] * access.dtype.size() as isize);
            }
            steps
        };
        let source = |(at, input): (usize, &Input)| Source {
            size: input.access.dtype.size(),
            jumps: Jump::of(step, at),
            tape: prologue(isa, input, step.compute),
        };
        let mut targets = Jump::of(step, step.inputs.len());
        targets.sort_by_key(|jump: &Jump| std::cmp::Reverse(jump.extent));
        let parts = workers.div_ceil(self.kept.count()).min(targets[0].extent).min(MOST_PARTS);
        let is_contiguous = step.kept == 0 || step.output.strides[step.kept - 1] == 1;
        let direct = weighted_rows(step).filter(|_| is_contiguous).map(|(rows, weights)| Direct {
            rows,
            weights,
            add: match step.compute {
                DType::F32 => isa.compiled::<AddWeighted<f32>, _, _, _, _>(),
                _ => isa.compiled::<AddWeighted<f64>, _, _, _, _>(),
            },
        });
        Box::new(Scatter {
            kept: BlockGrid::new(step, &self.kept),
            widths: self.kept.variants().iter().map(|shape| super::tiling::volume(shape)).collect(),
            across: steps(&self.kept),
            entries: BlockGrid::new(step, &entries),
            length: entries.volume(),
            along: steps(&entries),
            sources: step.inputs.iter().enumerate().map(source).collect(),
            targets,
            term: Tape::of_term(isa, step.compute, &step.term),
            add: match step.compute {
                DType::F32 => add::<f32>,
                DType::F64 => add::<f64>,
                DType::C64 => add::<Complex32>,
                DType::C128 => add::<Complex64>,
                // Sums of bools and of narrower integers have been widened.
                _ => add::<Wrapping<u64>>,
            },
            size: step.compute.size(),
            batch: if direct.is_some() { BATCH } else { batch(step, &self.kept) },
            direct,
            pitch: pitch(step, &self.kept),
            parts,
            tasks: self.cost.tasks_for(workers).min(self.kept.count() * parts),
        })
    }
}

/// The entries in a batch.
fn batch(step: &Step, kept: &Tiling) -> usize {
    (BUFFER_BYTES / (kept.volume() * widest(step))).min(BATCH).min(step.terms())
}

/// The bytes of a buffer.
fn pitch(step: &Step, kept: &Tiling) -> usize {
    (batch(step, kept) * kept.volume() * widest(step)).next_multiple_of(LINE)
}

/// Adds the rows that lie side by side at `values` to those that start at `targets`, in order.
unsafe fn add<T: Copy + Add<Output = T>>(row: Row, targets: &[*mut u8], values: *const u8) {
    for (at, &target) in targets.iter().enumerate() {
        // SAFETY: the caller's rows exist, and the values lie in no tensor that is written.
        unsafe {
            let (to, from) =
                (target.cast::<T>(), std::slice::from_raw_parts(values.cast::<T>().add(at * row.len), row.len));
            if row.step == size_of::<T>() as isize {
                let to = std::slice::from_raw_parts_mut(to, row.len);
                to.iter_mut().zip(from).for_each(|(sum, &term)| *sum = *sum + term);
            } else {
                let places = (0..).map(|place| to.wrapping_byte_offset(place * row.step));
                from.iter().zip(places).for_each(|(&term, sum)| sum.write(sum.read() + term));
            }
        }
    }
}

/// Zeroes `bytes` at each point of `axes`, which are counts with strides in bytes, fastest first.
unsafe fn clear(start: *mut u8, bytes: usize, axes: &[(usize, isize)]) {
    // SAFETY: the caller's points exist.
    unsafe {
        match *axes {
            [] => start.write_bytes(0, bytes),
            [(count, stride), ref slower @ ..] if stride == bytes as isize => clear(start, count * bytes, slower),
            [ref faster @ .., (count, stride)] => {
                (0..count).for_each(|at| clear(start.offset(at as isize * stride), bytes, faster));
            }
        }
    }
}

/// Where a row of the output, a row of an input and its weight are. Without weights the last is null.
type Term = [*mut u8; 3];

struct AddWeighted<T>(PhantomData<T>);

impl<T: Real> Routine<*const Term, usize, usize, ()> for AddWeighted<T> {
    #[inline(always)]
    unsafe fn run(terms: *const Term, count: usize, len: usize, (): ()) {
        let row = Row { size: size_of::<T>(), len, step: size_of::<T>() as isize };
        let ask = |term: &Term| term[..2].iter().for_each(|&start| row.prefetch(start));
        // SAFETY: the caller has so many terms, whose rows exist. No input overlaps the output.
        unsafe {
            let terms = std::slice::from_raw_parts(terms, count);
            let weight = |at: *mut u8| if at.is_null() { T::from(1.0) } else { at.cast::<T>().read() };
            if len == 1 {
                for &[to, from, by] in terms {
                    *to.cast::<T>() = *to.cast::<T>() + weight(by) * *from.cast::<T>();
                }
                return;
            }
            terms.iter().take(AHEAD).for_each(ask);
            for (at, &[to, from, by]) in terms.iter().enumerate() {
                terms.get(at + AHEAD).into_iter().for_each(ask);
                let (to, by) = (std::slice::from_raw_parts_mut(to.cast::<T>(), len), weight(by));
                to.iter_mut()
                    .zip(std::slice::from_raw_parts(from.cast::<T>(), len))
                    .for_each(|(sum, &x)| *sum = *sum + by * x);
            }
        }
    }
}

/// A term that is a contiguous row, perhaps times a weight, and so needs no buffer.
struct Direct {
    rows: usize,
    weights: Option<usize>,
    add: unsafe fn(*const Term, usize, usize, ()),
}

/// How one input is loaded.
struct Source {
    size: usize,
    jumps: Jumps,
    tape: Tape,
}

struct Scatter {
    kept: BlockGrid,
    /// The elements of a row in each variant of the kept block, and the bytes between them in each tensor.
    widths: Vec<usize>,
    across: Offsets,
    /// The entries, in runs along their fastest axis: the length of a run, and the bytes between its entries.
    entries: BlockGrid,
    length: usize,
    along: Offsets,
    sources: Vec<Source>,
    /// The output's jumps. The first has the longest axis, which is cut into `parts`.
    targets: Jumps,
    term: Tape,
    add: unsafe fn(Row, &[*mut u8], *const u8),
    direct: Option<Direct>,
    /// The bytes of an element of the output.
    size: usize,
    batch: usize,
    pitch: usize,
    parts: usize,
    tasks: usize,
}

impl Scatter {
    /// [`Scatter::add_batch`] with no buffer. An entry is left out if any of its positions is out of range.
    unsafe fn add_directly(
        &self,
        direct: &Direct,
        call: &KernelArgs<'_>,
        origin: &Offsets,
        picked: &[usize],
        len: usize,
    ) {
        let (mut terms, mut is_outside, mut count) = ([[std::ptr::null_mut(); 3]; BATCH], [false; BATCH], 0);
        let walk = |tensor: usize| {
            let (start, step) = (call.at(tensor, origin), self.along[tensor]);
            picked.iter().map(move |&entry| start.wrapping_offset(entry as isize * step))
        };
        for (at, tensor) in [self.sources.len(), direct.rows].into_iter().chain(direct.weights).enumerate() {
            terms.iter_mut().zip(walk(tensor)).for_each(|(term, start)| term[at] = start);
            for &jump in self.sources.get(tensor).map_or(&self.targets, |source| &source.jumps) {
                for ((term, is_outside), address) in terms.iter_mut().zip(&mut is_outside).zip(walk(jump.positions)) {
                    // SAFETY: the entry exists, and so do its positions.
                    let position = unsafe { jump.read(address) };
                    *is_outside |= position >= jump.extent;
                    term[at] = term[at].wrapping_offset((position as isize).wrapping_mul(jump.stride));
                }
            }
        }
        for at in 0..picked.len() {
            terms[count] = terms[at];
            count += usize::from(!is_outside[at]);
        }
        // SAFETY: the terms that are left lie inside their tensors, and this task alone has their targets.
        unsafe { (direct.add)(terms.as_ptr(), count, len, ()) }
    }

    /// Adds the rows of the `picked` entries of the run at `origin`. `row` is one of the output.
    unsafe fn add_batch(&self, call: &KernelArgs<'_>, origin: &Offsets, picked: &[usize], row: Row, scratch: *mut u8) {
        if let Some(direct) = &self.direct {
            // SAFETY: the caller's promises.
            return unsafe { self.add_directly(direct, call, origin, picked, row.len) };
        }
        let start = |tensor: usize, jumps: &[Jump], entry: usize| {
            let address = |tensor: usize| call.at(tensor, origin).wrapping_offset(entry as isize * self.along[tensor]);
            // SAFETY: the entry exists, and no position varies along its row.
            let moved = unsafe { displacement(jumps, |_, jump| address(jump.positions)) };
            moved.map_or(std::ptr::null_mut(), |bytes| address(tensor).wrapping_offset(bytes))
        };
        let (mut targets, mut entries, mut count) = ([std::ptr::null_mut(); BATCH], [0; BATCH], 0);
        for &entry in picked {
            (targets[count], entries[count]) = (start(self.sources.len(), &self.targets, entry), entry);
            row.prefetch(targets[count]);
            count += usize::from(!targets[count].is_null());
        }
        if count == 0 {
            return;
        }
        let len = count * row.len;
        // SAFETY: each buffer holds a batch in the widest dtype, and this task alone has the targets.
        unsafe {
            let load = |input: usize, buffer: *mut u8, spares: Buffers| {
                let Source { size, jumps, tape } = &self.sources[input];
                let (to, own) = (if tape.is_empty() { buffer } else { spares.at(0) }, self.across[input]);
                Row { size: *size, step: own, ..row }.copy(to, count, |at| start(input, jumps, entries[at]));
                tape.run(to, (spares, len), Some(buffer), call.scalars, |_, _, _| to)
            };
            let values =
                self.term.run(scratch, (Buffers { start: scratch, pitch: self.pitch }, len), None, call.scalars, load);
            (self.add)(row, &targets[..count], values);
        }
    }

    /// Writes the kept block `block` at the positions `own` along the first jump.
    unsafe fn write(&self, call: &KernelArgs<'_>, block: usize, own: Range<usize>, scratch: *mut u8) {
        let ((origin, variant), output, lead) =
            (self.kept.locate(block, Offsets::default()), self.sources.len(), self.targets[0]);
        let row = Row { size: self.size, len: self.widths[variant], step: self.across[output] };
        let others = self.targets[1..].iter().map(|jump| (jump.extent, jump.stride));
        let mut axes: SmallVec<[_; 4]> =
            [(row.len, row.step), (own.len(), lead.stride)].into_iter().chain(others).collect();
        axes.retain(|axis| axis.0 > 1);
        axes.sort_by_key(|axis| axis.1.unsigned_abs());
        // SAFETY: those are the task's elements of the output, and the grids give entries of the tensors.
        unsafe {
            clear(call.at(output, &origin).offset(own.start as isize * lead.stride), self.size, &axes);
            let mut picked = [0; BATCH];
            for run in (0..self.entries.count).take_while(|_| !call.stop.is_set()) {
                let (origin, mut count) = (self.entries.locate(run, origin).0, 0);
                let positions = call.at(lead.positions, &origin);
                for entry in 0..self.length {
                    let position = lead.read(positions.offset(entry as isize * self.along[lead.positions]));
                    // A branch here would be mispredicted half of the time.
                    picked[count] = entry;
                    count += usize::from(position.wrapping_sub(own.start) < own.len());
                    if count == self.batch {
                        self.add_batch(call, &origin, &picked[..std::mem::take(&mut count)], row, scratch);
                    }
                }
                self.add_batch(call, &origin, &picked[..count], row, scratch);
            }
        }
    }
}

impl Kernel for Scatter {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.kept.footprint() + self.entries.footprint() + size_of_val(&self.sources[..])
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, _: &Prefetcher<'a>) {
        for piece in share(self.kept.count * self.parts, task, self.tasks) {
            let own = share(self.targets[0].extent, piece % self.parts, self.parts);
            // SAFETY: the caller's promises, and no other piece has these elements.
            unsafe { self.write(call, piece / self.parts, own, scratch) };
        }
    }
}
