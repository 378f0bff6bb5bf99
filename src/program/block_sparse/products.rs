//! Steps that are matrix products.
//!
//! Groups of blocks with the same keys multiply the same blocks of the other tensor. They form a *class*, and are stacked
//! into one matrix. A problem is the product of two classes, with a segment for each run of keys that both have. Under a
//! symmetry there is a class for each charge, and without one no zero is multiplied either.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::builder::{Builder, check_segments};
use super::pairing::{Meeting, Pairing};
use super::pattern::{Lists, Pattern, Sections};
use super::stored::Stored;
use super::sums::Value;
use super::table::{Kind, Problem, ProblemTable, Segment, Walk};
use crate::error::Result;
use crate::types::{Mode, Modes};

/// Rows of at least [`PADDED_ROW_BYTES`] start on a multiple of so many bytes: a sector of a GPU's cache.
const ROW_ALIGNMENT: usize = 32;
const PADDED_ROW_BYTES: usize = 128;

/// Rows that lie a multiple of so many bytes apart compete for few sets of a CPU's cache, and so get a line of padding.
const ALIASED_BYTES: usize = 1024;
const LINE_BYTES: usize = 64;

/// Where the blocks of a class with one key lie.
#[derive(Clone, Copy, Default)]
struct Strip {
    key: usize,
    offset: usize,
    terms: usize,
    /// Along the rows or columns, the terms, and the batch.
    strides: [usize; 3],
}

/// One factor, as matrices.
struct Matrices {
    stored: Stored,
    /// For each group that meets another, its class and its first row there.
    seats: Vec<(usize, usize)>,
    /// For each class, its rows and its batch.
    extents: Vec<[usize; 2]>,
    strips: Lists<Strip>,
}

/// The elements from one row of a temporary matrix to the next.
fn pitch(length: usize, size: usize) -> usize {
    let bytes = length.saturating_mul(size).min(usize::MAX / 2);
    let padded = if bytes < PADDED_ROW_BYTES { bytes } else { bytes.next_multiple_of(ROW_ALIGNMENT) };
    (padded + if padded.is_multiple_of(ALIASED_BYTES) { LINE_BYTES } else { 0 }) / size
}

/// The fastest of `order` whose sections are not mostly of extent 1.
fn fastest(order: &[Mode], sections: &Sections) -> Option<Mode> {
    let is_wide = |mode: &&Mode| {
        let extents = sections[**mode].iter().filter(|&&extent| extent > 0);
        2 * extents.clone().sum::<usize>() > 3 * extents.count()
    };
    order.iter().rfind(is_wide).copied()
}

/// One step's modes, each bundle slowest first.
struct Bundles {
    batch: Modes,
    summed: Modes,
    free: [Modes; 2],
}

struct Step<'a> {
    meeting: &'a Meeting,
    groups: &'a [Lists<usize>; 2],
    bundles: Bundles,
    /// Whether groups may be stacked.
    merges: bool,
}

