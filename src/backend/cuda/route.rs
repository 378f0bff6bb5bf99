//! From a quote to kernels: the search for the fastest specialised ones that give the quote's bits.

use super::gemm::Gemm;
use super::hardware::{Hardware, LAUNCH_SECONDS};
use super::operation::{KernelLaunch, Operation};
use super::pack::{self, Packed};
use super::quote::{self, BF16X3_FAMILY, Copies, Engine, LIBRARY_FAMILY, PATCH_FAMILY, Quote, Quotes, TENSOR_FAMILY};
use super::realign;
use super::tile::bf16x3::{Bf16x3, Gate};
use super::tile::{self, Math};
use crate::backend::gpu::generic::number_places;
use crate::backend::gpu::{self, Limits, Schedule};
use crate::cache::Cache;
use crate::program::{Estimate, Group, Place, Step};

#[derive(Clone, Debug)]
pub(crate) enum Part {
    /// Launches that are built already.
    Kernels(Vec<KernelLaunch>),
    Tile(Box<Step>, tile::Choice, Option<Gate>),
    Patch(Box<tile::patch::Choice>),
    Library(Gemm),
}

/// One way to run a group.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub estimate: Estimate,
    pub parts: Vec<Part>,
}

/// What a quote may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub workspace: usize,
    pub library: bool,
}

impl Allowance {
    /// The quote with the lowest rank that it covers; failing that, the one with the least workspace.
    fn cheapest(self, quotes: Quotes, rank: impl Fn(&Quote) -> f64) -> Option<Quote> {
        let excess = |quote: &Quote| quote.estimate.workspace.saturating_sub(self.workspace);
        quotes.into_iter().min_by(|x, y| excess(x).cmp(&excess(y)).then_with(|| rank(x).total_cmp(&rank(y))))
    }
}

/// The reviews that are kept, so that compiling a plan does not repeat those of planning it.
const KEPT_REVIEWS: usize = 256;

/// A copy whose bytes take this long may run on the patch kernel.
const LEAST_PATCHED_SECONDS: f64 = 4e-6;
/// On an H200 portable kernels lost this many times as much to a plain copy as their models said.
const PORTABLE_COPY_HOPE: f64 = 2.0;

/// What a copy or a merge with this modelled time adds to a product. On an H200 it took somewhat longer than that, but the
/// kernel before it hid its launch.
pub(super) fn beside(seconds: f64) -> f64 {
    const FACTOR: f64 = 1.14;
    const HIDDEN_SECONDS: f64 = 3.2e-6;
    (FACTOR * seconds - HIDDEN_SECONDS).max(0.0)
}

/// The cost model. It needs no card.
pub(crate) struct Model {
    pub hardware: Hardware,
    pub limits: Limits,
    /// Those without the library, and those with it.
    reviews: [Cache<Group, Option<Quotes>>; 2],
}

/// A schedule for the product of `packed`. One along a single axis may be from other copies, which merged other kept
/// axes.
fn renumbered(schedule: &Schedule, packed: &Packed) -> Schedule {
    let mut schedule = schedule.clone();
    if let [only] = &mut schedule.spans[..] {
        only.axis = packed.product.kept;
    }
    schedule
}

impl Model {
    pub fn new(hardware: Hardware) -> Model {
        let limits = Limits {
            workgroup_memory: hardware.shared_bytes,
            multiprocessor_memory: hardware.shared_bytes + 1024,
            threads: 1024,
            subgroup: Some(32),
            matrices: None,
            multiprocessors: hardware.multiprocessors,
            bandwidth: hardware.bandwidth,
            flops_32: 2.0 * hardware.single_rate() * hardware.cycles(),
            flops_64: hardware.cycles() * if hardware.fast_f64 { hardware.single_rate() } else { 4.0 },
            launch_seconds: 1.5 * LAUNCH_SECONDS,
            wide_indices: true,
            buffers: 64,
            narrow_stores: true,
            has_watchdog: false,
            patch_cost: 0.0,
        };
        Model { hardware, limits, reviews: [(); 2].map(|()| Cache::new(KEPT_REVIEWS)) }
    }

