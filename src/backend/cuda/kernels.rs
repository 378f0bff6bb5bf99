//! Compiled kernels: in memory, else prebuilt, else on disk, else from NVRTC.

use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};
use rustc_hash::FxHashMap;

use super::disk::Disk;
use super::driver::{self, Context, Handle};
use super::nvrtc::Compiler;
use super::operation::Code;
use super::{lock, prebuilt};
use crate::backend::gpu::background;
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::parallel::in_parallel;

/// The most kernels that stay loaded when no plan holds them.
const CAPACITY: usize = 1024;

/// A loaded kernel.
pub(crate) struct Function {
    context: &'static Context,
    module: Handle<sys::CUmod_st>,
    pub handle: Handle<sys::CUfunc_st>,
    pub name: &'static str,
    pub threads: u32,
    pub shared_bytes: u32,
    /// How many of its blocks the card runs at once.
    pub resident_blocks: usize,
    /// Whether it waits for the kernel before it by itself, so that its launch may overlap that kernel.
    pub starts_early: bool,
}

impl Function {
    pub(super) fn load(context: &'static Context, code: &Code, image: &[u8]) -> Result<Function> {
        let check = |status: CUresult| match status {
            CUresult::CUDA_SUCCESS => Ok(()),
            _ if driver::is_fatal(status) => context.check("loading a kernel", status),
            _ => Err(Error::Compilation { kernel: code.name().into(), log: driver::describe(status) }),
        };
        let (_entered, mut module, mut blocks) = (context.enter(), ptr::null_mut(), 0);
        // SAFETY: the image is a whole output of NVRTC.
        check(unsafe { sys::cuModuleLoadData(&mut module, image.as_ptr().cast()) })?;
        let (name, threads, shared_bytes) = (code.name(), code.threads() as u32, code.shared_bytes() as u32);
        let (module, handle) = (Handle(module), Handle(ptr::null_mut()));
        let mut function =
            Function { context, module, handle, name, threads, shared_bytes, resident_blocks: 0, starts_early: false };
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the module is loaded, and each call writes only through the pointer that it is given.
        unsafe {
            check(sys::cuModuleGetFunction(&mut function.handle.0, function.module.0, name.as_ptr()))?;
            let (handle, limit) =
                (function.handle.0, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
            check(sys::cuFuncSetAttribute(handle, limit, shared_bytes as i32))?;
            let shared_bytes = shared_bytes as usize;
            check(sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, handle, threads as i32, shared_bytes))?;
        }
        let mut compiled_for = 0;
        let version = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
        // SAFETY: as above.
        check(unsafe { sys::cuFuncGetAttribute(&mut compiled_for, version, function.handle.0) })?;
        function.starts_early = compiled_for >= 90;
        function.resident_blocks = blocks.max(1) as usize * context.hardware.multiprocessors;
        Ok(function)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.context.retire(Handle(self.module.0));
    }
}

/// Empty until the kernel is loaded. Its lock makes threads that want the same kernel compile it once.
type Slot = Arc<Mutex<Option<Arc<Function>>>>;

/// NVRTC, set up for one card.
pub(crate) struct Toolchain {
    compiler: Compiler,
    target: String,
    /// All that an image or a timing depends on, beside the source.
    pub stamp: String,
}

pub(crate) struct Kernels {
    toolchain: OnceLock<Toolchain>,
    pub disk: Option<Disk>,
    loaded: Cache<Code, Slot>,
}

impl Kernels {
    pub fn new() -> Kernels {
        Kernels { toolchain: OnceLock::new(), disk: Disk::from_environment(), loaded: Cache::new(CAPACITY) }
    }

    /// Loads NVRTC when it is first wanted. That takes 15 ms, or 200 ms from a cold disk, and prebuilt kernels need none.
    pub fn toolchain(&self, context: &Context) -> Result<&Toolchain> {
        if let Some(toolchain) = self.toolchain.get() {
            return Ok(toolchain);
        }
        let compiler = Compiler::load_for(context.hardware.arch, context.version / 1000)?;
        background::guard_exit();
        let (major, minor) = compiler.version;
        let target = compiler.target(context.hardware.arch).unwrap_or_default();
        let stamp = format!("{}, driver {}, NVRTC {major}.{minor}", context.product, context.version);
        Ok(self.toolchain.get_or_init(|| Toolchain { compiler, target, stamp }))
    }

    fn slot(&self, code: &Code) -> Slot {
        self.loaded.get(code).unwrap_or_else(|| {
            let slot = Slot::default();
            self.loaded.insert(code.clone(), slot.clone(), 1);
            // Another thread may have been first.
            self.loaded.get(code).unwrap_or(slot)
        })
    }

    fn build(&self, context: &'static Context, code: &Code) -> Result<Function> {
        let source = code.source();
        let load = |image: Option<Vec<u8>>| Function::load(context, code, &image?).ok();
        if let Some(function) = load(prebuilt::image(&source, context.hardware.arch)) {
            return Ok(function);
        }
        let Toolchain { compiler, target, stamp } = self.toolchain(context)?;
        let target = target.clone() + if code.is_specific() { "a" } else { "" };
        let key = format!("kernel for {target}, {stamp}\n{source}");
        if let Some(function) = load(self.disk.as_ref().and_then(|disk| disk.read(&key))) {
            return Ok(function);
        }
        tracing::debug!(kernel = code.name(), "compiling");
        let image = compiler.compile(code.name(), &source, &target)?;
        self.disk.iter().for_each(|disk| disk.write(&key, &image));
        Function::load(context, code, &image)
    }

    /// The function for each of `codes`. Those that are new compile in parallel.
    pub fn get(&self, context: &'static Context, codes: &[&Code]) -> Vec<Result<Arc<Function>>> {
        let mut seen: FxHashMap<&Code, Slot> = FxHashMap::default();
        let slots: Vec<Slot> =
            codes.iter().map(|code| seen.entry(code).or_insert_with(|| self.slot(code)).clone()).collect();
        let fill = |code: &Code, slot: &Slot| {
            let mut slot = lock(slot);
            match &*slot {
                Some(function) => Ok(function.clone()),
                None => Ok(slot.insert(Arc::new(self.build(context, code)?)).clone()),
            }
        };
        let missing: Vec<_> =
            seen.iter().filter(|(_, slot)| slot.try_lock().is_ok_and(|slot| slot.is_none())).collect();
        // Background threads are many already.
        if missing.len() > 1 && !background::is_worker() {
            // A failure is met again below, and reported there.
            in_parallel(std::thread::available_parallelism().map_or(1, usize::from), missing.len(), |at| {
                drop(fill(missing[at].0, missing[at].1))
            });
        }
        codes.iter().zip(&slots).map(|(code, slot)| fill(code, slot)).collect()
    }
}
