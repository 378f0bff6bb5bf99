//! The time of a tiling: its features, times a profile's weights, for each resource of the card.
//!
//! The weight `cache.read_lines` is the cycles of the resource `cache` that one of the feature `read_lines` takes.

use std::sync::LazyLock;

use serde::Deserialize;

use super::cost::{Feature, Features};
use super::patch;
use crate::backend::cuda::correction::{self, Corrections};
use crate::backend::gpu::timing::overlapped;
use crate::backend::profile::Profile;
use crate::backend::profile::terms::Terms;

/// The weights of a card that has no profile of its own. They count cycles, so the card's reported clock, bandwidth and
/// rates turn them into its times.
pub(crate) static BUILT_IN: LazyLock<Weights> = LazyLock::new(|| {
    let profile = Profile::parse(include_str!("../../../../profiles/built-in.json"));
    profile.and_then(Weights::new).expect("the tests read the built-in profile")
});

/// What a tiling keeps busy.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Resource {
    TensorCores,
    SharedMemory,
    Cache,
    Memory,
    /// Waiting for copies, which only deeper prefetching shortens.
    Latency,
    /// What a block does one after another, and what its warps share out.
    Block,
    Warp,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Weights {
    pub profile: Profile,
    pub corrections: Corrections,
    pub patch: patch::Weights,
    terms: Terms<Resource, Feature>,
    /// The share of a wave that the last blocks add to the time.
    tail: f64,
    /// How much of the room that the last wave leaves empty is lost. The blocks that remain use the rest.
    slack: f64,
    /// The time of a launch.
    start_seconds: f64,
}

impl Weights {
    pub fn new(mut profile: Profile) -> Result<Weights, String> {
        let (mut terms, [mut tail, mut slack, mut start_seconds]) = (Terms::default(), [0.0; 3]);
        let (corrections, mut patch) = (Corrections::of(&mut profile), patch::Weights::default());
        for (name, &weight) in profile.weights.iter().filter(|(name, _)| !name.starts_with(correction::PREFIX)) {
            let unknown = || format!("`{name}` is no weight");
            match (name.as_str(), name.strip_prefix(patch::PREFIX)) {
                ("tail", _) => tail = weight,
                ("slack", _) => slack = weight,
                ("start_seconds", _) => start_seconds = weight,
                (_, Some(rest)) => patch.add(rest, weight).ok_or_else(unknown)?,
                _ => terms.add(name, weight).ok_or_else(unknown)?,
            }
        }
        Ok(Weights { profile, corrections, patch, terms, tail, slack, start_seconds })
    }

    /// These weights, with each of `names` times its factor.
    #[cfg(feature = "files")]
    pub fn scaled(&self, names: &[&str], factors: impl Iterator<Item = f64>) -> Weights {
        let mut profile = self.profile.clone();
        for (&name, factor) in names.iter().zip(factors) {
            profile.weights.get_mut(name).into_iter().for_each(|weight| *weight *= factor);
        }
        Weights::new(profile).expect("the names are those of weights")
    }

    /// The modelled time at `clock` cycles a second, with the launch but with no second pass.
    pub fn seconds(&self, features: &Features, clock: f64) -> f64 {
        let [tensor_cores, shared_memory, cache, memory, latency, block, warp] =
            self.terms.cycles(|resource| resource as usize, |feature| features.amounts[feature as usize]);
        // A block does one thing after another, and only other blocks fill the gaps.
        let serial = (block + warp / features.warps) / features.blocks;
        let busy = overlapped(&[tensor_cores, shared_memory, cache, memory, latency, serial]);
        let lost = self.tail + self.slack * (features.waves.ceil() - features.waves);
        busy * (1.0 + lost / features.waves) / clock + self.start_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_feature_has_a_built_in_weight() {
        for feature in 0..Features::default().amounts.len() {
            let mut features = Features::default();
            features.amounts[feature] = 1.0;
            assert!(BUILT_IN.seconds(&features, 1.0) > BUILT_IN.start_seconds, "feature {feature}");
        }
    }

    #[test]
    fn resources_overlap_and_blocks_share_their_serial_work() {
        let weights = [("cache.reads", 3.0), ("block.reads", 2.0), ("warp.steps", 4.0), ("start_seconds", 1.0)];
        let weights = Weights::new(Profile::new("cuda", "a card", weights)).unwrap();
        let mut features = Features { blocks: 2.0, warps: 4.0, ..Features::default() };
        features.amounts[Feature::Reads as usize] = 10.0;
        features.amounts[Feature::Steps as usize] = 40.0;
        // The cache takes 30 cycles, and so does (20 + 160 / 4) / 2.
        assert!((weights.seconds(&features, 10.0) - (3.0 * 2f64.powf(0.25) + 1.0)).abs() < 1e-12);
    }
}
