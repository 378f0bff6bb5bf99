//! Tables of sums and of dot products.
//!
//! A task is the same share of each problem of a family, so what one problem reads is still in the cache for the next.

use std::marker::PhantomData;
use std::ops::Range;

use num_complex::Complex;

use super::Origins;
use crate::backend::cpu::isa::{Isa, Routine};
use crate::backend::cpu::kernel::share;
use crate::backend::cpu::number::{Number, Wide};
use crate::program::block_sparse::{Kind, Problem, ProblemTable, RANK, Segment};
use crate::types::DType;

/// The bytes of terms that a task adds up. What it reads and writes then fits half of a core's L2 cache.
const TASK_BYTES: usize = 256 << 10;

/// A task has at least so many terms of each problem, and at most so many problems.
const LEAST_SHARE: usize = 2048;
const MOST_PROBLEMS: usize = 256;

/// A problem whose fastest axis is shorter runs along its longest axes instead, since a row costs about as much to start.
const SHORT_ROW: usize = 8;

/// The terms that one pass over the output adds.
const FUSED: usize = 4;

/// The independent sums of a dot product.
const LANES: usize = 16;

/// Share `part` of `parts` of some problems.
struct Task {
    problems: Range<usize>,
    part: usize,
    parts: usize,
}

type Run = unsafe fn(*const ProblemTable, *const Problem, Range<usize>, Origins);

pub(super) struct Sums {
    tasks: Vec<Task>,
    run: Run,
}

/// Puts the longest axes first in each problem that has short rows.
fn lengthen_rows(table: &mut ProblemTable) {
    for problem in table.problems.iter_mut().filter(|problem| problem.extents[0] < SHORT_ROW) {
        let mut order: [usize; RANK] = std::array::from_fn(|axis| axis);
        order.sort_by_key(|&axis| std::cmp::Reverse(problem.extents[axis]));
        let walks = table.segments[problem.segments.clone()].iter_mut().flat_map(|segment| &mut segment.factors);
        for numbers in walks.map(|walk| &mut walk.strides).chain([&mut problem.extents, &mut problem.strides]) {
            *numbers = order.map(|axis| numbers[axis]);
        }
    }
}

impl Sums {
    pub fn new(isa: Isa, dtype: DType, table: &mut ProblemTable) -> Sums {
        lengthen_rows(table);
        let (mut tasks, budget, mut open) = (Vec::<Task>::new(), TASK_BYTES / dtype.size(), usize::MAX);
        for family in table.families() {
            for first in family.clone().step_by(MOST_PROBLEMS) {
                let problems = first..family.end.min(first + MOST_PROBLEMS);
                let own = table.problems[problems.clone()].iter();
                let work: usize = own.clone().map(|problem| problem.outputs() * table.terms(problem).max(1)).sum();
                let outputs = own.map(Problem::outputs).max().unwrap_or(1);
                let parts = work.div_ceil(budget).min(work / (problems.len() * LEAST_SHARE)).clamp(1, outputs);
                // Small families share a task.
                match tasks.last_mut().filter(|_| open.saturating_add(work) <= budget / 4) {
                    Some(last) => (last.problems.end, open) = (problems.end, open + work),
                    None => {
                        tasks.extend((0..parts).map(|part| Task { problems: problems.clone(), part, parts }));
                        open = if parts == 1 { work } else { usize::MAX };
                    }
                }
            }
        }
        let run = match dtype {
            DType::F32 => isa.compiled::<Outputs<f32>, _, _, _, _>(),
            DType::F64 => isa.compiled::<Outputs<f64>, _, _, _, _>(),
            DType::C64 => isa.compiled::<Outputs<Complex<f32>>, _, _, _, _>(),
            _ => isa.compiled::<Outputs<Complex<f64>>, _, _, _, _>(),
        };
        Sums { tasks, run }
    }

    pub fn footprint(&self) -> usize {
        size_of_val(&self.tasks[..])
    }

