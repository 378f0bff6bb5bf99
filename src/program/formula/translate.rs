//! A bound formula as a draft, statement by statement. The mode of an index is the number of its name.

use super::draft::{Draft, Source, Term, Whole, renaming};
use super::subscripts::{self, Check, Margins};
use super::typing::{CARRIERS, EXACT, Typed, Weak, is_inexact};
use crate::error::{Error, Result};
use crate::spec::TensorDesc;
use crate::spec::formula::{Bound, Derivative, Given};
use crate::syntax::formula::{Expression, Kind, Name, Role, Span, Subscript};
use crate::types::{DType, Mode, Modes};

pub(super) struct Translator<'a> {
    pub bound: &'a Bound<'a>,
    pub draft: Draft,
    /// The run's tensors, each with modes of its own.
    tensors: Vec<Whole>,
    /// By expression.
    pub values: Vec<Typed>,
    /// By statement: the tensor that it sets, and the modes of that tensor's axes.
    statements: Vec<(Typed, Modes)>,
    pub margins: Margins,
    /// Each with its greatest position.
    pub checks: Vec<(Whole, Check)>,
}

impl Draft {
    /// One node for each operation of the formula and of its gradients.
    ///
    /// # Errors
    /// If a dtype does not suit an operation, an empty range has no value, or a result is too large to address.
    pub fn new<'a>(bound: &'a Bound<'a>, choices: super::Choices) -> Result<Draft> {
        let mut translator = Translator::new(bound);
        translator.draft.choices = choices;
        for statement in &bound.syntax.statements {
            translator.draft.statements = vec![bound.syntax.names[statement.name].as_str().into()];
            for expression in &bound.syntax.expressions[statement.expressions.clone()] {
                let value = translator.expression(expression)?;
                translator.values.push(value);
            }
            let tensor = translator.scattered(statement, translator.values[statement.expressions.end - 1])?;
            translator.statements.push(tensor);
        }
        translator.draft.results = bound.results.iter().map(|&name| translator.result(name)).collect::<Result<_>>()?;
        bound.derivatives.iter().try_for_each(|derivative| translator.differentiate(derivative))?;
        let Translator { mut draft, checks, .. } = translator;
        draft.numbers.non_finite();
        draft.results.iter_mut().zip(bound.tensors.len()..).for_each(|(result, index)| result.argument = index);
        for (greatest, check) in checks {
            draft.results.push(greatest);
            draft.checks.push(check);
        }
        Ok(draft)
    }
}

