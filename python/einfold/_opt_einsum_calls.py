"""The calls that follow opt_einsum."""

import operator
from collections.abc import Sequence
from typing import Any, Unpack

from . import _devices, _notation, _plan, _running
from ._expression import Expression
from ._native import Signature
from ._options import Extras, options
from ._plan import Plan
from ._planning import cached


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
    **extras: Unpack[Extras],
) -> Any:
    """Evaluates an Einstein summation, with the arguments of `opt_einsum.contract`.

    `memory_limit` counts elements, or is "max_input". The contraction is sliced until all its intermediates together
    fit; if none does, the smallest plan runs. `use_blas` and `backend` are accepted and have no effect: the operands
    decide where the work is done. `device`, `max_bytes`, `strict` and `tf32` are as for `einsum`.

    >>> contract([[1, 2], [3, 4]], ["row", "column"], ["column"])
    array([4, 6])
    """
    expression, arrays = _notation.opt_einsum_call(operands)
    chosen = options(optimize, memory_limit, extras)
    plain = out is None and dtype is None and device is None and order == "K" and casting == "safe"
    if plain and (signature := Signature.if_plain(arrays)) is not None:
        return cached(expression, signature, "K", _devices.CPU, chosen).run(arrays)
    return _running.run(expression, arrays, chosen, out, dtype, order, casting, device)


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

    With `shapes`, the operands are shapes of row-major arrays of `dtype`.

    >>> contract_path("ij,jk,k", (9, 9), (9, 9), (9,), shapes=True)[0]
    [(1, 2), (0, 1)]
    """
    expression, arrays = _notation.opt_einsum_call(operands)
    chosen = options(optimize, memory_limit, extras)
    if shapes:
        signature = _plan.dense(arrays, dtype)
        plan = _plan.for_signature(expression, signature, chosen, _devices.chosen(device, signature))
    else:
        plan = _plan.for_operands(expression, arrays, chosen, device)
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
    fixed = {position: given[position] for position in positions}
    shapes = [shape for position, shape in enumerate(given) if position not in fixed]
    return Expression(expression, shapes, dtype, fixed, options(optimize, memory_limit, extras), device)
