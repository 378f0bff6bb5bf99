//! The elements of a matrix as one expression of scores, positions and tensors that are read as they lie.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::draft::{Draft, Mark, Source};
use super::masks::EXACT;
use crate::program::sweep::{MOST_EXTRAS, MOST_SCORES};
use crate::program::{Arg, Op, Pointwise};
use crate::types::{Binary, DType, Mode, Modes, Reducer, Unary};

/// The most nodes in one expression, which bounds a kernel's code and the depth of the search.
const MOST_NODES: usize = 48;
/// Positions are scaled, shifted and compared by no more operations after one another than this in a usual mask.
const POSITION_DEPTH: usize = 4;

/// The matrix, and the arithmetic of its elements.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub row: Mode,
    pub column: Mode,
    pub compute: DType,
}

/// A sum over a function of two tensors, of which the first has the rows and the second the columns.
pub(super) struct Score {
    /// The node that makes it.
    pub node: usize,
    pub factors: [usize; 2],
    pub term: Pointwise,
    pub depth: Modes,
}

/// A function of the scores, the two positions and the extras.
pub(super) struct Elements {
    pub term: Pointwise,
    pub scores: Vec<Score>,
    pub extras: Vec<usize>,
    pub statements: Vec<Arc<str>>,
}

/// An expression in the making, whose operands are the values that it does not look into.
#[derive(Default)]
struct Expression {
    ops: Pointwise,
    leaves: Vec<usize>,
    known: FxHashMap<usize, Arg>,
    opened: usize,
    statements: Vec<Arc<str>>,
}

impl Draft {
    /// Whether the arithmetic of a node means the same inside a sweep that computes in `compute`.
    pub(super) fn can_sweep(&self, node: usize, compute: DType) -> bool {
        self.fits(node, compute) || (self.marks[node] == Mark::Row && self.graph.nodes[node].compute == compute)
    }

    pub(super) fn has(&self, value: usize, mode: Mode) -> bool {
        self.graph.values[value].modes.contains(&mode)
    }

    /// The writer of `value`, if it is a pointwise node that can be part of a sweep.
    pub(super) fn function_of(&self, value: usize, compute: DType) -> Option<usize> {
        let is_exact = |at: usize| {
            self.can_sweep(at, compute) || self.compares_counts(at) || self.magnitude(value, POSITION_DEPTH).is_some()
        };
        self.writer(value).filter(|&at| !self.reduces(&self.graph.nodes[at]) && is_exact(at))
    }

    /// The arguments of a node that is one operation on signed integers, each with its greatest magnitude if it has a
    /// [`Draft::magnitude`].
    fn counts(&self, at: usize, depth: usize) -> Option<(Option<Op>, Vec<Option<f64>>)> {
        let node = &self.graph.nodes[at];
        let is_plain =
            self.marks[at] == Mark::None && !node.inputs.is_empty() && !self.reduces(node) && node.term.ops().len() < 2;
        let reach = |arg: Arg| match arg {
            Arg::Scalar(index) => Some(self.numbers.known(index.into())?.parts().0.abs()).filter(|&it| it < EXACT),
            Arg::Operand(index) | Arg::Result(index) => self.magnitude(node.inputs[usize::from(index)].value, depth),
        };
        let op = node.term.ops().first().copied();
        let args = || op.map_or(vec![Arg::Operand(0)], |op| op.args().collect()).into_iter().map(reach).collect();
        (is_plain && matches!(node.compute, DType::I32 | DType::I64)).then(|| (op, args()))
    }

    /// The greatest magnitude of an integer that is made of positions and literals by at most `depth` operations after one
    /// another, if f32 holds it and all on the way to it.
    fn magnitude(&self, value: usize, depth: usize) -> Option<f64> {
        let most = match self.counted(value, DType::F32) {
            Some(mode) => self.graph.extents[mode] as f64,
            None => match self.counts(self.writer(value)?, depth.checked_sub(1)?)? {
                (None | Some(Op::Unary(Unary::Negate | Unary::Abs, _)), args) => args[0]?,
                (Some(Op::Binary(Binary::Add | Binary::Subtract | Binary::Min | Binary::Max, ..)), args) => {
                    args[0]? + args[1]?
                }
                (Some(Op::Binary(Binary::Multiply, ..)), args) => args[0]? * args[1]?,
                _ => return None,
            },
        };
        (most < EXACT && matches!(self.dtype(value), DType::I32 | DType::I64)).then_some(most)
    }

    /// Whether a node compares two integers of which one has a known magnitude. Rounding the other to a float leaves it on its side.
    fn compares_counts(&self, at: usize) -> bool {
        matches!(self.counts(at, POSITION_DEPTH), Some((Some(Op::Compare(..)), args)) if args.iter().any(Option::is_some))
    }

    /// The mode whose positions `value` is, if `compute` holds them all.
    fn counted(&self, value: usize, compute: DType) -> Option<Mode> {
        let argument = self.graph.values[self.graph.root(value)].argument.as_ref()?;
        let Source::Positions { count, .. } = self.sources[argument.index] else { return None };
        (count as f64 <= EXACT || compute == DType::F64).then(|| self.graph.values[value].modes[0])
    }

