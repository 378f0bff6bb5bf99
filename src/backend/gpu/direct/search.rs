//! The schedules that the family suggests for a step, and the spreads that are worth pricing under a schedule.

use smallvec::SmallVec;

use super::{Spread, THREADS, cost, widest};
use crate::backend::gpu::registers::{Axes, Tiling, fastest_first};
use crate::backend::gpu::schedule::{bytes, is_minor, leaders};
use crate::backend::gpu::timing::{CACHE_BYTES, LAUNCH_BOUND};
use crate::backend::gpu::{Limits, Schedule};
use crate::program::{ALIGNMENT, Access, Step};

/// The most terms that a lane adds up in a row. It bounds the rounding error, and keeps a kernel's loops under the 65,535
/// turns after which some drivers end them silently.
const LONGEST_CHAIN: usize = 8192;
/// The most bytes of totals, and multiply-adds on real numbers, that a thread's straight-line code may have.
const MOST_TOTAL_BYTES: usize = 256;
const MOST_UNROLLED: usize = 1024;
/// The longest sums that get straight-line code, and so a kernel for each length. A merge's length follows the extents.
const MOST_UNROLLED_TERMS: usize = 32;
const MOST_UNROLLED_PARTS: usize = 4;
/// The most elements in a thread's vector, unless they are 8-bit numbers.
const WIDEST_VECTOR: usize = 8;
/// Where two inputs are contiguous along different reduced axes, so many lanes lie side by side along the second.
const RIVAL_LANES: usize = 16;
/// The bytes that a thread asks for before it waits, and the most items that they may be.
const BYTES_IN_FLIGHT: usize = 128;
const MOST_ITEMS_IN_FLIGHT: usize = 8;
/// The plainest kernels have so many items in flight, or one.
const PLAIN_ITEMS_IN_FLIGHT: usize = 4;

/// The most elements in a thread's vector of this tensor, if it is aligned.
fn widest_vector(access: &Access) -> usize {
    if access.dtype.is_byte() { ALIGNMENT } else { (ALIGNMENT / access.dtype.size()).min(WIDEST_VECTOR) }
}

/// The step's tensors, largest first.
fn by_size(step: &Step) -> SmallVec<[&Access; 6]> {
    let mut tensors: SmallVec<[&Access; 6]> = step.accesses().collect();
    tensors.reverse();
    tensors.sort_by_key(|access| std::cmp::Reverse(bytes(step, access)));
    tensors
}

/// Whether the step takes as long as its launch. It then gets the plainest kernel, which many steps share.
fn is_launch_bound(step: &Step) -> bool {
    step.outputs().saturating_mul(step.terms()) < LAUNCH_BOUND
}

/// A few schedules for a step with a reduction, each with the modelled time of one plain spread.
pub(in crate::backend::gpu) fn schedules(step: &Step, limits: &Limits) -> SmallVec<[(f64, Schedule); 8]> {
    if let Some(aligned) = step.as_aligned() {
        return schedules(&aligned, limits);
    }
    // A minor input mostly has no say. But if it moves along the first axis, and the nearest cache cannot hold it, it
    // costs a sector for each term of each output, unless lanes lie along its own axis too.
    let all = leaders(step);
    let major = all.map(|leader| leader.filter(|(access, _)| !is_minor(step, access)));
    let mut found = led_by(step, major, limits);
    if let ([_, None], [Some((_, axis)), Some((rival, _))]) = (major, all)
        && rival.strides[axis] != 0
        && bytes(step, rival) as f64 > cost::NEAR_BYTES
    {
        found.extend(led_by(step, all, limits));
    }
    found
}

