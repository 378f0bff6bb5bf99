//! Every integration test, in one executable that needs no source tree. `docs/reliability.md` lists the environment
//! variables that it reads.

mod devices;
#[cfg(feature = "cli")]
mod program;
mod reference;

mod addresses;
mod api;
mod block_sparse;
mod bytes;
#[cfg(all(feature = "cli", any(feature = "cuda", feature = "wgpu")))]
mod calibration;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cuda")]
mod cuda;
mod errors;
#[cfg(feature = "cli")]
mod files;
mod formulas;
mod gradients;
mod grammar;
mod jobs;
mod limits;
#[cfg(all(feature = "cli", unix))]
mod manual;
#[cfg(any(feature = "faer-0-24", feature = "nalgebra-0-35"))]
mod matrices;
#[cfg(feature = "cli")]
mod networks;
mod operations;
mod orders;
mod properties;
mod reductions;
mod reliability;
mod slicing;
mod tensor;
mod toolkit;
#[cfg(feature = "wgpu-31")]
mod wgpu;
mod workspace;
