"""What lets a tensor with no axis stand for its number."""

import abc
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def is_number(value: Any) -> bool:
    """Whether this is a number, or any library's array with no axis."""
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


def on_numbers(operation: Callable[[Any, Any], Any]) -> Callable[["Scalar", Any], Any]:
    """The method that applies an operator to a tensor's number and another."""

    def method(self: "Scalar", other: Any) -> Any:
        if isinstance(other, Scalar):
            return operation(self._scalar(), other._scalar())
        return operation(self._scalar(), other) if is_number(other) else NotImplemented

    return method


class Scalar(abc.ABC):
    """Conversions, comparisons and arithmetic of one number. A tensor with axes refuses them all."""

    __slots__ = ()

    @abc.abstractmethod
    def _scalar(self) -> Any:
        """The dense array with no axis."""

    def item(self) -> Any:
        """The number in a tensor with no axis."""
        return self._scalar().item()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._scalar(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __abs__(self) -> Any:
        return abs(self._scalar())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    __hash__ = object.__hash__
    __eq__, __ne__ = on_numbers(operator.eq), on_numbers(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = on_numbers(operator.lt), on_numbers(operator.le)
    __gt__, __ge__ = on_numbers(operator.gt), on_numbers(operator.ge)
    __pow__ = on_numbers(operator.pow)
    __rsub__ = on_numbers(lambda own, other: other - own)
    __rtruediv__ = on_numbers(lambda own, other: other / own)
