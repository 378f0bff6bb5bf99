//! How far ahead a micro-kernel asks for the lines of an input that it reads once, straight from memory.
//!
//! Such a product runs at the speed of the memory, which serves one core best when six to eight runs are read side by
//! side, and each line is asked for a few KiB of reading before its use. One prefetch beside each load does that with no
//! table, where a constant distance leads from most loads to a later one.

use super::microkernel::{Index, VectorAxis};
use super::plan::{A, B, BATCH, COLUMNS, Plan, ROWS, TERMS, accesses};
use crate::backend::cpu::prefetch::{LEAD_BYTES, is_far};
use crate::program::Step;

/// Lines that are asked for further ahead than this would crowd the L1 cache.
const MOST_BYTES: usize = 32 << 10;
/// A distance is taken at once if it leads to a later load from this share of the loads, and else if it is the best and
/// does so from `LEAST_SHARE`.
const GOOD_SHARE: f64 = 0.8;
const LEAST_SHARE: f64 = 0.6;
/// The numbers of turns that are tried for each loop.
const PERIOD: usize = 8;
/// An element that meets no more than so many rows, or columns, is used by one or two tiles.
pub(super) const FEW_USES: usize = 8;

/// The offsets of an input at each turn of one of a kernel's loops.
pub(super) type Turns = Vec<isize>;

/// The distance for loops that are listed from the innermost, whose body reads `bytes`; or 0 if none suits.
pub(super) fn distance(mut bytes: usize, loops: &[Turns]) -> isize {
    let mut best = (LEAST_SHARE, 0);
    for offsets in loops {
        // Runs that are interleaved, or short, repeat their pattern within a few turns.
        let least = LEAD_BYTES.div_ceil(bytes);
        for turns in (least..least + PERIOD).take_while(|&turns| turns < offsets.len() && turns <= MOST_BYTES / bytes) {
            let distance = offsets[turns] - offsets[0];
            let hits = offsets.iter().zip(&offsets[turns..]).filter(|&(now, later)| later - now == distance).count();
            let share = hits as f64 / offsets.len() as f64;
            if share >= GOOD_SHARE {
                return distance;
            }
            best = if share > best.0 { (share, distance) } else { best };
        }
        bytes = bytes.saturating_mul(offsets.len().max(1));
    }
    best.1
}

/// Reorders rows so that each tile of `height` takes one from each of so many parts. Short rows that follow each other
/// in memory then make one long run for each row of a tile.
pub(super) fn deal(rows: &mut [Index], height: usize) {
    let (tiles, before) = (rows.len() / height, rows.to_vec());
    for (at, row) in rows[..tiles * height].iter_mut().enumerate() {
        *row = before[at % height * tiles + at / height];
    }
}

impl Plan {
    /// Whether an input is read about once, from far away.
    pub(super) fn is_read_once(&self, step: &Step, tensor: usize) -> bool {
        let uses = self.tilings[if tensor == A { COLUMNS } else { ROWS }].total();
        uses <= FEW_USES && is_far(step, accesses(step, self.inputs)[tensor])
    }

    /// Whether the micro-kernel may ask for an input's lines itself. It does so for broadcast elements only in chains.
    pub(super) fn streams(&self, step: &Step, tensor: usize) -> bool {
        let is_asked = self.along != VectorAxis::Columns || tensor == B || self.is_chained();
        is_asked && !self.packed[tensor] && self.is_read_once(step, tensor)
    }

    /// The first turns of the innermost loop over blocks that moves an input.
    pub(super) fn block_turns(&self, step: &Step, tensor: usize) -> Turns {
        const ENOUGH: usize = 16;
        let access = accesses(step, self.inputs)[tensor];
        let bundles = [if tensor == A { ROWS } else { COLUMNS }, TERMS, BATCH].map(|bundle| &self.tilings[bundle]);
        let Some(cut) = bundles.iter().flat_map(|tiling| &tiling.cuts).find(|cut| cut.count() > 1) else {
            return Turns::new();
        };
        let bytes = access.strides[cut.axis] * (cut.block * access.dtype.size()) as isize;
        (0..cut.count().min(ENOUGH) as isize).map(|turn| turn.wrapping_mul(bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(count: isize, bytes: isize) -> Turns {
        (0..count).map(|turn| turn * bytes).collect()
    }

    #[test]
    fn the_innermost_loop_that_is_long_enough_gives_the_distance() {
        // Six long rows, a line of each at a time; six short rows, each of which the next tile continues; and eight
        // rows whose end is near, where the next block is surer.
        assert_eq!(distance(6 * 64, &[turns(100, 64), turns(4, 6400)]), 8 * 64);
        assert_eq!(distance(6 * 64, &[turns(2, 64), turns(40, 128)]), 4 * 128);
        assert_eq!(distance(256, &[turns(8, 1024), turns(4, 256), turns(16, 8192)]), 8192);
        // No constant leads through scattered rows, and none may lead past the cache.
        assert_eq!(distance(4096, &[vec![0, 9000, 50_000, 70_000]]), 0);
        assert_eq!(distance(MOST_BYTES, &[turns(2, 64), turns(16, 1 << 20)]), 0);
    }

    #[test]
    fn each_row_of_a_tile_continues_that_of_the_tile_before() {
        let mut rows: Vec<Index> = (0..7).map(|a| Index { a, ..Index::default() }).collect();
        deal(&mut rows, 3);
        assert_eq!(rows.iter().map(|row| row.a).collect::<Vec<_>>(), [0, 2, 4, 1, 3, 5, 6]);
    }
}
