"""The calling forms of NumPy and opt_einsum, as the engine's expressions."""

import functools
import operator
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_FIRST_WIDE, _LAST_CODE_POINT = 0x10000, 0x10FFFF
# opt_einsum's `get_symbol` makes these too, which the engine takes for white space or pasted marks.
_NOT_LABELS = re.compile("[\u1680\u2000-\u206f\u2192\u2212\u3000\ud800-\udfff\ufeff]")
# Plain expressions but for their quotes or their arrow. The engine says what to type.
_PASTED = re.compile("[\u2018\u201c][ -~]*[\u2019\u201d]|[A-Za-z.,() ]*(\u2192|[\u2010-\u2015\u2212]>)[A-Za-z. ]*")

Call = tuple[str, tuple[Any, ...]]


def symbol(number: int) -> str:
    """The label for an integer: NumPy's letter up to 51. A larger integer has a larger code point."""
    if not 0 <= number <= _LAST_CODE_POINT - _FIRST_WIDE:
        raise ValueError(f"subscript {number} is not within 0 to {_LAST_CODE_POINT - _FIRST_WIDE}")
    if number < len(_LETTERS):
        return _LETTERS[number]
    return chr(number + 140 if number < 5000 else number + _FIRST_WIDE)


def numpy_call(arguments: tuple[Any, ...]) -> Call:
    """The expression and the operands of a call in either of NumPy's forms."""
    if arguments and isinstance(arguments[0], (str, bytes)):
        text = arguments[0]
        return text.decode("ascii") if isinstance(text, bytes) else str(text), arguments[1:]
    return _interleaved(arguments, True)


def opt_einsum_call(arguments: tuple[Any, ...]) -> Call:
    """The same for opt_einsum's forms, where a label is any of its symbols, or any hashable object."""
    if arguments and isinstance(arguments[0], str):
        text = str(arguments[0])
        return text if text.isascii() else _with_valid_labels(text), arguments[1:]
    return _interleaved(arguments, False)


@functools.lru_cache(maxsize=64)
def _with_valid_labels(text: str) -> str:
    if not _NOT_LABELS.search(text) or _PASTED.fullmatch(text):
        return text
    wide = sorted({code for code in map(ord, text) if code >= ord("À")})
    return text.translate({code: symbol(len(_LETTERS) + rank) for rank, code in enumerate(wide)})


def _interleaved(arguments: tuple[Any, ...], numbered: bool) -> Call:
    if len(arguments) < 2:
        raise ValueError("give an expression and its operands, or operands each followed by a list of subscripts")
    count = len(arguments) // 2
    try:
        sublists = tuple(map(tuple, arguments[1::2] + arguments[2 * count :]))
    except TypeError:
        raise TypeError("the first argument is no string, so a list of subscripts must follow each operand") from None
    return _written(sublists, count, numbered), arguments[: 2 * count : 2]


@functools.lru_cache(maxsize=256)
def _written(sublists: tuple[tuple[Any, ...], ...], count: int, numbered: bool) -> str:
    """The expression of `count` terms and perhaps an output. Labels that are not `numbered` count in sorted order."""
    labels = {label for sublist in sublists for label in sublist if label is not Ellipsis}
    if numbered:
        names = {label: symbol(operator.index(label)) for label in labels}
    else:
        try:
            names = {label: symbol(rank) for rank, label in enumerate(sorted(labels))}
        except TypeError:
            raise TypeError("subscripts must be comparable with each other, or Ellipsis") from None
    terms = ["".join(names.get(label, "...") for label in sublist) for sublist in sublists]
    return "->".join([",".join(terms[:count]), *terms[count:]])


def spelled_out(expression: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The terms and the output of an expression that the engine accepted, with a label for each axis."""
    left, arrow, output = re.sub(r"[\s()]", "", expression).partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    unused = (label for label in map(symbol, range(len(left) + max(hidden))) if label not in left)
    dots = "".join(next(unused) for _ in range(max(hidden)))
    if not arrow:
        output = "..." + "".join(sorted(x for x, uses in Counter(left).items() if uses == 1 and x not in ".,"))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", dots)


def extents(terms: Sequence[str], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Each label's extent, after broadcasting."""
    found: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        found.update((x, n) for x, n in zip(term, shape, strict=True) if n != 1 or x not in found)
    return found
