//! Fits a profile to timings, and judges it on products that it was not fitted to.
//!
//! The weights of quotes are fitted apart from those of kernels, in the same way. Tilings and patchings compete, and so
//! are fitted together. The parameters are the logarithms of each weight over its built-in value. So weights stay
//! positive, and one that the timings say nothing about stays as it is.

use super::sample::{Kind, Sample};
use crate::backend::cuda::tile::weights::{BUILT_IN, Weights};
use crate::backend::profile::timings::{Case, Fitted, Timings, rounded};
use crate::backend::profile::{Profile, least_squares};
use crate::parallel::{default_threads, in_parallel};

/// Cross-validation holds out each of this many parts of the products in turn.
const FOLDS: usize = 4;

/// The pull towards the built-in weights: a factor of e in a weight costs as much as this sum of squared errors.
const RIDGE: f64 = 0.1;

/// An error that all timed ways of a product share changes only a choice against other ways, and counts by this share.
const SHARED_ERROR: f64 = 0.5;

/// Errors beyond this count less than their square. They come from what the model cannot see, such as spilled registers.
const USUAL_ERROR: f64 = 0.1;

/// No weight moves by more than this factor.
const MOST_CHANGE: f64 = 100.0;

type Product = Vec<Sample>;

fn fastest(product: &Product) -> f64 {
    product.iter().map(|sample| sample.seconds).fold(f64::INFINITY, f64::min)
}

/// The errors in the logarithms of the times, whose squares add up to a pseudo-Huber loss. Fast ways weigh most.
fn residuals(weights: &Weights, products: &[&Product]) -> Vec<f64> {
    let softened = |error: f64| error * (2.0 / (1.0 + (error / USUAL_ERROR).hypot(1.0))).sqrt();
    let (mut residuals, mut errors) = (Vec::new(), Vec::new());
    for product in products {
        let fastest = fastest(product);
        errors.clear();
        errors.extend(product.iter().map(|it| ((it.way.modelled(weights) / it.seconds).ln(), fastest / it.seconds)));
        let total: f64 = errors.iter().map(|(_, share)| share).sum();
        let shared = errors.iter().map(|(error, share)| error * share).sum::<f64>() / total;
        residuals.extend(errors.iter().map(|(error, share)| softened(error - shared) * share.sqrt()));
        residuals.push(softened(SHARED_ERROR * shared) * total.sqrt());
    }
    residuals
}

/// The built-in weights, with those of `names` fitted to `products`.
fn fitted(names: &[&str], products: &[&Product]) -> Weights {
    let factor = |parameter: &f64| parameter.exp().clamp(1.0 / MOST_CHANGE, MOST_CHANGE);
    let weights = |parameters: &[f64]| BUILT_IN.scaled(names, parameters.iter().map(factor));
    weights(&least_squares::minimise(names.len(), RIDGE, |parameters| residuals(&weights(parameters), products)))
}

/// The sum over `products` of the logarithm of the time of the way that `weights` choose, over the fastest one's.
fn regret<'a>(weights: &Weights, products: impl IntoIterator<Item = &'a Product>) -> f64 {
    let of = |product: &Product| {
        let chosen = product.iter().min_by(|x, y| x.way.modelled(weights).total_cmp(&y.way.modelled(weights)));
        chosen.map_or(0.0, |chosen| (chosen.seconds / fastest(product)).ln())
    };
    products.into_iter().map(of).sum()
}

/// Weights fitted to all `products`, and the geometric mean of how much slower than the fastest way the choice is: with
/// the built-in weights, and with weights that were fitted without the product.
fn cross_validated(names: &[&str], products: &[Product]) -> (Weights, [f64; 2]) {
    let part = |fold: usize, is_held_out: bool| {
        products.iter().enumerate().filter(move |(at, _)| (at % FOLDS == fold) == is_held_out).map(|(_, it)| it)
    };
    // The last fold holds nothing out.
    let mut fits = in_parallel(default_threads(), FOLDS + 1, |fold| fitted(names, &Vec::from_iter(part(fold, false))));
    let held_out = (0..FOLDS).map(|fold| regret(&fits[fold], part(fold, true))).sum();
    (fits.remove(FOLDS), [regret(&BUILT_IN, products), held_out].map(|sum| (sum / products.len() as f64).exp()))
}