/// Those of the [`schedules`] whose first axes are those along which these inputs are dense.
fn led_by(
    step: &Step,
    [leader, rival]: [Option<(&Access, usize)>; 2],
    limits: &Limits,
) -> SmallVec<[(f64, Schedule); 8]> {
    let (tensors, plain) = (by_size(step), is_launch_bound(step));
    let vector = |(access, axis): (&Access, usize)| {
        let others = access.strides.iter().enumerate().filter(|&(other, _)| other != axis);
        let widest = if plain { 1 } else { widest_vector(access) };
        1usize
            << others
                .fold(widest | step.extents[axis], |bits, (_, stride)| bits | stride.unsigned_abs())
                .trailing_zeros()
    };
    let rival = rival.filter(|_| !plain);
    let mut blocks: SmallVec<[(usize, usize); 2]> =
        leader.iter().chain(&rival).map(|&unit| (unit.1, vector(unit))).collect();
    let run = blocks.iter().map(|block| block.1).product();
    if let Some((axis, block)) = blocks.get_mut(1) {
        *block *= RIVAL_LANES.min(step.extents[*axis] / *block);
    }
    let order = Schedule { run, ..Schedule::led_by(step, blocks) };

    let mut tiling = base(step, &tensors, plain);
    tiling.follow(&order);
    let (outputs, items) = (tiling.items(&(0..step.kept)), order.length() / run);
    let terms_first = tiling.order.first().is_some_and(|&axis| axis >= step.kept);
    let mut choices = Axes::from_slice(match (plain, terms_first) {
        (true, _) => &[1, 32, THREADS],
        (_, true) => &[1, 4, 16, 32, THREADS],
        (_, false) => &[1, 4, 8, 32],
    });
    if !plain && !terms_first && outputs <= THREADS / 2 && !choices.contains(&(THREADS / outputs)) {
        choices.push(THREADS / outputs);
    }
    let mut found = SmallVec::new();
    for lanes in choices.into_iter().filter(|&lanes| lanes / 2 < items) {
        let whole = Schedule { lanes, ..order.clone() };
        let spread = spread(step, &tiling, &whole, plain);
        let needed = whole.length().div_ceil(lanes).div_ceil(LONGEST_CHAIN);
        // With few outputs, merging many parts costs nothing, and short blocks leave no multiprocessor idle at the end.
        let blocks_each = if step.outputs() <= 32 { 24 } else { 8 };
        let filling = (blocks_each * limits.multiprocessors / spread.blocks(step)).min(spread.turns() / 4);
        let mut counts = Axes::from_slice(&[needed, filling.max(needed)]);
        counts.dedup();
        for parts in counts {
            // Whole turns, and an even number of terms, so that sums of ones stay exact past 2^24.
            let schedule = whole.clone().split(parts, 2 * lanes * run * spread.unroll);
            let spread = Spread { parts: schedule.parts(), chunk: schedule.chunk / run, ..spread.clone() };
            found.push((cost::seconds(step, &spread, limits), schedule));
        }
    }
    found
}

/// The `count` spreads with the lowest modelled time that obey `schedule`, and at least one.
pub(super) fn best(step: &Step, schedule: &Schedule, limits: &Limits, count: usize) -> Vec<(f64, Spread)> {
    let (tensors, plain) = (by_size(step), is_launch_bound(step));
    let mut best: Vec<(f64, Spread)> = Vec::new();
    let mut tried: Vec<Tiling> = Vec::new();
    for mut base in bases(step, &tensors, plain) {
        base.follow(schedule);
        for factor in if plain { &[1][..] } else { &[1, 2, 4, 8, 16] } {
            let tiling = grown(step, &tensors, base.clone(), *factor);
            if tried.contains(&tiling) {
                continue;
            }
            let looped = spread(step, &tiling, schedule, plain);
            let shared_bytes =
                if looped.across > looped.shuffled(limits) { THREADS / looped.shuffled(limits) } else { 0 };
            let total_bytes = total_bytes(step, &tiling);
            if !tried.is_empty()
                && (total_bytes > MOST_TOTAL_BYTES || shared_bytes * total_bytes > limits.workgroup_memory)
            {
                continue;
            }
            let unrolled = (!plain).then(|| unrolled(step, &looped, schedule)).flatten();
            for spread in unrolled.into_iter().chain([looped]) {
                let seconds = cost::seconds(step, &spread, limits);
                best.insert(best.partition_point(|known| known.0 <= seconds), (seconds, spread));
                best.truncate(count);
            }
            tried.push(tiling);
        }
    }
    best
}

/// Whether the step is like the merge of a split sum: it reduces one tensor in the compute dtype, which the cache holds,
/// along its slowest axis alone.
fn is_merge(step: &Step) -> bool {
    let [input] = &step.inputs[..] else { return false };
    let is_small = input.access.dtype == step.compute && bytes(step, &input.access) as f64 <= CACHE_BYTES;
    let is_stack = step.kept > 0 && fastest_first(&input.access.strides).last() == Some(&step.kept);
    is_small && is_stack && step.extents.len() == step.kept + 1
}

fn total_bytes(step: &Step, tiling: &Tiling) -> usize {
    tiling.held(0..step.kept) * step.compute.size().max(4)
}

/// Gives each thread a vector of the tensor, if it is contiguous and aligned.
fn vectorise(tiling: &mut Tiling, access: &Access) {
    let mut trial = tiling.clone();
    let mut wanted = widest(access).min(widest_vector(access));
    for axis in fastest_first(&access.strides) {
        let inner = wanted.min(1 << tiling.extents[axis].trailing_zeros());
        trial.splits[axis].inner = trial.splits[axis].inner.max(inner);
        wanted /= inner;
        if trial.run(&access.strides, widest(access)).width > tiling.run(&access.strides, widest(access)).width {
            tiling.clone_from(&trial);
        }
        if wanted == 1 || inner < tiling.extents[axis] {
            break;
        }
    }
}

/// The tiling that walks the largest tensor in order.
fn base(step: &Step, tensors: &[&Access], is_scalar: bool) -> Tiling {
    let mut order = Axes::new();
    for axis in tensors.iter().flat_map(|access| fastest_first(&access.strides)).chain(0..step.extents.len()) {
        if !order.contains(&axis) {
            order.push(axis);
        }
    }
    let mut tiling = Tiling::new(&step.extents, order);
    if !is_scalar {
        vectorise(&mut tiling, tensors[0]);
    }
    tiling
}

