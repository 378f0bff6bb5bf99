"""The operator for formulas. Its derivative is the same operator on the formula's gradient.

Exported programs hold its name and schema, so they never change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from .._formula_call import Call
from .._native import torch_formula
from . import autograd, batching
from .operators import LIBRARY

LIBRARY.define(
    "formula(str text, str options, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
operator = torch.ops.einfold.formula.default


for _key in ("CPU", "CUDA"):
    LIBRARY.impl("formula", torch_formula, _key)


@torch.library.register_fake("einfold::formula", lib=LIBRARY)
def _fake(text: str, options: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    results = Call(text, options).results(tensors)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results]


class _Formula(autograd.Function):
    """`einfold::formula`, for one level of differentiation."""

    @staticmethod
    def forward(ctx: Any, call: Call, numbers: Sequence[Any], below: autograd.Below, *tensors: Any) -> Any:
        results = below.call(operator, *call, tensors, numbers)
        ctx.call, ctx.numbers, ctx.forms = call, numbers, [(result.shape, result.dtype) for result in results]
        ctx.inexact = [index for index, x in enumerate(results) if x.is_floating_point() or x.is_complex()]
        # A cotangent of zeros would cost work, and make NaN of an infinity.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        wanted = [index for index, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed]
        seeded = [index for index in ctx.inexact if cotangents[index] is not None]
        seeds = [cotangents[index] for index in seeded]
        found = operator(*ctx.call.gradient(wanted, seeded), [*tensors, *seeds], ctx.numbers)
        gradients = dict(zip(wanted, found, strict=True))
        return None, None, None, *(gradients.get(index) for index in range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _call: None, _numbers: None, _below: None, *tangents: Any) -> tuple[Any, ...]:
        # A gradient is linear in its cotangents, so its own gradient for them is the forward derivative.
        varied = [index for index, tangent in enumerate(tangents) if tangent is not None]
        if not ctx.inexact:
            return (None,) * len(ctx.forms)
        cotangents = range(len(tangents), len(tangents) + len(ctx.inexact))
        call = ctx.call.gradient(varied, ctx.inexact).gradient(cotangents, range(len(varied)))
        with _set_fwd_grad_enabled(True):
            tensors = [torch._unpack_dual(tensor, 0)[0] for tensor in ctx.saved_tensors]
            forms = [ctx.forms[index] for index in ctx.inexact]
            unread = [torch.zeros((), dtype=dtype, device=tensors[0].device).expand(shape) for shape, dtype in forms]
            found = operator(*call, [*tensors, *unread, *(tangents[index] for index in varied)], ctx.numbers)
        derivatives = dict(zip(ctx.inexact, found, strict=True))
        return tuple(derivatives.get(index) for index in range(len(ctx.forms)))


def _autograd(keys: Any, text: str, options: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    with enable_single_level_autograd_function():
        return list(_Formula.apply(Call(text, options), numbers, autograd.Below(keys), *tensors))


def _looped(size: int, call: Call, tensors: Sequence[Any], axes: batching.Axes, numbers: Sequence[Any]) -> list[Any]:
    """One call for each member of a batch. The results have it as their first axis."""
    pairs = list(zip(tensors, axes, strict=True))
    if size == 0:
        results = _fake(*call, [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs], numbers)
        return [result.new_empty((0, *result.shape)) for result in results]
    members = ([x if axis is None else x.select(axis, at) for x, axis in pairs] for at in range(size))
    return [torch.stack(parts) for parts in zip(*(operator(*call, own, numbers) for own in members), strict=True)]


@torch.library.register_vmap("einfold::formula", lib=LIBRARY)
def _vmap(info: Any, axes: Any, text: str, options: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    results = _looped(info.batch_size, Call(text, options), tensors, axes[2], numbers)
    return results, [0] * len(results)


def _legacy_vmap(text: str, options: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return batching.legacy(tensors, lambda size, bare, axes: _looped(size, Call(text, options), bare, axes, numbers))


LIBRARY.impl("formula", _autograd, "Autograd", with_keyset=True)
LIBRARY.impl("formula", _legacy_vmap, "Batched")
