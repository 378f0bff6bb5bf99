//! Chooses the axis of the vectors, their width, and whether threads share a panel.
//!
//! A full plan takes microseconds to make, and a lower bound on its cost far less. So candidates are tried in the order
//! of their bounds, until none can beat the best.

use smallvec::SmallVec;

use super::catalogue::{self, KernelSet};
use super::cost::Outline;
use super::microkernel::VectorAxis;
use super::plan::{A, B, BATCH, C, OWNERS, Plan, accesses, lane_bundle, nearest};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tiling::{BlockShape, Cut, Tiling, leading_run};
use crate::program::{Role, Step, pace};
use crate::types::DType;

/// A candidate that could save no more than these few nanoseconds is not tried.
const NEGLIGIBLE_CYCLES: f64 = 30.0;
/// A run of fewer vectors than this, with a ragged end, wastes enough lanes that packing runs end to end is tried too.
const SHORT_RUN_VECTORS: usize = 8;

/// A family of plans, before their blocks are chosen.
struct Candidate {
    along: VectorAxis,
    set: &'static KernelSet,
    /// The input that is `A`.
    first: usize,
    /// The tensor whose order the vectors' bundle takes.
    leader: usize,
    least_cycles: f64,
}

/// A product and what all its candidates share.
struct PlanSpace<'a> {
    isa: Isa,
    step: &'a Step,
    /// The dtype of the micro-kernel.
    work: DType,
    /// By role, in blocks of one element.
    bundles: [Tiling; 4],
}

/// The cheapest plan, if the step is a sum of products.
pub(in crate::backend::cpu) fn cheapest(isa: Isa, step: &Step) -> Option<Plan> {
    cheapest_with(isa, step, None)
}

/// The same, by these kernels alone if they are given.
pub(super) fn cheapest_with(isa: Isa, step: &Step, only: Option<&'static KernelSet>) -> Option<Plan> {
    let space = PlanSpace::new(isa, step)?;
    let mut candidates = space.candidates(only);
    candidates.sort_by(|a, b| a.least_cycles.total_cmp(&b.least_cycles));
    let mut best: Option<Plan> = None;
    for candidate in &candidates {
        if best.as_ref().is_some_and(|best| best.cost.cycles <= candidate.least_cycles + NEGLIGIBLE_CYCLES) {
            break;
        }
        space.plans(candidate, &mut |plan| {
            if best.as_ref().is_none_or(|best| plan.cost.cycles < best.cost.cycles) {
                best = Some(plan.clone());
            }
        });
    }
    best
}

/// Offers every plan.
#[cfg(test)]
pub(in crate::backend::cpu) fn all(isa: Isa, step: &Step, offer: &mut dyn FnMut(&Plan)) {
    let Some(space) = PlanSpace::new(isa, step) else { return };
    for candidate in &space.candidates(None) {
        space.plans(candidate, offer);
    }
}

