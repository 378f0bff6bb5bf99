//! The kernels for tables of sums and of dot products, and their records.
//!
//! | Records of | Entries |
//! |---|---|
//! | A piece | its problem, its first output, its end |
//! | A problem | its first segment, their end, the output's offset; the output's strides; a divisor for each extent but the last |
//! | A segment | both offsets, both steps; the strides of `x`; those of `y`; the terms |

use super::{Blocks, Records};
use crate::backend::gpu::kernel::{Builder, Divisor, Expr, Memory, Unroll, Value, Variable, reciprocal};
use crate::program::Place;
use crate::program::block_sparse::{Kind, Problem, ProblemTable, RANK};
use crate::types::{Binary, DType};

const PIECE: usize = 4;
const PROBLEM: usize = 8 + 4 * (RANK - 1);
const SEGMENT: usize = 16;

/// The threads of a block that adds short sums. Each run of 32 has adjacent outputs, and each thread so many of them.
const THREADS: usize = 128;
const RUN: usize = 32;
const HELD: usize = 4;

/// A piece of a large table takes so many turns of its block, which spreads the cost of reading its records.
const MOST_TURNS: usize = 4;
const LEAST_PIECES: usize = 8192;

/// The threads that share a dot product. Their sums are added up by the square root of that, and then by one.
const LANES: usize = 64;

/// A block does dot products until they have so many terms, but no more than so many.
const PIECE_TERMS: usize = 4096;
const MOST_DOTS: usize = 16;

/// Appends the table's records. The same share of each problem of a family comes together, so the L2 cache serves all
/// but the first.
pub(super) fn describe(table: &ProblemTable, records: &mut Records) -> Blocks {
    let segments = records.end();
    for segment in &table.segments {
        let [x, y] = segment.factors;
        [[x.offset, y.offset, x.step, y.step], x.strides, y.strides, [segment.terms, 0, 0, 0]]
            .into_iter()
            .for_each(|own| records.push(own));
    }
    let problems = records.end();
    for problem in &table.problems {
        let [first, end] = [problem.segments.start, problem.segments.end].map(|at| segments + at * SEGMENT);
        records.push([first, end, problem.offset, 0]);
        records.push(problem.strides);
        for &extent in &problem.extents[..RANK - 1] {
            let (multiplier, shift) = reciprocal(extent, 8 * records.index_size());
            records.push([extent, multiplier as usize, shift as usize, 0]);
        }
    }
    let (start, outputs) = (records.end(), table.problems.iter().map(Problem::outputs).sum::<usize>());
    let turns = (outputs / (THREADS * HELD * LEAST_PIECES)).clamp(1, MOST_TURNS);
    let length = |problem: &Problem| match table.kind {
        Kind::Dots => (PIECE_TERMS / table.terms(problem).max(1)).clamp(1, MOST_DOTS),
        _ => THREADS * HELD * turns,
    };
    let mut pieces = Vec::new();
    for family in table.families() {
        for number in family {
            let (problem, record) = (&table.problems[number], problems + number * PROBLEM);
            let (outputs, length) = (problem.outputs(), length(problem));
            let piece = |first: usize| (first as f64 / outputs as f64, [record, first, outputs.min(first + length), 0]);
            pieces.extend((0..outputs).step_by(length).map(piece));
        }
        pieces.sort_by(|first, second| first.0.total_cmp(&second.0));
        pieces.drain(..).for_each(|(_, piece)| records.push(piece));
    }
    Blocks::new(start..records.end(), PIECE)
}

/// What a kernel may leave out, since no problem of its table needs it.
struct Form {
    /// 2 or [`RANK`].
    rank: usize,
    /// Whether `y` differs between a problem's outputs.
    varies: bool,
    /// Whether a segment has several terms.
    loops: bool,
}

/// A block's view of its problem.
struct Reader<'b> {
    b: &'b Builder,
    form: Form,
    records: Place,
    x: Memory<'b>,
    y: Option<Memory<'b>>,
    segments: [Expr<'b>; 2],
    divisors: Vec<Divisor<'b>>,
}

fn offset<'b>(first: Expr<'b>, strides: [Expr<'b>; 4], index: &[Expr<'b>]) -> Expr<'b> {
    index.iter().zip(strides).fold(first, |sum, (&at, stride)| sum + at * stride)
}

