//! Bounds on what einfold accepts. They lie far above real use, and keep the cost of a refusal small.

pub(crate) const EXPRESSION_BYTES: usize = 2 << 20;
pub(crate) const OPERANDS: usize = 100_000;
/// The depth of parentheses.
pub(crate) const NESTING: usize = 10_000;
/// The axes of one tensor.
pub(crate) const RANK: usize = 1024;
