//! Chooses how a group is summed, and prices that, in microseconds and with no search over tilings.
//!
//! To the portable quotes it adds tensor cores and cuBLASLt, each after the copies that suit it. The constants make the
//! prices follow the tile model's for the winners of a full search, over random contractions.

mod flaws;
mod narrow;

use smallvec::SmallVec;

use super::gemm::{self, Gemm};
use super::hardware::{Hardware, LAUNCH_SECONDS};
use super::pack::{self, Packed};
use super::tile::bf16x3::Bf16x3;
use super::tile::{self, Math};
use super::{realign, sweep};
use crate::backend::gpu::quote::{CACHE_GAIN, Tiles};
use crate::backend::gpu::schedule::{bytes, is_minor, leaders};
use crate::backend::gpu::{self, LONGEST_SINGLE_SUM, Limits, Schedule, parts};
use crate::program::{Estimate, Group, Step};
use crate::types::DType;
use flaws::{Flaw, flaws};

/// cuBLASLt takes a quarter of a second to start, and cannot follow a schedule. It is asked only for products that keep
/// the tensor cores busy for at least this long.
const LIBRARY_SECONDS: f64 = 100e-6;
/// It must also promise to be this many times as fast as any other way. A lesser gain is within the error of the prices,
/// and would take thousands of calls to repay the start.
pub(super) const LIBRARY_GAIN: f64 = 1.05;

/// On an H200 a bf16 product of side 4096 takes 186 µs, in which TMA brings 1.6 GB through the cache.
const TMA_CACHE_GAIN: f64 = 2.0;

/// Where a tile kernel can run a product, the library is asked only if its arithmetic takes this many times as long as
/// its bytes. It was a quarter slower than tiles on a product with 32 columns on an H200.
const LIBRARY_INTENSITY: f64 = 2.0;

/// Products with this many times more arithmetic than bytes may be made in bf16x3, and steps of this many launches' time may
/// copy a minor input.
const BF16X3_INTENSITY: f64 = 8.0;
const COPYING_LAUNCHES: f64 = 8.0;

/// The share of each instruction's peak that the largest tiles reach: `wgmma`, 16-bit `mma`, bf16x3, TF32, and f64 on widened
/// or complex factors and on f64 ones.
const WGMMA_SHARE: f64 = 0.82;
const MMA_SHARE: f64 = 0.8;
const BF16X3_SHARE: f64 = 0.8;
const TF32_SHARE: f64 = 0.35;
const WIDENED_SHARE: f64 = 0.78;
const DOUBLE_SHARE: f64 = 0.88;

/// The terms in a full stage of 16-bit factors, which are one swizzled row of 128 bytes.
const HALF_DEPTH: usize = 64;

/// The least seconds from one stage of a tile to the next.
const STAGE_SECONDS: f64 = 0.15e-6;
/// A tile kernel's launch overlaps the kernel before it, and so costs only this many launches with its start.
const TILE_LAUNCHES: f64 = 1.1;
/// Where an input and the result are contiguous along different axes of one role, a tile must span both. Its runs are
/// shorter, and its bytes take this many times as long.
const TRANSPOSING_FACTOR: f64 = 1.2;

/// An input is copied for next to nothing if it is at most this share of the step's bytes.
pub(super) const MINOR_SHARE: f64 = 0.125;

/// The families, as a printed plan names them.
pub(super) const TENSOR_FAMILY: &str = "tensor";
pub(super) const PATCH_FAMILY: &str = "tc-patch";
pub(super) const BF16X3_FAMILY: &str = "bf16x3";
pub(super) const LIBRARY_FAMILY: &str = "library";

/// For the two inputs and the result: whether the tensor is copied to or from the workspace.
pub(crate) type Copies = [bool; 3];

/// All that decides a group's bits.
#[derive(Clone, Debug)]
pub(crate) enum Engine {
    Portable(Schedule),
    /// `schedule` is that of the product after `copies`. Where its sum has one axis, copies change no bit, and the search
    /// may make any of `optional` instead.
    Tensor {
        copies: Copies,
        optional: Copies,
        math: Math,
        schedule: Schedule,
    },
    /// The patch kernel, with the schedule of the product after `copies`.
    Patch {
        copies: Copies,
        math: Math,
        schedule: Schedule,
    },
    Library {
        copies: Copies,
        workspace: usize,
    },
    Sweep(Box<sweep::Plan>),
}

