//! The band of a sweep: the comparisons of its positions that mask its elements, as bounds on its columns.

use super::Numbers;
use super::masks::{EXACT, Interval, apply, point};
use crate::program::sweep::Band;
use crate::program::{Arg, Comparison, Op, Pointwise};
use crate::types::{Binary, Unary};

/// The multiples of the row and of the column, and the constant.
type Linear = [f64; 3];

fn combined(x: Linear, y: Linear, sign: f64) -> Linear {
    [0, 1, 2].map(|at| x[at] + sign * y[at])
}

/// A sweep's term.
pub(super) struct Masked<'a> {
    pub term: &'a Pointwise,
    /// The operand that is the position of the row. That of the column follows.
    pub row: usize,
    /// The rows and the columns.
    pub sides: [usize; 2],
    pub numbers: &'a Numbers,
}

impl Masked<'_> {
    fn literal(&self, arg: Arg) -> Option<f64> {
        if let Arg::Scalar(index) = arg { Some(self.numbers.known(index.into())?.parts().0) } else { None }
    }

    /// `arg` as a function of the positions, if it is computed exactly. `results` are those of the earlier operations.
    fn linear(&self, arg: Arg, results: &[Option<Linear>]) -> Option<Linear> {
        match arg {
            Arg::Result(at) => results[usize::from(at)],
            Arg::Scalar(_) => Some([0.0, 0.0, self.literal(arg).filter(|it| it.fract() == 0.0 && it.abs() <= EXACT)?]),
            _ if arg == Arg::operand(self.row) => Some([1.0, 0.0, 0.0]),
            _ => (arg == Arg::operand(self.row + 1)).then_some([0.0, 1.0, 0.0]),
        }
    }

    fn linears(&self) -> Vec<Option<Linear>> {
        let mut results: Vec<Option<Linear>> = Vec::new();
        for &op in self.term.ops() {
            let get = |arg: Arg| self.linear(arg, &results);
            let made = || match op {
                Op::Unary(Unary::Negate, x) => Some(get(x)?.map(|it| -it)),
                Op::Binary(Binary::Add, a, b) => Some(combined(get(a)?, get(b)?, 1.0)),
                Op::Binary(Binary::Subtract, a, b) => Some(combined(get(a)?, get(b)?, -1.0)),
                Op::Binary(Binary::Multiply, a, b @ Arg::Scalar(_)) => Some(combined([0.0; 3], get(a)?, get(b)?[2])),
                _ => None,
            };
            let reach = |[row, column, constant]: &Linear| {
                row.abs() * self.sides[0] as f64 + column.abs() * self.sides[1] as f64 + constant.abs()
            };
            results.push(made().filter(|made| reach(made) <= EXACT));
        }
        results
    }

    /// The term's value wherever operation `at` gives `truth`.
    fn given(&self, at: usize, truth: bool) -> Interval {
        let mut results: Vec<Interval> = Vec::new();
        for (own, &op) in self.term.ops().iter().enumerate() {
            let get = |arg: Arg| match arg {
                Arg::Result(index) => results[usize::from(index)],
                _ => point(self.literal(arg)?),
            };
            results.push(if own == at { point(u8::from(truth).into()) } else { apply(op, get) });
        }
        results.pop().flatten()
    }

    /// `band`, narrowed to just where `low + gap <= high`. `None` if a band cannot say that.
    fn narrowed(&self, mut band: Band, [low, high]: [Arg; 2], gap: f64, linears: &[Option<Linear>]) -> Option<Band> {
        let high = combined(self.linear(high, linears)?, [0.0, 0.0, gap], -1.0);
        let writer = if let Arg::Result(at) = low { Some(self.term.ops()[usize::from(at)]) } else { None };
        let (low, signs): (Arg, &[f64]) =
            if let Some(Op::Unary(Unary::Abs, x)) = writer { (x, &[-1.0, 1.0]) } else { (low, &[-1.0]) };
        for &sign in signs {
            match combined(high, self.linear(low, linears)?, sign).map(|it| it as i64) {
                [row, 1, offset] if band.lower == Band::EVERYWHERE.lower => band.lower = [-row, -offset],
                [row, -1, offset] if band.upper == Band::EVERYWHERE.upper => band.upper = [row, offset],
                _ => return None,
            }
        }
        Some(band)
    }

    /// A band outside which the term is `identity`, and what the term comes to inside it.
    pub fn band(&self, identity: Interval) -> (Band, Pointwise) {
        let (mut band, linears) = (Band::EVERYWHERE, self.linears());
        let mut truths = vec![None; linears.len()];
        for (at, &op) in self.term.ops().iter().enumerate() {
            let Op::Compare(how @ (Comparison::Less | Comparison::LessOrEqual), a, b) = op else { continue };
            let masks = |&truth: &bool| identity.is_some() && self.given(at, !truth) == identity;
            let Some(truth) = [true, false].into_iter().find(masks) else { continue };
            let gap = u8::from((how == Comparison::Less) == truth).into();
            if let Some(narrower) = self.narrowed(band, if truth { [a, b] } else { [b, a] }, gap, &linears) {
                (band, truths[at]) = (narrower, Some(truth));
            }
        }
        (band, simplified(self.term, truths))
    }
}

/// `term` without the operations that are not needed, given the truths of some.
fn simplified(term: &Pointwise, mut truths: Vec<Option<bool>>) -> Pointwise {
    // What stands for each operation: itself, or one of its arguments.
    let mut stands: Vec<Arg> = Vec::new();
    let resolve = |stands: &[Arg], arg: Arg| if let Arg::Result(at) = arg { stands[usize::from(at)] } else { arg };
    for (at, op) in term.ops().iter().enumerate() {
        let truth = |arg: Arg| if let Arg::Result(at) = arg { truths[usize::from(at)] } else { None };
        let stand = match op.map(|arg| resolve(&stands, arg)) {
            Op::Select(condition, a, b) => truth(condition).map(|holds| if holds { a } else { b }),
            Op::Binary(Binary::Multiply, a, b) if truth(a) == Some(true) => Some(b),
            Op::Binary(Binary::Multiply, a, b) if truth(b) == Some(true) => Some(a),
            _ => None,
        };
        truths[at] = truths[at].or(stand.and_then(truth));
        stands.push(stand.unwrap_or(Arg::Result(at as u16)));
    }
    let Some(&result) = stands.last() else { return term.clone() };
    let mut needed = vec![result];
    for (at, op) in term.ops().iter().enumerate().rev() {
        if needed.contains(&Arg::Result(at as u16)) {
            needed.extend(op.args().map(|arg| resolve(&stands, arg)));
        }
    }
    let (mut simple, mut numbers) = (Pointwise::default(), Vec::new());
    for (at, op) in term.ops().iter().enumerate() {
        let own = Arg::Result(at as u16);
        let kept = || op.map(|arg| resolve(&numbers, resolve(&stands, arg)));
        numbers.push(if needed.contains(&own) { simple.push(kept()) } else { own });
    }
    simple.ending_with(resolve(&numbers, result))
}
