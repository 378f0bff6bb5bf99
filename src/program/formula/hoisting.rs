//! Moves a sum of products across a gather, to the side that has fewer rows.
//!
//! Such a sum is linear in the gathered factor, so a position that is out of range gives 0 on either side.

use super::addressing::Axis;
use super::choices::Choice;
use super::draft::{Draft, Mark, Term};
use super::products::Replacements;
use crate::program::{Node, Pointwise};
use crate::types::{Mode, Modes, Reducer};

/// A gather as one of its readers sees it.
struct Gather {
    table: usize,
    /// The axes that have positions.
    axes: Vec<Axis>,
    /// The modes of those axes, and the modes of their positions.
    rows: Modes,
    entries: Modes,
}

impl Draft {
    pub fn move_work(&mut self) {
        if self.addressings.is_empty() {
            return;
        }
        let (reads, mut replaced) = (self.count_reads(), Replacements::default());
        for (mut node, mark) in self.take_nodes() {
            let old = node.indices.take().unwrap_or(node.output);
            if reads[old] == 0 {
                continue;
            }
            self.statements.clone_from(&node.statements);
            let is_private = |read: &crate::program::Read| reads[self.graph.root(read.value)] == 1;
            let owns_first = node.inputs.first().is_some_and(is_private);
            let new = self.add_again(node, old, mark, &replaced);
            let moved = self.before_gather(new).or_else(|| self.after_gather(new).filter(|_| owns_first));
            replaced.insert(old, moved.filter(|_| self.choices.takes(Choice::MovesWork)).unwrap_or(new));
        }
        for at in 0..self.results.len() {
            self.results[at].term = self.replacement(self.results[at].term, &replaced);
        }
    }

    /// The node that makes `value`, with its inputs as a reader of that sees them.
    fn opened(&mut self, value: usize) -> Option<(Node, Mark)> {
        let writer = self.writer(value)?;
        let (mut node, inputs) = (self.graph.nodes[writer].clone(), self.open(value, writer));
        node.inputs.iter_mut().zip(inputs).for_each(|(read, value)| read.value = value);
        Some((node, self.marks[writer]))
    }

    /// `None` unless `value` is gathered by listed positions alone, which share no mode with the table.
    fn as_gather(&mut self, value: usize) -> Option<Gather> {
        let Mark::Addressed(addressing) = self.marks[self.writer(value)?] else { return None };
        let (node, _) = self.opened(value).filter(|_| !self.addressings[addressing].scatters)?;
        let (table, mut axes) = (node.inputs[0].value, self.axes(&node, addressing));
        axes.retain(|axis| !axis.is_plain());
        let entries = self.span(axes.iter().filter_map(|axis| axis.positions));
        let is_apart = self.graph.values[table].modes.iter().all(|mode| !entries.contains(mode));
        let rows = axes.iter().map(|axis| axis.mode).collect();
        (is_apart && axes.iter().all(|axis| axis.affine.is_none())).then_some(Gather { table, axes, rows, entries })
    }

    /// The factors and the summed modes of `value`, if it is a sum of one or of a product of two.
    fn as_sum(&mut self, value: usize) -> Option<(Node, Modes)> {
        let writer = &self.graph.nodes[self.writer(value)?];
        let is_linear = writer.reducer == Reducer::Sum && writer.term == Pointwise::product(writer.inputs.len());
        let is_sum = is_linear && writer.inputs.len() <= 2 && self.reduces(writer);
        let (node, _) = is_sum.then(|| self.opened(value))?.filter(|(_, mark)| *mark == Mark::None)?;
        let mut summed = self.span(node.inputs.iter().map(|read| read.value));
        summed.retain(|mode| !self.graph.values[value].modes.contains(mode));
        Some((node, summed))
    }

    fn has_any(&self, value: usize, modes: &[Mode]) -> bool {
        self.graph.values[value].modes.iter().any(|mode| modes.contains(mode))
    }

