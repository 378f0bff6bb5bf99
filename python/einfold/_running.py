"""Runs an expression on operands of any library, with NumPy's rules for `out`, `dtype`, `order` and `casting`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _devices, _libraries, _native, _planning
from ._libraries import Library
from ._native import Device, Signature, Tensor
from ._options import Options

Planner = Callable[[str, Signature, str | Signature, Device, Options], _native.Plan]

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_SUPPORTED = frozenset("?bBhHiIlLqQefdFD")


def run(
    expression: str,
    operands: Sequence[Any],
    options: Options,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "safe",
    device: str | None = None,
) -> Any:
    """The contraction, as an array of the operands' library."""
    if order != "K":
        order = _order(order)
    if casting not in _CASTINGS:
        raise ValueError(f"casting is {casting!r}, but must be one of {', '.join(_CASTINGS)}")
    library = _libraries.owner(operands)
    if library is None:
        arrays = as_arrays(operands, out, dtype, casting)
        if device is None:
            return run_numpy(expression, arrays, options, out, order, _devices.CPU)
        # A call that is wrong fails before anything is copied.
        _native.check(expression, signature := Signature(arrays))
        return run_numpy(expression, arrays, options, out, order, _devices.chosen(device, signature))
    if device is not None and _devices.named(device).name != library.device.name:
        raise ValueError(f"the operands are on {library.device.name}, but device is {device!r}; move them first")
    if out is not None and not library.owns(out):
        raise TypeError(f"out is a {type(out).__name__}, but must be of the same kind as the operands")
    operands = [_libraries.adopt(library, index, operand) for index, operand in enumerate(operands)]
    if dtype is not None or casting in ("no", "equiv"):
        operands = _converted(library, operands, dtype, casting)
    if library.tracks(operands if out is None else [*operands, out]):
        from ._autograd import contract

        result = contract(expression, operands, options)
        return result if out is None else _assign(library, out, result, casting)
    return run_foreign(library, expression, operands, options, out, casting)


def _order(order: Any) -> str:
    if not isinstance(order, str | None):
        raise TypeError(f"order must be a string, not {type(order).__name__}")
    letter = "K" if order is None else order.upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order is {order!r}, but must be one of C, F, A and K")
    return letter


def as_arrays(operands: Sequence[Any], out: Any = None, dtype: Any = None, casting: Any = "safe") -> tuple[Any, ...]:
    """NumPy arrays that the engine can borrow, and that promote to the dtype in which NumPy would compute."""
    if out is not None and not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}, but must be an array")
    arrays = [np.asarray(operand) for operand in operands]
    if not arrays or (dtype is None and out is None and casting not in ("no", "equiv")):
        return tuple(map(_borrowable, arrays))
    dtypes = [array.dtype for array in arrays]
    common = np.dtype(dtype) if dtype is not None else np.result_type(*dtypes, *([] if out is None else [out.dtype]))
    for index, source in enumerate(dtypes):
        _check_cast(f"operand {index}", source, common, casting)
    if out is not None:
        _check_cast("the result", common, out.dtype, casting)
    # The engine widens as it reads, so operands are converted only if they do not promote to `common` as they are.
    if not all(map(_is_supported, dtypes)) or np.result_type(*dtypes) != common:
        arrays = [array.astype(common, copy=False) for array in arrays]
    return tuple(map(_borrowable, arrays))


def _check_cast(what: str, source: Any, target: Any, casting: Any) -> None:
    if source != target and not np.can_cast(source, target, casting):
        raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}")


def _is_supported(dtype: np.dtype) -> bool:
    return dtype.char in _SUPPORTED or dtype.name == "bfloat16"


def _borrowable(array: np.ndarray) -> np.ndarray:
    if Signature.if_plain((array,)) is not None:
        return array
    if array.dtype == bool:
        # NumPy takes any byte but 0 for true.
        raw = array.view(np.uint8)
        return array if raw.max(initial=0) <= 1 else np.asarray(raw != 0)
    if not _is_supported(array.dtype):
        raise TypeError(f"dtype {array.dtype} is not supported; convert the operand, or give dtype= and casting=")
    return array.astype(array.dtype.newbyteorder("="))


