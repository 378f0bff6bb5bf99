//! Finds patchings with a low modelled time: it grows a box from a point, and then climbs from the best on the way.

use smallvec::SmallVec;

use super::banks;
use super::cost::{self, Features};
use super::patching::{Form, Knobs, Patching, Split};
use super::problem::{MOST_AXES, PARTIAL, PerAxis, Problem};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::cuda::tile::atom::Math;
use crate::backend::cuda::tile::tiling::K;
use crate::backend::gpu::Schedule;
use crate::backend::gpu::schedule::Span;
use crate::backend::gpu::timing::SECTOR;
use crate::program::Role;

/// The ways to fill a multiprocessor. The first two suit most steps, and the last two leave registers for large jobs.
pub(super) const FORMS: [Form; 6] = [
    Form { warps: 8, blocks: 2 },
    Form { warps: 16, blocks: 1 },
    Form { warps: 4, blocks: 4 },
    Form { warps: 8, blocks: 3 },
    Form { warps: 8, blocks: 1 },
    Form { warps: 4, blocks: 2 },
];

/// Sums of up to so many terms always take one step, and those of up to the second figure may.
const SHORT_SUMS: [usize; 2] = [16, 160];
/// A run is long enough at the first of these, and is not made longer than the second to take an axis whole.
const LONG_RUN_BYTES: [usize; 2] = [256, 3072];
/// The terms in a step that are tried along the single axis of a given schedule.
const DEPTHS: [usize; 9] = [8, 16, 24, 32, 48, 64, 96, 128, 256];
/// After a shorter sum, results that left straight from registers took up to twice the model's time on an H200.
const SHORTEST_DIRECT_SUM: usize = 192;
/// The longest cut of an axis.
const LONGEST_CUT: usize = 4096;
/// The most times that split-K fills the grid.
const MOST_WAVES: usize = 3;
/// A move is taken if it brings the time down to this share.
const WORTHWHILE_SHARE: f64 = 0.997;

/// The cuts of one axis that are worth trying, in rising order.
type Ladder = SmallVec<[usize; 32]>;

#[derive(Clone, Copy)]
pub(super) struct Priced {
    pub knobs: Knobs,
    pub seconds: f64,
}

pub(super) struct Search<'a> {
    problem: &'a Problem,
    hardware: &'a Hardware,
    /// The axes that the search cuts, each with its ladder.
    ladders: SmallVec<[(usize, Ladder); 4]>,
    /// The least box and the parts, if a schedule has fixed the sum.
    fixed: Option<(PerAxis, Split)>,
}

/// Cuts that leave little of the last box empty and keep every tensor's sectors whole, and the powers of two.
fn ladder(problem: &Problem, axis: usize) -> Ladder {
    let extent = problem.extents[axis];
    let granules = problem.tensors[..PARTIAL].iter().filter(|tensor| tensor.strides[axis] > 0).map(|tensor| {
        let (size, stride) = (tensor.dtype.size(), tensor.strides[axis]);
        let slower =
            tensor.strides.iter().filter(|&&other| other > stride).fold(SECTOR, |bits, other| bits | (other * size));
        (1usize << slower.trailing_zeros()) >> (stride * size).trailing_zeros().min(SECTOR.ilog2())
    });
    let (granule, mut ladder) = (granules.fold(1, usize::max), Ladder::new());
    for power in (0..=LONGEST_CUT.ilog2()).map(|power| 1usize << power).take_while(|power| power / 2 < extent) {
        let even =
            |most: usize| extent.div_ceil(extent.div_ceil(most)).next_multiple_of(granule.min(power.div_ceil(2)));
        ladder.extend([power, even(power), even(power * 3 / 2)].map(|cut| cut.min(extent)));
    }
    ladder.sort_unstable();
    ladder.dedup();
    ladder
}