    /// Runs `tasks` until one does not exist.
    ///
    /// # Safety
    /// `table` is the one that the tasks were made for, `origins` hold what it addresses, and no other thread has the
    /// same task.
    pub unsafe fn run(&self, table: &ProblemTable, origins: &Origins, tasks: impl Iterator<Item = usize>) {
        for Task { problems, part, parts } in tasks.map_while(|task| self.tasks.get(task)) {
            for problem in &table.problems[problems.clone()] {
                let (length, outputs) = (problem.extents[0], problem.outputs());
                let unit = if *parts > 1 && outputs >= length * parts { length } else { 1 };
                let units = share(outputs / unit, *part, *parts);
                // SAFETY: as the caller vouches.
                unsafe { (self.run)(table, problem, units.start * unit..units.end * unit, *origins) };
            }
        }
    }
}

/// Rows of a tensor: where the first starts, and the strides within a row and between rows.
#[derive(Clone, Copy)]
struct Rows<T> {
    start: *mut T,
    strides: [usize; 2],
}

impl<T> Rows<T> {
    #[inline(always)]
    fn new(origin: *const u8, offset: usize, strides: &[usize; RANK], index: &[usize; RANK]) -> Rows<T> {
        let offset = (0..RANK).fold(offset, |sum, axis| sum + strides[axis] * index[axis]);
        Rows { start: origin.cast::<T>().cast_mut().wrapping_add(offset), strides: [strides[0], strides[1]] }
    }

    #[inline(always)]
    fn row(&self, row: usize) -> *mut T {
        self.start.wrapping_add(row * self.strides[1])
    }
}

/// Some rows of the output, or a part of one.
#[derive(Clone, Copy)]
struct Patch<T> {
    output: Rows<T>,
    length: usize,
    rows: usize,
    /// Whether the output holds a sum already.
    adds: bool,
}

/// Adds `N` terms to `W` adjacent elements.
#[inline(always)]
unsafe fn add_adjacent<T: Number, const N: usize, const W: usize>(
    to: *mut T,
    x: [*mut T; N],
    y: [T; N],
    at: usize,
    adds: bool,
) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        let to = to.add(at).cast::<[T; W]>();
        let mut sums = *x[0].add(at).cast::<[T; W]>();
        (0..W).for_each(|lane| sums[lane] = sums[lane].multiply(y[0]));
        for term in 1..N {
            let own = *x[term].add(at).cast::<[T; W]>();
            (0..W).for_each(|lane| sums[lane] = sums[lane].add(own[lane].multiply(y[term])));
        }
        if adds {
            let old = *to;
            (0..W).for_each(|lane| sums[lane] = sums[lane].add(old[lane]));
        }
        *to = sums;
    }
}

impl<T: Number> Patch<T> {
    /// Adds `N` terms whose first factors are adjacent along a row, as the outputs are, and whose second are constant there.
    #[inline(always)]
    unsafe fn add_scaled<const N: usize>(&mut self, terms: &[[Rows<T>; 2]; FUSED]) {
        for row in 0..self.rows {
            let (to, x, mut at) = (self.output.row(row), std::array::from_fn(|term| terms[term][0].row(row)), 0);
            // SAFETY: the caller vouches for the rows.
            unsafe {
                let y: [T; N] = std::array::from_fn(|term| *terms[term][1].row(row));
                while at + 8 <= self.length {
                    add_adjacent::<T, N, 8>(to, x, y, at, self.adds);
                    at += 8;
                }
                if at + 4 <= self.length {
                    add_adjacent::<T, N, 4>(to, x, y, at, self.adds);
                    at += 4;
                }
                while at < self.length {
                    add_adjacent::<T, N, 1>(to, x, y, at, self.adds);
                    at += 1;
                }
            }
        }
        self.adds = true;
    }

