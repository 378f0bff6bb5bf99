"""NumPy's rules for `dtype`, `casting`, `order` and the shape of `out`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._kinds import FP8, NARROW_FLOATS, Kind, dtype_name, kind_of_all, type_name
from ._native import DTYPES, Signature

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_BYTES = ("int8", "uint8", *FP8)
_FLOATS = ("float16", "float32", "float64", *NARROW_FLOATS)
_SUPPORTED = frozenset("?bBhHiIlLqQefdFD")
# Objects, and real and complex long doubles.
_NUMPY_ONLY = frozenset("OgG")


def checked_order(order: Any) -> str:
    if not isinstance(order, str | None):
        raise TypeError(f"order must be a string, not {type(order).__name__}")
    letter = "K" if order is None else order.upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order is {order!r}, but must be one of C, F, A and K")
    return letter


def check_casting(casting: str) -> None:
    if casting not in _CASTINGS:
        raise ValueError(f"casting is {casting!r}, but must be one of {', '.join(_CASTINGS)}")


def check_shape(actual: Sequence[int], shape: Sequence[int]) -> None:
    if len(actual) != len(shape) or any(extent not in (1, got) for got, extent in zip(actual, shape, strict=True)):
        raise ValueError(f"the output has shape {tuple(actual)}, but the result has shape {tuple(shape)}")


def promoted(operands: Sequence[Any], out: Any = None, dtype: Any = None, casting: Any = "safe") -> list[np.ndarray]:
    """NumPy arrays that promote to the dtype in which NumPy would compute."""
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}, but must be an array")
    arrays = [as_array(index, operand) for index, operand in enumerate(operands)]
    if not arrays or (dtype is None and out is None and casting not in ("no", "equiv")):
        return arrays
    dtypes = [array.dtype for array in arrays]
    common = np.dtype(dtype) if dtype is not None else np.result_type(*dtypes, *([] if out is None else [out.dtype]))
    for index, source in enumerate(dtypes):
        _check_cast(f"operand {index}", source, common, casting)
    if out is not None:
        _check_cast("the result", common, out.dtype, casting)
    # The engine widens as it reads, so operands are converted only if they do not promote to `common` as they are.
    if not all(map(_is_supported, dtypes)) or np.result_type(*dtypes) != common:
        arrays = [array.astype(common, copy=False) for array in arrays]
    return arrays


def stacked(operand: Any) -> Any:
    """A list of masked arrays or quantities as one such array, where NumPy would make a plain one; else `operand`."""
    if not isinstance(operand, list | tuple) or set(map(type, operand)) <= {bool, int, float, complex}:
        return operand
    parts = [stacked(part) for part in operand]
    if (kind := kind_of_all(parts)) is Kind.MASKED:
        return np.ma.stack(parts)
    return np.stack(parts) if kind is Kind.OVERRIDING else operand


def as_array(index: int | str, operand: Any) -> np.ndarray:
    if hasattr(operand, "todense") and not hasattr(operand, "__array__"):
        raise TypeError(
            f"operand {index} is a {type_name(operand)}; make it a dense array. "
            "Only an einsum takes a sparse operand, and only one, of SciPy, PyTorch or pydata"
        )
    if (whole := stacked(operand)) is not operand:
        raise TypeError(f"operand {index} is a list that holds a {type_name(whole)}, but must be a plain array here")
    array = np.asarray(operand)
    # NumPy wraps whatever it does not know as one object. That suits a number, but not a container or an operator.
    is_wrapped = array.dtype == object and not array.ndim and not isinstance(operand, np.ndarray)
    if is_wrapped and (hasattr(operand, "__len__") or getattr(operand, "shape", None)):
        raise TypeError(f"operand {index} is a {type_name(operand)}, which is not supported; make it a dense array")
    return array


def needs_numpy(arrays: Sequence[np.ndarray]) -> bool:
    """Whether these have a dtype that NumPy's einsum has and the engine has not."""
    return any(array.dtype.char in _NUMPY_ONLY for array in arrays)


