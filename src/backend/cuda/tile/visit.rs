//! The order in which tiles are visited.

use super::problem::{A, B, C, Order, Problem};
use super::tiling::{G, M, N, Tiling};
use crate::backend::cuda::hardware::Hardware;
use crate::program::Role;

/// The axes along which tiles are counted, fastest first. Blocks that run together should complete each other's short
/// runs, and reuse the largest tensor while it is in the cache.
pub(super) fn loop_order(problem: &Problem, tiling: &Tiling) -> Order {
    let bytes = |tensor: usize| problem.tensors[tensor].bytes;
    let largest = [A, B, C].into_iter().max_by(|&x, &y| bytes(x).total_cmp(&bytes(y))).unwrap_or(C);
    let runs = [A, B, C].map(|tensor| tiling.run(problem, tensor));
    let mut loops: Order = (0..problem.axes.len() as u8).filter(|&axis| tiling.loops(problem, axis.into())).collect();
    loops.sort_by_key(|&axis| {
        let axis = usize::from(axis);
        let continued =
            [A, B, C].into_iter().filter(|&t| runs[t].next == Some(axis) && bytes(t) * 4.0 > bytes(largest));
        let shortest = continued.map(|tensor| runs[tensor].bytes).fold(256, usize::min);
        (shortest, problem.axes[axis].strides[largest].unsigned_abs(), std::cmp::Reverse(axis))
    });
    loops
}

/// The tiles of the fastest loops: those of one input's kept axes, and then those of the other's.
///
/// Each row of this plane reads the same part of the first input. If the cache cannot keep that, the plane is cut into
/// bands of a few columns, and a band is finished before the next one starts.
pub(super) struct Plane {
    /// The input that changes along a row.
    swept: usize,
    pub columns: usize,
    pub rows: usize,
}

/// How a plane is cut.
pub(super) struct Bands {
    pub width: usize,
    /// The bytes that the blocks in flight read between them.
    pub bytes: f64,
}

impl Plane {
    /// `None` if the loops start otherwise.
    pub fn new(problem: &Problem, tiling: &Tiling, loops: &Order) -> Option<Plane> {
        let tiles = |&axis: &u8| {
            let (axis, tile) = (&problem.axes[usize::from(axis)], tiling.tile[usize::from(axis)]);
            (axis.role, axis.extent.div_ceil(tile))
        };
        let mut kept = loops.iter().map(tiles).filter(|&(role, _)| role != Role::Summed).peekable();
        let sides = [Role::Left, Role::Right];
        let swept = sides.iter().position(|&side| kept.peek().is_some_and(|&(role, _)| role == side))?;
        let [columns, rows] = [sides[swept], sides[1 - swept]].map(|side| {
            std::iter::from_fn(|| kept.next_if(|&(role, _)| role == side)).map(|(_, count)| count).product()
        });
        (rows > 1).then_some(Plane { swept, columns, rows })
    }
}

/// The bands with which the blocks in flight read the least, if the plane needs any.
pub(super) fn bands(problem: &Problem, tiling: &Tiling, hardware: &Hardware, splits: usize) -> Option<Bands> {
    if problem.tensors[A].bytes.max(problem.tensors[B].bytes) <= hardware.reusable_bytes() {
        return None;
    }
    let plane = Plane::new(problem, tiling, &loop_order(problem, tiling))?;
    // What one tile reads of each input.
    let [column, row] = [plane.swept, 1 - plane.swept].map(|tensor| {
        let terms = problem.size(Role::Summed) as f64 / splits as f64;
        terms * (tiling.sizes[G] * tiling.sizes[[M, N][tensor]] * problem.tensors[tensor].dtype.size()) as f64
    });
    let (blocks, rows) = ((hardware.multiprocessors * tiling.blocks) as f64, plane.rows as f64);
    let width = (blocks * row / column).sqrt().max(blocks / rows).ceil();
    let needed = plane.columns as f64 * column > hardware.reusable_bytes() && plane.columns as f64 > 1.5 * width;
    needed.then(|| Bands { width: width as usize, bytes: width * column + blocks / width * row })
}
