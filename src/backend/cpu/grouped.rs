//! A batch of products whose matrices positions pick. The product family runs each with its factors where they are.

use super::cost::{BLOCK_CYCLES, Cost};
use super::isa::Isa;
use super::jump::{Jump, Jumps, displacement};
use super::kernel::{Kernel, KernelArgs, share};
use super::prefetch::Prefetcher;
use super::tiling::{BlockGrid, Offsets, Tiling};
use super::{map_reduce, product};
use crate::program::{Lookup, Pointwise, Positions, Step};

/// Fewer products than this would leave cores idle.
const ENOUGH_PRODUCTS: usize = 16;
/// Neighbours that pick the same matrix run as one taller product, which packs that matrix once: at most so many, and
/// no more than reach about so many rows.
const LONGEST_RUN: usize = 6;
const RUN_ROWS: usize = 192;

pub(super) struct Plan {
    /// The axes along which positions vary.
    batch: Tiling,
    /// The products of runs of one, two and more neighbours along the batch's fastest axis.
    products: Vec<(Step, product::Plan)>,
    /// What stands for a product if a position is out of range: its epilogue on zeros.
    zeros: (Step, map_reduce::Plan),
    pub cost: Cost,
}

/// The most neighbours in a run: 1 unless one factor is picked, and stays the same but for that.
fn longest_run(step: &Step, each: &Step, batch: &Tiling) -> usize {
    let (Some(cut), [lookup @ Lookup { kind: Positions::Listed, .. }]) = (batch.cuts.first(), &step.lookups[..]) else {
        return 1;
    };
    let picked = &step.inputs[lookup.tensor].access.strides;
    let rows: usize = (0..each.kept).filter(|&axis| picked[axis] == 0).map(|axis| each.extents[axis]).product();
    if picked[cut.axis] == 0 { (RUN_ROWS / rows.max(1)).min(cut.extent).clamp(1, LONGEST_RUN) } else { 1 }
}

impl Plan {
    /// `None` unless the step is a sum of products, and its positions vary along its batch alone.
    pub fn new(isa: Isa, step: &Step) -> Option<Plan> {
        let mut each = step.as_picked_product()?;
        let varies = |&axis: &usize| step.inputs[2..].iter().any(|input| input.access.strides[axis] != 0);
        let batch = Tiling::new(step, (0..step.extents.len()).rev().filter(varies));
        batch.cuts.iter().for_each(|cut| each.extents[cut.axis] = 1);
        let is_plain = step.lookups.iter().all(|lookup| step.inputs[lookup.tensor].is_plain());
        let is_product = each.as_product().is_some_and(|it| it.is_sum_of_products() && it.is_matrix());
        if !is_plain || !is_product || batch.cuts.iter().any(|cut| cut.axis >= step.kept) {
            return None;
        }
        let mut zeros = Step { inputs: Default::default(), term: Pointwise::default(), ..each.clone() };
        zeros.extents[step.kept..].fill(1);
        let zeros = zeros.canonical(0);
        let filling = map_reduce::Plan::new(isa, &zeros);
        let plan = |length: usize| {
            let mut run = each.clone();
            if length > 1 {
                let axis = batch.cuts[0].axis;
                (run.extents[axis], run.inputs[step.lookups[0].tensor].access.strides[axis]) = (length, 0);
            }
            let run = run.canonical(0);
            product::cheapest(isa, &run).map(|plan| (run, plan))
        };
        // The first gives the price, but any may need the most scratch memory.
        let products = (1..=longest_run(step, &each, &batch)).map(plan).collect::<Option<Vec<_>>>()?;
        let scratch = products.iter().map(|(_, plan)| plan.cost.shared + plan.cost.scratch);
        let mut cost = Cost {
            family: "grouped",
            cycles: batch.count() as f64 * (products[0].1.cost.cycles + BLOCK_CYCLES),
            scratch: scratch.fold(filling.cost.scratch, usize::max),
            shared: 0,
            tasks: usize::MAX,
            bytes: step.bytes(),
        };
        cost.cycles *= (cost.workers().min(ENOUGH_PRODUCTS) as f64 / batch.count() as f64).max(1.0);
        Some(Plan { cost: Cost { tasks: batch.count(), ..cost }, batch, products, zeros: (zeros, filling) })
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        Box::new(Grouped {
            grid: BlockGrid::new(step, &self.batch),
            jumps: [0, 1].map(|input| Jump::of(step, input)),
            late: step.inputs.len()..step.accesses().count(),
            products: self.products.iter().map(|(run, plan)| (plan.compile(isa, run, 1), plan.cost.shared)).collect(),
            row: self.batch.cuts.first().map_or(1, |cut| cut.extent),
            zeros: self.zeros.1.compile(isa, &self.zeros.0, 1),
            tasks: self.cost.tasks_for(workers),
        })
    }
}

struct Grouped {
    grid: BlockGrid,
    jumps: [Jumps; 2],
    /// The places of the epilogue's inputs and of the output among the step's tensors.
    late: std::ops::Range<usize>,
    /// For each length of a run: its kernel, and the bytes that it takes for shared, which lie in this one's scratch memory.
    products: Vec<(Box<dyn Kernel>, usize)>,
    /// The extent of the batch's fastest axis.
    row: usize,
    zeros: Box<dyn Kernel>,
    tasks: usize,
}

impl Kernel for Grouped {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        let products: usize = self.products.iter().map(|(kernel, _)| kernel.footprint()).sum();
        size_of_val(self) + self.grid.footprint() + products + self.zeros.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let mut inner = KernelArgs { shared: scratch, ..*call };
        let moves = |index: usize| {
            let offsets = self.grid.locate(index, Offsets::default()).0;
            // SAFETY: the grid gives elements of the positions.
            self.jumps
                .each_ref()
                .map(|jumps| unsafe { displacement(jumps, |_, jump| call.at(jump.positions, &offsets)) })
        };
        let longest = self.products.len();
        let follows = |index: usize| {
            longest > 1 && !index.is_multiple_of(self.row) && {
                let own = moves(index);
                !own.contains(&None) && own == moves(index - 1)
            }
        };
        // Runs are counted from the first neighbour that picks their matrix, so the cut between tasks changes no bit. Each
        // belongs to the task in which it starts.
        let own = share(self.grid.count, task, self.tasks);
        let mut next = own.start - (1..=own.start).rev().take_while(|&index| follows(index)).count();
        while next < own.end {
            let index = next;
            next += 1 + (index + 1..self.grid.count.min(index + longest)).take_while(|&later| follows(later)).count();
            if index < own.start {
                continue;
            }
            let (offsets, moved) = (self.grid.locate(index, Offsets::default()).0, moves(index));
            let factor = |input: usize| Some(call.at(input, &offsets).wrapping_offset(moved[input]?));
            let factors = factor(0).zip(factor(1)).map(<[_; 2]>::from);
            let origins = factors.into_iter().flatten().chain(self.late.clone().map(|at| call.at(at, &offsets)));
            inner.origins.iter_mut().zip(origins).for_each(|(origin, own)| *origin = own);
            let (product, shared) = &self.products[next - index - 1];
            let (kernel, shared) = if factors.is_some() { (product, *shared) } else { (&self.zeros, 0) };
            // SAFETY: the origins are those of one product, and the scratch memory holds either kernel's.
            unsafe {
                kernel.run(&inner, 0, scratch.add(shared), prefetcher);
                if call.stop.is_set() {
                    return;
                }
                if shared > 0 {
                    kernel.finish(&inner, scratch.add(shared));
                }
            }
        }
    }
}
