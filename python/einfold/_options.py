"""What the keywords of a call ask for."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

Path = tuple[tuple[int, ...], ...]

# The names of NumPy's and opt_einsum's planners. Each stands for ours.
_PLANNERS = frozenset(
    {"auto", "auto-hq", "greedy", "eager", "opportunistic", "optimal", "dp", "dynamic-programming"}
    | {"branch-all", "branch-1", "branch-2", "random-greedy", "random-greedy-128"}
)
SEMIRINGS = ("sum-product", "max-plus", "min-plus", "max-times", "log-sum-exp")
# JAX's names for a precision, by whether they let tensor cores round float32 factors as JAX then does.
_ROUNDING = ("default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32", "tf32_tf32_f32")
_EXACT = ("highest", "float32")


class Extras(TypedDict, total=False):
    """The keywords that einfold adds to every call."""

    max_bytes: int | None
    min_slices: int
    strict: bool
    tf32: bool
    semiring: str
    precision: Any


class CallExtras(TypedDict, total=False):
    """The keywords that may differ from one run of an expression to the next."""

    alpha: Any
    beta: Any
    rescale: bool
    progress: bool | Callable[[int, int], object] | None


class RunExtras(Extras, CallExtras, total=False):
    """The keywords that einfold adds to the calls that give a result."""

    preferred_element_type: Any


PLAN_KEYWORDS, CALL_KEYWORDS, RUN_KEYWORDS = (tuple(x.__annotations__) for x in (Extras, CallExtras, RunExtras))


class Search(NamedTuple):
    """A budget for the search planner."""

    seconds: float | None
    trials: int | None
    seed: int


class Options(NamedTuple):
    """The keywords of a call, checked. Pickles hold the fields by position, so a new one goes last, with a default."""

    strict: bool = False
    tf32: bool = False
    max_bytes: int | None = None
    # NumPy's and opt_einsum's limit, which gives way if no plan meets it.
    max_elements: int | str | None = None
    min_slices: int = 1
    path: Path | None = None
    search: Search | None = None
    saved: str | None = None
    # A planner with opt_einsum's interface, or a tree of cotengra. It is asked at each call.
    planner: Any = None
    semiring: str = "sum-product"
    rescale: bool = False
    alpha: complex = 1
    beta: complex = 0
    progress: Callable[[int, int], object] | None = None
    preferred_dtype: Any = None
    # The name of the result's dtype, if the engine is to make that from operands that do not promote to it.
    result_dtype: str | None = None


DEFAULT = Options()


def options(
    optimize: Any, memory_limit: Any = None, extras: Any = None, known: tuple[str, ...] = PLAN_KEYWORDS
) -> Options:
    """Checks the keywords of a call."""
    chosen = _ordering(optimize)
    if memory_limit is not None:
        chosen = chosen._replace(max_elements=_elements(memory_limit))
    return with_extras(chosen, extras, known) if extras else chosen


def with_extras(chosen: Options, extras: Any, known: tuple[str, ...]) -> Options:
    """`chosen` with einfold's own keywords, which must be among the `known`."""
    fields: dict[str, Any] = {}
    for name, value in extras.items():
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name == "max_bytes":
            if value is not None and not 0 <= value < 2**63:
                raise ValueError(f"max_bytes is {value}, but must be a number of bytes")
            fields[name] = None if value is None else int(value)
        elif name == "min_slices":
            if not 1 <= value < 2**63:
                raise ValueError(f"min_slices is {value}, but must be at least 1")
            fields[name] = int(value)
        elif name == "semiring":
            if value not in SEMIRINGS:
                raise ValueError(f"semiring is {value!r}, but must be one of {', '.join(SEMIRINGS)}")
            fields[name] = value
        elif name in ("alpha", "beta"):
            fields[name] = _scalar(name, value)
        elif name == "progress":
            if value and value is not True and not callable(value):
                raise TypeError(f"progress is {value!r}, but must be a bool or a function")
            fields[name] = _show_progress if value is True else value or None
        elif name == "preferred_element_type":
            fields["preferred_dtype"] = value
        elif name in ("tf32", "precision"):
            fields["tf32"] = fields.get("tf32", False) or (bool(value) if name == "tf32" else rounds(value))
        else:
            fields[name] = bool(value)
    return chosen._replace(**fields)


def is_scaled(chosen: Options) -> bool:
    """Whether the call has an `alpha` or a `beta`."""
    return chosen.alpha != 1 or chosen.beta != 0


def is_job(chosen: Options) -> bool:
    """Whether the call does more than make one array, so that no operator of another library can stand for it."""
    return chosen.rescale or chosen.progress is not None


