//! Gaps between the rows of a slot, so that the threads of a warp reach different banks of workgroup memory.

use super::Patching;
use super::slots::{Problem, Slot};
use super::sweep::Sweep;
use crate::backend::gpu::kernel::Expr;
use crate::backend::gpu::timing::conflicts;
use crate::program::ALIGNMENT;
use crate::types::Strides;

/// A further gap is taken if it brings the cycles down to this share.
const WORTHWHILE_SHARE: f64 = 0.95;

/// After every so many dense elements, so many more are skipped.
#[derive(Clone, Debug, Default)]
pub(super) struct Padding(Vec<(usize, usize)>);

impl Padding {
    pub fn offset(&self, dense: usize) -> usize {
        self.0.iter().fold(dense, |offset, &(row, gap)| offset + dense / row * gap)
    }

    pub fn index<'b>(&self, dense: Expr<'b>) -> Expr<'b> {
        self.0.iter().fold(dense, |index, &(row, gap)| index + dense / row * gap)
    }

    pub fn strides(&self, dense: &[isize]) -> Strides {
        dense.iter().map(|&stride| self.offset(stride as usize) as isize).collect()
    }

    /// The most of `width` consecutive dense elements that stay together and aligned.
    pub fn width(&self, width: usize) -> usize {
        1 << self.0.iter().fold(width, |bits, &(row, gap)| bits | row | gap).trailing_zeros()
    }

    /// The padding with the fewest conflicts that grows the slot by at most `growth`, chosen row by row.
    pub fn choose(problem: &Problem, patching: &Patching, slot: &Slot, growth: f64) -> Padding {
        let patch = &patching.patch.extents;
        let elements = problem.elements(patch, slot);
        let dense: Vec<Strides> = slot.uses.iter().map(|&user| problem.dense_strides(patch, slot, user)).collect();
        // A row must end between axes in every use.
        let clean = |row: &usize| {
            slot.uses.iter().zip(&dense).all(|(user, strides)| {
                let axes = strides.iter().map(|&s| s as usize).zip(&patching.tilings[user.0].extents);
                axes.into_iter()
                    .all(|(stride, &extent)| stride.is_multiple_of(*row) || row.is_multiple_of(stride * extent))
            })
        };
        let mut rows: Vec<usize> =
            dense[0].iter().map(|&s| s as usize).filter(|row| (2..elements).contains(row)).collect();
        rows.retain(clean);
        rows.sort_unstable();
        rows.dedup();
        let mut best = (Padding::default(), Padding::default().cycles(problem, patching, slot, &dense));
        for row in rows {
            let base = best.0.clone();
            for gap in [1, 2, 4, 8, 16] {
                let padding = Padding([&base.0[..], &[(row, gap)]].concat());
                let cycles = padding.cycles(problem, patching, slot, &dense);
                if padding.offset(elements) as f64 <= growth * elements as f64 && cycles < WORTHWHILE_SHARE * best.1 {
                    best = (padding, cycles);
                }
            }
        }
        best.0
    }

    /// The cycles that all accesses to the slot take for a patch, judged by the first warp of each.
    fn cycles(&self, problem: &Problem, patching: &Patching, slot: &Slot, dense: &[Strides]) -> f64 {
        let (patch, size) = (&patching.patch.extents, problem.size);
        let mut cycles = 0.0;
        for (&(at, input), dense) in slot.uses.iter().zip(dense) {
            let (tiling, kept, strides) = (&patching.tilings[at], problem.steps[at].kept, self.strides(dense));
            let (digits, width) = (tiling.digits(&(0..kept)), tiling.run(&strides, ALIGNMENT / size).width);
            let offset = |item: usize| {
                let walk = digits.iter().fold((0, item), |(offset, rest), digit| {
                    (offset + rest % digit.count * digit.scale * strides[digit.axis] as usize, rest / digit.count)
                });
                walk.0
            };
            let items = tiling.items(&(0..if input.is_some() { strides.len() } else { kept }));
            cycles += (items * tiling.elements(&strides) / width) as f64 * conflicts(offset, width, size);
        }
        if slot.stored.is_some() && !problem.is_constant(patch, slot) {
            let sweep = Sweep::new(problem, patch, slot);
            let width = self.width(sweep.width.min(ALIGNMENT / size));
            cycles += (sweep.vectors * sweep.width / width) as f64
                * conflicts(|lane| self.offset(lane * sweep.width), width, size);
        }
        cycles
    }
}
