//! Keeps shapes that drift on the kernels that they already have.
//!
//! Each change of a large extent can make another tiling the best by a hair, and a compilation costs as much as
//! thousands of runs. So once a kind of step has used a few tilings, a new one must be much faster than all of those.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::problem::{Math, Order, Problem};
use super::search::{Choice, price};
use super::tiling::{Knobs, PerAxis, SMALL_EXTENT, Tiling};
use crate::backend::cuda::hardware::Hardware;
use crate::program::{Role, Step};
use crate::types::DType;

/// The tilings that a kind of step gets for the asking.
const FREE: usize = 2;

/// How much slower than the best one a known tiling may be.
const TOLERANCE: f64 = 1.25;

/// The most kinds, and tilings of each, that are remembered.
const KINDS: usize = 1024;
const TILINGS: usize = 32;

/// A step without its large extents and its strides.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    math: Math,
    axes: SmallVec<[(Role, usize); 8]>,
    tensors: [(DType, Order); 3],
}

#[derive(Default)]
pub(crate) struct Habits(FxHashMap<Kind, Vec<Knobs>>);

impl Habits {
    /// `best`, or a known tiling that is nearly as fast and groups the terms of each sum in the same way.
    pub fn settle(&mut self, step: &Step, best: Choice, hardware: &Hardware) -> Choice {
        let problems = [false, true].map(|swapped| Problem::new(step, best.math, swapped));
        // Axes that tiles only count, such as most batches, make no difference to a kernel either.
        let extent = |role: Role, extent: usize| if role == Role::Batch || extent > SMALL_EXTENT { 0 } else { extent };
        let kind = Kind {
            math: best.math,
            axes: problems[0].axes.iter().map(|axis| (axis.role, extent(axis.role, axis.extent))).collect(),
            tensors: problems[0].tensors.each_ref().map(|tensor| (tensor.dtype, tensor.order.clone())),
        };
        if self.0.len() >= KINDS {
            self.0.clear();
        }
        let known = self.0.entry(kind).or_default();
        let judge = |knobs: Knobs| {
            let problem = &problems[usize::from(knobs.swapped)];
            let tiling = Tiling::new(problem, &knobs, hardware)?;
            let terms: [PerAxis; 2] = [&tiling.tile, &tiling.weights].map(|numbers| numbers[step.kept..].into());
            Some((terms, price(problem, knobs, hardware, best.splits > 1)?))
        };
        if known.contains(&best.knobs) {
            return best;
        }
        if known.len() >= FREE
            && let Some((terms, mark)) = judge(best.knobs)
            && let Some(nearest) = (known.iter().filter_map(|&knobs| judge(knobs)))
                .filter_map(|(other, choice)| (other == terms).then_some(choice))
                .min_by(|x, y| x.seconds.total_cmp(&y.seconds))
            && nearest.seconds <= TOLERANCE * mark.seconds
            && let Some(choice) = super::resplit(step, nearest, best.splits, hardware)
        {
            return choice;
        }
        if known.len() < TILINGS {
            known.push(best.knobs);
        }
        best
    }
}
