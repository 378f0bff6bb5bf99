//! The schedule of a sum: all that decides its bits.
//!
//! A schedule is a cheap function of the problem and the device. Every kernel that runs a step obeys it, so a generic
//! kernel and a specialised one agree to the last bit. Tile shapes, stages and vector widths are free.

use smallvec::SmallVec;

use super::timing::SECTOR;
use crate::backend::gcd;
use crate::program::{Access, Step};

/// A reduced axis, and how many of its coordinates one block of terms spans. A block may reach past the axis's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub axis: usize,
    pub extent: usize,
    pub block: usize,
}

/// The order in which a step's terms are merged.
///
/// The reduced axes are cut into equal blocks. Terms take their *positions* block by block, and within a block, both
/// times with the first of `spans` as the fastest axis. Positions that hold no term count as the reducer's identity.
///
/// Each `chunk` of positions is one part (split-K). Within a part, runs of `run` positions are dealt to `lanes` lanes in
/// turn. A lane starts from the identity and merges its terms in order; then neighbouring lanes merge in a binary tree.
/// A second step, with a schedule of its own, merges the parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Schedule {
    pub spans: SmallVec<[Span; 4]>,
    /// How many consecutive positions one matrix instruction sums; 1 for multiply-adds. Blocks are padded to this.
    pub atom: usize,
    pub lanes: usize,
    /// A power of two.
    pub run: usize,
    /// A multiple of [`Schedule::block_length`], and with several parts also of `lanes · run`.
    pub chunk: usize,
    /// Whether cooperative matrices do the sums. No vendor states their order, so no other kernel can stand in.
    pub is_cooperative: bool,
}

/// One digit of a position: it takes `count` values, each `scale` coordinates along `axis`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Digit {
    pub axis: usize,
    pub count: usize,
    pub scale: usize,
}

pub(crate) type Digits = SmallVec<[Digit; 8]>;

/// An input over this many times smaller than another is minor: the cache holds it, and its layout matters less.
const MINOR_INPUT: usize = 16;

/// The reduced axis along which the elements of `access` share sectors of the cache, if it has one.
fn dense_axis(step: &Step, access: &Access) -> Option<usize> {
    let stride = |axis: &usize| access.strides[*axis].unsigned_abs();
    let fastest = (step.kept..step.extents.len()).filter(|axis| stride(axis) > 0).min_by_key(stride);
    fastest.filter(|axis| stride(axis) == 1 || stride(axis) < SECTOR / access.dtype.size())
}

pub(crate) fn bytes(step: &Step, access: &Access) -> usize {
    step.elements(access).saturating_mul(access.dtype.size())
}

pub(crate) fn is_minor(step: &Step, access: &Access) -> bool {
    step.inputs.iter().any(|input| bytes(step, &input.access) / MINOR_INPUT > bytes(step, access))
}

/// The inputs that are dense along a reduced axis, largest first, with that axis. The second, if there is one, has
/// another axis than the first.
pub(crate) fn leaders(step: &Step) -> [Option<(&Access, usize)>; 2] {
    let mut inputs: SmallVec<[&Access; 4]> = step.inputs.iter().map(|input| &input.access).collect();
    inputs.sort_by_key(|access| std::cmp::Reverse(bytes(step, access)));
    let mut units = inputs.into_iter().filter_map(|access| Some((access, dense_axis(step, access)?)));
    let first = units.next();
    [first, units.find(|other| first.is_some_and(|first| first.1 != other.1))]
}

impl Schedule {
    /// One chain of all the terms, with the step's last axis as the fastest.
    pub fn sequential(step: &Step) -> Schedule {
        let span = |axis: usize| Span { axis, extent: step.extents[axis], block: 1 };
        let spans = (step.kept..step.extents.len()).rev().map(span).collect();
        Schedule { spans, atom: 1, lanes: 1, run: 1, chunk: step.terms(), is_cooperative: false }
    }

    /// The schedule of a step that merges parts. It depends on the numbers of parts and outputs alone, however a route
    /// lays them out. A step with no reduction has the trivial one.
    pub fn of_merge(merge: &Step) -> Schedule {
        /// A lane has at least so many parts, and all lanes together are at most so many threads.
        const PARTS_EACH: usize = 3;
        const MOST_THREADS: usize = 1 << 19;
        /// So few outputs each get a whole block of lanes.
        const FEW_OUTPUTS: usize = 8;
        let (outputs, parts) = (merge.outputs(), merge.terms());
        let suits = |&lanes: &usize| {
            lanes * PARTS_EACH <= parts && outputs <= MOST_THREADS / lanes && (lanes <= 32 || outputs <= FEW_OUTPUTS)
        };
        Schedule { lanes: [256, 32, 8, 4].into_iter().find(suits).unwrap_or(1), ..Schedule::sequential(merge) }
    }

