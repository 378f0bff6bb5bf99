"""Decides whether tensors go to einfold's operators, or to `torch.einsum` because only PyTorch can read them."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _casting, _delegation, _native, _sparse
from .._kinds import FP8, type_name
from .._options import Options, is_job, text
from . import autograd, batching, dtypes, operators  # noqa: F401
from .readable import DTYPES, PLAIN, are_traceable, is_ours

# Takes the expression, the options' text, `None`, and plain tensors.
record = autograd.Einsum.apply


def check_storage(operands: Sequence[Any]) -> None:
    """Refuses tensors whose storage was freed or shrunk. PyTorch's own conversions and copies would crash on them."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        return
    with torch._C.DisableTorchFunction():
        for tensor in operands:
            while isinstance(tensor, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = torch._C._functorch.get_unwrapped(tensor)
            if isinstance(tensor, torch.Tensor) and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
                _native.check_storage(tensor)


def traced(expression: str, operands: Sequence[Any], options: str) -> Any:
    return operators.einsum(expression, list(operands), options)


def _by_torch(expression: str, operands: Sequence[Any], options: Options) -> Any:
    for index, operand in enumerate(operands):
        if type(operand) in PLAIN and operand.layout not in (torch.strided, torch._mkldnn):
            raise TypeError(
                f"operand {index} is a sparse tensor ({operand.layout}); only one operand may be, "
                "in COO, CSR or CSC form and with no dense axis"
            )
    like = next(operand for operand in operands if not is_ours(operand))
    _delegation.check_options(options, f"this {type_name(like)}")
    if not all(isinstance(operand, torch.Tensor) for operand in operands):
        # The shapes of such operands may be unknown, as under `torch.fx`.
        return torch.einsum(expression, *operands)
    result = _delegation.in_steps(torch.einsum, expression, operands, options)
    # For one operand, `torch.einsum` may give a view.
    return result.clone() if len(operands) == 1 and isinstance(result, torch.Tensor) else result


def _with_sparse(expression: str, operands: Sequence[Any], options: Options) -> Any:
    """The contraction of one sparse tensor with dense ones, in the dtype that `torch.einsum` gives dense ones."""

    def contract(expression: str, tensors: Sequence[Any], pairs: str) -> Any:
        if (sparse := _sparse.find(tensors)) is None:
            return operators.einsum(expression, tensors, pairs)
        return _sparse.contract(expression, tensors, sparse, options._replace(strict=False, path=None, saved=None))

    _sparse.check(expression, operands, options)
    # Entries at one place add up in their own dtype.
    summed = [operand.coalesce() if operand.is_sparse else operand for operand in operands]
    return dtypes.einsum(expression, summed, text(options), contract)


def by_numpy_rules(expression: str, operands: Sequence[Any], options: Options) -> Any:
    """The contraction, in the dtype that NumPy would give it, or else in the one that the options name."""
    if options.result_dtype is not None:
        asked = getattr(torch, options.result_dtype)
        operands = operands if options.result_dtype in FP8 else [operand.to(asked) for operand in operands]
        return by_numpy_rules(expression, operands, options._replace(result_dtype=None)).to(asked)
    if all(map(is_ours, operands)):
        if is_job(options):
            raise TypeError("rescale and progress need plain tensors, which no gradient, transform or tracer follows")
        return operators.einsum(expression, list(operands), text(options))
    if not all(isinstance(operand, torch.Tensor) and operand.dtype in DTYPES for operand in operands):
        return _by_torch(expression, operands, options)
    dtype = getattr(torch, _casting.result_dtype(operands))
    # PyTorch multiplies no matrices of booleans. A count of the true terms that is not zero says the same.
    computed = torch.float32 if dtype == torch.bool else dtype
    return _by_torch(expression, [operand.to(computed) for operand in operands], options).to(dtype)


def by_torch_rules(expression: str, operands: Sequence[Any], options: Options) -> Any:
    """The contraction, in the dtype that `torch.einsum` would give it."""
    if torch.compiler.is_dynamo_compiling():
        if not are_traceable(operands):
            _delegation.check_options(options, "these tensors")
            result = torch.einsum(expression, *operands)
            return result.clone() if len(operands) == 1 else result
        operator = operators.einsum if dtypes.are_alike(operands) else dtypes.traced
        return operator(expression, list(operands), text(options))
    if not all(map(is_ours, operands)):
        if _sparse.find(operands) is not None and all(isinstance(operand, torch.Tensor) for operand in operands):
            return _with_sparse(expression, operands, options)
        return _by_torch(expression, operands, options)
    check_storage(operands)
    return dtypes.einsum(expression, list(operands), text(options))