impl<'a> Translator<'a> {
    fn new(bound: &'a Bound<'a>) -> Translator<'a> {
        let mut draft = Draft::default();
        (draft.graph.extents, draft.precision) = (bound.extents.clone(), bound.precision);
        let kind = |given: &Option<Given>| if let Some(Given::Number(_, dtype)) = *given { Some(dtype) } else { None };
        draft.numbers.given = bound.given.iter().filter_map(kind).collect();
        let results = bound.derivatives.last().map_or(bound.results.len(), |last| last.operands.len());
        draft.sources = vec![Source::Given; bound.tensors.len() + results];
        let mut tensors = Vec::new();
        for (index, (_, desc)) in bound.tensors.iter().enumerate() {
            let modes: Modes = desc.shape().iter().map(|&extent| draft.fresh(extent)).collect();
            let value = draft.argument(index, desc.dtype(), modes.iter().copied().zip(desc.strides().iter().copied()));
            draft.conjugated.extend(desc.is_conjugated().then_some(value));
            tensors.push(Whole { term: Term::Value(value), modes, desc: desc.clone(), argument: index });
        }
        let (values, statements, checks) = Default::default();
        Translator { bound, draft, tensors, values, statements, margins: subscripts::margins(bound), checks }
    }

    fn expression(&mut self, Expression { kind, span }: &'a Expression) -> Result<Typed> {
        let typed = match kind {
            Kind::Number(value, dtype) => {
                let term = self.draft.literal(*value);
                Ok(Typed::number(&self.draft, term, *dtype))
            }
            Kind::Name(index) if self.bound.syntax.roles[*index] == Role::Index => Ok(self.position(*index)),
            Kind::Name(name) => Ok(self.element(*name, &[], false, span)?),
            Kind::Element(name, subscripts, is_padded) => Ok(self.element(*name, subscripts, *is_padded, span)?),
            Kind::Pad(element, outside) => Ok(self.padded(*element, *outside, span)?),
            Kind::Call(function, operands) => {
                let operands: Vec<Typed> = operands.iter().map(|&operand| self.values[operand]).collect();
                self.draft.call(*function, &operands)
            }
            Kind::Reduce(reduction, indices, inner) => {
                let modes: Modes = indices.iter().map(|index| index.0).collect();
                self.draft.reduction(*reduction, &modes, self.values[*inner])?
            }
        };
        typed.map_err(|reason| self.bound.syntax.fault(span, reason))
    }

    fn position(&mut self, mode: Mode) -> Typed {
        let (term, bound) = (self.draft.position(mode, DType::I64), self.bound.extents[mode] as f64);
        let carried = [0, 1].map(|at| if bound <= EXACT[at] { self.draft.position(mode, CARRIERS[at]) } else { term });
        Typed { term, dtype: DType::I64, weak: Some(Weak { has_index: true, carried, bound }) }
    }

    /// The value of a statement, and the modes of its axes.
    fn statement(&self, name: Name) -> Option<(Typed, Modes)> {
        let Role::Set(number) = self.bound.syntax.roles[name] else { return None };
        Some(self.statements[number].clone())
    }

    fn element(&mut self, name: Name, subscripts: &[Subscript], is_padded: bool, span: &Span) -> Result<Typed> {
        let (whole, own) = match self.bound.given[name] {
            Some(Given::Number(index, dtype)) => return Ok(Typed::number(&self.draft, Term::Number(index), dtype)),
            Some(Given::Tensor(tensor)) => {
                let Whole { term, modes, desc, .. } = &self.tensors[tensor];
                (Typed { term: *term, dtype: desc.dtype(), weak: None }, modes.clone())
            }
            None => self.statement(name).ok_or_else(|| self.bound.syntax.fault(span, "this is no tensor"))?,
        };
        match subscripts.iter().map(Subscript::as_index).collect::<Option<Modes>>() {
            Some(indices) => Ok(whole.map(|term| self.draft.renamed(term, renaming(&own, &indices)))),
            None => self.subscripted((name, whole, &own), subscripts, is_padded),
        }
    }

    fn result(&self, name: Name) -> Result<Whole> {
        let (value, modes) = self.statement(name).ok_or_else(|| Error::descriptor("a result is no statement"))?;
        Ok(Whole { term: value.term, modes, desc: TensorDesc::new(&self.bound.shape(name), value.dtype)?, argument: 0 })
    }

    /// Replaces the results by gradients.
    fn differentiate(&mut self, Derivative { cotangents, operands }: &Derivative) -> Result<()> {
        let find = |word: &String| self.bound.tensors.iter().position(|tensor| tensor.0 == *word);
        let mut seeds = Vec::new();
        for (result, word) in std::mem::take(&mut self.draft.results).into_iter().zip(cotangents) {
            let Some(operand) = find(word) else { continue };
            let Whole { term, modes, desc, .. } = &self.tensors[operand];
            if (desc.shape(), desc.dtype()) != (result.desc.shape(), result.desc.dtype()) {
                return Err(Error::descriptor(format!(
                    "cotangent {word} is {desc}, but its result is {}",
                    result.desc
                )));
            }
            let cotangent = self.draft.renamed(*term, renaming(modes, &result.modes));
            seeds.extend((!desc.is_empty()).then_some((result, cotangent)));
        }
        let mut wanted = Vec::new();
        for word in operands {
            let no_tensor =
                || Error::descriptor(format!("a gradient is wanted for {word:?}, which is not a given tensor"));
            let tensor = find(word).ok_or_else(no_tensor)?;
            let dtype = self.tensors[tensor].desc.dtype();
            if !is_inexact(dtype) {
                return Err(Error::UnsupportedDType { dtype, reason: format!("{word} has no gradient") });
            }
            wanted.push(self.tensors[tensor].clone());
        }
        let gradients = self.draft.differentiate(&seeds, &wanted);
        let result = |(operand, term): (Whole, Term)| {
            Ok(Whole { term, desc: TensorDesc::new(operand.desc.shape(), operand.desc.dtype())?, ..operand })
        };
        self.draft.results = wanted.into_iter().zip(gradients).map(result).collect::<Result<_>>()?;
        Ok(())
    }
}
