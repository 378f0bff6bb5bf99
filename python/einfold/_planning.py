"""Makes plans and keeps the recent ones."""

import functools
import math
from collections.abc import Sequence

from . import _native, _notation
from ._native import Device, Signature, Tensor
from ._options import Options, as_path


def make(
    expression: str,
    signature: Signature,
    layout: str | Signature,
    device: Device,
    options: Options,
    constants: Sequence[tuple[int, Tensor]] = (),
) -> _native.Plan:
    """A plan whose result lies in NumPy's order `layout`, or like the array with that signature.

    `constants` are in the order of their positions, and `signature` is that of the other operands.
    """
    if layout == "A":
        layout = "F" if signature.is_column_major else "C"
    elif layout == "K" and signature.is_row_major:
        layout = "C"
    shapes, elements = signature.shapes, options.max_elements
    itemsize = signature.itemsize
    for position, constant in constants:
        own = Signature((constant,))
        shapes.insert(position, own.shapes[0])
        itemsize = max(itemsize, own.itemsize)
    if isinstance(elements, str):
        elements = max(map(math.prod, shapes), default=1)
    if options.planner is not None:
        _native.check(expression, Signature.dense(shapes, "bool"))
        terms, output = _notation.spelled_out(expression, [len(shape) for shape in shapes])
        network = [frozenset(term) for term in terms], frozenset(output), _notation.extents(terms, shapes)
        options = options._replace(path=as_path(options.planner(*network, elements)) if len(terms) > 2 else None)
    if options.path is not None and [sorted(step) for step in options.path] == [list(range(len(shapes)))]:
        # One step that takes every operand says nothing of their order.
        options = options._replace(path=None)
    wanted = None if elements is None else elements * itemsize
    return _native.Plan(expression, signature, layout, device, options, wanted, constants)


cached = functools.lru_cache(maxsize=2048)(make)
