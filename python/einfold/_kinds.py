"""Tells whose arrays the operands are. No library is imported for it."""

import enum
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

FP8 = ("float8_e4m3fn", "float8_e5m2")
# The floats that NumPy knows only through `ml_dtypes`.
NARROW_FLOATS = ("bfloat16", *FP8)

# It is taken as the package is imported, since programs then put einfold's `einsum` in its place.
numpy_einsum: Callable[..., Any] = np.einsum


class Kind(enum.IntEnum):
    """Among mixed operands the greatest kind decides, as it is the one that can hold the others."""

    # NumPy's arrays and scalars, and all that NumPy converts: Python's numbers, lists, data frames.
    NUMPY = enum.auto()
    MASKED = enum.auto()
    # Any other library of the array API standard that has DLPack.
    STANDARD = enum.auto()
    JAX = enum.auto()
    CUPY = enum.auto()
    # Tensors, and whatever else has `__torch_function__`.
    TORCH = enum.auto()
    DASK = enum.auto()
    # Whatever else has its own `__array_function__`, such as a quantity with a unit.
    OVERRIDING = enum.auto()


_CLASSES = (
    ("numpy.ma", "MaskedArray", Kind.MASKED),
    ("torch", "Tensor", Kind.TORCH),
    ("cupy", "ndarray", Kind.CUPY),
    ("jax", "Array", Kind.JAX),
    ("dask.array", "Array", Kind.DASK),
)


def kind_of(operand: Any) -> Kind:
    own = type(operand)
    if own is np.ndarray or operand is None:
        return Kind.NUMPY
    overrides = getattr(own, "__array_function__", None) not in (None, np.ndarray.__array_function__)
    for module, name, kind in _CLASSES:
        if isinstance(operand, getattr(sys.modules.get(module), name, ())) and not (overrides and kind is Kind.MASKED):
            return kind
    if overrides:
        return Kind.OVERRIDING
    if hasattr(own, "__torch_function__") and "torch" in sys.modules:
        return Kind.TORCH
    is_standard = hasattr(own, "__dlpack__") and hasattr(own, "__array_namespace__")
    return Kind.STANDARD if is_standard and not isinstance(operand, np.ndarray | np.generic) else Kind.NUMPY


def kind_of_all(operands: Iterable[Any]) -> Kind:
    return max([Kind.NUMPY, *map(kind_of, operands)])


def is_sparse(operand: Any) -> bool:
    """Whether this is a sparse array of SciPy, of pydata's `sparse` or of PyTorch, in which what is missing is 0."""
    package = type(operand).__module__.partition(".")[0]
    if package == "scipy":
        return hasattr(operand, "tocoo")
    if package == "sparse":
        return bool(getattr(operand, "fill_value", None) == 0)
    if package == "torch" and isinstance(operand, (torch := sys.modules["torch"]).Tensor):
        return operand.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc) and not operand.dense_dim()
    return False


def is_block_sparse(operand: Any) -> bool:
    """Whether this is a `BlockTensor`, whose module is loaded only once a program asks for it."""
    return isinstance(operand, getattr(sys.modules.get("einfold._blocks.tensor"), "BlockTensor", ()))


def type_name(operand: Any) -> str:
    return f"{type(operand).__module__}.{type(operand).__name__}"


def dtype_name(dtype: Any) -> str:
    """The common name of a dtype of NumPy, PyTorch, CuPy, JAX or the array API standard."""
    name = str(dtype)
    return (
        name.rpartition(".")[2] if name in NARROW_FLOATS or (name[:1] != "<" and "." in name) else np.dtype(dtype).name
    )


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, which it can do only up to a call of native code."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def untraced(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, at which `torch.compile` breaks its graph."""
    if "torch._dynamo" not in sys.modules:
        return function
    disabled: Callable[..., T] = sys.modules["torch"].compiler.disable(function)
    return disabled


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """`functools.lru_cache`, but for `torch.compile`, which warns of a cache and has no need of one."""
    remembering = functools.lru_cache(maxsize=1024)(function)
    return functools.wraps(function)(lambda *key: function(*key) if is_compiling() else remembering(*key))
