//! Sums of gathered rows, each times a weight, as in an embedding bag. The rows are added where they are, into registers.

use std::marker::PhantomData;

use super::cache::LINE;
use super::cascade::{self, Cascade};
use super::cost::{BLOCK_CYCLES, Cost, MEMORY_BYTES_A_CYCLE, START_CYCLES};
use super::gather::{Jump, Jumps, Real, weighted_rows};
use super::isa::{Isa, Routine};
use super::kernel::{Kernel, KernelArgs, share};
use super::pack::{PackedLayout, Unpacker, epilogue_cycles, spare_buffers, widest};
use super::pass::{self, VectorPass};
use super::prefetch::{Prefetcher, prefetch};
use super::tape::Buffers;
use super::tiling::{BlockGrid, Offsets, Tiling, volume};
use crate::program::Step;
use crate::types::{DType, Reducer};

/// The most rows that are added in one go. The next so many are asked of the memory meanwhile.
const BATCH: usize = u64::BITS as usize;
/// The most bytes of a row in a block, and the fewest that fill a vector.
const ROW_BYTES: usize = 1024;
const VECTOR_BYTES: usize = 32;
/// With fewer blocks, a family that splits its sums uses the cores better.
const FEWEST_BLOCKS: usize = 16;
/// The cycles to find one row and its weight.
const ROW_CYCLES: f64 = 6.0;

pub(super) struct Plan {
    /// The inputs that have the rows, and any weights.
    rows: usize,
    weights: Option<usize>,
    kept: Tiling,
    summed: Tiling,
    /// The bytes of a buffer, which holds one row.
    pitch: usize,
    pub cost: Cost,
}

impl Plan {
    /// `None` unless the step is such a sum of real floats, whose rows are contiguous along its last kept axis.
    pub fn new(step: &Step) -> Option<Plan> {
        let (rows, weights) = weighted_rows(step).filter(|_| step.kept > 0 && step.terms() > 1)?;
        let mut kept = Tiling::new(step, (0..step.kept).rev());
        let mut summed = Tiling::new(step, (step.kept..step.extents.len()).rev());
        kept.cuts[0].limit(ROW_BYTES / step.compute.size(), LINE / step.compute.size());
        summed.cuts[0].limit(BATCH, 1);
        if kept.cuts[0].extent * step.compute.size() < VECTOR_BYTES || kept.count() < FEWEST_BLOCKS {
            return None;
        }
        let (blocks, pitch) = (kept.count() as f64, (kept.volume() * widest(step)).next_multiple_of(LINE));
        let each = BLOCK_CYCLES * (summed.count() + 1) as f64 + ROW_CYCLES * step.terms() as f64;
        let moving = step.bytes() / MEMORY_BYTES_A_CYCLE + step.outputs() as f64 * epilogue_cycles(step);
        let cost = Cost {
            family: "bag",
            cycles: START_CYCLES + blocks * each + moving,
            scratch: (cascade::levels(summed.count()) + 1 + spare_buffers(step)) * pitch,
            shared: 0,
            tasks: kept.count(),
            bytes: step.bytes(),
        };
        Some(Plan { rows, weights, kept, summed, pitch, cost })
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let (shapes, mut along) = (self.kept.variants(), Offsets::default());
        for (bytes, access) in along.iter_mut().zip(step.accesses()) {
            *bytes = access.strides[self.summed.cuts[0].axis] * access.dtype.size() as isize;
        }
        let layouts: Vec<_> = shapes.iter().map(|shape| PackedLayout::dense(&[shape])).collect();
        Box::new(Bag {
            kept: BlockGrid::new(step, &self.kept),
            summed: BlockGrid::new(step, &self.summed),
            widths: shapes.iter().map(|shape| volume(shape)).collect(),
            heights: self.summed.variants().iter().map(|shape| volume(shape)).collect(),
            along,
            rows: (self.rows, Jump::of(step, self.rows)),
            weights: self.weights.map(|input| (input, Jump::of(step, input))),
            add: match step.compute {
                DType::F32 => isa.compiled::<AddRows<f32>, _, _, _, _>(),
                _ => isa.compiled::<AddRows<f64>, _, _, _, _>(),
            },
            merge: pass::merge(isa, step.compute, Reducer::Sum),
            unpacker: Unpacker::new(isa, step, step.compute, &layouts),
            late: step.inputs.len()..step.accesses().count() - 1,
            size: step.compute.size(),
            pitch: self.pitch,
            tasks: self.cost.tasks_for(workers),
        })
    }
}

/// Where some rows start, each with the address of its weight or null.
struct Batch {
    terms: [[*const u8; 2]; BATCH],
    count: usize,
}

struct AddRows<T>(PhantomData<T>);

impl<T: Real> AddRows<T> {
    /// Sums `WIDTH` columns from column `first` on, and asks for the same columns of the `next` rows.
    #[inline(always)]
    unsafe fn columns<const WIDTH: usize>(to: *mut u8, [batch, next]: [&Batch; 2], first: usize) {
        let (mut sums, start) = ([T::default(); WIDTH], first * size_of::<T>());
        for (&[row, weight], &[ahead, _]) in batch.terms[..batch.count].iter().zip(&next.terms) {
            // A row need not start on a line, so its last byte may lie on one more.
            let bytes = WIDTH * size_of::<T>();
            for line in 0..=bytes.div_ceil(LINE) {
                prefetch::<false>(ahead.wrapping_add(start + (line * LINE).min(bytes - 1)));
            }
            // SAFETY: the caller's rows and weights exist.
            let (row, weight) = unsafe {
                (&*row.add(start).cast::<[T; WIDTH]>(), if weight.is_null() { 1.0.into() } else { *weight.cast::<T>() })
            };
            sums.iter_mut().zip(row).for_each(|(sum, &element)| *sum = *sum + weight * element);
        }
        // SAFETY: the caller's buffer holds a row.
        unsafe { to.add(start).cast::<[T; WIDTH]>().write(sums) };
    }
}

