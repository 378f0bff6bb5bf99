//! Finds the tilings with the lowest modelled time.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::atom::Math;
use super::cost::Features;
use super::problem::{A, Axis, B, C, COUNT_LIMIT, Problem};
use super::raster;
use super::tiling::{G, K, Knobs, M, N, ROLES, SMALL_EXTENT, Tiling};
use crate::backend::cuda::hardware::Hardware;
use crate::backend::gpu::{Schedule, timing};
use crate::program::Step;

/// A priced tiling.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub knobs: Knobs,
    pub math: Math,
    pub schedule: Schedule,
    /// The columns of tiles in a group of the rasterisation, if there is one.
    pub raster_width: Option<usize>,
    /// What it was priced by.
    #[cfg_attr(not(feature = "files"), allow(dead_code, reason = "only a calibration reads them"))]
    pub features: Arc<Features>,
    pub seconds: f64,
}

impl Choice {
    pub(super) fn problem(&self, step: &Step) -> Problem {
        Problem::new(step, (self.math, &self.schedule), self.knobs.swapped)
    }

    /// The choice for `step`, which may store the parts of the sum that it was made for. Those are wider than a 16-bit
    /// result, and if they leave no room to stage them, they go straight from registers.
    pub fn fitted(self, step: &Step, hardware: &Hardware) -> Option<Choice> {
        let (problem, forms) = (self.problem(step), [self.knobs, Knobs { staged: false, ..self.knobs }]);
        let knobs = forms.into_iter().find(|knobs| Tiling::new(&problem, knobs, hardware).is_some())?;
        Some(Choice { knobs, ..self })
    }
}

/// The limits on rows and columns that searches start from: the usual tiles of matrix products, and narrow ones.
const SEEDS: [[u16; 2]; 8] = [[128, 128], [128, 256], [128, 64], [64, 64], [256, 32], [64, 32], [512, 32], [32, 16]];

/// The limits that a role may have.
const LIMITS: [&[u16]; 4] = [
    &[1, 2, 4, 8, 16, 32],
    &[16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024],
    &[8, 16, 32, 48, 64, 96, 128, 192, 256],
    &[8, 16, 32, 48, 64, 96, 128, 256],
];

/// The leads that a role may have. The last gives the role's first tensor all the say.
const LEADS: [u16; 7] = [1, 4, 8, 16, 32, 64, WHOLE_LEAD];
const WHOLE_LEAD: u16 = 512;

/// A seed's runs are a sector of the cache along a contiguous batch, a line along the sum, and half a line elsewhere.
const SECTOR_BYTES: u16 = timing::SECTOR as u16;
const LINE_BYTES: u16 = timing::LINE as u16;

/// Seeds stage the 16-bit results of sums up to this long, beside which the stores matter. For longer sums the search
/// tries staging at its end.
const LONGEST_STAGED_SEED: usize = 1024;

/// Products that take this long may cut their long axes evenly, and so many of their best starts try that.
const LEAST_EVEN_SECONDS: f64 = 30e-6;
const EVEN_STARTS: usize = 2;

struct Climb<'a> {
    problems: [Problem; 2],
    hardware: &'a Hardware,
    found: Vec<Choice>,
}

/// Prices one set of choices. `None` if they do not fit the card.
fn price(problem: &Problem, knobs: Knobs, hardware: &Hardware) -> Option<Choice> {
    let (tiling, split_k) = (Tiling::new(problem, &knobs, hardware)?, problem.schedule.parts());
    if tiling.count(problem, true).max(tiling.count(problem, false).saturating_mul(split_k)) >= COUNT_LIMIT {
        return None;
    }
    let raster = raster::raster(problem, &tiling, hardware, split_k);
    let features = Arc::new(Features::new(problem, &tiling, hardware, split_k, raster.as_ref()));
    let seconds = hardware.weights.seconds(&features, hardware.clock);
    let (math, schedule) = (problem.pairs.map_or(problem.math, |_| Math::Bytes), problem.schedule.clone());
    Some(Choice { knobs, math, schedule, raster_width: raster.map(|raster| raster.width), features, seconds })
}

