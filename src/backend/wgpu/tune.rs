//! Picks a group's kernels by timing the best few.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::context::Context;
use super::executable;
use super::memory::DeviceBuffer;
use crate::backend::gpu::{self, Recipe};
use crate::backend::{Binding, Executable, Memory};
use crate::error::Result;
use crate::program::{ALIGNMENT, Group, Place, Program};
use crate::types::Scalar;

/// How many candidates of each family are timed.
const EACH: usize = 4;

/// The fastest of the candidates that need no more workspace than the plan allows for. `group` is a piece. `None` if
/// nothing can be timed now.
pub(super) fn fastest(context: &Arc<Context>, group: &Group) -> Option<Recipe> {
    let candidates = gpu::candidates(group, &context.limits, EACH);
    let (workspace, modelled) = candidates.first().map(|best| (best.workspace, best.seconds))?;
    if context.is_recording() {
        return None;
    }
    let tensors = stand_ins(context, group).ok()?;
    let arguments: Vec<_> =
        tensors.iter().map(|(buffer, offset)| Binding { memory: Memory::Device(buffer), offset: *offset }).collect();
    let scalars = vec![Scalar::from(1); group.scalars()];
    let program = Program { groups: vec![group.clone()], ..Program::default() };
    let time = |recipe: &Recipe| {
        let dispatches = executable::compile(context, &program, &|_| Some(recipe.clone()))?;
        let batch = |runs: usize| {
            let start = Instant::now();
            // SAFETY: each stand-in is new, aligned, and holds all that the group addresses.
            (0..runs).try_for_each(|_| unsafe { dispatches.run(&arguments, &scalars) })?;
            context.finish().map(|()| start.elapsed().as_secs_f64() / runs as f64)
        };
        batch(1).and_then(|_| batch(((3e-3 / modelled) as usize).clamp(1, 32)))
    };
    let worthy = candidates.into_iter().filter(|other| {
        other.seconds < 2.0 * modelled && other.workspace.iter().zip(workspace).all(|(&needs, has)| needs <= has)
    });
    let timed = worthy.map(|candidate| candidate.recipe()).filter_map(|recipe| {
        let seconds = time(&recipe).ok()?;
        tracing::debug!(family = recipe.family, modelled = recipe.seconds, seconds, "timed");
        Some((seconds, recipe))
    });
    timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, recipe)| recipe)
}

/// A buffer and an origin for each of the group's arguments.
fn stand_ins(context: &Arc<Context>, group: &Group) -> Result<Vec<(DeviceBuffer, usize)>> {
    let mut needs = BTreeMap::new();
    for (step, access) in group.steps.iter().flat_map(|step| step.accesses().map(move |access| (step, access))) {
        if let Place::Argument(number) = access.place {
            let (before, after) = step.reach(access);
            let origin = before.next_multiple_of(ALIGNMENT);
            needs.insert(number, (origin, (origin + after + 1) * access.dtype.size()));
        }
    }
    needs.into_values().map(|(origin, bytes)| Ok((DeviceBuffer::lease(context, bytes)?, origin))).collect()
}
