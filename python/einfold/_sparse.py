"""One sparse operand among dense ones, as a formula that gathers and scatters."""

from collections.abc import Sequence
from typing import Any

from . import _casting, _libraries, _native, _planning
from ._formula import formula
from ._kinds import Kind, dtype_name, is_sparse, kind_of, kind_of_all, type_name, untraced
from ._options import Options, refuse_dense_only


def find(operands: Sequence[Any]) -> int | None:
    """The number of the one sparse operand, unless there is none or several."""
    found = [index for index, operand in enumerate(operands) if is_sparse(operand)]
    return found[0] if len(found) == 1 else None


def _entries(operand: Any) -> tuple[Any, Any]:
    """The values, and their positions along each axis."""
    if kind_of(operand) is Kind.TORCH:
        # PyTorch has a gradient for the values of a coalesced tensor alone.
        coo = operand.to_sparse_coo().coalesce()
        return coo.values(), coo.indices()
    coo = operand.asformat("coo")
    return coo.data, coo.coords if hasattr(coo, "coords") else (coo.row, coo.col)


def _astype(array: Any, dtype: str) -> Any:
    is_torch = kind_of(array) is Kind.TORCH
    return _libraries.owner(Kind.TORCH, [array]).astype(array, dtype) if is_torch else array.astype(dtype)


def check(expression: str, operands: Sequence[Any], options: Options) -> None:
    """Refuses options that a sparse operand rules out, and those that do not fit the shapes."""
    refuse_dense_only(options, f"operand {find(operands)} is sparse")
    if options.strict or options.path:
        shapes = [_planning.shape_of(operand) for operand in operands]
        _planning.check(expression, shapes, options.strict)
        _planning.path_for(expression, shapes, options)


def _arrays(operands: Sequence[Any], sparse: int, values: Any) -> list[Any]:
    """The dense operands and the values of the sparse one, as arrays that one formula can take."""
    arrays = [values if index == sparse else operand for index, operand in enumerate(operands)]
    kind, own = kind_of_all(arrays), kind_of(values)
    for index, array in enumerate(arrays):
        if kind_of(array) not in (Kind.NUMPY, own, Kind.JAX if own is Kind.NUMPY else own):
            like = type_name(operands[sparse])
            raise TypeError(f"operand {index} is a {type_name(array)}, but operand {sparse} is a sparse {like}")
    if kind is Kind.TORCH:
        return [_libraries.owner(kind, arrays).adopt(*pair) for pair in enumerate(arrays)]
    return [_casting.as_array(index, x) if kind_of(x) is Kind.NUMPY else x for index, x in enumerate(arrays)]


def _contract(
    expression: str,
    operands: Sequence[Any],
    sparse: int,
    options: Options,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    device: str | None = None,
) -> Any:
    check(expression, operands, options)
    values, positions = _entries(operands[sparse])
    arrays = _arrays(operands, sparse, values)
    arrays = _casting.converted(arrays, _casting.widened(arrays, out, dtype), casting, _astype)
    shapes = [(operands if index == sparse else arrays)[index].shape for index in range(len(arrays))]
    forms = [(list(shape), dtype_name(x.dtype)) for shape, x in zip(shapes, arrays, strict=True)]
    text, extents = _native.sparse_formula(expression, forms, sparse)
    run = formula(text, dict(extents), max_bytes=options.max_bytes, device=device, tf32=options.tf32)
    given = {f"operand{index}": array for index, array in enumerate(arrays)} | {"values": arrays[sparse]}
    given |= {f"positions{axis}": along for axis, along in enumerate(positions)}
    return run(**{name: given[name] for name in run.operands})


def contract(expression: str, operands: Sequence[Any], sparse: int, options: Options, **keywords: Any) -> Any:
    """The dense result, where operand number `sparse` is sparse. Of the keyword `out`, only the dtype is used."""
    # `torch.compile` cannot trace the parts of a sparse tensor, so the graph breaks here.
    return untraced(_contract)(expression, operands, sparse, options, **keywords)
