//! The tensors of a contraction, and the two ways to cut it into parts that need less memory.

use std::ops::Range;

use super::pattern::{Lists, Numbering};
use super::stored::{Stored, clip};
use crate::types::{Mode, Modes};

/// The tensors of a contraction, or of a part of it. None has an empty block.
pub(crate) struct Operands {
    pub sections: Vec<Vec<usize>>,
    /// The inputs, and then the result.
    pub(super) tensors: Vec<Stored>,
    /// The elements of the buffer of each.
    pub(super) arguments: Vec<usize>,
    /// Whether the result's buffer has elements outside its blocks, which are still to be cleared.
    pub(super) has_gaps: bool,
}

/// The representative of an item's set, in a forest of disjoint sets.
fn root(parents: &mut [usize], mut item: usize) -> usize {
    while parents[item] != item {
        parents[item] = parents[parents[item]];
        item = parents[item];
    }
    item
}

impl Operands {
    pub fn new(sections: Vec<Vec<usize>>, tensors: &[Stored], arguments: Vec<usize>) -> Operands {
        let tensors: Vec<_> = tensors.iter().map(|tensor| tensor.clipped(&sections, None)).collect();
        let (result, elements) = (&tensors[tensors.len() - 1].pattern, arguments[tensors.len() - 1]);
        let has_gaps = (0..result.count).map(|block| result.size(block, &sections)).sum::<usize>() < elements;
        Operands { sections, tensors, arguments, has_gaps }
    }

    /// The slice in which `mode` keeps to `range`.
    pub fn slice(&self, mode: Mode, range: Range<usize>) -> Operands {
        let (mut sections, (extents, skipped)) = (self.sections.clone(), clip(&self.sections[mode], range));
        sections[mode] = extents;
        let tensors = self.tensors.iter().map(|tensor| tensor.clipped(&sections, Some((mode, &skipped)))).collect();
        Operands { sections, tensors, arguments: self.arguments.clone(), has_gaps: self.has_gaps }
    }

    /// A product of two inputs as at most `count` products of about one size, which share no block of any tensor. Under a
    /// symmetry, each has the blocks of some charges. Any other contraction gives none.
    pub fn independent(&self, count: usize) -> Vec<Operands> {
        let [x, y, result] = &self.tensors[..] else { return Vec::new() };
        let shared = |other: &Stored| -> Modes {
            x.pattern.modes.iter().copied().filter(|mode| other.pattern.modes.contains(mode)).collect()
        };
        // Each block of `x` joins its coordinates in the result with those at which it meets `y`.
        let (kept, met, [mut groups, mut keys]) = (shared(result), shared(y), <[Numbering; 2]>::default());
        let group_of = groups.number(&x.pattern, &x.pattern.axes(&kept));
        let key_of = keys.number(&x.pattern, &x.pattern.axes(&met));
        let mut parents: Vec<usize> = (0..groups.len() + keys.len()).collect();
        for (&group, key) in group_of.iter().zip(key_of) {
            let joined = root(&mut parents, groups.len() + key);
            parents[joined] = root(&mut parents, group);
        }
        let (roots, mut sizes): (Vec<_>, _) =
            ((0..groups.len()).map(|group| root(&mut parents, group)).collect(), vec![0.0; parents.len()]);
        for (block, &group) in group_of.iter().enumerate() {
            sizes[roots[group]] += x.pattern.size(block, &self.sections) as f64;
        }
        let (total, mut before) = (sizes.iter().sum::<f64>(), 0.0);
        let part = |size: &f64| {
            before += size;
            (((before - size / 2.0) / total * count as f64) as usize).min(count - 1)
        };
        let parts: Vec<usize> = sizes.iter().map(part).collect();
        let inputs = Lists::new(count, group_of.iter().map(|&group| parts[roots[group]]).zip(0..));
        // A block of the result that `x` does not reach is zero, and the first part writes it.
        let reached = groups.find(&result.pattern, &result.pattern.axes(&kept));
        let outputs = Lists::new(count, reached.iter().map(|group| group.map_or(0, |own| parts[roots[own]])).zip(0..));
        let used = (0..count).filter(|&part| !outputs.get(part).is_empty());
        let part = |(at, part): (usize, usize)| Operands {
            sections: self.sections.clone(),
            tensors: vec![x.only(inputs.get(part)), y.clone(), result.only(outputs.get(part))],
            arguments: self.arguments.clone(),
            has_gaps: self.has_gaps && at == 0,
        };
        used.enumerate().map(part).collect()
    }
}
