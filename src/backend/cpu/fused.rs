//! Runs the steps of a group on one block of its outer axes after another, so that intermediates stay in the cache.

use smallvec::SmallVec;

use super::cache::LINE;
use super::cost::{Cost, overlapped, traffic};
use super::kernel::{Kernel, KernelArgs, share};
use super::planner::Planner;
use super::prefetch::{Pattern, Prefetcher};
use super::tiling::{BlockGrid, BlockShape, Offsets, Tiling, run_length};
use crate::program::{Group, Place, Step};

/// The bytes of the intermediates of one block that are worth trying: half the L1 cache, and a third of the L2 cache.
const TARGETS: [usize; 2] = [16 << 10, 160 << 10];
/// Intermediates larger than this leave the cache anyway.
const MOST_BYTES: usize = 1 << 20;
/// Fewer blocks than this would leave cores idle.
const ENOUGH_BLOCKS: usize = 16;
/// Only intermediates of at most this many elements for each outer coordinate gain by vectors across the outer axes.
const TINY_ELEMENTS: usize = 128;
/// The outer coordinates that fill a vector of f32, and those that fill whole tiles of every height and width too.
const VECTOR_ENTRIES: usize = 8;
const TILE_ENTRIES: usize = 24;
/// Steps that take turns in the L1 cache slow each other by this factor, and by the second if the block is larger than
/// that cache although it need not be.
const SHARING_SLOWDOWN: f64 = 1.08;
const SPILLING_SLOWDOWN: f64 = 1.25;
/// The cycles to start one step on one block.
const LINK_CYCLES: f64 = 40.0;

pub(super) struct Plan {
    outer: Tiling,
    /// Whether the outer axes are the fastest of the intermediates, and not the slowest.
    interleaved: bool,
    /// With the scratch memory of a full block.
    full: Cost,
}

/// The steps for one block, in which each local has gained the outer axes.
fn steps_for<'a>(group: &'a Group, shape: &'a BlockShape, interleaved: bool) -> impl Iterator<Item = Step> + 'a {
    group.steps.iter().map(move |step| {
        let mut step = step.clone();
        step.extents[..group.outer].fill(1);
        shape.iter().for_each(|&(axis, extent)| step.extents[axis] = extent);
        for access in step.accesses_mut() {
            let Place::Local(local) = access.place else { continue };
            let mut stride = group.locals[local].elements;
            if interleaved {
                let entries = super::tiling::volume(shape) as isize;
                access.strides.iter_mut().for_each(|stride| *stride *= entries);
                stride = 1;
            }
            for &(axis, extent) in shape {
                access.strides[axis] = stride as isize;
                stride *= extent;
            }
        }
        step.canonical(0)
    })
}

/// Where each local starts in the scratch memory, and then where they end.
fn local_offsets(group: &Group, entries: usize) -> SmallVec<[usize; 8]> {
    let mut offsets = smallvec::smallvec![0];
    for (at, local) in group.locals.iter().enumerate() {
        offsets.push(offsets[at] + (entries * local.elements * local.dtype.size()).next_multiple_of(LINE));
    }
    offsets
}

impl Plan {
    pub fn new(planner: &Planner, group: &Group) -> Option<Plan> {
        let sizes = group.locals.iter().map(|local| local.elements.saturating_mul(local.dtype.size()));
        let entry = sizes.fold(0usize, usize::saturating_add).max(1);
        if entry > MOST_BYTES {
            return None;
        }
        let mut best: Option<Plan> = None;
        let mut tried = 0;
        let is_tiny = group.locals.iter().all(|local| local.elements <= TINY_ELEMENTS);
        for target in TARGETS {
            let mut outer = Tiling::new(&group.steps[0], (0..group.outer).rev());
            let target = target.min(group.bytes() as usize / ENOUGH_BLOCKS).max(TARGETS[0]);
            let most = (target / entry).min(outer.total().div_ceil(ENOUGH_BLOCKS).max(TARGETS[0] / entry));
            let unit = if most >= 2 * TILE_ENTRIES { TILE_ENTRIES } else { VECTOR_ENTRIES };
            outer.fill(most, if most >= unit { unit } else { 1 });
            if std::mem::replace(&mut tried, outer.volume()) == outer.volume() {
                continue;
            }
            let may_interleave = is_tiny && tried >= VECTOR_ENTRIES;
            for interleaved in [false].into_iter().chain(may_interleave.then_some(true)) {
                let full = Plan::cost_of_full_blocks(planner, group, &outer, interleaved);
                if best.as_ref().is_none_or(|best| full.cycles < best.full.cycles) {
                    best = Some(Plan { outer: outer.clone(), interleaved, full });
                }
            }
        }
        best
    }

    pub fn cycles(&self) -> f64 {
        self.full.cycles
    }

    /// The cost with room for the blocks at the edges, which may choose families that need more scratch memory.
    pub fn cost(&self, planner: &Planner, group: &Group) -> Cost {
        let (locals, variants) = (local_offsets(group, self.outer.volume())[group.locals.len()], self.outer.variants());
        let edges = variants[1..].iter().flat_map(|shape| steps_for(group, shape, self.interleaved));
        let needs = edges.map(|step| planner.plan(step).cost()).map(|cost| locals + cost.shared + cost.scratch);
        Cost { scratch: needs.fold(self.full.scratch, usize::max), ..self.full }
    }

