//! Times the quotes, the tilings and the patchings of random products, for `fit` to make a profile from.

mod fit;
mod products;
mod sample;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::quote::{Engine, Quote};
use super::route::{Allowance, Model, Route};
use super::{Cuda, WORKSPACE_SHARE, tune};
use crate::backend::gpu::tune::{MOST_SLOWDOWN, alone, times};
use crate::backend::profile::timings::{Case, Timings};
use crate::error::Result;
use crate::parallel::{default_threads, in_parallel};
use crate::program::{Group, Program};
pub(crate) use fit::fit;
use sample::{Kind, Sample, Way};

/// The places in the model's ranking of the kernels that are timed. The first few decide the choice, and the others show
/// what the model may be wrong to pass over.
const RANKS: [usize; 12] = [0, 1, 2, 4, 6, 9, 13, 18, 25, 34, 46, 62];

/// What is timed on each product in turn. A product has far fewer quotes than tilings.
const TURNS: [Kind; 6] = [Kind::Tiling, Kind::Quote, Kind::Quote, Kind::Patching, Kind::Quote, Kind::Quote];

/// The least and the most products in a round, whose kernels are all loaded at once.
const ROUND: [usize; 2] = [2 * TURNS.len(), 10 * TURNS.len()];

/// A shorter product is mostly its launch, and a longer one tells nothing more.
const USEFUL_SECONDS: std::ops::Range<f64> = 12e-6..2e-3;

/// The tensors of a product take at most this many bytes, and at most the card's memory divided by `MEMORY_SHARE`.
const MOST_BYTES: usize = 600 << 20;
const MEMORY_SHARE: usize = 16;

/// A card on which so many draws give no product for tensor cores has none worth the name.
const MOST_DRAWS: usize = 2000;

/// A product, and the quotes that are timed on it: each one's best route, or if there is one quote, its kernels. A
/// trial of patchings has the best quotes of a review, those for tiles too.
struct Trial {
    name: String,
    program: Program,
    kind: Kind,
    quotes: Vec<Quote>,
}

impl Trial {
    fn draw(rng: &mut Rng, model: &Model, memory: usize, library: bool, kind: Kind) -> Option<Trial> {
        let allowance = Allowance { workspace: memory / WORKSPACE_SHARE, library: library && kind == Kind::Quote };
        (0..MOST_DRAWS).find_map(|_| {
            let (name, step) = products::random(rng, MOST_BYTES.min(memory / MEMORY_SHARE))?;
            let program = alone(&Group::single(step));
            let group = &program.groups[0];
            let mut quotes = match kind {
                Kind::Patching => tune::reviewed(model, group, allowance)?,
                _ => tune::promising(model, group, allowance),
            };
            let best = quotes.first().filter(|best| USEFUL_SECONDS.contains(&best.estimate.seconds))?;
            let suits = match kind {
                Kind::Quote => quotes.len() > 1,
                Kind::Tiling => matches!(best.engine, Engine::Tensor { .. }),
                Kind::Patching => quotes.iter().any(|quote| matches!(quote.engine, Engine::Patch { .. })),
            };
            quotes.truncate(if kind == Kind::Tiling { 1 } else { usize::MAX });
            suits.then_some(Trial { name, program, kind, quotes })
        })
    }

    /// What to time, the model's choice first.
    fn routes(&self, model: &Model) -> Vec<(Way, Route)> {
        let (group, hardware) = (&self.program.groups[0], &model.hardware);
        let best = |quote| model.own_routes(group, quote, 1).into_iter().next();
        let routes = match self.kind {
            Kind::Quote => {
                let way = |quote: &Quote| Way::quote(group, &quote.estimate, hardware);
                return self.quotes.iter().filter_map(|quote| way(quote).zip(best(quote))).collect();
            }
            Kind::Tiling => {
                let all = model.own_routes(group, &self.quotes[0], RANKS[RANKS.len() - 1] + 1);
                RANKS.iter().filter_map(|&rank| all.get(rank).cloned()).collect()
            }
            Kind::Patching => {
                let mut all: Vec<Route> = self.quotes.iter().filter_map(best).collect();
                all.dedup_by_key(|route| route.estimate.seconds);
                all.truncate(RANKS.len());
                all
            }
        };
        let slowest = MOST_SLOWDOWN * routes.first().map_or(0.0, |best| best.estimate.seconds);
        let hopeful = routes.into_iter().filter(|route| route.estimate.seconds <= slowest);
        hopeful.filter_map(|route| Some((Way::kernel(&route, hardware.clock)?, route))).collect()
    }
}