    /// The sequential schedule with `axes` moved to the front, each with its extent in a block.
    pub fn led_by(step: &Step, axes: impl IntoIterator<Item = (usize, usize)>) -> Schedule {
        let mut schedule = Schedule::sequential(step);
        for (to, (axis, block)) in axes.into_iter().enumerate() {
            let from = schedule.spans.iter().position(|span| span.axis == axis).unwrap_or(to);
            schedule.spans[to..=from].rotate_right(1);
            schedule.spans[to].block = block;
        }
        schedule.split(1, 1)
    }

    /// The schedule in at most `parts` parts, whose positions are a multiple of `granule` as well as of a block's.
    pub fn split(mut self, parts: usize, granule: usize) -> Schedule {
        let unit = lcm(self.block_length(), granule);
        let chunk = self.length().div_ceil(parts).checked_next_multiple_of(unit);
        self.chunk = chunk.map_or(self.length(), |chunk| chunk.min(self.length()));
        self
    }

    /// The terms in a block that lies inside the axes.
    pub fn block_terms(&self) -> usize {
        self.spans.iter().map(|span| span.block).product()
    }

    /// The positions in a block.
    pub fn block_length(&self) -> usize {
        self.block_terms().next_multiple_of(self.atom)
    }

    /// The number of positions.
    pub fn length(&self) -> usize {
        let blocks = self.spans.iter().map(|span| span.extent.div_ceil(span.block));
        blocks.fold(self.block_length(), usize::saturating_mul)
    }

    pub fn parts(&self) -> usize {
        self.length().div_ceil(self.chunk)
    }

    /// Whether this is one chain of multiply-adds that visits whole axes in the order of `spans`.
    pub fn is_chain(&self) -> bool {
        (self.atom, self.lanes, self.parts(), self.is_cooperative) == (1, 1, 1, false) && self.cut().is_some()
    }

    /// The digits of a position that was not padded to an atom, fastest first. None has a count of 1.
    pub fn digits(&self) -> Digits {
        let within = self.spans.iter().map(|&Span { axis, block, .. }| Digit { axis, count: block, scale: 1 });
        let across = self.spans.iter().map(|&Span { axis, extent, block }| Digit {
            axis,
            count: extent.div_ceil(block),
            scale: block,
        });
        let mut digits = Digits::new();
        for digit in within.chain(across).filter(|digit| digit.count > 1) {
            match digits.last_mut() {
                Some(last) if last.axis == digit.axis => last.count *= digit.count,
                _ => digits.push(digit),
            }
        }
        digits
    }

    /// The axes whose last block reaches past their end. There are at most two.
    pub fn ragged(&self) -> impl Iterator<Item = Span> + '_ {
        self.spans.iter().copied().filter(|span| !span.extent.is_multiple_of(span.block))
    }

    /// If a block is some whole axes and a piece of the next, the index of that next one in `spans`.
    fn cut(&self) -> Option<usize> {
        let cut = self.spans.iter().position(|span| span.block < span.extent);
        let cut = cut.unwrap_or(self.spans.len().saturating_sub(1));
        self.spans.iter().skip(cut + 1).all(|span| span.block == 1).then_some(cut)
    }
}

#[cfg(feature = "cuda")]
impl Schedule {
    /// Blocks of up to about `limit` terms: whole axes, and then a piece of the next. Pieces of the fastest axis are
    /// multiples of `vector`. If `pads`, that axis is also padded to a multiple of it where it is whole.
    pub fn blocked(mut self, limit: usize, vector: usize, pads: bool) -> Schedule {
        /// Longer axes are cut at round numbers, so that one kernel serves many extents.
        const EVENLY_CUT: usize = 128;
        let (mut inner, mut is_cut, last) = (1, false, self.spans.len() - 1);
        for (at, span) in self.spans.iter_mut().enumerate() {
            let (room, vector) = ((limit / inner).max(1), if at == 0 { vector } else { 1 });
            let is_padded = pads && (at == last || 2 * span.extent > vector);
            let whole = if is_padded { span.extent.next_multiple_of(vector) } else { span.extent };
            span.block = if is_cut {
                1
            } else if whole <= room && span.extent <= EVENLY_CUT {
                whole
            } else {
                is_cut = true;
                // Pieces that fill their atoms need no padding, and pieces of any size then give the same sums.
                let unit = lcm(self.atom / gcd(self.atom, inner), vector);
                match room / unit * unit {
                    0 => room,
                    most if span.extent > EVENLY_CUT => most,
                    most => span.extent.div_ceil(span.extent.div_ceil(most)).next_multiple_of(unit),
                }
            };
            inner *= span.block;
        }
        self.split(1, 1)
    }

