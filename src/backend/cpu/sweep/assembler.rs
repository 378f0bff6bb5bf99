//! Lays out a sweep's scratch memory, and turns expressions and reductions of a tile into lists of passes over it.

use super::lanes::{self, Function, Instruction, VECTOR, Vectors};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tape;
use crate::program::{Arg, Op, Pointwise};
use crate::types::{Binary, DType, Unary};

/// The cycles of a simple pass for each vector, and to start one. With these, the times of sweeps on a Xeon stand to their
/// prices as those of the separate steps do.
const VECTOR_CYCLES: f64 = 1.25;
const PASS_CYCLES: f64 = 20.0;

/// A number that lies in every lane of a vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Constant {
    /// One of the run's.
    Scalar(usize),
    Literal(f64),
}

pub(super) struct Assembler {
    isa: Isa,
    dtype: DType,
    /// The vectors of a column, and the most columns of a tile.
    pub sides: [usize; 2],
    /// The columns of the tile at hand.
    pub columns: usize,
    /// The scratch memory so far.
    pub bytes: usize,
    pub constants: Vec<(Constant, Vectors)>,
    /// The starts of tiles that hold nothing that is still needed.
    free: Vec<usize>,
    instructions: Vec<Instruction>,
    cycles: f64,
}

pub(super) fn binary(binary: Binary) -> Function {
    Function::Of(Op::Binary(binary, Arg::Operand(0), Arg::Operand(1)))
}

pub(super) const COPY: Function = Function::Of(Op::Unary(Unary::Identity, Arg::Operand(0)));

impl Vectors {
    /// The columns from this one on.
    pub fn from(self, column: usize) -> Vectors {
        Vectors { start: self.start + column * self.across, ..self }
    }

    /// One column, which stands for all.
    pub fn column(self, column: usize) -> Vectors {
        Vectors { across: 0, ..self.from(column) }
    }
}

impl Assembler {
    pub fn new(isa: Isa, dtype: DType, sides: [usize; 2]) -> Assembler {
        let (constants, free, instructions) = Default::default();
        Assembler { isa, dtype, sides, columns: sides[1], bytes: 0, constants, free, instructions, cycles: 0.0 }
    }

