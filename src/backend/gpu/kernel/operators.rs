//! A step's operators on elements: unary and binary ones, reducers, the prologue and the epilogue.

use super::{Builder, Expr, Op, Ty, Value};
use crate::backend::gpu::launch::Parameter;
use crate::program::{self, Arg, Input, Pointwise, Step};
use crate::types::{Binary, DType, Reducer, Unary};

/// Whether consecutive terms of a floating-point sum may have a factor in common. Shader compilers turn `a·b + a·c` into
/// `a·(b + c)` where they see both terms at once, which rounds differently.
fn may_share_a_factor(step: &Step) -> bool {
    let varies = |input: &Input| {
        input.prologue.scalars().next().is_none()
            && input.access.strides.iter().skip(step.kept).all(|&stride| stride != 0)
    };
    step.compute.real().is_float() && !(step.term.scalars().next().is_none() && step.inputs.iter().all(varies))
}

impl Builder {
    /// A floating-point constant that the launch passes, so that no compiler folds it away.
    fn hidden(&self, ty: Ty, value: f32) -> Expr<'_> {
        let bits = if ty == Ty::F64 { f64::from(value).to_bits() } else { value.to_bits().into() };
        self.parameter(ty, Parameter::Constant(bits))
    }

    /// A finished reduction. Padding a sum with zeros turns -0 into +0, so every floating-point sum is made to do so.
    pub fn settled<'b>(&'b self, step: &Step, reduced: Value<'b>) -> Value<'b> {
        let is_sum = step.reducer == Reducer::Sum && step.kept < step.extents.len() && step.compute.real().is_float();
        if is_sum { reduced.map(|part| part + self.hidden(part.ty, 0.0)) } else { reduced }
    }

    /// The value that merging leaves unchanged, with which kernels start and pad.
    pub fn identity(&self, reducer: Reducer, dtype: DType) -> Value<'_> {
        let bits = 8 * dtype.size();
        let lowest = if dtype.is_signed_integer() { -1i64 << (bits - 1) } else { 0 };
        let infinity = |sign: f64| Value::from_part(dtype, self.float(Ty::lane(dtype), sign * f64::INFINITY));
        match (reducer, dtype.real().is_float()) {
            (Reducer::Select { .. }, _) => self.identity(reducer.leading(), dtype),
            (Reducer::Sum, _) => self.value(dtype, 0),
            (Reducer::Product, _) => self.value(dtype, 1),
            (Reducer::Min, true) => infinity(1.0),
            (Reducer::Min, false) => self.value(dtype, !lowest),
            (Reducer::Max | Reducer::LogSumExp, true) => infinity(-1.0),
            (Reducer::Max | Reducer::LogSumExp, false) => self.value(dtype, lowest),
        }
    }

    /// `expression` on `operands`, plus `total` if there is one. A product that is then added is a multiply-add.
    pub fn evaluate<'b>(
        &'b self,
        expression: &Pointwise,
        operands: &[Value<'b>],
        dtype: DType,
        total: Option<Value<'b>>,
    ) -> Value<'b> {
        /// A product waits for its reader, which may fuse it.
        #[derive(Clone, Copy)]
        enum Lazy<'b> {
            Ready(Value<'b>),
            Product(Value<'b>, Value<'b>),
        }
        let force = |lazy: Lazy<'b>| match lazy {
            Lazy::Ready(value) => value,
            Lazy::Product(a, b) => a.binary(Binary::Multiply, b),
        };
        let add = |left: Lazy<'b>, right: Value<'b>| match left {
            Lazy::Ready(value) => value.binary(Binary::Add, right),
            Lazy::Product(a, b) => a.mul_add(b, right),
        };
        let get = |results: &[Lazy<'b>], arg: Arg| match arg {
            Arg::Operand(index) => Lazy::Ready(operands[usize::from(index)]),
            Arg::Scalar(index) => Lazy::Ready(self.scalar(index.into(), dtype)),
            Arg::Result(index) => results[usize::from(index)],
        };
        let mut results = smallvec::SmallVec::<[Lazy<'b>; 4]>::new();
        for &op in expression.ops() {
            let value = |arg: Arg| force(get(&results, arg));
            results.push(match op {
                program::Op::Unary(unary, only) => Lazy::Ready(value(only).unary(unary)),
                program::Op::Binary(Binary::Multiply, a, b) => Lazy::Product(value(a), value(b)),
                program::Op::Binary(Binary::Add, a, b) => Lazy::Ready(add(get(&results, a), value(b))),
                program::Op::Binary(binary, a, b) => Lazy::Ready(value(a).binary(binary, value(b))),
                program::Op::Compare(comparison, a, b) => Lazy::Ready(value(a).compare(comparison, value(b))),
                program::Op::Select(condition, a, b) => Lazy::Ready(value(condition).choose(value(a), value(b))),
                program::Op::Power(base, exponent) => Lazy::Ready(value(base).power(value(exponent))),
                program::Op::Erf(only) => Lazy::Ready(value(only).map(|x| x.apply(Op::Erf))),
            });
        }
        let result = get(&results, expression.result());
        total.map_or_else(|| force(result), |total| add(result, total))
    }

    /// A loaded element of `input`, after its prologue.
    pub fn prologue<'b>(&'b self, input: &Input, compute: DType, element: Value<'b>) -> Value<'b> {
        let element = if input.conjugate { element.conjugate() } else { element };
        match input.magnitude_first(compute) {
            Some((magnitude, rest)) => {
                self.evaluate(&rest, &[element.unary(magnitude).convert(compute)], compute, None)
            }
            None => self.evaluate(&input.prologue, &[element.convert(compute)], compute, None),
        }
    }

    /// One term of the step, from a value of each input after its prologue.
    pub fn term<'b>(&'b self, step: &Step, values: &[Value<'b>]) -> Value<'b> {
        match values {
            [] => self.identity(step.reducer, step.compute),
            _ => self.evaluate(&step.term, values, step.compute, None),
        }
    }

    /// `total` with the term of these values merged in: a multiply-add where the step is a sum of products.
    pub fn accumulate<'b>(&'b self, step: &Step, total: Value<'b>, values: &[Value<'b>]) -> Value<'b> {
        match step.reducer {
            Reducer::Sum if !values.is_empty() => {
                let opaque = |part: Expr<'b>| part.call(Op::Opaque, part.ty, &[self.hidden(part.ty, 1.0)]);
                let total = if may_share_a_factor(step) { total.map(opaque) } else { total };
                self.evaluate(&step.term, values, step.compute, Some(total))
            }
            reducer => total.merge(reducer, self.term(step, values)),
        }
    }

    /// What the step stores. `elements` are those of the epilogue's inputs as they were loaded, before their prologues.
    pub fn epilogue<'b>(
        &'b self,
        step: &Step,
        reduced: Value<'b>,
        elements: impl IntoIterator<Item = Value<'b>>,
    ) -> Value<'b> {
        let inputs = step.epilogue.inputs.iter().zip(elements);
        let operands = inputs.map(|(input, element)| self.prologue(input, step.compute, element));
        let operands: smallvec::SmallVec<[Value<'b>; 2]> = [reduced].into_iter().chain(operands).collect();
        self.evaluate(&step.epilogue.expression, &operands, step.compute, None)
    }
}

