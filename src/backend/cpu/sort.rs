//! Deals the entries of some positions to tiles of rows by a counting sort, for a grouped product.
//!
//! That is all that the CPU needs of a [`SortedTable`]. It costs little beside the product, so one thread does it.

use super::cost::{Cost, START_CYCLES};
use super::jump::{Jump, Jumps};
use super::kernel::{Kernel, KernelArgs};
use super::prefetch::Prefetcher;
use super::tiling::{BlockGrid, Offsets, Tiling};
use crate::program::{SortedTable, Step};

/// The cycles to find an entry's key, and to write its row.
const ENTRY_CYCLES: f64 = 20.0;

pub(super) struct Sort {
    table: SortedTable,
    entries: BlockGrid,
    jumps: Jumps,
    /// The output's place among the tensors.
    output: usize,
}

pub(super) fn cost(step: &Step) -> Cost {
    let cycles = START_CYCLES + ENTRY_CYCLES * step.outputs() as f64;
    Cost { family: "sort", cycles, tasks: 1, bytes: step.bytes(), ..Cost::default() }
}

impl Sort {
    /// The step's table has tiles, and 32-bit integers.
    pub fn new(step: &Step) -> Sort {
        let (entries, output) = (BlockGrid::new(step, &Tiling::new(step, (0..step.kept).rev())), step.inputs.len());
        Sort { table: step.sorted_table(), entries, jumps: Jump::of(step, output), output }
    }
}

impl Kernel for Sort {
    fn tasks(&self) -> usize {
        1
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.entries.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, _: usize, _: *mut u8, _: &Prefetcher<'a>) {
        let table @ SortedTable { entries, keys, tile } = self.table;
        let key = |entry: usize| {
            let offsets = self.entries.locate(entry, Offsets::default()).0;
            let digit = |key: usize, jump: &Jump| {
                // SAFETY: the grid gives elements of the positions.
                let position = unsafe { jump.read(call.at(jump.positions, &offsets)) };
                (position < jump.extent).then(|| key * jump.extent + position)
            };
            self.jumps.iter().try_fold(0, digit).unwrap_or(keys)
        };
        // SAFETY: the output has the table's elements, which nothing else uses, and these are written before they are seen.
        let parts = unsafe {
            let (start, len) =
                (call.origins[self.output].cast::<i32>().add(table.starts()), table.len() - table.starts());
            start.write_bytes(0, len);
            std::slice::from_raw_parts_mut(start, len)
        };
        let (next, parts) = parts.split_at_mut(table.rows() - table.starts());
        let (rows, parts) = parts.split_at_mut(table.occupants() - table.rows());
        let (occupants, owners) = parts.split_at_mut(table.owners() - table.occupants());
        // An entry's row first holds its key.
        for (entry, row) in rows[..entries].iter_mut().enumerate() {
            *row = key(entry) as i32;
            next[*row as usize] += 1;
        }
        let mut tiles = 0;
        for (key, next) in next[..=keys].iter_mut().enumerate() {
            let count = (std::mem::replace(next, (tiles * tile) as i32) as usize).div_ceil(tile);
            owners[tiles..][..count].fill(key as i32);
            tiles += count;
        }
        owners[tiles..].fill(keys as i32);
        occupants.fill(entries as i32);
        for (entry, row) in rows[..entries].iter_mut().enumerate() {
            let next = &mut next[*row as usize];
            (*row, occupants[*next as usize]) = (*next, entry as i32);
            *next += 1;
        }
    }
}
