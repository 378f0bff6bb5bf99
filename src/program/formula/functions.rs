//! A formula's elementwise operators and functions: their dtypes, and the operations that they are made of.

use smallvec::SmallVec;

use super::draft::{Draft, Mark, Term};
use super::typing::{CARRIERS, EXACT, Typed, Weak, holds, is_inexact, promote};
use crate::program::Comparison;
use crate::spec::inexact;
use crate::syntax::formula::Function;
use crate::types::{Binary, DType, Scalar, Unary};

/// The comparison, and whether it takes its operands in reverse.
fn comparison(function: Function) -> Option<(Comparison, bool)> {
    Some(match function {
        Function::Less => (Comparison::Less, false),
        Function::LessOrEqual => (Comparison::LessOrEqual, false),
        Function::Equal => (Comparison::Equal, false),
        Function::NotEqual => (Comparison::NotEqual, false),
        Function::GreaterOrEqual => (Comparison::LessOrEqual, true),
        Function::Greater => (Comparison::Less, true),
        _ => return None,
    })
}

/// No magnitude of the function's integer value is greater.
fn bound(draft: &Draft, function: Function, operands: &[Typed]) -> f64 {
    let bounds = operands.iter().map(Typed::bound);
    match function {
        Function::Binary(Binary::Add | Binary::Subtract) => bounds.sum(),
        Function::Binary(Binary::Multiply) => bounds.map(|bound| bound.max(1.0)).product(),
        Function::Power if draft.known(operands[1].term).is_some() => operands[0].bound().powf(operands[1].bound()),
        Function::Power => f64::INFINITY,
        _ => bounds.fold(0.0, f64::max),
    }
}

impl Draft {
    /// The function's value, or else why its operands' dtypes do not suit it.
    pub(super) fn call(&mut self, function: Function, operands: &[Typed]) -> Result<Typed, String> {
        let first = operands[0];
        match function {
            Function::Cast(dtype) => return self.cast(first, dtype),
            Function::Unary(Unary::Identity) => return Ok(first),
            Function::Real | Function::Unary(Unary::Conjugate) if !first.dtype.is_complex() => return Ok(first),
            Function::Unary(Unary::Abs) if first.dtype == DType::Bool => return Ok(first),
            Function::Where if first.dtype != DType::Bool => {
                let condition = self.truth(first)?;
                return self.call(function, &[condition, operands[1], operands[2]]);
            }
            _ => {}
        }
        let arithmetic = self.arithmetic(function, operands)?;
        for operand in operands.iter().filter(|operand| operand.is_plain_integer() && arithmetic.is_integer()) {
            if let (Term::Number(index), None) = (operand.term, self.known(operand.term)) {
                self.numbers.narrow(index, arithmetic);
            }
        }
        let dtype = match function {
            Function::Real | Function::Imag | Function::Unary(Unary::Abs) => arithmetic.real(),
            _ if comparison(function).is_some() => DType::Bool,
            _ => arithmetic,
        };
        let emit = |draft: &mut Draft, within: DType, pick: &dyn Fn(&Typed) -> Term| {
            draft.emit(function, &operands.iter().map(pick).collect::<SmallVec<[Term; 3]>>(), within)
        };
        if operands.iter().any(|operand| operand.weak.is_none()) {
            let term = emit(self, arithmetic, &|operand| operand.within(arithmetic));
            return Ok(Typed::strong(self.tensor(term, dtype), dtype));
        }
        let term = emit(self, arithmetic, &|operand| operand.within(arithmetic));
        let has_index = operands.iter().any(|operand| operand.weak.is_some_and(|weak| weak.has_index));
        if !has_index {
            return Ok(Typed::number(self, term, dtype));
        }
        let bound = match dtype {
            DType::Bool => 1.0,
            _ if dtype.is_integer() => bound(self, function, operands),
            _ => f64::INFINITY,
        };
        let carried = [0, 1].map(|at| {
            let carrier = CARRIERS[at];
            // Positions are compared exactly, in whichever float.
            let is_exact = |operand: &Typed| match self.known(operand.term).map(Scalar::parts) {
                Some((value, 0.0)) if operand.dtype.is_float() => at == 1 || f64::from(value as f32) == value,
                _ => operand.bound() <= EXACT[at],
            };
            let within = match dtype {
                _ if arithmetic.is_complex() && dtype != DType::Bool => DType::promote([carrier, DType::C64]),
                _ if dtype.is_float() => carrier,
                _ if bound > EXACT[at] || !operands.iter().all(is_exact) => return term,
                _ if arithmetic == DType::Bool => arithmetic,
                _ => carrier,
            };
            emit(self, within, &|operand| operand.within(carrier))
        });
        Ok(Typed { term, dtype, weak: Some(Weak { has_index, carried, bound }) })
    }

