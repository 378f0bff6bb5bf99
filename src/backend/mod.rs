//! Steps to kernels: the trait that each kind of device implements.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod fence;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod gpu;
mod host;
mod machine;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod profile;
pub(crate) mod stop;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::any::Any;
use std::sync::Arc;

pub(crate) use fence::Fence;
pub(crate) use host::HostBuffer;

use crate::error::Result;
use crate::program::block_sparse::{Rates, TableProgram};
use crate::program::{CostModel, Program};
use crate::types::{DType, Scalar};

/// What a device is and can do, as plain data.
#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    /// As `--device` takes it: `cpu`, `cuda:0`, `wgpu:1`.
    pub name: String,
    /// The hardware, its limits and its features, on one line.
    pub description: String,
    /// Bytes in all, not bytes free, so that plans repeat.
    pub total_memory: usize,
    /// Whether buffers are [`Buffer::Host`].
    pub is_host: bool,
    /// Whether kernels rely on `Access::aligned`, so that an argument's offset selects the executable.
    pub needs_alignment: bool,
    /// The dtypes that the device lacks, each with the missing feature.
    pub unsupported: Vec<(DType, String)>,
}

/// Memory that a backend allocated or was handed. Queued work keeps it alive after it is dropped.
pub(crate) enum Buffer {
    Host(HostBuffer),
    /// The backend's own type. It starts on an `ALIGNMENT` boundary.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "only a GPU makes one"))]
    Device(Box<dyn Any + Send + Sync>),
}

/// Memory that is borrowed for one call.
#[derive(Clone, Copy)]
pub(crate) enum Memory<'a> {
    /// Aligned for the scalar part of the dtype, and no further.
    Host(*mut u8),
    Device(&'a (dyn Any + Send + Sync)),
}

/// One argument of a run.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub memory: Memory<'a>,
    /// The origin, in elements from the start of the memory.
    pub offset: usize,
}

impl Buffer {
    #[inline]
    pub fn memory(&self) -> Memory<'_> {
        match self {
            Buffer::Host(buffer) => Memory::Host(buffer.as_ptr()),
            Buffer::Device(buffer) => Memory::Device(buffer.as_ref()),
        }
    }
}

/// Choices that change how a program is compiled, but not what it means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct CompileOptions {
    /// Time the best few kernels for each group, and keep the winner.
    pub tune: bool,
    /// Have the kernels for the exact shapes ready on return. Otherwise a GPU may start with generic kernels, which give
    /// the same bits.
    pub specialize: bool,
    /// The most bytes that a run may lease. Generic kernels may need more than `Program::peak`.
    pub memory_limit: Option<usize>,
    /// Whether a run keeps to the thread that calls it, as others run on the other [`Cores`].
    pub one_core: bool,
}

/// The parts of a device that can each run a program of their own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cores {
    /// The most that do so at once. It does not depend on a number of threads that the user chose, so plans do not.
    pub count: usize,
    /// The bytes of the largest cache that each has to itself.
    pub cache_bytes: usize,
}

/// One device.
pub(crate) trait Backend: CostModel + Any + Send + Sync {
    fn capabilities(&self) -> &Capabilities;

    /// Memory with unspecified contents. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// A new buffer that holds `bytes`.
    fn upload(&self, bytes: &[u8]) -> Result<Buffer>;

    /// Fills `into` from byte `start` of `memory` on, after all the work that was queued before.
    ///
    /// # Safety
    /// `memory` is this device's, and those bytes lie inside it and have been written.
    unsafe fn download(&self, memory: Memory<'_>, start: usize, into: &mut [u8]) -> Result<()>;

    /// `program` was lowered with this backend as its cost model.
    fn compile(&self, program: &Program, options: CompileOptions) -> Result<Box<dyn Executable>>;

    /// The prices of tables of problems in f32, f64, c64 or c128.
    fn table_rates(&self, dtype: DType) -> Rates;

    /// The bytes that a run of `program` leases beside its temporaries.
    fn table_workspace(&self, _program: &TableProgram) -> usize {
        0
    }

    /// `program` was lowered with this backend's [`Backend::table_rates`].
    fn compile_tables(&self, program: TableProgram) -> Result<Box<dyn Executable>>;

    /// Says that the calling thread will run many programs that lease up to `bytes`, until it drops the answer. A
    /// backend that would otherwise keep a spare block of each size can then use one for all.
    fn reserve(&self, _bytes: usize) -> Result<Option<Box<dyn Any>>> {
        Ok(None)
    }

    /// How many windows on its tensors a step may read beyond the few tensors that every device binds.
    fn spare_windows(&self) -> usize {
        0
    }

    /// `None` if the device runs one program at a time.
    fn cores(&self) -> Option<Cores> {
        None
    }

    /// Calls `work` on at least one of the [`Cores`], and on as many as are free up to `most`.
    fn on_cores(&self, _most: usize, work: &(dyn Fn() + Sync)) {
        work();
    }

    /// Waits for all queued work, and reports its failure.
    fn synchronize(&self) -> Result<()>;

    /// Whether the work that this thread queues now is recorded for later, and not run.
    fn is_recording(&self) -> bool {
        false
    }

    /// A fence behind all queued work; `None` if that work is done.
    fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        self.synchronize().map(|()| None)
    }

    /// A [`Backend::fence`] that is only polled, and so may be cheaper. It must not be asked while work is recorded.
    fn marker(&self) -> Result<Option<Arc<dyn Fence>>> {
        self.fence()
    }
}

/// A compiled program. It holds no operand and no scratch memory, and many threads may run it at once.
pub(crate) trait Executable: Any + Send + Sync {
    /// The bytes of scratch memory that a caller may bring. 0 if the run needs none, or can only use its own.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The kernel family that runs each group, where that is known better than the program's estimates have it.
    fn families(&self) -> &[&'static str] {
        &[]
    }

    /// About the host memory that the executable holds, for the cache of plans.
    fn footprint(&self) -> usize {
        size_of_val(self)
    }

    /// Runs every group, in `scratch` or else in at most `Program::peak` leased bytes. The CPU finishes first; a GPU
    /// queues the work.
    ///
    /// # Safety
    /// There is a binding for each `Place::Argument` and a scalar for each index that the program names. Each binding
    /// is this device's memory, holds every element that the steps address, and is aligned as they say if the device
    /// `needs_alignment`. Nothing else writes an argument during the run, or reads one that the program writes.
    /// Any `scratch` is this device's memory too, with its offset in bytes. It starts on a 256-byte
    /// boundary and has `scratch_bytes` bytes that nothing else uses during the run; on the host they are initialised.
    unsafe fn run_in(&self, arguments: &[Binding<'_>], scalars: &[Scalar], scratch: Option<Binding<'_>>) -> Result<()>;

    /// # Safety
    /// As for [`Executable::run_in`].
    #[cfg_attr(not(feature = "wgpu"), allow(dead_code, reason = "only tuners and tests run without a plan"))]
    unsafe fn run(&self, arguments: &[Binding<'_>], scalars: &[Scalar]) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe { self.run_in(arguments, scalars, None) }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
