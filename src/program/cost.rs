//! What lowering asks of a backend: the price of a group.

use super::Group;

/// How a backend would run a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Estimate {
    /// The kernel family, as a printed plan names it.
    pub family: &'static str,
    /// The modelled time, with the launch or the hand-off.
    pub seconds: f64,
    /// Bytes of scratch memory, on all threads together, that are free again after the group.
    pub workspace: usize,
}

/// Prices groups without compiling or allocating. Prices depend on nothing that changes between runs, so plans repeat.
pub(crate) trait CostModel {
    /// `None` declines the group, and lowering keeps its steps apart. A single step with at most three inputs is
    /// never declined, unless it selects, gathers or scatters along an axis that is too long for the device.
    fn estimate(&self, group: &Group) -> Option<Estimate>;

    /// The time of [`CostModel::estimate`], or infinity if that declines. Lowering asks for it to compare alternatives,
    /// and for the whole estimate only of those that it keeps.
    fn seconds(&self, group: &Group) -> f64 {
        self.estimate(group).map_or(f64::INFINITY, |estimate| estimate.seconds)
    }

    /// The modelled seconds that must be at stake to repay pricing one more step. Lowering tries other layouts and
    /// fusions only as far as the time of the steps concerned covers that.
    fn least_stake(&self) -> f64 {
        0.0
    }

    /// The most tensors that a step of a formula reads. With its output, that is as many as the CPU's kernels walk.
    fn most_reads(&self) -> usize {
        7
    }

    /// Whether some family runs sweeps that store their elements.
    fn stores_sweeps(&self) -> bool {
        false
    }

    /// Whether one kernel may read and write different parts of one buffer. If not, an arena holds one temporary at
    /// a time, at offset 0.
    fn shares_arena(&self) -> bool {
        true
    }
}
