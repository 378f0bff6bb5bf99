//! The sections of a tensor's axes, and the blocks that are present.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::error::{Error, Result};
use crate::spec::desc::check_rank;
use crate::types::{Label, limits};

/// The most elements of a tensor, and the longest axis. So many of the widest dtype can be addressed.
const MOST_ELEMENTS: usize = isize::MAX as usize / 16;

/// How each axis of a block-sparse tensor is cut into sections, and which blocks are present. A block's coordinates
/// name a section of each axis. Clones share their memory.
///
/// The blocks lie one after another in the order of their coordinates, each row-major.
///
/// ```
/// use einfold::BlockStructure;
/// let structure = BlockStructure::new(&[[2, 3], [1, 4]], [[1, 1], [0, 0]])?;
/// assert_eq!((structure.shape(), structure.elements()), (vec![5, 5], 14));
/// assert_eq!(structure.find(&[1, 1]), Some(2..14));
/// assert!(BlockStructure::new(&[[2, 3]], [[2]]).is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct BlockStructure(Arc<Inner>);

#[derive(PartialEq, Eq)]
struct Inner {
    hash: u64,
    sections: Vec<Vec<usize>>,
    /// Those of each block in turn.
    coordinates: Vec<usize>,
    /// The element at which each block starts, and then the number of elements.
    starts: Vec<usize>,
}

/// Refuses a tensor with more blocks than the limit.
pub(crate) fn check_blocks(count: usize) -> Result<()> {
    if count > limits::BLOCKS {
        return Err(Error::descriptor(format!("a tensor would have more than {} blocks", limits::BLOCKS)));
    }
    Ok(())
}

/// The error for a label whose sections differ.
pub(super) fn disagreement(label: Label, operands: [usize; 2], [first, second]: [&[usize]; 2]) -> Error {
    let difference = match first.iter().zip(second).position(|(first, second)| first != second) {
        Some(at) => format!("section {at} has extent {} in the first but {} in the second", first[at], second[at]),
        None => format!("the first has {} sections but the second {}", first.len(), second.len()),
    };
    Error::Sections { label, operands, difference }
}

impl BlockStructure {
    /// `sections` has the extents of each axis's sections, which may be 0. `blocks` has the coordinates of each block
    /// that is present, in any order.
    ///
    /// # Errors
    /// [`Error::Descriptor`] for coordinates that name no block or come twice, for more than 2²⁴ blocks, and for more
    /// elements than can be addressed.
    pub fn new(
        sections: &[impl AsRef<[usize]>],
        blocks: impl IntoIterator<Item = impl AsRef<[usize]>>,
    ) -> Result<BlockStructure> {
        check_rank(sections.len())?;
        let blocks: Vec<_> = blocks.into_iter().take(limits::BLOCKS + 1).collect();
        let sections = sections.iter().map(|axis| axis.as_ref().to_vec()).collect();
        BlockStructure::checked(sections, blocks.iter().map(AsRef::as_ref).collect())
    }

