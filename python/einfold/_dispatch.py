"""Sends a call to the code for its operands' kind. PyTorch, JAX and Dask are imported only for their own arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _casting, _delegation, _devices, _libraries, _native, _planning, _running, _sparse
from ._kinds import Kind, is_block_sparse, is_compiling, kind_of, kind_of_all, numpy_einsum, type_name
from ._options import Options, is_bare, is_scaled, text


class Keywords(NamedTuple):
    """NumPy's keywords, and the device for NumPy arrays."""

    out: Any = None
    dtype: Any = None
    order: Any = "K"
    casting: str = "safe"
    device: str | None = None

    def changed(self) -> dict[str, Any]:
        """Those of NumPy's keywords that do not have their default."""
        given = {"out": self.out, "dtype": self.dtype}
        given |= {"order": None if self.order == "K" else self.order}
        given |= {"casting": None if self.casting == "safe" else self.casting}
        return {name: value for name, value in given.items() if value is not None}


USUAL = Keywords()


def run(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords = USUAL) -> Any:
    """The contraction, as an array of the operands' library."""
    if options.planner is not None:
        options = _planning.resolved(expression, [_planning.shape_of(operand) for operand in operands], options)
    out, dtype, order, casting, device = keywords
    is_usual = dtype is None and device is None and order == "K" and casting == "safe"
    if is_usual and is_bare(options) and not (is_compiling() and any(map(is_block_sparse, operands))):
        if is_compiling():
            from ._torch import calls, readable

            if out is None and readable.are_traceable(operands):
                return calls.traced(expression, operands, text(options))
        result = _native.call((expression, *operands), out, text(options))
        if result is NotImplemented:
            from ._torch.calls import record

            return record(expression, text(options), None, *operands)
        if result is not None:
            return result
    keywords = keywords._replace(order=_casting.checked_order(order))
    _check(options, keywords)
    if any(map(is_block_sparse, operands)):
        from ._blocks.calls import contract

        return contract(expression, operands, options, keywords)
    operands = [_casting.stacked(operand) for operand in operands]
    kind = kind_of_all(operands)
    if kind <= Kind.MASKED and kind_of(out) in (Kind.MASKED, Kind.OVERRIDING):
        kind = kind_of(out)
    if kind is not Kind.JAX and dtype is None:
        keywords = keywords._replace(dtype=options.preferred_dtype)
    if (sparse := _sparse.find(operands)) is not None:
        return _on_sparse(expression, operands, sparse, options, keywords)
    return _RUNNERS[kind](expression, operands, options, keywords)


def _check(options: Options, keywords: Keywords) -> None:
    _casting.check_casting(keywords.casting)
    if options.beta != 0 and keywords.out is None:
        raise ValueError("beta scales the old elements of out, so it needs one")
    if options.rescale and (keywords.out is not None or is_scaled(options)):
        raise ValueError("rescale returns a mantissa and an exponent, so it takes no out, alpha or beta")


