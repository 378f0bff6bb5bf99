"""Whole computations in index notation."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from . import _casting, _devices, _libraries, _native
from ._formula_call import Call, number_kind
from ._kinds import Kind, dtype_name, is_compiling, is_sparse, kind_of, kind_of_all, type_name


def _name(name: str) -> str:
    """Checks that a name is one word of the options' text."""
    if not isinstance(name, str) or not name or any(c.isspace() or c in ",=" for c in name):
        raise ValueError(f"{name!r} is not a name")
    return name


def _count(what: str, value: int) -> int:
    if not 0 <= operator.index(value) < 2**63:
        raise ValueError(f"{what} is {value}, but must be from 0 to 2**63 - 1")
    return int(value)


def _mapping(what: str, given: Any) -> dict[str, Any]:
    if given is None or (isinstance(given, list | tuple) and not given):
        return {}
    if not hasattr(given, "items"):
        raise TypeError(f"{what} is a {type(given).__name__}, but must map names to values")
    return dict(given.items())


def _holds_integers(operand: Any) -> bool:
    return "int" in str(getattr(operand, "dtype", ""))


class Formula:
    """A parsed formula, as `einfold.formula` returns it. Call it with each of its `operands` by name."""

    def __init__(self, text: str, options: str, device: str | None, constants: Mapping[str, Any]) -> None:
        self.text, self._options, self._device, self._constants = text, options, device, dict(constants)
        operands, results = _native.formula_names(text, options)
        for name in self._constants:
            if name not in operands:
                raise ValueError(f"the formula has no operand named {name!r}")
        self._all = tuple(operands)
        self.operands = tuple(name for name in operands if name not in self._constants)
        self.results = tuple(results)
        positions = [name for name, constant in self._constants.items() if _holds_integers(constant)]
        self._positions = _native.Constants(positions) if positions else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.text, self._options, self._device, self._constants)

    def __repr__(self) -> str:
        return f"einfold.formula({self.text!r})"

    def _bind(self, given: Mapping[str, Any]) -> tuple[Call, list[Any], list[Any]]:
        """The call, its tensors and its numbers."""
        for name in given:
            if name not in self.operands:
                raise TypeError(f"the formula takes no operand {name!r}; it takes: {', '.join(self.operands)}")
        options, names, tensors, numbers = self._options, [], [], []
        for name in self._all:
            if name not in given and name not in self._constants:
                raise TypeError(f"operand {name!r} is missing")
            operand = given[name] if name in given else self._constants[name]
            if operand is None or isinstance(operand, str):
                raise TypeError(f"operand {name!r} is {operand!r}, but must be an array or a number")
            if (kind := number_kind(operand)) is None:
                names.append(name)
                tensors.append(_casting.stacked(operand))
            else:
                options += f" number={name},{kind}"
                numbers.append(operand)
        return Call(self.text, f"{options} tensors={','.join(names)}"), tensors, numbers

    def _on_host(
        self, call: Call, tensors: Sequence[Any], constants: _native.Constants | None = None
    ) -> tuple[_native.FormulaPlan, Sequence[Any]]:
        """The plan for what NumPy can convert, and the tensors on its device."""
        arrays = _casting.borrowable(_casting.promoted(tensors))
        device = _devices.chosen(self._device, [dtype_name(array.dtype) for array in arrays])
        placed = arrays if device.is_cpu else [_native.Tensor.copy_of(array, device) for array in arrays]
        return _native.FormulaPlan(*call, placed, device, constants), placed

    def _adopted(self, call: Call, kind: Kind, tensors: Sequence[Any]) -> tuple[_libraries.Library, list[Any]]:
        """The library that the tensors belong to, and all of them as its arrays."""
        if kind not in (Kind.STANDARD, Kind.CUPY, Kind.TORCH):
            like = next(tensor for tensor in tensors if kind_of(tensor) is kind)
            raise TypeError(f"a formula cannot take a {type_name(like)} here; convert it to a plain array")
        library = _libraries.owner(kind, tensors)
        if self._device is not None and _devices.named(self._device).name != library.device.name:
            raise ValueError(
                f"the operands are on {library.device.name}, but device is {self._device!r}; move them first"
            )
        named = list(zip(call.tensor_names(), tensors, strict=True))
        for name, tensor in named:
            if is_sparse(tensor):
                raise TypeError(f"operand {name} is sparse; give a formula its positions and its values")
        return library, [library.adopt(*pair) for pair in named]

    def _run(self, call: Call, tensors: list[Any], numbers: list[Any]) -> Sequence[Any]:
        if is_compiling():
            from ._torch import formula, readable

            if readable.are_traceable(tensors):
                return list(formula.operator(call.text, call.options, tensors, numbers))
        elif self._device is None and (results := _native.call_formula(*call, tensors, numbers, self._positions)):
            return results
        kind = kind_of_all(tensors)
        if kind is Kind.NUMPY:
            plan, placed = self._on_host(call, tensors, self._positions)
            return plan.run(placed, numbers)
        if kind is Kind.JAX:
            from . import _jax_formula

            return _jax_formula.run(call, tensors, numbers, self._device)
        library, tensors = self._adopted(call, kind, tensors)
        if kind is Kind.TORCH:
            _native.check_storage(tensors)
        if library.can_lend(tensors):
            return call.run(library, tensors, numbers, self._positions)
        from ._torch import formula

        return list(formula.operator(call.text, call.options, tensors, numbers))

    def __call__(self, /, **operands: Any) -> Any:
        """The one result, or a tuple of them, as new row-major arrays of the operands' library."""
        results = self._run(*self._bind(operands))
        return results[0] if len(results) == 1 else tuple(results)

    def check(self) -> None:
        """Waits for the gathers and scatters that are queued on a GPU, and raises IndexError if one left its tensor.

        That covers the calls of every formula. On the CPU, and with NumPy's arrays, a call raises the error itself.
        """
        _native.check_positions()

    def explain(self, /, **operands: Any) -> str:
        """The kernels that a call would run, each with the statements that it holds a part of. Nothing is run."""
        call, tensors, _ = self._bind(operands)
        if (kind := kind_of_all(tensors)) is Kind.NUMPY:
            return str(self._on_host(call, tensors)[0])
        library, arrays = self._adopted(call, kind, tensors)
        lent = [library.lend(array.detach() if kind is Kind.TORCH else array) for array in arrays]
        return str(_native.FormulaPlan(*call, lent, library.device))


