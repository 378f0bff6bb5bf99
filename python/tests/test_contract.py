"""The calls that follow opt_einsum, and the planner inside opt_einsum."""

import doctest
import importlib
import json
import pickle
from typing import Any
from xml.etree import ElementTree

import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einfold

CLIQUE = "ab,ac,ad,bc,bd,cd->"


def draw(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.random(shape) for shape in shapes]


@pytest.mark.parametrize(
    "name", ["_blocks.tensor", "_each", "_numpy_calls", "_opt_einsum_calls", "_optimizer", "_settings", "_tensor_calls"]
)
def test_docstrings(name: str) -> None:
    outcome = doctest.testmod(importlib.import_module(f"einfold.{name}"))
    assert outcome.attempted and not outcome.failed


def test_every_symbol_is_a_label() -> None:
    """In runs of 40, which are summed over by pairs; each run ends in two labels that order the implicit output."""
    a, b = np.arange(6).reshape(2, 3), np.full((1,) * 40, 2)
    for first in [*range(0, 13_000, 40), *range(55_100, 55_400, 40), *range(63_200, 63_300, 40), 100_000]:
        x, y, *rest = map(opt_einsum.get_symbol, range(first, first + 42))
        got = einfold.contract(f"{y}{x},{''.join(rest)},{''.join(rest)}", a, b, b)
        assert_array_equal(got, 4 * (a.T if x < y else a))


def test_any_hashable_is_a_label() -> None:
    a, b = draw((2, 3), (3, 4))
    assert_allclose(einfold.contract(a, ["z", "mid"], b, ["mid", "left"]), (a @ b).T)
    assert_allclose(einfold.contract(a, [..., (0, 1)], b, [(0, 1), (-5, 2)], [..., (-5, 2)]), a @ b)
    with pytest.raises(ValueError, match="in no operand"):
        einfold.contract(a, ["x", "y"], ["z"])


def test_a_chain_of_300_matrices() -> None:
    step = np.array([[1, 1], [0, 1]])
    call = [part for i in range(300) for part in (step, [i, i + 1])]
    assert_array_equal(einfold.contract(*call), [[1, 300], [0, 1]])


@pytest.mark.parametrize(
    "optimize",
    [
        False,
        "dp",
        [(0, 1)] * 5,
        opt_einsum.RandomGreedy(max_repeats=2),
        einfold.Optimizer(trials=2),
        ("greedy", 10_000),
    ],
    ids=lambda optimize: type(optimize).__name__,
)
def test_kinds_of_optimize(optimize: Any) -> None:
    arrays = draw(*[(5, 5)] * 6)
    assert_allclose(einfold.contract(CLIQUE, *arrays, optimize=optimize), np.einsum(CLIQUE, *arrays))


def test_a_given_path_is_followed() -> None:
    call = "ij,jk,k", (50, 50), (50, 50), (50,)
    path, slow = einfold.contract_path(*call, shapes=True, optimize=[(0, 1), (0, 1)])
    assert path == [(0, 1), (0, 1)]
    assert slow.largest_intermediate == 2500
    assert slow.opt_cost > 10 * einfold.contract_path(*call, shapes=True)[1].opt_cost


def test_memory_limits() -> None:
    arrays = draw(*[(60, 60)] * 6)
    want = opt_einsum.contract(CLIQUE, *arrays)
    elements = einfold.contract_path(CLIQUE, *arrays)[1].peak_memory // 8 // 2
    assert 0 < einfold.contract_path(CLIQUE, *arrays, memory_limit=elements)[1].peak_memory <= 8 * elements
    assert_allclose(einfold.contract(CLIQUE, *arrays, memory_limit=elements), want)
    assert_allclose(einfold.contract(CLIQUE, *arrays, max_bytes=8 * elements), want)
    arrays = draw(*[(6, 6)] * 6)
    for limit in ("max_input", -1):
        assert_allclose(einfold.contract(CLIQUE, *arrays, memory_limit=limit), np.einsum(CLIQUE, *arrays))
    with pytest.warns(RuntimeWarning, match="bounds each intermediate"):
        assert_allclose(einfold.contract(CLIQUE, *arrays, memory_limit=1), np.einsum(CLIQUE, *arrays))
    with pytest.raises(MemoryError, match="smallest plan that was found needs"):
        einfold.contract(CLIQUE, *arrays, max_bytes=1)
    with pytest.raises(ValueError, match="memory_limit"):
        einfold.contract(CLIQUE, *arrays, memory_limit=0)


def overlap(sites: int, bond: int) -> tuple[Any, ...]:
    """The inner product of two matrix product states, with shapes for operands."""
    sides = [[(side, i), (2, i), (side, i + 1)] for side in (0, 1) for i in range(sites)]
    shapes = [(bond if i else 1, 2, bond if i < sites - 1 else 1) for i in range(sites)] * 2
    return *(part for pair in zip(shapes, sides, strict=True) for part in pair), []