impl<'a> Search<'a> {
    /// A search that chooses the schedule too.
    pub fn free(problem: &'a Problem, hardware: &'a Hardware) -> Search<'a> {
        let ladders = (0..problem.extents.len()).map(|axis| (axis, ladder(problem, axis))).collect();
        Search { problem, hardware, ladders, fixed: None }
    }

    /// A search among the patchings that give the bits of `schedule`, whose order the problem has. Along a single axis,
    /// any steps do that which keep its instructions and its parts whole.
    pub fn bound(problem: &'a Problem, schedule: &Schedule, hardware: &'a Hardware) -> Option<Search<'a>> {
        let (mut search, mut tile, is_whole) = (Search::free(problem, hardware), [1; MOST_AXES], schedule.parts() == 1);
        search.ladders.retain(|ladder| problem.roles[ladder.0] != Role::Summed);
        schedule.spans.iter().for_each(|span| tile[span.axis] = span.block.min(span.extent));
        let split = match schedule.spans[..] {
            [Span { axis, extent, block }] if block >= extent || block.is_multiple_of(schedule.atom) => {
                let suits = |&depth: &usize| {
                    let is_even =
                        depth.is_multiple_of(schedule.atom) && (is_whole || schedule.chunk.is_multiple_of(depth));
                    depth <= extent && (is_even || (is_whole && depth == extent))
                };
                let mut depths: Ladder = DEPTHS.into_iter().chain([tile[axis], extent]).filter(suits).collect();
                depths.sort_unstable();
                depths.dedup();
                tile[axis] = *depths.first()?;
                search.ladders.push((axis, depths));
                if is_whole { Split::Steps(usize::MAX) } else { Split::Terms(schedule.chunk) }
            }
            ref spans if spans.iter().any(|span| span.block > span.extent) => return None,
            _ => Split::Steps(schedule.chunk / schedule.block_length()),
        };
        Some(Search { fixed: Some((tile, split)), ..search })
    }

    /// The time with bank conflicts guessed, if the knobs fit the card.
    pub fn price(&self, knobs: Knobs) -> Option<Priced> {
        let Search { problem, hardware, .. } = *self;
        let patching = Patching::new(problem, &knobs, hardware)?;
        if knobs.direct && patching.steps_each * patching.sizes[K] < SHORTEST_DIRECT_SUM {
            return None;
        }
        let features = Features::new(problem, &patching, banks::guess(problem, &patching), hardware);
        let seconds = hardware.weights.patch.seconds(&features, hardware.clock);
        Some(Priced { knobs, seconds: seconds + cost::merging_seconds(problem, &patching, hardware) })
    }

    /// The same for another box, whose rows come from the input that leaves less of the instructions empty.
    fn with_tile(&self, knobs: Knobs, tile: PerAxis) -> Option<Priced> {
        let size = |role: Role| {
            self.problem.sides[role as usize].iter().fold(1usize, |size, &axis| size.saturating_mul(tile[axis]))
        };
        let [left, right] = [Role::Left, Role::Right].map(|role| size(role).min(1 << 20));
        let atoms = |rows: usize, columns: usize| (rows.div_ceil(16) * columns.div_ceil(8), columns);
        self.price(Knobs { tile, swapped: !self.problem.is_copy() && atoms(right, left) < atoms(left, right), ..knobs })
    }

    /// `tile` with the cut of a free axis about doubled or halved.
    fn scaled(&self, mut tile: PerAxis, (axis, ladder): &(usize, Ladder), grows: bool) -> Option<PerAxis> {
        let own = tile[*axis];
        tile[*axis] = match grows {
            true => *ladder.iter().find(|&&cut| 4 * cut > 7 * own).or(ladder.last()).filter(|&&cut| cut > own)?,
            false => *ladder.iter().rfind(|&&cut| 7 * cut < 4 * own)?,
        };
        Some(tile)
    }

    fn terms(&self) -> usize {
        self.problem.summed().iter().map(|&axis| self.problem.extents[axis]).product()
    }

    /// `tile` with the largest tensor's fastest axes whole, if its runs would otherwise start inside sectors. Growth
    /// alone does not find that box, as no cut before the last gains much.
    fn with_long_runs(&self, mut tile: PerAxis) -> Option<PerAxis> {
        let problem = self.problem;
        let tensor = problem.tensors[..PARTIAL].iter().max_by(|x, y| x.bytes.total_cmp(&y.bytes))?;
        let (size, start) = (tensor.dtype.size(), tile);
        let is_free = |&&axis: &&usize| self.fixed.is_none() || problem.roles[axis] != Role::Summed;
        for &axis in tensor.order.iter().take_while(is_free) {
            let bytes = tensor.strides[axis] * problem.extents[axis] * size;
            if tensor.strides[axis] * size >= LONG_RUN_BYTES[0] || bytes > LONG_RUN_BYTES[1] {
                break;
            }
            tile[axis] = problem.extents[axis];
            if bytes.is_multiple_of(SECTOR) {
                return (bytes < LONG_RUN_BYTES[0] && tile != start).then_some(tile);
            }
        }
        (tile != start).then_some(tile)
    }

    /// The best box that grows from one output: with one term, or with all if they are few. Only then may a warp have
    /// several jobs.
    pub fn grow(&self, form: Form, direct: bool) -> Option<Priced> {
        let (point, mut whole) = ([1; MOST_AXES], [1; MOST_AXES]);
        self.problem.summed().iter().for_each(|&axis| whole[axis] = self.problem.extents[axis]);
        let (starts, split) = match self.fixed {
            Some((tile, split)) => {
                let may_be_whole =
                    |(axis, ladder): &(usize, Ladder)| whole[*axis] > tile[*axis] && ladder.contains(&whole[*axis]);
                (
                    [
                        (self.terms() <= SHORT_SUMS[1] && self.ladders.iter().any(may_be_whole)).then_some(whole),
                        Some(tile),
                    ],
                    split,
                )
            }
            None => (
                [(self.terms() <= SHORT_SUMS[1]).then_some(whole), (self.terms() > SHORT_SUMS[0]).then_some(point)],
                Split::Waves(1),
            ),
        };
        let long = starts.into_iter().flatten().next().and_then(|tile| self.with_long_runs(tile));
        let grown = |tile| self.grow_from(Knobs { tile, form, swapped: false, direct, split, halvings: 0 });
        starts.into_iter().chain([long]).flatten().filter_map(grown).min_by(|x, y| x.seconds.total_cmp(&y.seconds))
    }

    /// The best box on the way to the largest that fits, doubling whichever axis gains most.
    fn grow_from(&self, start: Knobs) -> Option<Priced> {
        let tile = start.tile;
        let mut best = self.with_tile(start, tile);
        let mut current = best.unwrap_or(Priced { knobs: start, seconds: f64::MAX });
        loop {
            let gain = |ladder: &(usize, Ladder)| {
                let grown = self.with_tile(start, self.scaled(current.knobs.tile, ladder, true)?)?;
                let growth = grown.knobs.tile[ladder.0] as f64 / current.knobs.tile[ladder.0] as f64;
                Some(((current.seconds / grown.seconds).ln() / growth.ln().max(0.5), grown))
            };
            let Some((_, grown)) = self.ladders.iter().filter_map(gain).max_by(|x, y| x.0.total_cmp(&y.0)) else {
                return best;
            };
            (current, best) = (grown, Some(best.filter(|best| best.seconds <= grown.seconds).unwrap_or(grown)));
        }
    }

    /// Calls `visit` with each priced neighbour of `knobs`.
    pub fn neighbours(&self, knobs: Knobs, mut visit: impl FnMut(Priced)) {
        let mut offer = |priced: Option<Priced>| priced.into_iter().for_each(&mut visit);
        for own @ (axis, ladder) in &self.ladders {
            let at = ladder.partition_point(|&cut| cut < knobs.tile[*axis]);
            for other in [at.wrapping_sub(2), at.wrapping_sub(1), at + 1, at + 2] {
                let mut tile = knobs.tile;
                let Some(&cut) = ladder.get(other) else { continue };
                tile[*axis] = cut;
                offer(self.with_tile(knobs, tile));
            }
            // One axis grows at the cost of another, to twice its cut or to its whole extent.
            let Some(doubled) = self.scaled(knobs.tile, own, true) else { continue };
            let mut whole = knobs.tile;
            whole[*axis] = ladder[ladder.len() - 1];
            for other in self.ladders.iter().filter(|other| other.0 != *axis) {
                offer(self.scaled(doubled, other, false).and_then(|tile| self.with_tile(knobs, tile)));
                let room = knobs.tile[other.0] * knobs.tile[*axis] / whole[*axis];
                if let Some(&cut) = other.1.iter().rfind(|&&cut| cut <= room).filter(|_| whole != doubled) {
                    let mut tile = whole;
                    tile[other.0] = cut;
                    offer(self.with_tile(knobs, tile));
                }
            }
        }
        offer(self.price(Knobs { swapped: !knobs.swapped, ..knobs }));
        offer(self.price(Knobs { direct: !knobs.direct, ..knobs }));
        offer(self.price(Knobs { halvings: 1 - knobs.halvings, ..knobs }));
        for waves in (0..=MOST_WAVES).filter(|&waves| self.fixed.is_none() && knobs.split != Split::Waves(waves)) {
            offer(self.price(Knobs { split: Split::Waves(waves), ..knobs }));
        }
    }

    /// Moves to the best neighbour, up to `moves` times.
    pub fn climb(&self, mut best: Priced, moves: usize) -> Priced {
        for _ in 0..moves {
            let start = best;
            self.neighbours(start.knobs, |other| best = if other.seconds < best.seconds { other } else { best });
            if best.seconds > WORTHWHILE_SHARE * start.seconds {
                break;
            }
        }
        best
    }

    /// Whether the sum is so much longer than a result's way out that an image for it would only take room.
    pub fn prefers_direct(&self) -> bool {
        const LONG_SUM: usize = 256;
        self.terms() > LONG_SUM
    }

    /// The forms that are worth a search of their own.
    pub fn forms(&self) -> &'static [Form] {
        &FORMS[..if self.problem.math == Math::Half || self.problem.is_copy() { 4 } else { FORMS.len() }]
    }

    /// The patching with its images arranged against bank conflicts, and its time with those counted.
    pub fn settle(&self, knobs: &Knobs) -> Option<(Patching, Features)> {
        let mut patching = Patching::new(self.problem, knobs, self.hardware)?;
        let conflicts = banks::arrange(self.problem, &mut patching, self.hardware);
        let features = Features::new(self.problem, &patching, conflicts, self.hardware);
        Some((patching, features))
    }
}