impl Step<'_> {
    /// The class of each group, where groups with the same keys share one, and the number of classes.
    fn classes(&self, side: usize) -> (Vec<usize>, usize) {
        let (groups, mut known) = (&self.groups[side], FxHashMap::<Vec<Option<usize>>, usize>::default());
        let class = |group: usize| {
            let next = known.len();
            *known
                .entry(groups.get(group).iter().map(|&block| self.meeting.keys[side][block]).collect())
                .or_insert(next)
        };
        ((0..groups.len()).map(class).collect(), known.len())
    }

    /// Whether stacking a factor's groups saves more than it costs to copy them.
    fn gains(&self, side: usize, classes: &[usize], builder: &Builder<'_>) -> bool {
        let (mut seen, mut saved) = (0, 0.0);
        for (group, &class) in classes.iter().enumerate() {
            let keys = self.groups[side].get(group).iter().filter_map(|&block| self.meeting.keys[side][block]);
            let sectors = keys.map(|key| &self.meeting.sectors[key]).filter(|_| class < seen);
            saved += sectors.map(|own| (own.sides[1 - side] + builder.rates.side) * own.terms * own.batch).sum::<f64>();
            seen = seen.max(class + 1);
        }
        saved * builder.rates.side > 2.0 * builder.rates.element * self.meeting.elements[side] + builder.rates.launch
    }

    /// A factor where it lies, with a class for each group. `None` unless every block is a batch of matrices.
    fn in_place(&self, side: usize, stored: &Stored, sections: &Sections) -> Option<Matrices> {
        let Bundles { batch, summed, free } = &self.bundles;
        let (groups, axes) = (&self.groups[side], [&free[side], summed, batch].map(|own| stored.pattern.axes(own)));
        let (mut strips, mut extents) = (Vec::new(), vec![[0; 2]; groups.len()]);
        for (group, extents) in extents.iter_mut().enumerate() {
            for &block in groups.get(group) {
                let [rows, terms, batch] = axes.each_ref().map(|axes| stored.pattern.volume(block, axes, sections));
                let [along, step, next] = axes.each_ref().map(|axes| stored.merged(block, axes, sections));
                let (key, offset) = (self.meeting.keys[side][block]?, stored.offsets[block]);
                strips.push((group, Strip { key, offset, terms, strides: [along?, step?, next?] }));
                *extents = [rows, batch];
            }
        }
        let (seats, strips) = ((0..groups.len()).map(|group| (group, 0)).collect(), strips.iter().copied());
        Some(Matrices { stored: stored.clone(), seats, extents, strips: Lists::new(groups.len(), strips) })
    }

    /// A factor as matrices: where it lies, or else written to a temporary in a layout that keeps its fastest mode.
    fn matrices(&self, side: usize, value: Value, builder: &mut Builder<'_>) -> Result<Matrices> {
        let (Bundles { batch, summed, free }, sections, groups) = (&self.bundles, builder.sections, &self.groups[side]);
        let (classes, count) =
            if self.merges { self.classes(side) } else { ((0..groups.len()).collect(), groups.len()) };
        let fastest = fastest(value.order(), sections);
        if let Value::Stored(stored) = &value
            && fastest.is_none_or(|mode| !batch.contains(&mode))
            && !self.gains(side, &classes, builder)
            && let Some(matrices) = self.in_place(side, stored, sections)
        {
            return Ok(matrices);
        }
        let terms_first = fastest.is_some_and(|mode| summed.contains(&mode));
        let order = if terms_first { [batch, &free[side], summed] } else { [batch, summed, &free[side]] };
        let (pattern, order) = (Rc::clone(value.pattern()), order.into_iter().flatten().copied().collect());
        let axes = [&free[side], summed, batch].map(|modes| pattern.axes(modes));
        let volume = |block: usize, bundle: usize| pattern.volume(block, &axes[bundle], sections);
        let (mut stored, size) = (Stored::absent(&pattern, builder.temporary(), order), builder.dtype.size());
        let members = Lists::new(count, classes.iter().copied().zip(0..));
        let (mut seats, mut extents, mut strips) = (vec![(0, 0); groups.len()], vec![[0; 2]; count], Vec::new());
        for (class, extents) in extents.iter_mut().enumerate() {
            let (members, mut rows) = (members.get(class), 0);
            let blocks = groups.get(members[0]);
            let Some(batch) = blocks.first().map(|&block| volume(block, 2)) else { continue };
            for &group in members {
                seats[group] = (class, rows);
                rows += volume(groups.get(group)[0], 0);
            }
            let terms: usize = blocks.iter().map(|&block| volume(block, 1)).sum();
            let [lines, pitch] = if terms_first { [rows, pitch(terms, size)] } else { [terms, pitch(rows, size)] };
            let strides = if terms_first { [pitch, 1, lines * pitch] } else { [1, pitch, lines * pitch] };
            let mut offset = builder.grow(stored.place, batch * strides[2], ROW_ALIGNMENT / size, &pattern.modes);
            for (at, &block) in blocks.iter().enumerate() {
                let (key, terms) = (self.meeting.keys[side][block].unwrap_or(0), volume(block, 1));
                strips.push((class, Strip { key, offset, terms, strides }));
                for &group in members {
                    let bundles = [0, 1, 2].map(|bundle| (&axes[bundle][..], strides[bundle]));
                    stored.put(groups.get(group)[at], offset + seats[group].1 * strides[0], &bundles, sections);
                }
                offset += terms * strides[1];
            }
            *extents = [rows, batch];
        }
        value.write(&stored, false, builder)?;
        Ok(Matrices { stored, seats, extents, strips: Lists::new(count, strips.iter().copied()) })
    }
}

