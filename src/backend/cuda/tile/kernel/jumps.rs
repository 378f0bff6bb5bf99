//! The arguments and the address arithmetic of a kernel's jumps, which the scheduler and the loaders share.

use super::writer::{Writer, all, emit, joined, sum};
use crate::backend::cuda::tile::arguments::Arguments;
use crate::backend::cuda::tile::problem::Problem;
use crate::types::DType;

/// Adds the jumps of A or B to the arguments of its loader.
pub(super) fn declare(problem: &Problem, tensor: usize, wide: bool, arguments: &mut Arguments) {
    for (number, jump) in problem.jumps_of(tensor) {
        arguments.number(format!("extent{number}"), jump.lookup.extent as u32);
        arguments.strides(format!("jump{number}"), &[jump.lookup.stride], wide);
        if let Some(dtype) = jump.spec.listed {
            arguments.pointer(format!("const {}", unsigned(dtype)), format!("positions{number}"), jump.positions.place);
            arguments.strides(format!("position_strides{number}"), &jump.positions.strides, wide);
        }
    }
}

fn unsigned(dtype: DType) -> &'static str {
    if dtype.size() == 8 { "unsigned long long" } else { "unsigned" }
}

impl Writer<'_> {
    /// Says whether the scheduler reads positions, and defines the function that tells whether a tile's are outside.
    pub(super) fn picks(&mut self) {
        let picks = || self.spec.jumps.iter().enumerate().filter(|(_, jump)| jump.listed.is_some());
        let (any, outside) = (picks().next().is_some(), picks().map(|(number, _)| format!("at.picked[{number}] < 0")));
        let outside = joined(outside, " || ", "false");
        self.flags([("PICKS", any)]);
        emit!(self, "DEVICE bool picks_nothing(const Corner& at) {{ return {outside}; }}");
    }

    /// Moves a tile's corner to where the positions say.
    pub(super) fn jump_corner(&mut self) {
        for (number, jump) in self.spec.jumps.iter().enumerate() {
            let (owner, mut moved) = (["p.a", "p.b"][jump.tensor], jump.first.to_string());
            if let Some(dtype) = jump.listed {
                // The copies that run ahead also locate the item after the last.
                let exists = all(jump.axes().map(|(axis, _)| format!("at.left[{axis}] > 0")));
                let offset = sum(jump
                    .axes()
                    .map(|(axis, _)| format!("at.start[{axis}] * {owner}.position_strides{number}[{axis}]")));
                emit!(
                    self,
                    "    {} position{number} = {exists} ? {owner}.positions{number}[{offset}] : 0;",
                    unsigned(dtype)
                );
                emit!(
                    self,
                    "    at.picked[{number}] = position{number} < {owner}.extent{number} ? (int)position{number} : -1;"
                );
                // The tensor's strides have counted the positions from 0.
                moved = format!(
                    "at.picked[{number}] - ({})",
                    sum(jump.axes().map(|(axis, _)| format!("at.start[{axis}]")))
                );
            }
            emit!(self, "    at.offset[{}] += ({moved}) * {owner}.jump{number}[0];", jump.tensor);
        }
    }

    /// The position of a jump at these coordinates from the corner `at`.
    pub(super) fn position(&self, number: usize, within: impl Iterator<Item = (usize, String)>) -> String {
        let jump = &self.spec.jumps[number];
        if jump.listed.is_some() {
            return format!("at.picked[{number}]");
        }
        let starts = jump.axes().map(|(axis, _)| (axis, format!("at.start[{axis}]")));
        let moving = starts.chain(within).filter(|&(axis, _)| jump.steps[axis] != 0);
        format!("{} + {}", jump.first, sum(moving.map(|(axis, at)| format!("{} * {at}", jump.steps[axis]))))
    }

    /// The conditions under which a tensor has an element at those coordinates. `p` is the arguments of its loader.
    pub(super) fn bounds(&self, tensor: usize, within: Vec<(usize, String)>) -> impl Iterator<Item = String> {
        let own = self.spec.jumps.iter().enumerate().filter(move |(_, jump)| jump.tensor == tensor);
        own.map(move |(number, _)| {
            format!("(unsigned)({}) < p.extent{number}", self.position(number, within.iter().cloned()))
        })
    }
}
