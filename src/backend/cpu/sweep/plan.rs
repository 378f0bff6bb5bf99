//! The work of one tile of a sweep as a list of stages, and what the whole sweep costs.

use std::sync::Arc;

use smallvec::smallvec;

use super::assembler::{Assembler, COPY, Constant, binary};
use super::lanes::{Function, Instruction, VECTOR, Vectors};
use crate::backend::cpu::cache::l1_block_bytes;
use crate::backend::cpu::cost::{self, Cost, START_CYCLES, SplitK};
use crate::backend::cpu::planner::{Planner, StepPlan};
use crate::program::sweep::{self, Band, RowState, Swept};
use crate::program::{Access, Input, Place, Pointwise, Step};
use crate::types::{Binary, Reducer};

/// The vectors of a column: as many as the widest micro-kernel has.
const MOST_VECTORS: usize = 4;
/// The most columns of a tile, whose factors and values are asked of the memory during the tile before.
const MOST_COLUMNS: usize = 128;
/// The most terms of a score, and places along the width. A task keeps so many columns of each in its L2 cache.
const LONGEST: usize = 1024;
/// The most terms of a score that is no product, since each has passes of its own.
const LONGEST_UNROLLED: usize = 128;
/// The cycles that packing or unpacking takes for an element, since it transposes.
const MOVING_CYCLES: f64 = 0.5;

/// A block of one of the step's inputs in the scratch memory, with the first of its two axes along the lanes.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub input: usize,
    pub axes: [usize; 2],
    /// The elements from one place along the second axis to the next.
    pub pitch: usize,
    pub to: usize,
}

pub(super) enum Stage {
    Passes(Vec<Instruction>),
    Load(Load),
    /// A step whose inputs are this input of the sweep and a tile, and whose output is a tile.
    Product {
        input: usize,
        tiles: [usize; 2],
        step: Box<Step>,
        plan: Arc<StepPlan>,
    },
}

pub(in crate::backend::cpu) struct Plan {
    pub cost: Cost,
    /// The rows and the columns of a tile.
    pub(super) tile: [usize; 2],
    pub(super) split: SplitK,
    /// What a task loads once for its rows.
    pub(super) loads: Vec<Load>,
    /// For a whole tile inside the band, for any whole tile, and for the last tile: the stages that leave its state in
    /// `states[1]`; and the cycles of the first.
    pub(super) stages: [Vec<Stage>; 3],
    pub(super) cycles: f64,
    /// The rows' state, and one to merge into it. Each field is a column.
    pub(super) states: [Vectors; 2],
    pub(super) merge: Vec<Instruction>,
    pub(super) finish: Vec<Instruction>,
    pub(super) constants: Vec<(Constant, Vectors)>,
    /// The positions of the rows and of the columns as dense lists, where they are needed.
    pub(super) positions: [Option<usize>; 2],
    /// The start of two buffers for conversions, and the bytes of each.
    pub(super) spares: [usize; 2],
    /// The start of the products' own scratch memory.
    pub(super) nested: usize,
}

struct Writer<'a> {
    planner: &'a Planner,
    swept: Swept<'a>,
    asm: Assembler,
    /// For each input, where it is loaded to, if it is.
    loads: Vec<Option<Load>>,
    positions: [Option<usize>; 2],
    states: [Vectors; 2],
    stages: Vec<Stage>,
    cycles: f64,
    nested: usize,
}

