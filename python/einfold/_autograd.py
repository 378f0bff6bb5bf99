"""Contractions that PyTorch can differentiate."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from . import _libraries, _native, _notation, _planning, _running
from ._options import DEFAULT, Options

# From this many operands on, sharing intermediates between the gradients saves more than their copies cost.
_MANY = 4


def contract(expression: str, operands: Sequence[Any], options: Options) -> Any:
    """Contracts tensors on one device, and records it for autograd."""
    return _Contract.apply(expression, options, *operands)


class _Contract(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expression: str, options: Options, *operands: Any) -> Any:
        ctx.expression, ctx.options = expression, options
        # A tangent of zeros would cost a contraction, and make NaN of an infinity.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        return _running.run_foreign(_libraries.Torch(operands[0]), expression, operands, options)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
        operands = ctx.saved_tensors
        if cotangent is None:
            return (None,) * (2 + len(operands))
        cotangent = cotangent if cotangent.layout == torch.strided else cotangent.to_dense()
        wanted = tuple(index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        library = _libraries.Torch(cotangent)
        if len(operands) >= _MANY and not library.tracks([*operands, cotangent]):
            gradients = _together(library, ctx.expression, wanted, operands, cotangent, ctx.options)
        else:
            terms, output = _notation.spelled_out(ctx.expression, [operand.ndim for operand in operands])
            # An order for the result is none for a gradient.
            options = ctx.options._replace(strict=False, path=None, search=None, saved=None, planner=None)
            gradients = [_gradient(index, terms, output, operands, cotangent, options) for index in wanted]
        return None, None, *map(dict(zip(wanted, gradients, strict=True)).get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, _expression: None, _options: None, *tangents: Any) -> Any:
        operands = ctx.saved_tensors
        varied = [[*operands[:i], x, *operands[i + 1 :]] for i, x in enumerate(tangents) if x is not None]
        parts = [contract(ctx.expression, factors, ctx.options) for factors in varied]
        return sum(parts[1:], parts[0])


_planned = functools.lru_cache(maxsize=256)(_native.Plan.gradients)


def _together(
    library: _libraries.Library,
    expression: str,
    wanted: tuple[int, ...],
    operands: Sequence[Any],
    cotangent: Any,
    options: Options,
) -> list[Any]:
    """The gradients from one pass over the tree, copied into PyTorch's own memory."""
    lent = tuple(map(library.lend, operands))
    plan = _planning.cached(expression, _native.Signature(lent), "C", library.device, options)
    gradients = []
    for tensor in _planned(plan, wanted).run((*lent, library.lend(cotangent))):
        copy = _planning.cached("...", _native.Signature((tensor,)), "C", library.device, DEFAULT)
        gradients.append(library.empty(copy.shape, copy.dtype))
        copy.run_into((tensor,), library.lend(gradients[-1]))
    return gradients


def _gradient(
    index: int, terms: list[str], output: str, operands: Sequence[Any], cotangent: Any, options: Options
) -> Any:
    """The gradient for one operand, as a contraction of all the others, which can be differentiated in turn."""
    term, operand = terms[index], operands[index]
    others = [*terms[:index], *terms[index + 1 :], output]
    factors = [*(x.conj() for i, x in enumerate(operands) if i != index), cotangent]
    own = dict(zip(term, operand.shape, strict=True))
    elsewhere = set("".join(others))
    # The gradient is summed where the operand broadcasts, and is constant along a label that only it has.
    kept = "".join(label for label, extent in own.items() if extent != 1 and label in elsewhere)
    result = contract(f"{','.join(others)}->{kept}", factors, options)
    result = (result.real if result.is_complex() and not operand.is_complex() else result).to(operand.dtype)
    found = dict(zip(kept, result.shape, strict=True))
    result = result.reshape([found.get(label, 1) for label in own]).expand(*own.values()) if own else result
    if len(own) == len(term):
        return result
    gradient = operand.new_zeros(operand.shape)
    strides = [sum(s for x, s in zip(term, gradient.stride(), strict=True) if x == label) for label in own]
    gradient.as_strided(list(own.values()), strides).copy_(result)
    return gradient
