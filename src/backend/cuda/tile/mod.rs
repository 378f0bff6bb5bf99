//! The tile family: any product of two inputs on tensor cores, with no transposes, and with the functions around it.
//!
//! `problem` is the family's view of a step. `search` turns the knobs of a `tiling` towards the lowest `cost`, and
//! `kernel` composes the source and the arguments for the winner. `docs/tile-kernel.md` describes the kernel's parts.

mod arguments;
mod atom;
pub(crate) mod bf16x3;
pub(crate) mod block_sparse;
pub(crate) mod bytes;
pub(crate) mod cost;
pub(crate) mod generic;
mod jump;
mod kernel;
mod operand;
pub(crate) mod patch;
mod problem;
mod raster;
mod registers;
mod search;
mod shape;
#[cfg(test)]
pub(super) mod tests;
mod thread_map;
mod tiling;
mod tma;
pub(crate) mod weights;

pub(crate) use atom::Math;
pub(crate) use jump::strided;
pub(crate) use kernel::{ENTRY, PRELUDE, Spec, source};
pub(crate) use problem::{holds_prologue, leading_vector, math, takes_pairs};
pub(crate) use search::{Choice, search};

use super::hardware::Hardware;
use super::operation::{Code, KernelLaunch, Persistence};
use crate::program::Step;
use atom::Atom;
use bf16x3::Gate;
use kernel::Instance;
use problem::{A, B};
use tiling::Tiling;

/// Blocks that share a multiprocessor do not advance at the same pace, so work items of more than this many steps each get a
/// block, which the card starts wherever there is room. Shorter ones gain more from copies that run ahead across items.
const LONGEST_PERSISTENT: usize = 8;

/// The launch for a choice. With split-K, the output of `step` is the first of the dense parts.
///
/// `None` if the choice was made for another step and does not fit this one.
pub(crate) fn launch(step: &Step, choice: &Choice, gate: Option<Gate>, hardware: &Hardware) -> Option<KernelLaunch> {
    let (split_k, raster_width) = (choice.schedule.parts(), choice.raster_width);
    let (problem, step) = (&choice.problem(step), &*problem::product(step, choice.math)?);
    let tiling = &Tiling::new(problem, &choice.knobs, hardware)?;
    let atom = match problem.pairs {
        Some(factors) => Atom::for_bytes(tiling.math, factors, hardware.arch)?,
        None => Atom::find(tiling.math, problem.tensors[A].staged, hardware.arch)?.clone(),
    };
    let (spec, arguments) = Spec::new(&Instance { step, problem, tiling, atom, split_k, raster_width, gate });
    let map = |t: usize| Some(tiling.boxes[t].as_ref()?.map(problem, t, problem.factor(step, t).access.place));
    let maps = tiling.uses_tma().then(|| [A, B].map(map).into());
    let blocks = tiling.count(problem, false) * split_k;
    let steps = tiling.count(problem, true).div_ceil(split_k);
    // The blocks of a fallback mostly end at once, so it starts as few as it can.
    let is_persistent = steps <= LONGEST_PERSISTENT || gate.is_some_and(|gate| gate.fallback);
    let persistence = if is_persistent { Persistence::Always } else { Persistence::IfAlone };
    Some(KernelLaunch { maps, persistence, ..KernelLaunch::new(Code::Tile(Box::new(spec)), blocks, arguments) })
}
