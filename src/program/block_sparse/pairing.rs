//! Which blocks of two tensors meet, and which blocks of the result they make.
//!
//! Two blocks meet if they have the same *key*: their coordinates along the modes that both tensors have. A *group* is
//! the blocks of one tensor that have the same coordinates along the modes that the result keeps.

use super::pattern::{Lists, Numbering, Pattern, Sections};
use crate::error::{Error, Result};
use crate::spec::block_sparse::check_blocks;
use crate::types::{Mode, Modes, limits};

/// The blocks with one key. Between them they would make one product of these extents.
#[derive(Clone, Copy, Default)]
pub(super) struct Sector {
    pub blocks: [usize; 2],
    pub sides: [f64; 2],
    pub terms: f64,
    pub batch: f64,
}

/// What is known of a step in a time that grows with the blocks of its two tensors.
pub(crate) struct Meeting {
    pub(super) batch: Modes,
    pub(super) summed: Modes,
    /// The modes that only one of the tensors has. The result keeps them all.
    pub(super) free: [Modes; 2],
    /// For each block, unless it meets none.
    pub(super) keys: [Vec<Option<usize>>; 2],
    pub(super) sectors: Vec<Sector>,
    /// Of the blocks that meet another.
    pub(super) elements: [f64; 2],
}

/// The result of a step, and how it comes about.
pub(crate) struct Pairing {
    pub result: Pattern,
    /// The blocks of each group that meet another, by their keys.
    pub(super) groups: [Lists<usize>; 2],
    /// For each block of the result, its group in either tensor.
    pub(super) origins: Vec<[usize; 2]>,
    /// The block of the result and of either tensor for each pair, if they were asked for.
    pub(super) pairs: Vec<[u32; 3]>,
}

impl Meeting {
    pub fn new(tensors: [&Pattern; 2], keeps: impl Fn(Mode) -> bool, sections: &Sections) -> Meeting {
        let shared: Modes = tensors[0].modes.iter().copied().filter(|mode| tensors[1].modes.contains(mode)).collect();
        let (batch, summed): (Modes, Modes) = shared.iter().copied().partition(|&mode| keeps(mode));
        let free: [Modes; 2] = tensors.map(|x| x.modes.iter().copied().filter(|mode| !shared.contains(mode)).collect());
        let mut numbering = Numbering::default();
        let first = numbering.number(tensors[0], &tensors[0].axes(&shared)).into_iter().map(Some).collect();
        let mut keys = [first, numbering.find(tensors[1], &tensors[1].axes(&shared))];
        let (mut sectors, mut elements) = (vec![Sector::default(); numbering.len()], [0.0; 2]);
        for side in [1, 0] {
            let [free, summed, batch] = [&free[side], &summed, &batch].map(|modes| tensors[side].axes(modes));
            for (block, key) in keys[side].iter_mut().enumerate() {
                *key = key.filter(|&key| side == 1 || sectors[key].blocks[1] > 0);
                let Some(sector) = key.map(|key| &mut sectors[key]) else { continue };
                let volume = |axes: &[usize]| tensors[side].volume(block, axes, sections) as f64;
                (sector.terms, sector.batch) = (volume(&summed), volume(&batch));
                sector.blocks[side] += 1;
                sector.sides[side] += volume(&free);
                elements[side] += volume(&free) * sector.terms * sector.batch;
            }
        }
        Meeting { batch, summed, free, keys, sectors, elements }
    }

    pub fn pairs(&self) -> f64 {
        self.sectors.iter().map(|sector| sector.blocks[0] as f64 * sector.blocks[1] as f64).sum()
    }

    pub fn multiply_adds(&self) -> f64 {
        self.sectors.iter().map(|sector| sector.sides[0] * sector.sides[1] * sector.terms * sector.batch).sum()
    }

    /// The groups of one tensor, and the group of each block.
    fn groups(&self, side: usize, tensor: &Pattern) -> (Lists<usize>, Vec<usize>) {
        let (mut numbering, keys) = (Numbering::default(), &self.keys[side]);
        let numbers = numbering.number(tensor, &tensor.axes(&[&self.batch[..], &self.free[side]].concat()));
        let mut blocks: Vec<usize> = (0..tensor.count).filter(|&block| keys[block].is_some()).collect();
        blocks.sort_by_key(|&block| keys[block]);
        (Lists::new(numbering.len(), blocks.iter().map(|&block| (numbers[block], block))), numbers)
    }

    /// Visits each pair once, as Gustavson's product of sparse matrices does. `lists_pairs` keeps them.
    pub fn pair(&self, [x, y]: [&Pattern; 2], lists_pairs: bool) -> Result<Pairing> {
        if self.pairs() > limits::PAIRS as f64 {
            return Err(Error::descriptor(format!("a step would pair more than {} blocks", limits::PAIRS)));
        }
        let ((rows, _), (columns, column_of)) = (self.groups(0, x), self.groups(1, y));
        let keyed = self.keys[1].iter().enumerate().filter_map(|(block, key)| Some(((*key)?, block)));
        let partners = Lists::new(self.sectors.len(), keyed);
        let kept = [&self.batch[..], &self.free[0]].concat();
        let mut result = Pattern::new(kept.iter().chain(&self.free[1]).copied().collect());
        let (x_axes, y_axes) = (x.axes(&kept), y.axes(&self.free[1]));
        let (mut origins, mut pairs) = (Vec::new(), Vec::new());
        // For each group of `y`, the last block of the result that it went into.
        let mut latest: Vec<Option<usize>> = vec![None; columns.len()];
        for row in 0..rows.len() {
            let first = result.count;
            for &left in rows.get(row) {
                for &right in self.keys[0][left].map_or(&[][..], |key| partners.get(key)) {
                    let column = column_of[right];
                    let block = latest[column].filter(|&block| block >= first).unwrap_or_else(|| {
                        let own = x_axes.iter().map(|&axis| x.block(left)[axis]);
                        result.push(own.chain(y_axes.iter().map(|&axis| y.block(right)[axis])));
                        origins.push([row, column]);
                        result.count - 1
                    });
                    latest[column] = Some(block);
                    if lists_pairs {
                        pairs.push([block, left, right].map(|number| number as u32));
                    }
                }
            }
            check_blocks(result.count)?;
        }
        Ok(Pairing { result, groups: [rows, columns], origins, pairs })
    }
}
