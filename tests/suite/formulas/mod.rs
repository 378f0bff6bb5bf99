//! Formulas: their notation, their dtypes, their plans, and seeded random ones against the oracle.

#[cfg(feature = "cli")]
mod eval;
mod indexed;
mod meaning;
mod notation;
mod plans;
mod random;
mod subscripts;
mod sweeps;
