//! Sweeps: steps that reduce a matrix which never exists, one tile after another.
//!
//! ```text
//! score[r,c]   = Σ_d f(a[r,d], b[c,d])                        for each of a few scores
//! element[r,c] = term(scores, r, c, extras[r,c])
//! output[r,j]  = reduce_c(element[r,c] · values[c,j])         or with no values, reduce_c(element[r,c])
//! ```
//!
//! Attention, a nearest neighbour, a log-partition function and a kernel sum are all of this form. A sweep may also store
//! its elements, which spares a function of several products from storing any of those.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Access, Arg, Input, Pointwise, Step};
use crate::types::{DType, Mode, Modes, Reducer};

/// The most scores and extras of a sweep. The gradient of attention with a bias has two and four.
pub(crate) const MOST_SCORES: usize = 3;
pub(crate) const MOST_EXTRAS: usize = 5;
/// The work that a band leaves is estimated from so many tiles of rows.
const SAMPLED_TILES: usize = 16;

/// What makes a step a sweep.
///
/// The step's inputs are `a` and `b` of each score, any values, and then the extras. None has a prologue, and there is no
/// epilogue. The operands of its term are the scores, the position of the row, that of the column, and the extras. Its
/// compute dtype is a real float, which holds every position that the term or a selection uses.
///
/// Its kept axes are the batch, the row and the width, and its reduced ones the column and the depth of each score. The
/// width has extent 1 if there are no values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sweep {
    /// The `f` of each score.
    pub scores: Vec<Pointwise>,
    /// If not, the output has the elements, and a stride along the column.
    pub reduces: bool,
    pub has_values: bool,
    /// Whether a sum's terms are `exp(element - peak)`, where the peak is the row's greatest element, kept finite. The sum is
    /// rescaled as the peak grows. With values it is divided by the sum without them, which makes an online softmax. With
    /// none, the step's second output is the peak.
    pub is_online: bool,
    /// Whether an element may be rounded to the dtype of the values before it multiplies them.
    pub may_round: bool,
    /// Outside it, every element is the reducer's identity.
    pub band: Band,
    /// What the term comes to inside the band.
    pub inside: Pointwise,
}

/// The columns from `lower` to `upper`, both included. Each is a slope and an offset, as a function of the row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Band {
    pub lower: [i64; 2],
    pub upper: [i64; 2],
}

/// The modes of a node that is a sweep. Its other modes are its batch.
#[derive(Clone, Debug)]
pub(crate) struct SweepModes {
    pub row: Mode,
    pub width: Option<Mode>,
    pub column: Mode,
    pub depths: Vec<Modes>,
}

/// What a sweep keeps for each row as it goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowState {
    /// A total for each place along the width, which is a sum if there are values.
    Totals(Reducer),
    /// The best element by this reducer, and its column.
    Best(Reducer),
    /// The peak, the sum of the powers, and a sum for each place along the width if there are values.
    Online,
}

impl Band {
    pub const EVERYWHERE: Band = Band { lower: [0, 0], upper: [0, i32::MAX as i64 - 1] };

    /// Those of so many columns that lie in the band in any of `rows`, or if `in_all`, in all of them.
    pub fn columns(&self, rows: Range<usize>, columns: usize, in_all: bool) -> Range<usize> {
        let edge = |[slope, offset]: [i64; 2], is_least: bool| {
            slope * (if (slope >= 0) == is_least { rows.start } else { rows.end - 1 }) as i64 + offset
        };
        let [start, end] = [edge(self.lower, !in_all), edge(self.upper, in_all) + 1]
            .map(|edge| edge.clamp(0, columns as i64) as usize);
        start..end.max(start)
    }
}

impl SweepModes {
    pub fn rename(&mut self, rename: impl Fn(Mode) -> Mode) {
        let modes = [&mut self.row, &mut self.column].into_iter().chain(&mut self.width);
        modes.chain(self.depths.iter_mut().flatten()).for_each(|mode| *mode = rename(*mode));
    }
}

impl Sweep {
    /// Whether `term` uses the position of the row, and that of the column.
    pub fn counts(&self, term: &Pointwise) -> [bool; 2] {
        [0, 1].map(|side| term.uses(Arg::operand(self.scores.len() + side)))
    }
}

/// A step that is a sweep, with its axes by name.
#[derive(Clone, Copy)]
pub(crate) struct Swept<'a> {
    pub step: &'a Step,
    pub sweep: &'a Sweep,
    pub row: usize,
    pub width: usize,
    pub column: usize,
}

