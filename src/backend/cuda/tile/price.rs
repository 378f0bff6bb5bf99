//! The modelled time of a tiling.

use super::problem::{A, B, C, Math, Problem};
use super::tiling::{G, K, M, N, Tiling};
use super::walk::Walk;
use crate::backend::cuda::hardware::{Hardware, LAUNCH_SECONDS};
use crate::types::DType;

/// Sums in f32 are split into parts of at most this many terms, which keeps long ones accurate.
const LONGEST_SUM: usize = 1 << 16;

/// What one box of a tensor costs to move.
struct Traffic {
    /// Sectors of 32 bytes, and lines of 128, that it touches.
    sectors: f64,
    lines: f64,
    /// Instructions, counting each warp's.
    instructions: f64,
    run: f64,
}

impl Traffic {
    fn new(problem: &Problem, tiling: &Tiling, tensor: usize) -> Traffic {
        let (size, elements) = (problem.tensors[tensor].dtype.size(), tiling.elements(tensor));
        let whole = tiling.run(problem, tensor).bytes;
        let (mut run, vector) = (whole, if tensor == C { tiling.vector } else { tiling.operands[tensor].vector });
        let instructions = if tensor == C && !tiling.staged {
            // A warp's store covers eight rows or eight columns, and only those that come first are neighbours.
            let leads = |&axis: &usize| tiling.weights[axis] == 1 && problem.axes[axis].role as usize != G;
            run = run.min(size * problem.unit_axis(C).filter(leads).map_or(1, |_| 8));
            tiling.padded(G) * tiling.padded(M) * tiling.padded(N) / vector / 32
        } else {
            let walk = Walk::new(problem.tensors[tensor].axes(), &tiling.tile, vector, tiling.threads());
            run = run.min(32 * vector * size);
            walk.passes() * walk.threads().div_ceil(32)
        };
        let apart = problem.axes.iter().map(|axis| axis.strides[tensor].unsigned_abs() * size);
        let alignment =
            1 << apart.filter(|&bytes| bytes >= whole).fold(run, |bits, bytes| bits | bytes).trailing_zeros();
        let touched =
            |unit: usize| (elements * size) as f64 * (run + unit - unit.min(alignment)) as f64 / (run * unit) as f64;
        Traffic { sectors: touched(32), lines: touched(128), instructions: instructions as f64, run: whole as f64 }
    }
}

/// Into how many parts the sum is split, so that the tiles fill the card.
pub(super) fn splits(problem: &Problem, tiling: &Tiling, hardware: &Hardware, may_split: bool) -> Option<usize> {
    let (tiles, steps) = (tiling.count(problem, false), tiling.count(problem, true));
    let fewest = if tiling.math == Math::Double { 1 } else { steps.div_ceil(LONGEST_SUM / tiling.sizes[K]) };
    let filling = if may_split { (hardware.multiprocessors * tiling.blocks / tiles).min(steps / 4) } else { 1 };
    let splits = steps.div_ceil(steps.div_ceil(filling.max(fewest)));
    (steps.max(tiles.saturating_mul(splits)) < 1 << 30 && (may_split || splits == 1)).then_some(splits)
}