def run_numpy(
    expression: str,
    arrays: tuple[Any, ...],
    options: Options,
    out: Any,
    order: str,
    device: Device,
    planner: Planner = _planning.cached,
) -> Any:
    """Contracts what `as_arrays` gave on `device`, into `out` or a new NumPy array."""
    if out is not None and not out.flags.writeable:
        raise ValueError("the output is read-only")
    if not device.is_cpu:
        arrays = tuple(Tensor.copy_of(array, device) for array in arrays)
    signature = Signature(arrays)
    if out is None:
        return planner(expression, signature, order, device, options).run(arrays)
    shape = _native.check(expression, signature)
    _check_shape(out.shape, shape)
    like = Signature.if_plain((out,))
    if like is not None and device.is_cpu and _can_write(out, like, shape, arrays, signature):
        planner(expression, signature, like, device, options).run_into(arrays, out)
    else:
        np.copyto(out, planner(expression, signature, "K", device, options).run(arrays), casting="unsafe")
    return out


def _check_shape(actual: Sequence[int], shape: Sequence[int]) -> None:
    if len(actual) != len(shape) or any(extent not in (1, got) for got, extent in zip(actual, shape, strict=True)):
        raise ValueError(f"the output has shape {tuple(actual)}, but the result has shape {tuple(shape)}")


def _can_write(out: Any, like: Signature, shape: list[int], operands: tuple[Any, ...], signature: Signature) -> bool:
    return (like.dtype, like.shapes) == (signature.dtype, [shape]) and Tensor.is_separate(out, operands)


def run_foreign(
    library: Library,
    expression: str,
    operands: Sequence[Any],
    options: Options,
    out: Any = None,
    casting: str = "safe",
    planner: Planner = _planning.cached,
) -> Any:
    """Contracts arrays of `library` where they are, into `out` or a new row-major array."""
    lent = tuple(map(library.lend, operands))
    signature = Signature(lent)
    if out is not None and (target := library.lend_out(out)) is not None:
        like = Signature((target,))
        if _can_write(target, like, _native.check(expression, signature), lent, signature):
            planner(expression, signature, like, library.device, options).run_into(lent, target)
            return library.finish(out)
    plan = planner(expression, signature, "C", library.device, options)
    result = library.empty(plan.shape, plan.dtype)
    plan.run_into(lent, library.lend(result))
    result = library.finish(result)
    return result if out is None else _assign(library, out, result, casting)


def _assign(library: Library, out: Any, result: Any, casting: str) -> Any:
    _check_shape(out.shape, result.shape)
    _check_named_cast("the result", _libraries.dtype_name(result.dtype), _libraries.dtype_name(out.dtype), casting)
    library.assign(out, result)
    return out


def _converted(library: Library, operands: Sequence[Any], dtype: Any, casting: str) -> list[Any]:
    names = [_libraries.dtype_name(operand.dtype) for operand in operands]
    common = names[0] if dtype is None else _libraries.dtype_name(dtype)
    for index, name in enumerate(names):
        _check_named_cast(f"operand {index}", name, common, casting)
    return [x if name == common else library.astype(x, common) for x, name in zip(operands, names, strict=True)]


def _check_named_cast(what: str, source: str, target: str, casting: Any) -> None:
    """As `_check_cast`, without needing NumPy to know bfloat16."""
    if source == target:
        return
    if "bfloat16" not in (source, target):
        return _check_cast(what, source, target, casting)
    # It has the range of float32, and holds no more integers than float16.
    wide, narrow = source.replace("bfloat16", "float32"), target.replace("bfloat16", "float16")
    inexact = casting in ("no", "equiv") or (casting == "safe" and source == "float16")
    if inexact or not np.can_cast(wide, narrow, casting):
        raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}")
