"""One call of a formula, in the form that the engine and the operators of PyTorch and XLA take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._kinds import dtype_name
from ._libraries import Library

# A bool is an int too, so it comes first.
_KINDS = ((bool, "bool"), (int, "i64"), (float, "f64"), (complex, "c128"))


def number_kind(operand: Any) -> str | None:
    """The engine's name for the kind of one of Python's own numbers. NumPy's scalars are tensors, with a width."""
    for number, kind in _KINDS:
        if isinstance(operand, number) and not isinstance(operand, np.generic):
            return kind
    return None


class Call(NamedTuple):
    """Beside the user's choices, `options` names the tensors and the numbers in the order in which they are passed."""

    text: str
    options: str

    def tensor_names(self) -> list[str]:
        lists = [word.removeprefix("tensors=") for word in self.options.split() if word.startswith("tensors=")]
        return [name for names in lists for name in names.split(",") if name]

    def results(self, tensors: Sequence[Any]) -> list[tuple[list[int], str]]:
        """The shape and the dtype of each result."""
        forms = [([int(extent) for extent in x.shape], dtype_name(x.dtype)) for x in tensors]
        return _native.formula_results(self.text, self.options, forms)

    def gradient(self, wanted: Sequence[int], seeded: Sequence[int]) -> "Call":
        """The call for the gradients of the `wanted` tensors. It also takes the cotangents of the `seeded` results."""
        names, count = self.tensor_names(), len(_native.formula_names(*self)[1])
        options = f"{self.options} gradient={','.join(names[index] for index in wanted)}"
        cotangents = _native.formula_names(self.text, options)[0][-count:]
        return Call(self.text, f"{options} tensors={','.join(cotangents[index] for index in seeded)}")

    def run(
        self,
        library: Library,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        constants: _native.Constants | None = None,
    ) -> list[Any]:
        """Runs on arrays of `library` where they are, into new ones."""
        lent = [library.lend(array) for array in arrays]
        plan = _native.FormulaPlan(self.text, self.options, lent, library.device, constants)
        results = [library.empty(tuple(shape), dtype) for shape, dtype in plan.results]
        plan.run_into(lent, numbers, [library.lend(result) for result in results])
        return [library.finish(result) for result in results]