impl Writer<'_> {
    fn rows(&self) -> usize {
        self.asm.sides[0] * VECTOR / self.swept.step.compute.size()
    }

    fn push(&mut self, stage: Option<Stage>, cycles: f64) {
        let (passes, own) = self.asm.take();
        self.stages.extend((!passes.is_empty()).then_some(Stage::Passes(passes)).into_iter().chain(stage));
        self.cycles += own + cycles;
    }

    /// Gives an input room for a block along two axes. The width, along which no factor or extra varies, stands for none.
    fn place(&mut self, input: usize, axes: [usize; 2]) {
        let (swept, size) = (self.swept, self.swept.step.compute.size());
        let length = |axis: usize| match axis {
            _ if axis == swept.row => self.rows(),
            _ if axis == swept.column => self.asm.sides[1],
            _ if axis == swept.width => 1,
            _ => swept.step.extents[axis],
        };
        let [pitch, count] = axes.map(length);
        self.loads[input] = Some(Load { input, axes, pitch, to: self.asm.reserve(pitch * count * size) });
    }

    /// The vectors of an input that has its rows along the lanes.
    fn by_rows(&self, start: usize) -> Vectors {
        Vectors { start, ..self.states[0] }
    }

    /// A temporary with each of a dense list's numbers in a vector.
    fn splat(&mut self, start: usize, has_columns: bool) -> Vectors {
        let (to, size) = (self.asm.temporary([false, has_columns]), self.swept.step.compute.size());
        self.asm.pass(to, Function::Splat, &[Vectors { start, down: 0, across: size }]);
        to
    }

    /// Loads an input's part of the tile at hand, if it has the columns.
    fn load(&mut self, input: usize) -> Load {
        let load =
            self.loads[input].unwrap_or_else(|| unreachable!("each input but those of products has been placed"));
        if load.axes.contains(&self.swept.column) {
            self.push(Some(Stage::Load(load)), MOVING_CYCLES * (load.pitch * self.asm.columns) as f64);
        }
        load
    }

    /// `to[i, r] = Σ input[i, t] · from[t, r]`, where `axes` are those of `i` and `t`.
    fn product(&mut self, input: usize, axes: [usize; 2], [from, to]: [usize; 2]) {
        let (swept, rows) = (self.swept, self.rows());
        let [outer, terms] =
            axes.map(|axis| if axis == swept.column { self.asm.columns } else { swept.step.extents[axis] });
        let (far, dtype) = (&swept.step.inputs[input].access, swept.step.compute);
        let near = |strides| Access { place: Place::Local(0), dtype, strides, aligned: true };
        let far = Access { strides: smallvec![far.strides[axes[0]], 0, far.strides[axes[1]]], ..far.clone() };
        let inputs = [far, near(smallvec![0, 1, rows as isize])].map(Input::plain);
        let step =
            Step::new(smallvec![outer, rows, terms], 2, inputs, near(smallvec![rows as isize, 1, 0])).canonical(0);
        let plan = self.planner.plan(step.clone());
        let cost = plan.cost();
        self.nested = self.nested.max(cost.shared + cost.scratch);
        self.push(Some(Stage::Product { input, tiles: [from, to], step: Box::new(step), plan }), cost.cycles);
    }

    fn score(&mut self, score: usize) -> Vectors {
        let (swept, first) = (self.swept, self.load(2 * score).to);
        let term = &swept.sweep.scores[score];
        if *term == Pointwise::product(2) {
            let to = self.asm.temporary([true; 2]);
            self.product(2 * score + 1, [swept.column, swept.depth(score)], [first, to.start]);
            return to;
        }
        let (second, mut total) = (self.load(2 * score + 1), None);
        for at in 0..swept.depths()[score] {
            let right = self.splat(second.to + at * second.pitch * swept.step.compute.size(), true);
            let own = self.asm.evaluate(term, &[self.by_rows(first).column(at), right], 0);
            self.asm.release(right);
            if let Some(total) = total {
                self.asm.pass(total, binary(Binary::Add), &[total, own]);
                self.asm.release(own);
            }
            total = total.or(Some(own));
        }
        total.unwrap_or_default()
    }

    /// The elements of the tile at hand, in a temporary.
    fn elements(&mut self, term: &Pointwise) -> Vectors {
        let (swept, mut splats) = (self.swept, Vec::new());
        let mut operands: Vec<Vectors> = (0..swept.depths().len()).map(|score| self.score(score)).collect();
        operands.push(self.by_rows(self.positions[0].unwrap_or(0)).column(0));
        splats.extend(self.positions[1].filter(|_| swept.sweep.counts(term)[1]).map(|start| self.splat(start, true)));
        operands.push(splats.first().copied().unwrap_or_default());
        for input in swept.first_extra()..swept.step.inputs.len() {
            let Load { axes, to, .. } = self.load(input);
            let has_columns = axes.contains(&swept.column);
            splats.extend((axes[0] != swept.row).then(|| self.splat(to, has_columns)));
            operands.push(match splats.last().filter(|_| axes[0] != swept.row) {
                Some(&splat) => splat,
                None if has_columns => self.by_rows(to),
                None => self.by_rows(to).column(0),
            });
        }
        let elements = self.asm.evaluate(term, &operands, swept.depths().len());
        splats.into_iter().for_each(|splat| self.asm.release(splat));
        elements
    }

    /// Puts in `to` what the powers below a peak are relative to.
    fn shift(&mut self, to: Vectors, peak: Vectors) {
        let largest = sweep::largest(self.swept.step.compute);
        let [low, high] = [-largest, largest].map(|bound| self.asm.constant(Constant::Literal(bound)));
        self.asm.pass(to, binary(Binary::Max), &[peak, low]);
        self.asm.pass(to, binary(Binary::Min), &[to, high]);
    }

    /// The stages of a tile with so many columns, and their cycles.
    fn tile(&mut self, columns: usize, term: &Pointwise) -> (Vec<Stage>, f64) {
        self.asm.columns = columns;
        let (swept, state, elements) = (self.swept, self.states[1], self.elements(term));
        match swept.state() {
            RowState::Totals(_) if swept.sweep.has_values => {}
            RowState::Totals(reducer) => self.asm.fold(state.column(0), join(reducer), elements),
            RowState::Best(reducer) => {
                self.asm.fold(state.column(0), join(reducer), elements);
                let positions = self.splat(self.positions[1].unwrap_or(0), true);
                self.asm.pass(elements, Function::Matching, &[elements, state.column(0), positions]);
                self.asm.release(positions);
                self.asm.fold(state.column(1), Function::Lower, elements);
            }
            RowState::Online => {
                self.asm.fold(state.column(0), Function::Higher, elements);
                self.shift(state.column(1), state.column(0));
                self.asm.pass(elements, Function::Power, &[elements, state.column(1)]);
                self.asm.fold(state.column(1), binary(Binary::Add), elements);
            }
        }
        if swept.sweep.has_values {
            let tiles = [elements.start, state.from(swept.fields()[0]).start];
            self.product(swept.first_extra() - 1, [swept.width, swept.column], tiles);
        }
        self.asm.release(elements);
        self.push(None, 0.0);
        (std::mem::take(&mut self.stages), std::mem::take(&mut self.cycles))
    }

    /// The passes that merge the second state into the first, whose columns come earlier; and their cycles.
    fn merge(&mut self) -> (Vec<Instruction>, f64) {
        let ([own, other], [_, totals]) = (self.states, self.swept.fields());
        let peaks = [own.column(0), other.column(0)];
        match self.swept.state() {
            RowState::Totals(reducer) => self.asm.over(totals, own, join(reducer), &[own, other]),
            RowState::Best(reducer) => {
                for [own, other] in [1, 0].map(|field| self.states.map(|state| state.column(field))) {
                    self.asm.pass(
                        own,
                        Function::Winning { greatest: reducer == Reducer::Max },
                        &[peaks[1], peaks[0], other, own],
                    );
                }
            }
            RowState::Online => {
                let room = self.asm.dense(3);
                let [first, second, shift] = [0, 1, 2].map(|at| room.column(at));
                [first, second].into_iter().zip(peaks).for_each(|(to, peak)| self.shift(to, peak));
                self.asm.pass(peaks[0], binary(Binary::Max), &peaks);
                self.asm.pass(shift, binary(Binary::Max), &[first, second]);
                self.asm.over(2, room, Function::Power, &[room, shift]);
                self.asm.over(1 + totals, own.from(1), Function::Blend, &[own.from(1), first, other.from(1), second]);
            }
        }
        self.asm.take()
    }
}

