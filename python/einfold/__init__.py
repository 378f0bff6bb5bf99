"""A fast einsum for NumPy, PyTorch, CuPy and JAX arrays, on the CPU, CUDA and wgpu.

`einsum` and `einsum_path` follow NumPy; `contract`, `contract_path` and `contract_expression` follow opt_einsum.
`einfold.torch` and `einfold.dask` are imported on their own.
"""

from ._expression import Expression
from ._native import __version__
from ._numpy_calls import einsum, einsum_path
from ._opt_einsum_calls import contract, contract_expression, contract_path
from ._optimizer import Optimizer
from ._plan import Plan

__all__ = [
    "Expression",
    "Optimizer",
    "Plan",
    "__version__",
    "contract",
    "contract_expression",
    "contract_path",
    "einsum",
    "einsum_path",
]
