//! Makes plans, and keeps the recent ones. Only [`Request::plan_attached`] needs the interpreter.

use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use einfold::{DType, Device, Einsum, GradientPlan, ResultLayout, TensorDesc};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use rustc_hash::FxHasher;

use crate::cache::Cache;
use crate::error::Outcome;
use crate::options::{Configured, SoftLimit};
use crate::{interrupt, keep_order};

/// The bytes of the cache unless the user sets them. It is room for some ten thousand plans.
const CACHE_BYTES: usize = 128 << 20;

/// A run that a limit has made this many times longer gets a warning.
const WARNING_SLOWDOWN: f64 = 1000.0;

/// By a hash of the request, so that a hit allocates nothing. An entry holds its whole request, to compare.
static CACHE: LazyLock<Cache<u64, Arc<Planned>>> = LazyLock::new(|| Cache::new(CACHE_BYTES));

#[pyfunction]
pub fn set_plan_cache_bytes(bytes: usize) {
    CACHE.set_capacity(bytes);
    // The engine keeps the plans of block-sparse tensors itself.
    crate::device::cpu().set_plan_cache_bytes(bytes);
}

/// What a plan writes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Target {
    /// A new result in NumPy's order `C`, `F`, `A` or `K`.
    Order(u8),
    /// A given output.
    Like(TensorDesc),
    /// The gradients of these operands, for a row-major result.
    Gradients(smallvec::SmallVec<[usize; 4]>),
}

/// All that a plan depends on.
pub struct Request<'a, Descs> {
    pub expression: &'a str,
    pub options: &'a str,
    pub inputs: Descs,
    pub target: Target,
    pub device: &'a Device,
}

/// A plan, with its request and with what every run asks of it.
pub struct Planned {
    expression: String,
    options: String,
    inputs: Vec<TensorDesc>,
    target: Target,
    pub plan: einfold::Plan,
    /// For [`Target::Gradients`].
    pub gradients: Option<GradientPlan>,
    pub output: TensorDesc,
    /// The modelled time of a run.
    pub seconds: f64,
    /// What a memory limit has done to the plan, where the user should know.
    warning: Option<CString>,
}

impl<'a, Descs: Iterator<Item = &'a TensorDesc> + Clone> Request<'a, Descs> {
    #[inline]
    fn key(&self) -> u64 {
        let mut hasher = FxHasher::default();
        (self.expression, self.options, &self.target, self.device).hash(&mut hasher);
        self.inputs.clone().for_each(|desc| desc.hash(&mut hasher));
        hasher.finish()
    }

    #[inline]
    fn find(&self, key: u64) -> Option<Arc<Planned>> {
        CACHE.get(&key).filter(|own| {
            (&*own.expression, &*own.options, &own.target) == (self.expression, self.options, &self.target)
                && own.plan.device() == self.device
                && own.inputs.iter().eq(self.inputs.clone())
        })
    }

    /// The plan, from the cache or into it.
    pub fn plan(&self) -> Outcome<Arc<Planned>> {
        let key = self.key();
        self.find(key).map_or_else(|| Ok(keep(key, self.draft(&[])?.finish()?)), Ok)
    }

    /// As [`Request::plan`], but it releases the interpreter while it plans, and gives the plan's warning.
    #[inline]
    pub fn plan_attached(&self, py: Python<'_>) -> PyResult<Arc<Planned>> {
        let key = self.key();
        let planned = match self.find(key) {
            Some(planned) => planned,
            None => keep(key, self.draft(&[])?.finish_attached(py)?),
        };
        planned.warn(py)?;
        Ok(planned)
    }

    /// A plan that holds these operands, by rising position, and is not cached. The request's inputs are the others.
    pub fn plan_with_constants(&self, py: Python<'_>, constants: &[(usize, &einfold::Tensor)]) -> PyResult<Planned> {
        let planned = self.draft(constants)?.finish_attached(py)?;
        planned.warn(py)?;
        Ok(planned)
    }

    #[cold]
    fn draft(&self, constants: &[(usize, &einfold::Tensor)]) -> Outcome<Draft> {
        let inputs: Vec<_> = self.inputs.clone().cloned().collect();
        let (einsum, all) = (Einsum::parse(self.expression)?, |is: fn(&TensorDesc) -> bool| inputs.iter().all(is));
        // The options come first, since they may name the result's dtype.
        let Configured { einsum, max_bytes, soft_limit, searches } =
            Configured::new(einsum, inputs.len() + constants.len(), self.options)?;
        let layout = match &self.target {
            Target::Like(output) => ResultLayout::Like(output.clone()),
            Target::Order(b'K') if constants.is_empty() && !all(TensorDesc::is_row_major) => {
                keep_order::layout(self.expression, &inputs, &einsum.result_desc(&inputs)?)?
            }
            Target::Order(b'A') if all(TensorDesc::is_column_major) => ResultLayout::ColumnMajor,
            Target::Order(b'F') => ResultLayout::ColumnMajor,
            Target::Order(_) | Target::Gradients(_) => ResultLayout::RowMajor,
        };
        let einsum = einsum.result_layout(layout).specialize(false);
        let einsum = constants.iter().fold(einsum, |einsum, &(position, tensor)| einsum.constant(position, tensor));
        Ok(Draft {
            configured: Configured { einsum, max_bytes, soft_limit, searches },
            constants: constants.iter().map(|(_, tensor)| tensor.desc()).collect(),
            expression: self.expression.into(),
            options: self.options.into(),
            target: self.target.clone(),
            device: self.device.clone(),
            inputs,
        })
    }
}

