//! Steps that run together.

use smallvec::SmallVec;

use super::{Access, Place, Step};
use crate::types::DType;

/// An intermediate of a group, for one coordinate of the outer axes. It is dense, and written by one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Local {
    pub dtype: DType,
    pub elements: usize,
}

/// Steps that a backend runs as one unit: for each coordinate of the outer axes, all the steps in order.
///
/// A single step has no outer axis and no local. In a longer group every step but the last writes a local, which has
/// stride 0 on the outer axes; and only the last has an epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Group {
    /// How many leading axes all the steps share. They are kept, and have the same extents in each.
    pub outer: usize,
    pub steps: SmallVec<[Step; 1]>,
    pub locals: Vec<Local>,
}

impl Group {
    pub fn single(step: Step) -> Group {
        Group { outer: 0, steps: smallvec::smallvec![step], locals: Vec::new() }
    }

    /// The tensors in device memory, step by step. One that several steps use is listed for each.
    pub fn stored(&self) -> impl Iterator<Item = &Access> {
        self.steps.iter().flat_map(Step::accesses).filter(|access| !matches!(access.place, Place::Local(_)))
    }

    pub fn flops(&self) -> f64 {
        self.steps.iter().map(Step::flops).sum()
    }

    pub fn bytes(&self) -> f64 {
        self.steps.iter().map(Step::bytes).sum()
    }

    /// Whether the group is a step that only a backend's sweep family runs.
    pub fn is_sweep(&self) -> bool {
        self.steps[0].sweep.is_some()
    }

    /// Whether the group must see each row of its terms whole: it selects, or several reads share a reduced value, as
    /// in a softmax. Only a backend's row family runs such a group.
    pub fn needs_whole_rows(&self) -> bool {
        let loads = self.steps.iter().flat_map(Step::loads);
        self.steps.iter().any(|step| step.reducer.selects())
            || loads.filter(|input| matches!(input.access.place, Place::Local(_))).count() > self.locals.len()
    }

    /// How many scalars a run must be given.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn scalars(&self) -> usize {
        let expressions = self
            .steps
            .iter()
            .flat_map(|step| step.loads().map(|input| &input.prologue).chain([&step.term, &step.epilogue.expression]));
        let scores = self.steps.iter().flat_map(|step| &step.sweep).flat_map(|sweep| &sweep.scores);
        expressions.chain(scores).flat_map(super::Pointwise::scalars).max().map_or(0, |last| last + 1)
    }
}
