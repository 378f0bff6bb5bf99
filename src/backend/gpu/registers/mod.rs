//! The part of a step that one thread holds in registers. The map, reduce and patch families are built on it.

mod emit;

use std::ops::Range;

use smallvec::SmallVec;

use super::schedule::Schedule;
pub(super) use super::schedule::{Digit, Digits};
pub(super) use emit::{Cursor, Walk, footprint};

pub(super) type Axes = SmallVec<[usize; 8]>;

/// How one axis is shared out: coordinate = ((`repeat` index · rest + rest index) · `lanes` + lane) · `inner` + `inner`
/// index. A thread holds every `repeat` and `inner` index. Repeats lie far apart, so that neighbouring threads still
/// touch neighbouring elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Split {
    /// Divides the extent.
    pub inner: usize,
    pub lanes: usize,
    pub repeat: usize,
}

impl Split {
    pub const NONE: Split = Split { inner: 1, lanes: 1, repeat: 1 };

    /// The coordinates that one thread holds.
    pub fn held(self) -> usize {
        self.inner * self.repeat
    }

    pub fn rest(self, extent: usize) -> usize {
        extent.div_ceil(self.held() * self.lanes)
    }
}

/// A box of axes, cut into the items that threads work on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub extents: Axes,
    pub splits: SmallVec<[Split; 8]>,
    /// The axes in the order in which consecutive items walk them.
    pub order: Axes,
}

/// The consecutive elements of a tensor that one thread holds.
pub(super) struct Contiguous {
    /// The axes along it, fastest first.
    pub axes: Axes,
    /// The elements that one instruction moves.
    pub width: usize,
}

impl Tiling {
    pub fn new(extents: &[usize], order: Axes) -> Tiling {
        Tiling { extents: Axes::from_slice(extents), splits: SmallVec::from_elem(Split::NONE, extents.len()), order }
    }

    /// Makes the items of the reduced axes the runs of `schedule`, in its order.
    pub fn follow(&mut self, schedule: &Schedule) {
        let (mut spans, mut run) = (schedule.spans.iter(), schedule.run);
        for axis in self.order.iter_mut().filter(|axis| schedule.spans.iter().any(|span| span.axis == **axis)) {
            let Some(span) = spans.next() else { break };
            let inner = span.block.min(run);
            (*axis, run) = (span.axis, run / inner);
            self.splits[span.axis] = Split { inner, lanes: span.block / inner, repeat: 1 };
        }
    }

    /// The digits of an item number over `axes`, fastest first: the lanes, then the rest.
    pub fn digits(&self, axes: &Range<usize>) -> Digits {
        let within = || self.order.iter().filter(|axis| axes.contains(axis)).map(|&axis| (axis, self.splits[axis]));
        let lanes = within().map(|(axis, split)| Digit { axis, count: split.lanes, scale: split.inner });
        let rest = within().map(|(axis, split)| Digit {
            axis,
            count: split.rest(self.extents[axis]),
            scale: split.inner * split.lanes,
        });
        lanes.chain(rest).filter(|digit| digit.count > 1).collect()
    }

    pub fn items(&self, axes: &Range<usize>) -> usize {
        let count = |axis: usize| self.splits[axis].lanes * self.splits[axis].rest(self.extents[axis]);
        axes.clone().fold(1, |items, axis| items.saturating_mul(count(axis)))
    }

    /// The points that one thread holds along `axes`.
    pub fn held(&self, axes: impl Iterator<Item = usize>) -> usize {
        axes.map(|axis| self.splits[axis].held()).product()
    }

    /// The elements of a tensor that one thread holds.
    pub fn elements(&self, strides: &[isize]) -> usize {
        self.held((0..strides.len()).filter(|&axis| strides[axis] != 0))
    }

    /// The run in a tensor whose origin is a multiple of `widest` elements.
    pub fn run(&self, strides: &[isize], widest: usize) -> Contiguous {
        let (mut axes, mut length) = (Axes::new(), 1);
        while let Some(axis) = (0..strides.len()).find(|&a| strides[a] == length as isize && self.splits[a].inner > 1) {
            axes.push(axis);
            length *= self.splits[axis].inner;
            if self.splits[axis].inner < self.extents[axis] {
                break;
            }
        }
        let others = (0..strides.len()).filter(|axis| !axes.contains(axis) && self.extents[*axis] > 1);
        let bits = others.fold(length | widest, |bits, axis| bits | strides[axis].unsigned_abs());
        Contiguous { axes, width: 1 << bits.trailing_zeros() }
    }
}

/// The digits that the first `threads` item numbers cover.
pub(super) fn leading(digits: &[Digit], mut threads: usize) -> impl Iterator<Item = Digit> + '_ {
    digits.iter().map_while(move |&digit| {
        let count = digit.count.min(threads);
        threads = threads.div_ceil(digit.count);
        (count > 1).then_some(Digit { count, ..digit })
    })
}

/// The axes that a tensor has, fastest first.
pub(super) fn fastest_first(strides: &[isize]) -> Axes {
    let mut axes: Axes = (0..strides.len()).rev().filter(|&axis| strides[axis] != 0).collect();
    axes.sort_by_key(|&axis| strides[axis].unsigned_abs());
    axes
}

/// Addresses as pairs of a step in bytes and a count, which a model reads how they coalesce from.
pub(super) struct Pattern {
    steps: SmallVec<[(usize, usize); 12]>,
    bytes: usize,
}

impl Pattern {
    /// `bytes` at each value of `digits`, in a tensor with elements of `size`.
    pub fn new(digits: impl Iterator<Item = Digit>, strides: &[isize], size: usize, bytes: usize) -> Pattern {
        let step = |digit: Digit| (strides[digit.axis].unsigned_abs().saturating_mul(digit.scale * size), digit.count);
        let mut steps: SmallVec<[_; 12]> = digits.map(step).filter(|&(step, count)| step > 0 && count > 1).collect();
        steps.sort_unstable();
        Pattern { steps, bytes }
    }

    /// How many pieces there are, and the bytes that each spans, where a gap under `granule` does not part them.
    pub fn pieces(&self, granule: usize) -> (f64, usize) {
        self.steps.iter().fold((1.0, self.bytes), |(pieces, span), &(step, count)| {
            if step <= span.max(granule) { (pieces, span + step * (count - 1)) } else { (pieces * count as f64, span) }
        })
    }

    /// How many blocks of `granule` bytes are touched.
    pub fn granules(&self, granule: usize) -> f64 {
        let (pieces, span) = self.pieces(granule);
        pieces * span.div_ceil(granule) as f64
    }

    /// The bytes at distinct addresses.
    pub fn distinct(&self) -> f64 {
        self.steps.iter().map(|&(_, count)| count as f64).product::<f64>() * self.bytes as f64
    }
}
