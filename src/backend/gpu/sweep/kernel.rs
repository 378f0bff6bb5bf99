//! The portable kernel of a sweep.
//!
//! Each thread has a few rows and columns of a tile, and a state for each of those rows. The threads of a row merge their
//! states at the end. If the values are wide, the elements pass through workgroup memory to a second product, in which a
//! thread has the same rows and a few places along the width.

use super::state::{self, Entry, Plane};
use super::{Grid, RESIDENT, SIDE, Shape, THREADS, VALUE_COLUMNS, pitch};
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Unroll, Value, Variable, read, write};
use crate::backend::gpu::{Launch, Limits};
use crate::program::sweep::{RowState, Swept};
use crate::program::{Access, Input, pace};
use crate::types::{Binary, Reducer, Unary};

/// The parameter that numbers the first block of a launch.
pub(super) const FIRST_BLOCK: usize = 0;
/// A thread's neighbouring columns or places, which it loads as one vector.
const RUN: usize = 4;
/// So many neighbouring threads stage neighbouring terms, which fill a sector.
const STAGED_RUN: usize = 8;
/// The turns of a product's loop that are unrolled.
const UNROLLED: usize = 4;

type Rows<T> = Vec<Vec<T>>;

/// A tensor whose tiles pass through workgroup memory, where they lie term by term.
struct Staged<'b> {
    plane: Plane<'b>,
    array: Memory<'b>,
    /// The lines and the terms of a tile, and of the whole tensor.
    tile: [usize; 2],
    whole: [Expr<'b>; 2],
    terms_first: bool,
}

impl<'b> Staged<'b> {
    /// Copies the tile with this corner. What lies outside the tensor becomes 0.
    fn fill(&self, b: &'b Builder, corner: [Expr<'b>; 2]) {
        let [lines, terms] = self.tile;
        let run = if !self.terms_first { 1 } else { if terms % STAGED_RUN == 0 { STAGED_RUN } else { terms } };
        let fetch = |first: usize| {
            let number = b.thread() + first;
            let (rest, within) = number.div_rem(run);
            let (turn, line) = rest.div_rem(lines);
            let (term, is_own) =
                (turn * run + within, b.boolean(first + THREADS <= lines * terms) | number.lt(lines * terms));
            let place = [corner[0] + line, corner[1] + term];
            let exists = is_own & place[0].lt(self.whole[0]) & place[1].lt(self.whole[1]);
            (is_own, term * pitch(lines) + line, self.plane.memory.fetch(exists, self.plane.at(place), 1))
        };
        for (is_own, index, packet) in (0..lines * terms).step_by(THREADS).map(fetch).collect::<Vec<_>>() {
            b.when(is_own, || self.array.set(index, packet.unpack()[0]));
        }
    }

    /// One term of some lines, which come in runs.
    fn line(&self, term: Expr<'b>, lines: &[Expr<'b>]) -> Vec<Value<'b>> {
        lines.chunks(RUN).flat_map(|run| self.array.load(term * pitch(self.tile[0]) + run[0], run.len())).collect()
    }
}

struct Block<'a, 'b> {
    entry: Entry<'a, 'b>,
    shape: Shape,
    /// The rows, the columns and the width of the whole matrix.
    sides: [Expr<'b>; 3],
    first_row: Expr<'b>,
    /// The thread's rows and columns within a tile.
    rows: Vec<Expr<'b>>,
    columns: Vec<Expr<'b>>,
    /// The threads that a shuffle reaches, and memory through which the others exchange a number each.
    subgroup: usize,
    exchange: Memory<'b>,
}

/// The `count` columns or places of this thread within a tile.
fn interleaved(b: &Builder, count: usize) -> Vec<Expr<'_>> {
    let run = count.min(RUN);
    (0..count).map(|at| b.thread() % SIDE * run + (at / run * SIDE * run + at % run)).collect()
}

