//! How the intermediates between steps are stored: in which dtype, and whether they are held between passes.

use super::Policy;
use super::draft::{Draft, Source};
use crate::program::Argument;

impl Draft {
    pub(super) fn choose_storage(&mut self, policy: Policy) {
        // A value keeps all of f32's bits, unless tensor cores can multiply it in 16.
        let mut is_factor = vec![false; self.graph.values.len()];
        for node in self.graph.nodes.iter().filter(|node| self.reduces(node) && self.expands_product(node)) {
            let [left, right] = [0, 1].map(|input| node.inputs[input].value);
            let [x, y] = [left, right].map(|value| self.dtype(value));
            for value in [left, right] {
                is_factor[self.graph.root(value)] |= !policy.is_host && (x == y || x.is_byte() || y.is_byte());
            }
        }
        for node in self.graph.nodes.iter().filter(|_| !policy.is_host) {
            let factors = node.sweep.as_deref().map_or(0, |(it, _)| 2 * it.scores.len() + usize::from(it.has_values));
            node.inputs[..factors].iter().for_each(|read| is_factor[self.graph.root(read.value)] = true);
        }
        for (value, is_factor) in self.graph.values.iter_mut().zip(is_factor) {
            if value.argument.is_none() && !value.is_cast && !is_factor {
                value.dtype = value.dtype.accumulator();
            }
        }
        let Some(ratio) = policy.holds else { return };
        let intermediates = self.graph.nodes.iter().filter(|node| self.graph.values[node.output].argument.is_none());
        let largest = intermediates.clone().map(|node| self.graph.bytes(node.output)).max().unwrap_or(0);
        let reductions = intermediates.filter(|node| self.reduces(node) && node.indices.is_none());
        let held: Vec<usize> =
            reductions.map(|node| node.output).filter(|&value| self.graph.bytes(value) <= largest / ratio).collect();
        for value in held {
            let modes = &self.graph.values[value].modes;
            let strides = (1..=modes.len()).map(|after| self.graph.count(&modes[after..]) as isize).collect();
            self.sources.push(Source::Held { bytes: self.graph.bytes(value) });
            self.graph.values[value].argument =
                Some(Argument { index: self.sources.len() - 1, strides, aligned: true });
        }
    }
}
