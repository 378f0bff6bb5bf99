"""The calls that follow opt_einsum."""

import operator
from collections.abc import Sequence
from typing import Any, Unpack

from . import _backends, _casting, _notation, _plan
from ._dispatch import Keywords
from ._expression import Expression
from ._kinds import is_block_sparse, is_compiling
from ._native import call
from ._options import RUN_KEYWORDS, Extras, RunExtras, options
from ._plan import Plan


def contract(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = True,
    memory_limit: int | str | None = None,
    use_blas: bool = True,
    backend: str = "auto",
    device: str | None = None,
    **extras: Unpack[RunExtras],
) -> Any:
    """Evaluates an Einstein summation, with the arguments of `opt_einsum.contract`.

    `memory_limit="max_input"` bounds each intermediate by the largest operand. A number bounds the elements of all
    intermediates together; where that would make the run 100 times longer it bounds each of them, with a warning.
    A `backend` that names a module with an algebra of its own does the work, in einfold's order. Other names have no
    effect: the operands decide where the work is done. `device` and the other keywords are as for `einsum`.

    >>> contract([[1, 2], [3, 4]], ["row", "column"], ["column"])
    array([4, 6])
    """
    expression, arrays = _notation.opt_einsum_call(operands)
    is_usual = not extras and dtype is None and device is None and order == "K" and casting == "safe"
    if is_usual and optimize is True and memory_limit is None and not is_compiling() and _backends.leave_alone(backend):
        result = call((expression, *arrays), out, "")
        if result is not None and result is not NotImplemented:
            return result
    chosen, keywords = (
        options(optimize, memory_limit, extras, RUN_KEYWORDS),
        Keywords(out, dtype, order, casting, device),
    )
    return _backends.run(expression, arrays, chosen, keywords, backend, use_blas)


def shared_intermediates(cache: dict[Any, Any] | None = None) -> Any:
    """opt_einsum's context in which calls of `contract` share their equal steps. It needs opt_einsum."""
    from opt_einsum import sharing

    return sharing.shared_intermediates(cache)


def contract_path(
    *operands: Any,
    optimize: Any = True,
    memory_limit: int | str | None = None,
    shapes: bool = False,
    use_blas: bool = True,
    dtype: Any = "float64",
    device: str | None = None,
    **extras: Unpack[Extras],
) -> tuple[list[tuple[int, ...]], Plan]:
    """The order of a contraction and its plan, with the arguments of `opt_einsum.contract_path`.

    With `shapes`, the operands are shapes of row-major arrays of `dtype`. With a block-sparse operand, the plan prints
    its tables, and has `path`, `multiply_adds`, `launches` and `peak_memory`.

    >>> contract_path("ij,jk,k", (9, 9), (9, 9), (9,), shapes=True)[0]
    [(1, 2), (0, 1)]
    """
    expression, arrays = _notation.opt_einsum_call(operands)
    chosen = options(optimize, memory_limit, extras)
    if any(map(is_block_sparse, arrays)):
        from ._blocks import calls

        found: Any = calls.plan(expression, arrays, chosen, device)
        return found.path, found
    if shapes:
        plan = _plan.for_shapes(expression, arrays, dtype, chosen, device)
    else:
        plan = _plan.for_operands(expression, arrays, chosen, device)
    if isinstance(operands[0], str) and operands[0].isascii():
        # The engine has other labels for digits.
        plan.eq = str(operands[0])
    return plan.path, plan


def contract_expression(
    *operands: Any,
    constants: Sequence[int] | None = None,
    optimize: Any = True,
    memory_limit: int | str | None = None,
    use_blas: bool = True,
    dtype: Any = "float64",
    device: str | None = None,
    **extras: Unpack[Extras],
) -> Expression:
    """Plans a contraction for later calls, with the arguments of `opt_einsum.contract_expression`.

    The operands are shapes, except for those at the positions `constants`, which are arrays. Work that depends on
    constants alone is done once. `dtype` is the one to plan for; a call takes any.

    >>> double = contract_expression("ij,j", [[2, 0], [0, 2]], (2,), constants=[0])
    >>> double([1.0, 2.0])
    array([2., 4.])
    """
    expression, given = _notation.opt_einsum_call(operands)
    positions = [] if constants is None else sorted(map(operator.index, constants))
    for position in positions:
        if not 0 <= position < len(given):
            raise ValueError(f"constant {position} is none of the {len(given)} operands")
    fixed = {position: _casting.stacked(given[position]) for position in positions}
    shapes = [shape for position, shape in enumerate(given) if position not in fixed]
    return Expression(expression, shapes, dtype, fixed, options(optimize, memory_limit, extras), device, use_blas)
