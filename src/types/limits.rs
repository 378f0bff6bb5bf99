//! Bounds on what einfold accepts. They lie far above real use, and keep the cost of a refusal small.

pub(crate) const EXPRESSION_BYTES: usize = 2 << 20;
pub(crate) const OPERANDS: usize = 100_000;
/// The depth of parentheses.
pub(crate) const NESTING: usize = 10_000;
/// The axes of one tensor.
pub(crate) const RANK: usize = 1024;
/// The JSON of a saved order or of a checkpoint's header: its bytes, values, lists and objects, and one string's bytes.
pub(crate) const JSON_BYTES: usize = 32 << 20;
pub(crate) const JSON_VALUES: usize = 2_000_000;
pub(crate) const JSON_LISTS: usize = 400_000;
pub(crate) const JSON_STRING_BYTES: usize = 1 << 16;