def is_bare(chosen: Options) -> bool:
    """Whether the `text` of the options says all that they ask for."""
    return chosen is DEFAULT or not (is_scaled(chosen) or is_job(chosen) or chosen.preferred_dtype is not None)


def text(chosen: Options) -> str:
    """All that a plan depends on, as the native module reads it. A `planner` has been asked already."""
    if chosen is DEFAULT:
        return ""
    pairs = ""
    for name, is_set in (("strict", chosen.strict), ("tf32", chosen.tf32), ("rescale", chosen.rescale)):
        pairs += f"{name}=1;" if is_set else ""
    if chosen.semiring != DEFAULT.semiring:
        pairs += f"semiring={chosen.semiring};"
    if chosen.result_dtype is not None:
        pairs += f"dtype={chosen.result_dtype};"
    if chosen.min_slices != 1:
        pairs += f"min_slices={chosen.min_slices};"
    if chosen.max_bytes is not None:
        pairs += f"max_bytes={chosen.max_bytes};"
    if chosen.max_elements is not None:
        pairs += f"max_elements={chosen.max_elements};"
    if chosen.path is not None:
        pairs += "path=" + "".join([",".join([str(position) for position in step]) + "/" for step in chosen.path]) + ";"
    if (search := chosen.search) is not None:
        pairs += f"trials={search.trials};" if search.seconds is None else f"seconds={float(search.seconds)};"
        pairs += f"seed={search.seed};"
    if chosen.saved is not None:
        pairs += f"saved={chosen.saved};"
    return pairs


def without(pairs: str, *names: str) -> str:
    """The `text` of some options, less those with these names."""
    return "".join(f"{pair};" for pair in pairs.split(";") if pair and pair.partition("=")[0] not in names)


def check_differentiable(pairs: str) -> None:
    """Refuses the `text` of a contraction that is not linear in its operands."""
    if without(pairs, "semiring") != pairs:
        raise ValueError("only a sum of products has gradients")


def rounds(precision: Any) -> bool:
    """Whether JAX's `precision` allows TF32."""
    if isinstance(precision, tuple | list):
        return all(map(rounds, precision))
    name = str(getattr(precision, "name", precision)).lower()
    if isinstance(precision, str) and name not in _ROUNDING + _EXACT and not precision.isupper():
        raise ValueError(f"precision is {precision!r}, but must be 'default', 'high', 'highest' or an algorithm's name")
    return name in _ROUNDING


def _scalar(name: str, value: Any) -> complex:
    """One of Python's own numbers, of the narrowest kind, so that it does not widen the dtype of an array."""
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} needs a gradient, so give it as an operand")
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, int | float | complex):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a number")
    number = number if number.imag else number.real
    return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**31 else number


def _show_progress(done: int, total: int) -> None:
    if done in (0, total) or 100 * done // total > 100 * (done - 1) // total:
        print(f"\reinfold: {done} of {total} slices", end="\n" if done == total else "", file=sys.stderr, flush=True)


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
        return DEFAULT if optimize in _PLANNERS else Options(planner=_registered(optimize))
    if isinstance(own := getattr(optimize, "_options", None), Options):
        return own
    if callable(optimize) or hasattr(optimize, "get_path"):
        return Options(planner=optimize)
    try:
        steps = list(optimize)
        if len(steps) == 2 and isinstance(steps[0], str) and isinstance(steps[1], int | float):
            return _ordering(steps[0])._replace(max_elements=_elements(max(steps[1], 1)))
        return Options(path=as_path(steps[1:] if steps[:1] == ["einsum_path"] else steps))
    except TypeError:
        raise TypeError(f"optimize is {optimize!r}, but must be a bool, a planner, its name or a path") from None


def _registered(name: str) -> Any:
    """The planner that a package has registered with opt_einsum under this name."""
    if (paths := sys.modules.get("opt_einsum.paths")) is None:
        raise KeyError(f"no planner is called {name!r}")
    return paths.get_path_fn(name)


def as_path(steps: Any) -> Path:
    """A path that can be hashed."""
    path = tuple(tuple(map(operator.index, step)) for step in steps)
    if any(position < 0 for step in path for position in step):
        raise ValueError(f"the path {path} has a negative position")
    return path


def refuse_dense_only(chosen: Options, why: str) -> None:
    """Raises TypeError for an option that only dense operands can have. `why` says which operand is not."""
    for name in ("semiring", "rescale", "progress"):
        if getattr(chosen, name) != getattr(DEFAULT, name):
            raise TypeError(f"{name} needs dense operands, but {why}")
