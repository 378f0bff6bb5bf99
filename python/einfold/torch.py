"""`torch.einsum` on einfold's engine, with autograd."""

from typing import Any, Unpack

import torch

from . import _autograd, _libraries, _notation, _running
from ._options import Extras, options

__all__ = ["einsum"]


def einsum(*arguments: Any, optimize: Any = True, **extras: Unpack[Extras]) -> torch.Tensor:
    """Takes what `torch.einsum` takes, and supports reverse and forward differentiation to any order.

    The work is queued on PyTorch's current stream. Under `torch.autocast`, floating-point operands are converted to
    its dtype first. `optimize`, `max_bytes`, `strict` and `tf32` are as for `einfold.einsum`.
    """
    expression, operands = _notation.numpy_call(arguments)
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not operands:
        raise ValueError("give at least one operand")
    for index, operand in enumerate(operands):
        if not isinstance(operand, torch.Tensor):
            raise TypeError(f"operand {index} is a {type(operand).__name__}, but must be a tensor")
    library = _libraries.Torch(operands[0])
    kind = "cpu" if library.device.is_cpu else "cuda"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        operands = tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands)
    chosen = options(optimize, None, extras)
    if library.tracks(operands):
        return _autograd.contract(expression, operands, chosen)
    return _running.run_foreign(library, expression, operands, chosen)