    /// Adds `value(row, at)` to each element, where `stride` is the output's within a row.
    #[inline(always)]
    unsafe fn add_each(&mut self, stride: usize, value: impl Fn(usize, usize) -> T) {
        let (length, adds) = (self.length, self.adds);
        for row in 0..self.rows {
            let to = self.output.row(row);
            // SAFETY: the caller vouches for the rows.
            unsafe {
                match adds {
                    true => (0..length).for_each(|at| *to.add(at * stride) = value(row, at).add(*to.add(at * stride))),
                    false => (0..length).for_each(|at| *to.add(at * stride) = value(row, at)),
                }
            }
        }
        self.adds = true;
    }

    /// Adds one term with any strides.
    #[inline(always)]
    unsafe fn add_term(&mut self, [x, y]: [Rows<T>; 2], has_y: bool) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            match (has_y, [self.output.strides[0], x.strides[0], y.strides[0]]) {
                (false, [1, 1, _]) => self.add_each(1, |row, at| *x.row(row).add(at)),
                (false, [to, from, _]) => self.add_each(to, |row, at| *x.row(row).add(at * from)),
                (true, [1, 1, 1]) => self.add_each(1, |row, at| (*x.row(row).add(at)).multiply(*y.row(row).add(at))),
                (true, [to, left, right]) => {
                    self.add_each(to, |row, at| (*x.row(row).add(at * left)).multiply(*y.row(row).add(at * right)));
                }
            }
        }
    }

    /// Adds all terms, a few in each pass over the output.
    #[inline(always)]
    unsafe fn add_sums(&mut self, segments: &[Segment], find: impl Fn(&Segment) -> [Rows<T>; 2], has_y: bool) {
        let (mut waiting, mut count) = ([[self.output; 2]; FUSED], 0);
        // SAFETY: the caller vouches for the rows.
        unsafe {
            for segment in segments {
                let first = find(segment);
                for term in 0..segment.terms {
                    let moved =
                        |at: usize| Rows { start: first[at].start.add(term * segment.factors[at].step), ..first[at] };
                    let (x, y) = (moved(0), moved(1));
                    match [self.output.strides[0], x.strides[0], y.strides[0]] {
                        [1, 1, 0] if has_y => waiting[count] = [x, y],
                        [1, 0, 1] if has_y => waiting[count] = [y, x],
                        _ => {
                            self.add_term([x, y], has_y);
                            continue;
                        }
                    }
                    count = (count + 1) % FUSED;
                    if count == 0 {
                        self.add_scaled::<FUSED>(&waiting);
                    }
                }
            }
            match count {
                0 => {}
                1 => self.add_scaled::<1>(&waiting),
                2 => self.add_scaled::<2>(&waiting),
                _ => self.add_scaled::<3>(&waiting),
            }
        }
    }
}

/// The sum of `term(at)` for each `at` below `count`.
#[inline(always)]
fn sum<T: Number>(count: usize, term: impl Fn(usize) -> T) -> T {
    let mut lanes = [T::narrow(Wide::Signed(0)); LANES];
    for first in (0..count / LANES).map(|at| at * LANES) {
        (0..LANES).for_each(|lane| lanes[lane] = lanes[lane].add(term(first + lane)));
    }
    let whole = lanes[1..].iter().fold(lanes[0], |sum, &lane| sum.add(lane));
    (count / LANES * LANES..count).fold(whole, |sum, at| sum.add(term(at)))
}

/// The sum of one segment's terms, the first of which are at `x` and `y`.
#[inline(always)]
unsafe fn dot<T: Number>(segment: &Segment, x: *mut T, y: Option<*mut T>) -> T {
    // SAFETY: the caller vouches for the terms.
    unsafe {
        match (segment.factors.map(|walk| walk.step), y) {
            ([1, 1], Some(y)) => sum(segment.terms, |at| (*x.add(at)).multiply(*y.add(at))),
            ([left, right], Some(y)) => sum(segment.terms, |at| (*x.add(at * left)).multiply(*y.add(at * right))),
            ([step, _], None) => sum(segment.terms, |at| *x.add(at * step)),
        }
    }
}