    /// The dtype to which the function's operands are converted.
    fn arithmetic(&self, function: Function, operands: &[Typed]) -> Result<DType, String> {
        let operands = &operands[usize::from(function == Function::Where)..];
        let common = promote(operands);
        let is_strange = |operand: &&Typed| {
            common.is_integer()
                && operand.is_plain_integer()
                && self.known(operand.term).is_none_or(|n| !holds(common, n))
        };
        let mut strangers = operands.iter().filter(is_strange);
        let dtype = match function {
            Function::And | Function::Or | Function::Not if common != DType::Bool => {
                return Err(format!("this takes bools, not {common}; write comparisons in parentheses beside it"));
            }
            Function::Unary(Unary::Negate) | Function::Binary(Binary::Subtract) if common == DType::Bool => {
                return Err("bools have no minus; use `~` or `!=`, or cast them".into());
            }
            _ if comparison(function).is_some() && common == DType::Bool => DType::I32,
            _ if comparison(function).is_some() && strangers.next().is_some() => DType::promote([common, DType::I64]),
            Function::Binary(Binary::Divide) if !is_inexact(common) => DType::F64,
            Function::Power if common == DType::Bool => DType::I8,
            Function::Unary(Unary::Relu) if common == DType::Bool => DType::I64,
            Function::Unary(Unary::Negate | Unary::Abs | Unary::Relu) => common,
            Function::Unary(_) | Function::Rsqrt | Function::Erf | Function::Silu | Function::Gelu => {
                if operands[0].weak.is_some() { DType::promote([common, DType::F64]) } else { inexact(common) }
            }
            _ => common,
        };
        let orders = matches!(comparison(function), Some((Comparison::Less | Comparison::LessOrEqual, _)))
            || matches!(function, Function::Binary(Binary::Min | Binary::Max) | Function::Unary(Unary::Relu));
        if dtype.is_complex() && (orders || matches!(function, Function::Erf | Function::Gelu)) {
            return Err(format!("this takes real numbers, not {dtype}"));
        }
        let exponent = operands.get(1).and_then(|exponent| self.known(exponent.term));
        if function == Function::Power && dtype.is_integer() && exponent.is_some_and(|value| value.parts().0 < 0.0) {
            return Err("an integer has no negative power; make the base or the exponent a float".into());
        }
        match strangers.find_map(|operand| self.known(operand.term)) {
            Some(value) if dtype == common => Err(format!("{} does not fit {dtype}", value.wrapped() as i64)),
            _ => Ok(dtype),
        }
    }

    /// The function in the arithmetic of `dtype`.
    fn emit(&mut self, function: Function, terms: &[Term], dtype: DType) -> Term {
        let (x, y, m) = (terms[0], terms[terms.len() - 1], self.math(dtype));
        let value = match function {
            Function::Unary(unary) => m.unary(unary, x),
            Function::Binary(binary) => m.binary(binary, x, y),
            Function::Power => m.power(x, y),
            Function::And => m.multiply(x, y),
            Function::Or => m.add(x, y),
            Function::Not => m.subtract(m.number(1), x),
            Function::Where => m.select(x, terms[1], y),
            Function::Rsqrt => m.unary(Unary::Reciprocal, m.unary(Unary::Sqrt, x)),
            Function::Erf => m.erf(x),
            Function::Silu => m.multiply(x, m.unary(Unary::Sigmoid, x)),
            Function::Gelu => {
                let erf = m.erf(m.multiply(x, m.number(std::f64::consts::FRAC_1_SQRT_2)));
                m.multiply(m.multiply(m.add(erf, m.number(1)), m.number(0.5)), x)
            }
            Function::Imag if dtype.is_complex() => m.multiply(x, m.number(Scalar::complex(0.0, -1.0))),
            Function::Imag => m.number(0),
            _ => match comparison(function) {
                Some((comparison, false)) => m.compare(comparison, x, y),
                Some((comparison, true)) => m.compare(comparison, y, x),
                None => x,
            },
        };
        if dtype.is_complex() && matches!(function, Function::Real | Function::Imag | Function::Unary(Unary::Abs)) {
            let complex = self.tensor(value, dtype);
            return Term::Value(self.convert(complex, dtype.real(), Mark::None));
        }
        value
    }

    /// Whether `x` is not zero.
    fn truth(&mut self, x: Typed) -> Result<Typed, String> {
        let zero = self.literal(0);
        let zero = Typed::number(self, zero, DType::I64);
        self.call(Function::NotEqual, &[x, zero])
    }

    fn cast(&mut self, x: Typed, dtype: DType) -> Result<Typed, String> {
        let x = match dtype {
            DType::Bool if x.dtype != dtype => self.truth(x)?,
            _ if dtype.is_complex() => x,
            _ => self.call(Function::Real, &[x])?,
        };
        // A scalar reaches a kernel in the kernel's dtype, and must not lose a fraction on the way.
        let keeps_value = is_inexact(dtype) || !is_inexact(x.dtype);
        let value = self.tensor(x.within(dtype), if keeps_value { dtype.accumulator() } else { x.dtype });
        let is_stored = self.dtype(value) == dtype && self.writer(value).is_none();
        let is_exact = x.dtype.is_byte() && dtype.size() == 2;
        let mark = if dtype != dtype.accumulator() && !is_stored && !is_exact { Mark::Cast } else { Mark::None };
        Ok(Typed::strong(self.convert(value, dtype, mark), dtype))
    }
}
