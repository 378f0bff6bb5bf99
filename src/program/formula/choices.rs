//! The ways to run computed subscripts that do not always pay. The planner prices those that a formula offers.

use super::draft::{Draft, Mark, Source};
use crate::program::{Lookup, Node, Positions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// A tensor whose fastest axis a window slides along is copied with another axis last, as its channels are best.
    ChannelsLast,
    /// A load tests a padded affine subscript, and no copy with margins is stored.
    PadsInLoads,
    /// A product is made on whichever side of a gather has fewer rows.
    MovesWork,
    /// Rows that pick one of a few matrices are sorted into tiles, each of which has one matrix.
    GroupsRows,
    /// A matrix product loads the matrices that positions pick from where they are.
    PicksInProducts,
    /// Any other step gathers as it loads, even if it uses each element many times.
    RepeatsGathers,
}

/// The choices that have been made, and what they depend on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Choices {
    pub(super) is_host: bool,
    /// How many windows on other tensors a step may read beyond its usual number of tensors.
    spare_windows: usize,
    /// A bit for each choice that is taken, and for each that a pass has come upon.
    taken: u8,
    offered: u8,
}

impl Choices {
    /// None is taken.
    pub fn new(is_host: bool, spare_windows: usize) -> Choices {
        Choices { is_host, spare_windows, taken: 0, offered: 0 }
    }

    pub fn with(self, choices: &[Choice]) -> Choices {
        Choices { taken: choices.iter().fold(self.taken, |bits, &choice| bits | 1 << choice as u8), offered: 0, ..self }
    }

    /// Whether taking `choice` too would change the formula's steps.
    pub fn offers(&self, choice: Choice) -> bool {
        self.offered & !self.taken & 1 << choice as u8 != 0
    }

    fn has(&self, choice: Choice) -> bool {
        self.taken & 1 << choice as u8 != 0
    }

    /// Whether `choice` is taken. Asking notes that it makes a difference.
    pub(super) fn takes(&mut self, choice: Choice) -> bool {
        // The CPU's kernels want runs without gaps, which the copy gives them.
        self.offered |= u8::from(!(self.is_host && choice == Choice::PadsInLoads)) << choice as u8;
        self.has(choice)
    }
}

impl Draft {
    /// The node that makes `value`, if that is a gather.
    pub(super) fn gatherer(&self, value: usize) -> Option<usize> {
        self.writer(value).filter(|&at| self.marks[at] == Mark::Gather)
    }

    /// Whether a matrix product can load `factor` through the gather that makes it, where `other` is its other factor;
    /// and whether that gather picks matrices. Listed positions may only vary along the batch.
    fn suits_product(&self, [factor, other]: [usize; 2], output: usize) -> Option<bool> {
        let gather = &self.graph.nodes[self.gatherer(factor)?];
        let mut listed = gather.lookups.iter().filter(|lookup| lookup.kind == Positions::Listed).peekable();
        let is_batch = |&own: &usize| {
            let mode = self.graph.seen(factor, own);
            [other, output].iter().all(|&value| self.graph.values[value].modes.contains(&mode))
        };
        let picks = listed.peek().is_some();
        listed
            .all(|it| self.graph.values[gather.inputs[it.positions].value].modes.iter().all(is_batch))
            .then_some(picks)
    }

    /// Whether rows are to be grouped, and one of two factors is gathered along a mode of the other. It is asked before
    /// the draft is cut into phases.
    pub(super) fn may_group(&mut self, [first, second]: [usize; 2]) -> bool {
        let is_picked = |factor: usize, other: usize| {
            let Some(writer) = self.writer(factor) else { return false };
            let (node, modes) = (&self.graph.nodes[writer], |value: usize| &self.graph.values[value].modes);
            let is_gather = matches!(self.marks[writer], Mark::Addressed(at) if !self.addressings[at].scatters);
            let mut entries = modes(node.output).iter().filter(|mode| !modes(node.inputs[0].value).contains(mode));
            let repeats = self.elements(factor) > self.elements(node.inputs[0].value);
            is_gather && repeats && entries.any(|&mode| modes(other).contains(&self.graph.seen(factor, mode)))
        };
        (is_picked(first, second) || is_picked(second, first)) && self.choices.takes(Choice::GroupsRows)
    }

    /// Notes the choices that are made when the steps are collected.
    pub(super) fn note_loads(&mut self, reads: &[usize]) {
        for at in (0..self.graph.nodes.len()).filter(|&at| reads[self.graph.nodes[at].output] > 0).collect::<Vec<_>>() {
            let node = &self.graph.nodes[at];
            let inputs: Vec<usize> = node.inputs.iter().map(|read| read.value).collect();
            if self.expands_product(node) && self.reduces(node) {
                let pairs = [[inputs[0], inputs[1]], [inputs[1], inputs[0]]];
                if pairs.iter().any(|&pair| self.suits_product(pair, node.output) == Some(true)) {
                    self.choices.takes(Choice::PicksInProducts);
                }
            } else if !self.choices.is_host && self.marks[at] != Mark::Gather {
                let volume = self.size(&self.loops(node));
                if inputs.iter().any(|&value| self.gatherer(value).is_some() && self.elements(value) < volume) {
                    self.choices.takes(Choice::RepeatsGathers);
                }
            }
        }
    }

    pub(super) fn repeats_gathers(&self) -> bool {
        self.choices.has(Choice::RepeatsGathers)
    }

    /// Replaces those `factors` of a matrix product that it can gather as it loads them by the tensors that they are
    /// gathered from. Returns at most `room` positions, which follow them as inputs, and the lookups.
    pub(super) fn gather_factors(
        &mut self,
        factors: &mut [usize],
        output: usize,
        room: usize,
    ) -> (Vec<usize>, Vec<Lookup>) {
        let (given, mut positions, mut lookups) = ([factors[0], factors[1]], Vec::new(), Vec::new());
        for tensor in 0..2 {
            let suits = self.suits_product([given[tensor], given[1 - tensor]], output);
            let is_chosen = suits.is_some_and(|picks| !picks || self.choices.has(Choice::PicksInProducts));
            let Some(gather) = self.gatherer(given[tensor]).filter(|_| is_chosen) else { continue };
            let Node { lookups: own, inputs, .. } = self.graph.nodes[gather].clone();
            if positions.len() + inputs.len() - 1 <= room + self.choices.spare_windows {
                let (opened, first) = (self.open(given[tensor], gather), positions.len() + 1);
                lookups.extend(own.iter().map(|it| Lookup { tensor, positions: first + it.positions, ..*it }));
                positions.extend(&opened[1..]);
                factors[tensor] = opened[0];
            }
        }
        (positions, lookups)
    }

    /// How many of `values` need not count among the tensors that a step reads.
    pub(super) fn spare_reads(&self, values: impl Iterator<Item = usize>) -> usize {
        let source =
            |value: usize| Some(self.sources[self.graph.values[self.graph.root(value)].argument.as_ref()?.index]);
        let windows = values.filter(|&value| matches!(source(value), Some(Source::Moved { .. })));
        windows.take(self.choices.spare_windows).count()
    }
}
