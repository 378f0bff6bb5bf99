//! Formulas. Each call names its formula by the text and by options, which are a text too, so that the operators of
//! PyTorch and XLA can carry both.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use einfold::{Formula, Output, Precision, Scalar, TensorDesc, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyComplex;

use crate::cache::Cache;
use crate::device::Device;
use crate::error::{Failure, OrRaise, Outcome};
use crate::lent::{Loans, Views, as_operands, sources};
use crate::tensor::lend_all;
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
        Err(_) if number.is_instance_of::<pyo3::types::PyInt>() => number.extract::<i64>().map(Scalar::from),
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
        let (described, device) = (Described::new(text, options)?, device.engine());
        if let Some(constants) = constants {
            let plan = constants.plan(py, &described, lend_all(&tensors)?, device).or_raise()?;
            return Ok(FormulaPlan { described, plan });
        }
        let descs = described.named(lend_all(&tensors)?.into_iter().map(|loan| loan.desc));
        let plan = py.detach(|| described.formula.plan(&descs, device)).or_raise()?;
        Ok(FormulaPlan { described, plan })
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
        let (mut views, numbers) = (Views::new(), self.described.numbers(scalars(&numbers)?));
        sources(lend_all(&tensors)?, &mut views).or_raise()?;
        let results = py.detach(|| self.plan.run(&as_operands(&views), &numbers)).or_raise()?;
        results.into_iter().map(|result| run::to_numpy(py, result)).collect()
    }

    /// Writes the results to row-major tensors of their own.
    fn run_into(
        &self,
        py: Python<'_>,
        tensors: Vec<Bound<'_, PyAny>>,
        numbers: Vec<Bound<'_, PyAny>>,
        results: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (loans, numbers) = (lend_all(&tensors)?, self.described.numbers(scalars(&numbers)?));
        let shared = || PyValueError::new_err("a result is read-only, or overlaps another tensor");
        let (mut sinks, mut views) = (sinks(lend_all(&results)?, &loans).ok_or_else(shared)?.or_raise()?, Views::new());
        sources(loans, &mut views).or_raise()?;
        py.detach(|| self.plan.run_into(&as_operands(&views), &numbers, &mut as_outputs(&mut sinks))).or_raise()
    }

    fn __str__(&self) -> String {
        self.plan.to_string()
    }
}
