//! The state of a row: how it starts, merges and ends in the outputs; and the kernel that merges the parts' states.
//!
//! A state is a list of numbers, laid out as [`Swept::fields`] says. In the workspace the states lie one after another, by
//! part, entry of the batch and row.

use super::Grid;
use crate::backend::gpu::Launch;
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Unroll, Value, read, write};
use crate::program::sweep::{self, RowState, Swept};
use crate::program::{Access, Place};
use crate::types::{Binary, Reducer, Unary};

const MERGING_THREADS: usize = 128;

/// Whether an offset needs more than 32 bits.
pub(super) fn is_wide(swept: Swept<'_>) -> bool {
    let reaches = swept.step.accesses().map(|access| swept.step.reach(access));
    reaches.map(|(before, after)| before.saturating_add(after)).chain([swept.step.outputs()]).max() > Some(1 << 30)
}

/// One entry of the batch of a sweep.
pub(super) struct Entry<'a, 'b> {
    pub b: &'b Builder,
    pub swept: Swept<'a>,
    number: Expr<'b>,
    coordinates: Vec<Expr<'b>>,
}

/// A tensor within one entry of the batch, along two of its axes.
#[derive(Clone, Copy)]
pub(super) struct Plane<'b> {
    pub memory: Memory<'b>,
    origin: Expr<'b>,
    strides: [Expr<'b>; 2],
}

impl<'b> Plane<'b> {
    pub fn at(&self, [first, second]: [Expr<'b>; 2]) -> Expr<'b> {
        self.origin + first * self.strides[0] + second * self.strides[1]
    }

    /// Whether the tensor varies along each of the two axes.
    pub fn varies(&self) -> [bool; 2] {
        self.strides.map(|stride| stride.constant() != Some(0))
    }
}

impl<'a, 'b> Entry<'a, 'b> {
    pub fn new(b: &'b Builder, swept: Swept<'a>, number: Expr<'b>) -> Entry<'a, 'b> {
        let (mut rest, mut coordinates) = (number, vec![number; swept.batch().len()]);
        for (axis, &extent) in swept.batch().iter().enumerate().skip(1).rev() {
            (rest, coordinates[axis]) = rest.div_rem_param(extent);
            coordinates[0] = rest;
        }
        Entry { b, swept, number, coordinates }
    }

    pub fn plane(&self, access: &Access, axes: [usize; 2]) -> Plane<'b> {
        let (b, strides) = (self.b, &access.strides);
        let stride =
            |axis: usize| if let 0 | 1 = strides[axis] { b.index(strides[axis]) } else { b.param(strides[axis]) };
        let origin = self.coordinates.iter().enumerate().fold(b.index(0), |sum, (axis, &at)| sum + at * stride(axis));
        Plane { memory: b.tensor(access), origin, strides: axes.map(stride) }
    }

    /// The state of no columns, with so many totals.
    pub fn start(&self, totals: usize) -> Vec<Value<'b>> {
        let (b, compute) = (self.b, self.swept.step.compute);
        let (none, zero) = (b.identity(self.swept.padding(), compute), b.value(compute, 0));
        match self.swept.state() {
            RowState::Totals(_) => vec![none; totals],
            _ => [none, zero].into_iter().chain(std::iter::repeat_n(zero, totals)).collect(),
        }
    }

    /// What the powers of a row with this peak are relative to.
    pub fn shift(&self, peak: Value<'b>) -> Value<'b> {
        let lowest = self.b.real(peak.dtype, -sweep::largest(peak.dtype));
        peak.quick_max(lowest).unary(Unary::Negate).quick_max(lowest).unary(Unary::Negate)
    }

    /// What turns powers below the peak `from` into powers below the peak `to`.
    pub fn rescaling(&self, from: Value<'b>, to: Value<'b>) -> Value<'b> {
        self.shift(from).binary(Binary::Subtract, self.shift(to)).unary(Unary::Exp)
    }

