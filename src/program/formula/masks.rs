//! Skips the work that a comparison of indices masks.
//!
//! A mode of the results is cut into bands. For each band, interval arithmetic finds the range of a reduced mode outside
//! which every term is its reducer's identity, and the band becomes a graph of its own with only that range.

use std::ops::Range;

use super::typing;
use super::{Finished, Numbers, Source};
use crate::program::{Arg, Comparison, Graph, Node, Op, Pointwise, Read};
use crate::types::{Binary, DType, Mode, Reducer, Unary};

/// With so many bands, a triangle's work is within an eighth of its area. Each band has kernels of its own.
const MOST_BANDS: usize = 8;
/// Bands and ranges start at multiples of this, which keeps tensors aligned and tiles full.
const GRANULE: usize = 64;
/// Every dtype that positions are computed in holds the integers up to this.
pub(super) const EXACT: f64 = typing::EXACT[0];

/// The least and the greatest that some values can be, if that is known. They are exact integers, or all one number.
pub(super) type Interval = Option<[f64; 2]>;

pub(super) fn point(value: f64) -> Interval {
    (!value.is_nan()).then_some([value; 2])
}

pub(super) fn identity(reducer: Reducer) -> Interval {
    match reducer {
        Reducer::Sum => point(0.0),
        Reducer::Product => point(1.0),
        Reducer::Max => point(f64::NEG_INFINITY),
        Reducer::Min => point(f64::INFINITY),
        _ => None,
    }
}

/// The truth that `always` holds or `never` holds, or else either.
fn truth(always: bool, never: bool) -> Interval {
    Some([f64::from(u8::from(always)), f64::from(u8::from(!never))])
}

pub(super) fn apply(op: Op, get: impl Fn(Arg) -> Interval) -> Interval {
    const LOWEST: f64 = f64::NEG_INFINITY;
    let is = |arg: Arg, value: f64| get(arg) == point(value);
    let exact = |arg: Arg| get(arg).filter(|ends| ends.iter().all(|end| end.abs() <= EXACT && end.fract() == 0.0));
    let spanning = |ends: [f64; 4]| {
        let ends = [f64::min, f64::max].map(|pick| ends.into_iter().fold(ends[0], pick));
        ends.iter().all(|end| end.abs() <= EXACT).then_some(ends)
    };
    match op {
        Op::Select(condition, a, _) if is(condition, 1.0) => get(a),
        Op::Select(condition, _, b) if is(condition, 0.0) => get(b),
        // A masked factor and a masked score prevail, as they do over any finite number.
        Op::Binary(Binary::Multiply, a, b) if is(a, 0.0) || is(b, 0.0) => point(0.0),
        Op::Binary(Binary::Divide, a, _) if is(a, 0.0) => point(0.0),
        Op::Binary(Binary::Add | Binary::Subtract, a, _) if is(a, LOWEST) => point(LOWEST),
        Op::Binary(Binary::Add, _, b) if is(b, LOWEST) => point(LOWEST),
        Op::Binary(Binary::Multiply | Binary::Divide, a, b) if is(a, LOWEST) => {
            get(b).filter(|ends| ends[0] >= f32::MIN_POSITIVE.into() && ends[1] <= f32::MAX.into()).and(point(LOWEST))
        }
        Op::Unary(Unary::Exp, x) if is(x, LOWEST) => point(0.0),
        Op::Unary(Unary::Negate, x) => get(x).map(|[low, high]| [-high, -low]),
        Op::Unary(Unary::Abs, x) => exact(x).map(|[low, high]| [low.max(-high).max(0.0), high.max(-low)]),
        Op::Binary(binary, a, b) => {
            let ([a, b], [c, d]) = (exact(a)?, exact(b)?);
            let join: fn(f64, f64) -> f64 = match binary {
                Binary::Add => |x, y| x + y,
                Binary::Subtract => |x, y| x - y,
                Binary::Multiply => |x, y| x * y,
                Binary::Min => f64::min,
                Binary::Max => f64::max,
                _ => return None,
            };
            spanning([join(a, c), join(a, d), join(b, c), join(b, d)])
        }
        Op::Compare(comparison, a, b) => {
            let Some(([a, b], [c, d])) = exact(a).zip(exact(b)) else { return truth(false, false) };
            let (same, apart) = (a == d && b == c, b < c || d < a);
            match comparison {
                Comparison::Less => truth(b < c, a >= d),
                Comparison::LessOrEqual => truth(b <= c, a > d),
                Comparison::Equal => truth(same, apart),
                Comparison::NotEqual => truth(apart, same),
            }
        }
        _ => None,
    }
}

