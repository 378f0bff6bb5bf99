//! The bank conflicts of a warp's gathers and scatters, and the gaps in an image that avoid them.

use super::image::{Gaps, Image, Run};
use super::patching::Patching;
use super::problem::{PerAxis, Problem};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::tile::kernel::staging;
use crate::backend::cuda::tile::problem::{A, B, C};
use crate::backend::cuda::tile::tiling::{K, M, N};
use crate::backend::gpu::timing::WARP;
use crate::program::ALIGNMENT;

/// The accesses that stand for all those to an image.
const SAMPLES: usize = 3;
/// A larger image is taken if it brings the cycles down to this share.
const WORTHWHILE_SHARE: f64 = 0.93;
/// The cycles of an access whose conflicts have not been counted, if its lanes can reach every bank.
const USUAL_CYCLES: f64 = 1.6;

/// The roles along which a warp's eight groups of lanes lie, and the four lanes of each group.
fn roles(problem: &Problem, tensor: usize) -> [usize; 2] {
    if problem.is_held_as_sums(tensor) { [M, N] } else { [[M, N][tensor], K] }
}

fn access_bytes(problem: &Problem, patching: &Patching, tensor: usize) -> usize {
    patching.job.vectors[tensor].width * patching.tensor(problem, tensor).dtype.size()
}

/// A quick guess at the cycles of one access to each image. Lanes that are all a multiple of some bytes apart reach
/// only some of the banks.
pub(super) fn guess(problem: &Problem, patching: &Patching) -> [f64; 3] {
    [A, B, C].map(|tensor| {
        let (strides, size) = (&patching.images[tensor].strides, patching.tensor(problem, tensor).dtype.size());
        let leading = roles(problem, tensor).into_iter().filter_map(|role| patching.axes(problem, role).next());
        let apart = 1usize << leading.fold(ALIGNMENT, |bits, axis| bits | (strides[axis] * size)).trailing_zeros();
        let bytes = access_bytes(problem, patching, tensor);
        let [groups, lanes] = roles(problem, tensor).map(|role| patching.sizes[role]);
        let busy = (groups.min(8) * lanes.min(4)) as f64 / WARP as f64;
        ((apart.max(bytes) as f64 / 4.0).max(USUAL_CYCLES) * busy).max(bytes as f64 / 4.0).max(1.0)
    })
}

/// The coordinates of the elements that some accesses to one image reach: those of each group, and those of each lane.
struct Samples {
    groups: [[PerAxis; 8]; SAMPLES],
    lanes: [[PerAxis; 4]; SAMPLES],
    size: usize,
    bytes: usize,
}

impl Samples {
    fn new(problem: &Problem, patching: &Patching, tensor: usize) -> Samples {
        let locate = |role: usize, lanes: usize, sample: usize, lane: usize| {
            let span = patching.spans[role] << usize::from(role == N && problem.is_held_as_sums(tensor));
            let size = patching.sizes[role];
            let turn = sample * size.div_ceil(lanes * span) / SAMPLES;
            let (mut index, mut at) = (((turn * lanes + lane) * span).min(size - 1), PerAxis::default());
            for axis in patching.axes(problem, role) {
                (at[axis], index) = (index % patching.knobs.tile[axis], index / patching.knobs.tile[axis]);
            }
            at
        };
        let [across, within] = roles(problem, tensor);
        Samples {
            groups: std::array::from_fn(|sample| std::array::from_fn(|group| locate(across, 8, sample, group))),
            lanes: std::array::from_fn(|sample| std::array::from_fn(|lane| locate(within, 4, sample, lane))),
            size: patching.tensor(problem, tensor).dtype.size(),
            bytes: access_bytes(problem, patching, tensor),
        }
    }