@pytest.mark.filterwarnings("error")
def test_max_input_bounds_each_tensor() -> None:
    plan = einfold.contract_path(*overlap(30, 32), shapes=True, memory_limit="max_input")[1]
    assert plan.slices == 1 and plan.largest_intermediate <= 2 * 32 * 32


def test_a_run_that_has_become_far_longer_gets_a_warning() -> None:
    with pytest.warns(RuntimeWarning, match="times longer: about") as caught:
        einfold.contract_path(CLIQUE, *[(60, 60)] * 6, shapes=True, min_slices=60**4)
    assert caught[0].filename == __file__


def test_expressions_take_other_sizes_and_dtypes() -> None:
    chain = einfold.contract_expression("ij,jk,kl->il", (2, 3), (3, 4), (4, 5))
    a, b, c = draw((2, 3), (3, 4), (4, 5))
    assert_allclose(chain(a, b, c), a @ b @ c)
    assert_allclose(chain(a[:1], b * 1j, c, out=np.empty((1, 5), complex)), a[:1] @ b @ c * 1j)
    assert_allclose(pickle.loads(pickle.dumps(chain))(a, b, c), a @ b @ c)
    with pytest.raises(ValueError, match="expected 3 operands, got 2"):
        chain(a, b)


def test_constants_are_contracted_once() -> None:
    a, b, c, x = draw((40, 40), (40, 40), (40, 40), (40,))
    apply = einfold.contract_expression("ij,jk,kl,l->i", a, b, c, (40,), constants=[0, 1, 2])
    assert apply.plan.opt_cost <= 2 * 40 * 40
    for vector in (x, x[::-1], x.astype("f4"), x * 1j):
        assert_allclose(apply(vector), a @ b @ c @ vector)
    assert_allclose(pickle.loads(pickle.dumps(apply))(x), a @ b @ c @ x)
    assert_allclose(einfold.contract_expression("ij,j", a, x, constants=[0, 1])(), a @ x)


@pytest.mark.parametrize(("narrow", "wide"), [("i1", "i8"), ("f2", "f4"), ("f4", "c16")])
def test_a_wider_out_widens_the_constants_too(narrow: str, wide: str) -> None:
    x, out = np.full(3, 101, narrow), np.zeros(3, wide)
    positions: Any = np.array([0, 1, 2])
    assert einfold.contract_expression("i,i,i,i->i", x, x, x, (3,), constants=positions)(x, out=out) is out
    assert_array_equal(out, np.full(3, 101**4).astype(wide))


@pytest.mark.parametrize(("text", "advice"), [("ij,jk→ik", "`->`"), ("ij,jk–>ik", "`->`"), ("“ij,jk->ik”", "quotes")])
def test_a_pasted_expression_is_told_what_to_type(text: str, advice: str) -> None:
    with pytest.raises(ValueError, match=advice):
        einfold.contract(text, *draw((2, 2), (2, 2)))


@pytest.mark.parametrize("optimizer", [einfold.Optimizer(), einfold.Optimizer(trials=2, seed=1)])
def test_opt_einsum_accepts_the_planner(optimizer: einfold.Optimizer) -> None:
    from opt_einsum.testing import rand_equation

    expression, shapes = rand_equation(40, 3, seed=1, d_max=3)[:2]
    ours = opt_einsum.contract_path(expression, *shapes, shapes=True, optimize=optimizer)[1]
    greedy = opt_einsum.contract_path(expression, *shapes, shapes=True, optimize="greedy")[1]
    assert ours.opt_cost <= greedy.opt_cost
    arrays = draw(*shapes)
    assert_allclose(opt_einsum.contract(expression, *arrays, optimize=optimizer), einfold.contract(expression, *arrays))


def test_a_plan_shows_itself_and_can_be_used_again() -> None:
    arrays = draw(*[(60, 60)] * 6)
    plan = einfold.contract_path(CLIQUE, *arrays, max_bytes=800_000)[1]
    page = ElementTree.fromstring(plan._repr_html_())
    assert page[0].text == repr(plan) and "flops" in repr(plan)
    assert page[1].tag.endswith("svg")
    assert "version" in json.loads(plan.to_json())
    again = pickle.loads(pickle.dumps(plan))
    assert einfold.contract_path(CLIQUE, *arrays, optimize=again)[1].slices == plan.slices
    assert einfold.contract(CLIQUE, *arrays, optimize=again) == einfold.contract(CLIQUE, *arrays, max_bytes=800_000)
    with pytest.raises((ValueError, RuntimeError)):
        einfold.contract("ab,bc", *arrays[:2], optimize=plan)