/// A box of two modes of a formula: a kept one, and a reduced one.
struct Corner<'a> {
    finished: &'a Finished,
    numbers: &'a Numbers,
    ranges: [(Mode, Range<usize>); 2],
}

impl Corner<'_> {
    fn evaluate(&self, expression: &Pointwise, compute: DType, operands: &[Interval]) -> Interval {
        let mut results: Vec<Interval> = Vec::new();
        let get = |results: &[Interval], arg: Arg| match arg {
            Arg::Operand(index) => operands.get(usize::from(index)).copied().flatten(),
            Arg::Scalar(index) => point(self.numbers.known(index.into())?.parts().0),
            Arg::Result(index) => results[usize::from(index)],
        };
        // Other dtypes wrap, or have a second part.
        let is_plain = matches!(compute, DType::F32 | DType::F64 | DType::I32 | DType::I64);
        for &op in expression.ops() {
            results.push(if is_plain { apply(op, |arg| get(&results, arg)) } else { None });
        }
        get(&results, expression.result()).filter(|_| is_plain)
    }

    fn load(&self, read: &Read, compute: DType, values: &[Interval]) -> Interval {
        let Finished { graph, sources, .. } = self.finished;
        let value = &graph.values[read.value];
        let element = match (value.argument.as_ref().map(|argument| sources[argument.index]), &value.modes[..]) {
            (Some(Source::Positions { count, .. }), &[mode]) => {
                let range = self.ranges.iter().find(|own| own.0 == mode).map_or(0..count, |own| own.1.clone());
                Some([range.start as f64, range.end as f64 - 1.0]).filter(|ends| ends[1] <= EXACT)
            }
            _ => values[read.value],
        };
        let keeps_value = compute.is_float() || !value.dtype.is_float();
        self.evaluate(&read.prologue, compute, &[element.filter(|_| keeps_value)])
    }

    /// Whether every term of every reduction along the second mode is the reducer's identity throughout the box.
    fn is_masked(&self) -> bool {
        let (graph, reduced) = (&self.finished.graph, self.ranges[1].0);
        let mut values: Vec<Interval> = vec![None; graph.values.len()];
        for node in &graph.nodes {
            let load = |read: &Read| self.load(read, node.compute, &values);
            let term = self.evaluate(&node.term, node.compute, &node.inputs.iter().map(load).collect::<Vec<_>>());
            let identity = identity(node.reducer);
            if reduces(graph, node).any(|mode| mode == reduced) && (identity.is_none() || term != identity) {
                return false;
            }
            let total = if reduces(graph, node).next().is_some() { None } else { term };
            let operands: Vec<Interval> = [total].into_iter().chain(node.epilogue.inputs.iter().map(load)).collect();
            let (value, dtype) =
                (self.evaluate(&node.epilogue.expression, node.compute, &operands), graph.values[node.output].dtype);
            let is_kept = |ends: &[f64; 2]| dtype == node.compute || ends.iter().all(|end| [0.0, 1.0].contains(end));
            values[node.output] = value.filter(is_kept);
        }
        true
    }
}

fn reduces<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = Mode> + 'a {
    let modes = node.inputs.iter().flat_map(|read| graph.values[read.value].modes.iter().copied());
    modes.filter(|mode| !graph.values[node.output].modes.contains(mode))
}

/// The first of `0..count` at which `holds` does, or else `count`. Whatever it returns below that was tried.
fn bisect(count: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut range = 0..count;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if holds(middle) { range.start..middle } else { middle + 1..range.end };
    }
    range.end
}