impl Climb<'_> {
    fn visit(&mut self, knobs: Knobs) -> Option<Choice> {
        let choice = price(&self.problems[usize::from(knobs.swapped)], knobs, self.hardware)?;
        self.found.push(choice.clone());
        Some(choice)
    }

    /// Tries each value of one knob, and keeps the best.
    fn turn<T>(&mut self, best: &mut Choice, values: impl IntoIterator<Item = T>, set: impl Fn(&mut Knobs, T)) {
        let start = best.knobs;
        for value in values {
            let mut knobs = start;
            set(&mut knobs, value);
            // A larger box may fit only in a shorter ring.
            let rings = (2..=knobs.stages).rev().map(|stages| Knobs { stages, ..knobs });
            let choice = rings.take_while(|&knobs| knobs != start).find_map(|knobs| self.visit(knobs));
            if let Some(choice) = choice.filter(|choice| choice.seconds < best.seconds) {
                *best = choice;
            }
        }
    }

    /// Turns each knob in turn.
    fn refine(&mut self, best: &mut Choice) {
        for role in [M, N, K, G] {
            let problem = &self.problems[usize::from(best.knobs.swapped)];
            let size = problem.size(ROLES[role]);
            if role != K && problem.axes.iter().filter(|axis| axis.role == ROLES[role]).count() > 1 {
                let limit = best.knobs.limits[role];
                let leads = LEADS.into_iter().filter(|&lead| lead < limit || lead == WHOLE_LEAD);
                self.turn(best, leads, |knobs, lead| knobs.leads[role] = lead);
            }
            let limits =
                LIMITS[role].iter().enumerate().take_while(|&(at, _)| at == 0 || size > LIMITS[role][at - 1].into());
            self.turn(best, limits, |knobs, (_, &limit)| knobs.limits[role] = limit);
        }
        let forms = [4, 8, 12, 16].into_iter().flat_map(|warps| [(warps, false), (warps, true)]);
        self.turn(best, forms, |knobs, form| (knobs.warps, knobs.staged) = form);
        self.turn(best, 2..=5, |knobs, stages| knobs.stages = stages);
        self.turn(best, [false, true], |knobs, resident_steps| knobs.resident_steps = resident_steps);
        self.turn(best, [false, true], |knobs, defers| knobs.defers = defers);
        self.turn(best, [false, true], |knobs, tma| knobs.tma = tma);
    }

    /// Tries staged results with shallower steps. Deep steps fill shared memory, so no single knob leads there.
    fn make_room_to_stage(&mut self, best: &mut Choice) {
        if best.knobs.warpgroup && !best.knobs.staged && best.schedule.parts() == 1 {
            let deepest = best.knobs.limits[K];
            let shallower = LIMITS[K].iter().filter(|&&depth| depth < deepest);
            self.turn(best, shallower, |knobs, &depth| (knobs.staged, knobs.limits[K]) = (true, depth));
        }
    }

    /// Tries equal pieces of long axes, if the product is long enough to repay a kernel that few other shapes share.
    fn cut_evenly(&mut self, start: &Choice) {
        let is_long = |axis: &Axis| axis.role != ROLES[K] && axis.extent > SMALL_EXTENT;
        if start.seconds >= LEAST_EVEN_SECONDS
            && self.problems[0].axes.iter().any(is_long)
            && let Some(mut best) = self.visit(Knobs { even: true, ..start.knobs })
        {
            self.refine(&mut best);
        }
    }

    /// The best start for one orientation, kind of instruction and way to fetch.
    fn seed(&mut self, swapped: bool, warpgroup: bool, realigns: bool) -> Option<Choice> {
        let problem = &self.problems[usize::from(swapped)];
        let size = problem.tensors[A].staged.size().max(problem.tensors[B].staged.size()) as u16;
        let batched =
            [A, B, C].into_iter().filter_map(|t| problem.unit_axis(t)).any(|a| problem.axes[a].role == ROLES[G]);
        let batched = batched && problem.pairs.is_none();
        let staged = problem.tensors[C].dtype.size() == 2 && problem.size(ROLES[K]) <= LONGEST_STAGED_SEED;
        let (mut best, math): (Option<Choice>, _) = (None, problem.math);
        for [rows, columns] in SEEDS {
            let limits = [
                if batched { SECTOR_BYTES / size } else { 1 },
                rows,
                columns,
                if math == Math::Bf16x3 { 32 } else { (LINE_BYTES / size).max(16) },
            ];
            let is_wide = math == Math::Bf16x3 || columns * size >= 2 * LINE_BYTES;
            let warps = if rows >= 256 || (rows >= 128 && is_wide) { 8 } else { 4 };
            let leads = [WHOLE_LEAD, LINE_BYTES / 2 / size, LINE_BYTES / 2 / size, LINE_BYTES / 2 / size];
            let knobs = Knobs {
                swapped,
                warpgroup,
                limits,
                leads,
                warps,
                stages: 3,
                staged,
                resident_steps: true,
                defers: warpgroup,
                tma: true,
                realigns,
                even: false,
            };
            let lean = Knobs {
                stages: 2,
                staged: false,
                resident_steps: false,
                limits: [limits[G].min(4), rows, columns, 16],
                ..knobs
            };
            let choice =
                [knobs, Knobs { resident_steps: false, ..knobs }, lean].into_iter().find_map(|knobs| self.visit(knobs));
            best = best.into_iter().chain(choice).min_by(|x, y| x.seconds.total_cmp(&y.seconds));
        }
        best
    }
}

/// The best `count` tilings for the schedule that a local search finds, best first.
pub(crate) fn search(
    step: &Step,
    (math, schedule): (Math, &Schedule),
    hardware: &Hardware,
    count: usize,
) -> Vec<Choice> {
    let problems = [false, true].map(|swapped| Problem::new(step, (math, schedule), swapped));
    let mut search = Climb { problems, hardware, found: Vec::new() };
    let kinds: &[bool] =
        if matches!(math, Math::Half | Math::Bytes) && hardware.arch == 90 { &[false, true] } else { &[false] };
    let misaligned = [A, B].into_iter().any(|tensor| search.problems[0].misaligned_rows(tensor).is_some());
    let ways: &[bool] = if misaligned && hardware.arch >= 80 { &[false, true] } else { &[false] };
    let mut starts = Vec::new();
    for (&warpgroup, swapped) in kinds.iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        for &realigns in ways {
            if let Some(mut best) = search.seed(swapped, warpgroup, realigns) {
                search.refine(&mut best);
                starts.push(best);
            }
        }
    }
    if let Some(best) = starts.iter_mut().min_by(|x, y| x.seconds.total_cmp(&y.seconds)) {
        search.refine(best);
        search.make_room_to_stage(best);
    }
    starts.sort_by(|x, y| x.seconds.total_cmp(&y.seconds));
    starts.iter().take(EVEN_STARTS).for_each(|start| search.cut_evenly(start));
    search.found.sort_by(|x, y| x.seconds.total_cmp(&y.seconds));
    let mut seen = FxHashSet::default();
    let is_new = |choice: &&Choice| {
        let swapped = choice.knobs.swapped;
        seen.insert((swapped, Tiling::new(&search.problems[usize::from(swapped)], &choice.knobs, hardware)))
    };
    search.found.iter().filter(is_new).take(count).cloned().collect()
}
