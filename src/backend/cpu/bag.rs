//! Sums of gathered rows, each times a weight, as in an embedding bag. The rows are added where they are, into registers.

use std::marker::PhantomData;

use super::cache::LINE;
use super::cascade::{self, Cascade};
use super::cost::{BLOCK_CYCLES, Cost, MEMORY_BYTES_A_CYCLE, START_CYCLES};
use super::isa::{Isa, Routine};
use super::jump::{Finisher, Jump, Jumps, Real, Walk, weighted_rows};
use super::kernel::{Kernel, KernelArgs, share};
use super::pack::{epilogue_cycles, spare_buffers, widest};
use super::pass::{self, VectorPass};
use super::prefetch::{Prefetcher, prefetch};
use super::tape::Buffers;
use super::tiling::{BlockGrid, BlockShape, Offsets, Tiling, volume};
use crate::program::Step;
use crate::types::{DType, Reducer};

/// The most rows that are added in one go. The next so many are asked of the memory meanwhile.
const BATCH: usize = 64;
/// The most bytes of a row in a block, and the fewest that fill a vector.
const ROW_BYTES: usize = 1024;
const VECTOR_BYTES: usize = 32;
/// The most bytes of all the sums in a block.
const BLOCK_BYTES: usize = 8 << 10;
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
    /// The bytes of a buffer, which holds a block's sums.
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
        // The memory rests between blocks, so one takes several sums where that leaves enough of them.
        let sums = (kept.count() / (4 * FEWEST_BLOCKS)).min(BLOCK_BYTES / (kept.volume() * step.compute.size()));
        kept.cuts.iter_mut().skip(1).take(1).for_each(|cut| cut.limit(sums.max(1), 1));
        let (blocks, pitch) = (kept.count() as f64, (kept.volume() * widest(step)).next_multiple_of(LINE));
        let each = BLOCK_CYCLES * (summed.count() + 1) as f64
            + ROW_CYCLES * (step.terms() * (kept.volume() / kept.cuts[0].block)) as f64;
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
        let shapes = self.kept.variants();
        let rows = self.kept.cuts.get(1).map(|cut| cut.axis);
        let block = |shape: &BlockShape| {
            let sums = shape.iter().find(|own| Some(own.0) == rows).map_or(1, |own| own.1);
            [volume(shape) / sums, sums]
        };
        Box::new(Bag {
            kept: BlockGrid::new(step, &self.kept),
            summed: BlockGrid::new(step, &self.summed),
            blocks: shapes.iter().map(block).collect(),
            heights: self.summed.variants().iter().map(|shape| volume(shape)).collect(),
            along: Walk::steps(step, self.summed.cuts[0].axis),
            across: rows.map(|axis| Walk::steps(step, axis)).unwrap_or_default(),
            rows: (self.rows, Jump::of(step, self.rows)),
            weights: self.weights.map(|input| (input, Jump::of(step, input))),
            add: match step.compute {
                DType::F32 => isa.compiled_widest::<AddRows<f32>, _, _, _, _>(),
                _ => isa.compiled_widest::<AddRows<f64>, _, _, _, _>(),
            },
            merge: pass::merge(isa, step.compute, Reducer::Sum),
            finisher: Finisher::new(isa, step, &shapes),
            size: step.compute.size(),
            pitch: self.pitch,
            tasks: self.cost.tasks_for(workers),
        })
    }
}

/// One block of one sum's terms.
#[derive(Clone, Copy)]
struct Batch {
    walk: Walk,
    count: usize,
}

struct AddRows<T>(PhantomData<T>);

