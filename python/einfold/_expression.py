"""A contraction that is planned once and called many times."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _devices, _libraries, _native, _plan, _planning, _running
from ._native import Device, Signature, Tensor
from ._options import DEFAULT, Options, as_path


class Expression:
    """A planned contraction. Call it with the operands that are not constant. `contract_expression` makes it.

    Attributes:
        plan: the plan for row-major operands of the shapes and the dtype that were given.
    """

    def __init__(
        self,
        expression: str,
        shapes: Sequence[Any],
        dtype: Any,
        constants: dict[int, Any],
        options: Options,
        device: str | None,
    ) -> None:
        self._expression, self._constants, self._options, self._device = expression, constants, options, device
        self._make_cache()
        library = _libraries.owner(list(constants.values()))
        home = library.device if library else self._home(())
        if library is None and device == "auto" and not home.holds(_plan.dense(shapes, dtype)):
            home = _devices.CPU
        self._is_plain = library is None and _devices.named(device or "cpu").is_cpu
        plan = self._planner(expression, _plan.dense(shapes, dtype), "C", home, options)
        given = iter(shapes)
        count = len(shapes) + len(constants)
        every = [np.shape(constants[i]) if i in constants else next(given) for i in range(count)]
        self.plan = _plan.Plan(expression, every, plan)
        if options.search or options.planner or (options.saved is None and count > 3 and plan.slices == 1):
            # Other dtypes, strides and sizes then need no new search.
            self._options = options._replace(path=as_path(plan.path), search=None, planner=None)

    def _home(self, arrays: tuple[Any, ...]) -> Device:
        """The device for these NumPy arrays and the constants."""
        if self._device != "auto":
            return _devices.named(self._device or "cpu")
        return _devices.chosen("auto", Signature(arrays + _running.as_arrays(list(self._constants.values()))))

    def _make_cache(self) -> None:
        self._planner: _running.Planner = functools.lru_cache(32)(functools.partial(_bound, self._constants))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_planner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_cache()

    def __call__(self, *operands: Any, out: Any = None, backend: str = "auto") -> Any:
        expression, constants, options = self._expression, self._constants, self._options
        expected = len(self.plan.shapes) - len(constants)
        if len(operands) != expected:
            raise ValueError(f"expected {expected} operands, got {len(operands)}")
        if self._is_plain and out is None and (signature := Signature.if_plain(operands)) is not None:
            return self._planner(expression, signature, "C", _devices.CPU, options).run(operands)
        if not constants:
            return _running.run(expression, operands, options, out, device=self._device)
        library = _libraries.owner([*operands, *constants.values()])
        if out is not None and _may_widen(out, [*operands, *constants.values()]):
            every = self._with_constants(operands, library)
            return _running.run(expression, every, options, out, device=None if library else self._device)
        if library is None:
            arrays = _running.as_arrays(operands)
            result = _running.run_numpy(expression, arrays, options, None, "C", self._home(arrays), self._planner)
        else:
            adopted = [_libraries.adopt(library, index, operand) for index, operand in enumerate(operands)]
            if library.tracks([*adopted, *filter(library.owns, constants.values())]):
                return _running.run(expression, self._with_constants(adopted, library), options, out)
            result = _running.run_foreign(library, expression, adopted, options, planner=self._planner)
        return result if out is None else _running.run("...", [result], DEFAULT, out)

    def _with_constants(self, operands: Sequence[Any], library: _libraries.Library | None) -> list[Any]:
        """All the operands, for a run that cannot use the folded constants."""
        every = list(operands)
        for position, constant in self._constants.items():
            if library is not None and not library.owns(constant):
                constant = library.from_numpy(np.asarray(constant))
            every.insert(position, constant)
        return every

    def __repr__(self) -> str:
        constants = f", constants={list(self._constants)}" if self._constants else ""
        return f"<einfold.Expression({self._expression!r}{constants})>"

    def _repr_html_(self) -> str:
        return self.plan._repr_html_()


def _may_widen(out: Any, operands: Sequence[Any]) -> bool:
    """Whether `out` may call for a wider dtype than that in which the constants were folded."""
    dtypes = (operand.dtype for operand in operands if type(operand) is type(out))
    return hasattr(out, "dtype") and out.dtype not in dtypes


def _bound(
    constants: dict[int, Any],
    expression: str,
    signature: Signature,
    layout: str | Signature,
    device: Device,
    options: Options,
) -> _native.Plan:
    """A plan with its own copies of the constants."""
    copies = [(position, _copy(constant, device)) for position, constant in constants.items()]
    return _planning.make(expression, signature, layout, device, options, copies)


def _copy(constant: Any, device: Device) -> Tensor:
    library = _libraries.owner([constant])
    if library is None:
        return Tensor.copy_of(_running.as_arrays([constant])[0], device)
    lent = library.lend(constant)
    copy = Tensor.copy_of(lent, device)
    library.device.synchronize()
    return copy
