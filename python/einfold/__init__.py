"""A fast einsum for NumPy, PyTorch, CuPy and JAX arrays, on the CPU, CUDA and wgpu.

`einsum` and `einsum_path` follow NumPy; `contract`, `contract_path` and `contract_expression` follow opt_einsum.
`formula` takes whole computations in index notation. `einfold.torch`, `einfold.jax` and `einfold.dask` are
imported on their own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _integrations
from ._native import __version__
from ._numpy_calls import einsum, einsum_path

# The other names are loaded when they are first used, since a short program may spend less time in all its calls than
# in importing them.
_MODULES = {
    "_blocks.tensor": ["BlockTensor"],
    "_each": ["contract_each"],
    "_expression": ["Expression"],
    "_formula": ["Formula", "formula"],
    "_opt_einsum_calls": ["contract", "contract_expression", "contract_path", "shared_intermediates"],
    "_optimizer": ["Optimizer"],
    "_plan": ["Plan"],
    "_settings": ["finish_specializing", "get_num_threads", "num_threads", "set_num_threads", "set_plan_cache_bytes"],
    "_tensor_calls": ["contract_named", "ncon", "tensordot", "transpose"],
}

if TYPE_CHECKING:
    from ._blocks.tensor import BlockTensor
    from ._each import contract_each
    from ._expression import Expression
    from ._formula import Formula, formula
    from ._opt_einsum_calls import contract, contract_expression, contract_path, shared_intermediates
    from ._optimizer import Optimizer
    from ._plan import Plan
    from ._settings import finish_specializing, get_num_threads, num_threads, set_num_threads, set_plan_cache_bytes
    from ._tensor_calls import contract_named, ncon, tensordot, transpose

__all__ = [
    "BlockTensor",
    "Expression",
    "Formula",
    "Optimizer",
    "Plan",
    "__version__",
    "contract",
    "contract_each",
    "contract_expression",
    "contract_named",
    "contract_path",
    "einsum",
    "einsum_path",
    "finish_specializing",
    "formula",
    "get_num_threads",
    "ncon",
    "num_threads",
    "set_num_threads",
    "set_plan_cache_bytes",
    "shared_intermediates",
    "tensordot",
    "transpose",
]

_integrations.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
