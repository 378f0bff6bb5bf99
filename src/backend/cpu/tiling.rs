//! Cuts a set of axes into blocks, and finds each block in the tensors.

use smallvec::SmallVec;

use crate::backend::gcd;
use crate::program::{Access, Step, pace};

/// The most tensors in a step, with the epilogue's inputs and the output.
pub(super) const TENSORS: usize = 8;

/// A byte offset into each tensor of a step, in the order of [`Step::accesses`].
pub(super) type Offsets = [isize; TENSORS];

/// An axis of a step, and how much of it one block takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub axis: usize,
    pub extent: usize,
    pub block: usize,
}

/// Axes with their extents in one block, fastest first. The cost model moves many of these and of tilings, which take no
/// call of `memcpy` while they have at most 128 bytes.
pub(super) type BlockShape = SmallVec<[(usize, usize); 6]>;

/// Axes cut into blocks, fastest first. A block at the end of an axis may be shorter; each combination of short sides is
/// a *variant*, for which kernels prepare their own tables. Variant 0 is the full block.
#[derive(Debug, Default)]
pub(super) struct Tiling {
    pub cuts: SmallVec<[Cut; 5]>,
}

impl Clone for Tiling {
    #[inline]
    fn clone(&self) -> Tiling {
        Tiling { cuts: SmallVec::from_slice(&self.cuts) }
    }
}

impl Cut {
    pub fn count(&self) -> usize {
        if self.block == 1 { self.extent } else { self.extent.div_ceil(self.block) }
    }

    fn is_ragged(&self) -> bool {
        !self.extent.is_multiple_of(self.block)
    }

    /// Takes about `most` in a block: the blocks are even, and multiples of `unit` unless one covers the axis.
    pub fn limit(&mut self, most: usize, unit: usize) {
        let most = if most >= self.extent { self.extent } else { (most / unit * unit).max(unit) };
        self.block = self.extent.div_ceil(self.extent.div_ceil(most)).next_multiple_of(unit).min(self.extent);
    }
}

impl Tiling {
    /// Blocks of one element.
    pub fn new(step: &Step, axes: impl IntoIterator<Item = usize>) -> Tiling {
        Tiling { cuts: axes.into_iter().map(|axis| Cut { axis, extent: step.extents[axis], block: 1 }).collect() }
    }

    /// Orders the axes by their strides in `access`, with those that it lacks last.
    pub fn sort_by(&mut self, access: &Access) {
        self.cuts.sort_by_key(|cut| pace(access.strides[cut.axis]));
    }

    /// Widens the block along its fastest axes, up to about `most` elements.
    pub fn fill(&mut self, most: usize, unit: usize) {
        const SEVERAL_UNITS: usize = 4;
        let (mut volume, mut inner) = (self.volume(), 1);
        for cut in &mut self.cuts {
            let others = volume / cut.block;
            if most / others > cut.block {
                // After an odd length, the first multiple of `unit` may be many times too large. A block of several units
                // loses less by a ragged end.
                let (room, step) = (most / others, unit / gcd(unit, inner));
                cut.limit(room, if step > 2 * room && inner * room >= SEVERAL_UNITS * unit { 1 } else { step });
                volume = others * cut.block;
            }
            if cut.block < cut.extent {
                break;
            }
            inner *= cut.block;
        }
    }

    /// The elements in a full block.
    pub fn volume(&self) -> usize {
        self.cuts.iter().map(|cut| cut.block).product()
    }

    /// The elements in all blocks.
    pub fn total(&self) -> usize {
        self.cuts.iter().fold(1, |n, cut| n.saturating_mul(cut.extent))
    }

    /// The number of blocks.
    pub fn count(&self) -> usize {
        self.cuts.iter().fold(1, |n, cut| n.saturating_mul(cut.count()))
    }

    /// The shape of the full block.
    pub fn shape(&self) -> BlockShape {
        self.cuts.iter().filter(|cut| cut.block > 1).map(|cut| (cut.axis, cut.block)).collect()
    }

    /// The shape of each variant.
    pub fn variants(&self) -> Vec<BlockShape> {
        let mut shapes = vec![self.shape()];
        for (at, cut) in self.cuts.iter().filter(|cut| cut.block > 1).enumerate().filter(|(_, cut)| cut.is_ragged()) {
            for mut shape in shapes.clone() {
                shape[at].1 = cut.extent % cut.block;
                shapes.push(shape);
            }
        }
        shapes
    }
}

