//! The shapes that are worth pricing for a step.

use smallvec::SmallVec;

use super::{Shape, THREADS, cost, widest};
use crate::backend::gpu::Limits;
use crate::backend::gpu::registers::{Axes, Tiling, fastest_first};
use crate::backend::gpu::timing::CACHE_BYTES;
use crate::program::{Access, Step};

/// A step with fewer points than this takes as long as its launch. It gets the plainest kernel, which many steps share.
const LAUNCH_BOUND: usize = 1 << 16;
/// Some drivers end a loop silently after 65,535 turns.
const MOST_TURNS: usize = 8192;
/// The most bytes of totals, and multiply-adds on real numbers, that a thread's straight-line code may have.
const MOST_TOTAL_BYTES: usize = 256;
const MOST_UNROLLED: usize = 1024;
/// The longest sums that get straight-line code, and so a kernel for each length. A merge's length drifts with the extents.
const MOST_UNROLLED_TERMS: usize = 32;
const MOST_UNROLLED_PARTS: usize = 4;

/// The `count` shapes with the lowest modelled time, and at least one. Only if `may_part` do blocks share outputs.
pub(super) fn best(step: &Step, limits: &Limits, may_part: bool, count: usize) -> Vec<(f64, Shape)> {
    let mut tensors: SmallVec<[&Access; 6]> = step.accesses().collect();
    tensors.reverse();
    tensors.sort_by_key(|access| std::cmp::Reverse(bytes(step, access)));
    let plain = step.outputs().saturating_mul(step.terms()) < LAUNCH_BOUND;
    let mut best: Vec<(f64, Shape)> = Vec::new();
    let mut tried: Vec<Tiling> = Vec::new();
    for base in bases(step, &tensors, plain) {
        for factor in if plain { &[1][..] } else { &[1, 2, 4, 8, 16] } {
            let tiling = grown(step, &tensors, base.clone(), *factor);
            if tried.contains(&tiling) || (!tried.is_empty() && total_bytes(step, &tiling) > MOST_TOTAL_BYTES) {
                continue;
            }
            spread(step, &tiling, limits, may_part, plain, &mut |shape| {
                let seconds = cost::seconds(step, &shape, limits);
                best.insert(best.partition_point(|known| known.0 <= seconds), (seconds, shape));
                best.truncate(count);
            });
            tried.push(tiling);
        }
    }
    best
}

fn bytes(step: &Step, access: &Access) -> usize {
    step.elements(access).saturating_mul(access.dtype.size())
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
    let mut wanted = widest(access).min(8);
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

/// Tilings that walk the largest tensor in order; and, if another large one has a different fastest axis, tilings
/// whose threads cover a patch along both.
fn bases(step: &Step, tensors: &[&Access], plain: bool) -> Vec<Tiling> {
    let mut order = Axes::new();
    for axis in tensors.iter().flat_map(|access| fastest_first(&access.strides)).chain(0..step.extents.len()) {
        if !order.contains(&axis) {
            order.push(axis);
        }
    }
    let scalar = Tiling::new(&step.extents, order);
    if plain {
        return vec![scalar];
    }
    let mut base = scalar.clone();
    vectorise(&mut base, tensors[0]);
    let mut bases = vec![base.clone()];
    if tensors.iter().any(|access| bytes(step, access) <= 32 << 10) {
        // A small operator's reuse may need the registers more.
        bases.push(scalar);
    }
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

/// Offers each way to share the tiling's terms among threads and blocks.
fn spread(step: &Step, tiling: &Tiling, limits: &Limits, may_part: bool, plain: bool, offer: &mut dyn FnMut(Shape)) {
    let reduced = step.kept..step.extents.len();
    let (outputs, terms) = (tiling.items(&(0..step.kept)), tiling.items(&reduced));
    let alone = |tiling: Tiling, chunk| Shape {
        tiling,
        along: THREADS,
        across: 1,
        terms_first: false,
        unroll: 1,
        parts: 1,
        chunk,
    };
    let each = if step.compute.is_complex() { 4 } else { 1 };
    let most_terms = if is_merge(step) { MOST_UNROLLED_PARTS } else { MOST_UNROLLED_TERMS };
    if !plain
        && terms > 1
        && step.terms() <= most_terms
        && step.terms() * tiling.held(0..step.kept) * each <= MOST_UNROLLED
    {
        let mut whole = tiling.clone();
        for axis in reduced.clone() {
            (whole.splits[axis].inner, whole.splits[axis].lanes) = (step.extents[axis], 1);
        }
        offer(alone(whole, 1));
    }
    let terms_first = tiling.order.first().is_some_and(|&axis| axis >= step.kept);
    let mut choices: Axes = match (plain, terms_first) {
        (true, _) => Axes::from_slice(&[1, 32, THREADS]),
        (_, true) => Axes::from_slice(&[1, 4, 8, 16, 32, THREADS]),
        (_, false) => Axes::from_slice(&[1, 4, 8, 32]),
    };
    if !plain && !terms_first && outputs <= THREADS / 2 && !choices.contains(&(THREADS / outputs)) {
        choices.push(THREADS / outputs);
    }
    let loaded: usize =
        step.inputs.iter().map(|i| tiling.elements(&i.access.strides) * i.access.dtype.size().max(4)).sum();
    for across in choices.into_iter().filter(|&across| across < 2 * terms) {
        let unroll = if plain { 1 } else { (128 / loaded.max(1)).clamp(1, 8).min(terms.div_ceil(across)) };
        let along = if across.is_power_of_two() { THREADS / across } else { outputs };
        let unroll = 1 << unroll.ilog2();
        let shape = Shape { along, across, terms_first, unroll, ..alone(tiling.clone(), terms) };
        let through_memory = across / shape.shuffled(limits);
        if through_memory > 1 && through_memory * along * total_bytes(step, tiling) > limits.workgroup_memory {
            continue;
        }
        let needed = shape.turns().div_ceil(MOST_TURNS);
        // With few outputs, merging many parts costs nothing, and short blocks leave no multiprocessor idle at the end.
        let each = if step.outputs() <= 32 { 24 } else { 8 };
        let filling = (each * limits.multiprocessors / shape.blocks(step)).min(shape.turns() / 4).max(needed);
        for parts in if may_part { Axes::from_slice(&[needed, filling]) } else { Axes::from_slice(&[1]) } {
            // Whole turns, and an even number of terms, so that sums of ones stay exact past 2^24.
            let chunk = terms.div_ceil(parts).next_multiple_of(2 * across * unroll).min(terms);
            offer(Shape { parts: terms.div_ceil(chunk), chunk, ..shape.clone() });
            if filling == needed {
                break;
            }
        }
    }
}