impl<'b> Reader<'b> {
    /// The coordinates of an output.
    fn index(&self, mut number: Expr<'b>) -> Vec<Expr<'b>> {
        let mut index = Vec::new();
        for divisor in &self.divisors {
            let digit;
            (number, digit) = divisor.div_rem(number);
            index.push(digit);
        }
        index.push(number);
        index
    }

    /// Adds to the total of each output the terms of every segment from `first` on, `apart` terms apart.
    fn add(&self, outputs: &[(Vec<Expr<'b>>, Variable<'b>)], first: Expr<'b>, apart: usize) {
        let (b, record) = (self.b, |at: Expr<'b>| self.b.record(self.records, at));
        b.stride(
            self.segments[0],
            self.segments[1],
            SEGMENT,
            Unroll::By(if self.form.loops { 1 } else { 2 }),
            |segment| {
                let [x_offset, y_offset, x_step, y_step] = record(segment);
                let (x_strides, y_strides) = (record(segment + 4), self.form.varies.then(|| record(segment + 8)));
                let find = |(index, _): &(Vec<Expr<'b>>, _)| {
                    [offset(x_offset, x_strides, index), y_strides.map_or(y_offset, |own| offset(y_offset, own, index))]
                };
                let offsets: Vec<_> = outputs.iter().map(find).collect();
                let add_term = |term: Expr<'b>| {
                    let factor = |at: Expr<'b>| self.y.map(|y| y.get(at + term * y_step));
                    let shared = if self.form.varies { None } else { factor(y_offset) };
                    let load = |&[x, y]: &[Expr<'b>; 2]| (self.x.get(x + term * x_step), shared.or_else(|| factor(y)));
                    for ((x, y), (_, total)) in offsets.iter().map(load).collect::<Vec<_>>().into_iter().zip(outputs) {
                        total.set(y.map_or_else(|| total.get().binary(Binary::Add, x), |y| x.mul_add(y, total.get())));
                    }
                };
                match self.form.loops {
                    true => b.stride(first, record(segment + 12)[0], apart, Unroll::By(4), add_term),
                    false => add_term(first),
                }
            },
        );
    }
}

/// The sum of every thread's `own`, in the first thread.
fn gather<'b>(b: &'b Builder, own: Value<'b>, finish: impl FnOnce(Value<'b>)) {
    let (side, dtype) = (LANES.isqrt(), own.dtype);
    let (lanes, rows) = (b.workgroup(dtype, LANES), b.workgroup(dtype, side));
    let sum = |memory: Memory<'b>, first: Expr<'b>, apart: usize| {
        (1..side).fold(memory.get(first), |sum, at| sum.binary(Binary::Add, memory.get(first + at * apart)))
    };
    lanes.set(b.thread(), own);
    b.barrier();
    b.when(b.thread().lt(side), || rows.set(b.thread(), sum(lanes, b.thread(), side)));
    b.barrier();
    b.when(b.thread().equals(0), || finish(sum(rows, b.index(0), 1)));
}

fn emit(b: &Builder, table: &ProblemTable, (records, dtype): (Place, DType), start: usize) {
    let form = Form {
        rank: if table.problems.iter().all(|problem| problem.extents[2] == 1) { 2 } else { RANK },
        varies: table.segments.iter().any(|segment| segment.factors[1].strides != [0; RANK]),
        loops: table.kind == Kind::Dots || table.segments.iter().any(|segment| segment.terms > 1),
    };
    let [problem, first, end, _] = b.record(records, b.param(start) + b.block() * PIECE);
    let ([first_segment, last_segment, origin, _], strides) =
        (b.record(records, problem), b.record(records, problem + 4));
    let divisors =
        (1..form.rank).map(|axis| Divisor::from_record(b.record(records, problem + (4 + 4 * axis)))).collect();
    let (x, y, output) = (b.buffer(table.x, dtype), table.y.map(|y| b.buffer(y, dtype)), b.buffer(table.output, dtype));
    let reader = Reader { b, form, records, x, y, segments: [first_segment, last_segment], divisors };
    let begin = |number| (reader.index(number), b.variable(b.value(dtype, 0)));
    let store = |index: &[_], total| {
        let at = offset(origin, strides, index);
        output.set(at, if table.accumulates { output.get(at).binary(Binary::Add, total) } else { total });
    };
    if table.kind == Kind::Dots {
        return b.stride(first, end, 1, Unroll::By(1), |number| {
            let own = [begin(number)];
            reader.add(&own, b.thread(), LANES);
            gather(b, own[0].1.get(), |total| store(&own[0].0, total));
        });
    }
    let (run, lane) = b.thread().div_rem(RUN);
    b.stride(first + run * (RUN * HELD) + lane, end, THREADS * HELD, Unroll::By(1), |number| {
        // An output past the end repeats the last one, and is not stored.
        let own: Vec<_> = (0..HELD).map(|at| begin((number + at * RUN).min(end - 1))).collect();
        reader.add(&own, b.index(0), 1);
        for (at, (index, total)) in own.iter().enumerate() {
            b.when((number + at * RUN).lt(end), || store(index, total.get()));
        }
    });
}

/// The kernel whose first block has the piece at entry `start`.
pub(super) fn kernel(table: &ProblemTable, records: &Records, start: usize) -> Builder {
    let (name, threads) = if table.kind == Kind::Dots { ("table_of_dots", LANES) } else { ("table_of_sums", THREADS) };
    let builder = Builder::new(name, threads, records.is_wide);
    emit(&builder, table, (records.place, records.dtype), start);
    builder
}
