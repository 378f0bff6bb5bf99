"""Sliced contractions on the workers of `dask.distributed`."""

import contextlib
import functools
import os
import threading
import uuid
from concurrent.futures import CancelledError
from typing import Any, Unpack

import distributed
import numpy as np

from . import _devices, _native, _notation, _planning, _running
from ._options import Extras, Options, options

__all__ = ["contract"]

# How many parts one task adds.
_FAN_IN = 8
# The memory of one task, unless the caller limits it. It does not follow the cluster, so that results repeat.
_TASK_BYTES = 2**30
# A worker must not slice further, which would renumber the slices.
_NO_LIMIT = 2**62
# The slices of a task, on average, at which ranges can taper. With fewer, each slice is a task.
_MEAN_RANGE = 4
# Tasks that are modelled to take longer than this are worth finer slices, if those add no more than the next share.
_LONG_TASK_SECONDS = 0.01
_FINER_COST = 0.1
# How often the operands are sent, should every worker that holds them die.
_ATTEMPTS = 3


def contract(
    *operands: Any,
    client: distributed.Client | None = None,
    optimize: Any = True,
    memory_limit: int | str | None = None,
    parts: int = 64,
    device: str | None = None,
    progress: bool = False,
    **extras: Unpack[Extras],
) -> Any:
    """Evaluates an Einstein summation of NumPy arrays on a cluster. The operands are given as to `einfold.contract`.

    The contraction is planned here, and cut into at least `parts` slices if it has that many. Each task
    runs a range of them, and their results are added in a fixed order. So the result has the same bits on any number
    of workers with the same kind of device, whichever of them fail.

    Args:
        client: the cluster. By default the current client, or else a `LocalCluster` that lasts for this call.
        optimize: as for `einfold.contract`. A `Plan` is sliced further if need be.
        memory_limit: as for `einfold.contract`, for each task. So is `max_bytes`. By default a task takes 1 GiB,
            or what the slices of a `Plan` do.
        parts: the least number of tasks. Give several for each worker thread.
        device: where a worker computes. By default its `EINFOLD_DEVICE`, or else one CPU thread for each task.
        progress: show Dask's progress bar.
    """
    if parts < 1:
        raise ValueError(f"parts is {parts}, but must be at least 1")
    expression, given = _notation.opt_einsum_call(operands)
    chosen = options(optimize, memory_limit, extras)._replace(min_slices=parts)
    # An array that stands for several operands stays one object, which is pickled once.
    dense = {id(operand): np.asarray(_running.as_arrays([operand])[0], order="C") for operand in given}
    arrays = tuple(dense[id(operand)] for operand in given)
    if chosen.max_bytes is None and chosen.max_elements is None and chosen.saved is None:
        chosen = chosen._replace(max_elements=_TASK_BYTES // _native.Signature(arrays).itemsize)
    plan = _plan(expression, _native.Signature(arrays), chosen)
    job = _Job(expression, arrays, Options(chosen.strict, chosen.tf32, _NO_LIMIT, saved=plan.to_json()), device)
    bounds = _bounds(plan.slices, parts)
    with contextlib.ExitStack() as stack:
        result = _compute(client or _default_client(stack), job, bounds, progress)
    return np.require(result, plan.dtype, "W")[()]


def _plan(expression: str, signature: _native.Signature, chosen: Options) -> _native.Plan:
    """A plan with at least `chosen.min_slices` slices, and with several times as many where that costs little."""
    plan = _planning.cached(expression, signature, "C", _one_thread(), chosen)
    wanted = _MEAN_RANGE * chosen.min_slices
    if plan.slices >= wanted or plan.seconds < _LONG_TASK_SECONDS * plan.slices:
        return plan
    chosen = chosen._replace(min_slices=wanted, saved=plan.to_json(), path=None, search=None, planner=None)
    finer = _planning.cached(expression, signature, "C", _one_thread(), chosen)
    return finer if finer.slices >= wanted and finer.seconds <= (1 + _FINER_COST) * plan.seconds else plan


def _bounds(slices: int, parts: int) -> list[int]:
    """Where the tasks' ranges start and end. They get ever shorter, so that workers finish together."""
    if slices < _MEAN_RANGE * parts:
        return list(range(slices + 1))
    return [slices - left - (slices - parts) * left**2 // parts**2 for left in range(parts, -1, -1)]


def _default_client(stack: contextlib.ExitStack) -> distributed.Client:
    with contextlib.suppress(ValueError):
        # A task that waits for others must give up its thread meanwhile.
        distributed.get_worker()
        return stack.enter_context(distributed.worker_client())
    with contextlib.suppress(ValueError):
        return distributed.get_client()
    # Runs release the interpreter, so threads serve as well as processes; they also share one copy of the operands, and
    # need no `__main__` guard in the user's script.
    cluster = distributed.LocalCluster(
        processes=False,
        n_workers=1,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    return stack.enter_context(distributed.Client(stack.enter_context(cluster), set_as_default=False))


def _compute(client: distributed.Client, job: "_Job", bounds: list[int], progress: bool) -> Any:
    for attempt in range(1, _ATTEMPTS + 1):
        token = uuid.uuid4().hex
        (scattered,) = client.scatter([job], broadcast=True, hash=False)
        keys = [f"einfold-slices-{token}-{part}" for part in range(len(bounds) - 1)]
        level = client.map(_run_range, [scattered] * len(keys), bounds[:-1], bounds[1:], key=keys)
        while len(level) > 1:
            groups = [level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN)]
            level = [client.submit(_add, *group, key=f"einfold-sum-{uuid.uuid4().hex}") for group in groups]
            del groups
        try:
            if progress:
                distributed.progress(level, scheduler=client.scheduler.address)
            return level[0].result()
        except CancelledError:
            if attempt == _ATTEMPTS or scattered.status == "finished":
                raise
        finally:
            # A traceback would keep these, and with them the work and the operands.
            level[0].release()
            scattered.release()


def _run_range(job: "_Job", start: int, stop: int) -> Any:
    plan, operands = job.prepared()
    return plan.run_slices(operands, start, stop)


def _add(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    total = first.copy()
    with np.errstate(all="ignore"):
        for other in others:
            total += other
    return total


@functools.cache
def _one_thread() -> _native.Device:
    return _native.Device.with_threads(1)


class _Job:
    """What is scattered. On a worker it also holds the compiled plan, which so lives as long as Dask keeps it."""

    def __init__(self, expression: str, arrays: tuple[Any, ...], chosen: Options, device: str | None) -> None:
        self._arguments = expression, arrays, chosen, device
        self._lock = threading.Lock()
        self._prepared: tuple[_native.Plan, tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Job, self._arguments

    def __sizeof__(self) -> int:
        return sum({id(array): array.nbytes for array in self._arguments[1]}.values())

    def prepared(self) -> tuple[_native.Plan, tuple[Any, ...]]:
        """The plan and the operands on this worker's device."""
        with self._lock:
            if self._prepared is None:
                expression, arrays, chosen, name = self._arguments
                operands = _running.as_arrays(arrays)
                device = _devices.chosen(name or os.environ.get("EINFOLD_DEVICE"), _native.Signature(operands))
                if device.is_cpu:
                    # Dask runs a task on each of the worker's threads.
                    device = _one_thread()
                else:
                    operands = tuple(_native.Tensor.copy_of(array, device) for array in operands)
                self._prepared = _planning.make(expression, _native.Signature(operands), "C", device, chosen), operands
            return self._prepared