impl Finished {
    /// Graphs that together give the results with less work, on arguments that are added to the sources; none if no work
    /// can be skipped. `can_slice` tells which modes the graph can be cut along.
    pub fn bands(&mut self, numbers: &Numbers, can_slice: impl Fn(&Graph, Mode) -> bool) -> Vec<Graph> {
        let graph = &self.graph;
        let is_held =
            |node: &Node| self.source(node.output).is_some_and(|source| matches!(source, Source::Held { .. }));
        let positions =
            (0..graph.values.len()).filter(|&value| matches!(self.source(value), Some(Source::Positions { .. })));
        let mut modes: Vec<Mode> = positions.flat_map(|value| graph.values[value].modes.clone()).collect();
        modes.sort_unstable();
        modes.dedup();
        let views = || graph.values.iter().flat_map(|value| &value.view).flat_map(|view| &view.renames);
        modes.retain(|&mode| {
            graph.extents[mode] >= 2 * GRANULE && views().all(|rename| rename.0 != mode && rename.1 != mode)
        });
        let results =
            |mode: Mode| graph.writers().filter(|node| graph.values[node.output].modes.contains(&mode)).count();
        let kept = modes.iter().filter(|&&mode| results(mode) == graph.writers().count() && can_slice(graph, mode));
        let pairs = kept
            .flat_map(|&kept| modes.iter().filter(|&&mode| results(mode) == 0).map(move |&reduced| [kept, reduced]));
        let skips = |(modes, boxes): &([Mode; 2], Vec<[Range<usize>; 2]>)| {
            boxes.iter().any(|own| own[1].len() < graph.extents[modes[1]])
        };
        let found = pairs
            .filter(|_| !graph.writers().any(is_held) && graph.nodes.iter().all(|node| node.sweep.is_none()))
            .map(|pair| (pair, self.boxes(numbers, pair)))
            .find(skips);
        found.map_or(Vec::new(), |(modes, boxes)| boxes.iter().map(|ranges| self.narrowed(modes, ranges)).collect())
    }

    fn source(&self, value: usize) -> Option<Source> {
        self.graph.values[value].argument.as_ref().map(|argument| self.sources[argument.index])
    }

    /// The bands of the kept mode, each with the range of the reduced mode that it needs. No range is shorter than a granule.
    fn boxes(&self, numbers: &Numbers, [kept, reduced]: [Mode; 2]) -> Vec<[Range<usize>; 2]> {
        let [rows, columns] = [kept, reduced].map(|mode| self.graph.extents[mode] / GRANULE);
        let edge =
            |mode: Mode, at: usize, last: usize| if at == last { self.graph.extents[mode] } else { at * GRANULE };
        let (bands, column) = (rows.min(MOST_BANDS), |at: usize| edge(reduced, at, columns));
        let band = |band: usize| {
            let [start, end] = [band, band + 1].map(|band| edge(kept, rows * band / bands, rows));
            let is_masked = |range: Range<usize>| {
                let ranges = [(kept, start..end), (reduced, column(range.start)..column(range.end))];
                Corner { finished: self, numbers, ranges }.is_masked()
            };
            let last = 1 + bisect(columns - 1, |at| is_masked(at + 1..columns));
            let first = last - 1 - bisect(last - 1, |back| is_masked(0..last - 1 - back));
            [start..end, column(first)..column(last)]
        };
        (0..bands).map(band).collect()
    }

    /// The graph for these ranges of two modes.
    fn narrowed(&mut self, modes: [Mode; 2], ranges: &[Range<usize>; 2]) -> Graph {
        let mut graph = self.graph.clone();
        modes.iter().zip(ranges).for_each(|(&mode, range)| graph.extents[mode] = range.len());
        for value in &mut graph.values {
            let Some(argument) = &mut value.argument else { continue };
            let start =
                |mode: &Mode| modes.iter().position(|own| own == mode).map_or(0, |at| ranges[at].start as isize);
            let offset = value.modes.iter().zip(&argument.strides).map(|(mode, stride)| start(mode) * stride).sum();
            self.sources.push(Source::Moved { of: argument.index, offset });
            argument.index = self.sources.len() - 1;
        }
        graph
    }
}
