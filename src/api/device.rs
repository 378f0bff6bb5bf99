//! Devices, and how one is found.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use crate::backend::{self, Backend};
use crate::error::{Error, Result};
use crate::parallel::{self, MOST_THREADS};
use crate::plan::formula::Verdicts;
use crate::plan::{self, PlanCache};
use crate::types::DType;

/// A place where tensors live and plans run. Clones are the same device.
///
/// ```
/// use einfold::Device;
/// assert_eq!("cpu".parse::<Device>()?, Device::cpu());
/// assert!("tpu".parse::<Device>().is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    backend: Arc<dyn Backend>,
    is_host: bool,
    plans: PlanCache,
    verdicts: Verdicts,
}

static CPU: LazyLock<Device> = LazyLock::new(|| Device::new(backend::cpu::open(Some(Device::default_threads()))));

impl Device {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Device {
        let (plans, verdicts) = Default::default();
        Device(Arc::new(Inner { is_host: backend.capabilities().is_host, backend, plans, verdicts }))
    }

    /// The CPU, on [`Device::default_threads`] threads.
    pub fn cpu() -> Device {
        CPU.clone()
    }

    /// The threads of [`Device::cpu`] and of a search: the environment variable `EINFOLD_NUM_THREADS`, else
    /// `OMP_NUM_THREADS`, else the number of cores. They are read once, and one that is no positive number is skipped.
    ///
    /// ```
    /// assert!(einfold::Device::default_threads() >= 1);
    /// ```
    pub fn default_threads() -> usize {
        parallel::default_threads()
    }