impl<'b> Value<'b> {
    /// Two partial results of a reduction as one.
    pub fn merge(self, reducer: Reducer, other: Value<'b>) -> Value<'b> {
        match reducer {
            Reducer::Select { .. } => self.merge(reducer.leading(), other),
            Reducer::Sum => self.binary(Binary::Add, other),
            Reducer::Product => self.binary(Binary::Multiply, other),
            Reducer::Min => self.binary(Binary::Min, other),
            Reducer::LogSumExp if self.dtype.is_float() => {
                let (a, b) = (self.re, other.re);
                let larger = self.binary(Binary::Max, other).re;
                // Equal infinities have no difference.
                let gap = a.equals(b).select(a.like(0), -(a - b).apply(Op::Abs));
                let sum = larger + (gap.apply(Op::Exp) + 1).apply(Op::Log);
                Value::real(self.dtype, larger.is_nan().select(larger, sum))
            }
            Reducer::Max | Reducer::LogSumExp => self.binary(Binary::Max, other),
        }
    }

    pub fn binary(self, op: Binary, other: Value<'b>) -> Value<'b> {
        match (op, self.im.zip(other.im)) {
            (Binary::Add | Binary::Max, _) if self.dtype == DType::Bool => self.zip(other, |a, b| a | b),
            (Binary::Subtract, _) if self.dtype == DType::Bool => self.zip(other, |a, b| a.binary(Op::NotEqual, b)),
            _ if self.dtype == DType::Bool => self.zip(other, |a, b| a & b),
            (Binary::Add, _) => self.zip(other, |a, b| a + b),
            (Binary::Subtract, _) => self.zip(other, |a, b| a - b),
            (Binary::Multiply, None) => self.zip(other, |a, b| a * b),
            (Binary::Multiply, Some((ai, bi))) => {
                Value::complex(self.re.mul_add(other.re, -(ai * bi)), self.re.mul_add(bi, ai * other.re))
            }
            (Binary::Divide, None) if self.dtype.is_float() => self.zip(other, |a, b| a / b),
            (Binary::Divide, None) => {
                let (a, b) = (self.exact(), other.exact());
                let by_zero = b.equals(0);
                let quotient = a.binary(Op::Divide, by_zero.select(b.like(1), b));
                Value::real(self.dtype, by_zero.select(a.like(0), quotient).cast(self.re.ty))
            }
            (Binary::Divide, Some((_, bi))) => {
                // Scaling keeps the squares from overflowing.
                let scale = other.re.apply(Op::Abs).max(bi.apply(Op::Abs));
                let (c, d) = (other.re / scale, bi / scale);
                let norm = other.re.mul_add(c, bi * d);
                let quotient = self.binary(Binary::Multiply, Value::complex(c, -d)).map(|part| part / norm);
                // A real divisor must not mix the parts, one of which may be infinite.
                self.map(|part| part / other.re).or_else(bi.equals(0), quotient)
            }
            (Binary::Min, _) => self.extreme(other, self.precedes(other)),
            (Binary::LogAddExp, _) => self.merge(Reducer::LogSumExp, other),
            (Binary::Max, _) => self.extreme(other, other.precedes(self)),
        }
    }

    pub fn unary(self, op: Unary) -> Value<'b> {
        let b = self.re.builder;
        let one = || b.value(self.dtype, 1);
        match (op, self.im) {
            (Unary::Identity, _) => self,
            (Unary::Conjugate, _) => self.conjugate(),
            (Unary::Negate | Unary::Abs | Unary::Relu, _) if self.dtype == DType::Bool => self,
            (Unary::Negate, _) => self.map(|part| -part),
            (Unary::Relu, _) => self.binary(Binary::Max, b.value(self.dtype, 0)),
            (Unary::Reciprocal, _) => one().binary(Binary::Divide, self),
            (Unary::Abs, None) if self.dtype.is_signed_integer() => self.binary(Binary::Max, self.unary(Unary::Negate)),
            (Unary::Abs, None) if self.dtype.is_integer() => self,
            _ if !self.dtype.real().is_float() => {
                let float = if self.dtype.size() == 8 { DType::F64 } else { DType::F32 };
                self.convert(float).unary(op).convert(self.dtype)
            }
            (Unary::Sigmoid, Some(_)) => {
                // Whichever of the two exponentials cannot overflow.
                let is_low = self.re.lt(0);
                let power = self.or_else(is_low, self.unary(Unary::Negate)).unary(Unary::Exp);
                power.or_else(is_low, one()).binary(Binary::Divide, one().binary(Binary::Add, power))
            }
            (Unary::Sigmoid, None) => {
                one().binary(Binary::Add, self.unary(Unary::Negate).unary(Unary::Exp)).unary(Unary::Reciprocal)
            }
            (Unary::Size, None) => self.map(size),
            (Unary::Size, Some(y)) => Value::from_part(self.dtype, size(self.re).max(size(y))),
            (Unary::Abs, None) => self.map(|x| x.apply(Op::Abs)),
            (Unary::Sqrt, None) => self.map(|x| x.apply(Op::Sqrt)),
            (Unary::Exp, None) => self.map(|x| x.apply(Op::Exp)),
            (Unary::Log, None) => self.map(|x| x.apply(Op::Log)),
            (Unary::Sin, None) => self.map(|x| x.apply(Op::Sin)),
            (Unary::Cos, None) => self.map(|x| x.apply(Op::Cos)),
            (Unary::Tanh, None) => self.map(|x| x.apply(Op::Tanh)),
            (Unary::Abs, Some(y)) => Value::from_part(self.dtype, hypot(self.re, y)),
            (Unary::Sqrt, Some(y)) => {
                let major = ((hypot(self.re, y) + self.re.apply(Op::Abs)) * 0.5).apply(Op::Sqrt);
                let minor = major.equals(0).select(major, y.apply(Op::Abs) / (major * 2));
                let (re, im) = (self.re.lt(0).select(minor, major), self.re.lt(0).select(major, minor));
                Value::complex(re, y.binary(Op::Atan2, -1).lt(0).select(-im, im))
            }
            (Unary::Exp, Some(y)) => {
                let size = self.re.apply(Op::Exp);
                Value::complex(size * y.apply(Op::Cos), y.equals(0).select(y, size * y.apply(Op::Sin)))
            }
            (Unary::Log, Some(y)) => Value::complex(hypot(self.re, y).apply(Op::Log), y.binary(Op::Atan2, self.re)),
            (Unary::Sin | Unary::Cos, Some(y)) => {
                let (sin, cos) = (self.re.apply(Op::Sin), self.re.apply(Op::Cos));
                let cosh = (y.apply(Op::Exp) + (-y).apply(Op::Exp)) * 0.5;
                let (re, im) = if op == Unary::Sin { (sin, cos) } else { (cos, -sin) };
                Value::complex(re * cosh, im * (y.apply(Op::Tanh) * cosh))
            }
            (Unary::Tanh, Some(y)) => {
                let (tanh, sin, cos) = (self.re.apply(Op::Tanh), y.apply(Op::Sin), y.apply(Op::Cos));
                Value::complex(tanh * cos, sin).binary(Binary::Divide, Value::complex(cos, tanh * sin))
            }
        }
    }

    /// Whether this is the smaller; complex numbers compare by real part first.
    fn precedes(self, other: Value<'b>) -> Expr<'b> {
        let (a, b) = (self.exact(), other.exact());
        self.im.zip(other.im).map_or(a.lt(b), |(ai, bi)| a.lt(b) | (a.equals(b) & ai.lt(bi)))
    }

    /// This value if it `wins`, else the other; but NaN before either.
    fn extreme(self, other: Value<'b>, wins: Expr<'b>) -> Value<'b> {
        let is_nan = |value: Value<'b>| {
            let floats = value.parts().filter(|part| part.ty.is_float());
            floats.fold(wins.builder.boolean(false), |any, part| any | part.is_nan())
        };
        self.or_else(is_nan(self) | (wins & !is_nan(other)), other)
    }
}

fn size(x: Expr<'_>) -> Expr<'_> {
    let least = if x.ty == Ty::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
    let (magnitude, [most, infinity]) =
        (x.apply(Op::Abs), [0.25 / least, f64::INFINITY].map(|n| x.builder.float(x.ty, n)));
    (x.is_nan() | magnitude.equals(infinity)).select(x.like(0), magnitude.min(most))
}

/// `√(x² + y²)` without overflow in the squares.
fn hypot<'b>(x: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    let (x, y) = (x.apply(Op::Abs), y.apply(Op::Abs));
    let (large, small) = (x.max(y), x.min(y));
    let ratio = large.equals(small).select(x.like(1), small / large);
    (x + y).is_nan().select(x + y, large * ratio.mul_add(ratio, x.like(1)).apply(Op::Sqrt))
}
