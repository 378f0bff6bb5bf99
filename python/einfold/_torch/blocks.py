"""Autograd for block-sparse contractions. Each derivative of one is such a contraction again."""

from collections.abc import Sequence
from typing import Any

import torch

from .._libraries import Torch
from .._native import BlockPlan


def _replaced(tensors: Sequence[Any], index: int, other: Any) -> list[Any]:
    return [*tensors[:index], other, *tensors[index + 1 :]]


class Contraction(torch.autograd.Function):
    """A plan on the values of its operands."""

    @staticmethod
    def forward(plan: BlockPlan, *tensors: Any) -> Any:
        library, (shape, dtype) = Torch(tensors[0]), plan.output
        result = library.empty(tuple(shape), dtype)
        plan.run_into([library.lend(tensor.resolve_neg()) for tensor in tensors], library.lend(result))
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plan, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        # A plan under a tight memory limit has no room to copy these itself.
        cotangent, *conjugates = (x.resolve_conj().contiguous() for x in (cotangents[0], *(x.conj() for x in tensors)))

        def gradient(index: int) -> Any:
            found = Contraction.apply(ctx.plan.gradient(index), *_replaced(conjugates, index, cotangent))
            return (found if tensors[index].is_complex() else found.real).to(tensors[index].dtype)

        return None, *(
            gradient(index) if is_needed else None for index, is_needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        varied = [(index, tangent) for index, tangent in enumerate(tangents[1:]) if tangent is not None]
        return sum(Contraction.apply(ctx.plan, *_replaced(ctx.saved_tensors, *pair)) for pair in varied)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], plan: BlockPlan, *tensors: Any) -> tuple[Any, int]:
        def entry(at: int) -> list[Any]:
            return [x if axis is None else x.select(axis, at) for x, axis in zip(tensors, in_dims[1:], strict=True)]

        return torch.stack([Contraction.apply(plan, *entry(at)) for at in range(info.batch_size)]), 0
