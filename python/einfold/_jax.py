"""The engine as a primitive of JAX, which XLA calls through its foreign function interface.

The primitive's operands have one dtype. It is linear in each of them, which gives its derivatives, and a batch is one
more label.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import _casting, _devices, _native, _notation, _planning, _running
from ._kinds import FP8, Kind, dtype_name, kind_of, type_name
from ._options import Options, check_differentiable, is_job, text, without

# Exported programs hold this name, so it never changes.
_TARGET = "einfold_einsum"

einsum_p = Primitive(_TARGET)


def as_array(index: int, operand: Any) -> Any:
    """A scalar, a list or a NumPy array as an array of JAX, unless that would change an integer."""
    if (kind := kind_of(operand)) is Kind.JAX:
        return operand
    if kind is not Kind.NUMPY:
        raise TypeError(f"operand {index} is a {type_name(operand)}, but another is an array of JAX")
    array = _casting.as_array(index, operand)
    held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and not np.array_equal(held, array):
        raise OverflowError(f"{array} does not fit {held.dtype}, and JAX holds more only with jax_enable_x64")
    return jnp.asarray(held)


def _astype(array: Any, dtype: str) -> Any:
    if jax.dtypes.canonicalize_dtype(dtype).name != dtype:
        raise TypeError(f"the result is {dtype}, which JAX holds only with jax_enable_x64")
    return array.astype(dtype)


def by_numpy_rules(operands: Sequence[Any], dtype: Any, casting: str, device: str | None) -> list[Any]:
    """The operands as arrays of JAX, in the dtype in which NumPy would compute."""
    arrays = _casting.converted([as_array(*pair) for pair in enumerate(operands)], dtype, casting, _astype)
    check_home(arrays, device)
    common = _casting.result_dtype(arrays)
    return [array if array.dtype.name == common else _astype(array, common) for array in arrays]


def unconverted(arrays: Sequence[Any], dtype: Any, casting: str) -> str | None:
    """The name of the result's dtype, which is `dtype` if that is given, where 8-bit arrays can stay as they are."""
    if any(array.dtype.name not in _native.DTYPES for array in arrays):
        return None
    asked = _casting.unconverted(arrays, None, _casting.result_dtype(arrays) if dtype is None else dtype, casting)
    # A real operand's cotangent could not be made from a complex one.
    return asked if asked and "complex" not in asked and jax.dtypes.canonicalize_dtype(asked).name == asked else None


def check_home(arrays: Sequence[Any], device: str | None) -> None:
    """Checks that the arrays are on the device that was asked for, if one was."""
    if device is not None and _devices.named(device).name != (home := _home(arrays)):
        raise ValueError(f"the operands are on {home}, but device is {device!r}; move them first")


def _home(arrays: Sequence[Any]) -> str:
    """einfold's name for the device where the arrays are, or where traced ones will be unless they are moved."""
    placed = [array for array in arrays if not isinstance(array, jax.core.Tracer) and array.committed]
    device = next(iter(placed[0].devices())) if placed else jax.devices()[0]
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else "cpu"


def contract(expression: str, arrays: Sequence[Any], options: Options) -> Any:
    """Contracts arrays of one dtype, or of any if the options have that of the result."""
    if options.result_dtype is None and options.preferred_dtype is not None:
        options = options._replace(result_dtype=unconverted(arrays, options.preferred_dtype, "safe"))
    own = jnp.dtype(options.result_dtype or arrays[0].dtype)
    if own.name in FP8:
        options = options._replace(result_dtype=own.name)
    dtype = own if options.preferred_dtype is None else jax.dtypes.canonicalize_dtype(options.preferred_dtype)
    widens = dtype != own and dtype.name in _native.DTYPES and own.name not in FP8
    wide = jnp.promote_types(dtype, own) if widens else own
    if wide != own:
        options = options._replace(result_dtype=None)
        # TF32 holds every 16-bit float exactly, so their product still runs on tensor cores.
        is_exact = len(arrays) == 2 and jnp.issubdtype(arrays[0].dtype, jnp.floating) and arrays[0].dtype.itemsize == 2
        arrays, options = [array.astype(wide) for array in arrays], options._replace(tf32=options.tf32 or is_exact)
    if is_job(options):
        return _job(expression, arrays, options)
    if options.max_bytes is not None or options.max_elements is not None or options.path or options.saved:
        # XLA would plan only when it runs, where no warning and none of Python's exceptions can come from.
        signature = _native.Signature.dense([x.shape for x in arrays], [dtype_name(x.dtype) for x in arrays])
        _native.Plan(expression, signature, "C", _devices.named(_home(arrays)), text(options))
    result = _bind(arrays, expression, text(options))
    return _running.scaled(result if result.dtype == dtype else result.astype(dtype), None, options)


