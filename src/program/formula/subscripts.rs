//! The elements and the statements of a formula whose subscripts are not all plain indices.

use rustc_hash::FxHashMap;

use super::addressing::{Affine, Axis};
use super::choices::Choice;
use super::draft::{Mark, Term, Whole, distinct, renaming};
use super::translate::Translator;
use super::typing::{Typed, promote};
use crate::error::Result;
use crate::program::Comparison;
use crate::spec::TensorDesc;
use crate::spec::formula::Bound;
use crate::syntax::formula::{Function, Kind, Name, Span, Statement, Subscript};
use crate::types::{DType, Mode, Modes, Reducer};

/// Unless loads pad it, an axis is stored with its margins if that makes it at most this many times as long. Each read of
/// it is then a window, so a convolution is a product and a stencil a sum of strided tensors.
const MOST_PADDING: i128 = 4;

/// For a tensor and an axis: the least and the greatest of its padded affine subscripts, if the axis gets margins.
pub(super) type Margins = FxHashMap<(Name, usize), [i64; 2]>;

/// A subscript whose positions only a run can check.
#[derive(Clone, Debug)]
pub(crate) struct Check {
    /// That of the positions. The greatest of them is found as an unsigned number of that width.
    pub dtype: DType,
    pub subscript: String,
    pub tensor: String,
    pub axis: usize,
    pub extent: usize,
}

pub(super) fn margins(bound: &Bound<'_>) -> Margins {
    let mut reaches: FxHashMap<(Name, usize), [i128; 2]> = FxHashMap::default();
    for (name, subscripts, ..) in bound.elements().filter(|element| element.2) {
        for (axis, subscript) in subscripts.iter().enumerate().filter(|(_, own)| own.gathered.is_empty()) {
            let [low, high] = bound.reach(subscript);
            let all = reaches.entry((name, axis)).or_insert([low, high]);
            *all = [all[0].min(low), all[1].max(high)];
        }
    }
    let pays = |&((name, axis), [low, high]): &((Name, usize), [i128; 2])| {
        let extent = bound.shape(name)[axis] as i128;
        (low < 0 || high >= extent) && high - low < MOST_PADDING * extent
    };
    reaches.into_iter().filter(pays).map(|(key, ends)| (key, ends.map(|end| end as i64))).collect()
}

fn affine_part(subscript: &Subscript) -> Affine {
    Affine { offset: subscript.offset, terms: subscript.terms.to_vec() }
}