    /// The quotes of a group that deserves a review, after it. A profile's corrections are for rough prices, and not
    /// for these.
    pub fn reviewed(&self, group: &Group, library: bool) -> Option<Quotes> {
        let step = self.doubtful(group)?;
        let aligned = step.as_aligned().map(Group::single);
        let (group, reviews) = (aligned.as_ref().unwrap_or(group), &self.reviews[usize::from(library)]);
        let quotes = reviews.get(group).unwrap_or_else(|| {
            let rough = quote::quotes(group, library, &self.hardware, &self.limits);
            let first = self.best_rough(group, rough.clone(), Allowance { workspace: usize::MAX, library });
            let quotes = first.and_then(|first| self.review(&group.steps[0], &first, rough, library));
            reviews.insert(group.clone(), quotes.clone(), 1);
            quotes
        })?;
        Some(quotes.into_iter().filter_map(|quote| realign::with_room(step, quote, &self.hardware)).collect())
    }

    /// The quote with the lowest price that the allowance covers; failing that, the one with the least workspace. A
    /// plan finds a quote again from that quote's own workspace.
    pub fn quote(&self, group: &Group, allowance: Allowance) -> Option<Quote> {
        match self.reviewed(group, allowance.library) {
            Some(quotes) => allowance.cheapest(quotes, |quote| quote.estimate.seconds),
            None => self.rough_quote(group, allowance),
        }
    }

    /// The estimate of that quote, at the rough price. Orders are compared by these, and a reviewed price is on another
    /// scale than those of the steps beside it.
    pub fn estimate(&self, group: &Group, allowance: Allowance) -> Option<Estimate> {
        let rough = self.rough_quote(group, allowance)?.estimate;
        let reviewed = self.doubtful(group).and_then(|_| self.quote(group, allowance));
        Some(reviewed.map_or(rough, |quote| Estimate { seconds: rough.seconds, ..quote.estimate }))
    }

    /// The best quote with no review, which is quick enough to compare orders and layouts.
    pub fn rough_quote(&self, group: &Group, allowance: Allowance) -> Option<Quote> {
        self.best_rough(group, quote::quotes(group, allowance.library, &self.hardware, &self.limits), allowance)
    }

    fn best_rough(&self, group: &Group, quotes: Quotes, allowance: Allowance) -> Option<Quote> {
        allowance.cheapest(quotes, |quote| super::correction::rank(group, &quote.estimate, &self.hardware))
    }

    /// The best route for a quote.
    pub fn route(&self, group: &Group, quote: &Quote) -> Option<Route> {
        self.routes(group, quote, 1).into_iter().next()
    }

    /// Routes that give the bits of `quote` within its workspace, the best first: up to `breadth` for each family or
    /// each choice of copies.
    pub fn routes(&self, group: &Group, quote: &Quote, breadth: usize) -> Vec<Route> {
        let mut routes = self.own_routes(group, quote, breadth);
        if let Engine::Tensor { copies, optional, math: Math::Half, schedule } = &quote.engine {
            let masks = &[*copies, *optional][..1 + usize::from(copies != optional)];
            let rival = routes.first().and_then(|best| self.rival(group, (masks, schedule), best));
            routes.splice(..0, rival.filter(|route| route.estimate.workspace <= quote.estimate.workspace));
        }
        routes
    }

    /// Those of them that are in the quote's own family.
    pub fn own_routes(&self, group: &Group, quote: &Quote, breadth: usize) -> Vec<Route> {
        let step = &group.steps[0];
        if let Some(moved) = realign::stand_ins(step, quote, &self.hardware) {
            let inner = Quote { estimate: Estimate { workspace: moved.bytes, ..quote.estimate }, ..quote.clone() };
            let between_copies = |route: Route| {
                let estimate = Estimate { workspace: quote.estimate.workspace, ..route.estimate };
                self.around(&moved, estimate, route.parts, None)
            };
            let routes = self.own_routes(&Group::single(moved.product.clone()), &inner, breadth);
            return routes.into_iter().filter_map(between_copies).collect();
        }
        let mut routes: Vec<Route> = match &quote.engine {
            Engine::Portable(schedule) => self.portable(group, schedule, breadth, |_| true),
            Engine::Sweep(plan) => {
                let route = |launches| Route { estimate: quote.estimate, parts: vec![Part::Kernels(launches)] };
                plan.launches().map(route).into_iter().collect()
            }
            &Engine::Library { copies, workspace } => self.library(step, copies, workspace).into_iter().collect(),
            Engine::Patch { copies, schedule, .. } => {
                self.patches(step, *copies, schedule, breadth).unwrap_or_default()
            }
            Engine::Tensor { copies, optional, math, schedule } => {
                let allowed = |other: &Copies| {
                    (0..3).all(|t| optional[t] || !other[t]) && (optional != copies || other == copies)
                };
                let routes = |copies| self.tensor(step, copies, (*math, schedule), breadth).unwrap_or_default();
                pack::all_copies().filter(allowed).flat_map(routes).collect()
            }
        };
        routes.retain(|route| route.estimate.workspace <= quote.estimate.workspace);
        routes.sort_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        routes
    }