fn keep(key: u64, planned: Planned) -> Arc<Planned> {
    let (bytes, planned) = (planned.footprint(), Arc::new(planned));
    CACHE.insert(key, Arc::clone(&planned), bytes);
    planned
}

/// A request that owns its parts, so that another thread can plan it.
struct Draft {
    configured: Configured,
    constants: Vec<TensorDesc>,
    expression: String,
    options: String,
    inputs: Vec<TensorDesc>,
    target: Target,
    device: Device,
}

impl Draft {
    fn finish_attached(self, py: Python<'_>) -> PyResult<Planned> {
        interrupt::detached(py, self.configured.searches, move || self.finish())
    }

    fn finish(self) -> Outcome<Planned> {
        let Draft { configured, constants, expression, options, inputs, target, device } = self;
        let every = || inputs.iter().chain(&constants);
        let size = DType::promote(every().map(TensorDesc::dtype)).size();
        let einsum = configured.max_bytes.into_iter().fold(configured.einsum, Einsum::memory_limit);
        let (einsum, wanted_bytes) = match configured.soft_limit {
            None => (einsum, usize::MAX),
            Some(SoftLimit::MaxInput) => {
                (einsum.max_intermediate(every().map(TensorDesc::len).max().unwrap_or(0).max(1) as u64), usize::MAX)
            }
            Some(SoftLimit::Elements(elements)) => {
                (einsum.soft_memory_limit(elements.saturating_mul(size)), elements.saturating_mul(size))
            }
        };
        let plan = einsum.plan(&inputs, &device)?;
        let gradients = if let Target::Gradients(wanted) = &target { Some(plan.gradient(wanted)?) } else { None };
        let (output, seconds, warning) = (plan.output_desc(), plan.modelled_seconds(), warning(&plan, wanted_bytes));
        Ok(Planned { expression, options, inputs, target, plan, gradients, output, seconds, warning })
    }
}

fn warning(plan: &einfold::Plan, wanted_bytes: usize) -> Option<CString> {
    let (peak, slowdown, seconds) = (plan.peak_memory(), plan.slowdown(), plan.modelled_seconds());
    let mut sentences = Vec::new();
    if peak > wanted_bytes {
        sentences.push(format!(
            "memory_limit bounds each intermediate here, as a total of {wanted_bytes} bytes cannot be met or would \
             make the run 100 times longer. Together they take {peak} bytes; max_bytes is a hard total."
        ));
    }
    if slowdown > WARNING_SLOWDOWN {
        sentences.push(format!(
            "The memory limit or the slices make this run {slowdown:.1e} times longer: about {seconds:.1e} seconds."
        ));
    }
    CString::new(sentences.join(" ")).ok().filter(|text| !text.is_empty())
}

impl Planned {
    /// About the host bytes that the entry holds. Gradients are compiled later, with twice the steps of the plan.
    fn footprint(&self) -> usize {
        let request = self.expression.len() + self.options.len() + size_of_val(&self.inputs[..]);
        size_of::<Planned>() + request + self.plan.footprint() * if self.gradients.is_some() { 3 } else { 1 }
    }

    #[inline]
    fn warn(&self, py: Python<'_>) -> PyResult<()> {
        let Some(text) = &self.warning else { return Ok(()) };
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), text, users_level(py)?)
    }
}

/// The stack level of the innermost frame outside this package, at which a warning should point.
#[cold]
fn users_level(py: Python<'_>) -> PyResult<i32> {
    let (mut frame, mut level) = (py.import("sys")?.call_method0("_getframe")?, 1);
    while !frame.is_none() {
        let module = frame.getattr("f_globals")?.call_method1("get", ("__name__",))?;
        if !module.extract::<&str>().is_ok_and(|name| name.starts_with("einfold.")) {
            break;
        }
        (frame, level) = (frame.getattr("f_back")?, level + 1);
    }
    Ok(level)
}
