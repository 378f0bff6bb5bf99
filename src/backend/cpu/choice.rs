//! Picks the cheapest family for a group.

use super::family::{Job, Price};
use super::isa::Isa;
use super::stream;
use super::tiling::TENSORS;
use crate::program::{Access, Group, Place, Step};

pub(super) enum Choice {
    Stream(stream::Plan),
}

/// The tensors that a group's job is called with.
pub(super) fn tensors(group: &Group) -> impl Iterator<Item = &Access> {
    group.steps.iter().flat_map(Step::accesses).filter(|access| !matches!(access.place, Place::Local(_)))
}

impl Choice {
    pub fn new(isa: Isa, group: &Group) -> Option<Choice> {
        match &group.steps[..] {
            [step] if step.accesses().count() <= TENSORS => Some(Choice::Stream(stream::Plan::new(isa, step))),
            _ => None,
        }
    }

    pub fn price(&self) -> Price {
        match self {
            Choice::Stream(plan) => plan.price,
        }
    }

    pub fn compile(&self, isa: Isa, group: &Group) -> Box<dyn Job> {
        match self {
            Choice::Stream(plan) => plan.compile(isa, &group.steps[0]),
        }
    }
}
