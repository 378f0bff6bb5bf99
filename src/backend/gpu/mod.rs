//! What CUDA and wgpu share: the choice of a kernel family, its tiling, and kernels as a small typed tree.

pub(crate) mod background;
pub(crate) mod block_sparse;
mod choose;
mod direct;
pub(crate) mod generic;
pub(crate) mod kernel;
mod launch;
mod limits;
pub(crate) mod parts;
mod patch;
pub(crate) mod print;
pub(crate) mod quote;
mod registers;
pub(crate) mod rows;
mod scatter;
pub(crate) mod schedule;
mod simt;
mod sort;
pub(crate) mod sweep;
#[cfg(test)]
pub(super) mod tests;
pub(crate) mod tiers;
pub(crate) mod timing;
pub(crate) mod tune;

pub(crate) use choose::candidates;
#[cfg(feature = "wgpu")]
pub(crate) use launch::Recipe;
pub(crate) use launch::{Candidate, Launch, Parameter, second_region};
pub(crate) use limits::{LONGEST_SINGLE_SUM, Limits, Matrices, RESERVED_BYTES};
pub(crate) use quote::quotes;
pub(crate) use schedule::Schedule;

/// No lock of a GPU backend guards a state that a panic could leave half changed, so a poisoned one is as good as any.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