impl<T: Real> Routine<*mut u8, *const Batch, *const Batch, usize> for AddRows<T> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, batch: *const Batch, next: *const Batch, width: usize) {
        let mut first = 0;
        macro_rules! take {
            ($($width:literal)*) => {$(
                // Eight vectors of sums leave registers for the rest.
                while $width * size_of::<T>() <= 8 * VECTOR_BYTES && width - first >= $width {
                    // SAFETY: the batches are the caller's, and the columns lie inside their rows.
                    unsafe { Self::columns::<$width>(to, [&*batch, &*next], first) };
                    first += $width;
                }
            )*};
        }
        take!(64 32 16 8 4 1);
    }
}

struct Bag {
    kept: BlockGrid,
    summed: BlockGrid,
    /// The columns in each variant of the kept block, and the rows in each of the summed block.
    widths: Vec<usize>,
    heights: Vec<usize>,
    /// The bytes from one row of a batch to the next, in each tensor.
    along: Offsets,
    rows: (usize, Jumps),
    weights: Option<(usize, Jumps)>,
    add: unsafe fn(*mut u8, *const Batch, *const Batch, usize),
    merge: VectorPass,
    unpacker: Unpacker,
    /// The places of the epilogue's inputs among the tensors. The output follows them.
    late: std::ops::Range<usize>,
    size: usize,
    pitch: usize,
    tasks: usize,
}

impl Bag {
    /// Fills `batch` with the terms of one block of one sum. Those that are out of range are left out.
    ///
    /// # Safety
    /// `call` holds the step's tensors, and the block exists.
    unsafe fn find(&self, call: &KernelArgs<'_>, [kept, summed]: [usize; 2], batch: &mut Batch) {
        let (offsets, variant) = self.summed.locate(summed, self.kept.locate(kept, Offsets::default()).0);
        let (terms, mut count) = (&mut batch.terms[..self.heights[variant]], 0);
        let walk = |input: usize| {
            let (start, step) = (call.at(input, &offsets).cast_const(), self.along[input]);
            move |term: usize| start.wrapping_offset(term as isize * step)
        };
        // The rows crowd out the hardware's own prefetching of the positions and the weights, which mostly go on in a line.
        for input in (0..self.late.start).filter(|&input| input != self.rows.0) {
            (0..terms.len())
                .step_by(LINE / size_of::<u64>())
                .for_each(|term| prefetch::<true>(walk(input)(term + 2 * BATCH)));
        }
        for (at, (input, _)) in [&self.rows].into_iter().chain(&self.weights).enumerate() {
            let element = walk(*input);
            terms.iter_mut().enumerate().for_each(|(term, own)| own[at] = element(term));
        }
        // One jump at a time makes a loop that keeps all in registers.
        let mut outside = 0u64;
        for (at, (_, jumps)) in [&self.rows].into_iter().chain(&self.weights).enumerate() {
            for &jump in jumps {
                let positions = walk(jump.positions);
                for (term, own) in terms.iter_mut().enumerate() {
                    // SAFETY: the term exists, and so do its positions.
                    let position = unsafe { jump.read(positions(term)) };
                    outside |= u64::from(position >= jump.extent) << term;
                    own[at] = own[at].wrapping_offset((position as isize).wrapping_mul(jump.stride));
                }
            }
        }
        if outside == 0 {
            return batch.count = terms.len();
        }
        for term in (0..terms.len()).filter(|term| outside >> term & 1 == 0) {
            terms[count] = terms[term];
            count += 1;
        }
        batch.count = count;
    }
}

impl Kernel for Bag {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.kept.footprint() + self.summed.footprint() + self.unpacker.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let (own, blocks) = (share(self.kept.count, task, self.tasks), self.summed.count);
        let [mut batch, mut next] = [(); 2].map(|()| Batch { terms: [[std::ptr::null(); 2]; BATCH], count: 0 });
        let (mut batch, mut next, buffers) = (&mut batch, &mut next, Buffers { start: scratch, pitch: self.pitch });
        let (total, spares) = (buffers.at(0), buffers.after(cascade::levels(blocks)));
        // SAFETY: the grids give blocks of the tensors, and each buffer holds a row of one.
        unsafe {
            self.find(call, [own.start, 0], next);
            for index in own.clone() {
                let (origin, variant) = self.kept.locate(index, Offsets::default());
                let (len, size, merge) = (self.widths[variant], self.size, self.merge);
                for block in 0..blocks {
                    if call.stop.is_set() {
                        return;
                    }
                    std::mem::swap(&mut batch, &mut next);
                    let following = if block + 1 < blocks { [index, block + 1] } else { [index + 1, 0] };
                    if following[0] < own.end {
                        self.find(call, following, next);
                    }
                    (self.add)(if cascade::restarts(block) { total } else { spares.at(0) }, batch, next, len);
                    if !cascade::restarts(block) {
                        merge(total, total, spares.at(0), len);
                    }
                    Cascade { start: total, pitch: self.pitch, len, size, merge }.carry(block, blocks);
                }
                let late = |input: usize| call.at(self.late.start + input, &origin).cast_const();
                self.unpacker.store(
                    variant,
                    total,
                    (call.at(self.late.end, &origin), late),
                    spares,
                    call.scalars,
                    prefetcher,
                );
            }
        }
    }
}
