//! Sums of products of two inputs, whatever their strides, as in BLIS and TBLIS.
//!
//! The axes fall into four bundles: batch, rows, columns and terms. Each is cut into blocks. For every block a tensor is
//! either used where it lies or packed into the cache, and tables of offsets lead one micro-kernel through both.
//!
//! `search` tries a few plans, which `blocking` and `packing` shape and `cost` completes. `loops` and `shared` walk the blocks, and
//! `macrokernel` covers each with the tiles of `catalogue`.

mod block_sparse;
mod blocking;
mod catalogue;
mod cost;
mod lookahead;
mod loops;
mod macrokernel;
mod microkernel;
mod packing;
mod plan;
mod search;
mod shared;
mod single;
mod vector;
#[cfg(target_arch = "x86_64")]
mod word_kernels;
mod words;

pub(super) use block_sparse::Products;
pub(super) use plan::Plan;
#[cfg(test)]
pub(super) use search::all;
pub(super) use search::cheapest;
pub(super) use words::Words;

use self::loops::LoopNest;
use self::shared::Shared;
use super::isa::Isa;
use super::kernel::Kernel;
use crate::program::Step;

impl Plan {
    pub fn compile(&self, isa: Isa, step: &Step, workers: usize) -> Box<dyn Kernel> {
        if let Some(single) = self.single(step) {
            return Box::new(single);
        }
        let nest = LoopNest::new(self, isa, step, workers);
        if self.shares { Box::new(Shared::new(self, nest, workers)) } else { Box::new(nest) }
    }
}
