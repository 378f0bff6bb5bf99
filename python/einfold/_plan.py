"""A plan, as users see it."""

import html
from collections.abc import Sequence
from typing import Any

from . import _devices, _libraries, _native, _planning, _running
from ._native import Device, Signature
from ._options import Options


class Plan:
    """The order, the slicing and the cost of one contraction. `contract_path` makes it.

    It prints as a table of steps, and a notebook shows its picture too. Give it as `optimize=` to use it again, on any
    device. It can be pickled.

    Attributes:
        eq: the expression.
        shapes: the shapes of the operands.
        path: the order, in opt_einsum's form.
        opt_cost: floating-point operations, over all slices.
        largest_intermediate: the elements of the largest tensor that a step makes, within one slice.
        peak_memory: the bytes of intermediates and workspace that a run needs.
        slices: how many parts the contraction is cut into; 1 if it is not sliced.
        seconds: the modelled time of a run.
    """

    def __init__(self, expression: str, shapes: Sequence[Sequence[int]], plan: _native.Plan) -> None:
        self.eq = expression
        self.shapes = [tuple(shape) for shape in shapes]
        self.path = [tuple(step) for step in plan.path]
        self.opt_cost = plan.flops
        self.largest_intermediate = round(plan.largest_intermediate)
        self.peak_memory = plan.peak_memory
        self.slices = plan.slices
        self.seconds = plan.seconds
        self._table = str(plan)
        self._options = Options(saved=plan.to_json())

    def to_json(self) -> str:
        """The order and the slicing, in the format of the command line's plan files."""
        return self._options.saved or ""

    def svg(self) -> str:
        """A picture of the tree, weighted by cost, and of the memory over the steps."""
        return _native.draw(self.to_json())

    def __repr__(self) -> str:
        return self._table

    def _repr_html_(self) -> str:
        return f"<div><pre>{html.escape(self._table)}</pre>{self.svg()}</div>"


def for_signature(expression: str, signature: Signature, options: Options, device: Device) -> Plan:
    return Plan(expression, signature.shapes, _planning.cached(expression, signature, "C", device, options))


def for_operands(expression: str, operands: Sequence[Any], options: Options, device: str | None = None) -> Plan:
    library = _libraries.owner(operands)
    if library is None:
        signature, home = Signature(_running.as_arrays(operands)), _devices.CPU
    else:
        lent = tuple(library.lend(_libraries.adopt(library, i, operand)) for i, operand in enumerate(operands))
        signature, home = Signature(lent), library.device
    return for_signature(expression, signature, options, home if device is None else _devices.chosen(device, signature))


def dense(shapes: Sequence[Any], dtype: Any) -> Signature:
    """The signature of row-major operands of these shapes."""
    for shape in shapes:
        if hasattr(shape, "shape") or any(extent < 0 for extent in shape):
            raise ValueError(f"a shape must be a tuple of extents, not {shape!r}")
    return Signature.dense(shapes, _libraries.dtype_name(dtype))
