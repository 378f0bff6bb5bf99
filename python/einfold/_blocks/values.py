"""The flat array that holds a block-sparse tensor's elements, in any library, and how plans run on such arrays."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _casting, _devices, _kinds, _libraries, _native
from .._kinds import Kind, is_sparse, kind_of, kind_of_all, type_name
from .._native import BlockPlan, Device, Structure, Tensor

Form = tuple[Structure | None, Sequence[int] | None, str, bool]
FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")

# NumPy takes microseconds to name a dtype.
dtype_name = functools.lru_cache(64, typed=True)(_kinds.dtype_name)


class Resident:
    """Values from NumPy that stay on one of the engine's devices, with the arithmetic that a tensor needs."""

    def __init__(self, tensor: Tensor, shape: Sequence[int], dtype: Any, device: Device) -> None:
        self.tensor, self.shape, self.dtype, self.device = tensor, tuple(shape), np.dtype(dtype), device

    def _apply(self, operation: str, other: "Resident", dtype: Any, factor: complex = 0) -> "Resident":
        tensor = _native.resident(operation, self.tensor, other.tensor, (factor.real, factor.imag))
        return Resident(tensor, self.shape, dtype, self.device)

    def conj(self) -> "Resident":
        return self._apply("conj", self, self.dtype)

    def astype(self, dtype: Any) -> "Resident":
        return self if dtype == self.dtype else self._apply(dtype_name(dtype), self, dtype)

    def __mul__(self, factor: Any) -> "Resident":
        wide = self.astype(np.result_type(self.dtype, 1j)) if np.iscomplexobj(factor) else self
        return wide._apply("scale", wide, wide.dtype, complex(factor))

    def __truediv__(self, divisor: Any) -> "Resident":
        return self.__mul__(1 / divisor)

    def __add__(self, other: "Resident") -> "Resident":
        return self._apply("add", other, _casting.result_dtype([self, other]))

    def __sub__(self, other: "Resident") -> "Resident":
        return self + other * -1

    def __matmul__(self, other: "Resident") -> Any:
        return self._apply("dot", other, self.dtype).tensor.to_numpy()


def on_host(values: Any) -> np.ndarray:
    """Any library's array as one of NumPy, which is a copy unless it is in the host's memory."""
    if isinstance(values, Resident):
        return np.asarray(values.tensor.to_numpy())
    if kind_of(values) is Kind.TORCH:
        return np.asarray(values.numpy(force=True))
    return np.asarray(values.get() if kind_of(values) is Kind.CUPY else values)


def moved(values: Any, device: Any) -> Any:
    """The values on another device. Those of NumPy stay in the engine's memory there."""
    if kind_of(values) is Kind.TORCH:
        return values.to(device)
    if kind_of(values) is Kind.CUPY:
        kind, _, ordinal = str(device).partition(":")
        if kind != "cuda":
            return moved(on_host(values), device)
        with sys.modules["cupy"].cuda.Device(int(ordinal or 0)):
            return sys.modules["cupy"].asarray(values)
    if kind_of(values) is not Kind.NUMPY:
        return values.to_device(device)
    target = _devices.chosen(str(device), [dtype_name(values.dtype)])
    if isinstance(values, Resident) and values.device.name == target.name:
        return values
    host = on_host(values)
    return host if target.is_cpu else Resident(Tensor.copy_of(host, target), host.shape, host.dtype, target)


def astype(values: Any, dtype: Any) -> Any:
    name = dtype_name(dtype)
    if name == dtype_name(values.dtype):
        return values
    if kind_of(values) in (Kind.TORCH, Kind.STANDARD):
        return _libraries.owner(kind_of(values), [values]).astype(values, name)
    return values.astype(name)


def conjugate(values: Any) -> Any:
    return values.conj() if hasattr(values, "conj") else values.__array_namespace__().conj(values)


def reshaped(values: Any, shape: Sequence[int]) -> Any:
    if kind_of(values) is Kind.STANDARD:
        return values.__array_namespace__().reshape(values, tuple(shape))
    return values.reshape(shape)


