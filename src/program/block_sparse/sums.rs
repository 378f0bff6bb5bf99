//! Steps that only copy, scale and add blocks, or have too little arithmetic to repay merging them.
//!
//! Such a step writes any layout equally fast. So it is put off until the step that reads it has chosen one, and the copy
//! that this step would need costs nothing.

use std::rc::Rc;

use smallvec::SmallVec;

use super::builder::{Builder, check_segments};
use super::pairing::Pairing;
use super::pattern::{Lists, Pattern, Sections};
use super::stored::{ABSENT, Stored};
use super::table::{Kind, Problem, ProblemTable, RANK, Segment, Walk};
use crate::error::Result;
use crate::types::{Mode, Modes};

/// A sum runs along its terms if it has at least so many in a row, or a block has fewer outputs than so many in a row.
const LONG_RUN: usize = 16;

/// Factors are copied first if the terms of their largest blocks would otherwise make more segments than this.
const MOST_FRAGMENTS: usize = 32;

/// A step whose result has no layout yet.
pub(super) struct Sum {
    x: Stored,
    y: Option<Stored>,
    pub result: Rc<Pattern>,
    /// The order of the result's modes, slowest first, that is closest to that of `x`.
    pub order: Modes,
    /// For each block of the result, its pairs of blocks, and its family.
    pairs: Lists<[u32; 2]>,
    families: Vec<usize>,
}

/// An axis of a sum's terms: its extent, and its stride in either factor.
type TermAxis = (usize, [usize; 2]);

/// The kernel for a table that is not one of products: that which suits most of its work.
pub(super) fn kind(table: &ProblemTable) -> Kind {
    let mut along_terms = 0.0;
    for problem in &table.problems {
        for Segment { factors: [x, _], terms } in table.segments_of(problem) {
            if *terms >= LONG_RUN && (problem.outputs() < LONG_RUN || x.step < x.strides[0]) {
                along_terms += problem.outputs() as f64 * *terms as f64;
            }
        }
    }
    if 2.0 * along_terms > table.work() { Kind::Dots } else { Kind::Sums }
}

/// Calls `visit` with each index into `extents`.
fn for_each_index(extents: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index: SmallVec<[usize; 4]> = SmallVec::from_elem(0, extents.len());
    loop {
        visit(&index);
        let Some(axis) = (0..extents.len()).find(|&axis| index[axis] + 1 < extents[axis]) else { return };
        index[..axis].fill(0);
        index[axis] += 1;
    }
}

impl Sum {
    /// The sum of `x` over the modes that `keeps` does not hold for. With none, it is a copy.
    pub fn reduction(x: Stored, keeps: impl Fn(Mode) -> bool) -> Sum {
        let (result, numbers) = match x.pattern.modes.iter().all(|&mode| keeps(mode)) {
            true => (Rc::clone(&x.pattern), (0..x.pattern.count).collect()),
            false => {
                let (result, numbers) = x.pattern.reduced(&keeps);
                (Rc::new(result), numbers)
            }
        };
        let pairs = Lists::new(result.count, numbers.iter().enumerate().map(|(block, &to)| (to, [block as u32, 0])));
        let order = x.order.iter().copied().filter(|&mode| keeps(mode)).collect();
        Sum { x, y: None, families: (0..result.count).collect(), result, order, pairs }
    }

    /// The product of two tensors whose pairs are listed. `large` is the one with more elements.
    pub fn product([x, y]: [Stored; 2], large: usize, pairing: Pairing) -> Sum {
        let Pairing { result, origins, pairs, .. } = pairing;
        let pairs =
            Lists::new(result.count, pairs.iter().map(|own| (own[0] as usize, [own[1 + large], own[2 - large]])));
        let (x, y) = if large == 0 { (x, y) } else { (y, x) };
        let added = y.order.iter().filter(|mode| !x.order.contains(mode));
        let order = added.chain(&x.order).copied().filter(|mode| result.modes.contains(mode)).collect();
        let families = origins.iter().map(|groups| groups[large]).collect();
        Sum { x, y: Some(y), result: Rc::new(result), order, pairs, families }
    }

    /// The summed modes, slowest in `x` first.
    fn summed(&self) -> Modes {
        self.x.order.iter().copied().filter(|mode| !self.result.modes.contains(mode)).collect()
    }

    /// The axes of one pair's terms, merged where both factors allow. The one that kernels loop over comes last.
    fn term_axes(&self, pair: [u32; 2], axes: &[Modes; 2], sections: &Sections) -> SmallVec<[TermAxis; 4]> {
        let ([x, y], mut merged) = (pair.map(|block| block as usize), SmallVec::<[TermAxis; 4]>::new());
        for (at, &axis) in axes[0].iter().enumerate().rev() {
            let extent = self.x.pattern.extent(x, axis, sections);
            let strides = [self.x.strides(x)[axis], self.y.as_ref().map_or(0, |own| own.strides(y)[axes[1][at]])];
            match merged.last_mut() {
                _ if extent == 1 => {}
                Some((inner, steps)) if steps.map(|step| step * *inner) == strides => *inner *= extent,
                _ => merged.push((extent, strides)),
            }
        }
        if let Some(looped) = (0..merged.len()).rev().max_by_key(|&at| merged[at].0.min(4 * LONG_RUN)) {
            merged[looped..].rotate_left(1);
        }
        merged
    }