/// A case for each kind of a product's samples. There is none unless they offer a choice.
fn cases_of(product: &str, samples: &[Sample]) -> Vec<Case> {
    let case = |kind: Kind| {
        let rows: Vec<_> = samples.iter().filter(|sample| sample.way.kind() == kind).map(Sample::row).collect();
        (samples.len() > 1 && !rows.is_empty()).then(|| Case::new(kind.case_of(product), &rows))
    };
    [Kind::Quote, Kind::Tiling, Kind::Patching].into_iter().filter_map(case).collect()
}

/// Times products that follow from `seed`, in rounds, until `time` has passed.
pub(crate) fn measure(backend: &Cuda, seed: u64, time: Duration) -> Result<Timings> {
    let (card, threads, start) = (backend.queue.card, default_threads(), Instant::now());
    let (model, context, library) = (&card.model, &card.context, card.library().is_some());
    card.kernels.toolchain(context)?;
    let (mut rng, mut cases) = (Rng::with_seed(seed), Vec::new());
    loop {
        // A round has a few kernels for each thread to compile. Nothing is compiled or loaded while the card is timed.
        let count = threads.next_multiple_of(TURNS.len()).clamp(ROUND[0], ROUND[1]);
        let draw = |at: usize| Trial::draw(&mut rng, model, context.total_memory, library, TURNS[at % TURNS.len()]);
        let trials: Vec<Trial> = (0..count).filter_map(draw).collect();
        let routes = in_parallel(threads, trials.len(), |at| trials[at].routes(model));
        let all =
            trials.iter().zip(&routes).flat_map(|(trial, routes)| routes.iter().map(|it| (&trial.program, &it.1)));
        let mut executables = tune::ways(backend, &all.collect::<Vec<_>>()).into_iter();
        for (trial, routes) in trials.iter().zip(routes) {
            let times = times(backend, &trial.program, &Vec::from_iter(executables.by_ref().take(routes.len())))?;
            // A failure of the card shows here, and ends the calibration.
            backend.queue.synchronize()?;
            let sample = |((way, _), seconds): (_, Option<f64>)| Some(Sample { way, seconds: seconds? });
            cases.extend(cases_of(&trial.name, &Vec::from_iter(routes.into_iter().zip(times).filter_map(sample))));
        }
        if trials.is_empty() || start.elapsed() >= time {
            return Ok(Timings::new("cuda", &context.product, cases));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::correction;
    use crate::backend::cuda::hardware::Hardware;
    use crate::backend::cuda::tile::weights::BUILT_IN;

    #[test]
    fn a_stored_row_is_ranked_as_its_kernel_or_quote_is() {
        let names: Vec<&str> = BUILT_IN.profile.weights.keys().map(String::as_str).collect();
        let mut rng = Rng::with_seed(1);
        let weights = &*Box::leak(Box::new(BUILT_IN.scaled(&names, std::iter::repeat_with(|| 0.9 + 0.2 * rng.f64()))));
        let cases = [75, 86, 90, 90].into_iter().flat_map(|arch| [(arch, Kind::Quote), (arch, Kind::Tiling)]);
        for (arch, kind) in cases.chain([(90, Kind::Patching)]) {
            let model = Model::new(Hardware { weights, ..Hardware::example(arch) });
            let trial = Trial::draw(&mut rng, &model, 8 << 30, true, kind).unwrap();
            let mut timed = trial.routes(&model);
            timed.sort_by_key(|(way, _)| way.kind() as usize);
            let (ways, routes): (Vec<_>, Vec<_>) = timed.into_iter().unzip();
            let rank = |quote: &Quote| correction::rank(&trial.program.groups[0], &quote.estimate, &model.hardware);
            let ranks: Vec<f64> = match kind {
                Kind::Quote => trial.quotes.iter().map(rank).collect(),
                _ => routes.iter().map(|route| route.estimate.seconds).collect(),
            };
            let cases =
                cases_of(&trial.name, &Vec::from_iter(ways.into_iter().map(|way| Sample { way, seconds: 1.0 })));
            let samples: Vec<Sample> = cases.iter().flat_map(|case| Sample::all_of(case).unwrap()).collect();
            assert!(samples.len() > 1 && samples.len() == ranks.len(), "{}", trial.name);
            for (sample, rank) in samples.iter().zip(ranks) {
                assert!((sample.way.modelled(weights) / rank - 1.0).abs() < 2e-3, "{}", trial.name);
            }
        }
    }
}