    /// The mean cycles of an access.
    fn cycles(&self, strides: &PerAxis) -> f64 {
        let offset = |at: &PerAxis| at.iter().zip(strides).map(|(x, stride)| x * stride).sum::<usize>() * self.size;
        let mut cycles = 0;
        for (groups, lanes) in self.groups.iter().zip(&self.lanes) {
            let (groups, lanes) = (groups.each_ref().map(offset), lanes.each_ref().map(offset));
            let offsets: [usize; WARP] = std::array::from_fn(|lane| groups[lane / 4] + lanes[lane % 4]);
            cycles += staging::cycles(&offsets, self.bytes);
        }
        cycles as f64 / SAMPLES as f64
    }
}

/// Chooses the gaps and the lanes' spans with the fewest conflicts, and returns the cycles of an access to each image.
pub(super) fn arrange(problem: &Problem, patching: &mut Patching, hardware: &Hardware) -> [f64; 3] {
    let ([_, m, n], plain) = (patching.job.each, patching.clone());
    let accesses = [A, B, C].map(|t| (plain.elements(problem, t) / plain.job.vectors[t].width) as f64);
    let total = |cycles: [f64; 3]| cycles.iter().zip(accesses).map(|(cycles, count)| cycles * count).sum::<f64>();
    let least = total([A, B, C].map(|tensor| (access_bytes(problem, &plain, tensor) as f64 / 4.0).max(1.0)));
    let mut best = add_gaps(problem, patching, hardware);
    for (role, held) in [(M, 2 * m), (N, n)] {
        let step = plain.spans[role];
        for span in (2 * step..=held).step_by(step).filter(|&span| held.is_multiple_of(span)) {
            if WORTHWHILE_SHARE.powi(2) * total(best) <= least {
                break;
            }
            let mut other = plain.clone();
            other.spans = patching.spans;
            other.spans[role] = span;
            let cycles = add_gaps(problem, &mut other, hardware);
            if total(cycles) < WORTHWHILE_SHARE * total(best) {
                (best, *patching) = (cycles, other);
            }
        }
    }
    best
}

/// Gives each image the pieces and the gaps with the fewest conflicts that fit, and returns the cycles of an access to
/// each.
fn add_gaps(problem: &Problem, patching: &mut Patching, hardware: &Hardware) -> [f64; 3] {
    let (mut cycles, tile) = ([1.0; 3], patching.knobs.tile);
    let mut tensors = [A, B, C];
    tensors.sort_by_key(|&tensor| std::cmp::Reverse(patching.images[tensor].bytes));
    for index in tensors.into_iter().filter(|&tensor| tensor != C || !patching.knobs.direct).collect::<Vec<_>>() {
        let (tensor, samples) = (patching.tensor(problem, index), Samples::new(problem, patching, index));
        let (run, stages) = (patching.images[index].run, patching.stages);
        let mut best = (samples.cycles(&patching.images[index].strides), patching.images[index]);
        let least = (samples.bytes as f64 / 4.0).max(1.0);
        for axes in (run.axes.min(1)..=run.axes).rev() {
            let piece = Run::new(problem, tensor, &tile, axes);
            if axes < run.axes && piece.alignment < 2 * ALIGNMENT {
                continue;
            }
            let mut own = (f64::INFINITY, Gaps::default());
            let outer = (axes..tensor.order.len()).filter(|&at| tile[tensor.order[at]] > 1);
            for (at, gap) in [(0, 0)].into_iter().chain(outer.flat_map(|at| (1..8).map(move |gap| (at, gap)))) {
                if WORTHWHILE_SHARE * best.0 <= least {
                    break;
                }
                let mut gaps = own.1;
                gaps[at] = gap;
                let image = Image::new(tensor, &tile, [run, piece], &gaps);
                let (cycles, fits) = (samples.cycles(&image.strides), |patching: &mut Patching| {
                    patching.images[index] = image;
                    patching.fit(problem, hardware) && patching.stages >= stages.min(3)
                });
                if cycles < WORTHWHILE_SHARE * own.0 && fits(patching) {
                    own = (cycles, gaps);
                    best = if cycles < WORTHWHILE_SHARE * best.0 { (cycles, image) } else { best };
                }
            }
        }
        (cycles[index], patching.images[index]) = best;
        patching.fit(problem, hardware);
    }
    cycles
}
