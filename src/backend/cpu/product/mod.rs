//! Sums of products of two inputs, whatever their strides.
//!
//! The axes fall into four bundles: batch, rows, columns and terms. Each is cut into boxes. For every box a tensor is
//! either used where it lies or packed into the cache, and tables of offsets lead one register kernel through both.

mod boxes;
mod catalogue;
mod job;
mod kernel;
mod plan;
mod price;
mod recipe;
mod shared;
mod single;
mod vector;

pub(super) use plan::Plan;
