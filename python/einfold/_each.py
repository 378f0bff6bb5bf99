"""A list of unrelated contractions in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

from . import _dispatch, _notation
from ._blocks import calls
from ._kinds import Kind, is_block_sparse, is_sparse, kind_of
from ._native import DTYPES
from ._options import options


def _form(array: Any) -> tuple[Any, ...]:
    return type(array), getattr(array, "ndim", None), getattr(array, "dtype", None), getattr(array, "device", None)


def _can_join(array: Any) -> bool:
    is_array = kind_of(array) in (Kind.NUMPY, Kind.TORCH, Kind.CUPY) and hasattr(array, "reshape")
    return (
        is_array and not is_sparse(array) and not is_block_sparse(array) and str(array.dtype).split(".")[-1] in DTYPES
    )


def contract_each(
    contractions: Iterable[Sequence[Any]], *, device: str | None = None, max_bytes: int | None = None
) -> list[Any]:
    """The results of unrelated contractions, each given as the positional arguments of `einsum`.

    Those that differ only in their extents run together, as the blocks of one block-sparse contraction, in a few
    launches. Their results are views of one array. Any on integers, or that broadcast, run one by one.

    >>> import numpy as np
    >>> contract_each([("ij,j", np.ones((n, n)), np.ones(n)) for n in (1, 2)])
    [array([1.]), array([2., 2.])]
    """
    chosen, given = (
        options(None, None, {"max_bytes": max_bytes}),
        [_notation.numpy_call(tuple(x)) for x in contractions],
    )
    groups: dict[tuple[Any, ...], list[int]] = {}
    for at, (expression, arrays) in enumerate(given):
        groups.setdefault((expression, *map(_form, arrays)), []).append(at)
    results: list[Any] = [None] * len(given)
    for members in groups.values():
        (expression, first), lists, found = given[members[0]], [given[at][1] for at in members], None
        if len(members) > 1 and len(set(map(kind_of, first))) == 1 and all(map(_can_join, first)):
            found = calls.together(expression, lists, chosen, device)
        if found is None:
            found = [_dispatch.run(expression, own, chosen, _dispatch.Keywords(device=device)) for own in lists]
        for at, result in zip(members, found, strict=True):
            results[at] = result
    return results
