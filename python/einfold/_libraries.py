"""Arrays of other libraries. Each library allocates its own results, and DLPack lends the engine their memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _devices
from ._native import Device, Tensor

_HOST_TYPES, _CUDA_TYPES = (1, 3), (2, 13)
# DLPack's number for CUDA's legacy default stream, which CUDA itself calls 0.
_DEFAULT_STREAM = 1
# The functions that tell whether PyTorch is tracing. Some versions lack one.
_TRACERS = (("torch.jit", "is_tracing"), ("torch.fx.experimental.proxy_tensor", "get_proxy_mode"))


class Library:
    """Any library of the array API standard, as it holds the array `like`. Its streams are unknown, so calls wait."""

    def __init__(self, like: Any) -> None:
        self.like = like
        self.module = like.__array_namespace__()
        kind, ordinal = like.__dlpack_device__()
        if kind not in _HOST_TYPES + _CUDA_TYPES:
            raise TypeError(f"arrays on {like.device} are not supported: they must be on the CPU or on CUDA")
        self.device: Device = _devices.CPU if kind in _HOST_TYPES else _devices.on_stream(ordinal, 0)

    def owns(self, array: Any) -> bool:
        return type(array) is type(self.like)

    def from_numpy(self, array: np.ndarray) -> Any:
        return self.module.asarray(array, device=self.like.device)

    def lend(self, array: Any) -> Tensor:
        """The array's memory, in order with the work that the device queues next."""
        capsule = array.__dlpack__(stream=None if self.device.is_cpu else _DEFAULT_STREAM)
        return Tensor.from_dlpack(capsule, self.device)

    def lend_out(self, out: Any) -> Tensor | None:
        """The memory of a user's array for writing, or `None` if it must be assigned to."""
        return None

    def tracks(self, arrays: Sequence[Any]) -> bool:
        """Whether a contraction of these must be recorded for differentiation."""
        return False

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.module.empty(shape, dtype=getattr(self.module, dtype), device=self.like.device)

    def astype(self, array: Any, dtype: str) -> Any:
        return self.module.astype(array, getattr(self.module, dtype))

    def assign(self, out: Any, result: Any) -> None:
        out[...] = result

    def finish(self, result: Any) -> Any:
        """Makes what the engine queued visible to the library."""
        self.device.synchronize()
        return result


