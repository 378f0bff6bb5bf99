//! The layout of a tile's results in shared memory: the order of device memory, padded against bank conflicts.

use smallvec::smallvec;

use super::Spec;
use crate::backend::cuda::tile::problem::C;
use crate::backend::cuda::tile::tiling::{M, N, PerAxis};
use crate::program::ALIGNMENT;

/// The bytes that the 32 banks of shared memory serve in one cycle.
const BANK_BYTES: usize = 128;

/// The warps, and the sets of eight rows and columns, whose conflicts stand for those of the whole tile.
const SAMPLES: usize = 3;

/// The cycles that shared memory takes for one warp's accesses of `width` bytes at these offsets.
pub(crate) fn cycles(offsets: &[usize], width: usize) -> usize {
    let together = BANK_BYTES / width.max(4);
    let worst = |offsets: &[usize]| {
        let (mut words, mut banks) = ([0; 32], [0; 32]);
        words.iter_mut().zip(offsets).for_each(|(word, offset)| *word = offset / width.max(4));
        let words = &mut words[..offsets.len()];
        words.sort_unstable();
        words.chunk_by(|x, y| x == y).for_each(|same| banks[same[0] % together] += 1);
        banks.into_iter().max().unwrap_or(0)
    };
    offsets.chunks(together).map(worst).sum()
}

/// The byte offset of element `index` of a role.
pub(super) fn offset(spec: &Spec, strides: &[usize], role: usize, index: usize) -> usize {
    let (tile, weights) = (&spec.tiling.tile, &spec.tiling.weights);
    spec.axes_in(role).map(|axis| index / weights[axis] % tile[axis] * strides[axis]).sum()
}

/// The cycles of a sample of the writes and the reads, for each element.
fn cost(spec: &Spec, strides: &[usize]) -> f64 {
    let (tiling, size) = (&spec.tiling, spec.tensors[C].dtype.size());
    let pair = 1 + usize::from(tiling.paired);
    let write = |sample: usize| {
        let at = |lane: usize| {
            offset(spec, strides, M, sample * 8 + lane / 4) + offset(spec, strides, N, sample * 8 + lane % 4 * 2)
        };
        cycles(&std::array::from_fn::<_, 32, _>(at), pair * size)
    };
    let map = spec.thread_map(C);
    let read = |warp: usize| {
        let at = |lane| map.thread(warp * 32 + lane).zip(&map.legs).map(|(x, leg)| x * strides[leg.axis]).sum();
        cycles(&std::array::from_fn::<_, 32, _>(at), tiling.vector * size)
    };
    (0..SAMPLES).map(|sample| write(sample) as f64 / pair as f64 + read(sample) as f64 / tiling.vector as f64).sum()
}

/// The byte stride of each axis, and the bytes in all. `pads` follow the first axes.
fn padded(spec: &Spec, pads: &[usize]) -> (PerAxis, usize) {
    let mut strides: PerAxis = smallvec![0; spec.axes.len()];
    let mut next = spec.tensors[C].dtype.size();
    for (number, leg) in spec.thread_map(C).legs.iter().enumerate() {
        strides[leg.axis] = next;
        next = next * leg.length + pads.get(number).unwrap_or(&0);
    }
    for pair in spec.tiling.realigned_axes.windows(2) {
        let [inner, outer] = [pair[0], pair[1]].map(usize::from);
        strides[outer] = strides[inner] * spec.tiling.tile[inner];
    }
    // Realignment reads one vector past the end of a run.
    (strides, if spec.tiling.realigned_axes.is_empty() { next } else { next + ALIGNMENT })
}

/// The byte stride of each axis. The box takes at most the epilogue's `staging_bytes`.
pub(crate) fn strides(spec: &Spec) -> PerAxis {
    let unit = spec.tiling.vector.max(1 + usize::from(spec.tiling.paired)) * spec.tensors[C].dtype.size();
    let mut pads = vec![0; spec.thread_map(C).legs.len().saturating_sub(1)];
    // The banks of rows and of columns interact, so a second round may find more.
    for number in (0..pads.len()).cycle().take(2 * pads.len()) {
        let mut best = (f64::INFINITY, 0);
        for pad in (0..BANK_BYTES).step_by(unit.max(4)) {
            pads[number] = pad;
            let (strides, bytes) = padded(spec, &pads);
            if bytes > spec.epilogue.staging_bytes {
                break;
            }
            let cost = cost(spec, &strides);
            if cost < best.0 {
                best = (cost, pad);
            }
        }
        pads[number] = best.1;
    }
    padded(spec, &pads).0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conflicts_are_counted_as_the_hardware_does() {
        let strided = |stride: usize| (0..32).map(|lane| lane * stride).collect::<Vec<_>>();
        assert_eq!(cycles(&strided(4), 4), 1);
        assert_eq!(cycles(&strided(2), 2), 1);
        assert_eq!(cycles(&strided(128), 4), 32);
        assert_eq!(cycles(&strided(16), 16), 4);
        assert_eq!(cycles(&strided(144), 16), 4);
        assert_eq!(cycles(&strided(32), 16), 8);
    }
}
