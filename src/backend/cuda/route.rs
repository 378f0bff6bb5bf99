//! From a quote to kernels: the search for the fastest specialised ones that give the quote's bits.

use super::gemm::Gemm;
use super::hardware::{Hardware, LAUNCH_SECONDS};
use super::operation::{KernelLaunch, Operation};
use super::pack::{self, Packed};
use super::quote::{self, BF16X3_FAMILY, Copies, Engine, LIBRARY_FAMILY, Quote, TENSOR_FAMILY};
use super::tile::bf16x3::{Bf16x3, Gate};
use super::tile::{self, Math};
use crate::backend::gpu::generic::number_places;
use crate::backend::gpu::{self, Limits, Schedule};
use crate::program::{Estimate, Group, Place, Step};

#[derive(Clone, Debug)]
pub(crate) enum Part {
    /// Launches that are built already.
    Kernels(Vec<KernelLaunch>),
    Tile(Box<Step>, tile::Choice, Option<Gate>),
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

/// The cost model. It needs no card.
pub(crate) struct Model {
    pub hardware: Hardware,
    pub limits: Limits,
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
            caps_registers: true,
            patch_cost: 0.0,
        };
        Model { hardware, limits }
    }

    /// The quote with the lowest price that the allowance covers; failing that, the one with the least workspace. A plan
    /// finds a quote again from that quote's own workspace.
    pub fn quote(&self, group: &Group, allowance: Allowance) -> Option<Quote> {
        let excess = |quote: &Quote| quote.estimate.workspace.saturating_sub(allowance.workspace);
        let quotes = quote::quotes(group, allowance.library, &self.hardware, &self.limits).into_iter();
        let rank = |quote: &Quote| super::correction::rank(group, &quote.estimate, &self.hardware);
        quotes.min_by(|x, y| excess(x).cmp(&excess(y)).then_with(|| rank(x).total_cmp(&rank(y))))
    }

    /// The best route for a quote.
    pub fn route(&self, group: &Group, quote: &Quote) -> Option<Route> {
        self.routes(group, quote, 1).into_iter().next()
    }

    /// Routes that give the bits of `quote` within its workspace, the best first: up to `breadth` for each family or each
    /// choice of copies.
    pub fn routes(&self, group: &Group, quote: &Quote, breadth: usize) -> Vec<Route> {
        let step = &group.steps[0];
        let mut routes: Vec<Route> = match &quote.engine {
            Engine::Portable(schedule) => self.portable(group, schedule, breadth, |_| true),
            Engine::Sweep(plan) => {
                let route = |launches| Route { estimate: quote.estimate, parts: vec![Part::Kernels(launches)] };
                plan.launches().map(route).into_iter().collect()
            }
            &Engine::Library { copies, workspace } => self.library(step, copies, workspace).into_iter().collect(),
            Engine::Tensor { copies, optional, math, schedule } => {
                let masks = (0..8).map(|mask| [mask & 1 != 0, mask & 2 != 0, mask & 4 != 0]);
                let allowed = |other: &Copies| {
                    (0..3).all(|t| optional[t] || !other[t]) && (optional != copies || other == copies)
                };
                let routes = |copies| self.tensor(step, copies, (*math, schedule), breadth).unwrap_or_default();
                masks.filter(allowed).flat_map(routes).collect()
            }
        };
        routes.retain(|route| route.estimate.workspace <= quote.estimate.workspace);
        routes.sort_by(|x, y| x.estimate.seconds.total_cmp(&y.estimate.seconds));
        routes
    }

    /// The portable kernels for `group` whose families are `allowed`.
    fn portable(
        &self,
        group: &Group,
        schedule: &Schedule,
        breadth: usize,
        allowed: impl Fn(&str) -> bool,
    ) -> Vec<Route> {
        // The group's own tensors may lie in the workspace, so its kernels see them all as arguments.
        let mut group = group.clone();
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
        candidates.into_iter().map(route).collect()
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
        let mut schedule = schedule.clone();
        if let [only] = &mut schedule.spans[..] {
            // Other copies may have merged other kept axes.
            only.axis = packed.product.kept;
        }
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
    fn around(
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
            let route =
                self.portable(&Group::single(step), &schedule, 1, |family| !is_merge || family == "reduce").pop()?;
            estimate.seconds += route.estimate.seconds;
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
                Part::Library(gemm) => operations.push(Operation::Library(Box::new(gemm.clone()))),
                Part::Tile(step, choice, gate) => {
                    operations.push(Operation::Kernel(tile::launch(step, choice, *gate, &self.hardware)?));
                }
            }
        }
        Some(operations)
    }
}
