//! PyTorch's tensors: reading their layout, and making new ones. It all goes through PyTorch's Python functions and
//! DLPack, so one build serves every version.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einfold::{DType, Device, TensorDesc};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::dlpack::{Exchange, Exported};
use crate::error::OrRaise;
use crate::{arrays, device, lent};

pyo3::create_exception!(einfold._native, StorageError, PyRuntimeError, "A tensor's storage lacks its elements.");

/// Raises if the tensor's storage was freed or shrunk. Whatever else is odd about it is for PyTorch to resolve.
#[pyfunction]
pub fn check_storage(tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = tensor.py();
    match Torch::get(py)?.read(tensor) {
        Err(error)
            if error.is_instance_of::<StorageError>(py) && !tensor.call_method0("_is_zerotensor")?.is_truthy()? =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// The functions of `torch._C` which tell that something must see each operator: a function mode, a dispatch mode, a
/// transform of `torch.func`, the tracer or the profiler.
const OBSERVERS: [&str; 5] = [
    "_is_torch_function_mode_enabled",
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    "_is_tracing",
    "_autograd._profiler_enabled",
];

/// The parts of PyTorch that a call needs.
pub struct Torch {
    /// `Tensor` and `Parameter`, whose operators no subclass redefines.
    plain_types: [Py<PyAny>; 2],
    dtypes: Vec<(Py<PyAny>, DType)>,
    observers: Vec<Py<PyAny>>,
    forward_ad: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_autocast_enabled: Py<PyAny>,
    pub increment_version: Py<PyAny>,
    /// PyTorch has it from version 2.10 on.
    exchange: Option<Exchange>,
    /// Whether that has ever failed. PyTorch takes a millisecond to refuse a sparse tensor, so from then on the layout is
    /// compared with `strided` first.
    has_failed: AtomicBool,
    strided: Py<PyAny>,
    /// The compiler's own way to a new tensor, which passes the dispatcher by and takes half the time of `new_empty`.
    empty_on_cpu: Py<PyAny>,
    /// A build without CUDA has none.
    cuda: Option<Cuda>,
}

struct Cuda {
    current_stream: Py<PyAny>,
    /// It makes a card current, and returns the one that was.
    enter: Py<PyAny>,
    leave: Py<PyAny>,
    empty: Py<PyAny>,
    allocate: Py<PyAny>,
    free: Py<PyAny>,
}

/// The CPU, or a card with PyTorch's current stream.
#[derive(Clone, Copy)]
pub struct Place {
    card: Option<Card>,
    pub device: &'static Device,
}

#[derive(Clone, Copy)]
struct Card {
    cuda: &'static Cuda,
    ordinal: usize,
    stream: usize,
}

impl Card {
    /// Calls an allocator, which works on the current card.
    #[inline]
    fn while_current<T>(&self, py: Python<'_>, allocate: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let before: usize = self.cuda.enter.bind(py).call1((self.ordinal,))?.extract()?;
        let allocated = allocate();
        if before != self.ordinal {
            self.cuda.leave.call1(py, (before,))?;
        }
        allocated
    }
}

impl Place {
    /// Calls `work` with the address of so many bytes from PyTorch's allocator, which reuses them in the order of the
    /// stream. There are none on the CPU.
    #[inline]
    pub fn with_scratch<T>(
        &self,
        py: Python<'_>,
        bytes: usize,
        work: impl FnOnce(Option<usize>) -> PyResult<T>,
    ) -> PyResult<T> {
        let Some(card) = self.card.filter(|_| bytes > 0) else { return work(None) };
        let address = card.while_current(py, || card.cuda.allocate.bind(py).call1((bytes, card.stream)))?;
        let outcome = work(Some(address.extract()?));
        card.cuda.free.call1(py, (address,))?;
        outcome
    }
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    #[inline]
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?.into_any();
            let find =
                |path: &str| path.split('.').try_fold(torch.clone(), |at, name| at.getattr(name)).map(Bound::unbind);
            let cuda = || {
                PyResult::Ok(Cuda {
                    current_stream: find("_C._cuda_getCurrentRawStream")?,
                    enter: find("_C._cuda_exchangeDevice")?,
                    leave: find("_C._cuda_maybeExchangeDevice")?,
                    empty: find("_C._dynamo.guards._empty_strided_cuda")?,
                    allocate: find("_C._cuda_cudaCachingAllocator_raw_alloc")?,
                    free: find("_C._cuda_cudaCachingAllocator_raw_delete")?,
                })
            };
            Ok(Torch {
                plain_types: [find("Tensor")?, find("nn.Parameter")?],
                dtypes: arrays::NAMES
                    .iter()
                    .rev()
                    .map(|&(dtype, name)| Ok((find(name)?, dtype)))
                    .collect::<PyResult<_>>()?,
                observers: OBSERVERS.iter().map(|name| find(&format!("_C.{name}"))).collect::<PyResult<_>>()?,
                forward_ad: find("autograd.forward_ad")?,
                is_grad_enabled: find("is_grad_enabled")?,
                is_autocast_enabled: find("_C._is_any_autocast_enabled")?,
                increment_version: find("autograd.graph.increment_version")?,
                exchange: Exchange::of_type(find("Tensor")?.bind(py)),
                has_failed: AtomicBool::new(false),
                strided: find("strided")?,
                empty_on_cpu: find("_C._dynamo.guards._empty_strided_cpu")?,
                cuda: find("_C._has_cuda")?.is_truthy(py)?.then(cuda).transpose()?,
            })
        })
    }

    /// PyTorch, if `object` is a plain tensor. It never imports PyTorch.
    #[inline]
    pub fn owner_of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Torch>> {
        let torch = match TORCH.get(object.py()) {
            Some(torch) => torch,
            None if matches!(object.get_type().module()?.to_str()?, "torch" | "torch.nn.parameter") => {
                Torch::get(object.py())?
            }
            None => return Ok(None),
        };
        Ok(torch.is_plain(object).then_some(torch))
    }

    #[inline]
    pub fn is_plain(&self, object: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == object.get_type_ptr().cast())
    }

    /// Whether calls must go through the registered operator, for a mode, a transform or forward differentiation.
    #[inline]
    pub fn is_observed(&self, py: Python<'_>) -> PyResult<bool> {
        for observer in &self.observers {
            if observer.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0)
    }

    #[inline]
    pub fn is_autocast_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_autocast_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether autograd must record a call on these tensors.
    #[inline]
    pub fn records<'a, 'py: 'a>(&self, tensors: impl Iterator<Item = &'a Bound<'py, PyAny>>) -> PyResult<bool> {
        for tensor in tensors {
            if tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()? {
                return self.is_grad_enabled.bind(tensor.py()).call0()?.is_truthy();
            }
        }
        Ok(false)
    }

    /// Where a tensor's elements are. It fails unless the tensor's own storage holds all of them as they are.
    #[inline]
    pub fn read(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Exported> {
        let py = tensor.py();
        if self.has_failed.load(Relaxed) && !tensor.getattr(intern!(py, "layout"))?.is(&self.strided) {
            return Err(PyTypeError::new_err("the tensor is not strided"));
        }
        // SAFETY: both plain types are instances of `Tensor`.
        let exchanged = self.exchange.as_ref().filter(|_| self.is_plain(tensor)).map(|own| unsafe { own.read(tensor) });
        let mut exported = match exchanged {
            Some(Ok(exported)) => exported,
            _ => self.read_attributes(tensor)?,
        };
        // A wrapper subclass has a null pointer plus its offset, and a storage can be shrunk under its views.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let capacity: usize = if start == 0 { 0 } else { storage.call_method0(intern!(py, "nbytes"))?.extract()? };
        let needed = lent::span(exported.address.wrapping_sub(start), &exported.desc).end;
        if needed > capacity {
            return Err(StorageError::new_err(format!(
                "a tensor of shape {:?} reaches {needed} bytes into its storage, which holds {capacity}: \
                 the storage was freed or shrunk",
                exported.desc.shape()
            )));
        }
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyTypeError::new_err("the tensor is negated lazily; call resolve_neg on it"));
        }
        if exported.desc.dtype().is_complex() && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()? {
            exported.desc = exported.desc.conj();
        }
        Ok(exported)
    }

    /// What a tensor says of itself, where DLPack cannot tell. The errors name what is unusual about it.
    #[cold]
    fn read_attributes(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Exported> {
        let py = tensor.py();
        self.has_failed.store(true, Relaxed);
        let own = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = self.dtypes.iter().find(|(known, _)| own.is(known)) else {
            return Err(PyTypeError::new_err(format!("dtype {own} is not supported")));
        };
        let ordinal = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            None
        } else {
            let place = tensor.getattr("device")?;
            return Err(PyTypeError::new_err(format!("a tensor is on {place}, but must be on the CPU or on CUDA")));
        };
        let shape: SmallVec<[usize; 8]> = numbers(tensor.getattr(intern!(py, "shape"))?)?;
        let strides: SmallVec<[isize; 8]> = numbers(tensor.call_method0(intern!(py, "stride"))?)?;
        let desc = TensorDesc::strided(&shape, &strides, dtype).or_raise()?;
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        Ok(Exported {
            address: start.wrapping_add(offset.saturating_mul(dtype.size())),
            desc,
            ordinal,
            writeable: true,
        })
    }

    #[inline]
    pub fn place(&'static self, py: Python<'_>, ordinal: Option<usize>) -> PyResult<Place> {
        let Some(ordinal) = ordinal else { return Ok(Place { card: None, device: device::cpu() }) };
        let cuda = self.cuda.as_ref().ok_or_else(|| PyTypeError::new_err("this PyTorch was built without CUDA"))?;
        let stream = cuda.current_stream.bind(py).call1((ordinal,))?.extract()?;
        let device = device::on_stream_attached(py, ordinal, stream)?;
        Ok(Place { card: Some(Card { cuda, ordinal, stream }), device })
    }

    /// A new tensor and its address. `desc` is row-major.
    #[inline]
    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        place: &Place,
        desc: &TensorDesc,
    ) -> PyResult<(Bound<'py, PyAny>, usize)> {
        let dtype = self.dtypes.iter().find(|&&(_, dtype)| dtype == desc.dtype()).map(|(known, _)| known);
        // The compiler checks these against PyTorch's own rule, which also holds for extents of 0 and 1.
        let mut strides = SmallVec::<[usize; 8]>::from_elem(1, desc.shape().len());
        for axis in (1..strides.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(desc.shape()[axis].max(1));
        }
        let arguments = (PyTuple::new(py, desc.shape())?, PyTuple::new(py, &strides)?, dtype);
        let tensor = match &place.card {
            Some(card) => card.while_current(py, || card.cuda.empty.bind(py).call1(arguments))?,
            None => self.empty_on_cpu.bind(py).call1(arguments)?,
        };
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok((tensor, address))
    }
}

fn numbers<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>>(
    tuple: Bound<'_, PyAny>,
) -> PyResult<SmallVec<[T; 8]>> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|number| number.extract()).collect()
}