    fn checked(sections: Vec<Vec<usize>>, mut blocks: Vec<&[usize]>) -> Result<BlockStructure> {
        check_blocks(blocks.len())?;
        let too_large = || Error::descriptor("the sections are too large to address");
        let add = |sum: usize, more: usize| sum.checked_add(more).filter(|&sum| sum <= MOST_ELEMENTS);
        for axis in &sections {
            axis.iter().copied().try_fold(0, add).filter(|_| axis.len() <= limits::BLOCKS).ok_or_else(too_large)?;
        }
        blocks.sort_unstable();
        if let Some(pair) = blocks.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::descriptor(format!("block {:?} is given twice", pair[0])));
        }
        let mut starts = vec![0];
        for &block in &blocks {
            if block.len() != sections.len() {
                let rank = sections.len();
                return Err(Error::descriptor(format!("block {block:?} needs a coordinate for each of {rank} axes")));
            }
            if let Some(axis) = (0..block.len()).find(|&axis| block[axis] >= sections[axis].len()) {
                let count = sections[axis].len();
                return Err(Error::descriptor(format!("block {block:?} is outside axis {axis}, of {count} sections")));
            }
            let size = block.iter().zip(&sections).try_fold(1usize, |size, (&at, axis)| size.checked_mul(axis[at]));
            starts.push(size.and_then(|size| add(starts[starts.len() - 1], size)).ok_or_else(too_large)?);
        }
        let coordinates = blocks.concat();
        let hash = FxBuildHasher.hash_one((&sections, &coordinates, blocks.len()));
        Ok(BlockStructure(Arc::new(Inner { hash, sections, coordinates, starts })))
    }

    /// The extents of each axis's sections.
    pub fn sections(&self) -> &[Vec<usize>] {
        &self.0.sections
    }

    /// The extent of each whole axis.
    pub fn shape(&self) -> Vec<usize> {
        self.sections().iter().map(|axis| axis.iter().sum()).collect()
    }

    /// The number of elements in all the blocks.
    pub fn elements(&self) -> usize {
        self.0.starts[self.count()]
    }

    /// The coordinates of each block, and where its elements lie among those of all.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (&[usize], Range<usize>)> {
        (0..self.count()).map(|block| (self.coordinates(block), self.range(block)))
    }

    /// Where the elements of the block with these coordinates lie, if it is present.
    pub fn find(&self, coordinates: &[usize]) -> Option<Range<usize>> {
        let (mut low, mut high) = (0, self.count());
        while low < high {
            let middle = low.midpoint(high);
            if self.coordinates(middle) < coordinates { low = middle + 1 } else { high = middle }
        }
        (low < self.count() && self.coordinates(low) == coordinates).then(|| self.range(low))
    }

    /// The structure with the blocks of both.
    ///
    /// # Errors
    /// [`Error::Rank`], or [`Error::Sections`] with the axis as its label, if the sections differ.
    pub fn union(&self, other: &BlockStructure) -> Result<BlockStructure> {
        self.check_sections(other)?;
        if self == other {
            return Ok(self.clone());
        }
        let added = other.blocks().map(|block| block.0).filter(|own| self.find(own).is_none());
        BlockStructure::checked(self.sections().to_vec(), self.blocks().map(|block| block.0).chain(added).collect())
    }

    pub(crate) fn check_sections(&self, other: &BlockStructure) -> Result<()> {
        let (own, others) = (self.sections(), other.sections());
        if own.len() != others.len() {
            return Err(Error::Rank { operand: 1, rank: others.len(), labels: own.len() });
        }
        let axis = (0..own.len()).find(|&axis| own[axis] != others[axis]);
        axis.map_or(Ok(()), |axis| Err(disagreement(Label::Int(axis as i64), [0, 1], [&own[axis], &others[axis]])))
    }

    /// The shape of the block with these coordinates, which are valid.
    pub(crate) fn block_shape(&self, coordinates: &[usize]) -> Vec<usize> {
        coordinates.iter().zip(self.sections()).map(|(&at, axis)| axis[at]).collect()
    }

    /// About the bytes that the structure points to.
    pub(crate) fn footprint(&self) -> usize {
        let sections: usize = self.sections().iter().map(Vec::len).sum();
        size_of::<usize>() * (sections + self.0.coordinates.len() + self.0.starts.len())
    }

    fn count(&self) -> usize {
        self.0.starts.len() - 1
    }

    fn coordinates(&self, block: usize) -> &[usize] {
        let rank = self.0.sections.len();
        &self.0.coordinates[block * rank..][..rank]
    }

    fn range(&self, block: usize) -> Range<usize> {
        self.0.starts[block]..self.0.starts[block + 1]
    }
}

impl Hash for BlockStructure {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Debug for BlockStructure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} blocks of {} elements in all, in a shape of {:?}", self.count(), self.elements(), self.shape())
    }
}