#[derive(Clone, Debug)]
pub(crate) struct Quote {
    pub estimate: Estimate,
    pub engine: Engine,
}

pub(super) type Quotes = SmallVec<[Quote; 8]>;

/// The ways to sum `group` that are worth considering. Only if `library` is cuBLASLt among them.
pub(super) fn quotes(group: &Group, library: bool, hardware: &Hardware, limits: &Limits) -> Quotes {
    if let [step] = &group.steps[..]
        && let Some(aligned) = step.as_aligned()
    {
        let shift = |quote: Quote| match quote.engine {
            // A sweep makes its own copies.
            Engine::Sweep(_) => sweep::Plan::new(step, hardware, limits).map(|plan| Quote {
                estimate: Estimate { seconds: quote.estimate.seconds, ..plan.estimate },
                engine: Engine::Sweep(Box::new(plan)),
            }),
            _ => realign::with_room(step, quote, hardware),
        };
        return quotes(&Group::single(aligned), library, hardware, limits).into_iter().filter_map(shift).collect();
    }
    let portable = gpu::quotes(group, limits).into_iter();
    let mut quotes: SmallVec<_> =
        portable.map(|quote| Quote { estimate: quote.estimate, engine: Engine::Portable(quote.schedule) }).collect();
    let swept = sweep::Plan::new(&group.steps[0], hardware, limits);
    quotes.extend(swept.map(|plan| Quote { estimate: plan.estimate, engine: Engine::Sweep(Box::new(plan)) }));
    if let [step] = &group.steps[..]
        && step.as_product().is_some_and(|product| product.is_sum_of_products() && product.is_matrix())
    {
        if step.compute.real().is_float() {
            Pricer { step, hardware, limits }.add(library, &mut quotes);
        }
        Pricer { step, hardware, limits }.add_pairs(&mut quotes);
        let is_own = |quote: &Quote| !matches!(quote.engine, Engine::Library { .. });
        let own = quotes.iter().filter(|quote| is_own(quote)).map(|quote| quote.estimate.seconds);
        let best = own.fold(f64::INFINITY, f64::min);
        quotes.retain(|quote| is_own(quote) || LIBRARY_GAIN * quote.estimate.seconds <= best);
    }
    if let [step] = &group.steps[..]
        && (!step.lookups.is_empty() || narrow::may_round_scaled(step))
    {
        quotes.extend(Pricer { step, hardware, limits }.through_lookups());
    }
    quotes
}

/// The best quote of the tile kernel after these copies, whether or not their tensors have flaws.
pub(super) fn tiles_after(step: &Step, copies: Copies, hardware: &Hardware, limits: &Limits) -> Option<Quote> {
    let (packed, mut quotes) = (pack::pack(step, copies)?, Quotes::new());
    Pricer { step, hardware, limits }.add_tensor(
        &packed,
        [copies; 2],
        tile::math(&packed.product, hardware)?,
        &mut quotes,
    );
    let mut best = quotes.into_iter().min_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds))?;
    best.estimate.seconds += packed.copying_seconds(limits).sum::<f64>();
    Some(best)
}

/// The library's quotes for a matrix product, however they compare with the others.
pub(super) fn libraries(step: &Step, hardware: &Hardware, limits: &Limits) -> impl Iterator<Item = Quote> + use<> {
    let mut quotes = Quotes::new();
    Pricer { step, hardware, limits }.add(true, &mut quotes);
    quotes.into_iter().filter(|quote| matches!(quote.engine, Engine::Library { .. }))
}

