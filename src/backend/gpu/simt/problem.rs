//! A step as a batched matrix product whose four indices are each made of digits.

use smallvec::{SmallVec, smallvec};

use super::{BATCH, COLUMNS, ROWS, SUM};
use crate::backend::gpu::Schedule;
use crate::backend::gpu::schedule::Digit;
use crate::program::{ALIGNMENT, Access, Input, Role, Step, pace};
use crate::types::DType;

/// Where two tensors have their runs on one side, the first may be cut short after so many elements.
const LEADS: [usize; 3] = [4, 8, 16];

/// The axes of one role, flattened.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Side {
    /// Fastest first.
    pub digits: SmallVec<[Digit; 6]>,
    /// The product of their counts.
    pub length: usize,
    /// The axis whose two digits together count past its extent.
    pub padded: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Problem<'a> {
    pub step: &'a Step,
    /// Whether the step's second input has the rows. The output's fastest axes are always columns.
    pub swapped: bool,
    pub sides: [Side; 4],
    /// The positions in one part of the sum.
    pub chunk: usize,
}

impl<'a> Problem<'a> {
    /// The schedule has no atoms, and at most one ragged axis.
    pub fn new(step: &'a Step, schedule: &Schedule) -> Option<Problem<'a>> {
        if step.as_product().is_none() || step.terms() < 4 {
            return None;
        }
        let swapped = step.axes(Role::Left).next_back()? > step.axes(Role::Right).next_back()?;
        let mut problem = Problem { step, swapped, sides: Default::default(), chunk: schedule.chunk };
        for side in [BATCH, ROWS, COLUMNS] {
            let (role, tensors) = problem.owners(side);
            problem.sides[side] = Side::usual(step, role, &tensors);
        }
        let padded = schedule.ragged().next().map(|span| span.axis);
        problem.sides[SUM] =
            Side { digits: schedule.digits().into_iter().collect(), length: schedule.length(), padded };
        Some(problem)
    }

    /// The role of a kept side's axes, and the tensors that have them: the result first, and then the larger input.
    fn owners(&self, side: usize) -> (Role, SmallVec<[&'a Access; 3]>) {
        let (step, inputs) = (self.step, [0, 1].map(|input| &self.input(input).access));
        let larger = usize::from(step.elements(inputs[0]) < step.elements(inputs[1]));
        match side {
            BATCH => (Role::Batch, smallvec![&step.output, inputs[larger], inputs[1 - larger]]),
            _ if (side == ROWS) != self.swapped => (Role::Left, smallvec![&step.output, inputs[side - ROWS]]),
            _ => (Role::Right, smallvec![&step.output, inputs[side - ROWS]]),
        }
    }

    /// The problem with other orders of a kept side's axes: each tensor's own, and those that start as one tensor's
    /// does and go on as another's.
    pub fn reordered(&self, side: usize) -> Vec<Problem<'a>> {
        let ((role, tensors), mut orders) = (self.owners(side), vec![self.sides[side].clone()]);
        for &first in &tensors {
            let fastest = |access: &Access| self.step.axes(role).min_by_key(|&axis| pace(access.strides[axis]));
            let others = tensors.iter().filter(|other| fastest(other) != fastest(first));
            for second in others.flat_map(|&other| LEADS.map(|lead| Some((lead, other)))).chain([None]) {
                let order = Side::new(self.step, role, first, second);
                orders.extend((!orders.contains(&order)).then_some(order));
            }
        }
        let with = |order: Side| {
            let mut problem = self.clone();
            problem.sides[side] = order;
            problem
        };
        orders.into_iter().skip(1).map(with).collect()
    }

    pub fn parts(&self) -> usize {
        self.sides[SUM].length.div_ceil(self.chunk)
    }

    /// Input 0 has the rows, and input 1 the columns.
    pub fn input(&self, input: usize) -> &'a Input {
        &self.step.inputs[input ^ usize::from(self.swapped)]
    }

    /// The dtype in workgroup memory: the compute dtype, widened to a word.
    pub fn staged(&self) -> DType {
        if self.step.compute.size() < 4 { DType::U32 } else { self.step.compute }
    }

