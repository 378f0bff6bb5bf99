//! Offers the tuner the best few routes for a group, and remembers the winner on disk.

use super::card::Card;
use super::command::prepare;
use super::executable::Compiled;
use super::queue::Queue;
use super::quote::{Quote, quotes};
use super::route::{Allowance, Model, Route};
use super::{Cuda, correction};
use crate::backend::Executable;
use crate::backend::gpu::tune::{self, MOST_SLOWDOWN};
use crate::program::{Group, Program};

/// The routes that are tried for each quote, and the most that are timed in all.
const ROUTES_EACH: usize = 10;
const MOST_ROUTES: usize = 64;

/// Groups faster than this are all launch, whichever kernel runs.
const SHORTEST_SECONDS: f64 = 8e-6;

/// The rough quotes within `workspace` bytes that are worth timing, with the model's choice first.
pub(super) fn promising(model: &Model, group: &Group, Allowance { workspace, library }: Allowance) -> Vec<Quote> {
    let quotes = quotes(group, library, &model.hardware, &model.limits).into_vec();
    shortlist(quotes, workspace, |quote| correction::rank(group, &quote.estimate, &model.hardware))
}

/// The same after a review, if the group gets one.
pub(super) fn reviewed(model: &Model, group: &Group, allowance: Allowance) -> Option<Vec<Quote>> {
    let quotes = model.reviewed(group, allowance.library)?.into_vec();
    Some(shortlist(quotes, allowance.workspace, |quote| quote.estimate.seconds))
}

fn shortlist(mut quotes: Vec<Quote>, workspace: usize, rank: impl Fn(&Quote) -> f64) -> Vec<Quote> {
    quotes.retain(|quote| quote.estimate.workspace <= workspace);
    quotes.sort_by(|x, y| rank(x).total_cmp(&rank(y)));
    let best = quotes.first().map_or(0.0, |quote| quote.estimate.seconds);
    quotes.retain(|quote| best >= SHORTEST_SECONDS && quote.estimate.seconds <= MOST_SLOWDOWN * best);
    quotes
}

/// The routes of every promising quote, with the model's choice first. Unlike that, the others may round differently.
fn contenders(card: &Card, group: &Group, workspace: usize) -> Vec<Route> {
    let model = &card.model;
    let allowance = Allowance { workspace, library: card.library().is_some() };
    let quotes = reviewed(model, group, allowance).unwrap_or_else(|| promising(model, group, allowance));
    // Each quote gets its turn before any gets a second one.
    let ranked = quotes
        .iter()
        .flat_map(|quote| model.routes(group, quote, ROUTES_EACH).into_iter().take(ROUTES_EACH).enumerate());
    let mut ranked: Vec<(usize, Route)> = ranked.collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().take(MOST_ROUTES).map(|(_, route)| route).collect()
}

/// Each route as an executable of its program, unless it cannot be built. Their kernels are compiled side by side.
pub(super) fn ways(backend: &Cuda, routes: &[(&Program, &Route)]) -> Vec<Option<Box<dyn Executable>>> {
    let card = backend.queue.card;
    let operations = routes.iter().map(|(_, route)| card.model.operations(route).unwrap_or_default()).collect();
    let way = |(&(program, route), commands): (&(&Program, &Route), crate::error::Result<Option<Vec<_>>>)| {
        let commands = commands.ok()?.filter(|commands| !commands.is_empty())?;
        let compiled = Compiled::new(&backend.queue, program, commands, route.estimate.workspace, Vec::new());
        Some(Box::new(compiled) as Box<dyn Executable>)
    };
    routes.iter().zip(prepare(card, operations)).map(way).collect()
}

fn race(card: &'static Card, group: &Group, workspace: usize) -> Option<usize> {
    let (program, backend) = (tune::alone(group), Cuda::new(Queue::new(card).ok()?, "tuning"));
    let routes = contenders(card, &program.groups[0], workspace);
    tune::fastest(&backend, &program, &ways(&backend, &Vec::from_iter(routes.iter().map(|route| (&program, route)))))
}

/// The fastest route within `workspace` bytes. `None` if there is nothing to choose, or no memory to try it in.
pub(crate) fn fastest(card: &'static Card, group: &Group, workspace: usize) -> Option<Route> {
    let routes = Some(contenders(card, group, workspace)).filter(|routes| routes.len() > 1)?;
    let estimates: Vec<_> = routes.iter().map(|route| route.estimate).collect();
    let (version, alone) = (env!("CARGO_PKG_VERSION"), tune::alone(group));
    let stamp = &card.kernels.toolchain(&card.context).ok()?.stamp;
    let profile = card.model.hardware.weights.profile.digest();
    let key =
        format!("tuning for einfold {version}, {stamp}, profile {profile:016x}\n{:?}\n{estimates:?}", alone.groups);
    let stored = card.kernels.disk.as_ref().and_then(|disk| String::from_utf8(disk.read(&key)?).ok()?.parse().ok());
    let index = stored.or_else(|| {
        let index = race(card, group, workspace)?;
        card.kernels.disk.iter().for_each(|disk| disk.write(&key, index.to_string().as_bytes()));
        Some(index)
    })?;
    routes.into_iter().nth(index)
}