def _on_numpy(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    out, dtype, order, casting, name = keywords
    if isinstance(out, np.ndarray | None) and (asked := _casting.unconverted(operands, out, dtype, casting)):
        promoted, options = _casting.promoted(operands), options._replace(result_dtype=asked)
    else:
        promoted = _casting.promoted(operands, out, dtype, casting)
    if _casting.needs_numpy(promoted):
        result = _delegation.by_numpy(expression, promoted, options, order)
        if out is None:
            return _running.scaled(result[()], out, options)
        _casting.check_shape(out.shape, result.shape)
        return _running.store(result, out, options)
    arrays, device = _casting.borrowable(promoted), _devices.CPU
    if name is not None:
        # A call that is wrong fails before anything is copied.
        _native.check(expression, signature := _native.Signature(arrays))
        device = _devices.chosen(name, signature.dtypes)
    return _running.run_numpy(expression, arrays, options, out, order, device)


def _on_sparse(expression: str, operands: Sequence[Any], sparse: int, options: Options, keywords: Keywords) -> Any:
    out, dtype, order, casting, device = keywords
    result = _sparse.contract(
        expression, operands, sparse, options, out=out, dtype=dtype, casting=casting, device=device
    )
    if type(result) is np.ndarray:
        result = np.asarray(result, order="F" if order == "F" else "C")[()]
    return _running.assign(result, out, options, casting)


def _on_masked(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    out, plain = keywords.out, keywords._replace(out=None)
    if out is not None and kind_of(out) is not Kind.MASKED:
        raise TypeError(f"out is a {type_name(out)}, which cannot hold the mask of the result")

    def contract(expression: str, arrays: Sequence[Any], options: Options, **changes: Any) -> Any:
        return _on_numpy(expression, arrays, options._replace(alpha=1, beta=0), plain._replace(**changes))

    result = _delegation.masked(contract, expression, operands, options)
    return _running.assign(result, out, options, keywords.casting)


def _on_overriding(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    like = next(x for x in (*operands, keywords.out) if kind_of(x) is Kind.OVERRIDING)
    _delegation.check_options(options, f"a {type_name(like)}")
    if keywords.device not in (None, "cpu", "auto"):
        raise TypeError(f"device needs einfold's engine, which cannot hold a {type_name(like)}")
    each = (keywords._replace(out=None) if is_scaled(options) else keywords).changed()
    last: dict[str, Any] = {name: each.pop(name) for name in ("out", "order") if name in each}
    result = _delegation.in_steps(numpy_einsum, expression, operands, options, each, last)
    return _running.assign(result, keywords.out, options, keywords.casting) if is_scaled(options) else result


def _adopted(
    library: _libraries.Library, operands: Sequence[Any], options: Options, keywords: Keywords
) -> tuple[list[Any], Options]:
    """The operands as arrays of `library`. Either they or the options have the dtype that was asked for."""
    if keywords.device is not None and _devices.named(keywords.device).name != library.device.name:
        raise ValueError(
            f"the operands are on {library.device.name}, but device is {keywords.device!r}; move them first"
        )
    if keywords.out is not None and not library.owns(keywords.out):
        raise TypeError(f"out is a {type(keywords.out).__name__}, but must be of the same kind as the operands")
    adopted = [library.adopt(index, operand) for index, operand in enumerate(operands)]
    if asked := _casting.unconverted(adopted, keywords.out, keywords.dtype, keywords.casting):
        return adopted, options._replace(result_dtype=asked)
    dtype = _casting.widened(adopted, keywords.out, keywords.dtype)
    return _casting.converted(adopted, dtype, keywords.casting, library.astype), options


def _on_library(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    library = _libraries.owner(kind_of_all(operands), operands)
    arrays, options = _adopted(library, operands, options, keywords)
    return _running.run_foreign(library, expression, arrays, options, keywords.out, keywords.casting)


def _on_torch(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    from ._torch import calls

    library, out = _libraries.owner(Kind.TORCH, operands), keywords.out
    calls.check_storage([*operands, out])
    tensors, options = _adopted(library, operands, options, keywords)
    if library.can_lend([*tensors, out]):
        return _running.run_foreign(library, expression, tensors, options, out, keywords.casting)
    return _running.assign(calls.by_numpy_rules(expression, tensors, options), out, options, keywords.casting)


def _on_jax(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    from . import _jax

    if keywords.out is not None:
        raise TypeError("JAX arrays are immutable, so they cannot be `out`")
    arrays = [_jax.as_array(*pair) for pair in enumerate(operands)]
    dtype = options.preferred_dtype if keywords.dtype is None else keywords.dtype
    if asked := _jax.unconverted(arrays, dtype, keywords.casting):
        _jax.check_home(arrays, keywords.device)
        return _jax.contract(expression, arrays, options._replace(result_dtype=asked))
    arrays = _jax.by_numpy_rules(arrays, keywords.dtype, keywords.casting, keywords.device)
    return _jax.contract(expression, arrays, options)


def _on_dask(expression: str, operands: Sequence[Any], options: Options, keywords: Keywords) -> Any:
    out, dtype, order, casting, device = keywords
    if out is not None and kind_of(out) > Kind.MASKED:
        raise TypeError(f"out is a {type_name(out)}, but must be a NumPy array")
    if out is not None and dtype is None:
        dtype = np.result_type(out, *(x.dtype if hasattr(x, "dtype") else np.asarray(x) for x in operands))
    result = lazy(expression, operands, options, dtype, casting, device).compute()
    if order in "CF" and type(result) is np.ndarray:
        result = np.asarray(result, order=order)
    return _running.assign(result[()] if type(result) is np.ndarray else result, out, options, casting)


def lazy(
    expression: str,
    operands: Sequence[Any],
    options: Options,
    dtype: Any,
    casting: str,
    device: str | None,
    fan_in: Any = None,
) -> Any:
    """The contraction as a Dask array, each of whose tasks comes back here."""
    from . import _chunked

    return _chunked.einsum(_run_chunks, expression, operands, options, dtype, casting, device, fan_in)


def _run_chunks(expression: str, chunks: Sequence[Any], options: Options, dtype: Any, device: str | None) -> Any:
    widens = any(chunk.dtype != dtype for chunk in chunks)
    return run(expression, chunks, options, Keywords(dtype=dtype if widens else None, device=device))


_RUNNERS = {
    Kind.NUMPY: _on_numpy,
    Kind.MASKED: _on_masked,
    Kind.STANDARD: _on_library,
    Kind.CUPY: _on_library,
    Kind.JAX: _on_jax,
    Kind.TORCH: _on_torch,
    Kind.DASK: _on_dask,
    Kind.OVERRIDING: _on_overriding,
}
