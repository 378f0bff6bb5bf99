//! From a program to its dispatches: on specialised kernels at once, or on generic ones first.

use std::cell::RefCell;
use std::sync::Arc;

use super::context::Context;
use super::{Wgpu, cut, executable};
use crate::backend::gpu::generic::{Call, Calls};
use crate::backend::gpu::tiers::{self, Specializer, Tiered};
use crate::backend::gpu::tune::{self, MOST_SLOWDOWN};
use crate::backend::gpu::{self, Candidate, Recipe, background};
use crate::backend::{CompileOptions, Executable};
use crate::error::Result;
use crate::program::{Group, Program};

/// How many candidates of each family are timed for each quote.
const TUNED_EACH: usize = 4;

fn specialized(context: &Context, piece: &Group) -> Option<Recipe> {
    let quote = cut::quote(piece, &context.limits, &context.bounds)?;
    gpu::candidates(piece, &quote.schedule, &context.limits, 1).into_iter().next().map(Candidate::recipe)
}

/// The piece on generic kernels and the seconds that a run loses by them, if they fit `room` bytes and the device.
fn generic(context: &Context, piece: &Group, room: usize) -> Option<(Recipe, f64)> {
    let (quote, mut calls) = (cut::quote(piece, &context.limits, &context.bounds)?, Calls::default());
    calls.group(piece, &quote.schedule, &context.limits)?;
    let seconds: f64 = calls.calls.iter().map(|call| call.seconds).sum();
    let fits =
        calls.end() <= room.saturating_add(255) && calls.regions.iter().all(|&bytes| bytes <= context.bounds.binding);
    let loss = tiers::loss(seconds, quote.estimate.seconds).filter(|_| fits && seconds <= context.bounds.seconds)?;
    let launches = calls.calls.into_iter().map(Call::launch).collect();
    Some((Recipe { family: quote.estimate.family, seconds, regions: calls.regions, launches }, loss))
}

/// The fastest of the ways that need no more workspace than the plan allows for. `None` if nothing can be timed now.
fn tuned(context: &Arc<Context>, piece: &Group) -> Option<Recipe> {
    let chosen = cut::quote(piece, &context.limits, &context.bounds).filter(|_| !context.is_recording())?.estimate;
    let mut quotes = gpu::quotes(piece, &context.limits);
    quotes.retain(|quote| {
        quote.estimate.workspace <= chosen.workspace && quote.estimate.seconds <= MOST_SLOWDOWN * chosen.seconds
    });
    quotes.sort_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
    let mut candidates: Vec<_> =
        quotes.iter().flat_map(|quote| gpu::candidates(piece, &quote.schedule, &context.limits, TUNED_EACH)).collect();
    let modelled = candidates.first()?.seconds;
    candidates.retain(|candidate| candidate.seconds <= MOST_SLOWDOWN * modelled);
    let (recipes, program): (Vec<_>, _) = (candidates.into_iter().map(Candidate::recipe).collect(), tune::alone(piece));
    let way =
        |recipe: &Recipe| Some(Box::new(executable::compile(context, &program, &|_| Some(recipe.clone())).ok()?) as _);
    let index = tune::fastest(&Wgpu(Arc::clone(context)), &program, &recipes.iter().map(way).collect::<Vec<_>>())?;
    recipes.into_iter().nth(index)
}

struct Compiler {
    context: Arc<Context>,
    program: Program,
    room: usize,
}

impl Specializer for Compiler {
    fn specialize(&self, tolerated: f64) -> Result<Box<dyn Executable>> {
        // The driver has built the generic pipelines by now, and registered what it does at exit.
        background::guard_exit();
        let pick = |piece: &Group| match generic(&self.context, piece, self.room) {
            Some((recipe, loss)) if loss <= tolerated => Some(recipe),
            _ => specialized(&self.context, piece).filter(|_| !background::is_exiting()),
        };
        Ok(Box::new(executable::compile(&self.context, &self.program, &pick)?))
    }

    fn footprint(&self) -> usize {
        self.program.footprint()
    }
}

pub(super) fn compile(
    context: &Arc<Context>,
    program: &Program,
    options: CompileOptions,
) -> Result<Box<dyn Executable>> {
    let (room, losses) = (tiers::room(program, options), RefCell::new(Vec::new()));
    let pick = |piece: &Group| match room.and_then(|room| generic(context, piece, room)) {
        Some((recipe, loss)) => {
            losses.borrow_mut().push(loss);
            Some(recipe)
        }
        None => options.tune.then(|| tuned(context, piece)).flatten().or_else(|| specialized(context, piece)),
    };
    let first = Box::new(executable::compile(context, program, &pick)?);
    Ok(match room.filter(|_| losses.borrow().iter().any(|&loss| loss > 0.0)) {
        Some(room) => {
            let source = Compiler { context: Arc::clone(context), program: program.clone(), room };
            Box::new(Tiered::new(first, Box::new(source), losses.take()))
        }
        None => first,
    })
}
