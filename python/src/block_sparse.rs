//! Block-sparse structures and plans. The package keeps a tensor's values as one flat array of any library.

use einfold::{Binary, BlockDesc, BlockStructure, Einsum, Scalar, TensorDesc};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::Device;
use crate::error::OrRaise;
use crate::lent::{Views, as_operands, sources};
use crate::options::Configured;
use crate::tensor::{Tensor, lend, lend_all};
use crate::{arrays, interrupt, run};

/// A run on the CPU with more multiply-adds takes over a second on a few cores, and watches for Ctrl-C.
const LONG_RUN: f64 = 5e10;

/// The sections of a tensor's axes, and the blocks that are present.
#[pyclass(frozen, eq, hash, module = "einfold._native")]
#[derive(PartialEq, Hash)]
pub struct Structure(pub BlockStructure);

/// The coordinates, the shape and the number of elements of a block.
type Block<'py> = (Bound<'py, PyTuple>, Vec<usize>, usize);

#[pymethods]
impl Structure {
    #[new]
    fn new(sections: Vec<Vec<usize>>, blocks: Vec<Vec<usize>>) -> PyResult<Structure> {
        BlockStructure::new(&sections, blocks).map(Structure).or_raise()
    }

    #[staticmethod]
    fn from_charges(
        sections: Vec<Vec<usize>>,
        charges: Vec<Vec<i64>>,
        moduli: Vec<u64>,
        total: Vec<i64>,
    ) -> PyResult<Self> {
        BlockStructure::from_charges(&sections, &charges, &moduli, &total).map(Structure).or_raise()
    }

    #[getter]
    fn sections(&self) -> Vec<Vec<usize>> {
        self.0.sections().to_vec()
    }

    #[getter]
    fn elements(&self) -> usize {
        self.0.elements()
    }

    fn __len__(&self) -> usize {
        self.0.blocks().len()
    }

    fn blocks<'py>(&self, py: Python<'py>) -> PyResult<Vec<Block<'py>>> {
        self.0.blocks().map(|(at, range)| Ok((PyTuple::new(py, at)?, self.shape(at), range.len()))).collect()
    }

    /// The first element, the end and the shape of a block, if it is present.
    fn find(&self, coordinates: Vec<usize>) -> Option<(usize, usize, Vec<usize>)> {
        self.0.find(&coordinates).map(|range| (range.start, range.end, self.shape(&coordinates)))
    }

    fn union(&self, other: &Structure) -> PyResult<Structure> {
        self.0.union(&other.0).map(Structure).or_raise()
    }
}

impl Structure {
    fn shape(&self, coordinates: &[usize]) -> Vec<usize> {
        coordinates.iter().zip(self.0.sections()).map(|(&at, axis)| axis[at]).collect()
    }
}

/// An operand: any structure, the shape of a dense one, its dtype, and whether it is row-major and not conjugated.
type Form<'py> = (Option<Bound<'py, Structure>>, Option<Vec<usize>>, String, bool);

fn described((structure, dense, dtype, is_plain): &Form<'_>) -> PyResult<BlockDesc> {
    let (structure, dtype) = (structure.as_ref().map(|own| &own.get().0), arrays::named(dtype)?);
    let shape = dense.clone().unwrap_or_else(|| vec![structure.map_or(0, BlockStructure::elements)]);
    // Any other layout costs a copy, as a broadcast one does.
    let desc = if *is_plain {
        TensorDesc::new(&shape, dtype)
    } else {
        TensorDesc::strided(&shape, &vec![0; shape.len()], dtype)
    };
    match (structure, desc.or_raise()?) {
        (Some(structure), desc) if dense.is_some() => BlockDesc::within(structure, desc).or_raise(),
        (Some(structure), desc) => BlockDesc::new(structure, desc).or_raise(),
        (None, desc) => Ok(desc.into()),
    }
}

fn configured(expression: &str, operands: usize, options: &str) -> PyResult<Einsum> {
    let Configured { einsum, max_bytes, .. } =
        Configured::new(Einsum::parse(expression).or_raise()?, operands, options)?;
    Ok(match max_bytes {
        Some(bytes) => einsum.memory_limit(bytes),
        None => einsum,
    })
}

/// A contraction of block-sparse tensors, planned for their structures.
#[pyclass(frozen, module = "einfold._native")]
pub struct BlockPlan(pub einfold::BlockPlan);

#[pymethods]
impl BlockPlan {
    #[new]
    fn new(py: Python<'_>, expression: &str, forms: Vec<Form<'_>>, options: &str, device: &Device) -> PyResult<Self> {
        let einsum = configured(expression, forms.len(), options)?;
        let descs = forms.iter().map(described).collect::<PyResult<Vec<_>>>()?;
        py.detach(|| einsum.plan_blocks(&descs, device.engine())).map(BlockPlan).or_raise()
    }