impl<T: Real> AddRows<T> {
    /// Sums `WIDTH` columns from column `first` on, and asks for the same columns of the `next` rows. Rows are found in the
    /// same loop, as the core has nothing else to do while it waits for the memory.
    #[inline(always)]
    unsafe fn columns<const WIDTH: usize>(to: *mut u8, bag: &Bag, batches: [&Batch; 2], first: usize) {
        // A plain sum of rows with one jump keeps that in registers.
        // SAFETY: as the caller vouches.
        unsafe {
            match (&bag.rows.1[..], &bag.weights) {
                (&[jump], None) => Self::add::<WIDTH>(to, (bag.rows.0, &[jump]), None, batches, first),
                (jumps, weights) => {
                    let weights = weights.as_ref().map(|(input, jumps)| (*input, &jumps[..]));
                    Self::add::<WIDTH>(to, (bag.rows.0, jumps), weights, batches, first);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add<const WIDTH: usize>(
        to: *mut u8,
        rows: (usize, &[Jump]),
        weights: Option<(usize, &[Jump])>,
        [batch, next]: [&Batch; 2],
        first: usize,
    ) {
        let (mut sums, start, bytes) = ([T::default(); WIDTH], first * size_of::<T>(), WIDTH * size_of::<T>());
        let one = T::from(1.0);
        // SAFETY: the batches have these terms. A row or a weight is read only if its positions are inside their axes.
        unsafe {
            for term in 0..batch.count {
                if term < next.count {
                    let ahead = next.walk.gathered(rows, term).wrapping_add(start);
                    (0..bytes.div_ceil(LINE)).for_each(|line| prefetch::<true>(ahead.wrapping_add(line * LINE)));
                    // A row that does not start on a line may end on one more.
                    if !ahead.addr().is_multiple_of(LINE) {
                        prefetch::<true>(ahead.wrapping_add(bytes - 1));
                    }
                }
                let row = batch.walk.gathered(rows, term);
                let weight = weights.map_or(&raw const one, |weights| batch.walk.gathered(weights, term).cast());
                if !row.is_null() && !weight.is_null() {
                    let (row, weight) = (&*row.add(start).cast::<[T; WIDTH]>(), *weight);
                    sums.iter_mut().zip(row).for_each(|(sum, &element)| *sum = *sum + weight * element);
                }
            }
            to.add(start).cast::<[T; WIDTH]>().write(sums);
        }
    }
}

impl<T: Real> Routine<*mut u8, *const Bag, *const [Batch; 2], [usize; 2]> for AddRows<T> {
    /// The batches are those of the block's first sum, and of the next block's.
    #[inline(always)]
    unsafe fn run(to: *mut u8, bag: *const Bag, batches: *const [Batch; 2], [width, sums]: [usize; 2]) {
        // SAFETY: the caller passes references.
        let (bag, &[mut batch, following]) = unsafe { (&*bag, &*batches) };
        for sum in 0..sums {
            let next = if sum + 1 < sums { Batch { walk: batch.walk.moved(&bag.across), ..batch } } else { following };
            bag.ask_for_positions(&next);
            let (to, mut first) = (to.wrapping_add(sum * width * size_of::<T>()), 0);
            macro_rules! take {
                ($($width:literal)*) => {$(
                    // Twelve vectors of sums leave registers for the rest.
                    while $width * size_of::<T>() <= 12 * VECTOR_BYTES && width - first >= $width {
                        // SAFETY: the block has these sums, and the columns lie inside their rows and the buffer.
                        unsafe { Self::columns::<$width>(to, bag, [&batch, &next], first) };
                        first += $width;
                    }
                )*};
            }
            take!(96 64 48 32 16 8 4 1);
            batch = next;
        }
    }
}

struct Bag {
    kept: BlockGrid,
    summed: BlockGrid,
    /// The columns and the sums in each variant of the kept block, and the rows in each of the summed block.
    blocks: Vec<[usize; 2]>,
    heights: Vec<usize>,
    /// The bytes from one row of a batch to the next, and from one sum to the next, in each tensor.
    along: Offsets,
    across: Offsets,
    rows: (usize, Jumps),
    weights: Option<(usize, Jumps)>,
    add: unsafe fn(*mut u8, *const Bag, *const [Batch; 2], [usize; 2]),
    merge: VectorPass,
    finisher: Finisher,
    size: usize,
    pitch: usize,
    tasks: usize,
}

impl Bag {
    fn batch(&self, call: &KernelArgs<'_>, [kept, summed]: [usize; 2]) -> Batch {
        let (offsets, variant) = self.summed.locate(summed, self.kept.locate(kept, Offsets::default()).0);
        Batch { walk: Walk::new(call, &offsets, &self.along), count: self.heights[variant] }
    }

    /// The rows crowd out the hardware's own prefetching of the positions and the weights, which mostly go on in a line.
    #[inline(always)]
    fn ask_for_positions(&self, batch: &Batch) {
        let ask = |input: usize| {
            let terms = (0..batch.count).step_by(LINE / size_of::<u64>());
            terms.for_each(|term| prefetch::<true>(batch.walk.at(input, term + 2 * BATCH)));
        };
        self.rows.1.iter().for_each(|jump| ask(jump.positions));
        self.weights.iter().for_each(|weights| ask(weights.0));
    }
}

impl Kernel for Bag {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.kept.footprint() + self.summed.footprint() + self.finisher.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, _: &Prefetcher<'a>) {
        let (own, blocks) = (share(self.kept.count, task, self.tasks), self.summed.count);
        let (mut batches, buffers) =
            ([self.batch(call, [own.start, 0]); 2], Buffers { start: scratch, pitch: self.pitch });
        let (total, spares) = (buffers.at(0), buffers.after(cascade::levels(blocks)));
        // SAFETY: the grids give blocks of the tensors, and each buffer holds the sums of one.
        unsafe {
            for index in own.clone() {
                let (origin, variant) = self.kept.locate(index, Offsets::default());
                let (shape, size, merge) = (self.blocks[variant], self.size, self.merge);
                let len = shape[0] * shape[1];
                for block in 0..blocks {
                    if call.stop.is_set() {
                        return;
                    }
                    batches[0] = batches[1];
                    let following = if block + 1 < blocks { [index, block + 1] } else { [index + 1, 0] };
                    if following[0] < own.end {
                        batches[1] = self.batch(call, following);
                    }
                    (self.add)(if cascade::restarts(block) { total } else { spares.at(0) }, self, &batches, shape);
                    if !cascade::restarts(block) {
                        merge(total, total, spares.at(0), len);
                    }
                    Cascade { start: total, pitch: self.pitch, len, size, merge }.carry(block, blocks);
                }
                self.finisher.store(call, (&origin, variant), total, spares);
            }
        }
    }
}