def borrowable(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The arrays, or copies of those whose bytes the engine cannot read as they are."""
    return tuple(array if Signature.if_plain((array,)) is not None else _repaired(array) for array in arrays)


def _repaired(array: np.ndarray) -> np.ndarray:
    if array.dtype == bool:
        # NumPy takes any byte but 0 for true.
        raw = array.view(np.uint8)
        return array if raw.max(initial=0) <= 1 else np.asarray(raw != 0)
    if not _is_supported(array.dtype):
        raise TypeError(f"dtype {array.dtype} is not supported; convert the operand, or give dtype= and casting=")
    return array.astype(array.dtype.newbyteorder("="))


def _is_supported(dtype: np.dtype) -> bool:
    return dtype.char in _SUPPORTED or dtype.name in NARROW_FLOATS


def _check_cast(what: str, source: Any, target: Any, casting: Any) -> None:
    if source != target and not np.can_cast(source, target, casting):
        raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}")


def widened(operands: Sequence[Any], out: Any, dtype: Any) -> Any:
    """`dtype` if it is given; else the dtype in which NumPy would compute, if `out` makes that wider."""
    if dtype is not None or out is None or any(dtype_name(x.dtype) not in DTYPES for x in (*operands, out)):
        return dtype
    wide = result_dtype([*operands, out])
    return None if wide == result_dtype(operands) else wide


def unconverted(operands: Sequence[Any], out: Any, dtype: Any, casting: str) -> str | None:
    """The name of the dtype that `dtype` or `out` asks for, if 8-bit numbers need no conversion for it.

    The engine then widens the operands as it reads them, or rounds its result to an 8-bit float.
    """
    asked = {dtype_name(own) for own in (dtype, getattr(out, "dtype", None)) if own is not None}
    if len(asked) != 1 or casting in ("no", "equiv") or not all(hasattr(x, "dtype") for x in operands):
        return None
    (target,), names = asked, [dtype_name(operand.dtype) for operand in operands]
    if any(name not in DTYPES for name in (*names, target)) or not any(name in _BYTES for name in (*names, target)):
        return None
    common = Signature.dense([()] * (len(names) + 1), [*names, target]).dtype
    is_rounded = target in FP8 and common in _FLOATS
    return target if is_rounded or (common == target and set(names) != {target}) else None


def converted(operands: Sequence[Any], dtype: Any, casting: str, astype: Callable[[Any, str], Any]) -> list[Any]:
    """Another library's arrays, in the `dtype` that was asked for."""
    if dtype is None and casting not in ("no", "equiv"):
        return list(operands)
    names = [dtype_name(operand.dtype) for operand in operands]
    common = names[0] if dtype is None else dtype_name(dtype)
    for index, name in enumerate(names):
        check_named_cast(f"operand {index}", name, common, casting)
    return [x if name == common else astype(x, common) for x, name in zip(operands, names, strict=True)]


def check_named_cast(what: str, source: str, target: str, casting: Any) -> None:
    """Checks a cast between the dtypes of these names, without needing NumPy to know the narrow floats."""
    if source == target or (source in FP8 and target == "bfloat16" and casting not in ("no", "equiv")):
        return
    if source in FP8 or target in FP8:
        # float16 holds every 8-bit float, and those hold no other dtype but bool.
        wide, narrow = ("float16" if name in NARROW_FLOATS else name for name in (source, target))
        inexact = casting in ("no", "equiv") or (casting == "safe" and target in FP8 and source != "bool")
        if inexact or not np.can_cast(wide, narrow, casting):
            raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}")
        return
    if "bfloat16" not in (source, target):
        return _check_cast(what, source, target, casting)
    # It has the range of float32, and holds no more integers than float16.
    wide, narrow = source.replace("bfloat16", "float32"), target.replace("bfloat16", "float16")
    inexact = casting in ("no", "equiv") or (casting == "safe" and source == "float16")
    if inexact or not np.can_cast(wide, narrow, casting):
        raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}")


def result_dtype(operands: Sequence[Any]) -> str:
    """The name of the dtype that the arrays of any library promote to."""
    return Signature.dense([()] * len(operands), [dtype_name(operand.dtype) for operand in operands]).dtype
