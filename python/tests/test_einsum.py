"""`einsum` against NumPy's, beyond what NumPy's own tests cover."""

import _thread
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def small(*shape: int, dtype: Any = "f8") -> np.ndarray:
    """Small whole numbers, whose sums are exact in every dtype."""
    return np.random.default_rng(shape).integers(0, 3, shape).astype(dtype)


def assert_same(got: Any, want: Any) -> None:
    assert type(got) is type(want)
    assert_array_equal(got, want, strict=True)


def unaligned(array: np.ndarray) -> np.ndarray:
    copy = np.zeros(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def field(array: np.ndarray) -> np.ndarray:
    """The array with strides that are aligned, but no multiple of its elements' size."""
    records = np.zeros(array.shape, [("value", array.dtype), ("pad", array.real.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "gaps": lambda x: x.repeat(2, 1)[:, ::2],
    "unaligned": unaligned,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "field": field,
}


@pytest.mark.parametrize("left", DTYPES)
def test_dtypes_promote_as_in_numpy(left: str) -> None:
    for right in DTYPES:
        a, b = small(3, 4, dtype=left), small(4, 2, dtype=right)
        assert_same(einfold.einsum("ij,jk", a, b), np.einsum("ij,jk", a, b))
        assert_same(einfold.einsum("ij,jk->", a, b), np.einsum("ij,jk->", a, b))


def test_bfloat16() -> None:
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    a = small(3, 4)
    assert_same(einfold.einsum("ij,kj", a.astype(bfloat16), a.astype(bfloat16)), (a @ a.T).astype(bfloat16))


def test_any_byte_but_zero_is_true() -> None:
    a, b = np.array([2, 0, 4], "u1").view(bool), np.array([1, 1, 3], "u1").view(bool)
    assert einfold.einsum("i,i->i", a, b).view("u1").tolist() == [1, 0, 1]
    wide = np.full((2, 8192), 2, "u1").view(bool)
    for expression in ["ij->j", "ij->ji"]:
        assert (einfold.contract(expression, wide).view("u1") == 1).all()


@pytest.mark.parametrize("other", ["?", "u1", "i4", "f4", "c16"])
@pytest.mark.parametrize(
    "expression",
    ["ij,ij", "ij,ij->i", "ij,ij->j", "ij,ij->ji", "ij,kj", "ij,ik", "ij,kl->k", "ij,kj,kl->il", "ij,->ij"],
)
def test_sums_of_stray_true_bytes(expression: str, other: str) -> None:
    rng = np.random.default_rng(0)
    for shape, density in [((1, 1), 1), ((3, 5), 0.5), ((40, 700), 0.5), ((40, 700), 0.02)]:
        shapes = [shape[: len(term)] for term in expression.split("->")[0].split(",")]
        raw = [np.asarray((rng.random(own) < density) * rng.choice([1, 2, 4, 128], own), "u1") for own in shapes]
        clean = [np.asarray(bytes_ != 0) for bytes_ in raw]
        stray = [bytes_.view(bool) for bytes_ in raw]
        if other != "?":
            clean[-1] = stray[-1] = clean[-1].astype(other)
        expected = np.einsum(expression, *(operand.astype(other) for operand in clean), optimize=True)
        assert np.array(einfold.einsum(expression, *stray)).tobytes() == np.array(expected).tobytes(), (shape, density)


@pytest.mark.parametrize("dtype", ["f8", "c8", "i2"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_operands_and_output(layout: str, dtype: str) -> None:
    a, b = small(3, 4, dtype=dtype), small(4, 5, dtype=dtype)
    lay = LAYOUTS[layout]
    left, out = lay(a), lay(np.full((3, 5), 7, dtype))
    left.flags.writeable = False
    assert_same(einfold.einsum("ij,jk", left, lay(b)), a @ b)
    assert einfold.einsum("ij,jk", left, b, out=out) is out
    assert_array_equal(out, a @ b)


def test_operands_are_borrowed() -> None:
    a = np.ones((1000, 2000))[::-1, ::2].T
    huge = np.broadcast_to(np.float32(1), (2**12, 2**12))
    tracemalloc.start()
    assert einfold.einsum("ij,ij", a, a) == 1e6
    assert einfold.einsum("ij->", huge) == 2**24
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 10


def test_large_results_are_writeable_and_separate() -> None:
    x = np.arange(300.0)
    first, second = einfold.einsum("i,j", x, x), einfold.einsum("i,j", x, x)
    first += 1
    assert_same(second, np.outer(x, x))
    assert_same(first, second + 1)


def test_a_large_result_is_an_ordinary_array() -> None:
    x = np.arange(300.0)
    result = einfold.einsum("i,j", x, x)
    assert result.base is None and result.flags.owndata
    result.flags.writeable = False
    result.flags.writeable = True
    for rows in (400, 2):
        result.resize((rows, 300), refcheck=False)
        assert_same(result[1], x)
    assert np._core.multiarray.get_handler_name(np.ones(3)) == "default_allocator"  # type: ignore[attr-defined]


def test_random_expressions() -> None:
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes = dict(zip("abcde", rng.choice([0, 1, 2, 3, 5], 5, p=[0.04, 0.16, 0.3, 0.3, 0.2]), strict=True))
        terms = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        output = "".join(rng.permutation(sorted(set("".join(terms))))[: rng.integers(4)])
        expression = ",".join(f"...{term}" for term in terms) + rng.choice(["", f"->{output}..."])
        batches = [(2, 1), (3,), (), (1, 3)]
        arrays = [small(*batches[rng.integers(4)], *(sizes[x] for x in term)) for term in terms]
        arrays = [array.copy(rng.choice(["C", "F"])) for array in arrays]
        assert_same(einfold.einsum(expression, *arrays), np.einsum(expression, *arrays))


def test_calling_forms() -> None:
    a = small(2, 3, 4)
    calls: list[tuple[Any, ...]] = [
        (b"ijk,->k", a, 2),
        (a, [..., np.int8(30), 2], [1.5, 2, 3, 4], (2,), [30, ...]),
        (a, [27, 26, 25]),
        (",", True, 1j),
        ("", 3),
        (np.str_("i,i"), range(3), (1, 2, 3)),
    ]
    for call in calls:
        assert_same(einfold.einsum(*call), np.einsum(*call))
    assert_same(einfold.einsum(a, [100_000, 52, 7000]), a.transpose(1, 2, 0))


def test_a_diagonal_is_a_view_to_write_through() -> None:
    a = np.zeros((3, 3))
    einfold.einsum("ii->i", a)[:] = 1
    assert_array_equal(a, np.eye(3))
    assert not np.shares_memory(einfold.einsum("ii->i", a, order="C"), a)


def test_a_wider_output_widens_the_sum() -> None:
    a = np.full(4, 100, "i1")
    assert einfold.einsum("i,i", a, a, out=np.zeros((), "i8")) == 40_000
    assert_same(einfold.einsum("i,i", a, a, dtype="f4"), np.float32(40_000))


def test_the_output_may_overlap_an_operand_or_broadcast() -> None:
    data = np.arange(10.0)
    want = data[:6] * data[:6]
    assert_array_equal(einfold.einsum("i,i->i", data[:6], data[:6], out=data[:3:-1]), want)
    assert_array_equal(einfold.einsum("i,i->i", [2.0], [3.0], out=np.zeros(3)), [6, 6, 6])


def test_orders() -> None:
    a = small(3, 3)
    assert einfold.einsum("ij,jk->ki", a, a).flags.c_contiguous
    assert einfold.einsum("ij,jk", a, a, order="F").flags.f_contiguous
    assert einfold.einsum("ij,jk", a.T, a.T, order="A").flags.f_contiguous
    stack = np.asfortranarray(small(3, 4, 4))
    assert einfold.einsum("bij,bjk->bik", stack, stack).flags.f_contiguous
    for operand in (stack, np.asfortranarray(small(3, 8, 4))[:, ::2]):
        for expression in ("bij,bjk->kbi", "bij,bkl->ijkl", "...ij,...jk", "b...j,bkj->k...", "bii,bjk->kij"):
            assert einfold.einsum(expression, operand, stack).strides == np.einsum(expression, operand, stack).strides
    mixed = small(3, 4, 5).transpose(1, 0, 2)
    assert einfold.einsum("ijk,ijk->ijk", mixed, mixed).strides == mixed.strides


def test_an_output_may_be_interleaved_but_not_overlap_itself() -> None:
    a = small(3, 2)
    out = np.lib.stride_tricks.as_strided(np.zeros(8), (3, 2), (16, 24))
    assert_array_equal(einfold.einsum("ij,ij->ij", a, a, out=out), a * a)
    with pytest.raises(ValueError, match="overlaps itself"):
        einfold.einsum("ij,ij->ij", a, a, out=np.lib.stride_tricks.as_strided(np.zeros(8), (3, 2), (8, 8)))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dtype": "f4"}, TypeError, "operand 0 cannot be cast from float64 to float32"),
        ({"out": np.zeros((2, 2), "i8")}, TypeError, "the result cannot be cast"),
        ({"out": np.zeros((2, 3))}, ValueError, r"shape \(2, 3\), but the result has shape \(2, 2\)"),
        ({"out": np.broadcast_to(0.0, (2, 2))}, ValueError, "read-only"),
        ({"dtype": "m8", "casting": "unsafe"}, TypeError, "dtype timedelta64 is not supported"),
        ({"beta": 1}, ValueError, "needs one"),
        ({"alpha": "2"}, TypeError, "alpha is a str"),
        ({"semiring": "tropical"}, ValueError, "max-plus"),
        ({"rescale": True, "out": np.zeros((2, 2))}, ValueError, "takes no out"),
        ({"progress": 3}, TypeError, "progress is 3"),
        ({"precision": "exact"}, ValueError, "precision"),
        ({"optimize": "fastest"}, KeyError, "fastest"),
        ({"optimize": 3}, TypeError, "optimize is 3"),
        ({"optimize": [(0, 2)]}, RuntimeError, "position 2"),
        ({"device": "tpu"}, ValueError, "tpu"),
        ({"device": "cuda:99"}, RuntimeError, "cuda"),
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"colour": "red"}, TypeError, "colour"),
    ],
)
def test_bad_keywords(keywords: dict[str, Any], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        einfold.einsum("ij,jk", np.ones((2, 2)), np.ones((2, 2)), **keywords)


def test_errors_carry_the_engines_message() -> None:
    with pytest.raises(ValueError, match="label j has extent 3 in operand 0 but 4 in operand 1"):
        einfold.einsum("ij,jk", np.ones((2, 3)), np.ones((4, 2)))
    with pytest.raises(ValueError, match="extent 1"):
        einfold.einsum("i,i", np.ones(1), np.ones(3), strict=True)
    with pytest.raises(MemoryError):
        einfold.einsum("i,j", *[np.broadcast_to(1.0, 2**28)] * 2)


def test_a_path_from_einsum_path_is_accepted() -> None:
    call = "ij,jk,k", small(9, 9), small(9, 9), small(9)
    path, table = einfold.einsum_path(*call)
    assert path == np.einsum_path(*call)[0]
    assert "flops" in table
    assert_same(einfold.einsum(*call, optimize=path), np.einsum(*call, optimize=path))


@pytest.mark.parametrize("device", ["cuda", "wgpu"])
def test_numpy_arrays_on_a_gpu(device: str) -> None:
    try:
        einfold.einsum("i,i", [1.0], [1.0], dtype="f4", casting="unsafe", device=device)
    except RuntimeError as error:
        pytest.skip(str(error))
    a, b = small(30, 40, dtype="f4"), small(40, 50, dtype="f4")
    for lay in LAYOUTS.values():
        assert_same(einfold.einsum("ij,jk", lay(a), b, device=device), a @ b)
    assert_same(einfold.einsum("ij,jk->", a, b, device=device), (a @ b).sum())
    assert_same(einfold.einsum("ij,jk", a, b, device=device, out=np.zeros((30, 50), "f4")), a @ b)


FORK = """
import os, signal, sys, numpy, einfold
x = numpy.ones(3, "f4")
try:
    einfold.einsum("i,i", x, x, device=sys.argv[1])
except RuntimeError as error:
    sys.exit(f"skip: {error}")
if os.fork() == 0:
    signal.alarm(60)
    try:
        einfold.einsum("i,i", x, x, device=sys.argv[1])
    except RuntimeError:
        print("refused;", einfold.einsum("i,i", x, x), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("device", ["cuda", "wgpu"])
def test_a_fork_cannot_use_the_gpu_but_can_use_the_cpu(device: str) -> None:
    run = subprocess.run([sys.executable, "-c", FORK, device], capture_output=True, text=True)
    if "skip: " in run.stderr:
        pytest.skip(run.stderr.strip())
    assert run.stdout == "refused; 3.0\n", run.stderr


def test_auto_takes_the_cpu_where_its_gpu_lacks_the_dtype(monkeypatch: pytest.MonkeyPatch) -> None:
    lacking = SimpleNamespace(is_cpu=False, holds=lambda dtypes: "float64" not in dtypes)
    monkeypatch.setattr("einfold._devices.named", lambda name: lacking)
    a = small(3, 3)
    assert einfold._devices.CPU.holds(["float64"])
    assert_same(einfold.einsum("ij,jk", a, a, device="auto"), a @ a)
    assert_same(einfold.contract_expression("ij,jk", a, a.shape, constants=[0], device="auto")(a), a @ a)
    assert_same(einfold.contract_expression("ij,jk", a.shape, a.shape, device="auto")(a, a), a @ a)
    assert "on cpu" in repr(einfold.contract_path("ij,jk", a.shape, a.shape, shapes=True, device="auto")[1])


def test_the_engine_is_told_where_nvidias_wheels_are(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    (tmp_path / "nvidia").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert tmp_path in einfold._native.find_wheels()


def test_threads_share_plans() -> None:
    a, results = np.random.default_rng(0).random((60, 60)), []
    threads = [threading.Thread(target=lambda: results.append(einfold.einsum("ij,jk,kl", a, a, a))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_allclose(results, [a @ a @ a] * 8)


@pytest.mark.parametrize(
    ("expression", "extent"), [("ab,ac,ad,ae,bc,bd,be,cd,ce,de->", 1000), ("ab,bc,ac->", 2**17), ("ab,b->a", 2**23)]
)
def test_ctrl_c_stops_a_run_of_hours(expression: str, extent: int) -> None:
    """The interrupt comes from another Python thread, so this also shows that the interpreter is released."""
    operand = np.lib.stride_tricks.as_strided(np.ones(2 * extent, "f4"), (extent, extent), (4, 4))
    terms = expression.partition("->")[0].split(",")
    # A process that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, _thread.interrupt_main).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        einfold.einsum(expression, *[operand if len(term) == 2 else operand[0] for term in terms], max_bytes=2**30)
    assert time.monotonic() - start < 60
    assert einfold.einsum("ij,jk->", np.ones((200, 200)), np.ones((200, 200))) == 200**3
