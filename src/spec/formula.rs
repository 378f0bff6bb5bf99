//! A formula bound to descriptors: every operand known, every extent found, every affine subscript inside its axis.

use std::sync::Arc;

use super::TensorDesc;
use crate::error::{Error, Result};
use crate::syntax::formula::{Formula, Kind, Name, Role, Span, Subscript};
use crate::types::{DType, Precision};

/// A formula and the user's choices about what it computes. Names are not checked yet.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub syntax: Arc<Formula>,
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Settings {
    pub extents: Vec<(String, usize)>,
    pub outputs: Option<Vec<String>>,
    /// The numbers whose kind was declared.
    pub numbers: Vec<(String, DType)>,
    pub precision: Precision,
    /// The results are differentiated once for each of these lists of operands.
    pub gradients: Vec<Vec<String>>,
}

/// The names of one differentiation.
#[derive(Clone, Debug)]
pub(crate) struct Derivative {
    /// One for each result so far.
    pub cotangents: Vec<String>,
    /// The operands whose gradients become the results.
    pub operands: Vec<String>,
}

/// What a run is given for an operand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Given {
    /// An index into [`Bound::tensors`].
    Tensor(usize),
    /// An index into the run's numbers, and bool, i64, f64 or c128.
    Number(usize, DType),
}

/// A valid formula, but for its dtypes.
pub(crate) struct Bound<'a> {
    pub syntax: &'a Formula,
    pub tensors: &'a [(String, TensorDesc)],
    /// By name, for the operands.
    pub given: Vec<Option<Given>>,
    /// By name, for the indices.
    pub extents: Vec<usize>,
    pub results: Vec<Name>,
    pub derivatives: Vec<Derivative>,
    pub precision: Precision,
}

impl Request {
    /// The names of the results before any differentiation.
    fn outputs(&self) -> Vec<String> {
        let unread = || self.syntax.unread().into_iter().map(|name| self.syntax.names[name].clone()).collect();
        self.settings.outputs.clone().unwrap_or_else(unread)
    }

    /// The names of the operands, of each differentiation, and of the results. A cotangent has the name of its result and
    /// a gradient that of its operand, with as many primes as make it new.
    pub fn names(&self) -> (Vec<String>, Vec<Derivative>, Vec<String>) {
        let mut operands: Vec<String> = self.syntax.operands().map(|it| self.syntax.names[it.0].clone()).collect();
        let (mut results, mut derivatives) = (self.outputs(), Vec::new());
        for wanted in &self.settings.gradients {
            let first = operands.len();
            for mut name in results {
                name.push('\'');
                while operands.contains(&name) {
                    name.push('\'');
                }
                operands.push(name);
            }
            derivatives.push(Derivative { cotangents: operands[first..].to_vec(), operands: wanted.clone() });
            results = wanted.iter().map(|name| format!("{name}'")).collect();
        }
        (operands, derivatives, results)
    }

    /// Checks the names in the settings, and returns the statements that are results.
    pub fn check(&self) -> Result<Vec<Name>> {
        let role = |word: &str| self.syntax.find(word).map(|name| (name, self.syntax.roles[name]));
        let fault = |word: &str, what: &str| Error::descriptor(format!("the formula has no {what} named {word:?}"));
        for (word, _) in &self.settings.extents {
            role(word).filter(|it| it.1 == Role::Index).ok_or_else(|| fault(word, "index"))?;
        }
        for (word, _) in &self.settings.numbers {
            match role(word) {
                Some((_, Role::Operand(0))) => {}
                Some((_, Role::Operand(_))) => {
                    return Err(Error::descriptor(format!("operand {word} has subscripts, so it cannot be a number")));
                }
                _ => return Err(fault(word, "operand")),
            }
        }
        let result = |word: &String| match role(word) {
            Some((name, Role::Set(_))) => Ok(name),
            _ => Err(fault(word, "statement")),
        };
        self.outputs().iter().map(result).collect()
    }