    fn cost_of_full_blocks(planner: &Planner, group: &Group, outer: &Tiling, interleaved: bool) -> Cost {
        let (shape, blocks) = (outer.shape(), outer.total() as f64 / outer.volume() as f64);
        let (mut cycles, mut scratch, locals) = (0.0, 0, local_offsets(group, outer.volume())[group.locals.len()]);
        let spills = locals > 2 * TARGETS[0] && locals <= outer.volume() * TARGETS[0] / 2;
        let slowdown = if spills { SPILLING_SLOWDOWN } else { SHARING_SLOWDOWN };
        for (whole, step) in group.steps.iter().zip(steps_for(group, &shape, interleaved)) {
            let cost = planner.plan(step.clone()).cost();
            scratch = scratch.max(cost.shared + cost.scratch);
            // The block's own cost takes its tensors to be in the cache.
            let axes: BlockShape = step.extents.iter().copied().enumerate().collect();
            let mut memory = 0.0;
            for (far, near) in
                whole.accesses().zip(step.accesses()).filter(|(far, _)| !matches!(far.place, Place::Local(_)))
            {
                let size = far.dtype.size();
                let [footprint, part] =
                    [whole.elements(far), step.elements(near)].map(|count| count as f64 * size as f64);
                let run = run_length(&axes, near) * size;
                memory += blocks * (traffic(far, footprint, part, run) - traffic(near, part, part, run));
            }
            cycles += overlapped(blocks * (slowdown * cost.cycles + LINK_CYCLES), memory);
        }
        let scratch = locals + scratch;
        let mut cost = Cost { family: "fused", cycles, scratch, shared: 0, tasks: usize::MAX, bytes: group.bytes() };
        // Apart, the steps could use more cores than there are blocks.
        cost.cycles *= (cost.workers().min(ENOUGH_BLOCKS) as f64 / outer.count() as f64).max(1.0);
        Cost { tasks: outer.count(), ..cost }
    }

    pub fn compile(&self, planner: &Planner, group: &Group, workers: usize) -> Box<dyn Kernel> {
        let offsets = local_offsets(group, self.outer.volume());
        let links = |shape: &BlockShape| {
            let mut tensors = 0..;
            let link = |step: Step| {
                let plan = planner.plan(step.clone());
                let source = |place| match place {
                    Place::Local(local) => LinkSource::Local(offsets[local]),
                    _ => LinkSource::Tensor(tensors.next().unwrap_or(0)),
                };
                let sources = step.accesses().map(|access| access.place).map(source).collect();
                Link { sources, shared: plan.cost().shared, kernel: plan.compile(planner.isa, &step, 1) }
            };
            steps_for(group, shape, self.interleaved).map(link).collect()
        };
        let grid = BlockGrid::over(group.stored(), &self.outer);
        let tasks = self.full.tasks_for(workers);
        let chains = self.outer.variants().iter().map(links).collect();
        let shape = self.outer.shape();
        let (mut patterns, mut cycles, mut tensor) = (Vec::new(), 0.0, 0);
        for (whole, step) in group.steps.iter().zip(steps_for(group, &shape, self.interleaved)) {
            cycles += planner.plan(step).cost().cycles;
            let axes: BlockShape =
                shape.iter().copied().chain(whole.extents.iter().copied().enumerate().skip(group.outer)).collect();
            for access in whole.accesses().filter(|access| !matches!(access.place, Place::Local(_))) {
                if access.strides[..group.outer].iter().any(|&stride| stride != 0) {
                    patterns.extend(Pattern::new(whole, tensor, access, &axes));
                }
                tensor += 1;
            }
        }
        Box::new(Fused { grid, chains, patterns, cycles: cycles as usize, locals: offsets[group.locals.len()], tasks })
    }
}

enum LinkSource {
    /// One of the group's tensors.
    Tensor(usize),
    /// At this byte of the scratch memory.
    Local(usize),
}

/// One step for one block.
struct Link {
    kernel: Box<dyn Kernel>,
    sources: SmallVec<[LinkSource; 4]>,
    shared: usize,
}

struct Fused {
    grid: BlockGrid,
    /// The steps for each variant.
    chains: Vec<Vec<Link>>,
    /// The bytes of the locals.
    locals: usize,
    /// The lines of one block that are far away, and the cycles that a block takes without them.
    patterns: Vec<Pattern>,
    cycles: usize,
    tasks: usize,
}

impl Kernel for Fused {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        let links = self.chains.iter().flatten().map(|link| size_of_val(link) + link.kernel.footprint());
        size_of_val(self) + self.grid.footprint() + links.sum::<usize>() + Pattern::footprint(&self.patterns)
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let mut inner = KernelArgs { shared: scratch.wrapping_add(self.locals), ..*call };
        for index in share(self.grid.count, task, self.tasks) {
            let (offsets, variant) = self.grid.locate(index, Offsets::default());
            call.prefetch(prefetcher, (&self.patterns, self.cycles), || {
                self.grid.locate(index + 1, Offsets::default()).0
            });
            for link in &self.chains[variant] {
                for (origin, source) in inner.origins.iter_mut().zip(&link.sources) {
                    *origin = match *source {
                        LinkSource::Tensor(tensor) => call.at(tensor, &offsets),
                        LinkSource::Local(offset) => scratch.wrapping_add(offset),
                    };
                }
                let own = inner.shared.wrapping_add(link.shared);
                // SAFETY: the origins are those of the block, and the step's workspace follows the locals.
                unsafe {
                    link.kernel.run(&inner, 0, own, prefetcher);
                    if call.stop.is_set() {
                        return;
                    }
                    if link.shared > 0 {
                        link.kernel.finish(&inner, own);
                    }
                }
            }
        }
    }
}
