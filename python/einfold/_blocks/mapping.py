"""The blocks of a tensor, by their coordinates."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from .._native import Structure
from . import values

Coordinates = tuple[int, ...]


class Blocks(Mapping[Coordinates, Any]):
    """From the coordinates of each block to a view of it, in the order of the coordinates."""

    def __init__(self, structure: Structure, array: Any) -> None:
        self._structure, self._array = structure, array

    def __getitem__(self, coordinates: Coordinates) -> Any:
        try:
            found = self._structure.find(coordinates)
        except (TypeError, OverflowError):
            found = None
        if found is None:
            raise KeyError(coordinates)
        return values.reshaped(self._array[found[0] : found[1]], found[2])

    def __setitem__(self, coordinates: Coordinates, block: Any) -> None:
        """Overwrites a block that is present."""
        self[coordinates][...] = block

    def __iter__(self) -> Iterator[Coordinates]:
        return (block[0] for block in self._structure.blocks())

    def __len__(self) -> int:
        return len(self._structure)

    def items(self) -> ItemsView[Coordinates, Any]:
        return dict(values.views(self._array, self._structure)).items()

    def values(self) -> ValuesView[Any]:
        return dict(self.items()).values()

    def __repr__(self) -> str:
        return repr(dict(self.items()))