    /// The axes of `modes` in either factor.
    fn axes(&self, modes: &[Mode]) -> [Modes; 2] {
        [self.x.pattern.axes(modes), self.y.as_ref().map_or(Modes::new(), |y| y.pattern.axes(modes))]
    }

    /// The same sum, from copies of its factors if their terms are too scattered.
    fn gathered(mut self, builder: &mut Builder<'_>) -> Result<Sum> {
        let (summed, sections) = (self.summed(), builder.sections);
        if summed.len() < 2 {
            return Ok(self);
        }
        let (axes, pairs) = (self.axes(&summed), (0..self.pairs.len()).flat_map(|block| self.pairs.get(block)));
        let largest = pairs.max_by_key(|pair| self.x.pattern.volume(pair[0] as usize, &axes[0], sections));
        let merged = largest.map_or(SmallVec::new(), |&pair| self.term_axes(pair, &axes, sections));
        if merged.iter().rev().skip(1).map(|axis| axis.0).product::<usize>() > MOST_FRAGMENTS {
            for factor in [&mut self.x].into_iter().chain(&mut self.y) {
                let order = factor.order.iter().filter(|mode| !summed.contains(mode)).chain(&summed).copied().collect();
                if order != factor.order
                    || (0..factor.pattern.count)
                        .any(|block| factor.merged(block, &factor.pattern.axes(&summed), sections).is_none())
                {
                    *factor = Sum { order, ..Sum::reduction(factor.clone(), |_| true) }.store(builder)?;
                }
            }
        }
        Ok(self)
    }

    /// Writes the result to a new temporary, block after block.
    pub fn store(self, builder: &mut Builder<'_>) -> Result<Stored> {
        let mut stored = Stored::absent(&self.result, builder.temporary(), self.order.clone());
        let (axes, mut blocks) = (self.result.axes(&self.order), (0..self.result.count).collect::<Vec<_>>());
        blocks.sort_by_key(|&block| self.families[block]);
        for block in blocks {
            let offset = builder.grow(stored.place, self.result.size(block, builder.sections), 1, &self.order);
            stored.put(block, offset, &[(&axes, 1)], builder.sections);
        }
        self.write(&stored, false, builder)?;
        Ok(stored)
    }

    /// Writes each block of `target`, which has all the result's modes and may have more. Those that no pair reaches
    /// become zero.
    pub fn write(self, target: &Stored, accumulates: bool, builder: &mut Builder<'_>) -> Result<()> {
        let sum = self.gathered(builder)?;
        let sources: Vec<_> = match Rc::ptr_eq(&sum.result, &target.pattern) {
            true => (0..sum.result.count).map(Some).collect(),
            false => sum.result.find_all(&target.pattern),
        };
        let is_written = |&block: &usize| target.offsets[block] != ABSENT && (!accumulates || sources[block].is_some());
        let family = |block: usize| sources[block].map_or(usize::MAX - block, |source| sum.families[source]);
        let mut blocks: Vec<usize> = (0..target.pattern.count).filter(is_written).collect();
        blocks.sort_by_key(|&block| family(block));
        let mut table = ProblemTable::new(Kind::Sums, sum.x.place, sum.y.as_ref().map(|y| y.place), target.place);
        let in_factors = |&mode: &Mode| [Some(&sum.x), sum.y.as_ref()].map(|factor| factor?.pattern.axis(mode));
        let writer = Writer {
            sum: &sum,
            target,
            sections: builder.sections,
            order: target.pattern.axes(&target.order),
            kept: target.pattern.modes.iter().map(in_factors).collect(),
            summed: sum.axes(&sum.summed()),
        };
        for block in blocks {
            writer.add(block, sources[block].map_or(&[], |source| sum.pairs.get(source)), family(block), &mut table)?;
        }
        (table.kind, table.accumulates) = (kind(&table), accumulates);
        builder.push(table)
    }
}

/// Makes the problems for the blocks of one target.
struct Writer<'a> {
    sum: &'a Sum,
    target: &'a Stored,
    sections: &'a Sections,
    /// The target's axes, slowest first.
    order: Modes,
    /// For each axis of the target, the same axis of either factor.
    kept: Vec<[Option<usize>; 2]>,
    summed: [Modes; 2],
}

