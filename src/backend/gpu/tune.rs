//! Autotuning: times several ways to run one group on made-up data.

use std::time::Instant;

use super::generic::number_places;
use crate::backend::{Backend, Binding, Buffer, CompileOptions, Executable};
use crate::error::Result;
use crate::program::{ALIGNMENT, Access, Group, Place, Program, Step};
use crate::types::{Reducer, Scalar};

/// Only ways that the model holds to be at most so many times slower than its own choice are worth timing.
pub(crate) const MOST_SLOWDOWN: f64 = 2.0;

/// A way is timed in a few batches of about this length, and the best batch counts.
const BATCH_SECONDS: f64 = 2e-3;
const BATCHES: usize = 3;
const MOST_REPEATS: f64 = 100.0;

/// Another way must beat the model's choice by more than this noise.
const NOISE: f64 = 1.02;

/// A program of just `group`, whose stored tensors are all arguments.
pub(crate) fn alone(group: &Group) -> Program {
    let mut group = group.clone();
    number_places(group.steps.iter_mut().flat_map(Step::accesses_mut));
    Program { groups: vec![group], ..Program::default() }
}

/// The sum of products of row-major inputs, each given as its axes; the last list is the result's. The result's axes
/// come first in `extents`.
#[cfg(any(feature = "files", all(test, feature = "wgpu")))]
pub(crate) fn dense_step(terms: &[Vec<usize>], extents: &[usize], dtype: crate::types::DType) -> Step {
    let access = |index: usize| {
        let (mut strides, mut next) = (crate::types::Strides::from_elem(0, extents.len()), 1);
        for &axis in terms[index].iter().rev() {
            strides[axis] = next;
            next *= extents[axis] as isize;
        }
        Access { place: Place::Argument(index), dtype, strides, aligned: true }
    };
    let result = terms.len() - 1;
    let inputs = (0..result).map(|index| crate::program::Input::plain(access(index)));
    Step::new(extents.into(), terms[result].len(), inputs, access(result)).canonical(0)
}

/// A buffer of ones for each argument of `group`, and the origin in it.
fn stand_ins(backend: &dyn Backend, group: &Group) -> Result<Vec<(Buffer, usize)>> {
    let mut needs = Vec::new();
    for (step, access) in group.steps.iter().flat_map(|step| step.accesses().map(move |access| (step, access))) {
        if let Place::Argument(number) = access.place {
            needs.resize(needs.len().max(number + 1), (access.dtype, 0, 0));
            let ((before, after), known) = (step.reach(access), needs[number]);
            needs[number] = (access.dtype, known.1.max(before.next_multiple_of(ALIGNMENT)), known.2.max(after + 2));
        }
    }
    let ones = |(dtype, origin, rest): (_, usize, usize)| {
        let all = Access { place: Place::Argument(0), dtype, strides: [1][..].into(), aligned: true };
        let fill =
            Group::single(Step { reducer: Reducer::Product, ..Step::new([origin + rest][..].into(), 1, [], all) });
        let program = Program { estimates: backend.estimate(&fill).into_iter().collect(), ..alone(&fill) };
        let buffer = backend.allocate((origin + rest) * dtype.size())?;
        // SAFETY: the buffer is new, and has the elements that the step writes.
        unsafe {
            backend
                .compile(&program, CompileOptions::default())?
                .run(&[Binding { memory: buffer.memory(), offset: 0 }], &[])
        }?;
        Ok((buffer, origin))
    };
    needs.into_iter().map(ones).collect()
}

/// The seconds that each of `ways` takes, unless it is missing or fails. Each runs `program`, which [`alone`] made.
pub(crate) fn times(
    backend: &dyn Backend,
    program: &Program,
    ways: &[Option<Box<dyn Executable>>],
) -> Result<Vec<Option<f64>>> {
    let tensors = stand_ins(backend, &program.groups[0])?;
    let arguments: Vec<_> =
        tensors.iter().map(|(buffer, offset)| Binding { memory: buffer.memory(), offset: *offset }).collect();
    let scalars = vec![Scalar::from(1); program.groups[0].scalars()];
    let time = |way: &dyn Executable, repeats: usize| {
        let start = Instant::now();
        // SAFETY: each stand-in is new, aligned, and holds all that the group addresses.
        (0..repeats).try_for_each(|_| unsafe { way.run(&arguments, &scalars) })?;
        backend.synchronize().map(|()| start.elapsed().as_secs_f64() / repeats as f64)
    };
    let seconds = |way: &dyn Executable| {
        time(way, 1)?;
        let repeats = (BATCH_SECONDS / time(way, 1)?).clamp(1.0, MOST_REPEATS) as usize;
        (0..BATCHES).try_fold(f64::INFINITY, |best, _| time(way, repeats).map(|seconds| best.min(seconds)))
    };
    Ok(ways.iter().map(|way| seconds(way.as_deref()?).ok()).collect())
}

/// The index of the fastest of `ways`, of which the first is the model's choice. `None` if there is no memory to try
/// them in.
pub(crate) fn fastest(backend: &dyn Backend, program: &Program, ways: &[Option<Box<dyn Executable>>]) -> Option<usize> {
    let timed = times(backend, program, ways).ok()?.into_iter().enumerate().filter_map(|(index, seconds)| {
        let seconds = seconds?;
        tracing::debug!(index, seconds, "timed");
        Some((index, if index == 0 { seconds } else { seconds * NOISE }))
    });
    timed.min_by(|x, y| x.1.total_cmp(&y.1)).map(|(index, _)| index)
}
