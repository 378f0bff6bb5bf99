"""NumPy's meaning of the arguments of `einsum` and `einsum_path`."""

from typing import Any

from . import _casting, _dispatch, _notation, _plan, _sparse, _views
from ._dispatch import Keywords
from ._kinds import Kind, is_block_sparse, is_compiling, kind_of
from ._options import RUN_KEYWORDS, is_bare, options


def evaluate(
    operands: tuple[Any, ...],
    out: Any,
    dtype: Any,
    order: str | None,
    casting: str,
    optimize: Any,
    device: str | None,
    extras: Any,
) -> Any:
    """Any call of `einsum`."""
    expression, arrays = _notation.numpy_call(operands)
    arrays, chosen = tuple(map(_casting.stacked, arrays)), options(optimize, None, extras, RUN_KEYWORDS)
    may_be_view = len(arrays) == 1 and out is None and dtype is None and device is None
    may_be_view = may_be_view and order == "K" and casting == "safe" and not is_compiling()
    may_be_view = may_be_view and not is_block_sparse(arrays[0])
    if may_be_view and kind_of(arrays[0]) is Kind.NUMPY and _sparse.find(arrays) is None:
        arrays = tuple(_casting.promoted(arrays))
        if is_bare(chosen) and (view := _views.view(expression, arrays[0])) is not None:
            return view
    return _dispatch.run(expression, arrays, chosen, Keywords(out, dtype, order, casting, device))


def describe(operands: tuple[Any, ...], optimize: Any, extras: Any) -> tuple[list[Any], str]:
    """Any call of `einsum_path`."""
    expression, arrays = _notation.numpy_call(operands)
    chosen = options(optimize, None, extras)
    if any(map(is_block_sparse, arrays)):
        from ._blocks import calls

        found = calls.plan(expression, arrays, chosen)
        return ["einsum_path", *found.path], str(found)
    plan = _plan.for_operands(expression, arrays, chosen)
    # As in NumPy, a path that was given comes back, and `False` leaves the order open.
    path = [tuple(range(len(arrays)))] if optimize is False or optimize is None else chosen.path or plan.path
    terms, output = _notation.spelled_out(expression, [len(shape) for shape in plan.shapes])
    return ["einsum_path", *path], f"{plan}\nexpression: {','.join(terms)}->{output}"
