//! How fast an adapter is taken to be. wgpu reports no speeds, so they are guessed from what it does report, unless a
//! calibration has measured them.

use wgpu::DeviceType;

use crate::backend::gpu::Limits;
use crate::backend::profile::Profile;

const GIB: f64 = (1u64 << 30) as f64;

/// The largest cards, such as the H100 and H200 on which the kernels were tuned.
const LARGEST: Rates = Rates { multiprocessors: 132, bandwidth: 4e12, flops_32: 66e12, flops_64: 33e12 };

/// Makers scale a card's cores and its bus with its memory. One with the first amount has about as many cores as the
/// largest. One with the second is made for data centres, and has their bandwidth and their 64-bit units.
const FULL_CORES_BYTES: f64 = 24.0 * GIB;
const DATA_CENTRE_BYTES: f64 = 72.0 * GIB;

/// The memory of a card that does not tell it, and the least that a card is taken to have.
const USUAL_BYTES: f64 = 12.0 * GIB;
const LEAST_BYTES: f64 = 2.0 * GIB;

/// Other GPUs take about this many times as long over 64-bit arithmetic as over 32-bit.
const SLOW_64: f64 = 32.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rates {
    pub multiprocessors: usize,
    pub bandwidth: f64,
    pub flops_32: f64,
    pub flops_64: f64,
}

impl Rates {
    /// The rates of a fast adapter of this kind and with this memory: work that fills a large GPU also fills a small one.
    pub fn guess(kind: DeviceType, memory: Option<u64>) -> Rates {
        match kind {
            DeviceType::DiscreteGpu => {
                let bytes = memory.map_or(USUAL_BYTES, |bytes| bytes as f64).max(LEAST_BYTES);
                let cores = (bytes / FULL_CORES_BYTES).min(1.0);
                let flops_32 = cores * LARGEST.flops_32;
                Rates {
                    multiprocessors: (cores * LARGEST.multiprocessors as f64).round() as usize,
                    bandwidth: (bytes / DATA_CENTRE_BYTES).min(1.0) * LARGEST.bandwidth,
                    flops_32,
                    flops_64: if bytes >= DATA_CENTRE_BYTES { LARGEST.flops_64 } else { flops_32 / SLOW_64 },
                }
            }
            DeviceType::Cpu => Rates { multiprocessors: 8, bandwidth: 2e10, flops_32: 2e11, flops_64: 1e11 },
            _ => Rates { multiprocessors: 32, bandwidth: 2e11, flops_32: 5e12, flops_64: 5e12 / SLOW_64 },
        }
    }
}

/// The limits that a profile may set, by name.
fn weights(limits: &mut Limits) -> [(&'static str, &mut f64); 3] {
    [("bandwidth", &mut limits.bandwidth), ("flops_32", &mut limits.flops_32), ("flops_64", &mut limits.flops_64)]
}

/// The profile of an adapter with these limits. One card has other speeds through another graphics API.
pub(super) fn profile(info: &wgpu::AdapterInfo, limits: &Limits) -> Profile {
    let device = format!("{} ({})", info.name, info.backend);
    Profile::new("wgpu", &device, weights(&mut limits.clone()).map(|(name, weight)| (name, *weight)))
}

pub(super) fn apply(profile: &Profile, limits: &mut Limits) {
    for (name, weight) in weights(limits) {
        *weight = profile.weights.get(name).copied().unwrap_or(*weight);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_as_fast_as_its_memory_suggests() {
        let card = |gibibytes: u64| Rates::guess(DeviceType::DiscreteGpu, Some(gibibytes << 30));
        assert_eq!([card(79), card(140)], [LARGEST; 2]);
        let small = card(8);
        assert!(small.multiprocessors == 44 && (3e11..6e11).contains(&small.bandwidth) && small.flops_64 < 1e12);
        assert_eq!([card(0), Rates::guess(DeviceType::DiscreteGpu, None)], [card(2), card(12)]);
    }

    #[test]
    fn a_profile_sets_the_rates_that_it_names() {
        let mut limits = Limits::H100;
        apply(&Profile::new("wgpu", "a card", [("bandwidth", 5e11), ("flops_64", 1e12)]), &mut limits);
        assert_eq!(limits, Limits { bandwidth: 5e11, flops_64: 1e12, ..Limits::H100 });
        // Against a watchdog, 64-bit work counts at the rate of the slowest cards in either case.
        let counted = |limits: &Limits| limits.caution(crate::DType::F64) / limits.flops_64;
        assert!((counted(&limits) / counted(&Limits::H100) - 1.0).abs() < 0.05);
    }
}
