//! Finds the sums of `exp(x - max x)`, however they are spelled, since one pass can make both the maximum and the sum.

use smallvec::SmallVec;

use super::draft::{Draft, Term, renaming};
use crate::program::rows::{normalised_power, shifted_power};
use crate::program::{Arg, Op, Pointwise, sweep};
use crate::types::{Binary, DType, Mode, Reducer, Unary};

type Inputs = SmallVec<[usize; 3]>;

/// `exp(x - peak)`, where `peak` is the maximum of `x` along a mode.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Power {
    pub x: usize,
    pub peak: usize,
    /// Whether an infinite peak is replaced by the nearest finite number.
    pub is_finite: bool,
}

/// Looks at the values of a draft along one mode, in one dtype.
pub(super) struct Along<'a> {
    pub draft: &'a mut Draft,
    pub column: Mode,
    pub compute: DType,
}

impl Along<'_> {
    /// The term and the inputs of the function that makes `value`, past any that change nothing.
    fn function(&mut self, mut value: usize) -> Result<(Pointwise, Inputs), usize> {
        loop {
            let at = self.draft.function_of(value, self.compute).ok_or(value)?;
            let (term, inputs) = (self.draft.graph.nodes[at].term.clone(), self.draft.open(value, at));
            if !term.is_identity() {
                return Ok((term, inputs));
            }
            value = inputs[0];
        }
    }

    /// The term and the inputs of the reduction that makes `value`, if that can be taken to run along the column alone.
    fn reduction(&mut self, value: usize, reducer: Reducer) -> Option<(Pointwise, Inputs)> {
        let draft = &mut *self.draft;
        let at = draft.writer(value).filter(|&at| draft.can_sweep(at, self.compute))?;
        let (node, inputs) = (draft.graph.nodes[at].clone(), draft.open(value, at));
        let mut reduced = draft.span(inputs.iter().copied());
        reduced.retain(|mode| !draft.has(value, *mode));
        let suits = node.reducer == reducer && reduced.len() == 1 && !draft.has(value, self.column);
        suits
            .then(|| (node.term, inputs.iter().map(|&it| draft.view(it, renaming(&reduced, &[self.column]))).collect()))
    }

    /// `exp(x - shift)` as a power, if the shift is the peak.
    fn shifted(&mut self, x: usize, shift: usize) -> Option<Power> {
        let largest = sweep::largest(self.compute);
        let mut bounded = |value: usize, bound: Binary, limit: f64| {
            let (term, inputs) = self.function(value).ok()?;
            let [Op::Binary(own, Arg::Operand(0), Arg::Scalar(index))] = *term.ops() else { return None };
            (own == bound && self.draft.known(Term::Number(index.into()))?.parts().0 == limit).then_some(inputs[0])
        };
        let unbounded = bounded(shift, Binary::Min, largest).and_then(|inner| bounded(inner, Binary::Max, -largest));
        let peak = self.function(unbounded.unwrap_or(shift)).err()?;
        let (term, inputs) = self.reduction(peak, Reducer::Max)?;
        (term.is_identity() && inputs[0] == x).then_some(Power { x, peak, is_finite: unbounded.is_some() })
    }

    /// `term` of `inputs` as a power.
    pub fn power(&mut self, term: &Pointwise, inputs: &[usize]) -> Option<Power> {
        if *term == shifted_power() {
            return self.shifted(inputs[0], inputs[1]);
        }
        let (outer, inputs) = Some(inputs[0]).filter(|_| term.is_identity()).and_then(|it| self.function(it).ok())?;
        let (inner, inputs) = self.function(inputs[0]).ok()?;
        let is_power = outer == Pointwise::default().unary(Unary::Exp) && inner == Pointwise::fold([Binary::Subtract]);
        is_power.then(|| self.shifted(inputs[0], inputs[1])).flatten()
    }

    /// The power that `value` is the sum of.
    pub fn total(&mut self, value: usize) -> Option<Power> {
        let (term, inputs) = self.reduction(value, Reducer::Sum)?;
        self.power(&term, &inputs)
    }

    /// The tensor that `value` is the softmax of.
    pub fn softmax(&mut self, value: usize) -> Option<usize> {
        let (term, inputs) = self.function(value).ok()?;
        let (power, total) = match inputs[..] {
            [x, peak, total] if term == normalised_power() => (self.shifted(x, peak)?, total),
            [power, total] if term == Pointwise::fold([Binary::Divide]) => {
                (self.power(&Pointwise::default(), &[power])?, total)
            }
            _ => return None,
        };
        (self.total(total)? == power).then_some(power.x)
    }
}
