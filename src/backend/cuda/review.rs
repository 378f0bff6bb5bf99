//! A second look at the quotes for a large product whose layouts are awkward.
//!
//! Rough prices miss by a factor of two and more there, and a wrong choice costs far more than a search. So the tile
//! kernel, the patch kernel and the portable ones are priced by their own models, after the sets of copies that promise
//! most. That takes a few milliseconds, and is only done for the groups that a plan keeps. A first call waits for it, so
//! copies keep their rough prices: a search for each would take ten times as long.

use super::hardware::LAUNCH_SECONDS;
use super::pack::{self, Packed};
use super::quote::{self, Copies, Engine, LIBRARY_GAIN, MINOR_SHARE, PATCH_FAMILY, Quote, Quotes};
use super::route::{Model, Route, beside};
use super::tile::Math;
use super::{gemm, tile};
use crate::backend::gpu::schedule::{bytes, is_minor, leaders};
use crate::backend::gpu::timing::LINE;
use crate::backend::gpu::{self, Schedule, parts};
use crate::program::{ALIGNMENT, Access, Estimate, Group, Role, Step};

/// A step is reviewed if its bytes alone take this long.
const LEAST_SECONDS: f64 = 10e-6;
/// Tiles over so many axes seldom give every tensor long runs.
const MANY_AXES: usize = 6;

/// A tensor's layout matters if it has this share of the step's bytes.
const MAJOR_SHARE: f64 = 0.1;

/// A step of wide elements that only transposes is reviewed if its bytes or its arithmetic take this long.
const LEAST_TRANSPOSING_SECONDS: f64 = 100e-6;

// The factors below were set from timings of 330 products on an H200.

/// The time that a portable family really takes on awkward layouts, over its model's.
fn realism(family: &str) -> f64 {
    if family == "reduce" { 0.9 } else { 1.05 }
}

/// A portable quote is searched if its rough price is at most this many times the best.
const MOST_ROUGH_EXCESS: f64 = 2.0;

/// A tiling that wins tries splits of its sum with these multiples of its parts, if that has so many positions or is split.
const OTHER_PARTS: [f64; 4] = [0.5, 0.7, 1.4, 2.0];
const LEAST_SPLIT_LENGTH: usize = 1024;

/// Tiles are searched after at most so many other sets of copies.
const MOST_TILE_SEARCHES: usize = 3;

/// No kernel comes closer than this to the time of its bytes on an awkward layout.
const LEAST_EXCESS: f64 = 1.15;
/// The patch kernel gathers its fragments, and so reaches at most these shares of the peak: in 16 bits, and in wider dtypes.
const GATHERED_SHARES: [f64; 2] = [0.25, 0.75];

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

