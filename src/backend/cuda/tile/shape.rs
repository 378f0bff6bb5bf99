//! The shape of a tile: how much of each axis its box takes, and the order of the axes within a role.

use smallvec::smallvec;

use super::problem::{A, B, C, Problem};
use super::tiling::{K, Knobs, PerAxis, ROLES, SMALL_EXTENT};

/// For each kept role, the two tensors whose runs its box serves. The sum's box follows its schedule.
const SERVED: [[usize; 2]; 3] = [[A, C], [A, C], [B, C]];

/// The largest cut of an axis within `room` that wastes little. It may round the extent up.
fn cut(extent: usize, granule: usize, room: usize, is_even: bool) -> usize {
    /// A long piece is a multiple of the columns of an instruction.
    const COLUMNS: usize = 8;
    let room = room.max(1);
    if extent > SMALL_EXTENT && !is_even {
        // The cut is a power of two, or half as much again where that is still a whole number of 8 columns.
        let power = 1 << room.min(extent.next_power_of_two()).ilog2();
        return if power >= 16 && power * 3 / 2 <= room.min(extent) { power * 3 / 2 } else { power };
    }
    let granule = if extent > SMALL_EXTENT && room >= 4 * COLUMNS { granule.max(COLUMNS) } else { granule };
    let granule = granule.min(1 << room.ilog2());
    let pieces = extent.div_ceil(room / granule * granule);
    let even = |pieces: usize| extent.div_ceil(pieces).next_multiple_of(granule);
    let covered = |tile: usize| extent.next_multiple_of(tile);
    let (first, second) = (even(pieces), even(pieces + 1));
    // One more piece is worth its overhead if it saves over a ninth of the work.
    if covered(second) * 9 < covered(first) * 8 { second } else { first }
}

/// Grows the box along `axes` while the role has at most `limit` elements. With `run` it stops where a run would end.
fn grow(
    problem: &Problem,
    (granules, is_even): (&[usize], bool),
    tile: &mut [usize],
    axes: impl Iterator<Item = usize> + Clone,
    limit: usize,
    run: bool,
) {
    let mut size: usize = axes.clone().map(|axis| tile[axis]).product();
    for index in axes {
        let (axis, others) = (&problem.axes[index], size / tile[index]);
        tile[index] = tile[index].max(cut(axis.extent, granules[index], limit / others, is_even));
        size = others * tile[index];
        if run && tile[index] < axis.extent {
            break;
        }
    }
}

/// The box that `knobs` ask for.
pub(super) fn tile(problem: &Problem, knobs: &Knobs) -> PerAxis {
    let mut tile: PerAxis = smallvec![1; problem.axes.len()];
    let granules = problem.granules(knobs.realigns);
    let blocks = problem.blocks(knobs.limits[K].into(), granules[problem.schedule.spans[0].axis]);
    blocks.spans.iter().for_each(|span| tile[span.axis] = span.block);
    let cuts = (&granules[..], knobs.even);
    for (index, role) in ROLES.into_iter().enumerate().take(SERVED.len()) {
        let [first, second] = SERVED[index].map(|tensor| problem.axes_of(tensor, role));
        let limit = usize::from(knobs.limits[index]);
        grow(problem, cuts, &mut tile, first.clone(), limit.min(knobs.leads[index].into()), true);
        grow(problem, cuts, &mut tile, second, limit, true);
        grow(problem, cuts, &mut tile, first, limit, false);
    }
    let picks = problem.jumps.iter().filter(|jump| jump.spec.listed.is_some());
    picks.flat_map(|jump| jump.spec.axes()).for_each(|(axis, _)| tile[axis] = 1);
    tile
}

/// Orders the reduced axes as the schedule does, and within each other role first the one that an operand's vectors need, then as the result likes them.
/// It returns the weight of each axis, and the size of each role.
pub(super) fn flatten(problem: &Problem, tile: &[usize], staged: bool) -> (PerAxis, [usize; 4]) {
    let (mut weights, mut sizes): (PerAxis, _) = (smallvec![0; tile.len()], [1; 4]);
    let mut place = |axis: usize| {
        if weights[axis] == 0 {
            let size = &mut sizes[problem.axes[axis].role as usize];
            weights[axis] = *size;
            *size *= tile[axis];
        }
    };
    problem.schedule.spans.iter().for_each(|span| place(span.axis));
    let inputs = if problem.tensors[A].bytes >= problem.tensors[B].bytes { [A, B] } else { [B, A] };
    for tensor in inputs.into_iter().filter(|&tensor| staged || problem.tensors[tensor].staged.size() == 2) {
        problem.unit_axis(tensor).into_iter().for_each(&mut place);
    }
    problem.tensors[C].axes().chain(problem.tensors[inputs[0]].axes()).for_each(place);
    (weights, sizes)
}
