//! Gathers and scatters: axes of a tensor along which other tensors give the positions.

use smallvec::SmallVec;

use super::{Arg, Graph, Node, Step};
use crate::types::{DType, Mode};

/// An axis of one of a step's tensors that no loop runs along. At each point of the loops, an input of 32-bit or 64-bit
/// integers gives the position on it.
///
/// On an input that is a *gather*, and a position outside the axis reads 0. On the output it is a *scatter*: each term
/// is added at its position, or dropped if that is outside, and what no term reaches becomes 0. A step that scatters sums,
/// has no epilogue, and stores in its compute dtype. None of its positions, also those of its gathers, vary along a kept
/// axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    /// The number of an input, or else of all the inputs for the output.
    pub tensor: usize,
    /// The number of the input that has the positions. It has no lookup itself, and the term need not use it.
    pub positions: usize,
    /// At least 1. Below 2³¹ if the positions have 32 bits, so that negative ones are outside as unsigned numbers too.
    pub extent: usize,
    pub stride: isize,
    pub kind: Positions,
}

/// How the input that a [`Lookup`] names gives its positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Positions {
    /// They are its elements.
    Listed,
    /// The position is this number plus the offset of the input's element, which is never read. That is a padded affine
    /// subscript. Only GPUs are given these.
    Affine(i32),
    /// The input is the [`SortedTable`] of a scatter's positions, with its first part along the reduced axes. All the
    /// output's lookups name it. A GPU's scatters are of this kind.
    Sorted,
    /// The positions are listed, but the step adds nothing there. It keeps all its axes, and writes the [`SortedTable`]
    /// with tiles of so many rows, whose first part is its dense output.
    Sorting { tile: usize },
}

/// The entries of a scatter or of a gather, in the order of their targets. The parts follow each other in one tensor of
/// integers, and each method gives where one starts.
///
/// An *entry* is a point of the axes that the positions have. Its *key* numbers its target, row-major over the lookups.
/// An entry that is out of range has the key `keys`. The table starts with the entry in each *slot* of a stable sort.
///
/// With tiles, the entries of each key are also dealt to whole tiles of rows, and only those three parts are results.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SortedTable {
    pub entries: usize,
    pub keys: usize,
    /// The rows in a tile, or 0.
    pub tile: usize,
}

impl SortedTable {
    /// Each part starts on a vector.
    fn after(start: usize, count: usize) -> usize {
        start.saturating_add(count).saturating_add(3) / 4 * 4
    }

    /// The key in each slot.
    pub fn sorted_keys(&self) -> usize {
        Self::after(0, self.entries)
    }

    /// For each key up to `keys + 1`, the number of entries with a lower one.
    pub fn starts(&self) -> usize {
        Self::after(self.sorted_keys(), self.entries)
    }

    /// The row of each entry.
    pub fn rows(&self) -> usize {
        Self::after(self.starts(), self.keys.saturating_add(2))
    }

    /// The entry in each row, or `entries` if the row is padding.
    pub fn occupants(&self) -> usize {
        Self::after(self.rows(), if self.tile > 0 { self.entries } else { 0 })
    }

    /// The key of each tile, or `keys` if it is all padding.
    pub fn owners(&self) -> usize {
        Self::after(self.occupants(), self.tiles() * self.tile)
    }

    /// The most tiles that any positions need.
    pub fn tiles(&self) -> usize {
        let padding = self.keys.saturating_add(1) * self.tile.saturating_sub(1);
        (self.entries + padding).checked_div(self.tile).unwrap_or(0)
    }

    pub fn len(&self) -> usize {
        Self::after(self.owners(), self.tiles())
    }

    pub fn dtype(&self) -> DType {
        if self.len() < 1 << 30 { DType::I32 } else { DType::I64 }
    }
}

impl Node {
    /// Whether the node's lookups need all of `mode` at once.
    pub fn needs_whole(&self, graph: &Graph, mode: Mode) -> bool {
        let counts = |lookup: &&Lookup| matches!(lookup.kind, Positions::Affine(_) | Positions::Sorting { .. });
        self.lookups.iter().filter(counts).any(|it| graph.values[self.inputs[it.positions].value].modes.contains(&mode))
    }
}