/// Whether an input and the result are contiguous along different kept axes of that input.
fn transposes(step: &Step, input: &Access) -> bool {
    let axes = pack::fastest_axis(input).zip(pack::fastest_axis(&step.output));
    axes.is_some_and(|(own, other)| own != other && step.role(own) == step.role(other))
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

    fn limit_seconds(&self, step: &Step) -> f64 {
        self.arithmetic_seconds(step).max(step.bytes() / self.hardware.bandwidth)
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
                || (transposes(step, access)
                    && (access.dtype.size() <= 2 || self.limit_seconds(step) >= LEAST_TRANSPOSING_SECONDS))
                || (has_many_sums && (is_half || leaders(step)[1].is_some_and(|(rival, _)| !is_minor(step, rival))))
                || (is_misaligned(access) && step.terms() <= Math::Double.depth())
        };
        (!is_round && self.has_major(step, is_awkward)).then_some(step)
    }

    /// A route on the patch kernel that gives the bits of the route `tiles` and beats it, if the step has misaligned
    /// rows and no review. Its sum then has one axis, so both kernels can follow one schedule.
    pub fn rival(&self, group: &Group, (masks, schedule): (&[Copies], &Schedule), tiles: &Route) -> Option<Route> {
        let step = Some(&group.steps[0])
            .filter(|step| self.has_major(step, is_misaligned) && self.doubtful(group).is_none())?;
        let routes = masks.iter().filter_map(|&copies| self.patches(step, copies, schedule, 1)?.pop());
        let best = routes.min_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        best.filter(|route| route.estimate.seconds < tiles.estimate.seconds)
    }

    /// The rough time that the copies of `packed` add.
    fn added_seconds(&self, packed: &Packed) -> f64 {
        packed.copying_seconds(&self.limits).map(beside).sum()
    }

    /// The patch kernel's quote after these copies.
    fn patch_quote(&self, step: &Step, copies: Copies) -> Option<Quote> {
        let packed = pack::pack(step, copies)?;
        let (seconds, math, schedule) = tile::patch::quote(&packed.product, &self.hardware)?;
        let (.., workspace) = pack::split(&packed.product, schedule.parts(), packed.bytes)?;
        let estimate = Estimate { family: PATCH_FAMILY, seconds: seconds + self.added_seconds(&packed), workspace };
        Some(Quote { estimate, engine: Engine::Patch { copies, math, schedule } })
    }

    /// A quote at the price that its kernel's own model gives. The library has no such model.
    fn searched(&self, step: &Step, quote: &Quote) -> Option<Quote> {
        let seconds = match &quote.engine {
            Engine::Portable(schedule) => {
                let best = gpu::candidates(&Group::single(step.clone()), schedule, &self.limits, 1).first()?.estimate();
                realism(best.family) * best.seconds
            }
            Engine::Tensor { copies, math, schedule, .. } => {
                let (packed, none) = (pack::pack_for(step, *copies, *math)?, [false; 3]);
                let product = if *copies == none { step } else { &packed.product };
                let engine = Engine::Tensor { copies: none, optional: none, math: *math, schedule: schedule.clone() };
                let routes = self.own_routes(&Group::single(product.clone()), &Quote { engine, ..*quote }, 1);
                routes.first()?.estimate.seconds + self.added_seconds(&packed)
            }
            _ => return None,
        };
        Some(Quote { estimate: Estimate { seconds, ..quote.estimate }, engine: quote.engine.clone() })
    }

    /// The quotes of tiles after each set of copies but those of `first`, by their rough prices.
    fn tile_quotes(&self, step: &Step, first: &Quote) -> Vec<Quote> {
        let is_new = |copies: &Copies| !matches!(first.engine, Engine::Tensor { copies: own, .. } if own == *copies);
        let quote = |copies| quote::tiles_after(step, copies, &self.hardware, &self.limits);
        let mut quotes: Vec<Quote> = pack::all_copies().filter(is_new).filter_map(quote).collect();
        quotes.sort_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        quotes
    }

    /// `rough` at corrected prices, and the quotes that may beat the `first` of them. `None` if that is the library's.
    pub fn review(&self, step: &Step, first: &Quote, mut rough: Quotes, library: bool) -> Option<Quotes> {
        let (mut found, price) = (vec![self.searched(step, first)?], first.estimate.seconds);
        let (own, moving) = (found[0].estimate.seconds, self.moving_seconds(step));
        let least = |found: &[Quote]| found.iter().map(|quote| quote.estimate.seconds).fold(f64::INFINITY, f64::min);
        let is_close = |quote: &&Quote| {
            let seconds = quote.estimate.seconds;
            matches!(quote.engine, Engine::Portable(_)) && price < seconds && seconds <= MOST_ROUGH_EXCESS * price
        };
        found.extend(rough.iter().filter(is_close).filter_map(|quote| self.searched(step, quote)));

        for quote in self.tile_quotes(step, first).iter().take(MOST_TILE_SEARCHES) {
            if quote.estimate.seconds < least(&found) {
                found.extend(self.searched(step, quote));
            }
        }

        // The patch kernel takes the tensors as they are, or with a minor input copied, or with one large tensor too.
        let minor = [0, 1, 2].map(|t| t < 2 && moving[t] <= MINOR_SHARE * moving.iter().sum::<f64>());
        let busy = self.arithmetic_seconds(step) / GATHERED_SHARES[usize::from(step.output.dtype.size() > 2)];
        let mut patch = |copies: Copies| {
            let copying = (0..3).filter(|&t| copies[t]).map(|t| 2.0 * moving[t] + LAUNCH_SECONDS).sum::<f64>();
            let is_hopeful = LEAST_EXCESS * (busy.max(moving.iter().sum()) + copying) < least(&found);
            let quote = is_hopeful.then(|| self.patch_quote(step, copies)).flatten();
            let seconds = quote.as_ref().map_or(f64::INFINITY, |quote| quote.estimate.seconds);
            found.extend(quote);
            seconds
        };
        let plain = patch([false; 3]);
        let copies_minor = minor.contains(&true) && patch(minor) < plain;
        for tensor in (0..3).filter(|&t| !minor[t]) {
            patch([0, 1, 2].map(|t| t == tensor || (copies_minor && minor[t])));
        }

        let best = found.iter().min_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        let splits = best.map(|quote| other_splits(step, quote)).unwrap_or_default();
        found.extend(splits.iter().filter_map(|quote| self.searched(step, quote)));

        // A quote that a profile ranks after the first stays there.
        let excess = |seconds: f64| (seconds / price).max(price / seconds);
        rough.iter_mut().for_each(|quote| quote.estimate.seconds = own * excess(quote.estimate.seconds));
        if library && step.as_product().is_some_and(|product| product.is_matrix()) {
            let libraries = quote::libraries(step, &self.hardware, &self.limits);
            rough.extend(libraries.filter(|quote| LIBRARY_GAIN * quote.estimate.seconds < least(&found)));
        }
        rough.extend(found.into_iter().skip(1));
        Some(rough)
    }
}

/// A quote of the tile kernel with other numbers of parts. The rough price chose those without knowing the tiling.
fn other_splits(step: &Step, quote: &Quote) -> Vec<Quote> {
    let Engine::Tensor { copies, optional, math, schedule } = &quote.engine else { return Vec::new() };
    let is_long = *math != Math::Bytes && (schedule.parts() > 1 || schedule.length() >= LEAST_SPLIT_LENGTH);
    let Some(packed) = pack::pack(step, *copies).filter(|_| is_long) else { return Vec::new() };
    let longest = quote::longest_sum(&packed.product, *math);
    let parts = OTHER_PARTS.map(|factor| ((factor * schedule.parts() as f64).round() as usize).max(1));
    let mut splits = Vec::from(parts.map(|parts| quote::split(schedule.clone(), parts)));
    splits.dedup();
    splits.retain(|other| other.parts() != schedule.parts() && other.chunk <= longest.max(schedule.chunk));
    let own = parts::bytes(&packed.product, schedule.parts()).next_multiple_of(256);
    let with = |schedule: Schedule| {
        let bytes = parts::bytes(&packed.product, schedule.parts()).checked_next_multiple_of(256)?;
        let workspace = (quote.estimate.workspace - own).checked_add(bytes)?;
        let engine = Engine::Tensor { copies: *copies, optional: *optional, math: *math, schedule };
        Some(Quote { estimate: Estimate { workspace, ..quote.estimate }, engine })
    };
    splits.into_iter().filter_map(with).collect()
}
