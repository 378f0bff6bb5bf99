//! Sweeps: each task has a few vectors of rows, and makes and reduces the matrix one tile of columns after another.
//!
//! A tile lies column by column, so reducing it takes no step across lanes, and both products take the tensors that have the
//! columns where they lie. `plan` lists the work of a tile, with `assembler` for the passes of `lanes`; `kernel` runs it.

mod assembler;
mod kernel;
mod lanes;
mod plan;

pub(super) use self::plan::Plan;
