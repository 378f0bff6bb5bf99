//! Times tilings of random products, for `fit` to make the tile model's weights from.

mod fit;
mod products;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::quote::{Engine, Quote};
use super::route::{Allowance, Model, Part, Route};
use super::tile::cost::{Feature, Features};
use super::tile::weights::{BUILT_IN, Weights, named};
use super::{Cuda, WORKSPACE_SHARE, tune};
use crate::backend::gpu::tune::{MOST_SLOWDOWN, alone, times};
use crate::backend::profile::timings::{Case, SECONDS, Timings};
use crate::error::Result;
use crate::parallel::{default_threads, in_parallel};
use crate::program::{Group, Program};
pub(crate) use fit::fit;

/// The places in the model's ranking of the tilings that are timed. The first few decide the choice, and the others show
/// what the model may be wrong to pass over.
const RANKS: [usize; 12] = [0, 1, 2, 4, 6, 9, 13, 18, 25, 34, 46, 62];

/// A shorter product is mostly its launch, and a longer one tells nothing more.
const USEFUL_SECONDS: std::ops::Range<f64> = 15e-6..2e-3;

/// The tensors of a product take at most this many bytes, and at most the card's memory divided by `MEMORY_SHARE`.
const MOST_BYTES: usize = 600 << 20;
const MEMORY_SHARE: usize = 16;

/// A card on which so many draws give no product for tensor cores has none worth the name.
const MOST_DRAWS: usize = 2000;

/// The most products in a round, whose kernels are all loaded at once.
const MOST_TRIALS: usize = 32;

/// One timed route, as the model sees it.
#[derive(Clone, Debug)]
struct Sample {
    seconds: f64,
    /// The modelled time of the route's copies and second pass.
    other_seconds: f64,
    clock: f64,
    features: Features,
}

impl Sample {
    fn new(route: &Route, seconds: f64, clock: f64) -> Option<Sample> {
        let choice = route
            .parts
            .iter()
            .find_map(|part| if let Part::Tile(_, choice, _) = part { Some(choice) } else { None })?;
        let other_seconds = (route.estimate.seconds - choice.seconds).max(0.0);
        Some(Sample { seconds, other_seconds, clock, features: Features::clone(&choice.features) })
    }

    fn modelled(&self, weights: &Weights) -> f64 {
        weights.seconds(&self.features, self.clock) + self.other_seconds
    }

    /// Its values by name, less the features that it lacks.
    fn row(&self) -> Vec<(String, f64)> {
        let Features { amounts, blocks, warps, waves } = self.features;
        let (seconds, other, clock) = ((SECONDS, self.seconds), ("other_seconds", self.other_seconds), self.clock);
        let fixed = [seconds, other, ("clock", clock), ("blocks", blocks), ("warps", warps), ("waves", waves)];
        let names = BUILT_IN.profile.weights.keys().filter_map(|name| Some(name.split_once('.')?.1));
        let amounts = names.filter_map(|name| Some((name, amounts[named::<Feature>(name)? as usize])));
        let values = fixed.into_iter().chain(amounts.filter(|&(_, amount)| amount > 0.0));
        values.map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn all_of(case: &Case) -> Result<Vec<Sample>, String> {
        let [seconds, clock, blocks, warps, waves] =
            [SECONDS, "clock", "blocks", "warps", "waves"].map(|column| case.positive(column));
        let fixed = [seconds?, clock?, blocks?, warps?, waves?];
        let sample = |row: &Vec<f64>| {
            let [seconds, clock, blocks, warps, waves] = fixed.map(|at| row[at]);
            let features = Features { blocks, warps, waves, ..Features::default() };
            let mut sample = Sample { seconds, other_seconds: 0.0, clock, features };
            for (at, column) in case.columns.iter().enumerate().filter(|(at, _)| !fixed.contains(at)) {
                match named::<Feature>(column) {
                    Some(feature) => sample.features.amounts[feature as usize] = row[at],
                    None if column == "other_seconds" => sample.other_seconds = row[at],
                    None => return Err(format!("case `{}` has the column `{column}`, which is no feature", case.name)),
                }
            }
            Ok(sample)
        };
        case.rows.iter().map(sample).collect()
    }
}

/// A product that the model would run on tiles.
struct Trial {
    name: String,
    program: Program,
    quote: Quote,
}

impl Trial {
    fn draw(rng: &mut Rng, model: &Model, memory: usize) -> Option<Trial> {
        let allowance = Allowance { workspace: memory / WORKSPACE_SHARE, library: false };
        (0..MOST_DRAWS).find_map(|_| {
            let (name, step) = products::random(rng, MOST_BYTES.min(memory / MEMORY_SHARE))?;
            let program = alone(&Group::single(step));
            let quote = model.quote(&program.groups[0], allowance)?;
            let suits =
                matches!(quote.engine, Engine::Tensor { .. }) && USEFUL_SECONDS.contains(&quote.estimate.seconds);
            suits.then_some(Trial { name, program, quote })
        })
    }