    /// The rows of `table` at the positions of `axes`.
    fn rows_of(&mut self, table: usize, axes: &[Axis]) -> usize {
        let is_other = |mode: &&Mode| axes.iter().all(|axis| axis.mode != **mode);
        let plain = self.graph.values[table].modes.iter().filter(is_other).map(|&mode| Axis::plain(mode));
        let (all, dtype) = (axes.iter().cloned().chain(plain).collect(), self.dtype(table));
        let rows = self.gather(Term::Value(table), dtype, all);
        self.tensor(rows, dtype)
    }

    /// `x` at the subscripts of `axes`, with its factors gathered and not itself. That is for the gradient of a convolution:
    /// `None` unless `x` is an outer product or a sum of one, and has all the addressed modes and some `taps`.
    pub(super) fn gather_before_product(&mut self, x: Term, axes: &[Axis], taps: &[Mode]) -> Option<Term> {
        let (Term::Value(x), axes) = (x, axes.iter().filter(|axis| !axis.is_plain())) else { return None };
        if !self.has_any(x, taps) || !axes.clone().all(|axis| self.has_any(x, &[axis.mode])) {
            return None;
        }
        let sum = self.as_sum(x).filter(|(node, _)| node.inputs.len() == 1);
        let inner = sum.as_ref().map_or(x, |(node, _)| node.inputs[0].value);
        let is_outer = |node: &Node| self.expands_product(node) && !self.reduces(node);
        self.writer(inner).filter(|&at| self.marks[at] == Mark::None && is_outer(&self.graph.nodes[at]))?;
        let (mut product, _) = self.opened(inner)?;
        for read in &mut product.inputs {
            let own: Vec<Axis> = axes.clone().filter(|axis| self.has_any(read.value, &[axis.mode])).cloned().collect();
            read.value = self.rows_of(read.value, &own);
        }
        let product = self.add(product, &[], self.dtype(inner), Mark::None);
        let Some((mut sum, summed)) = sum else { return Some(Term::Value(product)) };
        sum.inputs[0].value = product;
        Some(Term::Value(self.add(sum, &summed, self.dtype(x), Mark::None)))
    }

    /// `value`, a sum with a gathered factor, as a gather from the sums for all of a shorter table.
    fn before_gather(&mut self, value: usize) -> Option<usize> {
        let (mut node, summed) = self.as_sum(value)?;
        let factors: Vec<usize> = node.inputs.iter().map(|read| read.value).collect();
        let (at, gather) = factors.iter().enumerate().find_map(|(at, &factor)| {
            let gather = self.as_gather(factor).filter(|it| self.size(&it.rows) < self.size(&it.entries))?;
            let is_alone = factors.iter().filter(|&&other| self.has_any(other, &gather.entries)).count() == 1;
            (is_alone && summed.iter().all(|mode| !gather.entries.contains(mode))).then_some((at, gather))
        })?;
        node.inputs[at].value = gather.table;
        let sums = self.add(node, &summed, self.dtype(value), Mark::None);
        Some(self.rows_of(sums, &gather.axes))
    }

    /// `value`, a gather from a longer table of sums, as the sums for the gathered rows alone.
    fn after_gather(&mut self, value: usize) -> Option<usize> {
        let gather = self.as_gather(value).filter(|it| self.size(&it.rows) > self.size(&it.entries))?;
        let (mut node, summed) = self.as_sum(gather.table)?;
        let has_axis = |draft: &Draft, value: usize, axis: &Axis| draft.has_any(value, &[axis.mode]);
        if !gather.axes.iter().all(|axis| has_axis(self, gather.table, axis)) {
            return None;
        }
        for read in &mut node.inputs {
            let own: Vec<Axis> = gather.axes.iter().filter(|axis| has_axis(self, read.value, axis)).cloned().collect();
            read.value = self.rows_of(read.value, &own);
        }
        Some(self.add(node, &summed, self.dtype(value), Mark::None))
    }
}