impl PlanSpace<'_> {
    fn new(isa: Isa, step: &Step) -> Option<PlanSpace<'_>> {
        let product = step.as_product().filter(|product| product.is_sum_of_products())?;
        // Kernels exist for 32 and 64 bits. Narrower integers wrap alike when cut at the end. Bools count their terms in
        // f32, whose kernels are the fastest: a count may round, but never to zero.
        let work = match step.compute {
            DType::Bool => DType::F32,
            narrow if narrow.size() < 4 => DType::U32,
            other => other,
        };
        let mut bundles: [Tiling; 4] = Default::default();
        // An axis that neither input has repeats the same product. As rows or columns it lets tiles reuse their loads.
        let shorter = if product.size(Role::Left) <= product.size(Role::Right) { Role::Left } else { Role::Right };
        for (axis, &extent) in step.extents.iter().enumerate().rev() {
            let is_broadcast = axis < step.kept && step.inputs.iter().all(|input| input.access.strides[axis] == 0);
            let role = if is_broadcast { shorter } else { step.role(axis) };
            bundles[role as usize].cuts.push(Cut { axis, extent, block: 1 });
        }
        Some(PlanSpace { isa, step, work, bundles })
    }

    /// The batch, the rows, the columns and the terms, if input `first` is `A`.
    fn tilings(&self, first: usize) -> [&Tiling; 4] {
        let [batch, left, right, terms] = &self.bundles;
        if first == 0 { [batch, left, right, terms] } else { [batch, right, left, terms] }
    }

    fn candidates(&self, only: Option<&'static KernelSet>) -> SmallVec<[Candidate; 12]> {
        use VectorAxis::{Batch, Columns, Terms};
        let (step, mut candidates) = (self.step, SmallVec::new());
        let sets = only.map_or_else(|| catalogue::sets(self.isa, self.work), |set| smallvec::smallvec![set]);
        let outline = Outline::new(step);
        let larger = usize::from(self.bundles[2].total() > self.bundles[1].total());
        for (along, first) in [(Columns, 0), (Columns, 1), (Terms, larger), (Batch, larger)] {
            let (bundle, tilings) = (lane_bundle(along), self.tilings(first));
            let (lanes, tensors) = (tilings[bundle], accesses(step, [first, 1 - first]));
            if lanes.cuts.is_empty() || sets[0].stacks[along as usize].is_empty() {
                continue;
            }
            // Any tensor that is contiguous along the bundle may set its order.
            let holders = if along == Terms { [A, B, C] } else { [C, B, A] };
            let holders = holders.into_iter().filter(|tensor| bundle == BATCH || OWNERS[bundle].contains(tensor));
            let mut leaders: SmallVec<[(usize, BlockShape); 3]> = SmallVec::new();
            let whole = || lanes.cuts.iter().map(|cut| (cut.axis, cut.extent)).collect::<BlockShape>();
            for tensor in holders.clone().filter(|&tensor| nearest(lanes, tensors[tensor]) == 1) {
                let mut sorted = whole();
                sorted.sort_by_key(|&(axis, _)| pace(tensors[tensor].strides[axis]));
                if leaders.iter().all(|(_, other)| other[0] != sorted[0]) {
                    leaders.push((tensor, sorted));
                }
            }
            if leaders.is_empty() {
                leaders.extend(holders.clone().max_by_key(|&t| step.elements(tensors[t])).map(|t| (t, whole())));
            }
            for (leader, sorted) in &leaders {
                let runs = tensors.iter().map(|access| leading_run(sorted, access)).filter(|&run| run > 1);
                let run = runs.min().unwrap_or(lanes.total());
                let is_transposed = |&tensor: &usize| (2..usize::MAX).contains(&nearest(lanes, tensors[tensor]));
                let transposed = holders
                    .clone()
                    .filter(is_transposed)
                    .map(|tensor| step.elements(tensors[tensor]) as f64 * tensors[tensor].dtype.size() as f64);
                let (totals, transposed) = (tilings.map(Tiling::total), transposed.sum());
                // Narrower vectors are only tried for runs that the wider ones cover badly.
                for &set in &sets {
                    let width = set.bytes / self.work.size();
                    if along == Columns || lanes.total() >= width {
                        let least_cycles = outline.least_cycles((set, along, self.work), totals, transposed);
                        candidates.push(Candidate { along, set, first, leader: *leader, least_cycles });
                    }
                    if run.is_multiple_of(width) || run >= 2 * width {
                        break;
                    }
                }
            }
        }
        candidates
    }

    /// Offers the one to three plans of a candidate.
    fn plans(&self, candidate: &Candidate, offer: &mut dyn FnMut(&Plan)) {
        let (&PlanSpace { isa, step, .. }, &Candidate { along, set, first, leader, .. }) = (self, candidate);
        let mut plan = Plan::new((set, along, self.work), [first, 1 - first], self.tilings(first));
        if plan.may_share(step) {
            let mut shared = Plan { shares: true, ..plan.clone() };
            shared.cut(step, leader);
            let shapes = shared.shapes();
            shared.choose_packing(step, &shapes);
            shared.complete(isa, step, &shapes);
            offer(&shared);
        }
        plan.cut(step, leader);
        let shapes = plan.shapes();
        plan.choose_packing(step, &shapes);
        let (run, width) = (plan.run(step, &shapes), plan.lanes());
        let is_short = run < SHORT_RUN_VECTORS * width && run < plan.tilings[lane_bundle(along)].volume();
        if is_short && !run.is_multiple_of(width) {
            let mut dense = plan.clone();
            dense.pack_short_runs(step, &shapes);
            dense.complete(isa, step, &shapes);
            offer(&dense);
        }
        plan.complete(isa, step, &shapes);
        offer(&plan);
    }
}
