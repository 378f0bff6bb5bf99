//! From positions on the sides to elements of the tensors.

use super::problem::{Problem, Side};
use crate::backend::gpu::kernel::{Builder, Divisor, Expr, Memory, Value};
use crate::program::Access;

/// Digits that count no further than this are constants of the kernel.
const CONSTANT_COUNT: usize = 16;

/// The code that decomposes an index on one side into its digits.
pub(super) struct Decomposition<'b> {
    side: &'b Side,
    /// For each digit but the last, unless its count is a constant.
    divisors: Vec<Option<Divisor<'b>>>,
    pub length: Expr<'b>,
    /// The extent of the padded axis.
    extent: Option<Expr<'b>>,
}

/// A position on a side.
pub(super) struct Position<'b> {
    digits: Vec<Expr<'b>>,
    pub inside: Expr<'b>,
}

impl<'b> Decomposition<'b> {
    pub fn new(b: &'b Builder, problem: &'b Problem<'b>, side: usize) -> Decomposition<'b> {
        let side = &problem.sides[side];
        let divided = side.digits.iter().take(side.digits.len().saturating_sub(1));
        Decomposition {
            side,
            divisors: divided.map(|digit| (digit.count > CONSTANT_COUNT).then(|| b.divisor(digit.count))).collect(),
            length: if side.digits.is_empty() { b.index(1) } else { b.param(side.length) },
            extent: side.padded.map(|axis| b.param(problem.step.extents[axis])),
        }
    }

    pub fn position(&self, index: Expr<'b>) -> Position<'b> {
        let (mut digits, mut rest) = (Vec::new(), index);
        for (digit, divisor) in self.side.digits.iter().zip(&self.divisors) {
            let (quotient, remainder) = divisor.map_or_else(|| rest.div_rem(digit.count), |by| by.div_rem(rest));
            digits.push(remainder);
            rest = quotient;
        }
        digits.push(rest);
        let parts = self.side.digits.iter().zip(&digits).filter(|(digit, _)| Some(digit.axis) == self.side.padded);
        let coordinate = parts.map(|(digit, &value)| value * digit.scale).reduce(|low, high| low + high);
        let inside = index.lt(self.length);
        Position { inside: coordinate.zip(self.extent).map_or(inside, |(at, extent)| inside & at.lt(extent)), digits }
    }
}

/// A tensor in a kernel.
pub(super) struct Operand<'b> {
    pub memory: Memory<'b>,
    /// For each digit of each side.
    strides: [Vec<Expr<'b>>; 4],
    zero: Expr<'b>,
}

impl<'b> Operand<'b> {
    pub fn new(b: &'b Builder, problem: &Problem<'_>, access: &Access) -> Operand<'b> {
        let memory = b.tensor(access);
        let strides = problem.sides.each_ref().map(|side| {
            let stride = |axis: usize, scale: usize| match access.strides[axis] {
                stride @ (0 | 1) => b.index(stride * scale as isize),
                stride => b.param(stride * scale as isize),
            };
            side.digits.iter().map(|digit| stride(digit.axis, digit.scale)).collect()
        });
        Operand { memory, strides, zero: b.index(0) }
    }

    /// Past the end of the side this is 0, so that it cannot overflow.
    pub fn offset(&self, side: usize, position: &Position<'b>) -> Expr<'b> {
        position.inside.select(self.unchecked_offset(side, position), 0)
    }

    pub fn unchecked_offset(&self, side: usize, position: &Position<'b>) -> Expr<'b> {
        position.digits.iter().zip(&self.strides[side]).fold(self.zero, |sum, (&digit, &stride)| sum + digit * stride)
    }
}

/// Where a tile's totals go.
pub(super) struct Sink<'a, 'b> {
    pub b: &'b Builder,
    pub problem: &'a Problem<'a>,
    pub sides: &'a [Decomposition<'b>; 4],
    /// Where the tile starts on each side.
    pub corner: [Expr<'b>; 4],
    /// Where this block's part of the sum starts in the output.
    pub origin: Expr<'b>,
    pub output: Operand<'b>,
    /// The epilogue's inputs.
    pub inputs: Vec<Operand<'b>>,
}

/// Whether a position on a side exists, and its offsets in the output and in the epilogue's inputs.
pub(super) struct Offsets<'b> {
    inside: Expr<'b>,
    output: Expr<'b>,
    inputs: Vec<Expr<'b>>,
}

impl<'b> Sink<'_, 'b> {
    /// `index` counts from the tile's corner.
    pub fn locate(&self, side: usize, index: Expr<'b>) -> Offsets<'b> {
        let position = self.sides[side].position(self.corner[side] + index);
        let offset = |operand: &Operand<'b>| operand.unchecked_offset(side, &position);
        let output = offset(&self.output);
        Offsets { inside: position.inside, output, inputs: self.inputs.iter().map(offset).collect() }
    }

    /// Finishes and stores the totals of consecutive columns, if they exist.
    pub fn store(&self, [batch, row, column]: [&Offsets<'b>; 3], totals: &[Value<'b>]) {
        self.b.when(batch.inside & row.inside & column.inside, || {
            let load = |(at, input): (usize, &Operand<'b>)| {
                input.memory.load(batch.inputs[at] + row.inputs[at] + column.inputs[at], totals.len())
            };
            let loaded: Vec<_> = self.inputs.iter().enumerate().map(load).collect();
            let finish = |(at, &total): (usize, _)| {
                let total = self.b.settled(self.problem.step, total);
                self.b.epilogue(self.problem.step, total, loaded.iter().map(|elements| elements[at]))
            };
            let values: Vec<_> = totals.iter().enumerate().map(finish).collect();
            self.output.memory.store(self.origin + batch.output + row.output + column.output, &values);
        });
    }
}
