//! Planning and running.

use einfold::{Einsum, Error, ResultLayout, TensorDesc, View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::device::Device;
use crate::error::OrRaise;
use crate::gradient::Gradients;
use crate::order::Options;
use crate::signature::Signature;
use crate::tensor::{self, Lent, Tensor, Views, as_operands, lend};
use crate::{arrays, interrupt};

/// Results from this many bytes on come from the engine's pool, whose pages are already mapped.
const POOLED_BYTES: usize = 128 << 10;
/// A shorter run keeps the interpreter, as taking it back from another thread can cost far more than the run.
const BRIEF_SECONDS: f64 = 5e-6;
/// A longer run watches for Ctrl-C, and so waits for a GPU.
const LONG_SECONDS: f64 = 0.2;

/// `"C"`, `"F"`, `"K"`, or the signature of the output.
#[derive(FromPyObject)]
enum Layout<'py> {
    Order(String),
    Like(Bound<'py, Signature>),
}

/// The shape of the result, or the exception for operands that do not fit the expression.
#[pyfunction]
pub fn check(expression: &str, signature: &Signature) -> PyResult<Vec<usize>> {
    Ok(Einsum::parse(expression).and_then(|einsum| einsum.result_desc(&signature.0)).or_raise()?.shape().to_vec())
}

/// Compiled kernels for one expression, one signature and one device.
#[pyclass(frozen, module = "einfold._native")]
pub struct Plan {
    plan: einfold::Plan,
    output: TensorDesc,
    /// The modelled time of a run.
    #[pyo3(get)]
    seconds: f64,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(
        expression: &str,
        signature: &Bound<'_, Signature>,
        layout: Layout<'_>,
        device: &Device,
        options: Options,
        wanted_bytes: Option<usize>,
        constants: Vec<(usize, Bound<'_, Tensor>)>,
    ) -> PyResult<Plan> {
        let py = signature.py();
        let layout = match layout {
            Layout::Order(order) if order == "C" => ResultLayout::RowMajor,
            Layout::Order(order) if order == "F" => ResultLayout::ColumnMajor,
            Layout::Order(_) => ResultLayout::Free,
            Layout::Like(output) => output.get().0.first().cloned().map_or(ResultLayout::RowMajor, ResultLayout::Like),
        };
        let mut einsum = options.apply(Einsum::parse(expression).or_raise()?.result_layout(layout))?;
        for (position, constant) in &constants {
            einsum = einsum.constant(*position, constant.get().own()?);
        }
        let (descs, device) = (signature.get().0.clone(), device.0.clone());
        let plan = interrupt::detached(py, options.search.is_some(), move || {
            fitted(einsum, wanted_bytes, options.max_bytes, |einsum| einsum.plan(&descs, &device))
        })?;
        Ok(Plan { output: plan.output_desc(), seconds: plan.modelled_seconds(), plan })
    }

    /// The result as a new NumPy array, or as a scalar if it has no axis.
    fn run<'py>(&self, operands: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let py = operands.py();
        let objects: SmallVec<[_; 4]> = operands.iter().collect();
        let mut views = Views::new();
        lend(&objects, &mut views)?;
        let dense = self.output.is_row_major() || self.output.is_column_major();
        if self.plan.device().is_cpu() && dense && self.output.len() < POOLED_BYTES / self.output.dtype().size() {
            let result = arrays::empty(py, &self.output)?;
            // SAFETY: the array is new and was made from this descriptor. The run writes it before anything reads it.
            let sink = unsafe { ViewMut::from_raw(arrays::origin(&result), self.output.clone()) };
            self.write(py, &views, &mut sink.or_raise()?)?;
            return arrays::returned(result);
        }
        let (plan, cpu) = (&self.plan, &einfold::Device::cpu());
        let result = match self.is_long() {
            true => interrupt::watched(py, |watcher| plan.job(&as_operands(&views)).progress(watcher).run()?.to(cpu))?,
            false => py.detach(|| plan.run(&as_operands(&views))?.to(cpu)).or_raise()?,
        };
        arrays::returned(tensor::into_array(py, result)?)
    }

    /// The part of the result that a range of slices makes.
    fn run_slices<'py>(&self, operands: &Bound<'py, PyTuple>, start: u64, stop: u64) -> PyResult<Bound<'py, PyAny>> {
        let objects: Vec<_> = operands.iter().collect();
        let mut views = Views::new();
        lend(&objects, &mut views)?;
        let run = || self.plan.job(&as_operands(&views)).run_slices(start..stop)?.to(&einfold::Device::cpu());
        Ok(tensor::into_array(operands.py(), operands.py().detach(run).or_raise()?)?.into_any())
    }

    fn run_into(&self, operands: &Bound<'_, PyTuple>, out: &Bound<'_, PyAny>) -> PyResult<()> {
        if !Tensor::is_separate(out, operands)? {
            return Err(PyValueError::new_err("the output overlaps an operand"));
        }
        let objects: SmallVec<[_; 4]> = operands.iter().collect();
        let mut views = Views::new();
        lend(&objects, &mut views)?;
        // SAFETY: the overlap was just ruled out.
        self.write(out.py(), &views, &mut unsafe { Lent::new(out)?.sink() }?)
    }

    fn gradients(&self, py: Python<'_>, operands: Vec<usize>) -> PyResult<Gradients> {
        py.detach(|| self.plan.gradient(&operands)).or_raise().map(Gradients)
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.output.shape())
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        arrays::name(self.output.dtype())
    }

    #[getter]
    fn peak_memory(&self) -> usize {
        self.plan.peak_memory()
    }

    #[getter]
    fn path(&self) -> Vec<Vec<usize>> {
        self.plan.order().path()
    }

    #[getter]
    fn flops(&self) -> f64 {
        self.plan.flops()
    }

    #[getter]
    fn largest_intermediate(&self) -> f64 {
        self.plan.order().log2_size().exp2()
    }

    #[getter]
    fn slices(&self) -> u64 {
        self.plan.slices()
    }

    fn to_json(&self) -> String {
        self.plan.order().to_json()
    }

    fn __str__(&self) -> String {
        self.plan.to_string()
    }
}

impl Plan {
    /// Whether a run can be stopped, and is worth watching for Ctrl-C.
    fn is_long(&self) -> bool {
        self.seconds > LONG_SECONDS && (self.plan.device().is_cpu() || self.plan.slices() > 1)
    }

    #[inline]
    fn write(&self, py: Python<'_>, views: &[View<'_>], sink: &mut ViewMut<'_>) -> PyResult<()> {
        if self.is_long() {
            return interrupt::watched(py, |watcher| {
                self.plan.job(&as_operands(views)).progress(watcher).run_into(sink)
            });
        }
        let mut run = || self.plan.run_into(&as_operands(views), sink);
        if self.seconds < BRIEF_SECONDS && self.plan.device().is_cpu() { run() } else { py.detach(run) }.or_raise()
    }
}

/// A plan within `most` bytes, and within `wanted` or else as small as can be.
fn fitted(
    einsum: Einsum,
    wanted: Option<usize>,
    most: Option<usize>,
    make: impl Fn(&Einsum) -> einfold::Result<einfold::Plan>,
) -> einfold::Result<einfold::Plan> {
    let attempt = |limit: Option<usize>| make(&limit.into_iter().fold(einsum.clone(), Einsum::memory_limit));
    match attempt(wanted.into_iter().chain(most).min()) {
        Err(Error::MemoryLimit { needed, .. }) if wanted.is_some() && most.is_none_or(|most| needed <= most) => {
            attempt(Some(needed))
        }
        outcome => outcome,
    }
}
