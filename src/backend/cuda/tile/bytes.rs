//! Products with 8-bit factors, in the three forms that the tile family gives them.
//!
//! - *Widened*: a loader turns the bytes into 16-bit floats in shared memory, which is exact. Any layout will do.
//! - *Scaled*: that loader also multiplies each element by its scale, which is a third input of the step.
//! - *Paired*: both factors stay bytes, for the 8-bit instructions. Those take two neighbouring terms wherever the 16-bit
//!   ones take one, so the rest of the family sees each such pair as one 16-bit element.

use super::problem::HALVES;
use crate::program::{ALIGNMENT, Access, Pointwise, Step};
use crate::types::{DType, Reducer};

/// The dtypes of a product's two inputs.
pub(crate) fn factors(step: &Step) -> [DType; 2] {
    [0, 1].map(|input| step.inputs[input].access.dtype)
}

/// The 16-bit float that holds both factors of a product that is summed in f32, if there is one.
pub(crate) fn half_dtype(step: &Step) -> Option<DType> {
    let dtype = match factors(step) {
        // Bytes become f16 in a third of the instructions that bf16 takes.
        [a, b] if a.is_byte() && b.is_byte() => DType::F16,
        [byte, other] | [other, byte] if byte.is_byte() => other,
        [a, b] => Some(a).filter(|_| a == b)?,
    };
    (step.compute == DType::F32 && matches!(dtype, DType::F16 | DType::BF16)).then_some(dtype)
}

/// Whether 8-bit instructions take factors of these dtypes, whatever their layouts.
pub(crate) fn has_pairs(step: &Step) -> bool {
    let takes = |dtype: DType| if step.compute.is_integer() { dtype.is_integer() } else { dtype.is_fp8() };
    (step.compute.is_integer() || step.compute == DType::F32)
        && step.inputs.iter().all(|input| input.is_plain() && input.access.dtype.is_byte() && takes(input.access.dtype))
}

/// A product of bytes as one of pairs, if both inputs are contiguous along one summed axis and no pair is cut.
pub(crate) fn paired(step: &Step) -> Option<Step> {
    let is_contiguous = |&axis: &usize| step.inputs.iter().all(|input| input.access.strides[axis] == 1);
    let axis = (step.kept..step.extents.len()).find(is_contiguous)?;
    let mut pairs = step.clone();
    for access in pairs.inputs.iter_mut().map(|input| &mut input.access) {
        access.strides[axis] = 2;
        if !access.aligned || access.strides.iter().any(|stride| stride % 2 != 0) {
            return None;
        }
        access.strides.iter_mut().for_each(|stride| *stride /= 2);
        access.dtype = DType::U16;
    }
    pairs.extents[axis] /= 2;
    (step.extents[axis].is_multiple_of(2) && pairs.extents[axis] > 1).then_some(pairs)
}

/// A sum of products of a quantised weight, its scales and one more tensor.
pub(crate) struct Scaled {
    /// The step without its scales, and which of its two inputs is the weight.
    pub product: Step,
    pub weight: usize,
    pub scales: Access,
}

/// `step` as such a sum, if the weight has bytes, the others have bf16, and a loader can follow the scales.
pub(crate) fn scaled(step: &Step) -> Option<Scaled> {
    let is_plain_sum = step.reducer == Reducer::Sum && step.lookups.is_empty() && step.sweep.is_none();
    if step.inputs.len() != 3 || !is_plain_sum || step.term != Pointwise::product(3) {
        return None;
    }
    let access = |input: usize| &step.inputs[input].access;
    let weight = (0..3).find(|&input| access(input).dtype.is_byte())?;
    let others = || (0..3).filter(|&input| input != weight);
    if !step.inputs.iter().all(|input| input.is_plain()) || others().any(|input| access(input).dtype != DType::BF16) {
        return None;
    }
    // The elements of one of the weight's vectors share a scale, or their scales are an aligned vector too.
    let follows = |&input: &usize| {
        let Access { strides, aligned, .. } = access(input);
        let has_vectors = |axis: usize| {
            let is_even = |(other, &stride): (usize, &isize)| other == axis || stride % HALVES as isize == 0;
            *aligned
                && strides[axis] == 1
                && step.extents[axis].is_multiple_of(ALIGNMENT)
                && strides.iter().enumerate().all(is_even)
        };
        (0..strides.len()).filter(|&axis| strides[axis] != 0).all(|axis| match access(weight).strides[axis] {
            0 => false,
            1 => has_vectors(axis),
            _ => true,
        })
    };
    let scales = others().filter(follows).min_by_key(|&input| step.elements(access(input)))?;
    let mut product = Step { term: Pointwise::product(2), ..step.clone() };
    let (weight, scales) = (weight - usize::from(scales < weight), product.inputs.remove(scales).access);
    Some(Scaled { product, weight, scales })
}