impl<'a> Swept<'a> {
    pub fn batch(&self) -> &'a [usize] {
        &self.step.extents[..self.row]
    }

    /// The entries of the batch.
    pub fn entries(&self) -> usize {
        self.batch().iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// The rows, the columns and the width.
    pub fn sides(&self) -> [usize; 3] {
        [self.row, self.column, self.width].map(|axis| self.step.extents[axis])
    }

    /// The axis of the output beside the batch and the row.
    #[cfg(feature = "cuda")]
    pub fn across(&self) -> usize {
        if self.sweep.reduces { self.width } else { self.column }
    }

    /// The axis of a score's depth.
    pub fn depth(&self, score: usize) -> usize {
        self.column + 1 + score
    }

    pub fn depths(&self) -> &'a [usize] {
        &self.step.extents[self.column + 1..]
    }

    /// The `a` and the `b` of a score.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn factors(&self, score: usize) -> [&'a Input; 2] {
        [0, 1].map(|side| &self.step.inputs[2 * score + side])
    }

    pub fn values(&self) -> Option<&'a Input> {
        self.sweep.has_values.then(|| &self.step.inputs[2 * self.sweep.scores.len()])
    }

    /// The number of the first input that is an extra.
    pub fn first_extra(&self) -> usize {
        2 * self.sweep.scores.len() + usize::from(self.sweep.has_values)
    }

    pub fn extras(&self) -> &'a [Input] {
        &self.step.inputs[self.first_extra()..]
    }

    pub fn state(&self) -> RowState {
        match self.step.reducer {
            _ if self.sweep.is_online => RowState::Online,
            reducer if reducer.selects() => RowState::Best(reducer.leading()),
            reducer => RowState::Totals(reducer),
        }
    }

    /// The reducer whose identity an element outside the matrix stands for.
    pub fn padding(&self) -> Reducer {
        if self.sweep.is_online { Reducer::Max } else { self.step.reducer.leading() }
    }

    /// How many numbers of a row's state come before its totals, and how many totals there are.
    pub fn fields(&self) -> [usize; 2] {
        match self.state() {
            _ if !self.sweep.reduces => [0, 0],
            RowState::Totals(_) => [0, self.sides()[2]],
            _ => [2, if self.sweep.has_values { self.sides()[2] } else { 0 }],
        }
    }

    /// About how many tiles of these rows and columns a tile of rows has to visit, on average.
    pub fn visits(&self, [tall, wide]: [usize; 2]) -> f64 {
        let [rows, columns, _] = self.sides();
        let tiles = rows.div_ceil(tall);
        let samples = tiles.min(SAMPLED_TILES);
        let visits = (0..samples).map(|sample| {
            let first = (2 * sample + 1) * tiles / (2 * samples) * tall;
            let live = self.sweep.band.columns(first..rows.min(first + tall), columns, false);
            live.end.div_ceil(wide) - live.start / wide
        });
        visits.sum::<usize>() as f64 / samples as f64
    }

    pub fn flops(&self) -> f64 {
        let scores = self.depths().iter().zip(&self.sweep.scores).map(|(depth, f)| depth * (f.ops().len() + 1));
        let each = scores.sum::<usize>() + self.step.term.ops().len() + 2 * self.sides()[2];
        self.entries() as f64 * self.sides()[0] as f64 * self.visits([1, 1]) * each as f64
    }
}

/// The greatest number of a real float, between which and its negative a peak is kept.
pub(crate) fn largest(compute: DType) -> f64 {
    if compute == DType::F32 { f32::MAX.into() } else { f64::MAX }
}

impl Step {
    /// `None` also for a sweep that no backend runs: one that is too long for 32-bit indices, or that has a score whose
    /// depth is no single axis.
    pub fn as_sweep(&self) -> Option<Swept<'_>> {
        let sweep = self.sweep.as_deref()?;
        let is_short = self.extents.iter().all(|&extent| extent < 1 << 30) && self.outputs() < 1 << 40;
        (is_short && self.extents.len() == self.kept + 1 + sweep.scores.len()).then(|| Swept {
            step: self,
            sweep,
            row: self.kept - 2,
            width: self.kept - 1,
            column: self.kept,
        })
    }

    /// Puts the axes of a sweep in their order, and merges those that are contiguous. `modes` has the mode of each axis.
    pub(super) fn arranged(mut self, modes: &[Mode], parts: &SweepModes) -> Step {
        // Each run is its extent and its fastest axis, whose strides it takes.
        type Run = (usize, Option<usize>);
        let own = |mode: Mode| modes.iter().position(|&other| other == mode);
        let run = |axis: Option<usize>| (axis.map_or(1, |axis| self.extents[axis]), axis);
        let stride = |access: &Access, run: Run| run.1.map_or(0, |axis| access.strides[axis]);
        let joined = |x: Run, y: Run| {
            let follows = |inner: Run, outer: Run| {
                let continues =
                    |it: &Access| stride(it, inner).checked_mul(inner.0 as isize) == Some(stride(it, outer));
                (outer.0 == 1 || self.accesses().all(continues)).then(|| (inner.0.saturating_mul(outer.0), inner.1))
            };
            follows(x, y).or_else(|| follows(y, x))
        };
        let absorb = |mut into: Run, others: &mut Vec<Run>| {
            while let Some((at, both)) = others.iter().enumerate().find_map(|(at, &it)| Some((at, joined(into, it)?))) {
                others.remove(at);
                into = both;
            }
            into
        };
        let merged = |mut rest: Vec<Run>| {
            let mut runs = Vec::new();
            while let Some(last) = rest.pop() {
                runs.insert(0, absorb(last, &mut rest));
            }
            runs
        };
        let is_batch =
            |&axis: &usize| ![parts.row, parts.column].contains(&modes[axis]) && Some(modes[axis]) != parts.width;
        let mut batch: Vec<Run> = (0..self.kept).filter(is_batch).map(|axis| run(Some(axis))).collect();
        batch.retain(|run| run.0 > 1);
        let (mut row, mut width) = (run(own(parts.row)), run(parts.width.and_then(own)));
        if row.0 > 1 && self.sweep.as_ref().is_some_and(|sweep| !sweep.counts(&self.term)[0]) {
            row = absorb(row, &mut batch);
        }
        if width.0 > 1 {
            width = absorb(width, &mut batch);
        }
        let mut runs: SmallVec<[Run; 8]> = merged(batch).into_iter().chain([row, width]).collect();
        let kept = runs.len();
        runs.push(run(own(parts.column)));
        runs.extend(parts.depths.iter().flat_map(|depth| merged(depth.iter().map(|&mode| run(own(mode))).collect())));
        for access in self.accesses_mut() {
            access.strides = runs.iter().map(|&run| stride(access, run)).collect();
        }
        Step { extents: runs.iter().map(|run| run.0).collect(), kept, ..self }
    }
}