/// The quantities that a tiling's time is made of. The first ones are for the busiest multiprocessor.
pub(super) fn loads(problem: &Problem, tiling: &Tiling, hardware: &Hardware, splits: usize) -> Vec<f64> {
    let all_items = tiling.count(problem, false) * splits;
    let items = all_items.div_ceil(hardware.multiprocessors) as f64;
    let steps = items * tiling.count(problem, true).div_ceil(splits) as f64;
    let blocks = (tiling.blocks as f64).min(items);
    let warps = (tiling.threads() / 32) as f64;
    let traffic = [A, B, C].map(|tensor| Traffic::new(problem, tiling, tensor));
    let sizes = [A, B, C].map(|tensor| problem.tensors[tensor].dtype.size() as f64);
    let times = [A, B].map(|tensor| if tiling.operands[tensor].resident { blocks } else { steps });
    let fetched = |of: &dyn Fn(usize) -> f64| times[A] * of(A) + times[B] * of(B);

    let [g, m, n, k] = [G, M, N, K].map(|role| tiling.padded(role) as f64);
    let rate = match tiling.math {
        Math::Half | Math::Warpgroup => hardware.half_rate(),
        Math::Tf32 => hardware.half_rate() / 2.0,
        Math::Double => hardware.double_rate(),
    };
    let products = steps * g * m * n * k * if problem.compute.is_complex() { 4.0 } else { 1.0 } / rate;
    let factors = match tiling.math {
        Math::Warpgroup => [m * k, n * k * m / 64.0],
        _ => [g * m * k * tiling.warps[N] as f64, g * n * k * tiling.warps[M] as f64],
    };
    let widened = |tensor: usize| {
        let dtype = problem.tensors[tensor].dtype;
        if tiling.math == Math::Double && dtype.real() != DType::F64 { sizes[tensor] / 4.0 } else { 0.0 }
    };
    let held = fetched(&|t| if tiling.operands[t].held { tiling.elements(t) as f64 / 32.0 } else { 0.0 });
    let scattered = fetched(&|t| {
        let misplaced =
            problem.unit_axis(t).is_some_and(|axis| tiling.weights[axis] > 1 || problem.axes[axis].role as usize == G);
        if misplaced { tiling.elements(t) as f64 / 32.0 } else { 0.0 }
    });
    let staged = if tiling.staged { items * g * m * n / if tiling.paired { 64.0 } else { 32.0 } } else { 0.0 };

    // Operands that do not fit in the cache are read again for each wave of tiles.
    let bytes = [A, B, C].map(|tensor| problem.tensors[tensor].bytes);
    let smaller = bytes[A].min(bytes[B]) / problem.size(crate::program::Role::Batch) as f64 / splits as f64;
    let waves = items / blocks;
    let again = if smaller > hardware.cache_bytes as f64 / 3.0 { smaller * (waves - 1.0) } else { 0.0 };
    let per_byte = hardware.clock / hardware.bandwidth;
    let partials = if splits > 1 { splits as f64 * bytes[C] / sizes[C] * problem.compute.size() as f64 } else { 0.0 };
    vec![
        products,
        steps * (factors[A] * sizes[A] + factors[B] * sizes[B]) / 128.0,
        (steps * (factors[A] * widened(A) + factors[B] * widened(B)) + items * g * m * n * widened(C)) / 16.0,
        fetched(&|t| traffic[t].sectors),
        fetched(&|t| traffic[t].lines),
        fetched(&|t| traffic[t].instructions),
        held,
        scattered,
        items * traffic[C].sectors,
        items * traffic[C].lines,
        items * traffic[C].instructions,
        staged,
        steps * warps,
        items * warps,
        (bytes[A] + bytes[B] + again) * per_byte,
        bytes[C] * per_byte,
        (bytes[A] / traffic[A].run + bytes[B] / traffic[B].run) * per_byte,
        bytes[C] / traffic[C].run * per_byte,
        steps / blocks / tiling.ahead() as f64,
        waves,
        blocks,
        warps,
        partials * per_byte,
    ]
}

/// The modelled time, with the launch but with no second pass.
pub(super) fn seconds(problem: &Problem, tiling: &Tiling, hardware: &Hardware, splits: usize) -> f64 {
    let x = loads(problem, tiling, hardware, splits);
    let products = x[0] * if matches!(tiling.math, Math::Half | Math::Tf32) { 1.55 } else { 1.05 };
    let shared = x[1] + x[4] + x[3] / 4.0 + x[6] + 3.0 * x[7] + x[9] + 2.0 * x[11];
    let issue = 2.0 * x[5] + x[6] + 2.0 * x[10] + x[11] + 10.0 * x[12] + 20.0 * x[13] + x[2];
    let cache = 0.9 * x[3] + 1.3 * x[8] + 0.5 * x[4] + 0.5 * x[9];
    let memory = x[14] + x[15] + 16.0 * x[16] + 24.0 * x[17];
    let waiting = 1000.0 * x[18];
    let power = if x[20] > 1.0 { 4.0 } else { 2.5 };
    let overlapped = [products, shared, issue, cache, memory, waiting].map(|x: f64| x.powf(power));
    let cycles = overlapped.iter().sum::<f64>().powf(1.0 / power) + 200.0 * x[19] + x[22];
    cycles / hardware.clock + 1.5 * LAUNCH_SECONDS
}
