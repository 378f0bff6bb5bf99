//! The CPU backend. `docs/cpu.md` names its families, and `docs/cpu-kernels.md` describes them.

mod bag;
mod block_sparse;
mod cache;
mod cascade;
mod copy;
mod cost;
mod dots;
mod elementary;
mod executable;
mod fused;
mod gather;
mod group_plan;
mod grouped;
mod interleave;
mod isa;
mod jump;
mod kernel;
mod map_reduce;
mod memory;
mod number;
mod pack;
mod pass;
mod permutation;
mod planner;
mod prefetch;
mod product;
mod row_pass;
mod rows;
mod scatter;
mod schedule;
mod settling;
mod sort;
mod streaming;
mod sweep;
mod table;
mod take;
mod tape;
#[cfg(test)]
mod tests;
mod threads;
mod tiling;
mod transpose;

use std::sync::Arc;

use self::cache::LINE;
use self::executable::{Launch, Location, Pipeline};
use self::group_plan::GroupPlan;
use self::isa::Isa;
use self::planner::{Planner, StepPlan};
use self::threads::{ThreadPool, Threads};
use super::host::{self, HostBuffer};
use super::stop::Stop;
use super::{Backend, Buffer, Capabilities, CompileOptions, Cores, Executable, Memory};
use crate::error::{Error, Result};
use crate::program::block_sparse::{Rates, TableProgram};
use crate::program::{CostModel, Estimate, Group, Place, Program};
use crate::types::DType;

/// The modelled cycles in a second. It stands for a few cores, whatever the machine has: a cost that depended on the
/// number of threads would change the plan, and with it the rounding.
const CYCLES_A_SECOND: f64 = 6e9;

/// The modelled time that must be at stake for lowering to price one more step, which takes about 5 µs. On the 200
/// contractions of `benches/first_call.py` this saves a third of the planning, and loses 3% of the modelled speed.
const LEAST_STAKE_SECONDS: f64 = 20e-6;

struct Cpu {
    capabilities: Capabilities,
    planner: Planner,
    threads: Arc<Threads>,
}

fn cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The most threads that work on one step. Workspace is reserved for so many, whatever number a device was given, so
/// that a memory limit leads to the same plan at any thread count.
fn seats() -> usize {
    cores().clamp(4, schedule::MOST_WORKERS)
}

/// The backend on `threads` threads, or on one for each core.
pub(crate) fn open(threads: Option<usize>) -> Arc<dyn Backend> {
    Arc::new(Cpu::new(Isa::best(), Threads::Own(ThreadPool::new(threads.unwrap_or_else(cores).clamp(1, seats())))))
}

/// The backend on the threads of `pool`.
#[cfg(feature = "rayon-1")]
pub(crate) fn open_on(pool: Arc<rayon::ThreadPool>) -> Arc<dyn Backend> {
    Arc::new(Cpu::new(Isa::best(), Threads::Rayon(pool)))
}

impl Cpu {
    fn new(isa: Isa, threads: Threads) -> Cpu {
        let (total_memory, count) = (host::total_memory(), threads.count());
        let plural = if count == 1 { "" } else { "s" };
        let capabilities = Capabilities {
            name: "cpu".into(),
            description: format!("{}, {} kernels, {count} thread{plural}", std::env::consts::ARCH, isa.name()),
            total_memory,
            is_host: true,
            needs_alignment: false,
            unsupported: Vec::new(),
        };
        Cpu { capabilities, planner: Planner::new(isa), threads: Arc::new(threads) }
    }
}

impl CostModel for Cpu {
    fn estimate(&self, group: &Group) -> Option<Estimate> {
        let cost = GroupPlan::new(&self.planner, group)?.cost(&self.planner, group);
        let workspace = cost.shared + cost.workers().min(seats()) * cost.scratch;
        Some(Estimate { family: cost.family, seconds: cost.cycles / CYCLES_A_SECOND, workspace })
    }

