//! The quotes of products on the 8-bit instructions, and of those with a quantised weight.

use smallvec::SmallVec;

use super::flaws::{Flaw, flaws};
use super::{Engine, Pricer, Quote, TENSOR_FAMILY};
use crate::backend::cuda::pack;
use crate::backend::cuda::tile::bytes::{has_pairs, paired, scaled};
use crate::backend::cuda::tile::{self, Math};
use crate::backend::gpu::parts;
use crate::backend::gpu::quote::streaming_seconds;
use crate::program::{Estimate, Step};
use crate::types::DType;

/// The share of the fp8 instructions' peak that the largest tiles reach on an H100, where each step's sums are promoted.
pub(super) const FP8_SHARE: f64 = 0.7;
/// The most pairs in a part of a sum that has 64 bits. With twice as many, the greatest bytes would still not overflow the
/// 32 bits of the accumulators, so a part may be rounded up to whole blocks.
pub(super) const LONGEST_EXACT_SUM: usize = 1 << 13;
/// A product of fp8 with fewer multiply-adds takes about as long as its launch either way. Widened, it is more accurate, and
/// has a generic kernel.
const FEWEST_FP8_TERMS: usize = 1 << 27;

/// Whether `step` has a quantised weight whose scaled elements may be rounded to bf16, as an intermediate of a bf16
/// result may be.
pub(super) fn may_round_scaled(step: &Step) -> bool {
    step.output.dtype == DType::BF16 && scaled(step).is_some()
}

impl Pricer<'_> {
    /// Adds a quote for each set of copies after which the 8-bit instructions can run the product.
    pub(super) fn add_pairs(&self, quotes: &mut SmallVec<[Quote; 8]>) {
        let is_large = self.step.outputs().saturating_mul(self.step.terms()) >= FEWEST_FP8_TERMS;
        if has_pairs(self.step) && (is_large || self.step.compute.is_integer()) {
            quotes.extend(pack::all_copies().filter_map(|copies| self.pairs_after(copies)));
        }
    }

    fn pairs_after(&self, copies: [bool; 3]) -> Option<Quote> {
        let packed = pack::pack_for(self.step, copies, Math::Bytes)?;
        let pairs = paired(&packed.product).filter(|_| tile::takes_pairs(&packed.product, self.hardware))?;
        // Only `wgmma` multiplies fp8, and its tile has one matrix of a batch.
        if pairs.compute.is_float() && flaws(&pairs, 1.0).contains(&Flaw::Interleaved) {
            return None;
        }
        let (seconds, schedule) = self.tensor(&pairs, Math::Bytes);
        let copying: f64 = packed.before.iter().chain(&packed.after).map(|it| streaming_seconds(it, self.limits)).sum();
        let workspace =
            parts::bytes(&pairs, schedule.parts()).checked_next_multiple_of(256)?.checked_add(packed.bytes)?;
        let engine = Engine::Tensor { copies, optional: copies, math: Math::Bytes, schedule };
        Some(Quote { estimate: Estimate { family: TENSOR_FAMILY, seconds: seconds + copying, workspace }, engine })
    }
}
