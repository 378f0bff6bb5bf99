//! The shapes worth trying, and the search for the fastest among them and the orders of the sides.

use super::problem::Problem;
use super::{BATCH, COLUMNS, LEAST_SIDE, ROWS, SUM, TileShape, cost, matrices};
use crate::backend::gpu::Limits;

/// The threads along the batch, the rows and the columns.
const THREADS: &[[usize; 3]] = &[
    [1, 16, 16],
    [1, 8, 16],
    [1, 16, 8],
    [1, 8, 8],
    [1, 32, 8],
    [1, 8, 32],
    [1, 32, 4],
    [1, 4, 32],
    [1, 64, 2],
    [1, 2, 64],
    [1, 128, 1],
    [1, 1, 128],
    [2, 8, 8],
    [4, 8, 8],
    [4, 8, 4],
    [4, 4, 8],
    [8, 4, 8],
    [8, 8, 4],
    [8, 4, 4],
    [16, 2, 4],
    [16, 4, 2],
    [32, 2, 2],
];
/// The most rows and columns of a thread. Twice as many were no faster on an H200.
const HELD: &[[usize; 2]] = &[[8, 8], [8, 4], [4, 8], [4, 4], [8, 2], [2, 8], [2, 2]];
const DEPTHS: [usize; 3] = [8, 16, 4];
/// The shallowest stage is a last resort, unless a sum of at most so many terms may fit it better.
const SHORT_SUM: usize = 20;
/// The best so many shapes are tried with other depths and grains.
const REFINED: usize = 8;

/// A shape with its seconds, and the problem with its order of the sides.
pub(super) type Priced<'a> = (f64, Problem<'a>, TileShape);

/// The longest grain that divides `held`, and that one load from a stage takes.
fn grain(problem: &Problem<'_>, held: usize) -> usize {
    (1 << held.trailing_zeros()).min(16 / problem.staged().size())
}

/// Whether a shape fits the device and the problem, and its stages do not straddle the parts of the sum.
fn fits(problem: &Problem<'_>, shape: &TileShape, limits: &Limits) -> bool {
    let oversized = shape.tile().iter().zip(&problem.sides).any(|(&tile, side)| tile / 2 >= side.length);
    !oversized
        && shape.bytes(problem) <= limits.workgroup_memory
        && cost::registers(problem, shape) <= cost::MOST_REGISTERS
        && (shape.parts == 1 || problem.chunk.is_multiple_of(shape.depth))
}

/// The shapes that a search starts from. Without matrices, each cuts the sides evenly, and has the first depth that fits.
pub(super) fn shapes(problem: &Problem<'_>, by_matrices: bool, limits: &Limits) -> Vec<TileShape> {
    let (lengths, parts) = (problem.sides.each_ref().map(|side| side.length), problem.parts());
    if lengths[ROWS].min(lengths[COLUMNS]) < LEAST_SIDE {
        return Vec::new();
    }
    let fits = |shape: &TileShape| fits(problem, shape, limits);
    if by_matrices {
        return matrices::shapes(problem, limits)
            .into_iter()
            .map(|it| TileShape { parts, ..it })
            .filter(fits)
            .collect();
    }
    let mut shapes = Vec::new();
    for (&threads, most) in THREADS.iter().flat_map(|threads| HELD.iter().map(move |most| (threads, most))) {
        let held = [0, 1].map(|input| {
            let each = lengths[ROWS + input].div_ceil(threads[ROWS + input]);
            each.div_ceil(each.div_ceil(most[input]))
        });
        let grains = [grain(problem, held[0]), problem.store_width(grain(problem, held[1]))];
        let deep = DEPTHS.map(|depth| TileShape { threads, held, grains, depth, parts, matrices: None });
        shapes.extend(deep.into_iter().find(fits).filter(|shape| !shapes.contains(shape)));
    }
    shapes
}

/// `shape` with each depth, with threads that hold a power of two, and with the longest and the shortest grains.
fn variants(problem: &Problem<'_>, shape: TileShape) -> Vec<TileShape> {
    let [rows, columns] = [0, 1].map(|input| {
        let mut options = Vec::new();
        for held in [shape.held[input], shape.held[input].next_power_of_two()] {
            let longest = grain(problem, held);
            for option in [(held, longest), (held, if input == 0 { 1 } else { problem.store_width(longest) })] {
                options.extend((!options.contains(&option)).then_some(option));
            }
        }
        options
    });
    let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| ([row.0, column.0], [row.1, column.1])));
    let suits = |&depth: &usize| depth > DEPTHS[2] || depth == shape.depth || problem.sides[SUM].length <= SHORT_SUM;
    let deep =
        |(held, grains)| DEPTHS.into_iter().filter(suits).map(move |depth| TileShape { held, grains, depth, ..shape });
    pairs.flat_map(deep).collect()
}

/// The `count` best shapes, fastest first.
pub(super) fn best<'a>(problem: &Problem<'a>, by_matrices: bool, limits: &Limits, count: usize) -> Vec<Priced<'a>> {
    // Each shape comes with the index of its problem.
    let (mut problems, mut priced) = (vec![problem.clone()], Vec::<(f64, usize, TileShape)>::new());
    let offer = |priced: &mut Vec<_>, at: usize, problem: &Problem<'_>, shapes: Vec<TileShape>| {
        priced.extend(shapes.into_iter().filter_map(|shape| Some((cost::price(problem, &shape, limits)?, at, shape))));
    };
    let by_price = |x: &(f64, usize, TileShape), y: &(f64, usize, TileShape)| x.0.total_cmp(&y.0);
    offer(&mut priced, 0, problem, shapes(problem, by_matrices, limits));
    for side in [BATCH, ROWS, COLUMNS] {
        for other in priced.iter().copied().min_by(by_price).map_or(Vec::new(), |best| problems[best.1].reordered(side))
        {
            offer(&mut priced, problems.len(), &other, shapes(&other, by_matrices, limits));
            problems.push(other);
        }
    }
    priced.sort_by(by_price);
    let leaders: Vec<_> = priced.iter().take(if by_matrices { 0 } else { REFINED }).copied().collect();
    for (_, at, shape) in leaders {
        let mut others = variants(&problems[at], shape);
        others.retain(|other| {
            fits(&problems[at], other, limits) && !priced.iter().any(|it| (it.1, it.2) == (at, *other))
        });
        offer(&mut priced, at, &problems[at], others);
    }
    priced.sort_by(by_price);
    priced.into_iter().take(count).map(|(seconds, at, shape)| (seconds, problems[at].clone(), shape)).collect()
}