/// Makes a whole problem whose axes are all short, in plain loops that cost little to start.
#[inline(always)]
unsafe fn add_small<T: Number>(table: &ProblemTable, problem: &Problem, origins: Origins) {
    let mut adds = table.accumulates;
    for segment in table.segments_of(problem) {
        for Segment { factors: [x, y], .. } in (0..segment.terms).map(|term| segment.part(term, 1)) {
            let along = |axis: usize, [to, left, right]: [usize; 3]| {
                let strides = [problem.strides[axis], x.strides[axis], y.strides[axis]];
                (0..problem.extents[axis])
                    .map(move |at| [to + at * strides[0], left + at * strides[1], right + at * strides[2]])
            };
            let (output, [first, second]) = (origins.output.cast::<T>(), origins.factors.map(<*const u8>::cast::<T>));
            for outer in along(3, [problem.offset, x.offset, y.offset]) {
                for plane in along(2, outer) {
                    for row in along(1, plane) {
                        // A bound that the compiler knows keeps it from preparing for long rows.
                        for [to, left, right] in along(0, row).take(SHORT_ROW) {
                            // SAFETY: the caller vouches that the origins hold what the problem addresses.
                            unsafe {
                                let term = if table.y.is_some() {
                                    (*first.add(left)).multiply(*second.add(right))
                                } else {
                                    *first.add(left)
                                };
                                *output.add(to) = if adds { term.add(*output.add(to)) } else { term };
                            }
                        }
                    }
                }
            }
            adds = true;
        }
    }
}

/// Makes a range of a problem's outputs, which count along its fastest axis first.
struct Outputs<T>(PhantomData<T>);

impl<T: Number> Routine<*const ProblemTable, *const Problem, Range<usize>, Origins> for Outputs<T> {
    #[inline(always)]
    unsafe fn run(table: *const ProblemTable, problem: *const Problem, mut range: Range<usize>, origins: Origins) {
        // SAFETY: the caller lends the table and the problem, and the origins hold what they address.
        unsafe {
            let (table, problem) = (&*table, &*problem);
            let (segments, extents, has_y) = (table.segments_of(problem), &problem.extents, table.y.is_some());
            if table.kind == Kind::Sums
                && extents[0] < SHORT_ROW
                && range.len() == problem.outputs()
                && !segments.is_empty()
            {
                return add_small::<T>(table, problem, origins);
            }
            let (mut index, mut rest) = ([0; RANK], range.start);
            for axis in (0..RANK).take_while(|_| range.start > 0) {
                (index[axis], rest) = (rest % extents[axis], rest / extents[axis]);
            }
            while !range.is_empty() {
                let length = range.len().min(extents[0] - index[0]);
                let rows = match extents[1] - index[1] {
                    _ if length < extents[0] => 1,
                    rows if rows * length <= range.len() => rows,
                    _ => range.len() / length,
                };
                let output = Rows::new(origins.output, problem.offset, &problem.strides, &index);
                let mut patch = Patch::<T> { output, length, rows, adds: table.accumulates };
                let find = |segment: &Segment| {
                    [0, 1].map(|at| {
                        Rows::<T>::new(
                            origins.factors[at],
                            segment.factors[at].offset,
                            &segment.factors[at].strides,
                            &index,
                        )
                    })
                };
                if table.kind == Kind::Dots {
                    for segment in segments {
                        let [x, y] = find(segment);
                        let at = |own: &Rows<T>, row: usize, at: usize| own.row(row).wrapping_add(at * own.strides[0]);
                        patch.add_each(output.strides[0], |row, n| {
                            dot(segment, at(&x, row, n), has_y.then(|| at(&y, row, n)))
                        });
                    }
                } else {
                    patch.add_sums(segments, find, has_y);
                }
                if !patch.adds {
                    patch.add_each(output.strides[0], |_, _| T::narrow(Wide::Signed(0)));
                }
                range.start += length * rows;
                (index[0], index[1]) = (index[0] + length, index[1] + rows - 1);
                for axis in 1..RANK {
                    if index[axis - 1] == extents[axis - 1] {
                        (index[axis - 1], index[axis]) = (0, index[axis] + 1);
                    }
                }
            }
        }
    }
}