    pub fn merge(&self, x: &[Value<'b>], y: &[Value<'b>]) -> Vec<Value<'b>> {
        let pairs = x.iter().zip(y);
        match self.swept.state() {
            RowState::Totals(reducer) => pairs.map(|(x, y)| x.merge(reducer, *y)).collect(),
            RowState::Best(reducer) => {
                let stays = x[0].beats(reducer, y[0]) | (!y[0].beats(reducer, x[0]) & x[1].beats(Reducer::Min, y[1]));
                pairs.map(|(x, y)| x.or_else(stays, *y)).collect()
            }
            RowState::Online => {
                let peak = x[0].quick_max(y[0]);
                let [first, second] = [x[0], y[0]].map(|own| self.rescaling(own, peak));
                let sum = |(x, y): (&Value<'b>, &Value<'b>)| x.mul_add(first, y.binary(Binary::Multiply, second));
                [peak].into_iter().chain(pairs.skip(1).map(sum)).collect()
            }
        }
    }

    /// A function that writes the outputs of a row at one place along the width, from the head of its state and the total
    /// for that place.
    pub fn finisher(&self) -> impl Fn([Expr<'b>; 2], &[Value<'b>]) + use<'a, 'b> {
        let swept = self.swept;
        let plane = |access: &Access| self.plane(access, [swept.row, swept.width]);
        let (first, second) = (plane(&swept.step.output), swept.step.indices.as_deref().map(plane));
        move |place: [Expr<'b>; 2], state: &[Value<'b>]| {
            let (output, other) = match (swept.state(), state) {
                (RowState::Online, &[_, total, sum]) => (sum.binary(Binary::Divide, total), None),
                // The peak has passed over any NaN, but the total has not.
                (RowState::Online, _) => (state[1], Some(state[1].or_else(state[1].is_nan(), state[0]))),
                _ => (state[0], state.get(1).copied()),
            };
            first.memory.set(first.at(place), output);
            second.iter().zip(other).for_each(|(plane, other)| plane.memory.set(plane.at(place), other));
        }
    }

    /// The workspace, and a function from a part and a row to the start of its state there.
    pub fn states(&self) -> (Memory<'b>, impl Fn(Expr<'b>, Expr<'b>) -> Expr<'b> + use<'b>) {
        let (b, swept, number) = (self.b, self.swept, self.number);
        let [entries, rows, fields] =
            [swept.entries(), swept.sides()[0], swept.fields().iter().sum()].map(|it| b.param(it));
        let start = move |part: Expr<'b>, row: Expr<'b>| ((part * entries + number) * rows + row) * fields;
        (b.buffer(Place::Workspace(0), swept.step.compute), start)
    }
}

/// The kernel that finishes a sweep from its parts, if it has several. A thread has one output.
pub(crate) fn merging(swept: Swept<'_>, grid: Grid) -> Option<Launch> {
    if grid.workspace(swept) == 0 {
        return None;
    }
    let (b, outputs) = (Builder::new("sweep_merge", MERGING_THREADS, is_wide(swept)), swept.step.outputs());
    let number = b.block() * MERGING_THREADS + b.thread();
    b.when(number.lt(b.param(outputs)), || {
        let (rest, place) = number.div_rem_param(swept.sides()[2]);
        let (entry, row) = rest.div_rem_param(swept.sides()[0]);
        let (entry, [head, totals]) = (Entry::new(&b, swept, entry), swept.fields());
        let state: Vec<_> = entry.start(totals.min(1)).into_iter().map(|first| b.variable(first)).collect();
        let (memory, start) = entry.states();
        b.repeat(b.param(grid.parts), Unroll::By(1), |part| {
            let field = |at: usize| memory.get(start(part, row) + if at < head { b.index(at) } else { place + head });
            write(&state, entry.merge(&read(&state), &(0..state.len()).map(field).collect::<Vec<_>>()));
        });
        entry.finisher()([row, place], &read(&state));
    });
    Some(b.finish(outputs.div_ceil(MERGING_THREADS)))
}
