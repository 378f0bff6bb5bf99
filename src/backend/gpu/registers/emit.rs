//! The loads, arithmetic and stores of one item.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{Axes, Contiguous, Tiling};
use crate::backend::gpu::kernel::{Builder, Expr, Memory, Value, Variable};
use crate::program::{Access, Input, Lookup, Positions, Step};
use crate::types::{DType, Strides};

/// A thread loads an input all at once if it holds no more elements than this, so that the loads overlap.
const EAGER: usize = 32;
/// Along an axis that one thread holds whole, strides up to this are constants.
const SMALL_STRIDE: usize = 256;

/// Where a thread's item lies.
#[derive(Clone)]
pub(in crate::backend::gpu) struct Cursor<'b, 't> {
    b: &'b Builder,
    tiling: &'t Tiling,
    /// Whether the splits divide the extents, and every number is a constant of the kernel.
    exact: bool,
    /// For each axis and repeat, the first coordinate, and whether it is inside. One outside is moved inside, so that
    /// loads need no guard.
    starts: Vec<SmallVec<[(Expr<'b>, Expr<'b>); 4]>>,
}

/// A tensor as the items of a tiling see it.
pub(in crate::backend::gpu) struct Walk<'b, 'a> {
    memory: Memory<'b>,
    base: Expr<'b>,
    strides: &'a [isize],
    steps: Vec<Expr<'b>>,
    run: Contiguous,
    /// The prologue that is still to be applied to loaded elements.
    prologue: Option<(&'a Input, DType)>,
    jumps: Vec<Jump<'b, 'a>>,
}

/// A lookup, as a thread follows it.
struct Jump<'b, 'a> {
    positions: Walk<'b, 'a>,
    kind: Positions,
    extent: Expr<'b>,
    stride: Expr<'b>,
}

/// The strides of an input, with a large one for each axis along which its positions vary. So they tell which elements
/// differ, and which are neighbours.
pub(in crate::backend::gpu) fn footprint(step: &Step, input: usize) -> Strides {
    const FAR: isize = 1 << 30;
    let mut strides = step.inputs[input].access.strides.clone();
    for lookup in step.lookups_of(input) {
        let moving = strides.iter_mut().zip(&step.inputs[lookup.positions].access.strides).filter(|it| *it.1 != 0);
        moving.for_each(|(stride, _)| *stride = stride.abs() | FAR);
    }
    strides
}

/// What a thread has loaded of one tensor.
#[derive(Clone, Default)]
struct Loaded<'b> {
    /// By the offset of their first element among those that the thread holds, and by how far each window has slid.
    vectors: FxHashMap<(usize, SmallVec<[isize; 3]>), Vec<Value<'b>>>,
    /// By jump.
    positions: Vec<Loaded<'b>>,
}

impl<'b, 'a> Walk<'b, 'a> {
    pub fn set_prologue(&mut self, input: &'a Input, compute: DType) {
        self.prologue = Some((input, compute));
    }
}

impl<'b, 't> Cursor<'b, 't> {
    /// The first item.
    pub fn new(b: &'b Builder, tiling: &'t Tiling, exact: bool) -> Self {
        Cursor { b, tiling, exact, starts: vec![smallvec![(b.index(0), b.boolean(true))]; tiling.extents.len()] }
    }

