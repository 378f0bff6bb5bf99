"""Contractions of Dask arrays: einfold's order across the arrays, and its engine within each task."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from . import _casting, _notation, _planning, _steps
from ._kinds import FP8, Kind, kind_of, type_name
from ._options import Options, is_job

# From an expression, chunks, options, a dtype and a device to the chunks' contraction.
Kernel = Callable[[str, Sequence[Any], Options, Any, str | None], Any]
Chunks = dict[str, tuple[int, ...]]

# How many partial results one task merges. It holds them twice, so a few keep it within a small worker's memory.
_FAN_IN = 4
# The sum of each semiring.
MERGES: dict[str, np.ufunc] = {
    "sum-product": np.add,
    "max-plus": np.maximum,
    "min-plus": np.minimum,
    "max-times": np.maximum,
    "log-sum-exp": np.logaddexp,
}


def einsum(
    kernel: Kernel,
    expression: str,
    operands: Sequence[Any],
    options: Options,
    dtype: Any,
    casting: str,
    device: str | None,
    fan_in: Any,
) -> Any:
    """The contraction as a Dask array. Nothing is computed."""
    if is_job(options):
        raise TypeError("rescale and progress do not apply to Dask arrays; Dask has its own progress bars")
    for index, operand in enumerate(operands):
        if kind_of(operand) is Kind.OVERRIDING and dask.is_dask_collection(operand):
            raise TypeError(f"operand {index} is a {type_name(operand)} around a Dask array; give it to einfold.einsum")
    arrays = [da.asanyarray(_casting.stacked(operand)) for operand in operands]
    shapes = [array.shape for array in arrays]
    for index, shape in enumerate(shapes):
        if any(map(math.isnan, shape)):
            raise ValueError(f"operand {index} has chunks of unknown size; call compute_chunk_sizes on it")
    terms, output = _planning.check(expression, shapes, options.strict)
    path = _planning.path_for(expression, shapes, _planning.resolved(expression, shapes, options))
    arrays = _casting.converted(arrays, dtype, casting, lambda array, name: array.astype(name))
    if any(array.dtype.name in FP8 for array in arrays):
        arrays = [array.astype(_casting.result_dtype(arrays)) for array in arrays]
    common = np.result_type(*(array.dtype for array in arrays))
    # The engine adds 16-bit floats in float32, and so do the tasks that merge its results.
    wide = np.dtype("float32") if common.name in ("float16", "bfloat16") else common
    own = Options(tf32=options.tf32, max_bytes=options.max_bytes, semiring=options.semiring)
    extents = _notation.extents(terms, shapes)
    terms, arrays = map(
        list, zip(*(_unbroadcast(*pair, extents) for pair in zip(terms, arrays, strict=True)), strict=True)
    )

    def contract(terms: list[str], result: str, tensors: list[Any], _is_last: bool) -> Any:
        task = functools.partial(_task, kernel, _notation.written(terms, result), own, wide, device)
        return _step(task, terms, result, tensors, wide, options.semiring, fan_in or _FAN_IN)

    return _steps.follow(list(_steps.steps(terms, output, path)), arrays, contract).astype(common)


def _unbroadcast(term: str, array: Any, extents: dict[str, int]) -> tuple[str, Any]:
    """The operand without the axes along which it is broadcast."""
    kept = [extent == extents[label] for label, extent in zip(term, array.shape, strict=True)]
    if all(kept):
        return term, array
    labels = "".join(label for label, keep in zip(term, kept, strict=True) if keep)
    return labels, array[tuple(slice(None) if keep else 0 for keep in kept)]


def _step(
    task: Callable[..., Any], terms: list[str], result: str, arrays: list[Any], dtype: Any, semiring: str, fan_in: Any
) -> Any:
    """One task for each combination of chunks, and a tree that merges those which differ only in summed labels."""
    chunks = _bounded(_unified(terms, arrays), result, dtype, max(math.prod(array.chunksize) for array in arrays))
    split = [label for label, sizes in chunks.items() if label not in result and len(sizes) > 1]
    pairs = [
        (array.rechunk(tuple(chunks[x] for x in term)), tuple(term)) for term, array in zip(terms, arrays, strict=True)
    ]
    parts = da.blockwise(
        functools.partial(task, len(split)),
        (*split, *result),
        *(part for pair in pairs for part in pair),
        adjust_chunks=dict.fromkeys(split, 1),
        align_arrays=False,
        concatenate=True,
        dtype=dtype,
        token="einfold",
    )
    if not split:
        return parts
    axes = tuple(range(len(split)))
    if semiring == "sum-product":
        return parts.sum(axes, dtype, split_every=fan_in)
    reduce = functools.partial(_reduce, MERGES[semiring])
    return da.reduction(parts, reduce, reduce, axes, dtype=dtype, split_every=fan_in)


def _unified(terms: list[str], arrays: list[Any]) -> Chunks:
    """For each label, the chunks that have the borders of all its axes."""
    borders: dict[str, set[int]] = {}
    for term, array in zip(terms, arrays, strict=True):
        for label, sizes in zip(term, array.chunks, strict=True):
            borders.setdefault(label, {0}).update(np.cumsum(sizes).tolist())
    return {label: tuple(np.diff(sorted(ends)).tolist()) or (0,) for label, ends in borders.items()}


def _bounded(chunks: Chunks, result: str, dtype: Any, largest_input: int) -> Chunks:
    """Halves chunks until those of the result are no larger than Dask's usual ones, or than those of an operand."""
    limit = max(dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // dtype.itemsize, largest_input, 1)
    while math.prod(max(chunks[label]) for label in result) > limit:
        label = max(result, key=lambda label: max(chunks[label]))
        halves = ((size - size // 2, size // 2) for size in chunks[label])
        chunks = chunks | {label: tuple(half for pair in halves for half in pair if half)}
    return chunks


def _task(
    kernel: Kernel, expression: str, options: Options, dtype: Any, device: str | None, split: int, *chunks: Any
) -> Any:
    """One chunk of partial results, with a leading axis for each summed label that has several chunks."""
    result = kernel(expression, chunks, options, dtype, device)
    return (result if hasattr(result, "shape") else np.array(result, dtype))[(None,) * split + (...,)]


def _reduce(merge: np.ufunc, parts: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    return merge.reduce(parts, axis, keepdims=keepdims)
