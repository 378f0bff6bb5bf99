//! From tables of problems to their dispatches.

use std::sync::Arc;

use super::{Wgpu, executable};
use crate::backend::Executable;
use crate::backend::gpu::block_sparse::{self, Records};
use crate::error::Result;
use crate::program::block_sparse::{Kind, Rates, TableProgram};
use crate::types::DType;

/// A thread turns its loops up to so many times for each term of a sum: for its segment and for itself, and all that for
/// each turn of its block.
const TURNS_A_TERM: usize = 8;

impl Wgpu {
    pub(super) fn rates(&self, dtype: DType) -> Rates {
        let (limits, bounds) = (&self.0.limits, &self.0.bounds);
        let rates = block_sparse::rates(limits, dtype, limits.flops(dtype), bounds.terms / TURNS_A_TERM);
        // A tensor may start anywhere after the start of its binding, and indices have 32 bits.
        let largest = (bounds.binding - bounds.alignment).min((1usize << 30).saturating_mul(dtype.size()));
        Rates { largest, shares_arena: false, ..rates }
    }

    pub(super) fn tables(&self, program: TableProgram) -> Result<Box<dyn Executable>> {
        let (context, mut records, mut launches) = (&self.0, Records::new(&program), Vec::new());
        let rates = self.rates(program.dtype);
        for table in &program.tables {
            let price = table.work() * if table.kind == Kind::Products { 1.0 } else { rates.element };
            let seconds = price / rates.launch * context.limits.launch_seconds;
            let own = records.portable(table, (seconds / context.bounds.seconds).ceil() as usize);
            let each = seconds / own.len() as f64;
            launches.extend(own.into_iter().map(|launch| (launch, each)));
        }
        if records.bytes() > rates.largest {
            return Err(context.out_of_memory(records.bytes(), rates.largest));
        }
        let dispatches = executable::of_launches(context, &launches, &program.temporaries, program.arenas)?;
        records.bind(Wgpu(Arc::clone(context)), Box::new(dispatches))
    }
}
