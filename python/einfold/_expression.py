"""A contraction that is planned once and called many times."""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from . import _backends, _casting, _devices, _dispatch, _libraries, _native, _plan, _planning, _running
from ._dispatch import Keywords
from ._kinds import Kind, is_block_sparse, is_compiling, is_sparse, kind_of, kind_of_all
from ._native import Device, Signature, Tensor
from ._options import CALL_KEYWORDS, DEFAULT, CallExtras, Options, as_path, is_bare, text, with_extras

# The kinds of arrays for which constants are folded. For the others each call does all the work.
_FOLDED = (Kind.NUMPY, Kind.STANDARD, Kind.CUPY, Kind.TORCH)
# How many dtypes, layouts and devices an expression keeps its folded constants for.
_VARIANTS = 32


class Expression:
    """A planned contraction. Call it with the operands that are not constant. `contract_expression` makes it.

    Attributes:
        plan: the plan for row-major operands of the shapes and the dtype that were given.
    """

    # Pickles of the first release lack this.
    _use_blas = True
    _text: str

    def __init__(
        self,
        expression: str,
        shapes: Sequence[Any],
        dtype: Any,
        constants: dict[int, Any],
        options: Options,
        device: str | None,
        use_blas: bool = True,
    ) -> None:
        signature, given = _plan.dense(shapes, dtype), iter(shapes)
        count = len(shapes) + len(constants)
        every = [_planning.shape_of(constants[i]) if i in constants else next(given) for i in range(count)]
        is_asked = options.search or options.planner
        self._expression, self._constants, self._device, self._use_blas = expression, constants, device, use_blas
        self._options = _planning.resolved(expression, every, options)
        self._prepare()
        if self._folds(()):
            library = self._library(())
            home = library.device if library else self._home(signature)
            plan = self._planner(expression, signature, "C", home, self._text)
            self.plan = _plan.Plan(expression, every, plan)
        else:
            self.plan = _plan.for_shapes(expression, every, dtype, self._options, device)
        if self._options.saved is None and (is_asked or (count > 3 and self.plan.slices == 1)):
            # Other dtypes, strides and sizes then need no new search.
            self._options = self._options._replace(path=as_path(self.plan.path), search=None)
            self._text = text(self._options)

    def _prepare(self) -> None:
        """Makes what is not pickled."""
        folded = functools.lru_cache(_VARIANTS)(functools.partial(_bound, self._constants))
        self._planner: _running.Planner = lambda *request: folded(*request, _native.get_num_threads())
        self._text = text(self._options)
        self._is_plain = kind_of_all(self._constants.values()) is Kind.NUMPY and self._folds(())
        self._is_plain = self._is_plain and _devices.named(self._device or "cpu").is_cpu

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_planner", "_text", "_is_plain")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    @property
    def contraction(self) -> str:
        """The expression."""
        return self._expression

    @property
    def contraction_list(self) -> list[tuple[Any, ...]]:
        """The steps, as `Plan.contraction_list` gives them."""
        return self.plan.contraction_list

    @property
    def num_args(self) -> int:
        """How many operands a call takes."""
        return len(self.plan.shapes) - len(self._constants)

    def evaluate_constants(self, backend: str | None = "auto") -> None:
        """Does the work on the constants alone now, for row-major operands of the constants' own dtype.

        A call does it otherwise, the first time that it meets a dtype and a layout.
        """
        if self._constants and self._folds(()):
            shapes = [shape for position, shape in enumerate(self.plan.shapes) if position not in self._constants]
            library = self._library(())
            dtypes = [_plan.planned_dtype(constant) for constant in self._constants.values()]
            signature = Signature.dense(shapes, [Signature.dense([()] * len(dtypes), dtypes).dtype])
            self._planner(
                self._expression, signature, "C", library.device if library else self._home(signature), self._text
            )

    def __call__(self, *operands: Any, out: Any = None, backend: str = "auto", **extras: Unpack[CallExtras]) -> Any:
        expression, constants = self._expression, self._constants
        if len(operands) != len(self.plan.shapes) - len(constants):
            raise ValueError(f"expected {self.num_args} operands, got {len(operands)}")
        is_ours = not is_compiling() and _backends.leave_alone(backend)
        if is_ours and self._is_plain and not extras:
            if not constants:
                result = _native.call((expression, *operands), out, self._text, "C")
                if result is not None and result is not NotImplemented:
                    return result
            elif out is None and (signature := Signature.if_plain(operands)) is not None:
                return self._planner(expression, signature, "C", _devices.CPU, self._text).run(operands)
        operands = tuple(map(_casting.stacked, operands))
        options = with_extras(self._options, extras, CALL_KEYWORDS) if extras else self._options
        folds = constants and is_ours and is_bare(options)
        if folds and self._folds(operands) and not _may_widen(out, [*operands, *constants.values()]):
            result = self._run_folded(operands)
            return result if out is None else _dispatch.run("...", [result], DEFAULT, Keywords(out))
        every = self._with_constants(operands)
        device = self._device if not constants or kind_of_all(every) is Kind.NUMPY else None
        return _backends.run(expression, every, options, Keywords(out, device=device), backend, self._use_blas)

    def _library(self, operands: Sequence[Any]) -> _libraries.Library | None:
        """The library of the operands and the constants, unless that is NumPy."""
        every = [*operands, *self._constants.values()]
        return None if (kind := kind_of_all(every)) is Kind.NUMPY else _libraries.owner(kind, every)

    def _folds(self, operands: Sequence[Any]) -> bool:
        """Whether the engine can hold the constants, and borrow these operands."""
        every = [*operands, *self._constants.values()]
        if kind_of_all(every) not in _FOLDED or any(kind_of(x) is Kind.MASKED or is_sparse(x) for x in every):
            return False
        if any(map(is_block_sparse, every)):
            return False
        if _casting.needs_numpy(_casting.promoted([x for x in every if kind_of(x) is Kind.NUMPY])):
            return False
        library = self._library(operands)
        return library is None or library.can_lend(every)

    def _home(self, signature: Signature) -> Device:
        """The device for NumPy arrays of this signature and the constants."""
        constants = [_plan.planned_dtype(constant) for constant in self._constants.values()]
        return _devices.chosen(self._device, signature.dtypes + constants)

    def _run_folded(self, operands: Sequence[Any]) -> Any:
        expression, options = self._expression, self._options
        if (library := self._library(operands)) is None:
            arrays = _casting.borrowable(_casting.promoted(operands))
            return _running.run_numpy(
                expression, arrays, options, None, "C", self._home(Signature(arrays)), self._planner
            )
        adopted = [library.adopt(index, operand) for index, operand in enumerate(operands)]
        return _running.run_foreign(library, expression, adopted, options, planner=self._planner)

    def _with_constants(self, operands: Sequence[Any]) -> list[Any]:
        """All the operands, for a run that cannot use the folded constants."""
        every = list(operands)
        if not self._constants:
            return every
        kind = kind_of_all([*operands, *self._constants.values()])
        moves = kind in _FOLDED and any(kind_of(constant) is Kind.NUMPY for constant in self._constants.values())
        library = self._library(operands) if moves else None
        for position, constant in self._constants.items():
            is_numpy = library is not None and kind_of(constant) is Kind.NUMPY and not is_sparse(constant)
            every.insert(position, library.from_numpy(np.asarray(constant)) if library and is_numpy else constant)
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
    options: str,
    _threads: int,
) -> _native.Plan:
    """A plan with its own copies of the constants. It keeps the number of threads that it was made with."""
    copies = [(position, _copy(constant, device)) for position, constant in constants.items()]
    return _native.Plan(expression, signature, layout, device, options, copies)


def _copy(constant: Any, device: Device) -> Tensor:
    if (kind := kind_of(constant)) is Kind.NUMPY:
        return Tensor.copy_of(_casting.borrowable(_casting.promoted([constant]))[0], device)
    library = _libraries.owner(kind, [constant])
    copy = Tensor.copy_of(library.lend(constant), device)
    library.device.synchronize()
    return copy