def _job(expression: str, arrays: Sequence[Any], options: Options) -> Any:
    """A run that reports progress or rescales, which XLA cannot make. The operands pass through the host."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError("rescale and progress need concrete arrays, and cannot be traced")
    copies = _casting.borrowable(_casting.promoted(arrays))
    result = _running.run_numpy(expression, copies, options, None, "C", _devices.named(_home(arrays)))
    return (jnp.asarray(result[0]), result[1]) if options.rescale else jnp.asarray(result)


def _varying(array: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which the array differs from device to device."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _bind(arrays: Sequence[Any], expression: str, options: str) -> Any:
    # All operands must vary alike, so that the gradient of one that does not is summed over the devices.
    own = [_varying(array) for array in arrays]
    if every := frozenset().union(*own):
        arrays = [jax.lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(arrays, own, strict=True)]
    return einsum_p.bind(*arrays, expression=expression, options=options)


@functools.partial(jax.jit, static_argnames=("expression", "options"))
def _compiled(*arrays: Any, expression: str, options: str) -> Any:
    return einsum_p.bind(*arrays, expression=expression, options=options)


@einsum_p.def_impl
def _evaluate(*arrays: Any, expression: str, options: str) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, expression=expression, options=options)


@einsum_p.def_abstract_eval
def _result_type(*operands: Any, expression: str, options: str) -> Any:
    first, shapes = operands[0], [operand.shape for operand in operands]
    if all(isinstance(extent, int) for shape in shapes for extent in shape):
        shape = _native.check(expression, _native.Signature.dense(shapes, [x.dtype.name for x in operands]), options)
    else:
        # The extents are symbols, as in `jax.export`. The kernel checks their values.
        terms, output = _planning.spelled_out(expression, [len(shape) for shape in shapes])
        shape = [_notation.extents(terms, shapes)[label] for label in output]
    sharding = first.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    dtype = jnp.dtype(dict(pair.partition("=")[::2] for pair in options.split(";")).get("dtype", first.dtype))
    return first.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, expression: str, options: str) -> tuple[Any, Any]:
    check_differentiable(options)
    varied = [(*primals[:i], x, *primals[i + 1 :]) for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    parts = [_bind(factors, expression, options) for factors in varied]
    return _bind(primals, expression, options), functools.reduce(operator.add, parts)


def _transpose(cotangent: Any, *operands: Any, expression: str, options: str) -> list[Any]:
    """The cotangent of the one operand that is not known: a contraction of the others with that of the result."""
    (index,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    shape = operands[index].aval.shape
    terms, output = _notation.spelled_out(
        expression, [len(shape) if i == index else x.ndim for i, x in enumerate(operands)]
    )
    term, others = terms[index], [*terms[:index], *terms[index + 1 :], output]
    own = dict(zip(term, shape, strict=True))
    # The cotangent is summed where the operand broadcasts, and is constant along a label that only the operand has.
    kept = "".join(label for label, extent in own.items() if extent != 1 and label in "".join(others))
    factors = [*operands[:index], *operands[index + 1 :], cotangent]
    if without(options, "dtype") != options:
        options = f"{without(options, 'dtype')}dtype={operands[index].aval.dtype.name};"
    result = _bind(factors, _notation.written(others, kept), without(options, "strict", "path", "saved"))
    found = dict(zip(kept, result.shape, strict=True))
    result = jnp.broadcast_to(result.reshape([found.get(label, 1) for label in own]), tuple(own.values()))
    if len(own) < len(term):
        grids = dict(zip(own, jnp.indices(tuple(own.values()), sparse=True), strict=True))
        result = jnp.zeros_like(result, shape=shape).at[tuple(grids[label] for label in term)].set(result)
    return [result if i == index else None for i in range(len(operands))]


def _batch(
    _batch: Any, arrays: Sequence[Any], axes: Sequence[Any], *, expression: str, options: str
) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return _bind(arrays, expression, options), None
    ranks = [array.ndim - (axis is not None) for array, axis in zip(arrays, axes, strict=True)]
    # A saved order is for the network without the batch.
    return _bind(
        arrays, _notation.batched(*_planning.spelled_out(expression, ranks), axes), without(options, "saved")
    ), 0


ad.primitive_jvps[einsum_p] = _jvp
ad.primitive_transposes[einsum_p] = _transpose
batching.fancy_primitive_batchers[einsum_p] = _batch
for _platform, _xla_name in (("cpu", "cpu"), ("cuda", "CUDA")):
    jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(_platform == "cuda"), _xla_name)
    mlir.register_lowering(einsum_p, jax.ffi.ffi_lowering(_TARGET), _platform)
