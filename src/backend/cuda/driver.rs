//! The driver: finding a card, its context, and its errors.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};

use super::hardware::Hardware;
use super::lock;
use super::tile::weights::{BUILT_IN, Weights};
use crate::backend::profile::Profile;
use crate::error::{Error, Result};

/// A handle that the driver or cuBLASLt gave out.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: NVIDIA's handles are opaque, and any thread may pass them to the functions that are used here.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// The driver's name and description of a failure.
pub(crate) fn describe(status: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: the driver is loaded, and stores a pointer to a static string or leaves it null.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let remedy = if is_fatal(status) { "; the card is lost to this process, which must be restarted" } else { "" };
    format!("{status:?}: {}{remedy}", text.to_string_lossy())
}

/// Whether the driver fails every later call in the same way. The fault may be that of any library in the process.
pub(crate) fn is_fatal(status: CUresult) -> bool {
    use CUresult::*;
    matches!(
        status,
        CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
    )
}

/// A card's primary context, which other libraries in the process share. It is never released.
pub(crate) struct Context {
    handle: Handle<sys::CUctx_st>,
    pub ordinal: usize,
    /// As `--device` takes it.
    pub name: String,
    pub product: String,
    /// The CUDA version of the driver: 13010 for 13.1.
    pub version: u32,
    pub total_memory: usize,
    pub has_pools: bool,
    pub hardware: Hardware,
    /// Keeps waits for the whole context apart from the recording of graphs, which the driver forbids to overlap.
    recordings: RwLock<()>,
    /// Modules that no launch will use again.
    retired: Mutex<Vec<Handle<sys::CUmod_st>>>,
}

/// While it lives, the context is current on this thread. The caller's own, or none, is put back afterwards.
pub(crate) struct Entered {
    previous: Option<sys::CUcontext>,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread before, or is null.
            unsafe { sys::cuCtxSetCurrent(previous) };
        }
    }
}

pub(crate) fn unavailable(reason: impl Into<String>, remedy: &str) -> Error {
    Error::BackendUnavailable { backend: "cuda", reason: reason.into(), remedy: remedy.into() }
}

fn opening(status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(unavailable(describe(status), "Check that `nvidia-smi` lists the card and that it has free memory")),
    }
}

/// Loads the driver, and returns its CUDA version.
pub(crate) fn start() -> Result<u32> {
    const REMEDY: &str = "Install an NVIDIA driver for CUDA 12 or later";
    // SAFETY: the probe only opens the library.
    if !unsafe { super::libraries::probes::DRIVER() } {
        return Err(unavailable("the NVIDIA driver was not found", REMEDY));
    }
    let mut version = 0;
    // SAFETY: the library is present, and every version has this function.
    opening(unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < 12000 {
        return Err(unavailable(format!("the driver is for CUDA {}", version / 1000), REMEDY));
    }
    // SAFETY: the library is present.
    opening(unsafe { sys::cuInit(0) })?;
    Ok(version as u32)
}

/// The weights of this kind of card, from its stored profile if it has one. A card is opened once, so they are kept for good.
fn weights(product: &str) -> Result<&'static Weights> {
    let stored = Profile { device: product.into(), ..BUILT_IN.profile.clone() }.stored()?;
    let weights = stored.map(Weights::new).transpose().map_err(Error::descriptor)?;
    Ok(weights.map_or(&*BUILT_IN, |weights| Box::leak(Box::new(weights))))
}

fn measure(attribute: impl Fn(sys::CUdevice_attribute) -> usize, weights: &'static Weights) -> Hardware {
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    let arch = (major * 10 + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)) as u32;
    let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).max(1);
    let transfers = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) as f64;
    let pins = transfers * attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) as f64 / 8.0;
    Hardware {
        arch,
        multiprocessors,
        // Neither the boost clock nor the pins' rate is sustained, and some cards report neither.
        clock: (886.0 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) as f64).max(0.5e9),
        bandwidth: (0.9 * pins).max(4e9 * multiprocessors as f64),
        cache_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
        shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN).max(48 << 10),
        fast_f64: attribute(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO) == 2,
        weights,
    }
}

impl Context {
    /// `version` is what [`start`] returned.
    pub fn open(ordinal: usize, version: u32) -> Result<Context> {
        let (mut count, mut device, mut total_memory, mut handle) = (0, 0, 0, ptr::null_mut());
        let mut product = [0u8; 256];
        // SAFETY: the driver has started, and each call writes only through the pointers that it is given.
        unsafe {
            opening(sys::cuDeviceGetCount(&mut count))?;
            if ordinal >= count as usize {
                let reason = format!("there is no card {ordinal}; the driver lists {count}");
                return Err(unavailable(reason, "Choose one that `einfold devices` lists"));
            }
            opening(sys::cuDeviceGet(&mut device, ordinal as i32))?;
            opening(sys::cuDeviceGetName(product.as_mut_ptr().cast(), product.len() as i32 - 1, device))?;
            opening(sys::cuDeviceTotalMem_v2(&mut total_memory, device))?;
            opening(sys::cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above. An attribute that the driver lacks stays 0.
            unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
            value as usize
        };
        let product: String = CStr::from_bytes_until_nul(&product).unwrap_or_default().to_string_lossy().into();
        Ok(Context {
            handle: Handle(handle),
            ordinal,
            name: format!("cuda:{ordinal}"),
            version,
            total_memory,
            has_pools: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0,
            hardware: measure(attribute, weights(&product)?),
            product,
            recordings: RwLock::default(),
            retired: Mutex::default(),
        })
    }

    /// Makes the context current. If that fails, so does the next call, which reports it.
    #[inline]
    pub fn enter(&self) -> Entered {
        let mut current = ptr::null_mut();
        // SAFETY: the context is alive.
        unsafe {
            sys::cuCtxGetCurrent(&mut current);
            if current != self.handle.0 {
                sys::cuCtxSetCurrent(self.handle.0);
            }
        }
        Entered { previous: (current != self.handle.0).then_some(current), thread: PhantomData }
    }

    /// To be held for as long as a stream is captured.
    pub fn recording(&self) -> RwLockReadGuard<'_, ()> {
        self.recordings.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes a module for [`Context::unload_retired`]. Unloading waits for the whole card, which no background thread and
    /// no stream capture may do.
    pub fn retire(&self, module: Handle<sys::CUmod_st>) {
        lock(&self.retired).push(module);
    }

    /// If at least `least` modules are retired and `may_wait` agrees, waits for all streams and unloads them.
    pub fn unload_retired(&self, least: usize, may_wait: impl FnOnce() -> bool) {
        if lock(&self.retired).len() < least || !may_wait() {
            return;
        }
        let modules = std::mem::take(&mut *lock(&self.retired));
        let (_alone, _entered) = (self.recordings.write().unwrap_or_else(PoisonError::into_inner), self.enter());
        // SAFETY: the context is current. Once it is drained, no launch of these modules is queued, and none can follow.
        unsafe {
            if sys::cuCtxSynchronize() == CUresult::CUDA_SUCCESS {
                modules.into_iter().for_each(|module| _ = sys::cuModuleUnload(module.0));
            }
        }
    }

    /// Turns the status of `action` into an error that names it.
    #[inline]
    pub fn check(&self, action: &str, status: CUresult) -> Result<()> {
        if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(self.failure(action, &describe(status))) }
    }

    #[cold]
    pub fn failure(&self, action: &str, log: &str) -> Error {
        Error::Launch { device: self.name.clone(), log: format!("{action}: {log}") }
    }
}