    fn seconds(&self, group: &Group) -> f64 {
        GroupPlan::new(&self.planner, group).map_or(f64::INFINITY, |choice| choice.cycles() / CYCLES_A_SECOND)
    }

    fn least_stake(&self) -> f64 {
        LEAST_STAKE_SECONDS
    }
}

impl Backend for Cpu {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        HostBuffer::allocate(bytes).map(Buffer::Host).ok_or_else(|| memory::exhausted(bytes))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = HostBuffer::allocate(bytes.len()).ok_or_else(|| memory::exhausted(bytes.len()))?;
        // SAFETY: the buffer is new and has that many bytes.
        unsafe { buffer.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Buffer::Host(buffer))
    }

    unsafe fn download(&self, memory: Memory<'_>, start: usize, into: &mut [u8]) -> Result<()> {
        let Memory::Host(memory) = memory else { unreachable!("the memory is this device's") };
        // SAFETY: the caller vouches for the bytes, and `into` is borrowed exclusively.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(memory.add(start), into.len()) };
        Ok(())
    }

    fn compile(&self, program: &Program, options: CompileOptions) -> Result<Box<dyn Executable>> {
        let declined = || Error::Compilation { kernel: "cpu".into(), log: "no family runs this group".into() };
        let choices = program.groups.iter().map(|group| GroupPlan::new(&self.planner, group).ok_or_else(declined));
        let choices = choices.collect::<Result<Vec<_>>>()?;
        if let [GroupPlan::Step(plan)] = &choices[..]
            && let StepPlan::Product(plan) = &**plan
            && let Some(executable) = plan.executable(&program.groups[0].steps[0])
        {
            return Ok(executable);
        }
        let (mut starts, mut arena) = (Vec::new(), 0usize);
        for bytes in &program.arenas {
            starts.push(arena);
            arena = arena.saturating_add(bytes.checked_next_multiple_of(LINE).unwrap_or(usize::MAX));
        }
        let launch = |(group, choice): (&Group, GroupPlan)| {
            let sources = group.stored().filter_map(|access| match access.place {
                Place::Argument(index) => Some(Location::Argument(index, access.dtype.size())),
                Place::Temporary(index) => {
                    let temporary = program.temporaries[index];
                    Some(Location::Temporary(starts[temporary.arena].saturating_add(temporary.offset)))
                }
                Place::Local(_) | Place::Workspace(_) => None,
            });
            let cost = choice.cost(&self.planner, group);
            let workers = if options.one_core { 1 } else { cost.workers().min(seats()).min(self.threads.count()) };
            Launch { kernel: choice.compile(&self.planner, group, workers), cost, sources: sources.collect(), workers }
        };
        let launches: Vec<_> = program.groups.iter().zip(choices).map(launch).collect();
        let workspace = launches.iter().map(Launch::workspace).max().unwrap_or(0);
        Ok(Box::new(Pipeline { launches, threads: Arc::clone(&self.threads), arena, workspace }))
    }

    fn table_rates(&self, dtype: DType) -> Rates {
        block_sparse::rates(dtype)
    }

    fn table_workspace(&self, program: &TableProgram) -> usize {
        block_sparse::workspace(self.planner.isa, program)
    }

    fn compile_tables(&self, program: TableProgram) -> Result<Box<dyn Executable>> {
        Ok(Box::new(block_sparse::Tables::new(self.planner.isa, program, &self.threads)))
    }

    fn reserve(&self, bytes: usize) -> Result<Option<Box<dyn std::any::Any>>> {
        let reservation =
            memory::Reservation::new(bytes.saturating_add(LINE)).ok_or_else(|| memory::exhausted(bytes))?;
        Ok(Some(Box::new(reservation)))
    }

    fn cores(&self) -> Option<Cores> {
        Some(Cores { count: seats(), cache_bytes: cache::l2_bytes() })
    }

    fn on_cores(&self, most: usize, work: &(dyn Fn() + Sync)) {
        Stop::with(|stop| self.threads.run(most.min(self.threads.count()), &|_| stop.watch(work)));
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