    /// The routes to time, the model's choice first. They all give the same bits.
    fn routes(&self, model: &Model) -> Vec<Route> {
        let routes = model.routes(&self.program.groups[0], &self.quote, RANKS[RANKS.len() - 1] + 1);
        let slowest = MOST_SLOWDOWN * routes.first().map_or(0.0, |best| best.estimate.seconds);
        let ranked = RANKS.iter().filter_map(|&rank| routes.get(rank));
        ranked.filter(|route| route.estimate.seconds <= slowest).cloned().collect()
    }
}

/// Times products that follow from `seed`, in rounds, until `time` has passed.
pub(crate) fn measure(backend: &Cuda, seed: u64, time: Duration) -> Result<Timings> {
    let (card, threads, start) = (backend.queue.card, default_threads(), Instant::now());
    let (model, context) = (&card.model, &card.context);
    card.kernels.toolchain(context)?;
    let (mut rng, mut cases) = (Rng::with_seed(seed), Vec::new());
    loop {
        // A round has a few kernels for each thread to compile. Nothing is compiled or loaded while the card is timed.
        let draw = |_| Trial::draw(&mut rng, model, context.total_memory);
        let trials: Vec<Trial> = (0..threads.div_ceil(2).clamp(fit::FOLDS, MOST_TRIALS)).map_while(draw).collect();
        let routes = in_parallel(threads, trials.len(), |at| trials[at].routes(model));
        let all =
            trials.iter().zip(&routes).flat_map(|(trial, routes)| routes.iter().map(|route| (&trial.program, route)));
        let mut ways = tune::ways(backend, &all.collect::<Vec<_>>()).into_iter();
        for (trial, routes) in trials.iter().zip(&routes) {
            let times = times(backend, &trial.program, &Vec::from_iter(ways.by_ref().take(routes.len())))?;
            // A failure of the card shows here, and ends the calibration.
            backend.queue.synchronize()?;
            let row =
                |(route, seconds): (_, Option<f64>)| Some(Sample::new(route, seconds?, model.hardware.clock)?.row());
            let rows: Vec<_> = routes.iter().zip(times).filter_map(row).collect();
            cases.extend((rows.len() > 1).then(|| Case::new(trial.name.clone(), &rows)));
        }
        if trials.is_empty() || start.elapsed() >= time {
            return Ok(Timings::new("cuda", &context.product, cases));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::hardware::Hardware;

    #[test]
    fn a_stored_row_gives_the_price_of_its_route_again() {
        for arch in [75, 86, 90] {
            let (model, mut rng) = (Model::new(Hardware::example(arch)), Rng::with_seed(arch.into()));
            for _ in 0..3 {
                let trial = Trial::draw(&mut rng, &model, 8 << 30).unwrap();
                let routes = trial.routes(&model);
                let row = |route| Sample::new(route, 1.0, model.hardware.clock).unwrap().row();
                let case = Case::new(trial.name, &routes.iter().map(row).collect::<Vec<_>>());
                assert!(routes.len() > 1, "{}", case.name);
                for (route, sample) in routes.iter().zip(Sample::all_of(&case).unwrap()) {
                    assert!((sample.modelled(&BUILT_IN) / route.estimate.seconds - 1.0).abs() < 2e-3, "{}", case.name);
                }
            }
        }
    }
}