fn join(reducer: Reducer) -> Function {
    binary(match reducer {
        Reducer::Min => Binary::Min,
        Reducer::Max => Binary::Max,
        _ => Binary::Add,
    })
}

/// `length` in even pieces of at most `most`, each a multiple of `granule`.
fn even(length: usize, most: usize, granule: usize) -> usize {
    length.div_ceil(length.div_ceil(most)).next_multiple_of(granule)
}

impl Plan {
    pub fn new(planner: &Planner, step: &Step) -> Option<Plan> {
        let swept = step.as_sweep().filter(|swept| swept.sweep.reduces)?;
        let ([rows, columns, width], size, fields) = (swept.sides(), step.compute.size(), swept.fields().iter().sum());
        let is_product = |score: usize| swept.sweep.scores[score] == Pointwise::product(2);
        let is_short =
            |(score, &depth): (usize, &usize)| depth <= if is_product(score) { LONGEST } else { LONGEST_UNROLLED };
        if width > LONGEST || !swept.depths().iter().enumerate().all(is_short) {
            return None;
        }
        let tall = even(rows, MOST_VECTORS * VECTOR / size, VECTOR / size);
        // Square tiles follow the edge of a band most closely.
        let wide = match swept.sweep.band {
            Band::EVERYWHERE => even(columns, MOST_COLUMNS.min(l1_block_bytes() / (tall * size)), 1),
            _ => columns.min(MOST_VECTORS * VECTOR / size),
        };
        let mut asm = Assembler::new(planner.isa, step.compute, [tall * size / VECTOR, wide]);
        let states = [(); 2].map(|()| asm.dense(fields));
        let [by_row, by_column] = swept.sweep.counts(&step.term);
        let positions = [(by_row, tall), (by_column || step.reducer.selects(), wide)]
            .map(|(is_needed, count)| is_needed.then(|| asm.reserve(count * size)));
        let (loads, stages) = (vec![None; step.inputs.len()], Vec::new());
        let mut writer = Writer { planner, swept, asm, loads, positions, states, stages, cycles: 0.0, nested: 0 };
        for score in 0..swept.depths().len() {
            writer.place(2 * score, [swept.row, swept.depth(score)]);
            if !is_product(score) {
                writer.place(2 * score + 1, [swept.column, swept.depth(score)]);
            }
        }
        for (input, extra) in (swept.first_extra()..).zip(swept.extras()) {
            let mut axes = [swept.row, swept.column].into_iter().filter(|&axis| extra.access.strides[axis] != 0);
            writer.place(input, [(); 2].map(|()| axes.next().unwrap_or(swept.width)));
        }
        let last = (columns - 1) % wide + 1;
        let [(inside, cycles), (whole, _), (last, _)] =
            [(wide, &swept.sweep.inside), (wide, &step.term), (last, &step.term)]
                .map(|(count, term)| writer.tile(count, term));
        let (merge, merging) = writer.merge();
        let Writer { mut asm, loads, nested, .. } = writer;
        if swept.sweep.is_online && swept.sweep.has_values {
            let sums = states[0].from(2);
            asm.over(width, sums, binary(Binary::Divide), &[sums, states[0].column(1)]);
        } else if swept.sweep.is_online {
            // The outputs take the fields in their order, and the total is the first output.
            // The peak may have passed over a NaN, but the total has not.
            let ([peak, total], spare) = ([0, 1].map(|at| states[0].column(at)), states[1].column(0));
            let infinity = asm.constant(Constant::Literal(f64::INFINITY));
            asm.pass(spare, Function::Winning { greatest: true }, &[total, infinity, total, peak]);
            asm.pass(peak, COPY, &[total]);
            asm.pass(total, COPY, &[spare]);
        }
        let (finish, finishing) = asm.take();

        let deepest = swept.depths().iter().copied().max().unwrap_or(0);
        let unrolled =
            (0..swept.depths().len()).filter(|&score| !is_product(score)).map(|score| swept.depths()[score] * wide);
        let widest = step.accesses().map(|access| access.dtype.size()).fold(size, usize::max);
        let spare = (unrolled.fold(tall * deepest.max(width).max(wide), usize::max) * widest).next_multiple_of(VECTOR);
        let (spares, start) = ([asm.reserve(2 * spare), spare], asm.bytes);

        let (tasks, moved) =
            (swept.entries() * rows.div_ceil(tall), tall * (swept.depths().iter().sum::<usize>() + width));
        let each =
            swept.visits([tall, wide]) * (cycles + merging) + finishing + START_CYCLES + MOVING_CYCLES * moved as f64;
        let traffic = |access: &Access| {
            let bytes = step.elements(access) as f64 * access.dtype.size() as f64;
            cost::traffic(access, bytes, bytes, usize::MAX)
        };
        let total = cost::overlapped(tasks as f64 * each, step.accesses().map(traffic).sum());
        let bytes = tasks.saturating_mul(fields * states[0].across);
        let split = SplitK::new(columns.div_ceil(wide), tasks, bytes, total);
        let shared = if split.parts > 1 { split.parts * bytes } else { 0 };
        let cost = Cost {
            family: "sweep",
            cycles: total,
            scratch: start + nested,
            shared,
            tasks: tasks * split.parts,
            bytes: step.bytes(),
        };
        let loads = loads.into_iter().flatten().filter(|load| !load.axes.contains(&swept.column)).collect();
        let (tile, stages, constants) = ([tall, wide], [inside, whole, last], asm.constants);
        Some(Plan {
            cost,
            tile,
            split,
            loads,
            stages,
            cycles,
            states,
            merge,
            finish,
            constants,
            positions,
            spares,
            nested: start,
        })
    }
}