def together(arrays: Sequence[Any], what: str = "operand") -> list[Any]:
    """The arrays in one library and on one device. Lists, numbers and empty NumPy arrays go to the others."""
    if all(type(array) is np.ndarray for array in arrays):
        return list(_casting.borrowable(arrays))
    for index, array in enumerate(arrays):
        kind = kind_of(array)
        if kind in (Kind.MASKED, Kind.DASK, Kind.OVERRIDING) or (type(array) is not np.ndarray and is_sparse(array)):
            raise TypeError(f"{what} {index} is a {type_name(array)}, which does not go with block-sparse tensors")
    kind, resident = kind_of_all(arrays), next((x for x in arrays if isinstance(x, Resident)), None)
    if kind is Kind.NUMPY:
        own = [x if isinstance(x, Resident) else _host_array(index, x) for index, x in enumerate(arrays)]
        return own if resident is None else [moved(x, resident.device.name) for x in own]
    if resident is not None:
        raise TypeError(f"one {what} is on {resident.device.name}, but another is not of NumPy")
    like = next(array for array in arrays if kind_of(array) is kind)
    library = _libraries.Library(like) if kind is Kind.JAX else _libraries.owner(kind, arrays)
    adopted = []
    for index, array in enumerate(arrays):
        is_empty = type(array) is np.ndarray and not array.size
        adopted.append(library.from_numpy(array) if is_empty else library.adopt(index, array))
        if adopted[-1].device != library.like.device:
            raise ValueError(f"{what} {index} is on {array.device}, but another is on {library.like.device}")
    return adopted


def _host_array(index: int, operand: Any) -> np.ndarray:
    return _casting.borrowable([_casting.as_array(index, operand)])[0]


def joined(arrays: Sequence[Any], dtype: str) -> Any:
    """The elements of arrays of one library, one array after another."""
    kind = kind_of(arrays[0])
    if kind is Kind.NUMPY:
        return np.concatenate(arrays, axis=None, dtype=dtype, casting="same_kind")
    flat = [reshaped(astype(array, dtype), (-1,)) for array in arrays]
    if kind in (Kind.TORCH, Kind.CUPY):
        return sys.modules[kind.name.lower()].concatenate(flat)
    return arrays[0].__array_namespace__().concat(flat)


def views(values: Any, structure: Structure) -> list[tuple[tuple[int, ...], Any]]:
    """The coordinates of each block, and its elements."""
    blocks, end = structure.blocks(), 0
    if getattr(values, "requires_grad", False) and blocks:
        # The gradient of each slice would be a tensor as large as all the values.
        parts = values.split([size for _, _, size in blocks])
    else:
        parts = [values[end : (end := end + size)] for _, _, size in blocks]
    return [(coordinates, reshaped(part, shape)) for (coordinates, shape, _), part in zip(blocks, parts, strict=True)]


def form(structure: Structure | None, array: Any, is_dense: bool = False) -> Form:
    """What a plan needs to know of an operand."""
    if hasattr(array, "is_conj"):
        is_plain = array.is_contiguous() and not array.is_conj()
    else:
        is_plain = not hasattr(array, "flags") or array.flags.c_contiguous
    return structure, tuple(array.shape) if is_dense or structure is None else None, dtype_name(array.dtype), is_plain


def device_of(arrays: Sequence[Any], name: str | None = None) -> Device:
    """Where arrays that are `together` are contracted. `name` chooses for those in the host's memory."""
    kind = kind_of(arrays[0])
    if isinstance(arrays[0], Resident):
        own = arrays[0].device
    elif kind in (Kind.NUMPY, Kind.JAX):
        return _devices.CPU if name is None else _devices.chosen(name, [dtype_name(array.dtype) for array in arrays])
    else:
        if kind is Kind.TORCH and arrays[0].device.type not in ("cpu", "cuda"):
            raise TypeError(f"block-sparse tensors on {arrays[0].device} are not supported")
        own = _libraries.owner(kind, arrays).device
    if name is not None and _devices.named(name).name != own.name:
        raise ValueError(f"the operands are on {own.name}, but device is {name!r}; move them first")
    return own


def run(plan: BlockPlan, arrays: Sequence[Any]) -> Any:
    """The plan's result, in the library of arrays that are `together`."""
    kind = kind_of(arrays[0])
    if isinstance(arrays[0], Resident):
        return Resident(plan.run([array.tensor for array in arrays], True), *plan.output, arrays[0].device)
    if kind is Kind.NUMPY:
        device = plan.device
        return plan.run(arrays if device.is_cpu else [Tensor.copy_of(array, device) for array in arrays], False)
    if kind is Kind.JAX:
        return _libraries.Library(arrays[0]).from_numpy(run(plan, [np.asarray(array) for array in arrays]))
    library = _libraries.owner(kind, arrays)
    if not library.can_lend(arrays):
        from .._torch.blocks import Contraction

        return Contraction.apply(plan, *arrays)
    shape, dtype = plan.output
    result = library.empty(tuple(shape), dtype)
    plan.run_into([library.lend(array) for array in arrays], library.lend(result))
    return library.finish(result)
