//! Finds the cheapest family for a single step, and remembers it.
//!
//! Lowering asks for the same step again and again: in each layout of its neighbours, in the finished program, and to
//! compile it. The answer depends on the step alone, so remembering it changes no plan.

use std::sync::Arc;

use super::cost::Cost;
use super::isa::Isa;
use super::kernel::Kernel;
use super::{bag, dots, grouped, map_reduce, permutation, product, scatter, sort, take};
use crate::cache::Cache;
use crate::program::{Place, Step};

/// The steps that are remembered, at under 2 KiB each: more than one lowering of a short chain asks for.
const REMEMBERED: usize = 128;

/// How one step runs.
#[expect(clippy::large_enum_variant, reason = "each is made once, and then shared")]
pub(super) enum StepPlan {
    Permutation(permutation::Plan),
    MapReduce(map_reduce::Plan),
    Product(product::Plan),
    Words(Box<product::Words>),
    Scatter(scatter::Plan),
    Sort(Cost),
    Grouped(Box<grouped::Plan>),
    Bag(bag::Plan),
    Dots(dots::Plan),
    Take(take::Plan),
}

pub(super) struct Planner {
    pub isa: Isa,
    known: Cache<Step, Arc<StepPlan>>,
}

impl Planner {
    pub fn new(isa: Isa) -> Planner {
        Planner { isa, known: Cache::new(REMEMBERED) }
    }

    pub fn plan(&self, mut step: Step) -> Arc<StepPlan> {
        // Of a tensor's place, it only matters whether that is in the cache.
        for access in step.accesses_mut() {
            let is_local = matches!(access.place, Place::Local(_));
            (access.place, access.aligned) = (if is_local { Place::Local(0) } else { Place::Argument(0) }, false);
        }
        let search = |step: &Step| Ok::<_, std::convert::Infallible>((Arc::new(StepPlan::new(self.isa, step)), 1));
        let Ok(plan) = self.known.get_or_make(step, search);
        plan
    }
}

impl StepPlan {
    fn new(isa: Isa, step: &Step) -> StepPlan {
        if step.sorts() {
            return StepPlan::Sort(sort::cost(step));
        }
        if step.scatters() {
            return StepPlan::Scatter(scatter::Plan::new(step));
        }
        if !step.lookups.is_empty() {
            return StepPlan::gathering(isa, step);
        }
        if let Some(plan) = permutation::Plan::new(isa, step) {
            return StepPlan::Permutation(plan);
        }
        let Some(product) = product::cheapest(isa, step) else {
            return StepPlan::MapReduce(map_reduce::Plan::new(isa, step));
        };
        if let Some(words) = product::Words::new(isa, step).filter(|words| words.cost().cycles < product.cost.cycles)
            && words.cost().cycles < map_reduce::Plan::new(isa, step).cost.cycles
        {
            return StepPlan::Words(Box::new(words));
        }
        let may_win = map_reduce::least_cycles(step) < product.cost.cycles;
        match may_win.then(|| map_reduce::Plan::new(isa, step)) {
            Some(other) if other.cost.cycles < product.cost.cycles => StepPlan::MapReduce(other),
            _ => StepPlan::Product(product),
        }
    }

    /// Where one of the special families takes a step that gathers, that is the fastest.
    fn gathering(isa: Isa, step: &Step) -> StepPlan {
        let grouped = grouped::Plan::new(isa, step).map(|plan| StepPlan::Grouped(Box::new(plan)));
        let special = grouped.or_else(|| bag::Plan::new(step).map(StepPlan::Bag));
        let special = special.or_else(|| dots::Plan::new(step).map(StepPlan::Dots));
        special.or_else(|| take::Plan::new(step).map(StepPlan::Take)).unwrap_or_else(|| {
            let mut plan = map_reduce::Plan::new(isa, &step.as_strided());
            plan.cost.family = "gather";
            StepPlan::MapReduce(plan)
        })
    }

    pub fn cost(&self) -> Cost {
        match self {
            StepPlan::Permutation(plan) => plan.cost,
            StepPlan::MapReduce(plan) => plan.cost,
            StepPlan::Product(plan) => plan.cost,
            StepPlan::Words(plan) => plan.cost(),
            StepPlan::Scatter(plan) => plan.cost,
            StepPlan::Sort(cost) => *cost,
            StepPlan::Grouped(plan) => plan.cost,
            StepPlan::Bag(plan) => plan.cost,
            StepPlan::Dots(plan) => plan.cost,
            StepPlan::Take(plan) => plan.cost,
        }
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        match self {
            StepPlan::Permutation(plan) => plan.compile(isa, step, workers),
            StepPlan::MapReduce(plan) => plan.compile(isa, step, workers),
            StepPlan::Product(plan) => plan.compile(isa, step, workers),
            StepPlan::Words(plan) => plan.compile(isa, workers),
            StepPlan::Scatter(plan) => plan.compile(isa, step, workers),
            StepPlan::Sort(_) => Box::new(sort::Sort::new(step)),
            StepPlan::Grouped(plan) => plan.compile(isa, step, workers),
            StepPlan::Bag(plan) => plan.compile(isa, step, workers),
            StepPlan::Dots(plan) => plan.compile(isa, step, workers),
            StepPlan::Take(plan) => plan.compile(step, workers),
        }
    }
}
