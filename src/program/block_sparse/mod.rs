//! Contractions of block-sparse tensors to tables of problems.
//!
//! `pairing` finds the blocks that meet in a step, and `rates` prices it. A step that mostly multiplies goes to
//! `products`, which merges blocks into matrices. Any other goes to `sums`, as every copy does. `lower` walks the steps,
//! and `builder` collects the tables.

mod builder;
mod lower;
mod operands;
mod pairing;
mod pattern;
mod products;
mod rates;
mod stored;
mod sums;
mod table;

pub(crate) use lower::lower;
pub(crate) use operands::Operands;
pub(crate) use pairing::Meeting;
pub(crate) use pattern::{Pattern, Sections, Uses};
pub(crate) use rates::Rates;
pub(crate) use stored::Stored;
pub(crate) use table::{Kind, Problem, ProblemTable, RANK, Segment, TableProgram};