/// Appends the product of two strips to the last problem's segments, which start at `first`.
fn extend(segments: &mut Vec<Segment>, first: usize, [x, y]: [&Strip; 2]) {
    let left = Walk { offset: x.offset, strides: [0, x.strides[0], x.strides[2], 0], step: x.strides[1] };
    let right = Walk { offset: y.offset, strides: [y.strides[0], 0, y.strides[2], 0], step: y.strides[1] };
    match segments[first..].last_mut() {
        Some(last) if last.part(last.terms, 0).factors == [left, right] => last.terms += x.terms,
        _ => segments.push(Segment { factors: [left, right], terms: x.terms }),
    }
}

/// The problems for the pairs of classes that `wanted` numbers, with no place in the output yet.
fn problems([x, y]: [&Matrices; 2], keys: usize, wanted: &FxHashMap<[usize; 2], usize>) -> Result<ProblemTable> {
    let mut table = ProblemTable::new(Kind::Products, x.stored.place, Some(y.stored.place), x.stored.place);
    table.problems.resize(wanted.len(), Problem::default());
    let keyed =
        (0..y.strips.len()).flat_map(|class| y.strips.get(class).iter().map(move |own| (own.key, (class, *own))));
    let (partners, mut met) = (Lists::new(keys, keyed), Vec::new());
    for rows in 0..x.strips.len() {
        met.clear();
        met.extend(
            x.strips.get(rows).iter().flat_map(|left| partners.get(left.key).iter().map(move |own| (left, own))),
        );
        met.sort_by_key(|(_, (columns, _))| *columns);
        for run in met.chunk_by(|first, second| first.1.0 == second.1.0) {
            let (columns, first) = (run[0].1.0, table.segments.len());
            let Some(&family) = wanted.get(&[rows, columns]) else { continue };
            run.iter().for_each(|(left, (_, right))| extend(&mut table.segments, first, [left, right]));
            let extents = [y.extents[columns][0], x.extents[rows][0], x.extents[rows][1], 1];
            table.problems[family] =
                Problem { extents, segments: first..table.segments.len(), family, ..Problem::default() };
        }
        check_segments(table.segments.len())?;
    }
    Ok(table)
}

/// The offset and the strides of each block of `target`, if all are batches of matrices with adjacent columns.
fn as_matrices(target: &Stored, bundles: [&Modes; 3], sections: &Sections) -> Option<Vec<(usize, [usize; 4])>> {
    let axes = bundles.map(|modes| target.pattern.axes(modes));
    let matrix = |block: usize| {
        let [columns, rows, batch] = axes.each_ref().map(|axes| target.merged(block, axes, sections));
        Some((target.offsets[block], [columns.filter(|&stride| stride == 1)?, rows?, batch?, 0]))
    };
    (0..target.pattern.count).map(matrix).collect()
}