impl<'b> Block<'_, 'b> {
    fn staged(&self, access: &Access, axes: [usize; 2], tile: [usize; 2], whole: [Expr<'b>; 2]) -> Staged<'b> {
        let array = self.entry.b.workgroup(self.entry.swept.step.compute, tile[1] * pitch(tile[0]));
        let [lines, terms] = axes.map(|axis| pace(access.strides[axis]));
        Staged { plane: self.entry.plane(access, axes), array, tile, whole, terms_first: terms < lines }
    }

    /// The factors of a score. If one tile holds the whole depth, the first is staged now, for good.
    fn factors(&self, score: usize) -> [Staged<'b>; 2] {
        let Entry { b, swept, .. } = self.entry;
        let depth = swept.depths()[score];
        let whole = if depth <= self.shape.depth { b.index(depth) } else { b.param(depth) };
        let factors = [0, 1].map(|side| {
            let axes = [[swept.row, swept.column][side], swept.depth(score)];
            let tile = [SIDE * self.shape.each[side], depth.min(self.shape.depth)];
            self.staged(&swept.factors(score)[side].access, axes, tile, [self.sides[side], whole])
        });
        if whole.constant().is_some() {
            factors[0].fill(b, [self.first_row, b.index(0)]);
        }
        factors
    }

    /// The thread's elements of a score, in the tile that starts at `column`.
    fn score(&self, score: usize, [left, right]: &[Staged<'b>; 2], column: Expr<'b>) -> Rows<Value<'b>> {
        let Entry { b, swept, .. } = self.entry;
        let (compute, depth) = (swept.step.compute, left.whole[1]);
        let zero = |_| self.columns.iter().map(|_| b.variable(b.value(compute, 0))).collect();
        let sums: Rows<Variable<'b>> = self.rows.iter().map(zero).collect();
        b.stride(0, depth, left.tile[1], Unroll::By(1), |first| {
            b.barrier();
            if depth.constant().is_none() {
                left.fill(b, [self.first_row, first]);
            }
            right.fill(b, [column, first]);
            b.barrier();
            b.repeat((depth - first).min(left.tile[1]), Unroll::By(UNROLLED), |term| {
                let ys = right.line(term, &self.columns);
                for (x, sums) in left.line(term, &self.rows).into_iter().zip(&sums) {
                    for (&y, sum) in ys.iter().zip(sums) {
                        sum.set(b.evaluate(&swept.sweep.scores[score], &[x, y], compute, Some(sum.get())));
                    }
                }
            });
        });
        sums.iter().map(|sums| read(sums)).collect()
    }

    /// The thread's elements of an extra, with one row or one column where it does not vary. Those outside the matrix are
    /// some others.
    fn extra(&self, plane: &Plane<'b>, column: Expr<'b>) -> Rows<Value<'b>> {
        let [down, across] = [0, 1].map(|side| if plane.varies()[side] { self.shape.each[side] } else { 1 });
        let element = |row: Expr<'b>, own: Expr<'b>| {
            let place = [(self.first_row + row).min(self.sides[0] - 1), (column + own).min(self.sides[1] - 1)];
            plane.memory.get(plane.at(place)).convert(self.entry.swept.step.compute)
        };
        self.rows[..down]
            .iter()
            .map(|&row| self.columns[..across].iter().map(|&own| element(row, own)).collect())
            .collect()
    }

    fn position(&self, index: Expr<'b>) -> Value<'b> {
        Value::of_index(index).convert(self.entry.swept.step.compute)
    }

    /// `state` merged with those of the other threads that have the same row.
    fn across(
        &self,
        mut state: Vec<Value<'b>>,
        merge: impl Fn(&[Value<'b>], &[Value<'b>]) -> Vec<Value<'b>>,
    ) -> Vec<Value<'b>> {
        let b = self.entry.b;
        for mask in (0..SIDE.ilog2()).map(|bit| 1usize << bit) {
            let exchanged = |&own: &Value<'b>| {
                if mask < self.subgroup {
                    return own.shuffle_xor(mask);
                }
                b.barrier();
                self.exchange.set(b.thread(), own);
                b.barrier();
                self.exchange.get(b.thread() ^ mask)
            };
            state = merge(&state, &state.iter().map(exchanged).collect::<Vec<_>>());
        }
        state
    }

    /// Merges the elements of one row into its state. Those that have values to meet become their weights.
    fn reduce(&self, state: &[Variable<'b>], elements: &mut [Value<'b>], column: Expr<'b>) {
        let merge_all = |into: Variable<'b>, reducer: Reducer, elements: &[Value<'b>]| {
            into.set(elements.iter().fold(into.get(), |total, &element| total.merge(reducer, element)));
        };
        match self.entry.swept.state() {
            RowState::Totals(_) if self.entry.swept.sweep.has_values => {}
            RowState::Totals(reducer) => merge_all(state[0], reducer, elements),
            RowState::Best(reducer) => {
                for (&element, &own) in elements.iter().zip(&self.columns) {
                    let wins = element.beats(reducer, state[0].get());
                    state[0].set(element.or_else(wins, state[0].get()));
                    state[1].set(self.position(column + own).or_else(wins, state[1].get()));
                }
            }
            RowState::Online => {
                let (old, mut peak) = (state[0].get(), state[0].get());
                elements.iter().for_each(|&element| peak = peak.quick_max(element));
                if self.shape.wide.is_some() {
                    peak = self.across(vec![peak], |x, y| vec![x[0].quick_max(y[0])])[0];
                }
                let (shift, factor) = (self.entry.shift(peak), self.entry.rescaling(old, peak));
                state[0].set(peak);
                state[1..].iter().for_each(|sum| sum.set(sum.get().binary(Binary::Multiply, factor)));
                elements.iter_mut().for_each(|it| *it = it.binary(Binary::Subtract, shift).unary(Unary::Exp));
                merge_all(state[1], Reducer::Sum, elements);
            }
        }
    }
}

