//! Formulas. Each call names its formula by the text and by options, which are a text too, so that the operators of
//! PyTorch and XLA can carry both.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use einfold::{Formula, Output, Precision, Scalar, TensorDesc, ViewMut};
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyComplex;

use crate::cache::Cache;
use crate::call::{Object, unobserved};
use crate::device::{self, Device};
use crate::error::{Failure, OrRaise, Outcome};
use crate::lent::{Lent, Loans, Views, as_operands, sources};
use crate::tensor::lend_all;
use crate::torch::Torch;
use crate::torch_kernels::Borrowed;
use crate::{arrays, run};

/// The bytes of text whose parsed formulas are kept: room for some thousand ordinary ones.
const KEPT_TEXT_BYTES: usize = 2 << 20;

/// The most plans for which one formula keeps the work on its constants.
const PREPARED_PLANS: usize = 8;

/// A formula, and the names of the tensors and numbers that a call passes, in their order.
pub struct Described {
    formula: Formula,
    tensors: Vec<String>,
    numbers: Vec<String>,
}

impl Described {
    /// `options` is words of the form `key=item,item`.
    pub fn new(text: &str, options: &str) -> Outcome<Arc<Described>> {
        static KNOWN: LazyLock<Cache<[String; 2], Arc<Described>>> = LazyLock::new(|| Cache::new(KEPT_TEXT_BYTES));
        KNOWN.get_or_make([text.to_owned(), options.to_owned()], |_| {
            let (mut formula, mut tensors, mut numbers) = (Formula::parse(text)?.specialize(false), vec![], vec![]);
            for word in options.split_whitespace() {
                let unknown = || Failure::Options(word.to_owned());
                let (key, items) = word.split_once('=').ok_or_else(unknown)?;
                let items: Vec<&str> = items.split(',').filter(|item| !item.is_empty()).collect();
                match (key, &items[..]) {
                    ("extent", [index, extent]) => {
                        formula = formula.extent(index, extent.parse().map_err(|_| unknown())?)
                    }
                    ("outputs", names) => formula = formula.outputs(names),
                    ("gradient", names) => formula = formula.gradient(names)?,
                    ("max_bytes", [bytes]) => formula = formula.memory_limit(bytes.parse().map_err(|_| unknown())?),
                    ("precision", ["tf32"]) => formula = formula.precision(Precision::Tf32),
                    ("tensors", names) => tensors.extend(names.iter().map(|&name| name.to_owned())),
                    ("number", &[name, kind]) => {
                        formula = formula.number(name, einfold::DType::from_name(kind).ok_or_else(unknown)?);
                        numbers.push(name.to_owned());
                    }
                    _ => return Err(unknown()),
                }
            }
            Ok((Arc::new(Described { formula, tensors, numbers }), text.len() + options.len()))
        })
    }

    fn named(&self, descs: impl Iterator<Item = TensorDesc>) -> Vec<(&str, TensorDesc)> {
        self.tensors.iter().map(String::as_str).zip(descs).collect()
    }

    pub fn plan(&self, loans: &Loans<'_>, device: &einfold::Device) -> einfold::Result<einfold::FormulaPlan> {
        self.formula.plan(&self.named(loans.iter().map(|loan| loan.desc.clone())), device)
    }

    pub fn numbers(&self, values: Vec<Scalar>) -> Vec<(&str, Scalar)> {
        self.numbers.iter().map(String::as_str).zip(values).collect()
    }
}

/// The results' memory for writing; `None` if one is read-only, or overlaps an operand or another result.
pub fn sinks<'a>(mut results: Loans<'a>, operands: &Loans<'_>) -> Option<einfold::Result<Vec<ViewMut<'a>>>> {
    let mut sinks = Vec::new();
    while let Some(result) = results.pop() {
        let result = Some(result).filter(|result| result.is_separate(operands) && result.is_separate(&results))?;
        // SAFETY: an overlap was just ruled out.
        sinks.push(unsafe { result.try_sink() }?);
    }
    Some(sinks.into_iter().rev().collect())
}

