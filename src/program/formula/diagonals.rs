//! Makes the diagonal of a statement from the diagonals of its inputs, so that reading it needs no more of the statement.

use super::draft::{Draft, Mark, Term};
use super::products::Replacements;
use crate::program::Read;
use crate::types::Modes;

/// A diagonal is followed through at most so many nodes.
const MOST_NODES: usize = 64;

impl Draft {
    /// The writer of `value`, if that is a diagonal of what a plain node writes.
    fn diagonal_of(&self, value: usize) -> Option<usize> {
        let is_diagonal = self.graph.values[value].modes.len() < self.graph.values[self.graph.root(value)].modes.len();
        self.writer(value).filter(|&at| is_diagonal && self.fits(at, self.graph.nodes[at].compute))
    }

    fn narrowed(&mut self, value: usize, budget: &mut usize) -> usize {
        let Some(writer) = self.diagonal_of(value).filter(|_| *budget > 0) else { return value };
        *budget -= 1;
        let (mut node, inputs) = (self.graph.nodes[writer].clone(), self.open(value, writer));
        let reduced: Modes =
            self.span(inputs.iter().copied()).into_iter().filter(|&mode| !self.has(value, mode)).collect();
        node.inputs = inputs.into_iter().map(|input| Read::plain(self.narrowed(input, budget))).collect();
        self.add(node, &reduced, self.dtype(value), self.marks[writer])
    }

    pub(super) fn narrow_diagonals(&mut self) {
        if (0..self.graph.values.len()).all(|value| self.diagonal_of(value).is_none()) {
            return;
        }
        let mut replaced = Replacements::default();
        for (mut node, mark) in self.take_nodes() {
            let old = node.indices.take().unwrap_or(node.output);
            for read in node.inputs.iter_mut().filter(|_| !matches!(mark, Mark::Addressed(_))) {
                let own = self.replaced_value(read.value, &replaced);
                read.value = self.narrowed(own, &mut { MOST_NODES });
            }
            let new = self.add_again(node, old, mark, &replaced);
            replaced.insert(old, new);
        }
        for at in 0..self.results.len() {
            self.results[at].term = match self.replacement(self.results[at].term, &replaced) {
                Term::Value(value) => Term::Value(self.narrowed(value, &mut { MOST_NODES })),
                number => number,
            };
        }
    }
}