    /// The tensor at `base`, which is a multiple of `widest` elements.
    pub fn walk<'a>(&self, memory: Memory<'b>, base: Expr<'b>, strides: &'a [isize], widest: usize) -> Walk<'b, 'a> {
        let step = |(axis, &stride): (usize, &isize)| {
            let whole = self.tiling.splits[axis].inner == self.tiling.extents[axis];
            let constant = self.exact || stride.unsigned_abs() <= if whole { SMALL_STRIDE } else { 1 };
            if constant { self.b.index(stride) } else { self.b.param(stride) }
        };
        let (steps, run) = (strides.iter().enumerate().map(step).collect(), self.tiling.run(strides, widest));
        Walk { memory, base, strides, steps, run, prologue: None, jumps: Vec::new() }
    }

    /// An input of `step`, which has this [`footprint`]. `widest` gives the most elements in a vector of a tensor.
    pub fn walk_through_lookups<'a>(
        &self,
        step: &'a Step,
        input: usize,
        footprint: &'a [isize],
        widest: fn(&Access) -> usize,
    ) -> Walk<'b, 'a> {
        let (b, access) = (self.b, &step.inputs[input].access);
        let plain = |access: &'a Access| self.walk(b.tensor(access), b.index(0), &access.strides, widest(access));
        let jump = |lookup: &Lookup| Jump {
            positions: plain(&step.inputs[lookup.positions].access),
            kind: lookup.kind,
            extent: b.param(lookup.extent),
            stride: if lookup.stride == 1 { b.index(1) } else { b.param(lookup.stride) },
        };
        let bits = step.lookups_of(input).fold(widest(access), |bits, lookup| bits | lookup.stride.unsigned_abs());
        let (walk, run) = (plain(access), self.tiling.run(footprint, 1 << bits.trailing_zeros()));
        Walk { strides: footprint, run, jumps: step.lookups_of(input).map(jump).collect(), ..walk }
    }

    fn number(&self, value: usize) -> Expr<'b> {
        if self.exact { self.b.index(value) } else { self.b.param(value) }
    }

    /// Moves along `axes` to item number `item`, which must exist.
    pub fn at(&self, axes: &Range<usize>, mut item: Expr<'b>) -> Self {
        let (b, tiling) = (self.b, self.tiling);
        let mut firsts = vec![b.index(0); tiling.extents.len()];
        let digits = tiling.digits(axes);
        for (at, digit) in digits.iter().enumerate() {
            let is_lane = digit.scale < tiling.splits[digit.axis].inner * tiling.splits[digit.axis].lanes;
            let (higher, value) = match at + 1 == digits.len() {
                true => (item, item),
                false if self.exact || is_lane => item.div_rem(digit.count),
                false => item.div_rem_param(digit.count),
            };
            firsts[digit.axis] += value * digit.scale;
            item = higher;
        }
        let mut moved = self.clone();
        for axis in axes.clone() {
            let (split, extent) = (tiling.splits[axis], tiling.extents[axis]);
            if split.lanes * split.repeat == 1 {
                moved.starts[axis][0].0 = firsts[axis];
                continue;
            }
            let gap = self.number(split.rest(extent) * split.lanes * split.inner);
            let last = (!self.exact).then(|| b.param(extent - split.inner));
            let start = |repeat: usize| {
                let first = firsts[axis] + gap * repeat;
                last.map_or((first, b.boolean(true)), |last| (first.min(last), first.le(last)))
            };
            moved.starts[axis] = (0..split.repeat).map(start).collect();
        }
        moved
    }

    /// Whether the item lies inside along `axes`, which have no repeats.
    pub fn inside(&self, axes: &Range<usize>) -> Expr<'b> {
        axes.clone().fold(self.b.boolean(true), |all, axis| all & self.starts[axis][0].1)
    }

    /// The points that a thread holds along `axes`, row-major; they are 0 along the other axes.
    fn points(&self, axes: impl DoubleEndedIterator<Item = usize> + Clone) -> impl Iterator<Item = Axes> {
        (0..self.tiling.held(axes.clone())).map(move |mut number| {
            let mut point = Axes::from_elem(0, self.starts.len());
            for axis in axes.clone().rev() {
                let held = self.tiling.splits[axis].held();
                (point[axis], number) = (number % held, number / held);
            }
            point
        })
    }

    /// A key for the vector that holds `point`, and the point's place in that vector.
    fn vector(&self, walk: &Walk<'b, '_>, point: &[usize]) -> (usize, usize) {
        let (mut outside, mut within) = (0, 0);
        for (axis, split) in self.tiling.splits.iter().enumerate().filter(|&(axis, _)| walk.strides[axis] != 0) {
            let along = if walk.run.axes.contains(&axis) { point[axis] % split.inner } else { 0 };
            within += along * walk.strides[axis] as usize;
            outside = outside * split.held() + point[axis] - along;
        }
        (outside * self.tiling.elements(walk.strides) + within / walk.run.width, within % walk.run.width)
    }

    /// The index of the element `back` places before `point`. Sums that many points share come first.
    fn index(&self, walk: &Walk<'b, '_>, point: &[usize], back: usize) -> Expr<'b> {
        let mut index = walk.base;
        for repeated in [false, true] {
            for (axis, split) in self.tiling.splits.iter().enumerate().filter(|(_, s)| (s.repeat > 1) == repeated) {
                index += self.starts[axis][point[axis] / split.inner].0 * walk.steps[axis];
            }
        }
        for (axis, split) in self.tiling.splits.iter().enumerate() {
            index += walk.steps[axis] * (point[axis] % split.inner);
        }
        index + -(back as isize)
    }

    fn get(&self, walk: &Walk<'b, '_>, loaded: &mut Loaded<'b>, point: &[usize]) -> Value<'b> {
        let (mut still, mut slid) = (Axes::from_slice(point), SmallVec::new());
        // Points whose windows overlap share their loads.
        if walk.jumps.iter().all(|jump| matches!(jump.kind, Positions::Affine(_))) {
            for jump in &walk.jumps {
                let sliding = (0..point.len())
                    .filter(|&axis| walk.steps[axis].constant() == Some(0) && jump.positions.strides[axis] != 0);
                let within = |axis: usize| point[axis] % self.tiling.splits[axis].inner;
                sliding.clone().for_each(|axis| still[axis] = point[axis] - within(axis));
                slid.push(sliding.map(|axis| within(axis) as isize * jump.positions.strides[axis]).sum());
            }
        }
        let (key, place) = self.vector(walk, &still);
        let prologue = |value| walk.prologue.map_or(value, |(input, compute)| self.b.prologue(input, compute, value));
        loaded.positions.resize(walk.jumps.len(), Loaded::default());
        let load = || {
            let (mut exists, mut index) = (self.b.boolean(true), self.index(walk, point, place));
            for (jump, loaded) in walk.jumps.iter().zip(&mut loaded.positions) {
                let position = match jump.kind {
                    Positions::Affine(first) => self.index(&jump.positions, point, 0) + first,
                    _ => self.get(&jump.positions, loaded, point).index(),
                };
                let (inside, position) = self.b.within(position, jump.extent);
                (exists, index) = (exists & inside, index + position * jump.stride);
            }
            walk.memory.load_if(exists, index, walk.run.width).into_iter().map(prologue).collect()
        };
        loaded.vectors.entry((key, slid)).or_insert_with(load)[place]
    }

    /// A variable for each kept point, holding the reducer's identity.
    pub fn totals(&self, step: &Step) -> Vec<Variable<'b>> {
        (0..self.tiling.held(0..step.kept))
            .map(|_| self.b.variable(self.b.identity(step.reducer, step.compute)))
            .collect()
    }

    /// Merges the item's terms into `totals`, one for each kept point. Without `totals` they start afresh.
    pub fn accumulate(&self, step: &Step, inputs: &[Walk<'b, '_>], totals: Option<Vec<Value<'b>>>) -> Vec<Value<'b>> {
        let rank = self.starts.len();
        let mut loaded: Vec<Loaded<'b>> = vec![Loaded::default(); inputs.len()];
        for (walk, loaded) in inputs.iter().zip(&mut loaded) {
            if self.tiling.elements(walk.strides) <= EAGER {
                let own = (0..rank).filter(|&axis| walk.strides[axis] != 0);
                self.points(own).for_each(|point| _ = self.get(walk, loaded, &point));
            }
        }
        // With no reduction, the one term is the result.
        let fresh = if step.kept < rank { self.tiling.held(0..step.kept) } else { 0 };
        let mut totals = totals.unwrap_or_else(|| vec![self.b.identity(step.reducer, step.compute); fresh]);
        for term in self.points(self.tiling.order.iter().rev().copied().filter(|&axis| axis >= step.kept)) {
            for (at, mut point) in self.points(0..step.kept).enumerate() {
                point[step.kept..].copy_from_slice(&term[step.kept..]);
                let values: SmallVec<[Value<'b>; 4]> =
                    inputs.iter().zip(&mut loaded).map(|(walk, loaded)| self.get(walk, loaded, &point)).collect();
                match totals.get_mut(at) {
                    Some(total) => *total = self.b.accumulate(step, *total, &values),
                    None => totals.push(self.b.term(step, &values)),
                }
            }
        }
        totals
    }

    /// Stores `finish(total, elements)` for each point of the `kept` axes that is inside, where `guard` holds. The
    /// elements are those of `inputs` at that point.
    pub fn store(
        &self,
        kept: usize,
        guard: Expr<'b>,
        (output, inputs): (&Walk<'b, '_>, &[Walk<'b, '_>]),
        totals: &[Value<'b>],
        finish: impl Fn(Value<'b>, Vec<Value<'b>>) -> Value<'b>,
    ) {
        let repeats = |point: &Axes| -> Axes { (0..kept).map(|a| point[a] / self.tiling.splits[a].inner).collect() };
        let mut points: Vec<(Axes, Value<'b>)> = self.points(0..kept).zip(totals.iter().copied()).collect();
        points.sort_by_key(|(point, _)| (repeats(point), self.vector(output, point)));
        for points in points.chunk_by(|(a, _), (b, _)| repeats(a) == repeats(b)) {
            let starts = self.starts.iter().zip(repeats(&points[0].0));
            self.b.when(starts.fold(guard, |all, (starts, repeat)| all & starts[repeat].1), || {
                let mut loaded = vec![Loaded::default(); inputs.len()];
                for vector in points.chunks(output.run.width) {
                    let value = |(point, total): &(Axes, Value<'b>)| {
                        let elements =
                            inputs.iter().zip(&mut loaded).map(|(walk, loaded)| self.get(walk, loaded, point));
                        finish(*total, elements.collect())
                    };
                    let values: Vec<Value<'b>> = vector.iter().map(value).collect();
                    output.memory.store(self.index(output, &vector[0].0, 0), &values);
                }
            });
        }
    }
}
