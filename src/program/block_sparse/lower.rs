//! Walks the steps of an order, and gives each to the cheaper of the two kinds of table.

use super::builder::Builder;
use super::operands::Operands;
use super::pairing::Meeting;
use super::pattern::Uses;
use super::products;
use super::rates::Rates;
use super::stored::Stored;
use super::sums::{Sum, Value};
use super::table::{Kind, Problem, ProblemTable, TableProgram};
use crate::error::{Error, Result};
use crate::types::DType;

/// No machine holds a tensor with more elements than this, and offsets into a smaller one cannot overflow.
const MOST_ELEMENTS: f64 = (usize::MAX >> 8) as f64;

/// Adds the table that clears the result's whole buffer.
fn clear(target: &Stored, elements: usize, builder: &mut Builder<'_>) -> Result<()> {
    let mut table = ProblemTable::new(Kind::Sums, builder.temporary(), None, target.place);
    let whole = Problem { extents: [elements, 1, 1, 1], strides: [1, 0, 0, 0], ..Problem::default() };
    table.problems.extend((elements > 0).then_some(whole));
    builder.push(table)
}

/// The tables that contract `operands` in the order of `pairs`, and by mode the elements of the temporaries that have it.
///
/// `slice` numbers the slices of a contraction that has several. The first clears the result, and each adds to it.
pub(crate) fn lower(
    operands: &Operands,
    pairs: &[[usize; 2]],
    slice: Option<usize>,
    (rates, dtype): (&Rates, DType),
) -> Result<(TableProgram, Vec<f64>)> {
    let Operands { sections, tensors, arguments, has_gaps } = operands;
    let (inputs, target, elements) =
        (&tensors[..tensors.len() - 1], &tensors[tensors.len() - 1], arguments[tensors.len() - 1]);
    let mut builder = Builder::new(sections, rates, dtype);
    if slice.map_or(*has_gaps, |number| number == 0) {
        clear(target, elements, &mut builder)?;
    }
    let mut uses = Uses::new(sections.len(), tensors.iter().map(|tensor| &tensor.pattern.modes));
    // A mode that one input alone has is summed first.
    let value = |input: &Stored| match input.pattern.modes.iter().all(|&mode| uses.of(mode) > 1) {
        true => Value::Stored(input.clone()),
        false => Value::Deferred(Box::new(Sum::reduction(input.clone(), |mode| uses.of(mode) > 1))),
    };
    let mut values: Vec<Option<Value>> = inputs.iter().map(value).map(Some).collect();
    for (at, pair) in pairs.iter().enumerate() {
        let [Some(x), Some(y)] = pair.map(|id| values[id].take()) else {
            unreachable!("an order uses each tensor once")
        };
        let patterns = [&**x.pattern(), &**y.pattern()];
        patterns.iter().for_each(|pattern| uses.remove(&pattern.modes));
        let meeting = Meeting::new(patterns, |mode| uses.of(mode) > 0, sections);
        let [sums, products] = rates.prices(&meeting, 0.0);
        let pairing = meeting.pair(patterns, sums <= products)?;
        if pairing.result.elements(sections) > MOST_ELEMENTS {
            return Err(Error::descriptor("a step's result would be too large to address"));
        }
        uses.add(&pairing.result.modes);
        values.push(if sums <= products {
            let (factors, large) = ([x.stored(&mut builder)?, y.stored(&mut builder)?], meeting.elements);
            Some(Value::Deferred(Box::new(Sum::product(factors, usize::from(large[1] > large[0]), pairing))))
        } else {
            let target = (at + 1 == pairs.len()).then_some((target, slice.is_some()));
            products::multiply([x, y], (&meeting, pairing), target, &mut builder)?.map(Value::Stored)
        });
    }
    if let Some(Some(result)) = values.pop() {
        result.write(target, slice.is_some(), &mut builder)?;
    }
    Ok(builder.finish(arguments))
}