/// Grows a block to about `most` elements, each time doubling the run of the tensor that loses most by a short one.
pub(super) fn grow(step: &Step, most: usize) -> Tiling {
    let mut tiling = Tiling::new(step, 0..step.extents.len());
    if tiling.total() <= most {
        tiling.cuts.iter_mut().for_each(|cut| cut.block = cut.extent);
        return tiling;
    }
    let weights: SmallVec<[f64; 4]> = step.accesses().map(|a| step.elements(a) as f64).collect();
    let mut volume = 1;
    // One more doubling of a block that is three quarters full would overshoot by half.
    while volume * 4 <= most * 3 {
        let open = |access: &Access| {
            let cuts = tiling.cuts.iter().filter(|cut| cut.block < cut.extent && access.strides[cut.axis] != 0);
            let cut = cuts.min_by_key(|cut| access.strides[cut.axis].unsigned_abs())?;
            Some((cut.axis, access.strides[cut.axis].unsigned_abs().saturating_mul(cut.block)))
        };
        // A tensor that no block can make dense counts by its elements in the block.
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
        // An axis is taken whole where doubling would leave less than half a block over.
        cut.block = if cut.extent <= 3 * cut.block { cut.extent } else { 2 * cut.block };
        volume *= cut.block;
    }
    tiling
}

pub(super) fn volume(shape: &[(usize, usize)]) -> usize {
    shape.iter().map(|&(_, extent)| extent).product()
}

/// How many elements of a block lie side by side in `access`, in whatever order.
pub(super) fn run_length(shape: &[(usize, usize)], access: &Access) -> usize {
    let mut run = 1;
    while let Some(&(_, extent)) = shape.iter().find(|&&(a, e)| e > 1 && access.strides[a].unsigned_abs() == run) {
        run *= extent;
    }
    run
}

/// How many of a block's first elements lie side by side in `access`, in the block's order.
pub(super) fn leading_run(shape: &[(usize, usize)], access: &Access) -> usize {
    let mut run = 1;
    for &(axis, extent) in shape.iter().filter(|&&(_, extent)| extent > 1) {
        if access.strides[axis] != run as isize {
            break;
        }
        run *= extent;
    }
    run
}

struct Loop {
    count: usize,
    /// What the last block adds to the variant.
    edge: usize,
    steps: Offsets,
}

/// A tiling, ready to be walked.
pub(super) struct BlockGrid {
    loops: Vec<Loop>,
    pub count: usize,
}

impl BlockGrid {
    pub fn new(step: &Step, tiling: &Tiling) -> BlockGrid {
        BlockGrid::over(step.accesses(), tiling)
    }

    pub fn over<'a>(tensors: impl Iterator<Item = &'a Access>, tiling: &Tiling) -> BlockGrid {
        let tensors: SmallVec<[_; TENSORS]> = tensors.collect();
        let cuts = tiling.cuts.iter().filter(|cut| cut.block < cut.extent);
        let (mut loops, mut variants) = (Vec::with_capacity(cuts.clone().count()), 1);
        for cut in cuts {
            let mut steps = Offsets::default();
            for (bytes, access) in steps.iter_mut().zip(&tensors) {
                *bytes = access.strides[cut.axis] * (cut.block * access.dtype.size()) as isize;
            }
            let edge = if cut.is_ragged() { variants } else { 0 };
            variants += edge;
            loops.push(Loop { count: cut.count(), edge, steps });
        }
        BlockGrid { loops, count: tiling.count() }
    }

    pub fn footprint(&self) -> usize {
        self.loops.capacity() * size_of::<Loop>()
    }

    /// The offsets of block `index`, counted from `origin`, and its variant.
    #[inline]
    pub fn locate(&self, mut index: usize, mut origin: Offsets) -> (Offsets, usize) {
        let mut variant = 0;
        for Loop { count, edge, steps } in &self.loops {
            let at;
            (index, at) = if index < *count { (0, index) } else { (index / count, index % count) };
            if at + 1 == *count {
                variant += edge;
            }
            for (offset, step) in origin.iter_mut().zip(steps) {
                *offset += step * at as isize;
            }
        }
        (origin, variant)
    }
}
