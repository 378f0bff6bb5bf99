//! Which blocks a tensor of a contraction has, and the lists that join such tensors.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::types::{Mode, Modes};

/// The extents of each mode's sections.
pub(crate) type Sections = [Vec<usize>];

/// The coordinates of a tensor's blocks, each of which occurs once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pattern {
    /// They are distinct.
    pub modes: Modes,
    pub count: usize,
    /// Those of each block in turn.
    coordinates: Vec<usize>,
}

impl Pattern {
    pub fn new(modes: Modes) -> Pattern {
        Pattern { modes, ..Pattern::default() }
    }

    pub fn push(&mut self, coordinates: impl Iterator<Item = usize>) {
        self.coordinates.extend(coordinates);
        self.count += 1;
    }

    pub fn block(&self, block: usize) -> &[usize] {
        &self.coordinates[block * self.modes.len()..][..self.modes.len()]
    }

    pub fn axis(&self, mode: Mode) -> Option<usize> {
        self.modes.iter().position(|&own| own == mode)
    }

    /// The axes of those of `modes` that the tensor has.
    pub fn axes(&self, modes: &[Mode]) -> Modes {
        modes.iter().filter_map(|&mode| self.axis(mode)).collect()
    }

    pub fn extent(&self, block: usize, axis: usize, sections: &Sections) -> usize {
        sections[self.modes[axis]][self.block(block)[axis]]
    }

    /// The product of a block's extents along some axes.
    pub fn volume(&self, block: usize, axes: &[usize], sections: &Sections) -> usize {
        axes.iter().fold(1, |volume, &axis| self.extent(block, axis, sections).saturating_mul(volume))
    }

    pub fn size(&self, block: usize, sections: &Sections) -> usize {
        self.block(block).iter().zip(&self.modes).fold(1, |size, (&at, &mode)| sections[mode][at].saturating_mul(size))
    }

    pub fn elements(&self, sections: &Sections) -> f64 {
        (0..self.count).map(|block| self.size(block, sections) as f64).sum()
    }

    /// The tensor with only the modes that `keeps` holds for, and the block of it that each of its own goes to.
    pub fn reduced(&self, keeps: impl Fn(Mode) -> bool) -> (Pattern, Vec<usize>) {
        let mut result = Pattern::new(self.modes.iter().copied().filter(|&mode| keeps(mode)).collect());
        let axes = self.axes(&result.modes);
        let numbers = Numbering::default().number(self, &axes);
        for (block, &number) in numbers.iter().enumerate() {
            if number == result.count {
                result.push(axes.iter().map(|&axis| self.block(block)[axis]));
            }
        }
        (result, numbers)
    }

    /// For each block of `other`, which has all of this tensor's modes, the block of this one that it lies in.
    pub fn find_all(&self, other: &Pattern) -> Vec<Option<usize>> {
        let mut numbering = Numbering::default();
        numbering.number(self, &self.axes(&self.modes));
        numbering.find(other, &other.axes(&self.modes))
    }
}

/// Numbers for tuples of coordinates, from 0 in the order in which they are met.
#[derive(Default)]
pub(super) struct Numbering(FxHashMap<SmallVec<[u32; 6]>, usize>);

fn tuple(pattern: &Pattern, block: usize, axes: &[usize]) -> SmallVec<[u32; 6]> {
    let coordinates = pattern.block(block);
    axes.iter().map(|&axis| coordinates[axis] as u32).collect()
}

impl Numbering {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The number of each block's coordinates along `axes`.
    pub fn number(&mut self, pattern: &Pattern, axes: &[usize]) -> Vec<usize> {
        let number = |block| {
            let next = self.0.len();
            *self.0.entry(tuple(pattern, block, axes)).or_insert(next)
        };
        (0..pattern.count).map(number).collect()
    }

    /// The same, for those that have been met.
    pub fn find(&self, pattern: &Pattern, axes: &[usize]) -> Vec<Option<usize>> {
        (0..pattern.count).map(|block| self.0.get(&tuple(pattern, block, axes)).copied()).collect()
    }
}

/// Numbered lists in one allocation.
pub(super) struct Lists<T> {
    starts: Vec<usize>,
    items: Vec<T>,
}

impl<T: Copy + Default> Lists<T> {
    /// `count` lists, from items with the number of their list. Each list keeps their order.
    pub fn new(count: usize, numbered: impl Iterator<Item = (usize, T)> + Clone) -> Lists<T> {
        let mut starts = vec![0; count + 2];
        numbered.clone().for_each(|(list, _)| starts[list + 2] += 1);
        (2..count + 2).for_each(|at| starts[at] += starts[at - 1]);
        let mut items = vec![T::default(); starts[count + 1]];
        for (list, item) in numbered {
            items[starts[list + 1]] = item;
            starts[list + 1] += 1;
        }
        starts.pop();
        Lists { starts, items }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn get(&self, list: usize) -> &[T] {
        &self.items[self.starts[list]..self.starts[list + 1]]
    }
}

/// How many of the tensors that are still to be contracted have each mode. The result counts as one of them.
pub(crate) struct Uses(Vec<usize>);

impl Uses {
    pub fn new<'a>(modes: usize, tensors: impl Iterator<Item = &'a Modes>) -> Uses {
        let mut uses = Uses(vec![0; modes]);
        tensors.for_each(|modes| uses.add(modes));
        uses
    }

    pub fn add(&mut self, modes: &[Mode]) {
        modes.iter().for_each(|&mode| self.0[mode] += 1);
    }

    pub fn remove(&mut self, modes: &[Mode]) {
        modes.iter().for_each(|&mode| self.0[mode] -= 1);
    }

    pub fn of(&self, mode: Mode) -> usize {
        self.0[mode]
    }
}