/// The order of a product's terms on tensor cores, in one part.
pub(super) fn tensor_schedule(step: &Step, math: Math) -> Schedule {
    let size = step.inputs.iter().map(|input| input.access.dtype.size()).fold(2, usize::max);
    let (atom, depth) = match math {
        Math::Half | Math::Warpgroup | Math::Bytes => (16, HALF_DEPTH),
        Math::Bf16x3 => (32, 32),
        Math::Tf32 => (8, 32),
        // A real f64 `mma` is a chain of multiply-adds. A complex product takes turns between its parts every 8 terms.
        Math::Double => (if step.compute.is_complex() { 8 } else { 1 }, if size > 4 { 16 } else { 32 }),
    };
    let promotes = math == Math::Bf16x3 || (math == Math::Bytes && step.compute.is_float());
    match leaders(step) {
        // A block holds at least a sector of each input.
        [Some((_, first)), Some((rival, second))]
            if step.extents[first] > depth / 4 && !promotes && !is_minor(step, rival) =>
        {
            let sector = (32 / size).max(4);
            let blocks = [(first, sector), (second, sector.min(step.extents[second]))];
            Schedule { atom, ..Schedule::led_by(step, blocks) }.split(1, 1)
        }
        leaders => {
            let order =
                Schedule { atom, ..Schedule::led_by(step, leaders.into_iter().flatten().map(|(_, axis)| (axis, 1))) };
            // A whole sum of up to twice the usual depth is one block, which needs no padding inside it.
            let limit = if step.terms() <= 2 * depth && !promotes { 2 * depth } else { depth };
            let (vector, pads) = tile::leading_vector(step, math);
            order.blocked(limit, vector, pads)
        }
    }
}

/// The most positions in one part of a sum.
pub(super) fn longest_sum(product: &Step, math: Math) -> usize {
    match product.compute {
        DType::I64 | DType::U64 => narrow::LONGEST_EXACT_SUM,
        compute if math == Math::Double || compute.is_integer() => usize::MAX,
        _ => LONGEST_SINGLE_SUM,
    }
}

/// A schedule for tiles in at most `parts` parts. Long ones are a multiple of six blocks, so that deeper blocks can follow it too.
pub(super) fn split(schedule: Schedule, parts: usize) -> Schedule {
    let granule =
        schedule.block_length() * if schedule.length() / parts >= 32 * schedule.block_length() { 6 } else { 1 };
    schedule.split(parts, granule)
}

struct Pricer<'a> {
    step: &'a Step,
    hardware: &'a Hardware,
    limits: &'a Limits,
}

