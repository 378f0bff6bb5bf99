//! Picks the family for a group.

use std::sync::Arc;

use super::cost::Cost;
use super::kernel::Kernel;
use super::planner::{Planner, StepPlan};
use super::tiling::TENSORS;
use super::{fused, rows, sweep};
use crate::program::Group;

pub(super) enum GroupPlan {
    Step(Arc<StepPlan>),
    Fused(Box<fused::Plan>),
    Rows(Box<rows::Plan>),
    Sweep(Box<sweep::Plan>),
}

impl GroupPlan {
    pub fn new(planner: &Planner, group: &Group) -> Option<GroupPlan> {
        match &group.steps[..] {
            [step] if group.is_sweep() => sweep::Plan::new(planner, step).map(|plan| GroupPlan::Sweep(Box::new(plan))),
            _ if group.stored().count() > TENSORS => None,
            _ if group.needs_whole_rows() => rows::Plan::new(group).map(|plan| GroupPlan::Rows(Box::new(plan))),
            [step] => Some(GroupPlan::Step(planner.plan(step.clone()))),
            _ => fused::Plan::new(planner, group).map(|plan| GroupPlan::Fused(Box::new(plan))),
        }
    }

    /// The cycles of [`GroupPlan::cost`], which are known sooner than the rest of it.
    pub fn cycles(&self) -> f64 {
        match self {
            GroupPlan::Step(plan) => plan.cost().cycles,
            GroupPlan::Fused(plan) => plan.cycles(),
            GroupPlan::Rows(plan) => plan.cost.cycles,
            GroupPlan::Sweep(plan) => plan.cost.cycles,
        }
    }

    pub fn cost(&self, planner: &Planner, group: &Group) -> Cost {
        match self {
            GroupPlan::Step(plan) => plan.cost(),
            GroupPlan::Fused(plan) => plan.cost(planner, group),
            GroupPlan::Rows(plan) => plan.cost,
            GroupPlan::Sweep(plan) => plan.cost,
        }
    }

    pub fn compile(&self, planner: &Planner, group: &Group, workers: usize) -> Box<dyn Kernel> {
        match self {
            GroupPlan::Step(plan) => plan.compile(planner.isa, &group.steps[0], workers),
            GroupPlan::Fused(plan) => plan.compile(planner, group, workers),
            GroupPlan::Rows(plan) => plan.compile(planner.isa, workers),
            GroupPlan::Sweep(plan) => plan.compile(planner.isa, &group.steps[0], workers),
        }
    }
}
