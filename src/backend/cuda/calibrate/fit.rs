//! Fits the tile model's weights to timings, and judges them on products that they were not fitted to.
//!
//! The parameters are the logarithms of each weight over its built-in value. So weights stay positive, and one that the
//! timings say nothing about stays as it is.

use super::Sample;
use crate::backend::cuda::tile::weights::{BUILT_IN, Weights};
use crate::backend::profile::timings::{Fitted, Timings, rounded};
use crate::backend::profile::{Profile, least_squares};
use crate::parallel::{default_threads, in_parallel};

/// Cross-validation holds out each of this many parts of the products in turn.
pub(super) const FOLDS: usize = 4;

/// The pull towards the built-in weights: a factor of e in a weight costs as much as this sum of squared errors.
const RIDGE: f64 = 0.1;

/// An error that all tilings of a product share changes no choice among them, and counts only by this share.
const SHARED_ERROR: f64 = 0.3;

/// Errors beyond this count less than their square. They come from what the model cannot see, such as spilled registers.
const USUAL_ERROR: f64 = 0.1;

/// No weight moves by more than this factor.
const MOST_CHANGE: f64 = 100.0;

type Product = Vec<Sample>;

fn weights(parameters: &[f64]) -> Weights {
    BUILT_IN.scaled(parameters.iter().map(|parameter| parameter.exp().clamp(1.0 / MOST_CHANGE, MOST_CHANGE)))
}

fn fastest(product: &Product) -> f64 {
    product.iter().map(|sample| sample.seconds).fold(f64::INFINITY, f64::min)
}

/// The errors in the logarithms of the times, whose squares add up to a pseudo-Huber loss. Fast tilings weigh most.
fn residuals(weights: &Weights, products: &[&Product]) -> Vec<f64> {
    let softened = |error: f64| error * (2.0 / (1.0 + (error / USUAL_ERROR).hypot(1.0))).sqrt();
    let (mut residuals, mut errors) = (Vec::new(), Vec::new());
    for product in products {
        let fastest = fastest(product);
        errors.clear();
        errors.extend(product.iter().map(|it| ((it.modelled(weights) / it.seconds).ln(), fastest / it.seconds)));
        let total: f64 = errors.iter().map(|(_, share)| share).sum();
        let shared = errors.iter().map(|(error, share)| error * share).sum::<f64>() / total;
        residuals.extend(errors.iter().map(|(error, share)| softened(error - shared) * share.sqrt()));
        residuals.push(softened(SHARED_ERROR * shared) * total.sqrt());
    }
    residuals
}

fn fitted(products: &[&Product]) -> Weights {
    let count = BUILT_IN.profile.weights.len();
    weights(&least_squares::minimise(count, RIDGE, |parameters| residuals(&weights(parameters), products)))
}

/// The sum over `products` of the logarithm of the time of the tiling that `weights` choose, over the fastest one's.
fn regret<'a>(weights: &Weights, products: impl IntoIterator<Item = &'a Product>) -> f64 {
    let of = |product: &Product| {
        let chosen = product.iter().min_by(|x, y| x.modelled(weights).total_cmp(&y.modelled(weights)));
        chosen.map_or(0.0, |chosen| (chosen.seconds / fastest(product)).ln())
    };
    products.into_iter().map(of).sum()
}

/// Weights fitted to all `products`, and the geometric mean of how much slower than the fastest tiling the choice is: with
/// the built-in weights, and with weights that were fitted without the product.
fn cross_validated(products: &[Product]) -> (Weights, [f64; 2]) {
    let part = |fold: usize, is_held_out: bool| {
        products.iter().enumerate().filter(move |(at, _)| (at % FOLDS == fold) == is_held_out).map(|(_, it)| it)
    };
    // The last fold holds nothing out.
    let mut fits = in_parallel(default_threads(), FOLDS + 1, |fold| fitted(&part(fold, false).collect::<Vec<_>>()));
    let held_out = (0..FOLDS).map(|fold| regret(&fits[fold], part(fold, true))).sum();
    (fits.remove(FOLDS), [regret(&BUILT_IN, products), held_out].map(|sum| (sum / products.len() as f64).exp()))
}