    /// The portable kernels for `group` whose families are `allowed`. A copy may get the patch kernel first.
    fn portable(
        &self,
        group: &Group,
        schedule: &Schedule,
        breadth: usize,
        allowed: impl Fn(&str) -> bool,
    ) -> Vec<Route> {
        // The group's own tensors may lie in the workspace, so its kernels see them all as arguments.
        let (given, mut group) = (group, group.clone());
        let places = number_places(group.steps.iter_mut().flat_map(Step::accesses_mut));
        let place = |place: Place| if let Place::Argument(number) = place { places[number] } else { place };
        let launch = |launch: gpu::Launch| KernelLaunch::of_tree(launch, place);
        let mut candidates = gpu::candidates(&group, schedule, &self.limits, breadth);
        candidates.retain(|candidate| allowed(candidate.family));
        candidates.truncate(if breadth == 1 { 1 } else { usize::MAX });
        let route = |candidate: gpu::Candidate<'_>| Route {
            estimate: candidate.estimate(),
            parts: vec![Part::Kernels(candidate.recipe().launches.into_iter().map(launch).collect())],
        };
        let mut routes: Vec<Route> = candidates.into_iter().map(route).collect();
        if let ([copy], Some(best)) = (&given.steps[..], routes.first()) {
            routes.splice(..0, self.patched_copy(copy, best.estimate));
        }
        routes
    }

    /// A route for a large copy on the patch kernel, if that beats the `portable` one.
    fn patched_copy(&self, step: &Step, portable: Estimate) -> Option<Route> {
        let least = step.bytes() / self.hardware.bandwidth;
        if step.inputs.len() != 1 || least < LEAST_PATCHED_SECONDS {
            return None;
        }
        let tile::patch::Choice { launch, seconds, .. } =
            tile::patch::choices(step, step, &Schedule::sequential(step), &self.hardware, 1).pop()?;
        let loss = portable.seconds - least - self.limits.launch_seconds;
        let estimate = Estimate { family: PATCH_FAMILY, seconds: seconds.min(portable.seconds), workspace: 0 };
        (seconds - portable.seconds < (PORTABLE_COPY_HOPE - 1.0) * loss)
            .then(|| Route { estimate, parts: vec![Part::Kernels(vec![launch])] })
    }

    pub fn library(&self, step: &Step, copies: Copies, workspace: usize) -> Option<Route> {
        let packed = pack::pack(step, copies)?;
        let gemm = Gemm { workspace, workspace_offset: packed.bytes, ..Gemm::new(&packed.product, &self.hardware)? };
        let seconds = gemm.seconds(&packed.product, &self.hardware);
        let estimate = Estimate { family: LIBRARY_FAMILY, seconds, workspace: packed.bytes + workspace };
        self.around(&packed, estimate, [Part::Library(gemm)], None)
    }

    fn tensor(
        &self,
        step: &Step,
        copies: Copies,
        (math, schedule): (Math, &Schedule),
        breadth: usize,
    ) -> Option<Vec<Route>> {
        let packed = pack::pack_for(step, copies, math)?;
        let own = if math == Math::Bytes { math } else { tile::math(&packed.product, &self.hardware)? };
        let schedule = renumbered(schedule, &packed);
        Some(if math == Math::Bf16x3 {
            let planes = Bf16x3::new(&packed.product, packed.bytes, &self.hardware)?;
            let choices = tile::search(&planes.product(&packed.product), (math, &schedule), &self.hardware, breadth);
            choices.into_iter().filter_map(|choice| self.planar(&packed, &planes, choice)).collect()
        } else {
            let choices =
                (own == math).then(|| tile::search(&packed.product, (math, &schedule), &self.hardware, breadth))?;
            choices.into_iter().filter_map(|choice| self.tiled(&packed, choice)).collect()
        })
    }

    pub fn patches(&self, step: &Step, copies: Copies, schedule: &Schedule, breadth: usize) -> Option<Vec<Route>> {
        let packed = pack::pack(step, copies)?;
        let schedule = &renumbered(schedule, &packed);
        let (stored, total, workspace) = pack::split(&packed.product, schedule.parts(), packed.bytes)?;
        let route = |choice: tile::patch::Choice| {
            let estimate = Estimate { family: PATCH_FAMILY, seconds: choice.seconds, workspace };
            self.around(&packed, estimate, [Part::Patch(Box::new(choice))], total.clone())
        };
        let choices = tile::patch::choices(&packed.product, &stored, schedule, &self.hardware, breadth);
        choices.into_iter().map(route).collect()
    }

    pub fn tiled(&self, packed: &Packed, choice: tile::Choice) -> Option<Route> {
        let (product, total, workspace) = pack::split(&packed.product, choice.schedule.parts(), packed.bytes)?;
        let estimate = Estimate { family: TENSOR_FAMILY, seconds: choice.seconds, workspace };
        let choice = choice.fitted(&product, &self.hardware)?;
        self.around(packed, estimate, [Part::Tile(Box::new(product), choice, None)], total)
    }

    /// The route that multiplies `planes` by `choice`, or the inputs themselves if three bf16 cannot stand for them.
    pub fn planar(&self, packed: &Packed, planes: &Bf16x3, choice: tile::Choice) -> Option<Route> {
        let (product, total, workspace) = pack::split(&packed.product, choice.schedule.parts(), planes.end)?;
        let gate = |fallback| Some(Gate { flags: planes.flags, fallback });
        let fallback = tile::search(&packed.product, (Math::Double, &choice.schedule), &self.hardware, 1).pop()?;
        let fallback = Part::Tile(Box::new(product.clone()), fallback.fitted(&product, &self.hardware)?, gate(true));
        let estimate =
            Estimate { family: BF16X3_FAMILY, seconds: planes.seconds + choice.seconds + LAUNCH_SECONDS, workspace };
        let product = planes.product(&product);
        let choice = choice.fitted(&product, &self.hardware)?;
        let parts =
            [Part::Kernels(planes.launches.to_vec()), Part::Tile(Box::new(product), choice, gate(false)), fallback];
        self.around(packed, estimate, parts, total)
    }

    /// The route that runs `core`, and then `total`, between the copies of `packed`.
    pub fn around(
        &self,
        packed: &Packed,
        mut estimate: Estimate,
        core: impl IntoIterator<Item = Part>,
        total: Option<Step>,
    ) -> Option<Route> {
        let mut parts = Vec::new();
        for step in packed.before.iter().cloned().chain(total).chain(packed.after.clone()) {
            let (schedule, is_merge) = (Schedule::of_merge(&step), step.kept < step.extents.len());
            // A merge stays with the reduce family, since the others would have a kernel for each number of parts.
            let routes = self.portable(&Group::single(step), &schedule, 1, |family| !is_merge || family == "reduce");
            let route = routes.into_iter().next()?;
            estimate.seconds += beside(route.estimate.seconds);
            parts.extend(route.parts);
        }
        parts.splice(packed.before.len()..packed.before.len(), core);
        Some(Route { estimate, parts })
    }

    /// Builds the kernels of a route that this model made.
    pub fn operations(&self, route: &Route) -> Option<Vec<Operation>> {
        let mut operations = Vec::new();
        for part in &route.parts {
            match part {
                Part::Kernels(launches) => operations.extend(launches.iter().cloned().map(Operation::Kernel)),
                Part::Patch(choice) => operations.push(Operation::Kernel(choice.launch.clone())),
                Part::Library(gemm) => operations.push(Operation::Library(Box::new(gemm.clone()))),
                Part::Tile(step, choice, gate) => {
                    operations.push(Operation::Kernel(tile::launch(step, choice, *gate, &self.hardware)?));
                }
            }
        }
        Some(operations)
    }
}
