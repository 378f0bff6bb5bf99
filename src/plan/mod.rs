//! Graph to compiled plan: slices a graph until it keeps the memory limit, compiles it, and runs it.
//!
//! [`Compiled`] is the one plan. It takes any graph, and knows nothing of einsum. The modules `contraction`, `operation`
//! and `gradient` make graphs for it, and `choose` finds the order of a contraction's steps.

pub(crate) mod block_sparse;
mod blocks;
mod cache;
mod choose;
mod compiled;
pub(crate) mod constants;
mod contraction;
mod cuts;
mod fit;
pub(crate) mod formula;
pub(crate) mod gradient;
mod grid;
pub(crate) mod job;
pub(crate) mod operation;
mod options;
mod partial;
mod pass;
mod rescale;
mod roofline;
mod scratch;
mod sliced;
mod stage;

pub(crate) use self::cache::{Cached, PlanCache};
pub(crate) use self::choose::network;
pub(crate) use self::compiled::{Compiled, check_dtypes};
pub(crate) use self::contraction::ContractionPlan;
pub(crate) use self::options::{Given, Options};
pub(crate) use self::scratch::Scratch;
