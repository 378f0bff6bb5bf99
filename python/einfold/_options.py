"""What the keywords of a call ask of the planner."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

Path = tuple[tuple[int, ...], ...]

# The names of NumPy's and opt_einsum's planners. Each stands for ours.
_PLANNERS = frozenset(
    {"auto", "auto-hq", "greedy", "eager", "opportunistic", "optimal", "dp", "dynamic-programming"}
    | {"branch-all", "branch-1", "branch-2", "random-greedy", "random-greedy-128"}
)


class Extras(TypedDict, total=False):
    """The keywords that einfold adds to every call."""

    max_bytes: int | None
    strict: bool
    tf32: bool


class Search(NamedTuple):
    """A budget for the search planner."""

    seconds: float | None
    trials: int | None
    seed: int


class Options(NamedTuple):
    """All that a plan depends on, beside the expression, the operands and the device."""

    strict: bool = False
    tf32: bool = False
    max_bytes: int | None = None
    # NumPy's and opt_einsum's limit, which gives way if no plan meets it.
    max_elements: int | str | None = None
    min_slices: int = 1
    path: Path | None = None
    search: Search | None = None
    saved: str | None = None
    # A planner with opt_einsum's interface.
    planner: Callable[..., Any] | None = None


DEFAULT = Options()


def options(optimize: Any, memory_limit: Any = None, extras: Extras | None = None) -> Options:
    """Checks the keywords of a call."""
    chosen = _ordering(optimize)
    if memory_limit is not None:
        chosen = chosen._replace(max_elements=_elements(memory_limit))
    if not extras:
        return chosen
    for name in extras.keys() - Extras.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    limit = extras.get("max_bytes")
    if limit is not None and not 0 <= limit < 2**63:
        raise ValueError(f"max_bytes is {limit}, but must be a number of bytes")
    strict, tf32 = bool(extras.get("strict")), bool(extras.get("tf32"))
    return chosen._replace(max_bytes=None if limit is None else int(limit), strict=strict, tf32=tf32)


def _elements(limit: Any) -> int | str | None:
    if limit == -1:
        return None
    if limit == "max_input":
        return "max_input"
    if isinstance(limit, str) or not limit >= 1:
        raise ValueError(f"memory_limit is {limit!r}, but must be a number of elements, 'max_input', -1 or None")
    return int(min(limit, 2**58))


def _ordering(optimize: Any) -> Options:
    if optimize is None or isinstance(optimize, bool):
        return DEFAULT
    if isinstance(optimize, str):
        if optimize not in _PLANNERS:
            raise KeyError(f"no planner is called {optimize!r}")
        return DEFAULT
    if isinstance(own := getattr(optimize, "_options", None), Options):
        return own
    if callable(optimize):
        return Options(planner=optimize)
    try:
        steps = list(optimize)
        if len(steps) == 2 and isinstance(steps[0], str) and isinstance(steps[1], int | float):
            return _ordering(steps[0])._replace(max_elements=_elements(max(steps[1], 1)))
        return Options(path=as_path(steps[1:] if steps[:1] == ["einsum_path"] else steps))
    except TypeError:
        raise TypeError(f"optimize is {optimize!r}, but must be a bool, a planner, its name or a path") from None


def as_path(steps: Any) -> Path:
    """A path that can be hashed."""
    path = tuple(tuple(map(operator.index, step)) for step in steps)
    if any(position < 0 for step in path for position in step):
        raise ValueError(f"the path {path} has a negative position")
    return path
