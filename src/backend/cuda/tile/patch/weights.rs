//! The time of a patching: its features, times a profile's weights, for each resource of the card.
//!
//! The weight `tc_patch.cache.read_lines` is the cycles of the resource `cache` that one of the feature `read_lines` takes.

use serde::Deserialize;

use super::cost::{Feature, Features};
use crate::backend::gpu::timing::overlapped;
use crate::backend::profile::terms::Terms;

/// What the names of the patch kernel's weights start with.
pub(crate) const PREFIX: &str = "tc_patch.";

/// What a patching keeps busy.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Resource {
    TensorCores,
    /// The slots in which warps issue instructions.
    Issue,
    SharedMemory,
    Cache,
    Memory,
    Latency,
    /// What a block does one after another, what all its warps share out, and what those with a job do.
    Block,
    WarpCopies,
    WarpJobs,
    /// What nothing overlaps.
    Start,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Weights {
    terms: Terms<Resource, Feature>,
    /// The time of a launch.
    start_seconds: f64,
}

impl Weights {
    /// Takes the weight whose name is [`PREFIX`] and then `name`. `None` if there is none such.
    pub fn add(&mut self, name: &str, weight: f64) -> Option<()> {
        if name == "start_seconds" {
            self.start_seconds = weight;
            return Some(());
        }
        self.terms.add(name, weight)
    }

    /// The modelled time at `clock` cycles a second, with the launch but with no second pass.
    pub fn seconds(&self, features: &Features, clock: f64) -> f64 {
        let [tensor_cores, issue, shared_memory, cache, memory, latency, block, copies, jobs, start] =
            self.terms.cycles(|resource| resource as usize, |feature| features.amounts[feature as usize]);
        // A block does one thing after another, and only other blocks fill the gaps.
        let serial = (block + copies / features.warps + jobs / features.busy_warps) / features.blocks;
        (overlapped(&[tensor_cores, issue, shared_memory, cache, memory, latency, serial]) + start) / clock
            + self.start_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::tile::weights::BUILT_IN;

    #[test]
    fn every_feature_has_a_built_in_weight() {
        for feature in 0..=Feature::Ramp as usize {
            let cycles: [f64; Resource::Start as usize + 1] =
                BUILT_IN.patch.terms.cycles(|resource| resource as usize, |other| f64::from(other as usize == feature));
            assert!(cycles.iter().any(|&cycles| cycles > 0.0), "feature {feature}");
        }
    }
}