    /// The CPU, on this many threads. It reads and writes the tensors of every other CPU device, and gives the same bits.
    ///
    /// # Errors
    /// [`Error::Descriptor`] unless `threads` is 1 to 4,096.
    pub fn cpu_with_threads(threads: usize) -> Result<Device> {
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(Error::descriptor(format!("{threads} threads were asked for; give 1 to {MOST_THREADS}")));
        }
        Ok(Device::new(backend::cpu::open(Some(threads))))
    }

    /// The CPU, on the threads of a rayon pool. Small calls stay on the caller's thread.
    ///
    /// ```
    /// use einfold::{Device, Einsum, Tensor};
    /// let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    /// let device = Device::cpu_with_pool(pool.into());
    /// let x = Tensor::from_vec(vec![1.0f32; 200 * 200], &[200, 200])?;
    /// let plan = Einsum::parse("ij,jk->ik")?.plan(&[x.desc(), x.desc()], &device)?;
    /// assert_eq!(plan.run(&[&x, &x])?.to_vec::<f32>()?, [200.0; 200 * 200]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    #[cfg(feature = "rayon-1")]
    pub fn cpu_with_pool(pool: Arc<rayon::ThreadPool>) -> Device {
        Device::new(backend::cpu::open_on(pool))
    }

    /// The CUDA card with this ordinal.
    ///
    /// # Errors
    /// [`Error::BackendUnavailable`] if the feature `cuda`, the driver, NVRTC or the card is missing, and
    /// [`Error::Profile`] if the card's stored profile is damaged.
    pub fn cuda(ordinal: usize) -> Result<Device> {
        #[cfg(feature = "cuda")]
        let open = || backend::cuda::open(ordinal);
        #[cfg(not(feature = "cuda"))]
        let open = || Err(not_compiled("cuda"));
        Device::opened_once("cuda", ordinal, open)
    }

    /// The wgpu adapter with this index; the most capable is 0.
    ///
    /// # Errors
    /// [`Error::BackendUnavailable`] if the feature `wgpu` or the adapter is missing, and [`Error::Profile`] if the
    /// adapter's stored profile is damaged.
    pub fn wgpu(index: usize) -> Result<Device> {
        #[cfg(feature = "wgpu")]
        let open = || backend::wgpu::open(index);
        #[cfg(not(feature = "wgpu"))]
        let open = || Err(not_compiled("wgpu"));
        Device::opened_once("wgpu", index, open)
    }

    /// CUDA, else a hardware wgpu adapter, else the CPU. It is the CPU too if the GPU's stored profile is damaged, which
    /// parsing `"auto"` reports.
    pub fn auto() -> Device {
        Device::best().inspect_err(|error| tracing::warn!(%error, "the CPU is used")).unwrap_or_else(|_| Device::cpu())
    }

    /// [`Device::auto`], but a damaged profile is an error, and does not pass for a missing GPU.
    pub(super) fn best() -> Result<Device> {
        let found = |opened: &Result<Device>| matches!(opened, Ok(_) | Err(Error::Profile { .. }));
        let gpu = Some(Device::cuda(0)).filter(found);
        #[cfg(feature = "wgpu")]
        let gpu = gpu.or_else(|| backend::wgpu::has_hardware().then(|| Device::wgpu(0)).filter(found));
        gpu.unwrap_or_else(|| Ok(Device::cpu()))
    }

    /// This device if it has all of `dtypes` and the one that they promote to, and otherwise the CPU, which has all.
    ///
    /// ```
    /// use einfold::{DType, Device};
    /// assert!(Device::auto().or_cpu_for([DType::I32, DType::F32]).supports(DType::F64));
    /// ```
    #[must_use]
    pub fn or_cpu_for(self, dtypes: impl IntoIterator<Item = DType>) -> Device {
        let mut has_all = true;
        let promoted = DType::promote(dtypes.into_iter().inspect(|&dtype| has_all &= self.supports(dtype)));
        if has_all && self.supports(promoted) { self } else { Device::cpu() }
    }

    /// Opens a device when it is first asked for, so that every caller gets the same one.
    fn opened_once(
        kind: &'static str,
        index: usize,
        open: impl FnOnce() -> Result<Arc<dyn Backend>>,
    ) -> Result<Device> {
        static OPEN: Mutex<BTreeMap<(&str, usize), Device>> = Mutex::new(BTreeMap::new());
        let mut devices = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = devices.get(&(kind, index)) {
            return Ok(device.clone());
        }
        Ok(devices.entry((kind, index)).or_insert(Device::new(open()?)).clone())
    }

    /// The name that [`str::parse`] and `--device` take, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.backend().capabilities().name
    }

    /// The hardware, its limits and its features, for people to read.
    pub fn description(&self) -> &str {
        &self.backend().capabilities().description
    }

    /// The device's memory in bytes, used or not.
    pub fn total_memory(&self) -> usize {
        self.backend().capabilities().total_memory
    }

    /// Whether the device's tensors are in the process's own memory.
    #[inline]
    pub fn is_cpu(&self) -> bool {
        self.0.is_host
    }

    /// Whether the device can hold and compute with `dtype`.
    pub fn supports(&self, dtype: DType) -> bool {
        plan::check_dtypes(self.backend().as_ref(), [dtype].into_iter()).is_ok()
    }

    /// Waits for all the work that is queued on the device.
    ///
    /// # Errors
    /// [`Error::Launch`] if some of it failed, and those of [`Device::check_positions`].
    pub fn synchronize(&self) -> Result<()> {
        self.backend().synchronize().and_then(|()| self.check_positions())
    }

    /// Waits for the queued formulas that gather or scatter, and for nothing if there are none. Reading a tensor and
    /// [`Device::synchronize`] do this too.
    ///
    /// # Errors
    /// [`Error::Position`] for the first position that was out of range, in a run from any thread. It is reported once.
    pub fn check_positions(&self) -> Result<()> {
        self.0.verdicts.read(self.backend().as_ref())
    }

    pub(crate) fn verdicts(&self) -> &Verdicts {
        &self.0.verdicts
    }

    #[inline]
    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.0.backend
    }

    pub(crate) fn plans(&self) -> &PlanCache {
        &self.0.plans
    }

    /// The device of borrowed host memory.
    pub(crate) fn host() -> &'static Device {
        &CPU
    }

    /// Checks that this device's kernels can address the memory of `other`.
    #[inline(always)]
    pub(crate) fn check_reaches(&self, other: &Device) -> Result<()> {
        #[cold]
        fn mismatch(expected: &Device, actual: &Device) -> Error {
            Error::DeviceMismatch { expected: expected.to_string(), actual: actual.to_string() }
        }
        if self == other || (self.is_cpu() && other.is_cpu()) { Ok(()) } else { Err(mismatch(self, other)) }
    }
}

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn not_compiled(backend: &'static str) -> Error {
    let remedy = format!("Build einfold with the feature `{backend}`");
    Error::BackendUnavailable { backend, reason: "it is not compiled in".into(), remedy }
}

impl FromStr for Device {
    type Err = Error;

    /// Reads `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `wgpu:N`.
    fn from_str(name: &str) -> Result<Device> {
        let (kind, index) = name.split_once(':').map_or((name, Ok(0)), |(kind, index)| (kind, index.parse()));
        match (kind, index) {
            _ if name == "auto" => Device::best(),
            _ if name == "cpu" => Ok(Device::cpu()),
            ("cuda", Ok(ordinal)) => Device::cuda(ordinal),
            ("wgpu", Ok(index)) => Device::wgpu(index),
            _ => Err(Error::descriptor(format!("`{name}` is no device; use auto, cpu, cuda[:N] or wgpu[:N]"))),
        }
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
