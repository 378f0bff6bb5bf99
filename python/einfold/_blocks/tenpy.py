"""Conversions from and to the arrays of TeNPy, which is imported only for them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Legs(NamedTuple):
    """What an `Array` has beside its blocks. The labels and the total charge may be unknown."""

    legs: list[Any]
    labels: list[Any] | None = None
    total: Any = None

    def conj(self) -> "Legs":
        return Legs([leg.conj() for leg in self.legs], None, None if self.total is None else -self.total)

    def permuted(self, order: Sequence[int]) -> "Legs":
        return Legs(
            [self.legs[axis] for axis in order], self.labels and [self.labels[axis] for axis in order], self.total
        )


def parts(array: Any) -> tuple[list[list[int]], dict[tuple[int, ...], Any], Legs]:
    """The sections, the blocks and the legs of an `Array`."""
    if not hasattr(array, "legs"):
        raise TypeError(f"expected an Array of TeNPy, not a {type(array).__name__}")
    sections = [np.diff(leg.slices).tolist() for leg in array.legs]
    blocks = {tuple(coordinates.tolist()): block for block, _, _, coordinates in array}
    return sections, blocks, Legs(list(array.legs), array.get_leg_labels(), array.qtotal)


def array(
    sections: list[list[int]],
    blocks: Mapping[tuple[int, ...], Any],
    dtype: Any,
    known: Legs | None,
    legs: Sequence[Any] | None,
    labels: Any,
    total: Any,
) -> Any:
    """The `Array` with these blocks. Unless it is given or known, its total charge is that of the first block."""
    from tenpy.linalg import np_conserved

    if legs is None:
        if known is None:
            raise TypeError("give the legs, which only a tensor that comes from TeNPy knows")
        legs, labels = known.legs, known.labels if labels is None else labels
        total = known.total if total is None and not blocks else total
    if not legs or [np.diff(leg.slices).tolist() for leg in legs] != sections:
        raise ValueError(f"there must be a leg for each axis, with the sections {sections}")

    def charge(coordinates: tuple[int, ...]) -> Any:
        return legs[0].chinfo.make_valid(sum(leg.get_charge(at) for leg, at in zip(legs, coordinates, strict=True)))

    result = np_conserved.zeros(legs, dtype, charge(next(iter(blocks))) if total is None and blocks else total, labels)
    for coordinates, block in blocks.items():
        if not np.array_equal(charge(coordinates), result.qtotal):
            raise ValueError(f"block {coordinates} has the charge {charge(coordinates)}, and not {result.qtotal}")
        result.get_block(np.array(coordinates), insert=True)[...] = block
    return result
