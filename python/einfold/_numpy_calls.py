"""The calls that follow NumPy."""

from typing import Any, Unpack

import numpy as np

from . import _libraries, _notation, _plan, _running, _views
from ._devices import CPU
from ._native import Signature
from ._options import DEFAULT, Extras, options
from ._planning import cached

_if_plain = Signature.if_plain


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = False,
    device: str | None = None,
    **extras: Unpack[Extras],
) -> Any:
    """Evaluates an Einstein summation, with the arguments of `numpy.einsum`.

    The operands are NumPy, PyTorch, CuPy or JAX arrays, scalars or lists, and the result is of the same kind. The
    order of contraction is always planned; `optimize` can give a path or a planner instead.

    Beyond NumPy's keywords:
        device: where NumPy arrays are contracted: "cpu", "cuda[:N]", "wgpu[:N]" or "auto".
        max_bytes: a limit on intermediates and workspace. MemoryError if no plan meets it.
        strict: refuse to broadcast an extent of 1.
        tf32: let tensor cores round float32 factors to 11 bits.

    >>> einsum("ij,j", [[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    if operands and type(operands[0]) is str:
        expression, arrays = operands[0], operands[1:]
    else:
        expression, arrays = _notation.numpy_call(operands)
    chosen = DEFAULT if type(optimize) is bool and not extras else options(optimize, None, extras)
    plain = out is None and dtype is None and device is None and order == "K" and casting == "safe"
    if plain and len(arrays) == 1 and _libraries.owner(arrays) is None:
        arrays = (np.asarray(arrays[0]),)
        if (view := _views.view(expression, arrays[0])) is not None:
            return view
    if plain and (signature := _if_plain(arrays)) is not None:
        return cached(expression, signature, "K", CPU, chosen).run(arrays)
    return _running.run(expression, arrays, chosen, out, dtype, order, casting, device)


def einsum_path(*operands: Any, optimize: Any = "greedy", **extras: Unpack[Extras]) -> tuple[list[Any], str]:
    """The order in which `einsum` contracts these operands, in NumPy's form, and a table of the steps.

    >>> einsum_path("ij,jk,k", np.ones((9, 9)), np.ones((9, 9)), np.ones(9))[0]
    ['einsum_path', (1, 2), (0, 1)]
    """
    expression, arrays = _notation.numpy_call(operands)
    chosen = options(optimize, None, extras)
    plan = _plan.for_operands(expression, arrays, chosen)
    # As in NumPy, a path that was given comes back, and `False` leaves the order open.
    path = [tuple(range(len(arrays)))] if optimize is False or optimize is None else chosen.path or plan.path
    terms, output = _notation.spelled_out(expression, [len(shape) for shape in plan.shapes])
    return ["einsum_path", *path], f"{plan}\nexpression: {','.join(terms)}->{output}"