    #[staticmethod]
    fn copy(py: Python<'_>, source: Form<'_>, target: Form<'_>, device: &Device) -> PyResult<Self> {
        let (from, to) = (described(&source)?, described(&target)?);
        py.detach(|| einfold::BlockPlan::copy(&from, &to, device.engine())).map(BlockPlan).or_raise()
    }

    #[staticmethod]
    fn each(
        py: Python<'_>,
        expression: &str,
        shapes: Vec<Vec<Vec<usize>>>,
        dtype: &str,
        options: &str,
        device: &Device,
    ) -> PyResult<Self> {
        let (einsum, dtype) =
            (configured(expression, shapes.first().map_or(0, Vec::len), options)?, arrays::named(dtype)?);
        py.detach(|| einsum.plan_each(&shapes, dtype, device.engine())).map(BlockPlan).or_raise()
    }

    fn gradient(&self, py: Python<'_>, operand: usize) -> PyResult<Self> {
        py.detach(|| self.0.gradient(operand)).map(BlockPlan).or_raise()
    }

    #[getter]
    pub fn structure(&self) -> PyResult<Structure> {
        self.0.structure().cloned().map(Structure).ok_or_else(|| PyValueError::new_err("the result is dense"))
    }

    /// The shape and the dtype of the array that a run makes.
    #[getter]
    fn output(&self) -> (Vec<usize>, &'static str) {
        (self.0.output_desc().shape().to_vec(), arrays::name(self.0.output_desc().dtype()))
    }

    #[getter]
    fn device(&self) -> Device {
        self.0.device().into()
    }

    /// The order of the steps, in opt_einsum's form.
    #[getter]
    fn path<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        self.0.path().into_iter().map(|step| PyTuple::new(py, step)).collect()
    }

    /// The multiply-adds of a run.
    #[getter]
    fn multiply_adds(&self) -> f64 {
        self.0.multiply_adds()
    }

    /// The tables of problems in a run, each of which is one launch on a GPU.
    #[getter]
    fn launches(&self) -> usize {
        self.0.launches()
    }

    /// The bytes that a run needs beside its operands and its result.
    #[getter]
    fn peak_memory(&self) -> usize {
        self.0.peak_memory()
    }

    /// The result in the engine's memory if it `stays`, and otherwise as a NumPy array.
    fn run<'py>(&self, py: Python<'py>, operands: Vec<Bound<'py, PyAny>>, stays: bool) -> PyResult<Bound<'py, PyAny>> {
        let mut views = Views::new();
        sources(lend_all(&operands)?, &mut views).or_raise()?;
        let result = self.released(py, || self.0.run(&as_operands(&views)))?;
        if stays { Ok(Bound::new(py, Tensor::from(result))?.into_any()) } else { run::to_numpy(py, result) }
    }

    /// Writes the result to a row-major tensor of its own.
    fn run_into(&self, py: Python<'_>, operands: Vec<Bound<'_, PyAny>>, out: Bound<'_, PyAny>) -> PyResult<()> {
        let (loans, target, mut views) = (lend_all(&operands)?, lend(&out)?, Views::new());
        if !target.is_separate(&loans) {
            return Err(PyValueError::new_err("the result overlaps an operand"));
        }
        // SAFETY: an overlap was just ruled out.
        let mut sink = unsafe { target.sink() }?;
        sources(loans, &mut views).or_raise()?;
        self.released(py, || self.0.run_into(&as_operands(&views), &mut sink))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

impl BlockPlan {
    /// Calls `run` with the interpreter released.
    pub fn released<T: Send>(&self, py: Python<'_>, run: impl FnOnce() -> einfold::Result<T> + Send) -> PyResult<T> {
        let is_long = self.0.device().is_cpu() && self.0.multiply_adds() > LONG_RUN;
        if is_long { interrupt::watched(py, |_| run()) } else { py.detach(run).or_raise() }
    }
}

/// Arithmetic on values that stay in the engine's memory: `conj`, `scale` or the name of a dtype on `x`, or `add` or `dot`.
#[pyfunction]
pub fn resident(py: Python<'_>, operation: &str, x: &Tensor, y: &Tensor, factor: (f64, f64)) -> PyResult<Tensor> {
    let (x, y, factor) = (x.own()?, y.own()?, Scalar::complex(factor.0, factor.1));
    let result = py.detach(|| match operation {
        "conj" => Some(Ok(x.conj())),
        "scale" => Some(x.scale(factor)),
        "add" => Some(x.zip(Binary::Add, y)),
        "dot" => Some(einfold::contract("i,i", &[x, y])),
        name => arrays::NAMES.iter().find(|own| own.1 == name).map(|own| x.cast(own.0)),
    });
    result.ok_or_else(|| PyValueError::new_err(format!("`{operation}` is no operation")))?.map(Tensor::from).or_raise()
}