    /// An operand without axes that is not among `tensors` is a number, and a cotangent that is not among them is zero.
    pub fn bind<'a>(&'a self, tensors: &'a [(String, TensorDesc)]) -> Result<Bound<'a>> {
        let (syntax, results, (operands, derivatives, _)) = (&*self.syntax, self.check()?, self.names());
        for (at, (word, _)) in tensors.iter().enumerate() {
            if !operands.contains(word) {
                let known = operands.join(", ");
                return Err(Error::descriptor(format!("the formula has no operand named {word:?}; it has: {known}")));
            }
            if tensors[..at].iter().any(|earlier| earlier.0 == *word) {
                return Err(Error::descriptor(format!("operand {word} is given twice")));
            }
        }
        let (mut given, mut numbers) = (vec![None; syntax.names.len()], 0..);
        for (name, rank) in syntax.operands() {
            let word = &syntax.names[name];
            given[name] = Some(match tensors.iter().position(|tensor| tensor.0 == *word) {
                Some(at) => Given::Tensor(at),
                None if rank > 0 => return Err(Error::descriptor(format!("no tensor is given for operand {word}"))),
                None => {
                    let declared = self.settings.numbers.iter().rfind(|number| number.0 == *word);
                    Given::Number(numbers.next().unwrap_or(0), declared.map_or(DType::F64, |number| weak(number.1)))
                }
            });
        }
        let precision = self.settings.precision;
        let mut bound = Bound { syntax, tensors, given, extents: Vec::new(), results, derivatives, precision };
        bound.extents = bound.find_extents(&self.settings.extents)?;
        bound.check_ranges()?;
        Ok(bound)
    }
}

/// The dtype that a number of this kind has on its own.
fn weak(dtype: DType) -> DType {
    match dtype {
        DType::Bool => dtype,
        _ if dtype.is_integer() => DType::I64,
        _ if dtype.is_float() => DType::F64,
        _ => DType::C128,
    }
}

