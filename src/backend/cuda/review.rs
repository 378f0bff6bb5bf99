//! A second look at the quotes for a large product whose layouts are awkward.
//!
//! Rough prices miss by a factor of two and more there, and a wrong choice costs far more than a search. So the best
//! quote is priced again by its kernel's own model, and meets the patch kernel and tiles after copies. That takes a few
//! milliseconds, and is only done for the groups that a plan keeps.

use std::mem::replace;

use super::hardware::LAUNCH_SECONDS;
use super::pack;
use super::quote::{self, BF16X3_FAMILY, Copies, Engine, MINOR_SHARE, PATCH_FAMILY, Quote, Quotes, TENSOR_FAMILY};
use super::route::{Model, Route};
use super::tile::Math;
use super::{gemm, tile};
use crate::backend::gpu::Schedule;
use crate::backend::gpu::schedule::{bytes, is_minor, leaders};
use crate::backend::gpu::timing::LINE;
use crate::program::{ALIGNMENT, Access, Estimate, Group, Role, Step};

/// A step is reviewed if its bytes alone take this long.
const LEAST_SECONDS: f64 = 10e-6;
/// Tiles over so many axes seldom give every tensor long runs.
const MANY_AXES: usize = 6;

/// A tensor's layout matters if it has this share of the step's bytes.
const MAJOR_SHARE: f64 = 0.1;

// The next three were set from timings of 300 random products on an H200.

/// The time that a family really takes on awkward layouts: a factor on its model's, and a share of that above the
/// limit.
fn realism(family: &str, is_half: bool) -> [f64; 2] {
    match family {
        "reduce" => [0.88, 0.2],
        TENSOR_FAMILY | BF16X3_FAMILY if !is_half => [0.97, 0.15],
        _ => [1.05, 0.4],
    }
}

/// A copy between awkward layouts takes this many times its rough price.
const COPY_FACTOR: f64 = 1.12;
/// Tiles after more copies, and the library, must promise to be this many times as fast. The first quote's routes may
/// make small copies too.
const LEAST_GAIN: f64 = 1.1;

/// No kernel comes closer than this to the time of its bytes on an awkward layout.
const LEAST_EXCESS: f64 = 1.15;
/// The patch kernel gathers its fragments, and so reaches at most this share of the peak of 16-bit tensor cores.
const GATHERED_SHARE: f64 = 0.25;

fn tensors(step: &Step) -> [&Access; 3] {
    [&step.inputs[0].access, &step.inputs[1].access, &step.output]
}

/// Whether a tensor is contiguous along the batch, or for less than a line.
fn has_short_rows(step: &Step, access: &Access) -> bool {
    let is_short = |axis: usize| step.role(axis) == Role::Batch || step.extents[axis] * access.dtype.size() < LINE;
    pack::fastest_axis(access).is_some_and(is_short)
}

/// Whether a tensor has 8-bit or 16-bit rows that do not all start on a vector.
fn is_misaligned(access: &Access) -> bool {
    let mut strides = access.strides.iter().map(|stride| stride.unsigned_abs());
    let size = access.dtype.size();
    size <= 2 && strides.any(|stride| stride > 1 && !(size * stride).is_multiple_of(ALIGNMENT))
}

/// Whether a narrow input and the result are contiguous along different kept axes of that input.
fn transposes(step: &Step, input: &Access) -> bool {
    let axes = pack::fastest_axis(input).zip(pack::fastest_axis(&step.output));
    input.dtype.size() <= 2 && axes.is_some_and(|(own, other)| own != other && step.role(own) == step.role(other))
}

/// Whether an input has bytes that the 8-bit instructions cannot take as they lie. A tile kernel widens those in shared
/// memory, and the patch kernel more cheaply in its registers.
fn is_widened(step: &Step, input: &Access) -> bool {
    let is_summed = pack::fastest_axis(input).is_some_and(|axis| step.role(axis) == Role::Summed);
    input.dtype.is_byte() && !(is_summed && tile::bytes::has_pairs(step))
}

impl Model {
    fn moving_seconds(&self, step: &Step) -> [f64; 3] {
        tensors(step).map(|access| bytes(step, access) as f64 / self.hardware.bandwidth)
    }