class Jax(Library):
    def __init__(self, like: Any) -> None:
        self.jax = sys.modules["jax"]
        self.check(like)
        super().__init__(like)

    def check(self, array: Any) -> None:
        if isinstance(array, self.jax.core.Tracer):
            raise TypeError("einfold needs concrete JAX arrays, and cannot be traced by jit, grad or vmap")

    def owns(self, array: Any) -> bool:
        self.check(array)
        return isinstance(array, self.jax.Array)

    def lend(self, array: Any) -> Tensor:
        return super().lend(array.block_until_ready())

    def from_numpy(self, array: np.ndarray) -> Any:
        held = array.astype(self.jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and not np.array_equal(held, array):
            raise OverflowError(f"{array} does not fit {held.dtype}, and JAX holds more only with jax_enable_x64")
        return super().from_numpy(held)

    def held(self, dtype: str) -> str:
        if self.jax.dtypes.canonicalize_dtype(dtype).name != dtype:
            raise TypeError(f"the result is {dtype}, which JAX holds only with jax_enable_x64")
        return dtype

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return super().empty(shape, self.held(dtype))

    def astype(self, array: Any, dtype: str) -> Any:
        return super().astype(array, self.held(dtype))

    def assign(self, out: Any, result: Any) -> None:
        raise TypeError("JAX arrays are immutable, so they cannot be `out`")


class CuPy(Library):
    """Work goes on CuPy's current stream, like its own."""

    def __init__(self, like: Any) -> None:
        self.like, self.module = like, sys.modules["cupy"]
        with like.device:
            stream = self.module.cuda.get_current_stream()
        self.stream = stream.ptr
        self.device = _devices.on_stream(like.device.id, stream.ptr, stream)

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.module.ndarray)

    def from_numpy(self, array: np.ndarray) -> Any:
        with self.like.device:
            return self.module.asarray(array)

    def lend(self, array: Any) -> Tensor:
        with array.device:
            return Tensor.from_dlpack(array.__dlpack__(stream=self.stream or _DEFAULT_STREAM), self.device)

    def lend_out(self, out: Any) -> Tensor | None:
        return self.lend(out)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        with self.like.device:
            return self.module.empty(shape, dtype)

    def astype(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(dtype)

    def finish(self, result: Any) -> Any:
        return result


class Torch(Library):
    """Work goes on PyTorch's current stream, like its own."""

    def __init__(self, like: Any) -> None:
        self.like, self.module = like, sys.modules["torch"]
        if like.is_cuda:
            ordinal = like.get_device()
            stream = self.module.cuda.current_stream(ordinal)
            self.device = _devices.on_stream(ordinal, stream.cuda_stream, stream)
        elif like.is_cpu:
            self.device = _devices.CPU
        else:
            raise TypeError(f"tensors on {like.device} are not supported: they must be on the CPU or on CUDA")

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.module.Tensor)

    def from_numpy(self, array: np.ndarray) -> Any:
        return self.module.tensor(array, device=self.like.device)

    def lend(self, array: Any) -> Tensor:
        # A capsule says nothing of lazy zeros, negation or conjugation.
        if array._is_zerotensor():
            array = self.module.zeros(array.shape, dtype=array.dtype, device=array.device)
        array = array.resolve_neg() if array.is_neg() else array
        conjugated = array.is_conj()
        return Tensor.from_dlpack(self.module.to_dlpack(array.conj() if conjugated else array), self.device, conjugated)

    def lend_out(self, out: Any) -> Tensor | None:
        if out.is_neg() or out.is_conj():
            return None
        # So that autograd notices if it saved the old elements.
        self.module.autograd.graph.increment_version(out)
        return self.lend(out)

    def tracks(self, arrays: Sequence[Any]) -> bool:
        if self.module.is_grad_enabled() and any(array.requires_grad for array in arrays):
            return True
        unpack = self.module.autograd.forward_ad.unpack_dual
        return any(unpack(array).tangent is not None for array in arrays)

    def astype(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self.module, dtype))

    def finish(self, result: Any) -> Any:
        # A tracer has seen the result being allocated, but not being written.
        for module, function in _TRACERS:
            if (is_active := getattr(sys.modules.get(module), function, None)) and is_active():
                raise TypeError("einfold needs concrete tensors, and cannot be traced by torch.jit.trace or make_fx")
        return result


_KNOWN = (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))


def owner(operands: Sequence[Any]) -> Library | None:
    """The library of the first operand that is neither NumPy's nor Python's own."""
    for operand in operands:
        if isinstance(operand, np.ndarray | np.generic):
            continue
        for module, kind, library in _KNOWN:
            if isinstance(operand, getattr(sys.modules.get(module), kind, ())):
                return library(operand)
        if hasattr(operand, "__dlpack__") and hasattr(operand, "__array_namespace__"):
            return Library(operand)
    return None


def adopt(library: Library, index: int, operand: Any) -> Any:
    """The operand as one of the library's arrays. Only scalars and lists are copied there."""
    if library.owns(operand):
        return operand
    if hasattr(operand, "__dlpack__") and np.ndim(operand) > 0:
        raise TypeError(f"operand {index} is a {_kind(operand)}, but another is a {_kind(library.like)}")
    return library.from_numpy(np.asarray(operand))


def _kind(array: Any) -> str:
    return f"{type(array).__module__}.{type(array).__name__}"


def dtype_name(dtype: Any) -> str:
    """The common name of a dtype of NumPy, PyTorch, CuPy or JAX."""
    name = str(dtype)
    return name.rpartition(".")[2] if name.startswith("torch.") or name == "bfloat16" else np.dtype(dtype).name