def formula(
    text: str,
    extents: Mapping[str, int] | None = None,
    outputs: str | Sequence[str] | None = None,
    max_bytes: int | None = None,
    device: str | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
    tf32: bool = False,
) -> Formula:
    """Parses statements in index notation, with sums, functions and any reduction between their products.

    >>> nearest = formula("best[n] = argmin[c](sum[d]((X[n,d] - C[c,d])**2))")
    >>> nearest(X=[[0.0, 1.0], [9.0, 9.0]], C=[[10.0, 10.0], [0.0, 0.0]])
    array([1, 0])

    `extents` gives those of indices that subscript no axis alone. `outputs` names the results, which are otherwise the
    statements that nothing reads. `max_bytes` bounds the memory of a call beside its operands and results. `device` is
    where NumPy's arrays are computed. `constants` are operands that every call gets. They are not copied, but those of
    integers must not change: positions are checked and sorted once. With `tf32`, tensor cores may round the factors of
    float32 products.

    Raises ValueError, with carets under the fault, if the text is malformed.
    """
    extents, constants = _mapping("extents", extents), _mapping("constants", constants)
    words = [f"extent={_name(index)},{_count(f'the extent of {index}', n)}" for index, n in extents.items()]
    if outputs is not None:
        words.append(f"outputs={','.join(map(_name, [outputs] if isinstance(outputs, str) else outputs))}")
    if max_bytes is not None:
        words.append(f"max_bytes={_count('max_bytes', max_bytes)}")
    if tf32:
        words.append("precision=tf32")
    return Formula(text, " ".join(words), device, constants)