    fn arithmetic_seconds(&self, step: &Step) -> f64 {
        step.flops() / gemm::peak(step.inputs[0].access.dtype, false, &self.hardware)
    }

    /// Whether `step` is a large product that the patch kernel can run, and one of its large tensors is as `is_so`
    /// says.
    fn has_major(&self, step: &Step, is_so: impl Fn(&Access) -> bool) -> bool {
        let is_major = |access: &Access| bytes(step, access) as f64 > MAJOR_SHARE * step.bytes();
        step.bytes() / self.hardware.bandwidth >= LEAST_SECONDS
            && step.as_product().is_some()
            && tensors(step).into_iter().any(|access| is_major(access) && is_so(access))
            && tile::patch::multiplies(step, &self.hardware)
    }

    /// The step of a group that deserves a review. Two kinds come in too many shapes to search for each before it can
    /// run: those of wide elements whose extents are all powers of two, as in a quantum circuit, which vectors and
    /// tiles fit; and matrix products whose only fault is an odd length, for which [`Model::rival`] searches later.
    pub fn doubtful<'a>(&self, group: &'a Group) -> Option<&'a Step> {
        let [step] = &group.steps[..] else { return None };
        let is_round = step.output.dtype.size() > 2 && step.extents.iter().all(|extent| extent.is_power_of_two());
        let is_awkward = |access: &Access| {
            let (has_many_sums, is_half) = (step.extents.len() > step.kept + 1, access.dtype.size() == 2);
            step.extents.len() >= MANY_AXES
                || is_widened(step, access)
                || has_short_rows(step, access)
                || transposes(step, access)
                || (has_many_sums && (is_half || leaders(step)[1].is_some_and(|(rival, _)| !is_minor(step, rival))))
                || (is_misaligned(access) && step.terms() <= Math::Double.depth())
        };
        (!is_round && self.has_major(step, is_awkward)).then_some(step)
    }

    /// What a time that another family's model gives for `step` will really be.
    fn sobered(&self, step: &Step, &Estimate { family, seconds, .. }: &Estimate) -> f64 {
        let [factor, share] = realism(family, step.output.dtype.size() == 2);
        let limit = self.arithmetic_seconds(step).max(self.moving_seconds(step).iter().sum());
        factor * seconds + share * (seconds - limit).max(0.0)
    }

    /// A route on the patch kernel that gives the bits of the route `tiles` and beats it, if the step has misaligned
    /// rows and no review. Its sum then has one axis, so both kernels can follow one schedule.
    pub fn rival(&self, group: &Group, (masks, schedule): (&[Copies], &Schedule), tiles: &Route) -> Option<Route> {
        let step = Some(&group.steps[0])
            .filter(|step| self.has_major(step, is_misaligned) && self.doubtful(group).is_none())?;
        let routes = masks.iter().filter_map(|&copies| self.patches(step, copies, schedule, 1)?.pop());
        let best = routes.min_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        best.filter(|route| route.estimate.seconds < self.sobered(step, &tiles.estimate))
    }

    /// The time of a quote by its kernel's own model, with or without its optional copies. The library has none.
    fn searched_seconds(&self, step: &Step, quote: &Quote) -> Option<f64> {
        let (mut bare, none) = (quote.clone(), [false; 3]);
        let mut masks = match &mut bare.engine {
            Engine::Portable(_) => vec![none],
            Engine::Tensor { copies, optional, .. } => vec![replace(copies, none), replace(optional, none)],
            _ => return None,
        };
        masks.dedup();
        let math = if let Engine::Tensor { math, .. } = quote.engine { math } else { Math::Half };
        let seconds = |copies: Copies| {
            let packed = pack::pack_for(step, copies, math)?;
            let product = if copies == none { step } else { &packed.product };
            let estimate = self.own_routes(&Group::single(product.clone()), &bare, 1).first()?.estimate;
            Some(self.sobered(step, &estimate) + COPY_FACTOR * packed.copying_seconds(&self.limits))
        };
        masks.into_iter().filter_map(seconds).min_by(f64::total_cmp)
    }

    /// The patch kernel's quote after these copies.
    fn patch_quote(&self, step: &Step, copies: Copies) -> Option<Quote> {
        let packed = pack::pack(step, copies)?;
        let (seconds, math, schedule) = tile::patch::quote(&packed.product, &self.hardware)?;
        let (.., workspace) = pack::split(&packed.product, schedule.parts(), packed.bytes)?;
        let estimate = Estimate {
            family: PATCH_FAMILY,
            seconds: seconds + COPY_FACTOR * packed.copying_seconds(&self.limits),
            workspace,
        };
        Some(Quote { estimate, engine: Engine::Patch { copies, math, schedule } })
    }

    /// `rough` at corrected prices, and the quotes that may beat the `first` of them. `None` if that is the library's.
    pub fn review(&self, step: &Step, first: &Quote, mut rough: Quotes, library: bool) -> Option<Quotes> {
        let (mut best, price) = (self.searched_seconds(step, first)?, first.estimate.seconds);
        // A quote that a profile ranks after the first stays there.
        let excess = |seconds: f64| (seconds / price).max(price / seconds);
        rough.iter_mut().for_each(|quote| quote.estimate.seconds = best * excess(quote.estimate.seconds));

        let moving = self.moving_seconds(step);
        let minor = [0, 1, 2].map(|t| t < 2 && moving[t] <= MINOR_SHARE * moving.iter().sum::<f64>());
        let least = |copies: Copies, busy: f64| {
            let copying = (0..3).filter(|&t| copies[t]).map(|t| 2.0 * moving[t] + LAUNCH_SECONDS).sum::<f64>();
            LEAST_EXCESS * (busy.max(moving.iter().sum()) + copying)
        };
        let mut offer = |quote: Option<Quote>, best: &mut f64| {
            let Some(quote) = quote else { return f64::INFINITY };
            let seconds = quote.estimate.seconds;
            *best = best.min(seconds);
            rough.push(quote);
            seconds
        };

        // The patch kernel takes the tensors as they are, or with a minor input copied, or with one large tensor too.
        let busy = self.arithmetic_seconds(step);
        let gathered = if step.output.dtype.size() == 2 { busy / GATHERED_SHARE } else { busy };
        let mut patch = |copies: Copies, best: &mut f64| {
            offer((least(copies, gathered) < *best).then(|| self.patch_quote(step, copies)).flatten(), best)
        };
        let plain = patch([false; 3], &mut best);
        let copies_minor = minor.contains(&true) && patch(minor, &mut best) < plain;
        for tensor in (0..3).filter(|&t| moving[t] > MINOR_SHARE * moving.iter().sum::<f64>()) {
            patch([0, 1, 2].map(|t| t == tensor || (copies_minor && minor[t])), &mut best);
        }
        if !step.as_product().is_some_and(|product| product.is_matrix()) {
            return Some(rough);
        }

        // Tiles take copies of the awkward inputs, or of an awkward result, or of both.
        let [a, b, result] = tensors(step).map(|access| has_short_rows(step, access) || is_misaligned(access));
        let [a, b] = [a || minor[0], b || minor[1]];
        let result = result || step.inputs.iter().any(|input| transposes(step, &input.access));
        let mut masks = vec![[a, b, false], [a, b, result], [minor[0], minor[1], result]];
        masks.dedup();
        for copies in masks.into_iter().filter(|copies| copies.contains(&true)) {
            let is_hopeful = |quote: &Quote| LEAST_EXCESS * quote.estimate.seconds < best && least(copies, busy) < best;
            let tiles = quote::tiles_after(step, copies, &self.hardware, &self.limits).filter(is_hopeful);
            let searched = tiles.and_then(|quote| {
                Some(Quote {
                    estimate: Estimate { seconds: LEAST_GAIN * self.searched_seconds(step, &quote)?, ..quote.estimate },
                    ..quote
                })
            });
            offer(searched, &mut best);
        }
        let libraries = quote::libraries(step, &self.hardware, &self.limits).filter(|_| library);
        rough.extend(libraries.filter(|quote| LEAST_GAIN * quote.estimate.seconds < best));
        Some(rough)
    }
}
