//! Where the blocks of a tensor lie in memory.

use std::ops::Range;
use std::rc::Rc;

use super::pattern::{Pattern, Sections};
use crate::error::Result;
use crate::program::Place;
use crate::spec::block_sparse::{Storage, check_blocks};
use crate::types::{Extents, Mode, Modes};

/// The offset of a block that is not stored, since nothing reads it.
pub(super) const ABSENT: usize = usize::MAX;

/// A tensor whose blocks are strided views of one buffer.
#[derive(Clone)]
pub(crate) struct Stored {
    pub pattern: Rc<Pattern>,
    pub(super) place: Place,
    pub(super) offsets: Vec<usize>,
    /// For each block in turn, a stride for each of the pattern's modes.
    pub(super) strides: Vec<usize>,
    /// The modes, slowest first.
    pub(super) order: Modes,
}

/// The strides of a row-major tensor.
fn row_major(shape: &[usize]) -> Extents {
    let mut strides = Extents::from_elem(1, shape.len());
    (1..shape.len()).rev().for_each(|axis| strides[axis - 1] = strides[axis].saturating_mul(shape[axis]));
    strides
}

impl Stored {
    /// A tensor whose blocks are all still to be placed.
    pub(super) fn absent(pattern: &Rc<Pattern>, place: Place, order: Modes) -> Stored {
        let (offsets, strides) = (vec![ABSENT; pattern.count], vec![0; pattern.count * pattern.modes.len()]);
        Stored { pattern: Rc::clone(pattern), place, offsets, strides, order }
    }

    /// Argument `index` of a run. Of a tensor that repeats a mode, only the diagonal is kept.
    pub fn argument(index: usize, modes: &[Mode], storage: &Storage, sections: &Sections) -> Result<Stored> {
        let first = |axis: usize| modes.iter().position(|&mode| mode == modes[axis]).unwrap_or(axis);
        let firsts: Modes = (0..modes.len()).map(first).collect();
        let distinct: Modes = (0..modes.len()).filter(|&axis| firsts[axis] == axis).collect();
        let mut pattern = Pattern::new(distinct.iter().map(|&axis| modes[axis]).collect());
        let (mut offsets, mut strides) = (Vec::new(), Vec::new());
        let starts =
            |&mode: &Mode| sections[mode].iter().scan(0, |end, extent| Some(std::mem::replace(end, *end + extent)));
        let dense = match storage {
            Storage::Dense(shape, _) => {
                Some((row_major(shape), modes.iter().map(|mode| starts(mode).collect()).collect()))
            }
            Storage::Blocks(_) => None,
        };
        let mut add = |block: &[usize], start: usize| {
            let (offset, own) = match &dense as &Option<(Extents, Vec<Vec<usize>>)> {
                Some((own, starts)) => ((0..block.len()).map(|at| starts[at][block[at]] * own[at]).sum(), own.clone()),
                None => {
                    (start, row_major(&block.iter().zip(modes).map(|(&at, &m)| sections[m][at]).collect::<Extents>()))
                }
            };
            let stride = |axis: &usize| {
                own.iter().zip(&firsts).filter(|own| own.1 == axis).fold(0, |sum, own| own.0.saturating_add(sum))
            };
            pattern.push(distinct.iter().map(|&axis| block[axis]));
            offsets.push(offset);
            strides.extend(distinct.iter().map(stride));
        };
        if let Some(structure) = storage.structure() {
            let is_diagonal = |block: &[usize]| block.iter().zip(&firsts).all(|(&at, &first)| at == block[first]);
            structure.blocks().filter(|block| is_diagonal(block.0)).for_each(|(block, range)| add(block, range.start));
        } else {
            let count = distinct.iter().fold(1, |count, &axis| sections[modes[axis]].len().saturating_mul(count));
            check_blocks(count)?;
            let mut block = vec![0; modes.len()];
            for mut number in 0..count {
                for &axis in distinct.iter().rev() {
                    let count = sections[modes[axis]].len();
                    (block[axis], number) = (number % count, number / count);
                }
                (0..modes.len()).for_each(|axis| block[axis] = block[firsts[axis]]);
                add(&block, 0);
            }
        }
        let order = pattern.modes.clone();
        Ok(Stored { pattern: Rc::new(pattern), place: Place::Argument(index), offsets, strides, order })
    }

    pub(super) fn strides(&self, block: usize) -> &[usize] {
        let rank = self.pattern.modes.len();
        &self.strides[block * rank..][..rank]
    }

    /// Places a block. Each bundle of axes, slowest first, is dense at the stride that comes with it.
    pub(super) fn put(&mut self, block: usize, offset: usize, bundles: &[(&[usize], usize)], sections: &Sections) {
        self.offsets[block] = offset;
        for &(axes, mut stride) in bundles {
            for &axis in axes.iter().rev() {
                self.strides[block * self.pattern.modes.len() + axis] = stride;
                stride = stride.saturating_mul(self.pattern.extent(block, axis, sections));
            }
        }
    }

    /// The one stride at which a block's elements along some axes, slowest first, follow each other, if there is one.
    pub(super) fn merged(&self, block: usize, axes: &[usize], sections: &Sections) -> Option<usize> {
        let axes =
            axes.iter().rev().map(|&axis| (self.pattern.extent(block, axis, sections), self.strides(block)[axis]));
        let mut axes = axes.filter(|&(extent, _)| extent > 1);
        let (extent, stride) = axes.next().unwrap_or((1, 1));
        axes.try_fold(extent * stride, |next, (extent, own)| (own == next).then_some(extent * own)).map(|_| stride)
    }

    /// The tensor with only these blocks.
    pub(super) fn only(&self, blocks: &[usize]) -> Stored {
        let mut pattern = Pattern::new(self.pattern.modes.clone());
        blocks.iter().for_each(|&block| pattern.push(self.pattern.block(block).iter().copied()));
        let offsets = blocks.iter().map(|&block| self.offsets[block]).collect();
        let strides = blocks.iter().flat_map(|&block| self.strides(block)).copied().collect();
        Stored { pattern: Rc::new(pattern), place: self.place, offsets, strides, order: self.order.clone() }
    }

    /// The blocks that are not empty under `sections`. Along `mode`, each section has lost its first `skipped` elements.
    pub(super) fn clipped(&self, sections: &Sections, cut: Option<(Mode, &[usize])>) -> Stored {
        let blocks: Vec<_> = (0..self.pattern.count).filter(|&block| self.pattern.size(block, sections) > 0).collect();
        let mut clipped = self.only(&blocks);
        if let Some((axis, skipped)) = cut.and_then(|(mode, skipped)| Some((self.pattern.axis(mode)?, skipped))) {
            for (offset, &block) in clipped.offsets.iter_mut().zip(&blocks) {
                *offset += skipped[self.pattern.block(block)[axis]] * self.strides(block)[axis];
            }
        }
        clipped
    }
}

/// The extent of each section within `range` of their axis, and how many of its elements come before that.
pub(super) fn clip(sections: &[usize], range: Range<usize>) -> (Vec<usize>, Vec<usize>) {
    let starts = sections.iter().scan(0, |end, extent| Some(std::mem::replace(end, *end + extent)));
    let part = |(start, &extent): (usize, &usize)| {
        let [first, end] = [range.start, range.end].map(|at| at.clamp(start, start + extent) - start);
        (end - first, first)
    };
    starts.zip(sections).map(part).unzip()
}
