//! Generic kernels: they run a step of any shape by its schedule, with no compilation for that shape.
//!
//! A kernel depends on the step's dtypes and expressions alone. Extents, strides and the schedule reach it as a table of
//! numbers. `loops` runs any step, `product` runs matrix products through workgroup memory, and `skinny` applies small
//! operators to large tensors.

mod loops;
mod product;
mod skinny;
pub(crate) mod table;

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use self::table::Table;
use super::kernel::Builder;
use super::{Launch, Limits, Schedule, parts};
use crate::cache::Cache;
use crate::program::{Access, Group, Place, Step};
use crate::types::Precision;

const THREADS: usize = 256;

/// How many kernel trees are remembered.
const KEPT_TREES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Loops,
    Product,
    /// Whether the second input has the rows.
    Skinny {
        swapped: bool,
    },
}

/// All that a generic kernel depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    kind: Kind,
    /// With one axis, which is reduced if the step reduces any, and no strides, conjugations or extents of lookups. Its
    /// places are numbered as arguments.
    step: Step,
    is_wide: bool,
    entries: usize,
}

/// One launch of a generic kernel.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub signature: Signature,
    pub blocks: usize,
    /// What each argument of the signature's step stands for.
    pub places: SmallVec<[Place; 4]>,
    pub table: Vec<i64>,
    /// The modelled time.
    pub seconds: f64,
}

impl Signature {
    /// The kernel and its scalars, with the signature's own arguments as buffers, and no blocks.
    pub fn template(&self) -> Arc<Launch> {
        static TREES: std::sync::LazyLock<Cache<Signature, Arc<Launch>>> =
            std::sync::LazyLock::new(|| Cache::new(KEPT_TREES));
        TREES.get(self).unwrap_or_else(|| {
            let name = match self.kind {
                Kind::Loops => "generic_loops",
                Kind::Product => "generic_product",
                Kind::Skinny { .. } => "generic_skinny",
            };
            let b = Builder::new(name, THREADS, self.is_wide);
            b.reserve_table(self.entries);
            match self.kind {
                Kind::Loops => loops::emit(&b, &self.step),
                Kind::Product => product::emit(&b, &self.step),
                Kind::Skinny { swapped } => skinny::emit(&b, &self.step, swapped),
            }
            let launch = Arc::new(b.finish(0));
            TREES.insert(self.clone(), Arc::clone(&launch), 1);
            launch
        })
    }
}

impl Call {
    /// One launch for `step`, which already stores its parts side by side if it has several. `None` if the schedule
    /// needs matrix instructions, or the step has more axes than a table holds.
    fn new(step: &Step, schedule: &Schedule, limits: &Limits) -> Option<Call> {
        let mut table = Table::new(step, schedule);
        if schedule.atom > 1 || schedule.is_cooperative || (table.is_wide && !limits.wide_indices) {
            return None;
        }
        let (kind, (blocks, seconds)) = if product::suits(step, schedule) {
            (Kind::Product, product::describe(step, schedule, limits, &mut table))
        } else if let Some(swapped) = skinny::suits(step, schedule) {
            (Kind::Skinny { swapped }, skinny::describe(step, (schedule, swapped), limits, &mut table))
        } else {
            (Kind::Loops, loops::describe(step, schedule, limits, &mut table))
        };
        let (mut bare, is_wide) = (step.clone(), table.is_wide);
        (bare.extents, bare.kept, bare.precision) =
            (smallvec![2], usize::from(step.kept == step.extents.len()), Precision::Full);
        let places = number_places(bare.accesses_mut());
        bare.accesses_mut().for_each(|access| (access.strides, access.aligned) = Default::default());
        bare.lookups.iter_mut().for_each(|lookup| (lookup.extent, lookup.stride) = (1, 0));
        bare.inputs.iter_mut().take(table::CONJUGABLE).for_each(|input| input.conjugate = false);
        let table = table.finish().filter(|_| i32::try_from(blocks).is_ok())?;
        let signature = Signature { kind, step: bare, is_wide, entries: table.len() };
        Some(Call { signature, blocks, places, table, seconds })
    }