    /// How many columns one store takes, of at most `most` consecutive ones.
    pub fn store_width(&self, most: usize) -> usize {
        let accesses = self.step.epilogue.inputs.iter().map(|input| &input.access).chain([&self.step.output]);
        accesses.map(|access| self.vector(access, COLUMNS, 0)).fold(most, usize::min)
    }

    /// How many elements of `access` lie side by side, aligned, from bit `bit` of a side's index on: up to 16 bytes.
    pub fn vector(&self, access: &Access, side: usize, bit: usize) -> usize {
        let mut below = 1usize;
        let first = self.sides[side].digits.iter().find(|digit| {
            let found = below == 1 << bit;
            below = below.saturating_mul(digit.count);
            found
        });
        match first {
            Some(digit) if access.aligned && digit.scale == 1 && access.strides[digit.axis] == 1 => {
                let others = access.strides.iter().enumerate().filter(|&(axis, _)| axis != digit.axis);
                let widths = digit.count | self.step.extents[digit.axis] | (ALIGNMENT / access.dtype.size());
                1 << others.fold(widths, |all, (_, stride)| all | stride.unsigned_abs()).trailing_zeros()
            }
            _ => 1,
        }
    }
}

impl Side {
    /// Starts with the run of the first of `tensors` whose fastest axis has this role, and goes on with another's, if
    /// that has its own run here too.
    fn usual(step: &Step, role: Role, tensors: &[&Access]) -> Side {
        let fastest = |access: &Access| (0..step.extents.len()).min_by_key(|&axis| pace(access.strides[axis]));
        let mut runs = tensors.iter().filter(|access| fastest(access).is_some_and(|axis| step.role(axis) == role));
        let largest = tensors.iter().rev().max_by_key(|access| step.elements(access)).unwrap_or(&tensors[0]);
        let first = runs.next().unwrap_or(largest);
        let second = runs.find(|access| fastest(access) != fastest(first));
        Side::new(step, role, first, second.map(|&second| (if role == Role::Batch { 8 } else { 16 }, second)))
    }

    /// The axes in the order of `first`. With a `second` tensor, that order is cut short after at most so many elements,
    /// and a tile holds some of the second's run too.
    fn new(step: &Step, role: Role, first: &Access, second: Option<(usize, &Access)>) -> Side {
        let whole = |axis: usize| Digit { axis, count: step.extents[axis], scale: 1 };
        let mut rest: SmallVec<[Digit; 6]> = step.axes(role).map(whole).collect();
        let mut side = Side::default();
        let mut take = |access: &Access, rest: &mut SmallVec<[Digit; 6]>, least: usize, may_cut: bool| {
            rest.sort_by_key(|digit| std::cmp::Reverse(pace(access.strides[digit.axis]).saturating_mul(digit.scale)));
            let mut taken = 1usize;
            while taken < least
                && let Some(mut digit) = rest.pop()
            {
                let room = (least / taken).clamp(2, LEADS[2]).next_power_of_two();
                if may_cut && digit.count > room {
                    // Half a sector is better than padding, and padding is better than no run at all.
                    let exact = room.min(1 << digit.count.trailing_zeros());
                    let low = if exact >= room.min(4) { exact } else { room.min(8) };
                    side.padded = (digit.count % low != 0).then_some(digit.axis);
                    rest.push(Digit { count: digit.count.div_ceil(low), scale: low, ..digit });
                    (digit.count, taken) = (low, least);
                }
                taken = taken.saturating_mul(digit.count);
                side.digits.push(digit);
            }
        };
        if let Some((lead, second)) = second {
            take(first, &mut rest, lead, true);
            take(second, &mut rest, 8, false);
        }
        take(first, &mut rest, usize::MAX, false);
        side.length = side.digits.iter().fold(1, |length, digit| length.saturating_mul(digit.count));
        side
    }

    /// About how far in `access` this bit of the index moves, in elements.
    pub fn stride(&self, access: &Access, bit: usize) -> usize {
        let mut units = 1usize << bit;
        for digit in &self.digits {
            if units < digit.count {
                return access.strides[digit.axis].unsigned_abs().saturating_mul(digit.scale * units);
            }
            units /= digit.count;
        }
        usize::MAX
    }
}