pub fn as_outputs<'a>(sinks: &'a mut [ViewMut<'_>]) -> Vec<&'a mut dyn Output> {
    sinks.iter_mut().map(|sink| sink as &mut dyn Output).collect()
}

fn scalars(numbers: &[Bound<'_, PyAny>]) -> PyResult<Vec<Scalar>> {
    let scalar = |number: &Bound<'_, PyAny>| match number.cast::<PyComplex>() {
        Ok(complex) => Ok(Scalar::complex(complex.real(), complex.imag())),
        Err(_) if number.is_instance_of::<pyo3::types::PyInt>() => {
            number.extract::<i64>().map(Scalar::from).map_err(|_| {
                PyOverflowError::new_err(format!(
                    "the operand {number} does not fit i64; give a float or a NumPy scalar"
                ))
            })
        }
        Err(_) => number.extract::<f64>().map(Scalar::from),
    };
    numbers.iter().map(scalar).collect()
}

type Forms = Vec<(Vec<usize>, &'static str)>;

fn forms(descs: &[TensorDesc]) -> Forms {
    descs.iter().map(|desc| (desc.shape().to_vec(), arrays::name(desc.dtype()))).collect()
}

fn descs(tensors: &[(Vec<usize>, String)]) -> PyResult<Vec<TensorDesc>> {
    let desc = |(shape, dtype): &(Vec<usize>, String)| {
        TensorDesc::strided(shape, &vec![0; shape.len()], arrays::named(dtype)?).or_raise()
    };
    tensors.iter().map(desc).collect()
}

/// The text and the extents of the formula for an einsum on tensors of these shapes and dtypes, of which one is sparse.
#[pyfunction]
pub fn sparse_formula(
    expression: &str,
    tensors: Vec<(Vec<usize>, String)>,
    sparse: usize,
) -> PyResult<(String, Vec<(String, usize)>)> {
    let formula = Formula::sparse(expression, &descs(&tensors)?, sparse).or_raise()?;
    Ok((formula.to_string(), formula.extents().to_vec()))
}

/// The names of the operands, and of the results.
#[pyfunction]
pub fn formula_names(text: &str, options: &str) -> PyResult<(Vec<String>, Vec<String>)> {
    let described = Described::new(text, options)?;
    Ok((described.formula.operands(), described.formula.results()))
}

/// The shape and the dtype of each result, for tensors of these shapes and dtypes.
#[pyfunction]
pub fn formula_results(text: &str, options: &str, tensors: Vec<(Vec<usize>, String)>) -> PyResult<Forms> {
    let (described, descs) = (Described::new(text, options)?, descs(&tensors)?);
    Ok(forms(&described.formula.result_descs(&described.named(descs.into_iter())).or_raise()?))
}

/// The names of a formula's constant positions, and the plans in which the work on those is done, the latest first.
#[pyclass(frozen, module = "einfold._native")]
pub struct Constants {
    names: Vec<String>,
    plans: Mutex<Vec<Prepared>>,
}

struct Prepared {
    described: Arc<Described>,
    descs: Vec<TensorDesc>,
    device: einfold::Device,
    plan: einfold::FormulaPlan,
}

#[pymethods]
impl Constants {
    #[new]
    fn new(names: Vec<String>) -> Self {
        Constants { names, plans: Mutex::default() }
    }
}

impl Constants {
    fn plan(
        &self,
        py: Python<'_>,
        described: &Arc<Described>,
        loans: Loans<'_>,
        device: &einfold::Device,
    ) -> einfold::Result<einfold::FormulaPlan> {
        let descs: Vec<TensorDesc> = loans.iter().map(|loan| loan.desc.clone()).collect();
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let fits =
            |own: &&Prepared| Arc::ptr_eq(&own.described, described) && own.descs == descs && own.device == *device;
        if let Some(known) = plans().iter().find(fits) {
            return Ok(known.plan.clone());
        }
        let mut views = Views::new();
        sources(loans, &mut views)?;
        let plan = py.detach(|| {
            let named = described.tensors.iter().map(String::as_str).zip(as_operands(&views));
            let constants: Vec<_> = named.filter(|(name, _)| self.names.iter().any(|own| own == name)).collect();
            described.formula.plan(&described.named(descs.iter().cloned()), device)?.with_constants(&constants)
        })?;
        let mut plans = plans();
        plans.truncate(PREPARED_PLANS - 1);
        plans.insert(
            0,
            Prepared { described: Arc::clone(described), descs, device: device.clone(), plan: plan.clone() },
        );
        Ok(plan)
    }
}

/// A formula that is planned for the layouts of some tensors.
#[pyclass(frozen, module = "einfold._native")]
pub struct FormulaPlan {
    described: Arc<Described>,
    plan: einfold::FormulaPlan,
}

impl FormulaPlan {
    fn of(
        py: Python<'_>,
        [text, options]: [&str; 2],
        loans: Loans<'_>,
        device: &einfold::Device,
        constants: Option<&Constants>,
    ) -> PyResult<Self> {
        let described = Described::new(text, options)?;
        let plan = match constants {
            Some(constants) => constants.plan(py, &described, loans, device),
            None => {
                let descs = described.named(loans.into_iter().map(|loan| loan.desc));
                py.detach(|| described.formula.plan(&descs, device))
            }
        };
        Ok(FormulaPlan { plan: plan.or_raise()?, described })
    }

    fn run_to_numpy<'py>(
        &self,
        py: Python<'py>,
        loans: Loans<'_>,
        numbers: &[Object<'py>],
    ) -> PyResult<Vec<Object<'py>>> {
        let (mut views, numbers) = (Views::new(), self.described.numbers(scalars(numbers)?));
        sources(loans, &mut views).or_raise()?;
        let results = py.detach(|| self.plan.run(&as_operands(&views), &numbers)).or_raise()?;
        results.into_iter().map(|result| run::to_numpy(py, result)).collect()
    }

    fn write(
        &self,
        py: Python<'_>,
        loans: Loans<'_>,
        numbers: &[Object<'_>],
        sinks: &mut [ViewMut<'_>],
    ) -> PyResult<()> {
        let (mut views, numbers) = (Views::new(), self.described.numbers(scalars(numbers)?));
        sources(loans, &mut views).or_raise()?;
        py.detach(|| self.plan.run_into(&as_operands(&views), &numbers, &mut as_outputs(sinks))).or_raise()
    }
}

/// The results on PyTorch's tensors, as new row-major ones.
fn on_tensors<'py>(
    py: Python<'py>,
    borrowed: Borrowed<'_, 'py>,
    call: [&str; 2],
    numbers: &[Object<'py>],
    constants: Option<&Constants>,
) -> PyResult<Vec<Object<'py>>> {
    let plan = FormulaPlan::of(py, call, borrowed.loans.clone(), borrowed.device(), constants)?;
    // SAFETY: the tensors are returned after the run.
    let fresh = plan.plan.result_descs().iter().map(|desc| unsafe { borrowed.fresh(desc.clone()) });
    let (results, mut sinks): (Vec<_>, Vec<_>) = fresh.collect::<PyResult<_>>()?;
    plan.write(py, borrowed.loans, numbers, &mut sinks)?;
    Ok(results)
}

/// The results on plain arrays of NumPy, or on plain tensors of PyTorch that nothing needs to see or record; else `None`.
#[pyfunction]
pub fn call_formula<'py>(
    py: Python<'py>,
    text: &str,
    options: &str,
    tensors: Vec<Object<'py>>,
    numbers: Vec<Object<'py>>,
    constants: Option<&Constants>,
) -> PyResult<Option<Vec<Object<'py>>>> {
    if let Some(loans) = tensors.iter().map(Lent::if_plain).collect::<Option<Loans<'_>>>() {
        let plan = FormulaPlan::of(py, [text, options], loans.clone(), device::cpu(), constants)?;
        return plan.run_to_numpy(py, loans, &numbers).map(Some);
    }
    match unobserved(&tensors)? {
        Some(borrowed) if !Torch::get(py)?.records(tensors.iter())? => {
            on_tensors(py, borrowed, [text, options], &numbers, constants).map(Some)
        }
        _ => Ok(None),
    }
}

