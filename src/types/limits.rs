//! Bounds on what einfold accepts. They lie far above real use, and keep the cost of a refusal small.

use crate::json_size::Limits;

pub(crate) const EXPRESSION_BYTES: usize = 2 << 20;
pub(crate) const OPERANDS: usize = 100_000;
/// The depth of parentheses.
pub(crate) const NESTING: usize = 10_000;
/// The axes of one tensor.
pub(crate) const RANK: usize = 1024;
/// The blocks of one block-sparse tensor, the pairs of blocks in one step, and the parts of blocks in one table.
pub(crate) const BLOCKS: usize = 1 << 24;
pub(crate) const PAIRS: usize = 1 << 30;
pub(crate) const SEGMENTS: usize = 1 << 24;
pub(crate) const FORMULA_BYTES: usize = 1 << 20;
/// A formula's numbers, names and operations, outside its subscripts.
pub(crate) const FORMULA_PARTS: usize = 4096;
/// The depth of a formula's brackets and operators, each level of which takes call stack.
pub(crate) const FORMULA_NESTING: usize = 100;
pub(crate) const FORMULA_INDICES: usize = 256;
/// How often a formula may be differentiated. Each time multiplies its operations.
pub(crate) const FORMULA_DERIVATIVES: usize = 3;
/// The JSON of a saved order or of a checkpoint's header.
pub(crate) const JSON: Limits =
    Limits { bytes: 32 << 20, values: 2_000_000, lists: 400_000, objects: 400_000, string_bytes: 1 << 16 };
