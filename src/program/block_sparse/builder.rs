//! Collects tables and their temporaries, and splits the sums of a table that would leave the device idle.

use super::pattern::Sections;
use super::rates::Rates;
use super::table::{Kind, Problem, ProblemTable, RANK, Segment, TableProgram, Walk};
use crate::error::{Error, Result};
use crate::program::Place;
use crate::program::arena::{self, Life};
use crate::types::{DType, Mode, limits};

/// A temporary counts as no larger than so many elements, which keeps sums of bytes from overflowing. No device holds it.
const MOST_ELEMENTS: usize = usize::MAX >> 20;

/// The parts of a split segment are a multiple of so many terms, so that they start as aligned as it does.
const PART_ALIGNMENT: usize = 16;

/// A program under construction.
pub(super) struct Builder<'a> {
    pub sections: &'a Sections,
    pub rates: &'a Rates,
    pub dtype: DType,
    tables: Vec<ProblemTable>,
    /// The elements of each temporary.
    temporaries: Vec<usize>,
    /// By mode, the elements of the temporaries that have it.
    loads: Vec<f64>,
}

/// Refuses a table with more segments than the limit.
pub(super) fn check_segments(count: usize) -> Result<()> {
    if count > limits::SEGMENTS {
        return Err(Error::descriptor(format!("a step would have more than {} parts of blocks", limits::SEGMENTS)));
    }
    Ok(())
}

impl<'a> Builder<'a> {
    pub fn new(sections: &'a Sections, rates: &'a Rates, dtype: DType) -> Builder<'a> {
        Builder {
            sections,
            rates,
            dtype,
            tables: Vec::new(),
            temporaries: Vec::new(),
            loads: vec![0.0; sections.len()],
        }
    }

    /// A new temporary with no elements.
    pub fn temporary(&mut self) -> Place {
        self.temporaries.push(0);
        Place::Temporary(self.temporaries.len() - 1)
    }

    /// Adds elements to a temporary over `modes`, and returns the offset of the first. It is a multiple of `alignment`.
    pub fn grow(&mut self, place: Place, elements: usize, alignment: usize, modes: &[Mode]) -> usize {
        let Place::Temporary(index) = place else { unreachable!("only a temporary grows") };
        let offset = self.temporaries[index].next_multiple_of(alignment);
        self.temporaries[index] = offset.saturating_add(elements).min(MOST_ELEMENTS);
        modes.iter().for_each(|&mode| self.loads[mode] += elements as f64);
        offset
    }

    /// Adds a table. Where its sums are split, their parts go to a temporary, and a further table adds those up.
    pub fn push(&mut self, mut table: ProblemTable) -> Result<()> {
        while !table.problems.is_empty() {
            let [fewest, most] = self.rates.part_terms[table.kind as usize];
            let balanced = (table.work() / self.rates.busy_outputs[table.kind as usize]) as usize;
            let (part, longest) =
                (balanced.clamp(fewest, most), table.problems.iter().map(|own| table.terms(own)).max());
            if longest <= Some(part.saturating_mul(2).min(most)) {
                self.tables.push(table);
                break;
            }
            table = self.split(&table, part / PART_ALIGNMENT * PART_ALIGNMENT)?;
        }
        Ok(())
    }

    /// Adds the table of parts with at most `part` terms, and returns the one that sums them.
    fn split(&mut self, table: &ProblemTable, part: usize) -> Result<ProblemTable> {
        let partial = self.temporary();
        let mut parts = ProblemTable::new(table.kind, table.x, table.y, partial);
        let mut total = ProblemTable::new(Kind::Sums, partial, None, table.output);
        total.accumulates = table.accumulates;
        for (family, problem) in table.problems.iter().enumerate() {
            let (outputs, terms) = (problem.outputs(), table.terms(problem));
            let each = terms.div_ceil(terms.div_ceil(part).max(1)).max(1).next_multiple_of(PART_ALIGNMENT);
            let count = terms.div_ceil(each);
            check_segments(parts.segments.len().saturating_add(count))?;
            let offset = self.grow(partial, outputs.saturating_mul(count), 1, &[]);
            let strides: [usize; RANK] = std::array::from_fn(|axis| problem.extents[..axis].iter().product());
            let (mut room, mut next) = (0, offset);
            for segment in table.segments_of(problem) {
                let mut first = 0;
                while first < segment.terms {
                    if room == 0 {
                        let (segments, family) = (parts.segments.len()..parts.segments.len(), parts.problems.len());
                        parts.problems.push(Problem {
                            extents: problem.extents,
                            offset: next,
                            strides,
                            segments,
                            family,
                        });
                        (room, next) = (each, next.saturating_add(outputs));
                    }
                    let taken = room.min(segment.terms - first);
                    parts.segments.push(segment.part(first, taken));
                    parts.problems.last_mut().into_iter().for_each(|last| last.segments.end += 1);
                    (first, room) = (first + taken, room - taken);
                }
            }
            let (first, walk) = (total.segments.len(), Walk { offset, strides, step: outputs });
            total.segments.extend((count > 0).then_some(Segment { factors: [walk, Walk::default()], terms: count }));
            total.problems.push(Problem { segments: first..total.segments.len(), family, ..problem.clone() });
        }
        total.kind = super::sums::kind(&total);
        self.tables.push(parts);
        Ok(total)
    }

    /// The program on arguments with so many elements, and by mode the elements of the temporaries that have it.
    pub fn finish(self, arguments: &[usize]) -> (TableProgram, Vec<f64>) {
        // A temporary that no block reaches is still bound, so it has an element.
        let life = |elements: &usize| Life { bytes: elements.max(&1) * self.dtype.size(), first: usize::MAX, last: 0 };
        let mut lives: Vec<Life> = self.temporaries.iter().map(life).collect();
        for (at, table) in self.tables.iter().enumerate() {
            for place in [table.x, table.output].into_iter().chain(table.y) {
                if let Place::Temporary(index) = place {
                    (lives[index].first, lives[index].last) = (lives[index].first.min(at), at);
                }
            }
        }
        lives.iter_mut().for_each(|life| life.first = life.first.min(life.last));
        let (temporaries, arenas) = arena::place(&lives, self.rates.shares_arena);
        let (dtype, tables, arguments) = (self.dtype, self.tables, arguments.to_vec());
        (TableProgram { dtype, tables, arguments, temporaries, arenas }, self.loads)
    }
}