    /// Whether `value` is made of positions alone, by at most `depth` operations after one another.
    fn is_of_positions(&self, value: usize, compute: DType, depth: usize) -> bool {
        self.counted(value, compute).is_some()
            || self.function_of(value, compute).filter(|_| depth > 0).is_some_and(|at| {
                self.graph.nodes[at].inputs.iter().all(|read| self.is_of_positions(read.value, compute, depth - 1))
            })
    }

    /// Adds `term` of `inputs` to `expression`, with the functions that make them as far as those vary along both sides
    /// of the matrix, or are of positions.
    fn express(&mut self, expression: &mut Expression, term: &Pointwise, inputs: &[usize], matrix: Matrix) -> Arg {
        for &value in inputs {
            if expression.known.contains_key(&value) {
                continue;
            }
            let sides = [matrix.row, matrix.column].map(|side| self.has(value, side));
            let opens = sides == [true; 2]
                || (sides.contains(&true) && self.is_of_positions(value, matrix.compute, POSITION_DEPTH));
            let arg = match self.function_of(value, matrix.compute).filter(|_| opens && expression.opened < MOST_NODES)
            {
                Some(writer) => {
                    expression.opened += 1;
                    let (node, inputs) = (self.graph.nodes[writer].clone(), self.open(value, writer));
                    let arg = self.express(expression, &node.term, &inputs, matrix);
                    expression.statements.extend(node.statements);
                    arg
                }
                None => {
                    expression.leaves.push(value);
                    Arg::operand(expression.leaves.len() - 1)
                }
            };
            expression.known.insert(value, arg);
        }
        expression.ops.inline(term, |operand| expression.known[&inputs[operand]])
    }

    /// `value` as a score, if it is one. The statements that it is made of are added to `statements`.
    fn score(&mut self, value: usize, matrix: Matrix, statements: &mut Vec<Arc<str>>) -> Option<Score> {
        let at = self.writer(value).filter(|&at| self.fits(at, matrix.compute))?;
        let node = self.graph.nodes[at].clone();
        if node.reducer != Reducer::Sum || !self.reduces(&node) {
            return None;
        }
        let (inputs, mut expression) = (self.open(value, at), Expression::default());
        let result = self.express(&mut expression, &node.term, &inputs, matrix);
        let &[first, second] = &expression.leaves[..] else { return None };
        let sides = |value: usize| [matrix.row, matrix.column].map(|side| self.has(value, side));
        let is_swapped = match [first, second].map(sides) {
            [[true, false], [false, true]] => false,
            [[false, true], [true, false]] => true,
            _ => return None,
        };
        let mut term = expression.ops.ending_with(result);
        if is_swapped && term != Pointwise::product(2) {
            let swap = |arg: Arg| if let Arg::Operand(at) = arg { Arg::Operand(1 - at) } else { arg };
            term = term.ops().iter().map(|op| op.map(swap)).collect();
        }
        let depth: Modes = self.span([first, second]).into_iter().filter(|&mode| !self.has(value, mode)).collect();
        // With more terms than columns the score is smaller than its first factor, and may as well be stored.
        if self.size(&depth) > self.graph.extents[matrix.column] as f64 {
            return None;
        }
        statements.extend(expression.statements.into_iter().chain(node.statements));
        Some(Score { node: at, factors: if is_swapped { [second, first] } else { [first, second] }, term, depth })
    }

    /// `term` of `inputs` as the elements of `matrix`. `None` if they read too many tensors.
    pub(super) fn elements_of(&mut self, term: &Pointwise, inputs: &[usize], matrix: Matrix) -> Option<Elements> {
        enum Leaf {
            Score(usize),
            Position(usize),
            Extra(usize),
        }
        let mut expression = Expression::default();
        let result = self.express(&mut expression, term, inputs, matrix);
        let (mut scores, mut extras, mut leaves, mut statements) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for &value in &expression.leaves {
            let counted = self.counted(value, matrix.compute);
            leaves.push(if let Some(side) = [matrix.row, matrix.column].iter().position(|&it| Some(it) == counted) {
                Leaf::Position(side)
            } else if let Some(score) = self.score(value, matrix, &mut statements) {
                scores.push(score);
                Leaf::Score(scores.len() - 1)
            } else {
                extras.push(value);
                Leaf::Extra(extras.len() - 1)
            });
        }
        let rename = |arg: Arg| match arg {
            Arg::Operand(at) => Arg::operand(match leaves[usize::from(at)] {
                Leaf::Score(number) => number,
                Leaf::Position(side) => scores.len() + side,
                Leaf::Extra(number) => scores.len() + 2 + number,
            }),
            other => other,
        };
        let term: Pointwise = expression.ops.ops().iter().map(|op| op.map(rename)).collect();
        let term = term.ending_with(rename(result));
        statements.extend(expression.statements);
        (scores.len() <= MOST_SCORES && extras.len() <= MOST_EXTRAS).then_some(Elements {
            term,
            scores,
            extras,
            statements,
        })
    }
}
