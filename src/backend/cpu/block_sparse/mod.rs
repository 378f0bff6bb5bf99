//! Runs tables of problems. Threads take tasks from a list, and no task's bounds change the order of a sum.

mod sums;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use self::sums::Sums;
use super::cache::LINE;
use super::isa::Isa;
use super::kernel::origin;
use super::memory::{self, Lease};
use super::product::Products;
use super::threads::Threads;
use crate::backend::{Binding, Executable, stop::Stop};
use crate::error::{Error, Result};
use crate::program::Place;
use crate::program::block_sparse::{Kind, ProblemTable, Rates, TableProgram};
use crate::types::{DType, Scalar};

/// For each `Kind`, the multiply-adds that repay waking one more thread: about 10 µs of them.
const WORK_A_THREAD: [f64; 3] = [16e3, 32e3, 256e3];

/// A first run faults in each page that it leases, which took twice as long as all its work for a step of DMRG with
/// 350 MB of temporaries. Every run does so if the pool of blocks cannot keep its lease.
const PREFERRED_BYTES: usize = 96 << 20;

/// About a core's share of the last level of cache.
const CACHED_BYTES_A_SEAT: usize = 2 << 20;

/// The prices on a core with AVX-512 that has 8 GB/s of memory to itself, and does 25 multiply-adds of f64 in a nanosecond.
pub(super) fn rates(dtype: DType) -> Rates {
    let parts = if dtype.is_complex() { 2.0 } else { 1.0 };
    Rates {
        element: 24.0 / parts,
        summed: 10.0 / parts,
        segment: 500.0 / parts.powi(2),
        launch: 5e3 / parts.powi(2),
        side: 12.0 / parts,
        transposed: 1.0,
        busy_outputs: [1024.0, 64.0, 65536.0],
        part_terms: [[4096, 1 << 14], [1 << 14, 1 << 16], [2048, 1 << 18]],
        largest: usize::MAX,
        preferred: PREFERRED_BYTES,
        cached: CACHED_BYTES_A_SEAT * super::seats(),
        shares_arena: true,
    }
}

/// The origins of a table's factors and of its output.
#[derive(Clone, Copy)]
pub(super) struct Origins {
    pub factors: [*const u8; 2],
    pub output: *mut u8,
}

// SAFETY: the tasks of a table write disjoint elements, and read none that another writes.
unsafe impl Sync for Origins {}

/// The most threads that work on a table, whatever number the device has.
fn seats(table: &ProblemTable) -> usize {
    ((table.work() / WORK_A_THREAD[table.kind as usize]) as usize).clamp(1, super::seats())
}

/// The bytes that the threads of any one table pack their blocks in.
pub(super) fn workspace(isa: Isa, program: &TableProgram) -> usize {
    let products = program.tables.iter().filter(|table| table.kind == Kind::Products);
    products.map(|table| seats(table) * Products::scratch(isa, program.dtype, table)).max().unwrap_or(0)
}

enum Kernel {
    Sums(Sums),
    Products(Products),
}

struct Launch {
    table: ProblemTable,
    kernel: Kernel,
    workers: usize,
}

pub(super) struct Tables {
    launches: Vec<Launch>,
    threads: Arc<Threads>,
    /// The bytes of an element.
    size: usize,
    /// The byte of the lease at which each temporary starts.
    temporaries: Vec<usize>,
    /// The bytes of the temporaries, and of the workspace that follows them.
    arena: usize,
    workspace: usize,
}

impl Tables {
    pub fn new(isa: Isa, program: TableProgram, threads: &Arc<Threads>) -> Tables {
        let (workspace, TableProgram { dtype, tables, temporaries, arenas, .. }) = (workspace(isa, &program), program);
        let launch = |mut table: ProblemTable| {
            let workers = seats(&table).min(threads.count());
            let kernel = match table.kind {
                Kind::Products => Kernel::Products(Products::new(isa, dtype, &table, workers)),
                Kind::Sums | Kind::Dots => Kernel::Sums(Sums::new(isa, dtype, &mut table)),
            };
            Launch { table, kernel, workers }
        };
        Tables {
            launches: tables.into_iter().map(launch).collect(),
            threads: Arc::clone(threads),
            size: dtype.size(),
            temporaries: temporaries.iter().map(|own| arenas[..own.arena].iter().sum::<usize>() + own.offset).collect(),
            arena: arenas.iter().sum::<usize>().next_multiple_of(LINE),
            workspace,
        }
    }
}

impl Executable for Tables {
    fn footprint(&self) -> usize {
        let tasks = |launch: &Launch| match &launch.kernel {
            Kernel::Sums(sums) => sums.footprint(),
            Kernel::Products(products) => products.footprint(),
        };
        self.launches.iter().map(|launch| size_of_val(launch) + launch.table.footprint() + tasks(launch)).sum()
    }

    unsafe fn run_in(&self, arguments: &[Binding<'_>], _: &[Scalar], _: Option<Binding<'_>>) -> Result<()> {
        let bytes = self.arena + self.workspace;
        let lease = Lease::new(bytes).ok_or_else(|| memory::exhausted(bytes))?;
        let address = |place: Place| match place {
            Place::Argument(index) => origin(&arguments[index], self.size),
            Place::Temporary(index) => lease.as_ptr().wrapping_add(self.temporaries[index]),
            Place::Local(_) | Place::Workspace(_) => unreachable!("a table names {place:?}"),
        };
        let workspace = lease.as_ptr().wrapping_add(self.arena).expose_provenance();
        Stop::with(|stop| {
            for Launch { table, kernel, workers } in &self.launches {
                let factors = [table.x, table.y.unwrap_or(table.x)].map(|place| address(place).cast_const());
                let (origins, next) = (&Origins { factors, output: address(table.output) }, AtomicUsize::new(0));
                let work = |seat: usize| {
                    let tasks = std::iter::from_fn(|| (!stop.is_set()).then(|| next.fetch_add(1, Relaxed)));
                    let workspace = std::ptr::with_exposed_provenance_mut(workspace);
                    // SAFETY: the caller vouches for the arguments, the lease has the temporaries and each seat's
                    // scratch, and each task goes to one thread.
                    unsafe {
                        match kernel {
                            Kernel::Sums(sums) => sums.run(table, origins, tasks),
                            Kernel::Products(products) => products.run(table, origins, (workspace, seat), tasks),
                        }
                    }
                };
                if *workers > 1 {
                    self.threads.run(*workers, &work)
                } else {
                    work(0)
                }
                if stop.is_set() {
                    return Err(Error::Cancelled);
                }
            }
            Ok(())
        })
    }
}