/// The [`base`]; and, if another large tensor has a different fastest axis, tilings whose threads cover a patch along
/// both.
fn bases(step: &Step, tensors: &[&Access], plain: bool) -> Vec<Tiling> {
    let mut bases = vec![base(step, tensors, plain)];
    if plain {
        return bases;
    }
    if tensors.iter().any(|access| bytes(step, access) <= 32 << 10) {
        // A small operator's reuse may need the registers more.
        bases.push(base(step, tensors, true));
    }
    let mut base = bases[0].clone();
    let large = tensors[1..].iter().filter(|access| bytes(step, access) >= bytes(step, tensors[0]) / 16);
    let mut rivals = large.filter_map(|access| Some((*fastest_first(&access.strides).first()?, access)));
    if let Some((axis, rival)) = rivals.find(|&(axis, _)| axis != base.order[0]) {
        base.order.retain(|other| *other != axis);
        base.order.insert(1, axis);
        vectorise(&mut base, rival);
        let same_kind = (axis < step.kept) == (base.order[0] < step.kept);
        for lanes in if same_kind { &[2, 4, 8, 16][..] } else { &[1] } {
            base.splits[axis].lanes = (*lanes).min(step.extents[axis] / base.splits[axis].inner);
            bases.push(base.clone());
        }
    }
    bases
}

/// Gives each thread up to `factor` times the outputs: first along axes that a large input lacks, for reuse.
fn grown(step: &Step, tensors: &[&Access], mut tiling: Tiling, mut factor: usize) -> Tiling {
    let mut axes: Axes = tiling.order.iter().copied().filter(|&axis| axis < step.kept).collect();
    // The fastest axis is best left to the threads.
    axes.sort_by_key(|&axis| {
        let lacking = tensors.iter().position(|access| access.strides[axis] == 0).unwrap_or(tensors.len());
        (axis == tiling.order[0] && step.extents[axis] < 32 * factor * tiling.splits[axis].inner, lacking)
    });
    for axis in axes {
        let split = &mut tiling.splits[axis];
        let left = step.extents[axis] / split.inner;
        if factor < 2 {
            break;
        } else if left < 2 * factor && split.lanes == 1 {
            (split.inner, factor) = (step.extents[axis], factor / left);
        } else if left >= factor * split.lanes {
            (split.repeat, factor) = (factor, 1);
        }
    }
    tiling
}

/// The spread that loops over the items of a tiling, which follows `schedule`.
fn spread(step: &Step, tiling: &Tiling, schedule: &Schedule, plain: bool) -> Spread {
    let (across, chunk) = (schedule.lanes, schedule.chunk / schedule.run);
    let terms_first = across > 1 && across.is_power_of_two() && tiling.order[0] >= step.kept;
    // A 16-bit element counts as the word that it becomes. Bytes stay packed until they are used.
    let weight = |access: &Access| if access.dtype.is_byte() { 1 } else { access.dtype.size().max(4) };
    let loaded: usize = step.inputs.iter().map(|i| tiling.elements(&i.access.strides) * weight(&i.access)).sum();
    let most = MOST_ITEMS_IN_FLIGHT << u8::from(step.inputs.iter().any(|input| input.access.dtype.is_byte()));
    let in_flight = (BYTES_IN_FLIGHT / loaded.max(1)).clamp(1, most).min(chunk.div_ceil(across));
    let unroll = if plain && in_flight < PLAIN_ITEMS_IN_FLIGHT {
        1
    } else if plain {
        PLAIN_ITEMS_IN_FLIGHT
    } else {
        1 << in_flight.ilog2()
    };
    let (tiling, along) = (tiling.clone(), THREADS / across);
    Spread { tiling, along, across, terms_first, unroll, parts: schedule.parts(), chunk }
}

/// `looped` with all its terms in straight-line code, if they are a short chain.
fn unrolled(step: &Step, looped: &Spread, schedule: &Schedule) -> Option<Spread> {
    let each = if step.compute.is_complex() { 4 } else { 1 };
    let most_terms = if is_merge(step) { MOST_UNROLLED_PARTS } else { MOST_UNROLLED_TERMS };
    let is_short =
        step.terms() <= most_terms && step.terms() * looped.tiling.held(0..step.kept) * each <= MOST_UNROLLED;
    (is_short && looped.chunk > 1 && schedule.is_chain()).then(|| {
        let mut tiling = looped.tiling.clone();
        for axis in step.kept..step.extents.len() {
            (tiling.splits[axis].inner, tiling.splits[axis].lanes) = (step.extents[axis], 1);
        }
        Spread { tiling, unroll: 1, chunk: 1, ..looped.clone() }
    })
}
