//! Products of 8-bit integers, and of bf16, by the dot-product instructions of AVX-512.
//!
//! Those multiply the four or two numbers in each 32-bit *word* of two vectors, and add the products to one sum. So such a
//! product is planned and run as an ordinary one of 32-bit numbers, whose terms are words.

use super::catalogue::KernelSet;
use super::plan::{A, B, Plan};
use super::search;
use crate::backend::cpu::cost::Cost;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernel::Kernel;
use crate::program::Step;
use crate::types::DType;

/// The bytes of a word.
const WORD: usize = 4;
/// The most terms whose sum fits an i32, whatever the bytes are.
const LONGEST_EXACT_SUM: usize = 1 << 15;

/// A product whose terms are words.
pub(in crate::backend::cpu) struct Words {
    step: Step,
    plan: Plan,
}

/// The kernels for `A` and `B` of these dtypes, if the processor has their instruction.
fn kernels(isa: Isa, dtypes: [DType; 2]) -> Option<&'static KernelSet> {
    #[cfg(target_arch = "x86_64")]
    if isa >= Isa::Avx512 {
        return super::word_kernels::find(dtypes);
    }
    _ = (isa, dtypes);
    None
}

/// `step` with words for terms. An input whose words do not lie in memory as such keeps its dtype, and also gets the bytes
/// from one number of a word to the next.
fn in_words(step: &Step) -> Option<(Step, [Option<isize>; 2])> {
    let size = step.inputs[0].access.dtype.size();
    let (mut words, count) = (step.clone(), WORD / size);
    words.compute = match step.compute {
        DType::F32 if size == 2 => DType::F32,
        compute if size == 2 || !compute.is_integer() => return None,
        compute if compute.size() == WORD => compute,
        // The store cuts a sum of 32 bits short, or extends its sign.
        compute if !step.epilogue.is_identity() || step.output.dtype != compute => return None,
        compute => (compute.size() < WORD || step.terms() <= LONGEST_EXACT_SUM).then_some(DType::I32)?,
    };
    let contiguous = |&axis: &usize| step.inputs.iter().filter(|input| input.access.strides[axis] == 1).count();
    let axes = (step.kept..step.extents.len()).filter(|&axis| step.extents[axis].is_multiple_of(count));
    let axis = axes.filter(|&axis| step.extents[axis] > count).max_by_key(contiguous)?;
    words.extents[axis] /= count;
    let apart = [0, 1].map(|input| {
        let access = &mut words.inputs[input].access;
        let stride = access.strides[axis];
        access.strides[axis] *= count as isize;
        if stride != 1 || access.strides.iter().any(|stride| stride % count as isize != 0) {
            return Some(stride * size as isize);
        }
        access.strides.iter_mut().for_each(|stride| *stride /= count as isize);
        access.dtype = words.compute;
        None
    });
    Some((words, apart))
}

impl Words {
    /// The cheapest plan, if `step` is such a product and the processor has the instruction for it.
    pub fn new(isa: Isa, step: &Step) -> Option<Words> {
        step.as_product().filter(|_| step.inputs.iter().all(|input| input.is_plain()))?;
        let dtypes = [0, 1].map(|input| step.inputs[input].access.dtype);
        let (set, (step, apart)) = (kernels(isa, dtypes)?, in_words(step)?);
        let mut plan = search::cheapest_with(isa, &step, Some(set))?;
        // The sets for either order of the inputs have the same tiles.
        plan.set = kernels(isa, [A, B].map(|tensor| dtypes[plan.inputs[tensor]]))?;
        plan.interleaved = plan.inputs.map(|input| apart[input]);
        Some(Words { step, plan })
    }

    pub fn cost(&self) -> Cost {
        Cost { family: "words", ..self.plan.cost }
    }

    pub fn compile(&self, isa: Isa, workers: usize) -> Box<dyn Kernel> {
        self.plan.compile(isa, &self.step, workers)
    }
}