/// Adds the products of one weight for each row and one value for each of its last totals.
fn add_products<'b>(states: &Rows<Variable<'b>>, weights: impl IntoIterator<Item = Value<'b>>, values: &[Value<'b>]) {
    for (state, weight) in states.iter().zip(weights) {
        for (sum, &value) in state[state.len() - values.len()..].iter().zip(values) {
            sum.set(weight.mul_add(value.convert(weight.dtype), sum.get()));
        }
    }
}

/// The first and the last column, plus one, that a block with these rows and this part has to visit.
fn live_columns<'b>(block: &Block<'_, 'b>, grid: Grid, part: Expr<'b>) -> [Expr<'b>; 2] {
    let (b, band, chunk) = (block.entry.b, block.entry.swept.sweep.band, block.entry.b.param(grid.chunk));
    let rows = [block.first_row, (block.first_row + grid.tile[0]).min(block.sides[0]) - 1];
    let [lower, upper] = [band.lower, band.upper].map(|edge| edge.map(|it| b.param(it)));
    let [lower, upper] = [lower, upper].map(|[slope, offset]| rows.map(|row| row * slope + offset));
    let start = lower[0].min(lower[1]).max(part * chunk) / grid.tile[1] * grid.tile[1];
    [start, (upper[0].max(upper[1]) + 1).min(block.sides[1]).min(part * chunk + chunk)]
}

