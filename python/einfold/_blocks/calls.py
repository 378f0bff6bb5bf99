"""A contraction with block-sparse operands, and a list of dense ones that runs as one."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import _casting, _planning
from .._kinds import dtype_name, untraced
from .._native import BlockPlan
from .._options import Options, refuse_dense_only, text
from . import tenpy, values
from .tensor import BlockTensor, arrays_of


def _plan(
    expression: str, operands: Sequence[Any], arrays: Sequence[Any], options: Options, name: str | None
) -> BlockPlan:
    refuse_dense_only(options, "one is block-sparse")
    structures = [x._structure if isinstance(x, BlockTensor) else None for x in operands]
    forms, device = list(map(values.form, structures, arrays)), values.device_of(arrays, name)
    if (limit := options.max_elements) is not None:
        # A step holds the intermediate that it reads and the one that it writes.
        elements = 2 * max(math.prod(x.shape) for x in arrays) if isinstance(limit, str) else limit
        size = max(4, np.dtype(_casting.result_dtype(arrays).lstrip("b")).itemsize)
        soft = options._replace(
            max_bytes=min(elements * size, 2**62 if options.max_bytes is None else options.max_bytes)
        )
        try:
            return BlockPlan(expression, forms, text(soft), device)
        except MemoryError:
            warnings.warn("no plan for these blocks meets memory_limit, so it is not kept", stacklevel=2)
    return BlockPlan(expression, forms, text(options), device)


def plan(expression: str, operands: Sequence[Any], options: Options, device: str | None = None) -> BlockPlan:
    """The plan that a call would run."""
    if options.planner is not None:
        options = _planning.resolved(expression, [_planning.shape_of(operand) for operand in operands], options)
    return _plan(expression, operands, arrays_of(operands), options, device)


def _legs(expression: str, operands: Sequence[Any]) -> tenpy.Legs | None:
    """TeNPy's legs of the result, if the operands know them all."""
    if not any(isinstance(x, BlockTensor) and x._legs for x in operands):
        return None
    terms, output = _planning.spelled_out(expression, [len(_planning.shape_of(x)) for x in operands])
    pairs = [(term, x._legs) for term, x in zip(terms, operands, strict=True) if isinstance(x, BlockTensor)]
    known = {label: leg for term, own in pairs[::-1] if own for label, leg in zip(term, own.legs, strict=True)}
    return tenpy.Legs([known[label] for label in output]) if known.keys() >= set(output) else None


def _contract(expression: str, operands: Sequence[Any], options: Options, keywords: Any) -> BlockTensor:
    out, dtype, _, casting, device = keywords
    if out is not None and not isinstance(out, BlockTensor):
        raise TypeError(f"out is a {type(out).__name__}, but the result is a BlockTensor")
    arrays = _casting.converted(
        arrays_of(operands), options.preferred_dtype if dtype is None else dtype, casting, values.astype
    )
    chosen = _plan(expression, operands, arrays, options, device)
    result = BlockTensor._of(chosen.structure, values.run(chosen, arrays), _legs(expression, operands))
    result = result if options.alpha == 1 else result * options.alpha
    if out is None:
        return result
    if out._structure.union(result._structure) != out._structure:
        raise ValueError("the result has blocks that out lacks")
    if isinstance(out.values, values.Resident):
        raise TypeError(f"out cannot be NumPy's blocks on {out.device}")
    total = result if options.beta == 0 else result + out * options.beta
    _casting.check_named_cast("the result", dtype_name(total.dtype), dtype_name(out.dtype), casting)
    out.values[...] = total._values_for(out._structure)
    return out


def contract(expression: str, operands: Sequence[Any], options: Options, keywords: Any) -> BlockTensor:
    """Any call of `einsum` or `contract` with a block-sparse operand."""
    # `torch.compile` cannot trace a structure, so the graph breaks here.
    return untraced(_contract)(expression, operands, options, keywords)


def together(expression: str, lists: Iterable[Sequence[Any]], options: Options, device: str | None) -> list[Any] | None:
    """The results of one expression on lists of arrays that differ in their extents alone; `None` if they cannot run as
    one contraction."""
    lists = list(lists)
    first = values.together(lists[0])
    if (dtype := _casting.result_dtype(first)) not in values.FLOATS:
        return None
    shapes = [[array.shape for array in own] for own in lists]
    try:
        chosen = BlockPlan.each(expression, shapes, dtype, text(options), values.device_of(first, device))
    except (ValueError, MemoryError):
        # Alone, each of them either broadcasts, fits, or gets an error of its own.
        return None
    result = values.run(chosen, [values.joined(column, dtype) for column in zip(*lists, strict=True)])
    return [block[0] for _, block in values.views(result, chosen.structure)]