/// Whether a node or a step with so many inputs scatters.
pub(super) fn scatters(lookups: &[Lookup], inputs: usize) -> bool {
    lookups.iter().any(|lookup| lookup.tensor == inputs)
}

impl Step {
    pub fn scatters(&self) -> bool {
        scatters(&self.lookups, self.inputs.len())
    }

    pub fn sorts(&self) -> bool {
        self.lookups.iter().any(|lookup| matches!(lookup.kind, Positions::Sorting { .. }))
    }

    /// The table that the step writes if it sorts, or reads if it scatters.
    pub fn sorted_table(&self) -> SortedTable {
        let targets = self.lookups_of(self.inputs.len());
        let keys = targets.clone().fold(1, |keys: usize, lookup| keys.saturating_mul(lookup.extent));
        match targets.last().map(|lookup| lookup.kind) {
            Some(Positions::Sorting { tile }) => SortedTable { entries: self.outputs(), keys, tile },
            _ => SortedTable { entries: self.terms(), keys, tile: 0 },
        }
    }

    /// The product of the first two inputs, if that is the term, with a stride in place of each position. An axis along
    /// which listed positions vary gets the stride of their lookup, as if they counted from 0. It must never run as it is.
    pub fn as_picked_product(&self) -> Option<Step> {
        let is_factor = |lookup: &Lookup| lookup.tensor < 2 && lookup.positions >= 2;
        if self.term.as_join().is_none() || self.reducer.selects() || !self.lookups.iter().all(is_factor) {
            return None;
        }
        let mut product = Step { lookups: Vec::new(), ..self.clone() };
        product.inputs.truncate(2);
        for lookup in &self.lookups {
            let strides = product.inputs[lookup.tensor].access.strides.iter_mut();
            for (stride, &by) in strides.zip(&self.inputs[lookup.positions].access.strides) {
                let by = if lookup.kind == Positions::Listed { isize::from(by != 0) } else { by };
                *stride = stride.checked_add(by.checked_mul(lookup.stride)?)?;
            }
        }
        Some(product)
    }

    /// The lookups of the tensor with this place in [`Step::accesses`].
    pub fn lookups_of(&self, tensor: usize) -> impl Iterator<Item = &Lookup> + Clone {
        self.lookups.iter().filter(move |lookup| lookup.tensor == tensor)
    }

    /// Whether the term reads this input. If not, the input only gives positions.
    pub fn term_reads(&self, input: usize) -> bool {
        self.term.uses(Arg::operand(input))
    }

    /// A step that stands for this one in a cost model. It has no lookups, and moves as much as if each position were
    /// the next after the one before. It addresses other elements, so it must never run.
    pub fn as_strided(&self) -> Step {
        let mut step = Step { lookups: Vec::new(), ..self.clone() };
        for lookup in &self.lookups {
            let positions = &self.inputs[lookup.positions].access.strides;
            let mut axes: SmallVec<[usize; 8]> = (0..positions.len()).filter(|&axis| positions[axis] != 0).collect();
            axes.sort_by_key(|&axis| positions[axis].unsigned_abs());
            let access = step.inputs.get_mut(lookup.tensor).map_or(&mut step.output, |input| &mut input.access);
            if matches!(lookup.kind, Positions::Affine(_)) {
                for (stride, by) in access.strides.iter_mut().zip(positions) {
                    *stride = stride.saturating_add(by.saturating_mul(lookup.stride).clamp(-MOST_STRIDE, MOST_STRIDE));
                }
                continue;
            }
            let mut stride = lookup.stride.saturating_abs();
            for axis in axes {
                access.strides[axis] = access.strides[axis].saturating_abs().max(stride.min(MOST_STRIDE));
                stride = stride.saturating_mul(self.extents[axis] as isize);
            }
        }
        for (_, input) in step.inputs.iter_mut().enumerate().filter(|(at, _)| !self.term_reads(*at)) {
            input.access.strides.fill(0);
            input.access.dtype = self.compute;
        }
        step
    }
}

/// To a cost model all large strides are alike, and its products of this one do not overflow.
const MOST_STRIDE: isize = 1 << (usize::BITS / 2 - 2);
