//! Views of the groups that need each row of their terms whole, as the row families of the backends take them.

use smallvec::{SmallVec, smallvec};

use super::pace;
use super::{Access, Arg, Group, Input, Place, Pointwise, Step};
use crate::types::{Binary, Reducer, Unary};

/// A step that selects, seen as a search of each row.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// The search for the first place, as a [`by_rows`] step whose reducer is `Min` or `Max`.
    pub rows: Step,
    /// From 1 to the length of a row.
    pub count: usize,
    /// With strides for the axes of `rows`.
    pub indices: Option<Access>,
    /// The strides from one place to the next, in the values and in the indices.
    pub places: [isize; 2],
}

/// The term `exp(operand 0 - operand 1)` of a softmax's sum.
pub(super) fn shifted_power() -> Pointwise {
    Pointwise::fold([Binary::Subtract]).unary(Unary::Exp)
}

/// The term of a softmax's last step: [`shifted_power`] divided by operand 2.
pub(super) fn normalised_power() -> Pointwise {
    shifted_power().binary(Binary::Divide, Arg::Operand(2))
}

impl Group {
    pub fn as_selection(&self) -> Option<Selection> {
        let [step] = &self.steps[..] else { return None };
        let is_bare = step.inputs.len() == 1 && step.term.is_identity() && step.epilogue.is_identity();
        if !step.reducer.selects() || !is_bare {
            return None;
        }
        let (count, axes) = (step.reducer.places(), step.row_axes());
        let places = [Some(&step.output), step.indices.as_deref()]
            .map(|access| access.filter(|_| count > 1).map_or(0, |access| access.strides[axes]));
        let mut rows = by_rows(Step { reducer: step.reducer.leading(), ..step.clone() }, axes);
        Some(Selection { indices: rows.indices.take().map(|access| *access), rows, count, places })
    }

    /// If the group is a softmax along one axis: a [`by_rows`] step from its input to its output. That output has a
    /// stride on the last axis too.
    pub fn as_softmax(&self) -> Option<Step> {
        let [peak, total, last] = &self.steps[..] else { return None };
        let [input] = &peak.inputs[..] else { return None };
        let outer = self.outer;
        let is_local = |input: &Input, local: usize| input.is_plain() && input.access.place == Place::Local(local);
        let matches = |step: &Step, locals: usize, kept: usize, reducer: Reducer, term: Pointwise| {
            (step.kept, step.reducer, step.compute, &step.extents) == (kept, reducer, peak.compute, &peak.extents)
                && (step.term == term && step.epilogue.is_identity() && step.inputs[0] == *input)
                && (0..locals).all(|local| is_local(&step.inputs[1 + local], local))
        };
        let is_softmax = peak.extents.len() == outer + 1
            && peak.compute.is_float()
            && input.is_plain()
            && matches(peak, 0, outer, Reducer::Max, Pointwise::default())
            && matches(total, 1, outer, Reducer::Sum, shifted_power())
            && matches(last, 2, outer + 1, last.reducer, normalised_power());
        is_softmax.then(|| by_rows(Step { output: last.output.clone(), ..peak.clone() }, outer))
    }
}

/// `step`, which has one input, with its first `rows` axes as the kept ones: sorted by falling input stride, and merged
/// where they are contiguous. There is at least one reduced axis, which alone may have extent 1.
fn by_rows(mut step: Step, rows: usize) -> Step {
    let mut order: SmallVec<[usize; 8]> = (0..rows).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(pace(step.inputs[0].access.strides[axis])));
    // Each run is its extent and its fastest axis, whose strides it takes.
    let mut runs: SmallVec<[(usize, usize); 8]> = smallvec![];
    for axis in order {
        let extent = step.extents[axis];
        let continues = |outer: usize| {
            step.accesses().all(|a| a.strides[axis].checked_mul(extent as isize) == Some(a.strides[outer]))
        };
        match runs.last_mut() {
            Some(run) if continues(run.1) => *run = (run.0 * extent, axis),
            _ => runs.push((extent, axis)),
        }
    }
    let kept = runs.len();
    runs.extend((step.kept..step.extents.len()).map(|axis| (step.extents[axis], axis)));
    let rank = runs.len().max(kept + 1);
    for access in step.accesses_mut() {
        access.strides = runs.iter().map(|&(_, axis)| access.strides[axis]).collect();
        access.strides.resize(rank, 0);
    }
    step.extents = runs.iter().map(|&(extent, _)| extent).collect();
    step.extents.resize(rank, 1);
    Step { kept, ..step }
}
