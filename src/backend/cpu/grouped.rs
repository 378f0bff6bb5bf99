//! A batch of products whose matrices positions pick. The product family runs each with its factors where they are.

use super::cost::{BLOCK_CYCLES, Cost};
use super::gather::{Jump, Jumps, displacement};
use super::isa::Isa;
use super::kernel::{Kernel, KernelArgs, share};
use super::prefetch::Prefetcher;
use super::tiling::{BlockGrid, Offsets, Tiling};
use super::{map_reduce, product};
use crate::program::{Pointwise, Step};

/// Fewer products than this would leave cores idle.
const ENOUGH_PRODUCTS: usize = 16;

pub(super) struct Plan {
    /// The axes along which positions vary.
    batch: Tiling,
    /// One product of the batch, and what stands for it if a position is out of range: its epilogue on zeros.
    product: (Step, product::Plan),
    zeros: (Step, map_reduce::Plan),
    pub cost: Cost,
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
        let (each, zeros) = (each.canonical(0), zeros.canonical(0));
        let (plan, filling) = (product::cheapest(isa, &each)?, map_reduce::Plan::new(isa, &zeros));
        let mut cost = Cost {
            family: "grouped",
            cycles: batch.count() as f64 * (plan.cost.cycles + BLOCK_CYCLES),
            scratch: (plan.cost.shared + plan.cost.scratch).max(filling.cost.scratch),
            shared: 0,
            tasks: usize::MAX,
            bytes: step.bytes(),
        };
        cost.cycles *= (cost.workers().min(ENOUGH_PRODUCTS) as f64 / batch.count() as f64).max(1.0);
        Some(Plan {
            cost: Cost { tasks: batch.count(), ..cost },
            batch,
            product: (each, plan),
            zeros: (zeros, filling),
        })
    }

    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        Box::new(Grouped {
            grid: BlockGrid::new(step, &self.batch),
            jumps: [0, 1].map(|input| Jump::of(step, input)),
            late: step.inputs.len()..step.accesses().count(),
            product: self.product.1.compile(isa, &self.product.0, 1),
            zeros: self.zeros.1.compile(isa, &self.zeros.0, 1),
            shared: self.product.1.cost.shared,
            tasks: self.cost.tasks_for(workers),
        })
    }
}

struct Grouped {
    grid: BlockGrid,
    jumps: [Jumps; 2],
    /// The places of the epilogue's inputs and of the output among the step's tensors.
    late: std::ops::Range<usize>,
    product: Box<dyn Kernel>,
    zeros: Box<dyn Kernel>,
    /// The bytes that the product's kernel takes for shared, which lie in this one's scratch memory.
    shared: usize,
    tasks: usize,
}

impl Kernel for Grouped {
    fn tasks(&self) -> usize {
        self.tasks
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.grid.footprint() + self.product.footprint() + self.zeros.footprint()
    }

    unsafe fn run<'a>(&'a self, call: &KernelArgs<'_>, task: usize, scratch: *mut u8, prefetcher: &Prefetcher<'a>) {
        let mut inner = KernelArgs { shared: scratch, ..*call };
        for index in share(self.grid.count, task, self.tasks) {
            let offsets = self.grid.locate(index, Offsets::default()).0;
            let factor = |input: usize| {
                // SAFETY: the grid gives elements of the positions.
                let moved = unsafe { displacement(&self.jumps[input], |_, jump| call.at(jump.positions, &offsets)) };
                Some(call.at(input, &offsets).wrapping_offset(moved?))
            };
            let factors = factor(0).zip(factor(1)).map(<[_; 2]>::from);
            let origins = factors.into_iter().flatten().chain(self.late.clone().map(|at| call.at(at, &offsets)));
            inner.origins.iter_mut().zip(origins).for_each(|(origin, own)| *origin = own);
            let (kernel, shared) = if factors.is_some() { (&self.product, self.shared) } else { (&self.zeros, 0) };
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
