"""The tensor that keeps only some of its blocks."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _casting, _notation
from .._native import BlockPlan, Structure, register_block_tensor
from . import tenpy, values
from .mapping import Blocks, Coordinates
from .scalar import Scalar, is_number, on_numbers
from .values import dtype_name

Sections = Iterable[Iterable[int]]


def _counts(what: str, given: Any) -> list[int]:
    try:
        counts = [operator.index(number) for number in given]
    except TypeError:
        raise TypeError(f"{what} must be a sequence of integers, not {given!r}") from None
    if not all(0 <= count < 2**63 for count in counts):
        raise ValueError(f"{what} cannot be negative or huge, but are {given!r}")
    return counts


def _sections(sections: Sections) -> list[list[int]]:
    return [_counts("the sections of an axis", axis) for axis in sections]


def _structure(sections: Sections, blocks: Iterable[Any]) -> Structure:
    return Structure(_sections(sections), [_counts("the coordinates of a block", block) for block in blocks])


def _checked(dtype: Any) -> str:
    if (name := dtype_name(dtype)) not in values.FLOATS:
        raise TypeError(f"dtype {name} is not supported: blocks hold floats or complex numbers")
    return name


class BlockTensor(Scalar):
    """A block-sparse tensor, which `einsum` and `contract` take. Blocks that are absent are zero.

    `sections` has the extents into which each axis is cut. `blocks` maps coordinates, which name a section of each
    axis, to arrays of one library. They are copied into one buffer, and autograd follows that copy. A tensor with no
    block and no `dtype` takes on the library, the device and the dtype of those that it meets.

    `+`, `-`, and `*` or `/` by a number work as on arrays. A sum has the blocks of both tensors.

    >>> from einfold import einsum
    >>> x = BlockTensor([[1, 2], [1, 2]], {(0, 0): [[3.0]], (1, 1): np.eye(2)})
    >>> einsum("ij,jk->ik", x, 2 * x).blocks[0, 0]
    array([[18.]])
    """

    __slots__ = ("_is_blank", "_legs", "_structure", "_values")
    _structure: Structure
    _values: Any
    _is_blank: bool
    _legs: tenpy.Legs | None

    # NumPy's scalars then leave a product with this tensor to it.
    __array_ufunc__ = None

    def __init__(self, sections: Sections, blocks: Mapping[Coordinates, Any], dtype: Any = None) -> None:
        if not isinstance(blocks, Mapping):
            raise TypeError(f"blocks is a {type(blocks).__name__}, but must map coordinates to arrays")
        given = sorted(
            ((_counts("the coordinates of a block", at), x) for at, x in blocks.items()), key=lambda own: own[0]
        )
        structure = Structure(_sections(sections), [coordinates for coordinates, _ in given])
        arrays = values.together([array for _, array in given], "block") or [np.zeros(0, dtype and dtype_name(dtype))]
        for (coordinates, shape, _), array in zip(structure.blocks(), arrays, strict=False):
            if list(array.shape) != shape:
                raise ValueError(f"block {coordinates} has shape {tuple(array.shape)}, but its sections {tuple(shape)}")
        one_of_each = list({array.dtype: array for array in arrays}.values())
        name = _checked(_casting.result_dtype(one_of_each) if dtype is None else dtype)
        self._structure, self._values = structure, values.joined(arrays, name)
        self._is_blank, self._legs = not given and dtype is None, None

    @classmethod
    def _of(cls, structure: Structure, array: Any, legs: tenpy.Legs | None = None) -> "BlockTensor":
        if tuple(array.shape) != (structure.elements,):
            raise ValueError(
                f"the values have shape {tuple(array.shape)}, but the blocks {structure.elements} elements"
            )
        tensor = object.__new__(cls)
        tensor._structure, tensor._values, tensor._is_blank, tensor._legs = structure, array, False, legs
        return tensor

    @classmethod
    def from_charges(
        cls,
        sections: Sections,
        charges: Iterable[Any],
        total: Any = 0,
        moduli: Any = 1,
        fill: Callable[[int], Any] = np.zeros,
    ) -> "BlockTensor":
        """The tensor with every block whose sections' charges add up to `total`.

        `charges` has one for each section of each axis; negate those of an axis that points the other way. A charge is
        an integer, or a tuple of them for a product of groups. `moduli` names each group: 0 or 1 is U(1), and any other
        n is Z_n. `fill` makes the values from their number.

        >>> list(BlockTensor.from_charges([[1, 2, 1]] * 2, [[-2, 0, 2], [2, 0, -2]], total=2).blocks)
        [(1, 0), (2, 1)]
        """
        axes = [np.asarray(axis) for axis in charges]
        if any(np.size(own) and np.asarray(own).dtype.kind not in "iu" for own in (*axes, total)):
            raise TypeError("charges must be integers; double those of half-integer spins")
        factors = max([np.size(total), np.size(moduli), *(axis.shape[1] for axis in axes if axis.ndim == 2)])
        total, moduli = (list(x) if np.ndim(x) else [x] * factors for x in (total, moduli))
        flat = [axis.ravel().tolist() for axis in axes]
        structure = Structure.from_charges(_sections(sections), flat, _counts("the moduli", moduli), total)
        return cls._of(structure, _filled(fill(structure.elements)))

    @classmethod
    def from_dense(cls, array: Any, sections: Sections, coordinates: Iterable[Any] | None = None) -> "BlockTensor":
        """The blocks of a dense array at these `coordinates`, or else those that are not all zero."""
        array, sections = _filled(array), _sections(sections)
        if tuple(array.shape) != (shape := tuple(map(sum, sections))):
            raise ValueError(f"the array has shape {tuple(array.shape)}, but the sections add up to {shape}")
        structure = _structure(sections, _nonzero(array, sections) if coordinates is None else coordinates)
        source, target = values.form(structure, array, True), (structure, None, dtype_name(array.dtype), True)
        return cls._of(structure, values.run(BlockPlan.copy(source, target, values.device_of([array])), [array]))

    @classmethod
    def from_tenpy(cls, array: Any) -> "BlockTensor":
        """A copy of an `Array` of TeNPy. It remembers the legs, and so do the results that it goes into."""
        sections, blocks, legs = tenpy.parts(array)
        tensor = cls(sections, blocks, np.result_type(array.dtype, np.float32))
        tensor._legs = legs
        return tensor

    def to_tenpy(self, legs: Sequence[Any] | None = None, labels: Any = None, qtotal: Any = None) -> Any:
        """A copy as an `Array` of TeNPy, with these legs or else those that came from `from_tenpy`."""
        host = BlockTensor._of(self._structure, values.on_host(self._values))
        return tenpy.array(self.sections, host.blocks, host.dtype, self._legs, legs, labels, qtotal)

    def to_dense(self) -> Any:
        """The dense array, in the library of the blocks."""
        target = (self._structure, self.shape, dtype_name(self.dtype), True)
        dense = self._copied(target)
        return values.on_host(dense) if isinstance(dense, values.Resident) else dense

    def _copied(self, target: values.Form) -> Any:
        plan = BlockPlan.copy(values.form(self._structure, self._values), target, values.device_of([self._values]))
        return values.run(plan, [self._values])

    def _values_for(self, structure: Structure) -> Any:
        """The values of the blocks that `structure` has."""
        return self._values if structure == self._structure else self._copied((structure, None, "float64", True))

    @property
    def sections(self) -> list[list[int]]:
        """The extents into which each axis is cut."""
        return self._structure.sections

    @property
    def blocks(self) -> Blocks:
        """A view of each block by its coordinates. From NumPy's blocks on another device, they are read-only copies."""
        if not isinstance(self._values, values.Resident):
            return Blocks(self._structure, self._values)
        copy = values.on_host(self._values)
        copy.flags.writeable = False
        return Blocks(self._structure, copy)

    @property
    def values(self) -> Any:
        """The flat array of all blocks, each row-major, in the order of their coordinates."""
        return self._values

    def with_values(self, array: Any) -> "BlockTensor":
        """The tensor with the same blocks and these `values`, which are not copied."""
        return BlockTensor._of(self._structure, _filled(array), self._legs)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each whole axis."""
        return tuple(map(sum, self.sections))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.sections)

    @property
    def dtype(self) -> Any:
        """The dtype of the blocks."""
        return self._values.dtype

    @property
    def device(self) -> Any:
        """Where the blocks are, as their library says it."""
        return (
            self._values.device.name
            if isinstance(self._values, values.Resident)
            else getattr(self._values, "device", "cpu")
        )

    def to(self, device: Any) -> "BlockTensor":
        """The tensor on another device. NumPy's blocks can go to "cuda[:N]" or "wgpu[:N]", and back to "cpu"."""
        return self if self._is_blank else self.with_values(values.moved(self._values, device))

    def copy(self) -> "BlockTensor":
        """A tensor that shares no memory with this one."""
        return self if self._is_blank else self.permute(range(self.ndim))

    def astype(self, dtype: Any) -> "BlockTensor":
        """The tensor in another dtype."""
        return self.with_values(values.astype(self._values, _checked(dtype)))

    def conj(self) -> "BlockTensor":
        """The complex conjugate."""
        legs = self._legs and self._legs.conj()
        return self if self._is_blank else BlockTensor._of(self._structure, values.conjugate(self._values), legs)

    def permute(self, *axes: Any) -> "BlockTensor":
        """A copy with axis `axes[i]` as axis `i`. Without `axes`, their order is reversed."""
        given, rank = axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes or range(self.ndim)[::-1], self.ndim
        order = [axis + rank if axis < 0 else axis for axis in map(operator.index, given)]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"{tuple(given)} does not name each of {rank} axes once")
        term, output = ("".join(map(_notation.symbol, own)) for own in (range(rank), order))
        form, device = values.form(self._structure, self._values), values.device_of([self._values])
        plan = BlockPlan(_notation.written([term], output), [form], "", device)
        return BlockTensor._of(
            plan.structure, values.run(plan, [self._values]), self._legs and self._legs.permuted(order)
        )

    transpose = permute

    def _aligned(self, other: Any) -> tuple[Structure, list[Any]]:
        """The blocks of both tensors, and the values of either for those."""
        if not isinstance(other, BlockTensor):
            raise TypeError(f"the other operand is a {type(other).__name__}, but must be a BlockTensor")
        structure = self._structure.union(other._structure)
        arrays = arrays_of([self, other])
        if self._structure != other._structure:
            pairs = zip((self, other), arrays, strict=True)
            arrays = [BlockTensor._of(x._structure, array)._values_for(structure) for x, array in pairs]
        return structure, arrays

    def dot(self, other: "BlockTensor") -> Any:
        """The inner product, in which this tensor is conjugated."""
        x, y = arrays = self._aligned(other)[1]
        if x.dtype != y.dtype:
            x, y = (values.astype(array, _casting.result_dtype(arrays)) for array in arrays)
        return values.conjugate(x) @ y

    vdot = dot

    def norm(self) -> Any:
        """The square root of the sum of the squared magnitudes."""
        wide = self.astype("float32") if dtype_name(self.dtype).endswith("float16") else self
        own = wide._values
        return own.norm() if hasattr(own, "norm") else abs(values.conjugate(own) @ own) ** 0.5

    def _scalar(self) -> Any:
        if self.ndim:
            raise TypeError("a block-sparse tensor with axes is no number and no dense array; use `to_dense`")
        return self.to_dense()

    def _combined(self, other: Any, operation: Callable[[Any, Any], Any]) -> Any:
        if not isinstance(other, BlockTensor):
            return on_numbers(operation)(self, other)
        structure, arrays = self._aligned(other)
        return BlockTensor._of(structure, operation(*arrays), self._legs or other._legs)

    def __add__(self, other: Any) -> Any:
        return self._combined(other, operator.add)

    def __radd__(self, other: Any) -> Any:
        # Python's `sum` starts from 0.
        return self if type(other) is int and other == 0 else self._combined(other, operator.add)

    def __sub__(self, other: Any) -> Any:
        return self._combined(other, operator.sub)

    def _scaled(self, number: Any, operation: Callable[[Any, Any], Any]) -> "BlockTensor":
        if not is_number(number):
            return NotImplemented  # type: ignore[no-any-return]
        number = number._scalar() if isinstance(number, BlockTensor) else number
        # A scalar of NumPy would widen the dtype, which one of Python does not.
        number = number.item() if isinstance(number, np.generic | np.ndarray) else number
        return self if self._is_blank else BlockTensor._of(self._structure, operation(self._values, number), self._legs)

    def __mul__(self, factor: Any) -> "BlockTensor":
        return self._scaled(factor, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "BlockTensor":
        return self._scaled(divisor, operator.truediv)

    def __neg__(self) -> "BlockTensor":
        return self * -1

    def __reduce__(self) -> tuple[Any, ...]:
        array = values.on_host(self._values) if isinstance(self._values, values.Resident) else self._values
        return _restored, (
            self.sections,
            list(Blocks(self._structure, None)),
            None if self._is_blank else array,
            self._legs,
        )

    def __repr__(self) -> str:
        return f"<BlockTensor of shape {self.shape} with {len(self._structure)} blocks, {self.dtype} on {self.device}>"


register_block_tensor(BlockTensor)


def _restored(sections: Sections, blocks: Iterable[Any], array: Any, legs: tenpy.Legs | None) -> BlockTensor:
    """Pickles name this function, so its name and its arguments never change."""
    return BlockTensor(sections, {}) if array is None else BlockTensor._of(_structure(sections, blocks), array, legs)


def _filled(array: Any) -> Any:
    (own,) = values.together([array])
    _checked(own.dtype)
    return own


def _nonzero(array: Any, sections: list[list[int]]) -> list[list[int]]:
    """The coordinates of the blocks in which some element is not zero."""
    found, used = values.on_host(array != 0), [np.flatnonzero(axis) for axis in sections]
    for axis, (extents, own) in enumerate(zip(sections, used, strict=True)):
        found = np.logical_or.reduceat(found, np.cumsum([0, *extents])[own], axis) if own.size else found
    return [[int(own[at]) for own, at in zip(used, block, strict=True)] for block in np.argwhere(found)]


def arrays_of(operands: Sequence[Any]) -> list[Any]:
    """The values of block-sparse operands and the dense ones, in one library and on one device."""
    blank = [isinstance(x, BlockTensor) and x._is_blank for x in operands]
    arrays = values.together([x._values if isinstance(x, BlockTensor) else x for x in operands])
    others = any(blank) and [array for array, is_blank in zip(arrays, blank, strict=True) if not is_blank]
    if others and (dtype := _casting.result_dtype(others)) in values.FLOATS:
        return [
            values.astype(array, dtype) if is_blank else array for array, is_blank in zip(arrays, blank, strict=True)
        ]
    return arrays