/// The samples of each product. A case has one kind of them, and is named `product: kind`. So the patchings of a product
/// are a case of their own, which follows its tilings.
fn products(timings: &Timings) -> Result<Vec<Product>, String> {
    let belong = |x: &Case, y: &Case| {
        let product = Kind::Tiling.product_of(&x.name);
        product.is_some() && product == Kind::Patching.product_of(&y.name)
    };
    let samples = |cases: &[Case]| {
        let all = cases.iter().map(Sample::all_of).collect::<Result<Vec<_>, _>>()?;
        Ok(all.concat())
    };
    timings.cases.chunk_by(belong).map(samples).collect()
}

/// The profile of the card that `timings` are of. Each kind of weights stays as it is built in, unless fitted ones choose
/// better.
pub(crate) fn fit(timings: &Timings) -> Result<Fitted, String> {
    let products = products(timings)?;
    if products.len() < FOLDS {
        return Err(format!("a fit needs timings of {FOLDS} products or more, and there are {}", products.len()));
    }
    let mut profile = Profile { device: timings.device.clone(), ..BUILT_IN.profile.clone() };
    let mut report = format!(
        "The time of the model's choice over the fastest on {}, as a geometric mean:\n\
         choice of  products  timings  built in  fitted, held out  kept",
        timings.device
    );
    for (choice, kinds) in [("quote", &[Kind::Quote][..]), ("kernel", &[Kind::Tiling, Kind::Patching])] {
        let products: Vec<Product> = products.iter().filter(|it| kinds.contains(&it[0].way.kind())).cloned().collect();
        let (count, samples) = (products.len(), products.iter().map(Vec::len).sum::<usize>());
        report += &format!("\n{choice:9}  {count:8}  {samples:7}  ");
        if count < FOLDS {
            report += "too few to fit              built in";
            continue;
        }
        let names = BUILT_IN.profile.weights.keys().map(String::as_str);
        let names: Vec<&str> = names.filter(|name| kinds.contains(&Kind::of_weight(name))).collect();
        let (weights, [built_in, held_out]) = cross_validated(&names, &products);
        let (weights, kept) = if held_out < built_in { (&weights, "fitted") } else { (&*BUILT_IN, "built in") };
        profile.weights.extend(names.iter().map(|&name| (name.to_owned(), rounded(weights.profile.weights[name]))));
        report += &format!("{built_in:8.3}  {held_out:16.3}  {kept}");
    }
    Ok(Fitted { profile, report })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::super::sample::Way;
    use super::*;
    use crate::backend::cuda::tile::cost::{Feature, Features};
    use crate::backend::cuda::tile::patch::cost as patch;

    /// Products of random tilings, of random quotes and of random patchings, which take the times that `truth` gives.
    fn made_up(truth: &Weights, count: usize) -> Vec<Product> {
        let (mut rng, mut patch_rng) = (Rng::with_seed(1), Rng::with_seed(2));
        let mut way = |kind: Kind| {
            if kind == Kind::Patching {
                use patch::Feature::*;
                let mut amounts = [0.0; Ramp as usize + 1];
                for feature in [Gathers, WriteLines, ReadMemory] {
                    amounts[feature as usize] = 1e5 * (1.0 + patch_rng.f64());
                }
                let features = Box::new(patch::Features { amounts, blocks: 2.0, warps: 8.0, busy_warps: 8.0 });
                return Way::Patching { features, other_seconds: 0.0, clock: 1e9 };
            }
            if kind == Kind::Quote {
                let (family, price) = (if rng.bool() { "patch" } else { "reduce" }, 1e-4 * (1.0 + rng.f64()));
                return Way::Quote {
                    family,
                    price,
                    traits: std::array::from_fn(|at| f64::from(at == 0 || rng.bool())),
                };
            }
            let mut features = Box::new(Features { warps: 4.0, ..Features::default() });
            for feature in [Feature::ReadLines, Feature::Reads, Feature::WriteLines, Feature::ReadMemory] {
                features.amounts[feature as usize] = 1e5 * (1.0 + rng.f64());
            }
            Way::Tiling { features, other_seconds: 0.0, clock: 1e9 }
        };
        let timed = |way: Way| Sample { seconds: way.modelled(truth), way };
        let kinds = [Kind::Tiling, Kind::Quote, Kind::Patching].into_iter().cycle().take(count);
        kinds.map(|kind| (0..6).map(|_| timed(way(kind))).collect()).collect()
    }

    fn timings(products: &[Product]) -> Timings {
        let case = |product: &Product| Case::new(String::new(), &product.iter().map(Sample::row).collect::<Vec<_>>());
        Timings::new("cuda", "a card", products.iter().map(case).collect())
    }

    #[test]
    fn a_fit_learns_to_choose_for_a_card_with_other_weights() {
        let names = ["shared_memory.reads", "warp.reads", "cache.write_lines", "price.patch.half", "price.reduce.any"];
        let truth = BUILT_IN.scaled(&names, [0.2, 0.2, 8.0, 1.6, 1.3].into_iter());
        let truth = truth.scaled(&["tc_patch.issue.gathers"], [5.0].into_iter());
        let products = made_up(&truth, 120);
        let (timed, unseen) = products.split_at(72);
        let Fitted { profile, report } = fit(&timings(timed)).unwrap();
        for counts in [" 24      144 ", " 48      288 "] {
            assert!(report.lines().any(|line| line.contains(counts) && line.ends_with("fitted")), "{report}");
        }
        // No timing has this feature.
        assert_eq!(profile.weights["latency.waits"], BUILT_IN.profile.weights["latency.waits"]);
        let [before, after] =
            [&*BUILT_IN, &Weights::new(profile).unwrap()].map(|weights| regret(weights, unseen) / 48.0);
        assert!(before > 0.08 && after < 0.02, "{before} and {after}");
    }

    #[test]
    fn the_timings_of_the_h200_give_choices_within_a_tenth_of_the_fastest() {
        let timings = Timings::parse(include_str!("../../../../profiles/h200-timings.json")).unwrap();
        let Fitted { report, .. } = fit(&timings).unwrap();
        let held_out = |line: &str| line.split_whitespace().nth(4).unwrap().parse::<f64>().unwrap();
        assert_eq!(report.lines().skip(2).filter(|line| held_out(line) < 1.1).count(), 2, "{report}");
    }

    #[test]
    fn the_tilings_and_patchings_of_one_product_compete() {
        let mut timings = timings(&made_up(&BUILT_IN, 6));
        timings.cases.retain(|case| !case.columns.contains(&"price".to_owned()));
        let names = [("x", Kind::Tiling), ("x", Kind::Patching), ("y", Kind::Tiling), ("z", Kind::Patching)];
        timings.cases.iter_mut().zip(names).for_each(|(case, (product, kind))| case.name = kind.case_of(product));
        assert_eq!(Vec::from_iter(products(&timings).unwrap().iter().map(Vec::len)), [12, 6, 6]);
    }

    #[test]
    fn weights_that_choose_no_better_are_not_kept() {
        let Fitted { profile, .. } = fit(&timings(&made_up(&BUILT_IN, 12))).unwrap();
        assert_eq!(profile.weights, BUILT_IN.profile.weights);
    }

    #[test]
    fn too_few_or_unknown_timings_are_refused() {
        let mut timings = timings(&made_up(&BUILT_IN, 3));
        assert!(fit(&timings).unwrap_err().contains("there are 3"));
        timings.cases[0].columns[6] = "luck".into();
        assert!(fit(&timings).unwrap_err().contains("`luck`, which is no feature"));
    }
}
