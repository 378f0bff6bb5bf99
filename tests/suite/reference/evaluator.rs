//! The values and gradients of a random formula, one scalar at a time in f64, with a bound on the error that an engine
//! may make.

use super::formula::{INDICES, Named, RandomFormula, Statement, Tree};

/// Beyond this magnitude, f16 may overflow and the bounds say little.
const TAME: f64 = 1e3;
/// The most scalars of one case.
const MOST_SCALARS: usize = 200_000;
/// The most nodes of its trees that one case visits. Comparisons and extremes can visit many and derive no scalar.
const MOST_VISITS: usize = 2_000_000;

/// One scalar, and its derivative by each of the scalars that it is made of.
pub struct Scalar {
    pub value: f64,
    /// To first order.
    pub error: f64,
    parents: Vec<(usize, f64)>,
}

/// Why the oracle has no answer.
#[derive(Debug, PartialEq)]
pub enum Doubt {
    /// A comparison or a position depends on rounding, or the case is too wild or too large.
    Unstable,
    /// A reduction has no value for an empty range.
    Empty,
}

pub struct Evaluator<'a> {
    formula: &'a RandomFormula,
    /// The relative error of one operation.
    roundoff: f64,
    pub scalars: Vec<Scalar>,
    /// The scalars of each operand and each statement, in row-major order.
    pub operands: Vec<Vec<usize>>,
    pub statements: Vec<Vec<usize>>,
    /// Whether a gradient depends on rounding.
    pub is_kinked: bool,
    visits: usize,
}

type Point = [usize; INDICES.len()];

/// By its Taylor series with positive terms. The series and the exponential share one rounded square, whose error then
/// cancels.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let square = x * x;
    let terms = (0..150).scan(x, |term, n| Some(std::mem::replace(term, *term * square / (f64::from(n) + 1.5))));
    terms.sum::<f64>() * (-square).exp() * std::f64::consts::FRAC_2_SQRT_PI
}

/// A smooth function's value and derivative.
fn smooth(name: &str, x: f64) -> (f64, f64) {
    let (sigmoid, bell) = (1.0 / (1.0 + (-x).exp()), |x: f64| (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI);
    match name {
        "-" => (-x, -1.0),
        "conj" | "f32" => (x, 1.0),
        "sqrt" => (x.sqrt(), 0.5 / x.sqrt()),
        "rsqrt" => (x.powf(-0.5), -0.5 * x.powf(-1.5)),
        "exp" => (x.exp(), x.exp()),
        "log" => (x.ln(), 1.0 / x),
        "sin" => (x.sin(), x.cos()),
        "cos" => (x.cos(), -x.sin()),
        "tanh" => (x.tanh(), x.cosh().powi(-2)),
        "erf" => (erf(x), bell(x)),
        "sigmoid" => (sigmoid, sigmoid * (1.0 - sigmoid)),
        "silu" => (x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))),
        "gelu" => {
            let (share, density) = ((1.0 + erf(x / 2f64.sqrt())) / 2.0, bell(x / 2f64.sqrt()) / 8f64.sqrt());
            (x * share, share + x * density)
        }
        _ => panic!("the oracle has no {name}"),
    }
}

/// Adds as a tree. One by one, a few hundred equal terms would lose more than the engine is allowed to.
fn pairwise_sum(values: &[f64]) -> f64 {
    let (left, right) = values.split_at(values.len() / 2);
    if values.len() <= 2 { values.iter().sum() } else { pairwise_sum(left) + pairwise_sum(right) }
}