impl Writer<'_> {
    /// The strides of a pair's two blocks along an axis of the target.
    fn strides(&self, pair: [u32; 2], axis: usize) -> [usize; 2] {
        let factors = [Some(&self.sum.x), self.sum.y.as_ref()];
        [0, 1].map(|at| factors[at].zip(self.kept[axis][at]).map_or(0, |(x, axis)| x.strides(pair[at] as usize)[axis]))
    }

    /// A block's axes with their extents, fastest first, merged where all tensors allow. Those past [`RANK`] are the
    /// shortest.
    fn axes(&self, block: usize, pairs: &[[u32; 2]]) -> SmallVec<[(usize, usize); 6]> {
        let (own, mut axes) = (self.target.strides(block), SmallVec::<[(usize, usize); 6]>::new());
        for &axis in self.order.iter().rev() {
            let extent = self.target.pattern.extent(block, axis, self.sections);
            let continues = |inner: usize, length: usize| {
                let follows =
                    |&pair: &[u32; 2]| self.strides(pair, inner).map(|n| n * length) == self.strides(pair, axis);
                own[inner] * length == own[axis] && pairs.iter().all(follows)
            };
            match axes.last_mut() {
                _ if extent == 1 => {}
                Some((inner, length)) if continues(*inner, *length) => *length *= extent,
                _ => axes.push((axis, extent)),
            }
        }
        if axes.len() > RANK {
            axes[1..].sort_by_key(|&(_, extent)| std::cmp::Reverse(extent));
        }
        axes
    }

    fn add(&self, block: usize, pairs: &[[u32; 2]], family: usize, table: &mut ProblemTable) -> Result<()> {
        let (axes, own) = (self.axes(block, pairs), self.target.strides(block));
        let (inner, outer) = axes.split_at(axes.len().min(RANK));
        let along =
            |value: &dyn Fn(usize) -> usize| std::array::from_fn(|at| inner.get(at).map_or(0, |own| value(own.0)));
        let first = table.segments.len();
        // The pair of each segment.
        let mut owners = SmallVec::<[[u32; 2]; 8]>::new();
        for &pair in pairs {
            let mut rest = self.sum.term_axes(pair, &self.summed, self.sections);
            let (terms, steps) = rest.pop().unwrap_or((1, [0; 2]));
            let offsets =
                [self.sum.x.offsets[pair[0] as usize], self.sum.y.as_ref().map_or(0, |y| y.offsets[pair[1] as usize])];
            let strides = [0, 1].map(|at| along(&|axis| self.strides(pair, axis)[at]));
            let extents: Modes = rest.iter().map(|axis| axis.0).collect();
            check_segments(table.segments.len().saturating_add(extents.iter().product()))?;
            for_each_index(&extents, |index| {
                let moved = |at: usize| index.iter().zip(&rest).map(|(index, axis)| index * axis.1[at]).sum::<usize>();
                let walk = |at: usize| Walk { offset: offsets[at] + moved(at), strides: strides[at], step: steps[at] };
                table.segments.push(Segment { factors: [walk(0), walk(1)], terms });
                owners.extend((!outer.is_empty()).then_some(pair));
            });
        }
        let extents: Modes = outer.iter().map(|axis| axis.1).collect();
        let (count, copies) = (table.segments.len() - first, extents.iter().product::<usize>());
        check_segments(first.max(table.problems.len()).saturating_add(count.max(1).saturating_mul(copies)))?;
        let mut problem =
            Problem { strides: along(&|axis| own[axis]), segments: first..first + count, family, ..Problem::default() };
        problem.extents = std::array::from_fn(|at| inner.get(at).map_or(1, |axis| axis.1));
        for_each_index(&extents, |index| {
            let moved = |stride: &dyn Fn(usize) -> usize| {
                index.iter().zip(outer).map(|(n, axis)| n * stride(axis.0)).sum::<usize>()
            };
            if index.iter().any(|&index| index > 0) {
                problem.segments = table.segments.len()..table.segments.len() + count;
                for (at, &pair) in owners.iter().enumerate() {
                    let mut segment = table.segments[first + at];
                    (0..2).for_each(|at| segment.factors[at].offset += moved(&|axis| self.strides(pair, axis)[at]));
                    table.segments.push(segment);
                }
            }
            table
                .problems
                .push(Problem { offset: self.target.offsets[block] + moved(&|axis| own[axis]), ..problem.clone() });
        });
        Ok(())
    }
}

/// A tensor that a step reads.
pub(super) enum Value {
    Stored(Stored),
    Deferred(Box<Sum>),
}

impl Value {
    pub fn pattern(&self) -> &Rc<Pattern> {
        match self {
            Value::Stored(stored) => &stored.pattern,
            Value::Deferred(sum) => &sum.result,
        }
    }

    /// The modes, slowest first.
    pub fn order(&self) -> &Modes {
        match self {
            Value::Stored(stored) => &stored.order,
            Value::Deferred(sum) => &sum.order,
        }
    }

    pub fn stored(self, builder: &mut Builder<'_>) -> Result<Stored> {
        match self {
            Value::Stored(stored) => Ok(stored),
            Value::Deferred(sum) => sum.store(builder),
        }
    }

    /// As [`Sum::write`].
    pub fn write(self, target: &Stored, accumulates: bool, builder: &mut Builder<'_>) -> Result<()> {
        match self {
            Value::Stored(stored) => Sum::reduction(stored, |_| true).write(target, accumulates, builder),
            Value::Deferred(sum) => sum.write(target, accumulates, builder),
        }
    }
}
