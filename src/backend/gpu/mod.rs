//! What CUDA and wgpu share: the choice of a kernel family, its tiling, and kernels as a small typed tree.

mod choose;
mod direct;
pub(crate) mod kernel;
mod launch;
mod limits;
pub(crate) mod print;
mod registers;
pub(crate) mod rows;
mod small;
#[cfg(test)]
mod tests;
mod tile;
mod timing;

pub(crate) use choose::{candidates, choose};
pub(crate) use launch::{Candidate, Launch, Parameter, Recipe, Source};
pub(crate) use limits::Limits;
