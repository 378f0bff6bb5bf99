//! Dot products of gathered rows, as the scores of a graph's edges are. The rows are multiplied where they are.

use std::marker::PhantomData;

use super::cache::LINE;
use super::cost::{BLOCK_CYCLES, Cost, MEMORY_BYTES_A_CYCLE, START_CYCLES};
use super::gather::Row;
use super::isa::{Isa, Routine};
use super::jump::{Finisher, Jump, Jumps, Real, displacement, factors};
use super::kernel::{Kernel, KernelArgs, share};
use super::pack::{epilogue_cycles, spare_buffers, widest};
use super::prefetch::Prefetcher;
use super::tape::Buffers;
use super::tiling::{BlockGrid, BlockShape, Offsets, Tiling};
use crate::program::Step;
use crate::types::DType;

/// The most products in a block.
const BLOCK: usize = 256;
/// The rows of a product are asked of the memory so many products before it is made.
const AHEAD: usize = 16;
/// The partial sums of one product. A row has at least so many elements, and at most `LONGEST` for each.
const LANES: usize = 8;
const LONGEST: usize = 512;
/// The cycles to find two rows, and to add up the lanes of their product.
const PRODUCT_CYCLES: f64 = 20.0;

pub(super) struct Plan {
    inputs: [usize; 2],
    kept: Tiling,
    /// The bytes of a buffer, which holds a block's results.
    pitch: usize,
    pub cost: Cost,
}

impl Plan {
    /// `None` unless the step sums the product of two real floats along one axis, along which both are contiguous.
    pub fn new(step: &Step) -> Option<Plan> {
        let (first, second) = factors(step).filter(|_| step.extents.len() == step.kept + 1)?;
        let (inputs, along) = ([first, second?], |input: usize| step.inputs[input].access.strides[step.kept]);
        let is_row = (0..step.inputs.len()).all(|input| along(input) == isize::from(inputs.contains(&input)));
        if !is_row || !(LANES..=LANES * LONGEST).contains(&step.terms()) {
            return None;
        }
        let mut kept = Tiling::new(step, (0..step.kept).rev());
        kept.fill(BLOCK, 1);
        let pitch = (kept.volume() * widest(step)).next_multiple_of(LINE);
        let each = PRODUCT_CYCLES + epilogue_cycles(step) + (step.terms() / LANES) as f64;
        let cycles = BLOCK_CYCLES * kept.count() as f64 + each * step.outputs() as f64;
        let cost = Cost {
            family: "dots",
            cycles: START_CYCLES + cycles + step.bytes() / MEMORY_BYTES_A_CYCLE,
            scratch: (1 + spare_buffers(step)) * pitch,
            shared: 0,
            tasks: kept.count(),
            bytes: step.bytes(),
        };
        (kept.volume() <= BLOCK).then_some(Plan { inputs, kept, pitch, cost })
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        let shapes = self.kept.variants();
        let points = |shape: &BlockShape| {
            let within = |input: &crate::program::Input| {
                let size = input.access.dtype.size() as isize;
                shape.iter().fold(vec![0], |faster, &(axis, extent)| {
                    let starts = (0..extent as isize).map(|at| at * input.access.strides[axis] * size);
                    starts.flat_map(|start| faster.iter().map(move |offset| start + offset)).collect()
                })
            };
            step.inputs.iter().map(within).collect()
        };
        let size = step.compute.size();
        Box::new(Dots {
            kept: BlockGrid::new(step, &self.kept),
            points: shapes.iter().map(points).collect(),
            factors: self.inputs.map(|input| (input, Jump::of(step, input))),
            row: Row { size, len: step.terms(), step: size as isize },
            multiply: match step.compute {
                DType::F32 => isa.compiled::<Multiply<f32>, _, _, _, _>(),
                _ => isa.compiled::<Multiply<f64>, _, _, _, _>(),
            },
            finisher: Finisher::new(isa, step, &shapes),
            pitch: self.pitch,
            tasks: self.cost.tasks_for(workers),
        })
    }
}

/// Where two rows start. Null stands for a row of zeros.
type Pair = [*const u8; 2];

struct Multiply<T>(PhantomData<T>);

impl<T: Real> Routine<*mut u8, *const Pair, usize, Row> for Multiply<T> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, pairs: *const Pair, count: usize, row: Row) {
        // SAFETY: the caller has so many pairs, whose rows exist, and room for their products.
        unsafe {
            let pairs = std::slice::from_raw_parts(pairs, count);
            pairs.iter().take(AHEAD).flatten().for_each(|&start| row.prefetch(start));
            for (at, pair) in pairs.iter().enumerate() {
                pairs.get(at + AHEAD).into_iter().flatten().for_each(|&start| row.prefetch(start));
                let mut sums = [T::default(); LANES];
                if !pair[0].is_null() && !pair[1].is_null() {
                    let [(a, a_rest), (b, b_rest)] =
                        pair.map(|start| std::slice::from_raw_parts(start.cast::<T>(), row.len).as_chunks::<LANES>());
                    for (a, b) in a.iter().zip(b) {
                        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
                    }
                    sums = std::array::from_fn(|lane| sums[lane] + sums[lane ^ (LANES / 2)]);
                    sums[0] = (sums[0] + sums[2]) + (sums[1] + sums[3]);
                    sums[0] = a_rest.iter().zip(b_rest).fold(sums[0], |sum, (&a, &b)| sum + a * b);
                }
                to.cast::<T>().add(at).write(sums[0]);
            }
        }
    }
}

struct Dots {
    kept: BlockGrid,
    /// For each variant of a block and each input, the bytes from the block's origin to each of its points.
    points: Vec<Vec<Vec<isize>>>,
    factors: [(usize, Jumps); 2],
    row: Row,
    multiply: unsafe fn(*mut u8, *const Pair, usize, Row),
    finisher: Finisher,
    pitch: usize,
    tasks: usize,
}

impl Kernel for Dots {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        let points: usize = self.points.iter().flatten().map(|own| size_of_val(&own[..])).sum();
        size_of_val(self) + self.kept.footprint() + self.finisher.footprint() + points
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, _: &Prefetcher<'a>) {
        let (mut pairs, spares) =
            ([[std::ptr::null(); 2]; BLOCK], Buffers { start: scratch, pitch: self.pitch }.after(1));
        for index in share(self.kept.count, task, self.tasks).take_while(|_| !call.stop.is_set()) {
            let (origin, variant) = self.kept.locate(index, Offsets::default());
            let (points, count) = (&self.points[variant], self.points[variant][0].len());
            let address =
                |input: usize, at: usize| call.at(input, &origin).wrapping_offset(points[input][at]).cast_const();
            // SAFETY: the grid gives blocks of the tensors, and a row is read only if its positions are inside their axes.
            unsafe {
                for (side, (input, jumps)) in self.factors.iter().enumerate() {
                    for (at, pair) in pairs[..count].iter_mut().enumerate() {
                        let moved = displacement(jumps, |_, jump| address(jump.positions, at));
                        pair[side] = moved.map_or(std::ptr::null(), |bytes| address(*input, at).wrapping_offset(bytes));
                    }
                }
                (self.multiply)(scratch, pairs.as_ptr(), count, self.row);
                self.finisher.store(call, (&origin, variant), scratch, spares);
            }
        }
    }
}