    /// The launch, with the places that the call stands for.
    pub fn launch(self) -> Launch {
        let template = self.signature.template();
        let buffers = template.buffers.iter().map(|&place| self.place(place)).collect();
        Launch { blocks: self.blocks, buffers, table: self.table, ..Launch::clone(&template) }
    }

    /// What a buffer of the template stands for.
    pub fn place(&self, buffer: Place) -> Place {
        if let Place::Argument(number) = buffer { self.places[number] } else { buffer }
    }
}

/// Makes the stored tensors arguments 0, 1, 2 and so on, and returns their places.
pub(crate) fn number_places<'a>(accesses: impl Iterator<Item = &'a mut Access>) -> SmallVec<[Place; 4]> {
    let mut places = SmallVec::<[Place; 4]>::new();
    for access in accesses.filter(|access| !matches!(access.place, Place::Local(_))) {
        let known = places.iter().position(|&place| place == access.place);
        places.extend(known.is_none().then_some(access.place));
        access.place = Place::Argument(known.unwrap_or(places.len() - 1));
    }
    places
}

/// Calls of generic kernels, and the regions of workspace that they use.
#[derive(Default)]
pub(crate) struct Calls {
    pub calls: Vec<Call>,
    /// The bytes of each region. They follow each other, from byte `start` on.
    pub regions: Vec<usize>,
    pub start: usize,
}

impl Calls {
    /// The byte at which the regions end.
    pub fn end(&self) -> usize {
        self.regions.iter().fold(self.start, |end, &bytes| end.saturating_add(super::launch::region_pitch(bytes)))
    }

    pub fn new_region(&mut self, bytes: usize) -> Place {
        let place = Place::Workspace(self.end());
        self.regions.push(bytes);
        place
    }

    /// Appends the calls that run `step` by `schedule`.
    pub fn step(&mut self, step: &Step, schedule: &Schedule, limits: &Limits) -> Option<()> {
        if schedule.parts() == 1 {
            self.calls.push(Call::new(step, schedule, limits)?);
            return Some(());
        }
        let place = self.new_region(parts::bytes(step, schedule.parts()));
        self.calls.push(Call::new(&parts::one(step, place), schedule, limits)?);
        self.merge(&parts::merge(step, place, schedule.parts(), step.outputs()), limits)
    }

    /// Appends the call for a step that merges parts.
    pub fn merge(&mut self, merge: &Step, limits: &Limits) -> Option<()> {
        self.step(merge, &Schedule::of_merge(merge), limits)
    }

    /// Appends the calls that run `group` with the bits that its `schedule` stands for. The steps of a fused group run one
    /// after the other, and its locals lie in the workspace.
    pub fn group(&mut self, group: &Group, schedule: &Schedule, limits: &Limits) -> Option<()> {
        if group.needs_whole_rows() || group.is_sweep() || group.steps[0].scatters() {
            return None;
        }
        if let [step] = &group.steps[..] {
            return self.step(step, schedule, limits);
        }
        let outer = &group.steps[0].extents[..group.outer];
        let count = outer.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))?;
        let mut places = Vec::new();
        for local in &group.locals {
            let bytes = count.checked_mul(local.elements * local.dtype.size()).filter(|&bytes| bytes < 1 << 46)?;
            places.push(self.new_region(bytes));
        }
        for mut step in group.steps.iter().cloned() {
            for access in step.accesses_mut() {
                let Place::Local(local) = access.place else { continue };
                let mut next = group.locals[local].elements;
                for axis in (0..outer.len()).rev() {
                    (access.strides[axis], next) = (next as isize, next * outer[axis]);
                }
                access.place = places[local];
            }
            self.step(&step, &Schedule::sequential(&step), limits)?;
        }
        Some(())
    }
}
