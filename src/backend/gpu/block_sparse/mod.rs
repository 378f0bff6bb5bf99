//! Tables of problems on a GPU: one launch for each, on a kernel that reads every extent from device memory.
//!
//! A table becomes *records* of four indices. Each block of threads reads the record with its number, which names a piece
//! or a tile of one problem. All tables of a program lie in one buffer, which is one more argument of its runs.

pub(crate) mod products;
mod sums;

use std::ops::Range;
use std::sync::{Arc, Once};

use smallvec::SmallVec;

use super::{LONGEST_SINGLE_SUM, Launch, Limits};
use crate::backend::{Backend, Binding, Buffer, Executable};
use crate::error::Result;
use crate::program::Place;
use crate::program::block_sparse::{Kind, ProblemTable, Rates, TableProgram};
use crate::types::{DType, Scalar};

/// The threads that a multiprocessor needs to hide the latency of memory.
const BUSY_THREADS: f64 = 2048.0;

/// The prices on a device whose large products reach `flops`, with sums of at most `terms` in one kernel.
pub(crate) fn rates(limits: &Limits, dtype: DType, flops: f64, terms: usize) -> Rates {
    let (parts, cores) = (if dtype.is_complex() { 2.0 } else { 1.0 }, limits.multiprocessors as f64);
    let rate = flops / (2.0 * parts * parts);
    let element = rate * dtype.size() as f64 / limits.bandwidth;
    Rates {
        element,
        // A term mostly comes from the L2 cache, which is about three times as fast as memory.
        summed: (element / 3.0).max(4.0),
        segment: 100.0 * element,
        launch: rate * limits.launch_seconds,
        side: 32.0 / parts,
        // The kernels read a factor equally fast either way round, so this only breaks ties.
        transposed: 1e-3,
        busy_outputs: [BUSY_THREADS * cores, BUSY_THREADS / 32.0 * cores, 16384.0 / parts * cores],
        part_terms: [64, 2048, 256].map(|fewest: usize| [fewest.min(terms), terms.min(LONGEST_SINGLE_SUM)]),
        largest: usize::MAX,
        preferred: usize::MAX,
        cached: usize::MAX,
        shares_arena: true,
    }
}

/// The records of a program under construction.
pub(crate) struct Records {
    entries: Vec<i64>,
    pub dtype: DType,
    /// Whether indices have 64 bits.
    pub is_wide: bool,
    /// Where kernels find the records.
    pub place: Place,
}

impl Records {
    pub fn new(program: &TableProgram) -> Records {
        let is_wide = program.largest() / program.dtype.size() > (1 << 31) - (1 << 26);
        Records { entries: Vec::new(), dtype: program.dtype, is_wide, place: Place::Argument(program.arguments.len()) }
    }

    /// The bytes of an index.
    pub fn index_size(&self) -> usize {
        if self.is_wide { 8 } else { 4 }
    }

    pub fn bytes(&self) -> usize {
        self.entries.len() * self.index_size()
    }

    /// The entry at which the next record starts.
    fn end(&self) -> usize {
        self.entries.len()
    }

    fn push(&mut self, record: [usize; 4]) {
        self.entries.extend(record.map(|entry| entry as i64));
    }

    /// The launches of a table on portable kernels, which each do about `1 / parts` of it.
    pub fn portable(&mut self, table: &ProblemTable, parts: usize) -> Vec<Launch> {
        let blocks = match table.kind {
            Kind::Products => products::describe(table, products::PORTABLE, self),
            Kind::Sums | Kind::Dots => sums::describe(table, self),
        };
        let each = blocks.count.div_ceil(parts.max(1));
        let launch = |first: usize| {
            let (start, count) = (blocks.start + first * blocks.entries, each.min(blocks.count - first));
            match table.kind {
                Kind::Products => products::kernel(table, self, start),
                Kind::Sums | Kind::Dots => sums::kernel(table, self, start),
            }
            .finish(count)
        };
        (0..blocks.count).step_by(each).map(launch).collect()
    }

    /// The executable that runs `launches` with these records on `backend` as their last argument.
    pub fn bind<B: Backend>(self, backend: B, launches: Box<dyn Executable>) -> Result<Box<dyn Executable>> {
        let bytes = self.bytes();
        let records = match self.is_wide {
            true => backend.upload(bytemuck::cast_slice(&self.entries)),
            false => backend.upload(bytemuck::cast_slice(&self.entries.iter().map(|&n| n as u32).collect::<Vec<_>>())),
        };
        Ok(Box::new(Bound { launches, records: Arc::new(records?), bytes, backend, kept: Once::new() }))
    }
}

/// The records of a launch's blocks of threads.
pub(crate) struct Blocks {
    /// The entry at which the first starts, and the entries of each.
    pub start: usize,
    entries: usize,
    pub count: usize,
}

impl Blocks {
    fn new(range: Range<usize>, entries: usize) -> Blocks {
        Blocks { start: range.start, entries, count: range.len() / entries }
    }
}

struct Bound<B> {
    launches: Box<dyn Executable>,
    records: Arc<Buffer>,
    bytes: usize,
    backend: B,
    /// Completed once recorded work refers to the records. It may outlive every plan, so they are then kept for good.
    kept: Once,
}

impl<B: Backend> Executable for Bound<B> {
    fn footprint(&self) -> usize {
        self.launches.footprint() + self.bytes
    }

    unsafe fn run_in(&self, arguments: &[Binding<'_>], _: &[Scalar], _: Option<Binding<'_>>) -> Result<()> {
        if !self.kept.is_completed() && self.backend.is_recording() {
            self.kept.call_once(|| std::mem::forget(Arc::clone(&self.records)));
        }
        let records = Binding { memory: self.records.memory(), offset: 0 };
        let arguments: SmallVec<[Binding<'_>; 8]> = arguments.iter().copied().chain([records]).collect();
        // SAFETY: the caller vouches for the tensors, and the records were made for these launches.
        unsafe { self.launches.run_in(&arguments, &[], None) }
    }
}
