//! Softmax of rows that stay in the cache, so that each element is read once and written once.

use std::ops::{Add, Mul, Sub};
use std::slice;

use super::Bands;
use crate::backend::cpu::elementary;
use crate::backend::cpu::isa::{Isa, Routine};
use crate::backend::cpu::kernel::{Kernel, KernelArgs};
use crate::backend::cpu::pack::{Packer, Unpacker};
use crate::backend::cpu::prefetch::Prefetcher;
use crate::types::DType;

/// The most elements in a band.
pub(super) const LONGEST: usize = 1 << 19;
/// The places of the input and the output among the tensors of the group, whose three steps each read the input.
const INPUT: usize = 0;
const OUTPUT: usize = 3;
const LANES: usize = 16;
/// The terms that are added in the element's own precision, before their sum joins the row's.
const BLOCK: usize = 32 * LANES;

trait Real: Copy + Default + PartialOrd + Into<f64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    fn near(value: f64) -> Self;
    fn exponential(self) -> Self;
}

impl Real for f64 {
    fn near(value: f64) -> f64 {
        value
    }

    #[inline(always)]
    fn exponential(self) -> f64 {
        elementary::exp(self)
    }
}

impl Real for f32 {
    fn near(value: f64) -> f32 {
        value as f32
    }

    #[inline(always)]
    fn exponential(self) -> f32 {
        elementary::exp(self)
    }
}

/// Folds in independent lanes. `first` must be neutral or repeatable.
#[inline(always)]
fn fold<T: Real>(elements: &[T], first: T, merge: impl Fn(T, T) -> T) -> T {
    let (whole, rest) = elements.as_chunks::<LANES>();
    let rest = rest.iter().fold(first, |total, &x| merge(total, x));
    if whole.is_empty() {
        return rest;
    }
    let mut lanes = [first; LANES];
    for chunk in whole {
        for (lane, &x) in lanes.iter_mut().zip(chunk) {
            *lane = merge(*lane, x);
        }
    }
    lanes.into_iter().fold(rest, merge)
}

/// The softmax of `rows` dense rows of `len` elements, into other memory.
struct Normalise<T>(T);

impl<T: Real> Routine<*mut u8, *const u8, usize, usize> for Normalise<T> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, from: *const u8, rows: usize, len: usize) {
        // SAFETY: the caller gives two tiles of this size that do not overlap.
        let (to, from) = unsafe {
            (slice::from_raw_parts_mut(to.cast::<T>(), rows * len), slice::from_raw_parts(from.cast::<T>(), rows * len))
        };
        for (to, from) in to.chunks_mut(len).zip(from.chunks(len)) {
            // A NaN reaches the whole row through the sum, whatever it does to the peak.
            let peak = fold(from, from[0], |a, b| if b > a { b } else { a });
            to.iter_mut().zip(from).for_each(|(to, &x)| *to = x - peak);
        }
        // One loop over the tile keeps short rows in vectors too.
        to.iter_mut().for_each(|x| *x = x.exponential());
        for to in to.chunks_mut(len) {
            let total: f64 = to.chunks(BLOCK).map(|block| fold(block, T::default(), T::add).into()).sum();
            let share = T::near(1.0 / total);
            to.iter_mut().for_each(|x| *x = *x * share);
        }
    }
}

struct Softmax {
    bands: Bands,
    packer: Packer,
    unpacker: Unpacker,
    normalise: unsafe fn(*mut u8, *const u8, usize, usize),
}

pub(super) fn kernel(isa: Isa, bands: Bands) -> Box<dyn Kernel> {
    let compute = bands.step.compute;
    let normalise = match compute {
        DType::F64 => isa.compiled_widest::<Normalise<f64>, _, _, _, _>(),
        _ => isa.compiled_widest::<Normalise<f32>, _, _, _, _>(),
    };
    let (packer, unpacker) = (bands.packer(isa, compute), Unpacker::new(isa, &bands.step, compute, &bands.layouts()));
    Box::new(Softmax { bands, packer, unpacker, normalise })
}

impl Kernel for Softmax {
    fn tasks(&self) -> usize {
        self.bands.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.packer.footprint() + self.unpacker.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, _: &Prefetcher<'a>) {
        let (bands, step, buffers) = (&self.bands, &self.bands.step, self.bands.buffers(scratch));
        let (loaded, results, spares) = (buffers.at(0), buffers.at(1), buffers.after(2));
        for rows in bands.of_task(task).take_while(|_| !call.stop.is_set()) {
            let at = |tensor: usize, access| {
                call.origins[tensor].wrapping_offset(bands.offset(access, 0..step.kept, rows.start))
            };
            let variant = bands.variant(rows.len(), bands.chunk);
            // SAFETY: the band lies inside both tensors, and each buffer holds it.
            unsafe {
                let tile = self.packer.load(
                    variant,
                    at(INPUT, &step.inputs[0].access),
                    (loaded, spares),
                    &[],
                    &Prefetcher::default(),
                );
                (self.normalise)(results, tile, rows.len(), bands.chunk);
                self.unpacker.store(
                    variant,
                    results,
                    (at(OUTPUT, &step.output), |_| std::ptr::null()),
                    spares,
                    &[],
                    &Prefetcher::default(),
                );
            }
        }
    }
}
