//! A profile's corrections to the prices by which a product's quotes are ranked.
//!
//! Each family prices a step by a rough formula of its own, and errs in its own ways on each card. The weight
//! `price.patch.half` multiplies the price of the family `patch` for a step that has the trait `half`, and divides it for
//! one that has not. The planner still sees the winner's own price, so no order or fusion is chosen by these.

use super::hardware::{Hardware, LAUNCH_SECONDS};
use super::pack::fastest_axis;
use super::quote::{BF16X3_FAMILY, LIBRARY_FAMILY, TENSOR_FAMILY};
use crate::backend::gpu::schedule::bytes;
use crate::backend::profile::Profile;
use crate::program::{Estimate, Group, Input, Role};

/// What the names of the corrections start with.
pub(super) const PREFIX: &str = "price.";

/// The families that compete for a product.
pub(super) const FAMILIES: &[&str] = &["reduce", "patch", "simt", TENSOR_FAMILY, BF16X3_FAMILY, LIBRARY_FAMILY];

/// The names of the values of [`traits`].
pub(super) const TRAITS: [&str; 11] =
    ["any", "half", "double", "complex", "workspace", "busy", "long_sum", "wide", "output", "long_runs", "summed_runs"];

/// A product whose bytes move in less than this, with its launch, is not timed, and so not corrected.
const LEAST_SECONDS: f64 = 6e-6;

/// No price is changed by more than this factor, however unlike the timed products its step is.
const MOST_FACTOR: f64 = 2.0;

/// How far a step and its quote have each trait, from 0 to 1.
pub(super) type Traits = [f64; TRAITS.len()];

/// `None` unless `group` is one product of floats of 16 bits or more, as those of a calibration are.
pub(super) fn traits(group: &Group, estimate: &Estimate, hardware: &Hardware) -> Option<Traits> {
    let [step] = &group.steps[..] else { return None };
    let product = step.as_product().filter(|it| it.is_sum_of_products() && step.lookups.is_empty())?;
    let moving = step.bytes() / hardware.bandwidth + LAUNCH_SECONDS;
    let is_timed = |input: &Input| input.access.dtype.real().is_float() && input.access.dtype.size() > 1;
    if !step.inputs.iter().all(is_timed) || moving < LEAST_SECONDS {
        return None;
    }
    let largest = step.accesses().max_by_key(|access| bytes(step, access))?;
    let axis = fastest_axis(largest)?;
    // Where `value` lies between 1 and 2 to the power of `octaves`.
    let scale = |value: f64, octaves: f64| (value.log2() / octaves).clamp(0.0, 1.0);
    Some([
        1.0,
        f64::from(step.inputs[0].access.dtype.size() == 2),
        f64::from(step.compute.real().size() == 8),
        f64::from(step.compute.is_complex()),
        f64::from(estimate.workspace > 0),
        scale(estimate.seconds / moving, 3.0),
        scale(step.terms() as f64, 14.0),
        scale(product.size(Role::Left).min(product.size(Role::Right)) as f64, 8.0),
        (bytes(step, &step.output) as f64 / step.bytes()).min(1.0),
        scale((step.extents[axis] * largest.dtype.size()) as f64, 10.0),
        f64::from(axis >= step.kept),
    ])
}

/// The logarithm of each trait's weight, for each family that has a weight other than 1.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Corrections(Vec<(&'static str, Traits)>);

impl Corrections {
    /// Adds a weight of 1 to `profile` for each correction that it lacks.
    pub fn of(profile: &mut Profile) -> Corrections {
        let mut weight = |family, name| *profile.weights.entry(format!("{PREFIX}{family}.{name}")).or_insert(1.0);
        let logarithms = FAMILIES.iter().map(|&family| (family, TRAITS.map(|name| weight(family, name).ln())));
        Corrections(logarithms.filter(|(_, logarithms)| *logarithms != Traits::default()).collect())
    }

    /// What a price of `family` is multiplied by.
    pub(super) fn factor(&self, family: &str, traits: impl FnOnce() -> Option<Traits>) -> f64 {
        let Some((_, logarithms)) = self.0.iter().find(|(name, _)| *name == family) else { return 1.0 };
        let sum = |traits: Traits| traits.iter().zip(logarithms).map(|(has, weight)| (2.0 * has - 1.0) * weight).sum();
        traits().map_or(0.0, sum).exp().clamp(1.0 / MOST_FACTOR, MOST_FACTOR)
    }
}

/// The price by which a quote of `group` is ranked among the others.
pub(super) fn rank(group: &Group, estimate: &Estimate, hardware: &Hardware) -> f64 {
    estimate.seconds * hardware.weights.corrections.factor(estimate.family, || traits(group, estimate, hardware))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::route::{Allowance, Model};
    use crate::backend::cuda::tests::{PLENTY, step};
    use crate::backend::cuda::tile::weights::{BUILT_IN, Weights};
    use crate::types::DType;

    #[test]
    fn a_correction_changes_the_winner_of_a_large_product_and_a_plan_finds_it_again() {
        let product = |rows| Group::single(step("ik,jk->ij", &[('i', rows), ('j', 16), ('k', 64)], DType::F32));
        let (usual, large, small) = (Model::new(Hardware::example(90)), product(1 << 20), product(64));
        let winner = |model: &Model, group| model.quote(group, PLENTY).unwrap().estimate;
        let mut profile = BUILT_IN.profile.clone();
        for (group, family) in [&large, &small].into_iter().flat_map(|group| FAMILIES.iter().map(move |it| (group, it)))
        {
            let weight = profile.weights.get_mut(&format!("price.{family}.any")).unwrap();
            *weight *= if *family == winner(&usual, group).family { 100.0 } else { 0.1 };
        }
        let weights = Box::leak(Box::new(Weights::new(profile).unwrap()));
        let corrected = Model::new(Hardware { weights, ..usual.hardware });
        let chosen = winner(&corrected, &large);
        assert_ne!(chosen.family, winner(&usual, &large).family);
        let again = corrected.quote(&large, Allowance { workspace: chosen.workspace, ..PLENTY }).unwrap().estimate;
        assert_eq!((again.family, again.seconds), (chosen.family, chosen.seconds));
        assert_eq!(winner(&corrected, &small).seconds, winner(&usual, &small).seconds);
    }
}