impl Pricer<'_> {
    fn add(&self, library: bool, quotes: &mut Quotes) {
        let Pricer { step, hardware, .. } = *self;
        let tensors = [&step.inputs[0].access, &step.inputs[1].access, &step.output];
        let moving = tensors.map(|access| bytes(step, access) as f64 / hardware.bandwidth);
        let busy =
            step.flops() / gemm::peak(tensors[0].dtype, step.precision == crate::types::Precision::Tf32, hardware);
        // Long f32 sums may be made in the form with the coarsest blocks.
        let math = tile::math(step, hardware);
        let coarsest = if step.compute == DType::F32
            && math == Some(Math::Double)
            && busy > BF16X3_INTENSITY * moving.iter().sum::<f64>()
        {
            Some(Math::Bf16x3)
        } else {
            math
        };
        let padding = coarsest.map_or(1.0, |math| tensor_schedule(step, math).length() as f64 / step.terms() as f64);
        let is_intense = math.is_none() || busy >= LIBRARY_INTENSITY * moving.iter().sum::<f64>();
        let library = library && busy >= LIBRARY_SECONDS && is_intense;
        let flawed = flaws(step, padding).map(|flaw| flaw != Flaw::None);
        // Only a copy can take a function that no tile kernel holds.
        let must_copy = math.is_none();
        for copies in pack::all_copies() {
            let suits_tiles = must_copy || (0..3).all(|tensor| flawed[tensor] || !copies[tensor]);
            let least: f64 = (0..3).map(|t| if copies[t] { 3.0 * moving[t] + LAUNCH_SECONDS } else { moving[t] }).sum();
            let bound = quotes.iter().filter(|quote| quote.estimate.workspace == 0).map(|quote| quote.estimate.seconds);
            if !(suits_tiles || library) || (copies.contains(&true) && least >= bound.fold(f64::INFINITY, f64::min)) {
                continue;
            }
            let Some(packed) = pack::pack(step, copies) else { continue };
            let copying: f64 = packed.copying_seconds(self.limits).sum();
            let first = quotes.len();
            if library {
                self.add_library(&packed, copies, quotes);
            }
            if let Some(math) = tile::math(&packed.product, hardware).filter(|_| suits_tiles) {
                let is_minor = |tensor: usize| tensor < 2 && moving[tensor] <= MINOR_SHARE * moving.iter().sum::<f64>();
                let optional = [0, 1, 2].map(|tensor| copies[tensor] || is_minor(tensor));
                self.add_tensor(&packed, [copies, optional], math, quotes);
            }
            quotes[first..].iter_mut().for_each(|quote| quote.estimate.seconds += copying);
        }
    }

    /// The quote for a product whose loaders pad its factors, pick them or scale them. No copy can stand for those.
    fn through_lookups(&self) -> Option<Quote> {
        let product = tile::strided(self.step).filter(|it| it.as_product().is_some_and(|it| it.is_matrix()))?;
        let math = tile::math(self.step, self.hardware)?;
        let (seconds, schedule) = self.tensor(&product, math);
        let workspace = parts::bytes(&product, schedule.parts()).checked_next_multiple_of(256)?;
        let engine = Engine::Tensor { copies: [false; 3], optional: [false; 3], math, schedule };
        Some(Quote { estimate: Estimate { family: TENSOR_FAMILY, seconds, workspace }, engine })
    }

    fn add_library(&self, packed: &Packed, copies: Copies, quotes: &mut Quotes) {
        let product = Some(&packed.product).filter(|product| gemm::suits(product, self.hardware));
        let Some(gemm) = product.and_then(|product| Gemm::new(product, self.hardware)) else { return };
        for workspace in [0].into_iter().chain((gemm.workspace > 0).then_some(gemm.workspace)) {
            let seconds = Gemm { workspace, ..gemm.clone() }.seconds(&packed.product, self.hardware);
            let estimate = Estimate { family: LIBRARY_FAMILY, seconds, workspace: packed.bytes + workspace };
            quotes.push(Quote { estimate, engine: Engine::Library { copies, workspace } });
        }
    }

    fn add_tensor(&self, packed: &Packed, [copies, optional]: [Copies; 2], math: Math, quotes: &mut Quotes) {
        /// Room for optional copies is given up for a price this much higher.
        const WITHOUT_OPTIONAL_COPIES: f64 = 1.01;
        let product = &packed.product;
        let with_parts = |end: usize, schedule: &Schedule| {
            parts::bytes(product, schedule.parts())
                .checked_next_multiple_of(256)
                .and_then(|bytes| bytes.checked_add(end))
        };
        let mut add = |family, seconds, end, optional, math, schedule: &Schedule| {
            let engine = Engine::Tensor { copies, optional, math, schedule: schedule.clone() };
            quotes.extend(
                with_parts(end, schedule)
                    .map(|workspace| Quote { estimate: Estimate { family, seconds, workspace }, engine }),
            );
        };
        let (seconds, schedule) = self.tensor(product, math);
        // A copy's launch would outweigh what it saves a short step.
        let may_choose = self.step.extents.len() == self.step.kept + 1
            && optional != copies
            && seconds > COPYING_LAUNCHES * LAUNCH_SECONDS;
        if let Some(most) = may_choose.then(|| pack::pack(self.step, optional)).flatten() {
            add(TENSOR_FAMILY, seconds, most.bytes, optional, math, &schedule);
        }
        add(TENSOR_FAMILY, seconds * WITHOUT_OPTIONAL_COPIES, packed.bytes, copies, math, &schedule);
        let six_products = 6.0 * product.flops() / gemm::peak(DType::BF16, false, self.hardware);
        if math == Math::Double
            && !flaws(product, 1.0).contains(&Flaw::Interleaved)
            && six_products + 3.0 * LAUNCH_SECONDS < seconds
            && let Some(planes) = Bf16x3::new(product, packed.bytes, self.hardware)
        {
            let (seconds, schedule) = self.tensor(product, Math::Bf16x3);
            add(BF16X3_FAMILY, planes.seconds + seconds + LAUNCH_SECONDS, planes.end, copies, Math::Bf16x3, &schedule);
        }
    }

    /// The rough time of the best tiling, and its schedule.
    fn tensor(&self, product: &Step, math: Math) -> (f64, Schedule) {
        let (hardware, schedule) = (self.hardware, tensor_schedule(product, math));
        let is_half = matches!(math, Math::Half | Math::Bytes);
        // The multiply-adds a cycle that the largest tiles reach on one multiprocessor, and the side of those tiles.
        let (rate, side) = match math {
            Math::Bytes if product.compute.is_float() => (narrow::FP8_SHARE * hardware.half_rate(), 192),
            Math::Half | Math::Warpgroup | Math::Bytes if hardware.arch == 90 => {
                (WGMMA_SHARE * hardware.half_rate(), 192)
            }
            Math::Half | Math::Warpgroup | Math::Bytes => (MMA_SHARE * hardware.mma_rate(), 128),
            Math::Bf16x3 => (BF16X3_SHARE * hardware.half_rate() / 6.0, 128),
            Math::Tf32 => (TF32_SHARE * hardware.mma_rate(), 128),
            Math::Double if product.compute != DType::F64 => (WIDENED_SHARE * hardware.double_rate(), 96),
            Math::Double => (DOUBLE_SHARE * hardware.double_rate(), 96),
        };
        let effects =
            flaws(product, schedule.length() as f64 / product.terms() as f64).map(|flaw| flaw.effect(is_half));
        let tensors = [&product.inputs[0].access, &product.inputs[1].access, &product.output];
        let moved: f64 =
            tensors.iter().zip(&effects).map(|(access, [_, speed])| bytes(product, access) as f64 / speed).sum();
        let [first, second, result] = tensors.map(pack::fastest_axis);
        let rivals =
            |input: Option<usize>| input.zip(result).is_some_and(|(x, y)| x != y && product.role(x) == product.role(y));
        let larger = if bytes(product, tensors[0]) >= bytes(product, tensors[1]) { first } else { second };
        let moved = if rivals(larger) { TRANSPOSING_FACTOR * moved } else { moved };
        let complex = product.compute.is_complex();
        // A stage of fewer terms is priced as a full one. On an H100, long sums in blocks of 48 took 1.2 to 1.5 times
        // the time that their terms account for.
        let is_shallow = is_half && hardware.arch == 90 && schedule.length() > 2 * HALF_DEPTH;
        let filled = if is_shallow { (schedule.block_length() as f64 / HALF_DEPTH as f64).min(1.0) } else { 1.0 };
        let tiles = Tiles {
            rate: filled * rate * hardware.cycles() * effects.iter().fold(1.0, |least, [rate, _]| rate.min(least))
                / if complex { 4.0 } else { 1.0 },
            memory_factor: moved / tensors.iter().map(|access| bytes(product, access) as f64).sum::<f64>(),
            cache_gain: if is_half && hardware.arch == 90 && effects == [[1.0; 2]; 3] {
                TMA_CACHE_GAIN
            } else {
                CACHE_GAIN
            },
            granules: [16, 8],
            depth: schedule.block_length(),
            atom: math.depth(),
            largest: [if complex { 64 } else { side }; 2],
            resident: if math == Math::Double { 2.0 } else { 1.0 },
            launch_seconds: TILE_LAUNCHES * LAUNCH_SECONDS,
            stage_seconds: STAGE_SECONDS,
            longest_sum: longest_sum(product, math),
        };
        let price = |tiles: Tiles| tiles.price(product, schedule.length(), self.limits);
        // Hopper's oblong tile has about the same area as its square one, and may fill the last wave better.
        let oblong = (is_half && hardware.arch == 90).then(|| price(Tiles { largest: [256, 128], ..tiles }));
        let (seconds, parts) = oblong.into_iter().fold(price(tiles), |x, y| if y.0 < x.0 { y } else { x });
        // Little hides an epilogue that is more than BLAS has, and its instructions issue at about half their peak.
        let functions = product
            .epilogue
            .as_linear()
            .map_or_else(|| gpu::sweep::instructions(&product.epilogue.expression), |_| 0.0);
        let finishing = 2.0 * functions * product.outputs() as f64 / (hardware.single_rate() * hardware.cycles());
        (seconds + finishing, split(schedule, parts))
    }
}