    /// This schedule with other blocks, as [`Schedule::blocked`] makes them, if every sum keeps its bits.
    pub fn resized(&self, limit: usize, vector: usize, pads: bool) -> Option<Schedule> {
        let other = self.clone().blocked(limit, vector, pads);
        if other.spans == self.spans {
            return Some(self.clone());
        }
        let (own, new) = (self.padding()?, other.padding()?);
        if self.atom > 1 && (own.axis, own.short_row) != (new.axis, new.short_row) {
            return None;
        }
        if self.parts() == 1 {
            return Some(other);
        }
        // The parts must begin at the same terms.
        (own == new && self.chunk.is_multiple_of(other.block_length()))
            .then_some(Schedule { chunk: self.chunk, ..other })
            .filter(|other| other.parts() == self.parts())
    }

    /// `None` if there is padding after each block, and not only at the ends of axes.
    fn padding(&self) -> Option<Padding> {
        let cut = self.cut()?;
        let (first, span, is_last) = (self.spans[0], self.spans[cut], cut + 1 == self.spans.len());
        if span.block < span.extent && self.block_terms() != self.block_length() {
            return None;
        }
        let row = self.spans[..cut].iter().map(|span| span.block).product::<usize>() * span.extent;
        let pitch = self.block_length() * span.extent.div_ceil(span.block);
        Some(Padding {
            axis: (cut > 0 && first.block != first.extent).then_some(first.block),
            short_row: (!is_last && !row.is_multiple_of(self.atom)).then_some(cut),
            pitch: (!is_last && pitch != row).then_some((cut, pitch)),
        })
    }
}

/// The positions without a term that lie between terms. A row is the axes that a block spans, whole.
#[cfg(feature = "cuda")]
#[derive(PartialEq)]
struct Padding {
    /// The length to which the fastest axis is padded inside a row.
    axis: Option<usize>,
    /// The last axis of a row, if a row does not fill its last atom.
    short_row: Option<usize>,
    /// That axis and the positions from one row to the next, if they are more than a row's.
    pitch: Option<(usize, usize)>,
}

fn lcm(a: usize, b: usize) -> usize {
    a / gcd(a, b) * b
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    /// For each part, the terms that each matrix instruction sums.
    fn groups(schedule: &Schedule) -> Vec<Vec<Vec<Vec<usize>>>> {
        let term = |position: usize| {
            let (block, within) = (position / schedule.block_length(), position % schedule.block_length());
            let (mut rest, mut at) = (block * schedule.block_terms() + within, vec![0; schedule.spans.len()]);
            for digit in schedule.digits() {
                at[digit.axis] += rest % digit.count * digit.scale;
                rest /= digit.count;
            }
            (within < schedule.block_terms() && schedule.spans.iter().all(|span| at[span.axis] < span.extent))
                .then_some(at)
        };
        let positions: Vec<usize> = (0..schedule.length()).collect();
        let group = |atom: &[usize]| atom.iter().filter_map(|&position| term(position)).collect::<Vec<_>>();
        let part = |part: &[usize]| part.chunks(schedule.atom).map(group).filter(|terms| !terms.is_empty()).collect();
        positions.chunks(schedule.chunk).map(part).collect()
    }

    #[test]
    fn resizing_keeps_the_terms_of_every_atom_and_part() {
        let (mut rng, mut changed) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..1500 {
            let extents = (0..rng.usize(1..4)).map(|_| rng.choice([2, 3, 4, 7, 8, 16, 20, 21, 48, 70, 131]).unwrap());
            let spans: SmallVec<[Span; 4]> =
                extents.enumerate().map(|(axis, extent)| Span { axis, extent, block: 1 }).collect();
            let terms: usize = spans.iter().map(|span| span.extent).product();
            let (atom, vector, pads) = (rng.choice([1, 8, 16]).unwrap(), rng.choice([1, 2, 8]).unwrap(), rng.bool());
            let schedule = Schedule { spans, atom, lanes: 1, run: 1, chunk: terms, is_cooperative: false };
            let schedule = schedule.blocked(rng.choice([16, 64]).unwrap(), vector, pads).split(rng.usize(1..4), 32);
            let resized = schedule.resized(rng.choice([8, 16, 32, 48, 96, 256]).unwrap(), vector, rng.bool());
            if let Some(resized) = resized.filter(|resized| terms < 3000 && *resized != schedule) {
                let own = groups(&schedule);
                assert_eq!(own.iter().flatten().flatten().count(), terms);
                assert!(own == groups(&resized), "{schedule:?} is not {resized:?}");
                assert!(resized.ragged().count() <= 2);
                changed += 1;
            }
        }
        assert!(changed > 300, "{changed}");
    }
}
