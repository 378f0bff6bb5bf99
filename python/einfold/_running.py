"""Runs the engine on arrays that it can borrow, into a new array or into `out`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _casting, _native
from ._kinds import dtype_name
from ._libraries import Library
from ._native import Device, Plan, Signature, Tensor
from ._options import Options, is_job, is_scaled, text

# From the expression, the operands, the layout of the result, the device and the options' text to a plan.
Planner = Callable[[str, Signature, str | Signature, Device, str], Plan]


def run_numpy(
    expression: str,
    arrays: tuple[Any, ...],
    options: Options,
    out: Any,
    order: str,
    device: Device,
    planner: Planner = Plan,
) -> Any:
    """Contracts borrowable NumPy arrays on `device`, into `out` or a new NumPy array."""
    if out is not None and not out.flags.writeable:
        raise ValueError("the output is read-only")
    if not device.is_cpu:
        arrays = tuple(Tensor.copy_of(array, device) for array in arrays)
    signature = Signature(arrays)
    if out is not None:
        shape = _native.check(expression, signature)
        _casting.check_shape(out.shape, shape)
        like = Signature.if_plain((out,))
        if like is not None and device.is_cpu and _can_write(out, like, shape, arrays, signature, options):
            planner(expression, signature, like, device, text(options)).run_into(arrays, out, _scalars(options))
            return out
    plan = planner(expression, signature, order, device, text(options))
    if not is_job(options):
        return store(plan.run(arrays), out, options)
    tensor, exponent = plan.run_job(arrays, options.rescale, options.progress)
    result = store(tensor.to_numpy(), out, options)
    return (result, exponent) if options.rescale else result


def run_foreign(
    library: Library,
    expression: str,
    operands: Sequence[Any],
    options: Options,
    out: Any = None,
    casting: str = "safe",
    planner: Planner = Plan,
) -> Any:
    """Contracts arrays of `library` where they are, into `out` or a new row-major array."""
    lent = tuple(map(library.lend, operands))
    signature = Signature(lent)
    if out is not None and (target := library.lend_out(out)) is not None:
        like = Signature((target,))
        if _can_write(target, like, _native.check(expression, signature), lent, signature, options):
            plan = planner(expression, signature, like, library.device, text(options))
            plan.run_into(lent, target, _scalars(options), library.workspace(plan.workspace_bytes))
            return library.finish(out)
    plan, exponent = planner(expression, signature, "C", library.device, text(options)), 0
    if is_job(options):
        # A job makes its result in the engine's memory, from where it is copied into the library's.
        tensor, exponent = plan.run_job(lent, options.rescale, options.progress)
        plan, lent = Plan("...", Signature((tensor,)), "C", library.device, ""), (tensor,)
    result = library.empty(plan.shape, plan.dtype)
    plan.run_into(lent, library.lend(result), (), library.workspace(plan.workspace_bytes))
    result = assign(library.finish(result), out, options, casting)
    return (result, exponent) if options.rescale else result


def _can_write(
    out: Any, like: Signature, shape: list[int], operands: tuple[Any, ...], signature: Signature, options: Options
) -> bool:
    fits = (like.dtype, like.shapes) == (options.result_dtype or signature.dtype, [shape])
    return fits and not is_job(options) and Tensor.is_separate(out, operands)


def _scalars(options: Options) -> tuple[complex, ...]:
    return (options.alpha, options.beta) if is_scaled(options) else ()


def scaled(result: Any, out: Any, options: Options) -> Any:
    """`alpha * result + beta * out` by the arrays' own arithmetic. As in the engine, a `beta` of 0 reads nothing."""
    result = result if options.alpha == 1 else result * options.alpha
    return result if options.beta == 0 else result + out * options.beta


def store(result: Any, out: Any, options: Options) -> Any:
    """Scales a result, and writes it to the NumPy array `out` if there is one. The cast has been checked."""
    total = scaled(result, out, options)
    if out is None:
        return total
    if is_scaled(options) and not np.can_cast(total.dtype, result.dtype, "same_kind"):
        raise TypeError(f"{result.dtype} cannot hold the scalars that were given")
    np.copyto(out, total, casting="unsafe")
    return out


def assign(result: Any, out: Any, options: Options, casting: str) -> Any:
    """Scales a result of any library, and assigns it to `out` if there is one."""
    if out is None:
        return scaled(result, out, options)
    _casting.check_shape(out.shape, result.shape)
    result = scaled(result, out, options)
    _casting.check_named_cast("the result", dtype_name(result.dtype), dtype_name(out.dtype), casting)
    out[...] = result
    return out
