//! Factors that are padded, or that positions pick from a stack of matrices.
//!
//! The rest of the family sees such a step as a product with strides. A *jump* is what that leaves out of one lookup: where
//! its axis starts and ends, or where its positions are.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::problem::COUNT_LIMIT;
use crate::program::{ALIGNMENT, Lookup, Positions, Role, Step};
use crate::types::{DType, Strides};

/// What a kernel's source knows of a jump.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct JumpSpec {
    /// A or B.
    pub tensor: usize,
    /// The position is `first` plus these multiples of the coordinates. For listed positions each is 1 or 0, and says
    /// whether they vary along the axis.
    pub steps: Strides,
    pub first: i32,
    /// The dtype of listed positions. A tile has one of them.
    pub listed: Option<DType>,
}

#[derive(Clone, Debug)]
pub(super) struct Jump {
    pub spec: JumpSpec,
    pub lookup: Lookup,
    /// The input that has the positions, with its strides.
    pub positions: crate::program::Access,
}

impl JumpSpec {
    /// The axes along which the position varies, each with its step.
    pub fn axes(&self) -> impl Iterator<Item = (usize, isize)> + '_ {
        self.steps.iter().copied().enumerate().filter(|axis| axis.1 != 0)
    }
}

pub(super) fn jumps(step: &Step, swapped: bool) -> SmallVec<[Jump; 0]> {
    let jump = |&lookup: &Lookup| {
        let (positions, tensor) = (step.inputs[lookup.positions].access.clone(), lookup.tensor ^ usize::from(swapped));
        let spec = match lookup.kind {
            Positions::Affine(first) => JumpSpec { tensor, steps: positions.strides.clone(), first, listed: None },
            _ => {
                let steps = positions.strides.iter().map(|&stride| isize::from(stride != 0)).collect();
                JumpSpec { tensor, steps, first: 0, listed: Some(positions.dtype) }
            }
        };
        Jump { spec, lookup, positions }
    };
    step.lookups.iter().map(jump).collect()
}

/// `step` as a product with strides, if it is one whose lookups the loaders can follow. It leaves out the
/// scales of a quantised weight.
pub(crate) fn strided(step: &Step) -> Option<Cow<'_, Step>> {
    if step.lookups.is_empty() {
        return Some(super::bytes::scaled(step).map_or(Cow::Borrowed(step), |scaled| Cow::Owned(scaled.product)));
    }
    let mut product = step.as_picked_product()?;
    for Jump { spec, lookup, .. } in jumps(step, false) {
        let is_kept_apart = |(axis, _): (usize, isize)| {
            let is_batch = product.role(axis) == Role::Batch;
            product.inputs[spec.tensor].access.strides[axis] != 0 && (spec.listed.is_none() || is_batch)
        };
        if lookup.extent >= COUNT_LIMIT || !spec.axes().all(is_kept_apart) || !step.inputs[spec.tensor].is_plain() {
            return None;
        }
        // A vector must lie wholly inside the axis or wholly outside.
        let access = &mut product.inputs[spec.tensor].access;
        access.aligned &= (lookup.stride.unsigned_abs() * access.dtype.size()).is_multiple_of(ALIGNMENT)
            && spec.axes().all(|(axis, _)| access.strides[axis] != 1);
        // Single 16-bit elements move so slowly that a copy with margins is faster.
        if !access.aligned && access.dtype.size() <= 2 {
            return None;
        }
    }
    Some(Cow::Owned(product))
}