impl Bound<'_> {
    /// Each element that the formula reads: its tensor, its subscripts, whether it is padded, and where it stands.
    pub fn elements(&self) -> impl Iterator<Item = (Name, &[Subscript], bool, &Span)> {
        self.syntax.expressions.iter().filter_map(|expression| match &expression.kind {
            Kind::Element(name, subscripts, is_padded) => Some((*name, &subscripts[..], *is_padded, &expression.span)),
            Kind::Name(name) => Some((*name, &[][..], false, &expression.span)),
            _ => None,
        })
    }

    /// The names of the run's numbers.
    pub fn numbers(&self) -> Vec<String> {
        let numbers = self.given.iter().zip(&self.syntax.names).filter(|it| matches!(it.0, Some(Given::Number(..))));
        numbers.map(|(_, name)| name.clone()).collect()
    }

    fn desc(&self, name: Name) -> Option<&TensorDesc> {
        if let Some(Given::Tensor(at)) = self.given[name] { Some(&self.tensors[at].1) } else { None }
    }

    /// The extents of the axes of a tensor.
    pub fn shape(&self, name: Name) -> Vec<usize> {
        match self.syntax.roles[name] {
            Role::Set(statement) => {
                self.syntax.statements[statement].indices.iter().map(|it| self.extents[it.0]).collect()
            }
            _ => self.desc(name).map_or(Vec::new(), |desc| desc.shape().to_vec()),
        }
    }

    fn find_extents(&self, stated: &[(String, usize)]) -> Result<Vec<usize>> {
        let Formula { names, roles, statements, expressions, .. } = self.syntax;
        // Each extent, and the tensor that gave it.
        let mut known: Vec<Option<(usize, &str)>> = vec![None; names.len()];
        for (word, extent) in stated {
            self.syntax.find(word).into_iter().for_each(|index| known[index] = Some((*extent, "the given extents")));
        }
        // An index that subscripts a statement's tensor has the extent of that statement's own index.
        let mut links = Vec::new();
        for (name, subscripts, _, span) in self.elements() {
            let (word, shape) = (&names[name], self.desc(name).map(TensorDesc::shape));
            if let Some(shape) = shape.filter(|shape| shape.len() != subscripts.len()) {
                let reason = format!("{word} has shape {shape:?}, but {} subscripts", subscripts.len());
                return Err(self.syntax.fault(span, reason));
            }
            for (axis, subscript) in subscripts.iter().enumerate() {
                match (subscript.as_index(), shape, roles[name]) {
                    (Some(index), Some(shape), _) => match *known[index].get_or_insert((shape[axis], word)) {
                        (extent, _) if extent == shape[axis] => {}
                        first => return Err(self.conflict(index, first, (shape[axis], word), &subscript.span)),
                    },
                    (Some(index), _, Role::Set(at)) => {
                        links.push((index, statements[at].indices[axis].0, word, subscript))
                    }
                    _ => {}
                }
            }
        }
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for &(index, own, word, subscript) in &links {
                match (known[index], known[own]) {
                    (Some(first), Some((extent, _))) if first.0 != extent => {
                        return Err(self.conflict(index, first, (extent, word), &subscript.span));
                    }
                    (None, Some((extent, _))) => (known[index], has_changed) = (Some((extent, word.as_str())), true),
                    (Some(first), None) => (known[own], has_changed) = (Some(first), true),
                    _ => {}
                }
            }
        }
        let reduced = expressions.iter().flat_map(|expression| match &expression.kind {
            Kind::Reduce(_, indices, _) => &indices[..],
            _ => &[],
        });
        let scatters = statements.iter().flat_map(|statement| &statement.scatters);
        let scattered = scatters.flat_map(|(_, position)| position.terms.iter().map(|term| (&term.0, &position.span)));
        let left = statements.iter().flat_map(|statement| &statement.indices);
        let mut declared = left.chain(reduced).map(|(index, span)| (index, span)).chain(scattered);
        if let Some((index, span)) = declared.find(|(index, _)| known[**index].is_none()) {
            let reason = format!("index {} subscripts no axis alone, so its extent must be given", names[*index]);
            return Err(self.syntax.fault(span, reason));
        }
        let extents: Vec<usize> = known.into_iter().map(|known| known.map_or(1, |known| known.0)).collect();
        TensorDesc::new(&[extents.iter().copied().max().unwrap_or(1)], DType::I64)?;
        Ok(extents)
    }

    fn conflict(&self, index: Name, first: (usize, &str), second: (usize, &str), span: &Span) -> Error {
        let word = &self.syntax.names[index];
        let reason = format!("index {word} has extent {} in {} but {} in {}", first.0, first.1, second.0, second.1);
        self.syntax.fault(span, reason)
    }

    /// The least and the greatest value of a subscript's affine part. An empty range counts as one of extent 1.
    pub fn reach(&self, subscript: &Subscript) -> [i128; 2] {
        let reach = |&(index, by): &(Name, i64)| i128::from(by) * self.extents[index].saturating_sub(1) as i128;
        [i128::min, i128::max].map(|side| {
            subscript
                .terms
                .iter()
                .map(reach)
                .fold(subscript.offset.into(), |sum: i128, by| sum.saturating_add(side(by, 0)))
        })
    }

    /// Whether a subscript has no value at all, as one of its indices has an empty range.
    pub fn is_vacuous(&self, subscript: &Subscript) -> bool {
        self.syntax.indices_of(subscript).iter().any(|&index| self.extents[index] == 0)
    }

    /// Checks that no affine subscript leaves its axis, unless it is padded.
    fn check_ranges(&self) -> Result<()> {
        /// Sums and differences of a few positions within this fit 64 bits.
        const FARTHEST: i128 = 1 << 61;
        let check = |name: Name, subscript: &Subscript, extent: usize, is_padded: bool| {
            let [low, high] = self.reach(subscript);
            let is_held = !is_padded && subscript.gathered.is_empty() && !self.is_vacuous(subscript);
            let reason = if is_held && (low < 0 || high >= extent as i128) {
                format!(
                    "this runs from {low} to {high}, but the axis of {} has extent {extent}",
                    self.syntax.names[name]
                )
            } else if low < -FARTHEST || high > FARTHEST {
                format!("this runs from {low} to {high}, which is beyond any axis")
            } else {
                return Ok(());
            };
            Err(self.syntax.fault(&subscript.span, reason))
        };
        for (name, subscripts, is_padded, _) in self.elements() {
            subscripts
                .iter()
                .zip(self.shape(name))
                .try_for_each(|(own, extent)| check(name, own, extent, is_padded))?;
        }
        for statement in &self.syntax.statements {
            for (axis, position) in &statement.scatters {
                check(statement.name, position, self.extents[statement.indices[*axis].0], false)?;
            }
        }
        Ok(())
    }
}