fn body<'b>(b: &'b Builder, swept: Swept<'_>, shape: Shape, grid: Grid, limits: &Limits) {
    let (rest, down) = (b.param(0) + b.block()).div_rem_param(grid.down);
    let (rest, across) = rest.div_rem_param(grid.across);
    let (entry, part) = rest.div_rem_param(grid.parts);
    // The longest rows start first.
    let down = if swept.sweep.band.upper[0] > 0 { b.param(grid.down - 1) - down } else { down };
    let (compute, [head, totals]) = (swept.step.compute, swept.fields());
    let block = Block {
        entry: Entry::new(b, swept, entry),
        shape,
        sides: swept.sides().map(|side| b.param(side)),
        first_row: down * grid.tile[0],
        rows: (0..shape.each[0]).map(|at| b.thread() / SIDE * shape.each[0] + at).collect(),
        columns: interleaved(b, shape.each[1]),
        subgroup: limits.subgroup.unwrap_or(1),
        exchange: b.workgroup(compute, THREADS),
    };
    let (entry, first_place) = (&block.entry, across * grid.tile[2]);
    let places = shape.wide.map_or_else(|| (0..totals).map(|at| b.index(at)).collect(), |count| interleaved(b, count));
    let start = |_| entry.start(places.len()).into_iter().map(|first| b.variable(first)).collect();
    let states: Rows<Variable<'b>> = block.rows.iter().map(start).collect();
    // In the second product a thread sums every column.
    let chains = if shape.wide.is_some() { 1 } else { SIDE };
    let banks = grid.banked(swept, chains).map(|every| (every, block.rows.iter().map(start).collect::<Rows<_>>()));
    let merge_into = |into: &Rows<Variable<'b>>, from: &Rows<Variable<'b>>| {
        into.iter().zip(from).for_each(|(into, from)| write(into, entry.merge(&read(into), &read(from))));
    };

    let factors: Vec<_> = (0..swept.depths().len()).map(|score| block.factors(score)).collect();
    let extra = |extra: &Input| {
        let plane = entry.plane(&extra.access, [swept.row, swept.column]);
        (plane, (!plane.varies()[1]).then(|| block.extra(&plane, b.index(0))))
    };
    let extras: Vec<_> = swept.extras().iter().map(extra).collect();
    let values = swept.values().map(|values| (&values.access, [swept.width, swept.column]));
    let narrow = values.filter(|_| shape.wide.is_none()).map(|(access, axes)| entry.plane(access, axes));
    let wide = values.filter(|_| shape.wide.is_some()).map(|(access, axes)| {
        let staged = block.staged(access, axes, [grid.tile[2], VALUE_COLUMNS], [block.sides[2], block.sides[1]]);
        (staged, b.workgroup(compute, grid.tile[1] * pitch(grid.tile[0])))
    });

    let [first, end] = live_columns(&block, grid, part);
    b.stride(first, end, grid.tile[1], Unroll::By(1), |column| {
        if let Some((every, banks)) = &banks {
            b.when((column % *every).equals(0), || {
                merge_into(banks, &states);
                states.iter().for_each(|state| write(state, entry.start(places.len())));
            });
        }
        let scores: Vec<_> = factors.iter().enumerate().map(|(at, factors)| block.score(at, factors, column)).collect();
        let extras: Vec<_> =
            extras.iter().map(|(plane, fixed)| fixed.clone().unwrap_or_else(|| block.extra(plane, column))).collect();
        let exists = |own: Expr<'b>| (column + own).lt(block.sides[1]);
        let mut weights: Rows<Value<'b>> = Vec::new();
        for (i, &row) in block.rows.iter().enumerate() {
            let element = |(k, &own): (usize, &Expr<'b>)| {
                let pick = |all: &Rows<Value<'b>>| all[i % all.len()][k % all[0].len()];
                let positions = [block.first_row + row, column + own].map(|index| block.position(index));
                let operands: Vec<_> =
                    scores.iter().map(pick).chain(positions).chain(extras.iter().map(pick)).collect();
                let element = b.evaluate(&swept.step.term, &operands, compute, None);
                element.or_else(exists(own), b.identity(swept.padding(), compute))
            };
            weights.push(block.columns.iter().enumerate().map(element).collect());
            block.reduce(&states[i], &mut weights[i], column);
        }
        let of_column = |k: usize| weights.iter().map(move |row| row[k]);
        for ((k, &own), plane) in block.columns.iter().enumerate().zip(narrow.iter().cycle()) {
            let value = |&place: &Expr<'b>| plane.memory.load_if(exists(own), plane.at([place, column + own]), 1)[0];
            add_products(&states, of_column(k), &places.iter().map(value).collect::<Vec<_>>());
        }
        let Some((values, array)) = &wide else { return };
        let slot = |own: Expr<'b>| own * pitch(grid.tile[0]) + block.rows[0];
        b.barrier();
        for (k, &own) in block.columns.iter().enumerate() {
            array.store(slot(own), &of_column(k).collect::<Vec<_>>());
        }
        b.stride(0, grid.tile[1], VALUE_COLUMNS, Unroll::By(1), |first| {
            b.barrier();
            values.fill(b, [first_place, column + first]);
            b.barrier();
            b.repeat(VALUE_COLUMNS, Unroll::By(UNROLLED), |own| {
                add_products(&states, array.load(slot(first + own), block.rows.len()), &values.line(own, &places));
            });
        });
    });
    if let Some((_, banks)) = &banks {
        merge_into(&states, banks);
    }

    let (finish, partial) = ((grid.parts == 1).then(|| entry.finisher()), (grid.parts > 1).then(|| entry.states()));
    let is_first = (b.thread() % SIDE).equals(0);
    for (state, &row) in states.iter().zip(&block.rows) {
        let (mut state, row) = (read(state), block.first_row + row);
        // The totals of the second product are whole already.
        let shared = if shape.wide.is_some() { head } else { state.len() };
        if shared > 0 {
            let merged = block.across(state[..shared].to_vec(), |x, y| entry.merge(x, y));
            state.splice(..shared, merged);
        }
        b.when(row.lt(block.sides[0]) & (is_first | b.boolean(shape.wide.is_some())), || {
            if let Some((memory, start)) = &partial {
                let heads = || (0..head).for_each(|at| memory.set(start(part, row) + at, state[at]));
                b.when(is_first & across.equals(0), heads);
            }
            for at in 0..places.len().max(1) {
                let (place, total) =
                    (places.get(at).map_or(b.index(0), |&own| first_place + own), state.get(head + at));
                b.when(place.lt(block.sides[2]), || match (&finish, &partial, total) {
                    (Some(finish), ..) => {
                        finish([row, place], &state[..head].iter().chain(total).copied().collect::<Vec<_>>())
                    }
                    (_, Some((memory, start)), Some(&total)) => memory.set(start(part, row) + place + head, total),
                    _ => {}
                });
            }
        });
    }
}

pub(super) fn emit(swept: Swept<'_>, shape: Shape, grid: Grid, limits: &Limits) -> Launch {
    let b = Builder::new("sweep", THREADS, state::is_wide(swept));
    b.resident_blocks(RESIDENT);
    body(&b, swept, shape, grid, limits);
    b.finish(grid.blocks)
}