/// The profile of the card that `timings` are of. It has the built-in weights if those choose better.
pub(crate) fn fit(timings: &Timings) -> Result<Fitted, String> {
    let products = timings.cases.iter().map(Sample::all_of).collect::<Result<Vec<_>, _>>()?;
    if products.len() < FOLDS {
        return Err(format!("a fit needs timings of {FOLDS} products or more, and there are {}", products.len()));
    }
    let (weights, [built_in, held_out]) = cross_validated(&products);
    let (weights, kept) = if held_out <= built_in { (&weights, "fitted") } else { (&*BUILT_IN, "built-in") };
    let mut profile = Profile { device: timings.device.clone(), ..weights.profile.clone() };
    profile.weights.values_mut().for_each(|weight| *weight = rounded(*weight));
    let report = format!(
        "{} tilings of {} products on {}\n\
         The chosen tiling's time over the fastest one's, as a geometric mean:\n  \
         built-in weights                           {built_in:.3}\n  \
         fitted weights, on products held out       {held_out:.3}\n\
         The profile has the {kept} weights.",
        products.iter().map(Vec::len).sum::<usize>(),
        products.len(),
        timings.device,
    );
    Ok(Fitted { profile, report })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::backend::cuda::tile::cost::Features;
    use crate::backend::profile::timings::Case;

    /// Products of tilings with a few random features, which take the times that `truth` gives.
    fn made_up(truth: &Weights, count: usize) -> Vec<Product> {
        let mut rng = Rng::with_seed(1);
        let mut sample = |_| {
            let mut features = Features { warps: 4.0, ..Features::default() };
            for feature in ["read_lines", "reads", "write_lines", "read_memory"] {
                let feature: super::super::Feature = super::super::named(feature).unwrap();
                features.amounts[feature as usize] = 1e5 * (1.0 + rng.f64());
            }
            Sample { seconds: truth.seconds(&features, 1e9), other_seconds: 0.0, clock: 1e9, features }
        };
        (0..count).map(|_| (0..8).map(&mut sample).collect()).collect()
    }

    fn timings(products: &[Product]) -> Timings {
        let case = |product: &Product| Case::new(String::new(), &product.iter().map(Sample::row).collect::<Vec<_>>());
        Timings::new("cuda", "a card", products.iter().map(case).collect())
    }

    #[test]
    fn a_fit_learns_to_choose_for_a_card_with_other_weights() {
        let factor = |name: &String| {
            if name.ends_with(".reads") {
                0.2
            } else if name.ends_with("write_lines") {
                5.0
            } else {
                1.0
            }
        };
        let products = made_up(&BUILT_IN.scaled(BUILT_IN.profile.weights.keys().map(factor)), 24);
        let (_, [built_in, held_out]) = cross_validated(&products);
        assert!(built_in > 1.1 && held_out < 1.02, "{built_in} and {held_out}");
        let Fitted { profile, report } = fit(&timings(&products)).unwrap();
        assert!(report.contains("192 tilings of 24 products on a card") && report.ends_with("has the fitted weights."));
        // No timing has this feature.
        assert_eq!(profile.weights["latency.waits"], BUILT_IN.profile.weights["latency.waits"]);
        assert!(regret(&Weights::new(profile).unwrap(), &products) < 0.02 * 24.0);
    }

    #[test]
    fn too_few_or_unknown_timings_are_refused() {
        let mut timings = timings(&made_up(&BUILT_IN, 3));
        assert!(fit(&timings).unwrap_err().contains("there are 3"));
        timings.cases[0].columns[6] = "luck".into();
        assert!(fit(&timings).unwrap_err().contains("`luck`, which is no feature"));
    }
}