/// Adds the tables of a product. `target` is where the result must go in the end, with whether it is added there. If the
/// products can write it in place they do, and `None` is returned.
pub(super) fn multiply(
    values: [Value; 2],
    (meeting, pairing): (&Meeting, Pairing),
    target: Option<(&Stored, bool)>,
    builder: &mut Builder<'_>,
) -> Result<Option<Stored>> {
    let (sections, Pairing { result, groups, origins, .. }) = (builder.sections, pairing);
    let result: Rc<Pattern> = Rc::new(result);
    let sources = target.map(|(target, _)| result.find_all(&target.pattern));
    let mut is_wanted = vec![sources.is_none(); result.count];
    sources.iter().flatten().flatten().for_each(|&block| is_wanted[block] = true);
    let wanted = || (0..result.count).filter(|&block| is_wanted[block]);
    // A stacked product makes all its blocks, which is waste where most are not wanted.
    let merges =
        2.0 * wanted().map(|block| result.size(block, sections) as f64).sum::<f64>() >= result.elements(sections);

    let among =
        |side: usize, modes: &Modes| values[side].order().iter().copied().filter(|m| modes.contains(m)).collect();
    let large = usize::from(meeting.elements[1] > meeting.elements[0]);
    let free = [0, 1].map(|side| among(side, &meeting.free[side]));
    let bundles = Bundles { batch: among(large, &meeting.batch), summed: among(large, &meeting.summed), free };
    // Kernels like adjacent terms in the factor with the rows, and adjacent columns in the other and in the result.
    let leads = |order: &Modes, side: usize| fastest(order, sections).is_some_and(|m| bundles.free[side].contains(&m));
    let transposed = |[rows, columns]: [usize; 2]| {
        let is_across =
            [(rows, leads(values[rows].order(), rows)), (columns, !leads(values[columns].order(), columns))];
        let factors: f64 = is_across.iter().filter(|own| own.1).map(|own| meeting.elements[own.0]).sum();
        let is_reversed = target.is_some_and(|(target, _)| leads(&target.order, rows));
        builder.rates.transposed * factors + if is_reversed { result.elements(sections) } else { 0.0 }
    };
    let [rows, columns] = if transposed([1, 0]) < transposed([0, 1]) { [1, 0] } else { [0, 1] };

    let (step, [x, y]) = (Step { meeting, groups: &groups, bundles, merges }, values);
    let factors = [step.matrices(0, x, builder)?, step.matrices(1, y, builder)?];
    let seats = |block: usize| [rows, columns].map(|side| factors[side].seats[origins[block][side]]);
    let mut numbers = FxHashMap::<[usize; 2], usize>::default();
    for block in wanted() {
        let next = numbers.len();
        numbers.entry(seats(block).map(|seat| seat.0)).or_insert(next);
    }
    let mut table = problems([&factors[rows], &factors[columns]], meeting.sectors.len(), &numbers)?;
    let problem_of = |block: usize| numbers[&seats(block).map(|seat| seat.0)];
    let bundles = [&step.bundles.free[columns], &step.bundles.free[rows], &step.bundles.batch];

    if let Some(((target, false), sources)) = target.zip(sources)
        && let Some(sources) = sources.into_iter().collect::<Option<Vec<usize>>>()
        && target.pattern.modes.len() == result.modes.len()
        && sources.iter().all(|&block| table.problems[problem_of(block)].outputs() == result.size(block, sections))
        && let Some(places) = as_matrices(target, bundles, sections)
    {
        for (block, place) in sources.into_iter().zip(places) {
            let problem = &mut table.problems[problem_of(block)];
            (problem.offset, problem.strides) = place;
        }
        return builder.push(ProblemTable { output: target.place, ..table }).map(|()| None);
    }

    let order = bundles.into_iter().rev().flatten().copied().collect();
    let (mut stored, size) = (Stored::absent(&result, builder.temporary(), order), builder.dtype.size());
    for problem in &mut table.problems {
        let pitch = pitch(problem.extents[0], size);
        problem.strides = [1, pitch, pitch.saturating_mul(problem.extents[1]), 0];
        let elements = problem.strides[2].saturating_mul(problem.extents[2]);
        problem.offset = builder.grow(stored.place, elements, ROW_ALIGNMENT / size, &result.modes);
    }
    let axes = bundles.map(|modes| result.axes(modes));
    for block in wanted() {
        let (Problem { offset, strides, .. }, [row, column]) = (&table.problems[problem_of(block)], seats(block));
        let bundles = [0, 1, 2].map(|bundle| (&axes[bundle][..], strides[bundle]));
        stored.put(block, offset + row.1 * strides[1] + column.1, &bundles, sections);
    }
    builder.push(ProblemTable { output: stored.place, ..table })?;
    Ok(Some(stored))
}