fn has_empty_extreme(tree: &Tree, extents: &[usize]) -> bool {
    match tree {
        Tree::Call(_, operands) => operands.iter().any(|operand| has_empty_extreme(operand, extents)),
        Tree::Reduce(name, indices, inner) => {
            let needs_terms = matches!(*name, "mean" | "max" | "min" | "argmax" | "argmin");
            (needs_terms && indices.iter().any(|&index| extents[index] == 0)) || has_empty_extreme(inner, extents)
        }
        _ => false,
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(formula: &'a RandomFormula, roundoff: f64) -> Result<Evaluator<'a>, Doubt> {
        if formula.statements.iter().any(|statement| has_empty_extreme(&statement.tree, &formula.extents)) {
            return Err(Doubt::Empty);
        }
        let (scalars, operands, statements) = Default::default();
        let mut own = Evaluator { formula, roundoff, scalars, operands, statements, is_kinked: false, visits: 0 };
        for array in &formula.operands {
            let elements = array.positions().into_iter().map(|at| own.exact(array.get(at).complex().re)).collect();
            own.operands.push(elements);
        }
        for (at, Statement { axes, scope, tree }) in formula.statements.iter().enumerate() {
            let shape = formula.shape(Named::Statement(at));
            let mut sums = vec![Vec::new(); shape.iter().product()];
            for point in own.points(scope, Point::default()) {
                let (term, place) =
                    (own.at(point, tree)?, formula.locate(axes.iter().map(|axis| &axis.1), &shape, &point));
                place.into_iter().for_each(|place| sums[place].push(term));
            }
            let scatters = axes.iter().any(|axis| axis.1.as_index().is_none());
            let element = |terms: Vec<usize>| if scatters { own.scattered(&terms) } else { Ok(terms[0]) };
            let elements = sums.into_iter().map(element).collect::<Result<_, _>>()?;
            own.statements.push(elements);
        }
        Ok(own)
    }

    /// For each scalar, the gradient of the `seeds`' weighted sum, and the same with every term's magnitude.
    pub fn gradients(&self, seeds: &[(usize, f64)]) -> Vec<[f64; 2]> {
        // A scalar may have thousands of readers, so the third number collects what each addition rounds away.
        let mut adjoints = vec![[0.0; 3]; self.scalars.len()];
        let add = |[sum, sizes, lost]: &mut [f64; 3], [value, size]: [f64; 2], by: f64| {
            let (old, term) = (*sum, value * by);
            (*sum, *sizes) = (old + term, *sizes + size * by.abs());
            if sum.is_finite() {
                *lost += if old.abs() >= term.abs() { old - *sum + term } else { term - *sum + old };
            }
        };
        let total = |[sum, sizes, lost]: [f64; 3]| [sum + lost, sizes];
        seeds.iter().for_each(|&(scalar, weight)| add(&mut adjoints[scalar], [1.0; 2], weight));
        for (at, scalar) in self.scalars.iter().enumerate().rev() {
            let own = total(adjoints[at]);
            scalar.parents.iter().for_each(|&(parent, derivative)| add(&mut adjoints[parent], own, derivative));
        }
        adjoints.into_iter().map(total).collect()
    }

    fn value(&self, scalar: usize) -> f64 {
        self.scalars[scalar].value
    }

    fn exact(&mut self, value: f64) -> usize {
        self.scalars.push(Scalar { value, error: 0.0, parents: Vec::new() });
        self.scalars.len() - 1
    }

    /// `size` is the magnitude that the operation's own rounding is relative to.
    fn derived(&mut self, value: f64, size: f64, parents: Vec<(usize, f64)>) -> Result<usize, Doubt> {
        let errors = || parents.iter().map(|&(parent, derivative)| (self.scalars[parent].error, derivative.abs()));
        // The square covers a derivative that is 0 by chance, and the floor covers underflow.
        let error = errors().map(|(error, by)| error * (by + error)).sum::<f64>() + self.roundoff * (size.abs() + 1e-2);
        if value.is_nan() || value.abs() > TAME || self.scalars.len() > MOST_SCALARS {
            return Err(Doubt::Unstable);
        }
        self.scalars.push(Scalar { value, error, parents });
        Ok(self.scalars.len() - 1)
    }

    /// Whether rounding may decide which of the two is the greater.
    fn is_close(&self, a: usize, b: usize) -> bool {
        let error = self.scalars[a].error + self.scalars[b].error;
        a != b && error > 0.0 && (self.value(a) - self.value(b)).abs() <= error
    }

    /// The first of the greatest or least, and whether rounding may make it another.
    fn extreme(&self, terms: &[usize], sign: f64) -> (usize, bool) {
        let wins = |a: usize, b: usize| sign * self.value(terms[a]) > sign * self.value(terms[b]);
        let best = (0..terms.len()).fold(0, |best, at| if wins(at, best) { at } else { best });
        (best, terms.iter().any(|&term| self.is_close(term, terms[best])))
    }

    fn take_extreme(&mut self, terms: &[usize], sign: f64) -> usize {
        let (best, is_close) = self.extreme(terms, sign);
        self.is_kinked |= is_close;
        let errors =
            terms.iter().filter(|&&term| is_close || term == terms[best]).map(|&term| self.scalars[term].error);
        let (value, error) = (self.value(terms[best]), errors.fold(0.0, f64::max));
        self.scalars.push(Scalar { value, error, parents: vec![(terms[best], 1.0)] });
        self.scalars.len() - 1
    }

    /// `point` at each place along `indices`, in row-major order.
    fn points(&self, indices: &[usize], mut point: Point) -> Vec<Point> {
        let extents = &self.formula.extents;
        let at = |mut flat: usize| {
            for &index in indices.iter().rev() {
                (point[index], flat) = (flat % extents[index], flat / extents[index]);
            }
            point
        };
        (0..indices.iter().map(|&index| extents[index]).product()).map(at).collect()
    }

    fn at(&mut self, point: Point, tree: &Tree) -> Result<usize, Doubt> {
        let formula = self.formula;
        self.visits += 1;
        if self.visits > MOST_VISITS {
            return Err(Doubt::Unstable);
        }
        match tree {
            Tree::Number(value) => Ok(self.exact(*value)),
            Tree::Given => Ok(self.exact(formula.given)),
            Tree::Index(index) => Ok(self.exact(point[*index] as f64)),
            Tree::Element(tensor, subscripts, outside) => {
                match (formula.locate(subscripts.iter(), &formula.shape(*tensor), &point), *tensor, outside) {
                    (Some(at), Named::Operand(operand), _) => Ok(self.operands[operand][at]),
                    (Some(at), Named::Statement(statement), _) => Ok(self.statements[statement][at]),
                    (None, _, Some(outside)) => self.at(point, outside),
                    (None, _, None) => Ok(self.exact(0.0)),
                }
            }
            Tree::Call(name, operands) => {
                let operands = operands.iter().map(|operand| self.at(point, operand)).collect::<Result<Vec<_>, _>>()?;
                self.call(name, &operands)
            }
            Tree::Reduce(name, indices, inner) => {
                let terms = self.points(indices, point).into_iter().map(|point| self.at(point, inner));
                let terms = terms.collect::<Result<Vec<_>, _>>()?;
                self.reduce(name, &terms, point[indices[0]])
            }
        }
    }

    fn call(&mut self, name: &str, operands: &[usize]) -> Result<usize, Doubt> {
        let (a, b) = (operands[0], operands[operands.len() - 1]);
        let (x, y) = (self.value(a), self.value(b));
        let is_whole = |scalar: usize| self.scalars[scalar].error == 0.0 && self.value(scalar).fract() == 0.0;
        let (value, by_a, by_b) = match name {
            "where" => return Ok(if x != 0.0 { operands[1] } else { b }),
            "~" => return Ok(self.exact(1.0 - x)),
            "&" | "|" => return Ok(self.exact(if name == "&" { x.min(y) } else { x.max(y) })),
            "<" | "<=" | "==" | "!=" | ">=" | ">" if self.is_close(a, b) => return Err(Doubt::Unstable),
            "<" | "<=" | "==" | "!=" | ">=" | ">" => {
                let holds = if x == y {
                    name.contains('=') && name != "!="
                } else {
                    name.contains(['!', if x < y { '<' } else { '>' }])
                };
                return Ok(self.exact(f64::from(u8::from(holds))));
            }
            "maximum" | "minimum" => return Ok(self.take_extreme(operands, if name == "maximum" { 1.0 } else { -1.0 })),
            "abs" | "relu" => {
                let error = self.scalars[a].error;
                self.is_kinked |= error > 0.0 && x.abs() <= error;
                let slope = f64::from(i8::from(x > 0.0) - i8::from(x < 0.0 && name == "abs"));
                self.scalars.push(Scalar { value: x * slope, error, parents: vec![(a, slope)] });
                return Ok(self.scalars.len() - 1);
            }
            "-" if operands.len() == 2 && is_whole(a) && is_whole(b) => {
                self.scalars.push(Scalar { value: x - y, error: 0.0, parents: vec![(a, 1.0), (b, -1.0)] });
                return Ok(self.scalars.len() - 1);
            }
            _ if operands.len() == 1 => {
                let (value, derivative) = smooth(name, x);
                return self.derived(value, value.abs().max(x.abs()).max(1.0), vec![(a, derivative)]);
            }
            // A sum may be taken apart, so its error is relative to its terms.
            "+" | "-" => {
                let sign = if name == "+" { 1.0 } else { -1.0 };
                return self.derived(x + sign * y, x.abs() + y.abs(), vec![(a, 1.0), (b, sign)]);
            }
            "*" => (x * y, y, x),
            "/" => (x / y, 1.0 / y, -x / (y * y)),
            _ => (
                x.powf(y),
                if y == 0.0 { 0.0 } else { y * x.powf(y - 1.0) },
                if x > 0.0 { x.powf(y) * x.ln() } else { 0.0 },
            ),
        };
        self.derived(value, value.abs() + if name == "**" { (y * by_b).abs() } else { 0.0 }, vec![(a, by_a), (b, by_b)])
    }

    /// The sum of the terms that a scatter sends to one element. They may be added one by one, in f32 at least, and each
    /// addition then rounds once.
    fn scattered(&mut self, terms: &[usize]) -> Result<usize, Doubt> {
        let epsilon = if self.roundoff < f64::from(f32::EPSILON) { f64::EPSILON } else { f32::EPSILON.into() };
        let size: f64 = terms.iter().map(|&term| self.value(term).abs()).sum();
        let sum = self.reduce("sum", terms, 0)?;
        self.scalars[sum].error += (terms.len() as f64 * epsilon / 2.0 - self.roundoff).max(0.0) * size;
        Ok(sum)
    }

    /// `place` is the term that a softmax is taken for.
    fn reduce(&mut self, name: &str, terms: &[usize], place: usize) -> Result<usize, Doubt> {
        let values: Vec<f64> = terms.iter().map(|&term| self.value(term)).collect();
        let parents = |derivative: &dyn Fn(usize) -> f64| {
            terms.iter().enumerate().map(|(at, &term)| (term, derivative(at))).collect()
        };
        let peak = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = values.iter().map(|value| (value - peak).exp()).sum();
        let (share, sign) =
            (|at: usize| (values[at] - peak).exp() / total, if name.ends_with("max") { 1.0 } else { -1.0 });
        match name {
            "sum" | "mean" => {
                let weight = if name == "sum" { 1.0 } else { 1.0 / values.len() as f64 };
                let size: f64 = values.iter().map(|value| value.abs()).sum();
                self.derived(weight * pairwise_sum(&values), weight * size, parents(&|_| weight))
            }
            "prod" => {
                // In some order such factors overflow, even if one of the others is 0.
                if values.iter().map(|value| value.abs().max(1.0)).product::<f64>() > f64::from(f32::MAX) {
                    return Err(Doubt::Unstable);
                }
                let others = |at: usize| values[..at].iter().chain(&values[at + 1..]).product();
                let product: f64 = values.iter().product();
                self.derived(product, product * values.len() as f64, parents(&others))
            }
            "max" | "min" => Ok(self.take_extreme(terms, sign)),
            "argmax" | "argmin" => match self.extreme(terms, sign) {
                (best, false) => Ok(self.exact(best as f64)),
                _ => Err(Doubt::Unstable),
            },
            "logsumexp" => self.derived(peak + total.ln(), peak.abs() + total.ln() + 1.0, parents(&share)),
            _ => self.derived(
                share(place),
                1.0,
                parents(&|at| share(place) * (f64::from(u8::from(at == place)) - share(at))),
            ),
        }
    }
}