/// The kernel of the operator `einfold::formula`.
#[pyfunction]
pub fn torch_formula<'py>(
    py: Python<'py>,
    text: &str,
    options: &str,
    tensors: Vec<Object<'py>>,
    numbers: Vec<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    on_tensors(py, Borrowed::new(Torch::get(py)?, &tensors)?, [text, options], &numbers, None)
}

#[pymethods]
impl FormulaPlan {
    #[new]
    #[pyo3(signature = (text, options, tensors, device, constants=None))]
    fn new(
        py: Python<'_>,
        text: &str,
        options: &str,
        tensors: Vec<Bound<'_, PyAny>>,
        device: &Device,
        constants: Option<&Constants>,
    ) -> PyResult<Self> {
        FormulaPlan::of(py, [text, options], lend_all(&tensors)?, device.engine(), constants)
    }

    /// The shape and the dtype of each result.
    #[getter]
    fn results(&self) -> Forms {
        forms(self.plan.result_descs())
    }

    /// The results as new NumPy arrays.
    fn run<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<Bound<'py, PyAny>>,
        numbers: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.run_to_numpy(py, lend_all(&tensors)?, &numbers)
    }

    /// Writes the results to row-major tensors of their own.
    fn run_into(
        &self,
        py: Python<'_>,
        tensors: Vec<Bound<'_, PyAny>>,
        numbers: Vec<Bound<'_, PyAny>>,
        results: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (loans, shared) = (lend_all(&tensors)?, "a result is read-only, or overlaps another tensor");
        let mut sinks = sinks(lend_all(&results)?, &loans).ok_or_else(|| PyValueError::new_err(shared))?.or_raise()?;
        self.write(py, loans, &numbers, &mut sinks)
    }

    fn __str__(&self) -> String {
        self.plan.to_string()
    }
}
