//! What the engine is held against: an oracle that shares no code with it, and random cases. The fuzz targets use this
//! module too, so it depends on nothing else in the suite.

mod array;
mod case;
mod dice;
mod evaluator;
mod formula;
mod formula_check;
mod network;
mod oracle;
mod slicing;
mod subscript;
mod sweep;

pub use array::{Array, Fill, Value};
pub use case::Case;
pub use dice::Dice;
pub use formula::RandomFormula;
pub use oracle::Oracle;
pub use slicing::Slicing;
pub use sweep::{RandomSweep, Values};
