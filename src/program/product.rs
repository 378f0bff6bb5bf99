//! A step of two inputs, seen as a batched matrix product over some semiring.

use super::Step;
use crate::types::{Binary, Reducer};

/// The part that an axis plays in a product of two inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Kept, and in both inputs or in neither.
    Batch,
    /// Kept, and in the first input only.
    Left,
    /// Kept, and in the second input only.
    Right,
    /// Reduced. One of the inputs may lack it.
    Summed,
}

/// A step whose term is one operator on its two inputs, whatever their prologues and the epilogue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product<'a> {
    pub step: &'a Step,
    pub join: Binary,
}

impl Product<'_> {
    /// Whether the semiring is that of ordinary arithmetic.
    pub fn is_sum_of_products(&self) -> bool {
        (self.join, self.step.reducer) == (Binary::Multiply, Reducer::Sum)
    }

    /// Whether there are rows, columns and terms, so that both inputs are reused.
    pub fn is_matrix(&self) -> bool {
        [Role::Left, Role::Right, Role::Summed].into_iter().all(|role| self.size(role) > 1)
    }

    /// The product of the extents with this role.
    pub fn size(&self, role: Role) -> usize {
        self.step.axes(role).fold(1, |size, axis| size.saturating_mul(self.step.extents[axis]))
    }
}

impl Step {
    pub fn as_product(&self) -> Option<Product<'_>> {
        self.term
            .as_join()
            .filter(|_| !self.reducer.selects() && self.lookups.is_empty() && self.sweep.is_none())
            .map(|join| Product { step: self, join })
    }

    /// Whether this is a sum of products of two inputs, whatever their prologues and the epilogue.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn is_product(&self) -> bool {
        self.as_product().is_some_and(|product| product.is_sum_of_products())
    }

    /// The role of `axis` in a step with two inputs.
    pub fn role(&self, axis: usize) -> Role {
        let has = |input: usize| self.inputs[input].access.strides[axis] != 0;
        match (axis < self.kept, has(0), has(1)) {
            (false, ..) => Role::Summed,
            (true, true, false) => Role::Left,
            (true, false, true) => Role::Right,
            _ => Role::Batch,
        }
    }

    /// The axes with this role, slowest first.
    pub fn axes(&self, role: Role) -> impl DoubleEndedIterator<Item = usize> + '_ {
        (0..self.extents.len()).filter(move |&axis| self.role(axis) == role)
    }
}