impl Translator<'_> {
    /// The positions that a subscript gives along an axis of this extent.
    fn positions(&mut self, subscript: &Subscript, extent: usize) -> Result<usize> {
        let term = |&(element, by): &(usize, i64)| {
            let (Typed { term, dtype, .. }, syntax) = (self.values[element], self.bound.syntax);
            let reason = || format!("positions must be integers, but these are {dtype}");
            dtype
                .is_integer()
                .then_some((term, by))
                .ok_or_else(|| syntax.fault(&syntax.expressions[element].span, reason()))
        };
        let gathered = subscript.gathered.iter().map(term).collect::<Result<Vec<_>>>()?;
        Ok(self.draft.positions_along(extent, &affine_part(subscript), &gathered))
    }

    /// The positions along an axis of a tensor, which each run checks unless binding has.
    fn checked_positions(&mut self, subscript: &Subscript, name: Name, axis: usize) -> Result<usize> {
        let (syntax, extent) = (self.bound.syntax, self.bound.shape(name)[axis]);
        let positions = self.positions(subscript, extent)?;
        if subscript.gathered.is_empty() || self.bound.is_vacuous(subscript) {
            return Ok(positions);
        }
        let (unsigned, dtype) = self.draft.unsigned(positions);
        let term = self.draft.reduce(unsigned, &self.draft.modes(unsigned), Reducer::Max, dtype);
        if !self.checks.iter().any(|(greatest, check)| greatest.term == term && check.extent <= extent) {
            let (subscript, tensor) = (syntax.text[subscript.span.clone()].to_owned(), syntax.names[name].clone());
            let greatest = Whole { term, modes: Modes::new(), desc: TensorDesc::new(&[], dtype)?, argument: 0 };
            self.checks.push((greatest, Check { dtype: self.draft.dtype(positions), subscript, tensor, axis, extent }));
        }
        Ok(positions)
    }

    /// An element of the tensor `name`, which is `whole` with the modes `own`. If it is padded, it is 0 outside.
    pub(super) fn subscripted(
        &mut self,
        (name, whole, own): (Name, Typed, &[Mode]),
        subscripts: &[Subscript],
        is_padded: bool,
    ) -> Result<Typed> {
        let (mut padding, mut axes) = (Vec::new(), Vec::new());
        for (axis, (subscript, extent)) in subscripts.iter().zip(self.bound.shape(name)).enumerate() {
            let (mode, Subscript { offset, terms, gathered, .. }) = (self.draft.fresh(extent), subscript);
            let margins = self.margins.get(&(name, axis)).filter(|_| is_padded && gathered.is_empty());
            let margins = margins.filter(|_| !self.draft.choices.takes(Choice::PadsInLoads));
            let (first, second) = if let Some(&[low, high]) = margins {
                let wide = self.draft.fresh((high - low + 1) as usize);
                (Axis::affine(mode, low, [(wide, 1)]), Axis::affine(wide, offset - low, terms.to_vec()))
            } else if let Some(index) = subscript.as_index() {
                (Axis::plain(index), Axis::plain(index))
            } else if gathered.is_empty() {
                (Axis::plain(mode), Axis::affine(mode, *offset, terms.to_vec()))
            } else if is_padded {
                (Axis::plain(mode), Axis::computed(mode, self.positions(subscript, extent)?))
            } else {
                (Axis::plain(mode), Axis::computed(mode, self.checked_positions(subscript, name, axis)?))
            };
            padding.push(first);
            axes.push(second);
        }
        let (modes, draft): (Modes, _) = (padding.iter().map(|axis| axis.mode).collect(), &mut self.draft);
        Ok(whole.map(|term| {
            let renamed = draft.renamed(term, renaming(own, &modes));
            let padded = draft.gather(renamed, whole.dtype, padding.clone());
            let element = draft.gather(padded, whole.dtype, axes.clone());
            if whole.weak.is_some() { element } else { Term::Value(draft.tensor(element, whole.dtype)) }
        }))
    }

    /// `pad` of two earlier expressions.
    pub(super) fn padded(&mut self, element: usize, outside: usize, span: &Span) -> Result<Typed> {
        let (syntax, operands) = (self.bound.syntax, [self.values[element], self.values[outside]]);
        let is_zero = self.draft.known(operands[1].term).is_some_and(|value| value.is_zero());
        let Kind::Element(name, subscripts, _) = &syntax.expressions[element].kind else { return Ok(operands[0]) };
        if is_zero && promote(&operands) == operands[0].dtype {
            return Ok(operands[0]);
        }
        let mut inside = self.draft.literal(true);
        for (subscript, extent) in subscripts.iter().zip(self.bound.shape(*name)) {
            if !subscript.gathered.is_empty() || !self.draft.stays_inside(&affine_part(subscript), extent) {
                let positions = self.positions(subscript, extent)?;
                let (unsigned, dtype) = self.draft.unsigned(positions);
                let m = self.draft.math(dtype);
                let own = m.compare(Comparison::Less, unsigned, m.number(extent as u64));
                inside = if matches!(inside, Term::Value(_)) {
                    self.draft.math(DType::Bool).multiply(inside, own)
                } else {
                    own
                };
            }
        }
        let inside = Typed::strong(self.draft.tensor(inside, DType::Bool), DType::Bool);
        self.draft
            .call(Function::Where, &[inside, operands[0], operands[1]])
            .map_err(|reason| syntax.fault(span, reason))
    }

    /// The tensor that a statement sets, where `right` is its right side; and the modes of its axes.
    pub(super) fn scattered(&mut self, statement: &Statement, right: Typed) -> Result<(Typed, Modes)> {
        let mut axes = Vec::new();
        for (axis, &(index, _)) in statement.indices.iter().enumerate() {
            axes.push(match statement.scatter(axis) {
                Some(position) => {
                    let positions = self.checked_positions(position, statement.name, axis)?;
                    Axis::computed(self.draft.fresh(self.bound.extents[index]), positions)
                }
                None => Axis::plain(index),
            });
        }
        let modes: Modes = axes.iter().map(|axis| axis.mode).collect();
        if statement.scatters.is_empty() {
            return Ok((right, modes));
        }
        let mut entries = distinct(statement.scatters.iter().flat_map(|own| self.bound.syntax.indices_of(&own.1)));
        entries.retain(|index| !modes.contains(index));
        let dtype = super::reductions::widened(right.dtype);
        let sum = self.draft.scatter(right.within(dtype), dtype, &axes, &entries);
        let sum = self.draft.tensor(sum, dtype);
        Ok((Typed::strong(self.draft.convert(sum, dtype, Mark::None), dtype), modes))
    }
}