    /// New scratch memory, which starts on a vector.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let start = self.bytes;
        self.bytes += bytes.next_multiple_of(VECTOR);
        start
    }

    /// A new tile of so many columns.
    pub fn dense(&mut self, columns: usize) -> Vectors {
        let across = self.sides[0] * VECTOR;
        Vectors { start: self.reserve(columns * across), down: VECTOR, across }
    }

    /// Room for a value that varies along the rows or not, and along the columns or not, until it is released.
    pub fn temporary(&mut self, [down, across]: [bool; 2]) -> Vectors {
        let start = self.free.pop().unwrap_or_else(|| self.dense(self.sides[1]).start);
        let pitch = if down { self.sides[0] * VECTOR } else { VECTOR };
        Vectors { start, down: if down { VECTOR } else { 0 }, across: if across { pitch } else { 0 } }
    }

    pub fn release(&mut self, temporary: Vectors) {
        self.free.push(temporary.start);
    }

    pub fn constant(&mut self, constant: Constant) -> Vectors {
        self.constants.iter().find(|known| known.0 == constant).map(|known| known.1).unwrap_or_else(|| {
            let vector = Vectors { start: self.reserve(VECTOR), ..Vectors::default() };
            self.constants.push((constant, vector));
            vector
        })
    }

    /// Appends a pass that writes so many columns of `to`, or its only one.
    pub fn over(&mut self, columns: usize, to: Vectors, function: Function, from: &[Vectors]) {
        let sides = [if to.down > 0 { self.sides[0] } else { 1 }, if to.across > 0 { columns } else { 1 }];
        let op = match function {
            Function::Of(op) => op,
            Function::Power => Op::Unary(Unary::Exp, Arg::Operand(0)),
            _ => Op::Unary(Unary::Identity, Arg::Operand(0)),
        };
        let lanes = (VECTOR / self.dtype.size()) as f64;
        let each = lanes * tape::cycles(&[op].into_iter().collect(), self.dtype, VECTOR_CYCLES / lanes);
        self.cycles += PASS_CYCLES + (sides[0] * sides[1]) as f64 * each;
        let from = std::array::from_fn(|at| *from.get(at).unwrap_or(&from[0]));
        let mut instruction = Instruction { pass: lanes::pass(self.isa, self.dtype, function), to, from, sides };
        // Whole tiles and numbers are one run each.
        if from.iter().chain([&to]).all(|it| it.across == sides[0] * it.down) {
            instruction.from.iter_mut().chain([&mut instruction.to]).for_each(|it| it.across = it.down);
            instruction.sides = [1, sides[0] * sides[1]];
        }
        self.instructions.push(instruction);
    }

    /// Appends a pass over the columns of the tile at hand.
    pub fn pass(&mut self, to: Vectors, function: Function, from: &[Vectors]) {
        self.over(self.columns, to, function, from);
    }

    /// The instructions since the last call, and their cycles.
    pub fn take(&mut self) -> (Vec<Instruction>, f64) {
        (std::mem::take(&mut self.instructions), std::mem::take(&mut self.cycles))
    }

    /// The value of `expression`, as a whole tile in a temporary. The operands that are `owned` are temporaries, which this
    /// releases or uses again.
    pub fn evaluate(&mut self, expression: &Pointwise, operands: &[Vectors], owned: usize) -> Vectors {
        let mut results: Vec<Vectors> = Vec::new();
        let is_temporary = |arg: Arg| match arg {
            Arg::Operand(at) => usize::from(at) < owned,
            Arg::Result(_) => true,
            Arg::Scalar(_) => false,
        };
        (0..owned).filter(|&at| !expression.uses(Arg::operand(at))).for_each(|at| self.release(operands[at]));
        for (at, &op) in expression.ops().iter().enumerate() {
            let mut place = |arg: Arg| match arg {
                Arg::Operand(index) => operands[usize::from(index)],
                Arg::Result(index) => results[usize::from(index)],
                Arg::Scalar(index) => self.constant(Constant::Scalar(index.into())),
            };
            let from: Vec<Vectors> = op.args().map(&mut place).collect();
            let ends = |&(arg, _): &(Arg, &Vectors)| is_temporary(arg) && !expression.is_used_after(arg, at);
            let mut spent: Vec<Vectors> = op.args().zip(&from).filter(ends).map(|it| *it.1).collect();
            spent.sort_by_key(|it| it.start);
            spent.dedup();
            let shape = |it: &Vectors| [it.down > 0, it.across > 0];
            let varies = [0, 1].map(|side| at + 1 == expression.ops().len() || from.iter().any(|it| shape(it)[side]));
            let same = spent.iter().position(|it| shape(it) == varies).map(|at| spent.remove(at));
            let to = same.unwrap_or_else(|| self.temporary(varies));
            self.pass(to, Function::Of(op), &from);
            spent.into_iter().for_each(|it| self.release(it));
            results.push(to);
        }
        results.pop().unwrap_or(operands[0])
    }

    /// Reduces the columns of `tile` to the one at `to`, by halves.
    pub fn fold(&mut self, to: Vectors, join: Function, mut tile: Vectors) {
        let (halves, mut count) = (self.temporary([true; 2]), self.columns);
        while count > 2 {
            let half = count / 2;
            self.over(half, halves, join, &[tile, tile.from(count - half)]);
            if count % 2 == 1 && tile != halves {
                self.pass(halves.column(half), COPY, &[tile.column(half)]);
            }
            (tile, count) = (halves, count - half);
        }
        self.pass(to, if count == 2 { join } else { COPY }, &[tile.column(0), tile.column(count - 1)]);
        self.release(halves);
    }
}
