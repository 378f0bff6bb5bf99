"""Block-sparse tensors against dense arrays."""

import copy
import functools
import itertools
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import einfold
from einfold import BlockTensor

Sections = dict[str, list[int]]
DTYPES = ["float64", "complex128", "float32", "complex64", "float16"]


@functools.cache
def lack(name: str) -> str | None:
    try:
        einfold.einsum("i,i", [1.0], [1.0], device=name)
    except (RuntimeError, TypeError) as error:
        return str(error)
    return None


@pytest.fixture(params=["cpu", "cuda", "wgpu"])
def engine(request: pytest.FixtureRequest) -> Any:
    """A device for NumPy's arrays."""
    if reason := lack(request.param):
        pytest.skip(reason)
    return request.param


def draw(rng: np.random.Generator, shape: Any, dtype: str = "float64") -> np.ndarray:
    """Small integers, whose products and sums are exact."""
    parts = rng.integers(-2, 3, (2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def tensor(rng: np.random.Generator, term: str, sections: Sections, share: float = 0.6, dtype: str = "float64") -> Any:
    axes = [sections[label] for label in term]
    places = [place for place in itertools.product(*(range(len(axis)) for axis in axes)) if rng.random() < share]
    return BlockTensor(
        axes, {at: draw(rng, [axis[n] for axis, n in zip(axes, at, strict=True)], dtype) for at in places}
    )


def dense(x: Any, fill: Callable[[Any], Any] = np.asarray) -> np.ndarray:
    if not isinstance(x, BlockTensor):
        return np.asarray(x)
    result, starts = np.zeros(x.shape, complex), [np.cumsum([0, *axis]) for axis in x.sections]
    for place, block in x.blocks.items():
        result[tuple(slice(own[n], own[n + 1]) for own, n in zip(starts, place, strict=True))] = fill(block)
    return result


def expected_blocks(expression: str, operands: list[Any], sections: Sections) -> set[tuple[int, ...]]:
    masks = []
    for term, x in zip(expression.split("->")[0].split(","), operands, strict=True):
        masks.append(np.full([len(sections[label]) for label in term], float(not isinstance(x, BlockTensor))))
        for place in getattr(x, "blocks", ()):
            masks[-1][place] = 1
    return set(map(tuple, np.argwhere(np.einsum(expression, *masks)).tolist()))


def plan_of(*operands: Any, **keywords: Any) -> Any:
    return einfold.contract_path(*operands, **keywords)[1]


def network(rng: np.random.Generator, dtype: str) -> tuple[str, list[Any], Sections]:
    labels, extents = "abcdef"[: rng.integers(1, 7)], [[1], [0, 1, 2, 3], [1, 2, 5, 9]]
    sections = {label: rng.choice(extents[rng.integers(3)], rng.integers(1, 4)).tolist() for label in labels}
    terms = ["".join(rng.choice(list(labels), rng.integers(0, 5))) for _ in range(rng.integers(1, 5))]
    output = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5)
    operands = [tensor(rng, term, sections, rng.choice([0, 0.3, 0.7, 0.7, 1, 1]), dtype) for term in terms]
    if len(terms) > 1 and rng.random() < 0.3:
        sections |= {label: [sum(sections[label])] for label in terms[0] if label not in "".join(terms[1:])}
        operands[0] = draw(rng, [sum(sections[label]) for label in terms[0][::-1]], dtype).T
    return f"{','.join(terms)}->{output}", operands, sections


def test_random_networks_agree_with_dense_ones(engine: str) -> None:
    rng = np.random.default_rng(0)
    for case in range(300 if engine == "cpu" else 40):
        expression, operands, sections = network(rng, DTYPES[case % 5 if engine == "cpu" else case % 2])
        result = einfold.einsum(expression, *operands, device=engine)
        assert set(result.blocks) == expected_blocks(expression, operands, sections), expression
        exact = np.einsum(expression, *map(dense, operands), optimize=("greedy", 10**9))
        np.testing.assert_allclose(dense(result), exact, rtol=1e-3 if case % 5 == 4 else 0, err_msg=expression)


@pytest.mark.parametrize("dtype", DTYPES[:4])
def test_large_blocks_agree_with_dense_ones(engine: str, dtype: str) -> None:
    rng = np.random.default_rng(1)
    sections = {
        "i": [150, 1, 37],
        "j": [3, 401, 64, 18],
        "k": [131, 2, 70],
        "b": [2, 1],
        "w": [1, 2, 1],
        "l": [9000, 3],
    }
    products = ["ij,jk->ik", "ji,kj->ki", "ij,kj->ik", "bij,bjk->kbi", "iwj,jk,wb->ibk"]
    for expression in [*products, "lw,lb->wb", "ij,ji->", "il,l->i"]:
        operands = [tensor(rng, term, sections, 0.8, dtype) for term in expression.split("->")[0].split(",")]
        result = einfold.einsum(expression, *operands, device=engine)
        assert np.array_equal(
            dense(result), np.einsum(expression, *map(dense, operands), optimize=("greedy", 10**9))
        ), expression


def test_a_second_run_gives_the_same_bits_on_any_number_of_threads(engine: str) -> None:
    rng, sections = np.random.default_rng(2), {"i": [200, 30], "j": [90, 500, 7], "w": [1, 1, 1]}
    operands = [tensor(rng, term, sections, 0.9) for term in ("iwj", "wj", "ji")]
    operands = [x.with_values(rng.normal(size=x.values.shape)) for x in operands]
    first = einfold.einsum("iwj,wj,jk->iwk", *operands, device=engine)
    with einfold.num_threads(1):
        assert first.values.tobytes() == einfold.einsum("iwj,wj,jk->iwk", *operands, device=engine).values.tobytes()


def test_the_memory_limit_slices_or_refuses(engine: str) -> None:
    rng, sections = np.random.default_rng(3), dict.fromkeys("abcdef", [9, 14, 0, 7])
    for expression in ("abc,cfd,dbe,efa->", "abc,cfd,dbe->afe"):
        operands = [tensor(rng, term, sections) for term in expression.split("->")[0].split(",")]
        limit = plan_of(expression, *operands, device=engine).peak_memory // 5
        assert plan_of(expression, *operands, device=engine, max_bytes=limit).peak_memory <= limit
        result = einfold.einsum(expression, *operands, device=engine, max_bytes=limit)
        assert np.array_equal(dense(result), np.einsum(expression, *map(dense, operands), optimize=("greedy", 10**9)))
        with pytest.raises(MemoryError, match="memory limit is 4 bytes"):
            einfold.einsum(expression, *operands, device=engine, max_bytes=4)


def test_the_order_follows_the_blocks_that_meet() -> None:
    full = BlockTensor([[20] * 6] * 2, {place: np.ones((20, 20)) for place in np.ndindex(6, 6)})
    corner = BlockTensor([[20] * 6] * 2, {(0, 0): np.ones((20, 20))})
    assert set(einfold.contract_path("ij,jk,kl", full, full, corner)[0][0]) == {1, 2}
    assert set(einfold.contract_path("ij,jk,kl", corner, full, full)[0][0]) == {0, 1}
    assert set(einfold.einsum_path("(ij,jk),kl", full, full, corner)[0][1]) == {0, 1}
    plan = plan_of("ij,jk,kl", full, full, corner, optimize=[(0, 1), (0, 1)])
    assert set(plan.path[0]) == {0, 1}
    assert (plan.launches <= 6, plan.multiply_adds) == (True, (6**3 + 6) * 20**3)


def test_every_call_takes_them() -> None:
    rng, sections = np.random.default_rng(4), {"i": [2, 3], "j": [1, 4]}
    x, y = tensor(rng, "ij", sections, 1), tensor(rng, "ji", sections)
    product = dense(x) @ dense(y)
    for result in (
        einfold.contract("...j,jk", x, y),
        einfold.contract(x, ["left", "inner"], y, ["inner", "right"], memory_limit=10**6),
        einfold.tensordot(x, y, 1),
        einfold.ncon([x, y], [[-1, 1], [1, -2]]),
        einfold.contract_expression("ij,jk", x.shape, y.shape)(x, y),
        einfold.contract_expression("ij,jk", x.shape, y, constants=[1])(x),
        einfold.einsum("ij,jk,,ik->ik", x, y, 0.5, [[2.0]]),
        einfold.einsum("ij,jk", x, y, dtype="complex128"),
    ):
        assert np.array_equal(dense(result), product)
    out = tensor(rng, "ii", sections, 1)
    expected = 2 * product + 3 * dense(out)
    assert einfold.einsum("ij,jk", x, y, out=out, alpha=2, beta=3) is out
    assert np.array_equal(dense(out), expected)
    assert float(einfold.einsum("ij,ji", x, y)) == product.trace()
    assert einfold.einsum("ij,ji", x, BlockTensor(y.sections, {})).item() == 0


def test_arithmetic_and_conversions(engine: str) -> None:
    rng, sections = np.random.default_rng(5), {"i": [2, 0, 3], "j": [1, 4], "k": [3, 2]}
    x, y = tensor(rng, "ijk", sections, 0.5, "complex128").to(engine), tensor(rng, "ijk", sections, 0.5).to(engine)
    a, b = dense(x), dense(y)
    assert str(x.device).startswith(engine)
    assert np.array_equal(x.to_dense(), a)
    assert np.array_equal(dense((np.float64(2) * x.conj() - y / 4 + 1j * -y).to("cpu")), 2 * a.conj() - b / 4 - 1j * b)
    assert set((x + y).blocks) == {*x.blocks, *y.blocks}
    assert np.array_equal(dense(x.permute(2, 0, 1)), a.transpose(2, 0, 1))
    assert np.array_equal(dense(einfold.einsum("ijk,k->ji", x, np.arange(5))), np.einsum("ijk,k->ji", a, np.arange(5)))
    assert (x.dot(y), x.norm()) == (np.vdot(a, b), pytest.approx(np.linalg.norm(a)))
    for other in (BlockTensor.from_dense(a, x.sections), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert np.array_equal(dense(other), a)
    assert list(BlockTensor.from_dense(a, x.sections).blocks) == [at for at, block in x.blocks.items() if block.any()]
    assert np.array_equal(BlockTensor.from_dense(a, x.sections, [(2, 1, 0)]).blocks[2, 1, 0], a[2:, 1:, :3])


def test_blocks_are_views() -> None:
    x = BlockTensor([[1, 2]], {(1,): np.zeros(2, np.float32)})
    x.blocks[1,][...] = 7
    assert (x.to_dense().tolist(), x.dtype, (0,) in x.blocks, (-1,) in x.blocks) == ([0, 7, 7], "float32", False, False)
    assert (BlockTensor([[1, 2]], {}) + x).dtype == "float32"


def test_bad_input_names_its_cause() -> None:
    x, y = BlockTensor([[1, 2], [2, 1]], {(0, 0): np.ones((1, 2))}), BlockTensor([[3]], {})
    cases: list[tuple[type[Exception], str, Callable[[], Any]]] = [
        (
            ValueError,
            "label j has other sections in operand 0 than in operand 1",
            lambda: einfold.einsum("ij,jk", x, x),
        ),
        (
            ValueError,
            "label j has extent 3 in operand 0 but 4 in operand 1",
            lambda: einfold.einsum("ij,j", x, [1] * 4),
        ),
        (ValueError, "operand 0 has 2 axes", lambda: einfold.einsum("i", x)),
        (ValueError, r"block \(0,\) has shape \(2,\)", lambda: BlockTensor([[1]], {(0,): np.ones(2)})),
        (ValueError, "outside axis 0", lambda: BlockTensor([[1]], {(1,): np.ones(1)})),
        (ValueError, "negative", lambda: BlockTensor([[-1]], {})),
        (ValueError, "other sections", lambda: x + x.permute()),
        (ValueError, "out lacks", lambda: einfold.einsum("i", y + y.from_dense(np.ones(3), [[3]]), out=y)),
        (TypeError, "floats or complex", lambda: BlockTensor([[1]], {(0,): np.ones(1, int)})),
        (TypeError, "semiring needs dense", lambda: einfold.einsum("ij,kj", x, x, semiring="max-plus")),
        (TypeError, "to_dense", lambda: np.asarray(x)),
    ]
    for error, message, call in cases:
        with pytest.raises(error, match=message):
            call()


def test_charges_give_the_allowed_blocks() -> None:
    charges = np.random.default_rng(6).integers(-2, 3, (4, 5, 2))
    x = BlockTensor.from_charges([[1, 2, 3, 1, 2]] * 4, charges, total=(1, -1), moduli=(1, 3), fill=np.ones)
    sums = {at: charges[range(4), at].sum(0) for at in np.ndindex(5, 5, 5, 5)}
    assert list(x.blocks) == [at for at, total in sums.items() if (total[0], total[1] % 3) == (1, 2)]
    assert x.norm() ** 2 == pytest.approx(sum(math.prod(block.shape) for block in x.blocks.values()))


def test_a_tensor_with_no_axis_is_its_number() -> None:
    x = BlockTensor.from_dense(np.eye(5), [[2, 3]] * 2)
    five, zero = einfold.einsum("ii", x), einfold.einsum("ii", x * 0)
    assert five and not zero and zero == 0 and five != zero and zero < 1 <= five and five in {five}
    assert [five + 1, 1 + five, five - 1, 1 - five, 10 / five, five**2, abs(-five)] == [6, 6, 4, -4, 2, 25, 5]
    assert f"{five:.2f}" == "5.00" and f"{x}" == repr(x)
    for refused in (bool, abs, lambda own: own == x, lambda own: own + 1):
        with pytest.raises(TypeError, match="use `to_dense`"):
            refused(x)


def test_blocks_change_in_place_and_a_copy_does_not() -> None:
    x = BlockTensor.from_dense(np.eye(3), [[1, 2]] * 2)
    kept = x.copy()
    x.blocks[0, 0] *= 2
    x.blocks[1, 1] = 3
    assert x.values.tolist() == [2, 3, 3, 3, 3] and kept.values.tolist() == [1, 1, 0, 0, 1]
    with pytest.raises(KeyError):
        x.blocks[0, 1] = 1
    with pytest.raises(TypeError, match="charges must be integers"):
        BlockTensor.from_charges([[1, 1]], [[-0.5, 0.5]])


def test_arrays_of_tenpy_go_there_and_back() -> None:
    npc = pytest.importorskip("tenpy.linalg.np_conserved")
    leg = npc.LegCharge.from_qflat(npc.ChargeInfo([1, 2]), [[0, 0], [0, 0], [1, 1], [2, 0], [2, 0], [0, 0]]).bunch()[1]
    array = npc.Array.from_func(np.random.default_rng(7).normal, [leg, leg, leg.conj()], float, [1, 1], shape_kw="size")
    x = BlockTensor.from_tenpy(array.iset_leg_labels(["a", "b", "c"]))
    assert np.array_equal(x.to_dense(), array.to_ndarray())
    assert x.to_tenpy().get_leg_labels() == ["a", "b", "c"]
    result = einfold.einsum("abc,dec->abde", x, x.conj()).to_tenpy()
    result.test_sanity()
    assert npc.norm(result - npc.tensordot(array, array.conj(), (2, 2)).idrop_labels()) < 1e-12
    with pytest.raises(ValueError, match="has the charge"):
        x.to_tenpy([leg] * 3)


def test_unrelated_contractions_run_in_one_call(engine: str) -> None:
    rng, calls = np.random.default_rng(8), list[tuple[Any, ...]]()
    for i, j, k in [*rng.integers(0, 40, (30, 3)), (1, 1, 1)]:
        calls += [("ij,jk", draw(rng, (i, j)), draw(rng, (k, j)).T), ("ii", draw(rng, (i, i)))]
    calls += [("i,i->i", np.ones(n), np.ones(1)) for n in (2, 3)] + [
        ("i,i", np.arange(n), np.arange(n)) for n in (2, 3)
    ]
    results = einfold.contract_each(calls, device=engine)
    for call, result in zip(calls, results, strict=True):
        np.testing.assert_array_equal(result, np.einsum(*call), strict=True)
    assert results[0].base is results[2].base is not None
    with pytest.raises(ValueError, match="label i has extent 2"):
        einfold.contract_each([("i,i", np.ones(2), np.ones(n)) for n in (2, 3)])


def test_gradients_agree_with_dense_ones(device: str) -> None:
    import torch

    rng = np.random.default_rng(9)
    for case in range(60):
        expression, given, _ = network(rng, DTYPES[case % 2])
        leaves = [torch.tensor(getattr(x, "values", x), device=device, requires_grad=True) for x in given]
        operands = [x.with_values(y) if isinstance(x, BlockTensor) else y for x, y in zip(given, leaves, strict=True)]
        wholes = [torch.tensor(dense(x) + 0j, device=device, requires_grad=True) for x in given]
        result = einfold.einsum(expression, *operands).to_dense()
        weights = torch.tensor(draw(rng, result.shape, "complex128"), device=device)
        found = torch.autograd.grad((result * weights).sum().real, leaves)
        exact = torch.autograd.grad((torch.einsum(expression, *wholes) * weights).sum().real, wholes)
        for x, leaf, gradient, whole in zip(given, leaves, found, exact, strict=True):
            whole = (whole if leaf.is_complex() else whole.real).numpy(force=True)
            whole = BlockTensor.from_dense(whole, x.sections, x.blocks).values if isinstance(x, BlockTensor) else whole
            assert np.array_equal(gradient.numpy(force=True), whole), expression


def test_a_gradient_keeps_a_limit_below_its_cotangent(device: str) -> None:
    import torch

    x = tensor(np.random.default_rng(10), "iaj", {"i": [20, 30], "a": [3, 4], "j": [10, 15]})
    values = torch.tensor(x.values, device=device, requires_grad=True)
    results = [einfold.einsum("iaj,kbj->ikab", *[x.with_values(values)] * 2, max_bytes=n) for n in (None, 200_000)]
    assert results[0].values.nbytes > 200_000
    assert torch.equal(*(torch.autograd.grad(result.values.sum(), values)[0] for result in results))


def test_autograd_follows_blocks_to_any_order(device: str) -> None:
    import torch

    def function(first: Any, second: Any, vector: Any) -> Any:
        x = BlockTensor([[1, 2], [1, 2]], {(0, 1): first, (1, 1): second})
        y = einfold.einsum("ij,jj,ij->ji", x.conj(), x, vector) + 2 * x + BlockTensor(x.sections, {})
        return y.norm() + y.dot(x) + y.blocks[1, 1].sum() + sum(block.sum() for block in y.blocks.values())

    forms = [((1, 2), torch.complex128), ((2, 2), torch.complex128), ((1, 3), torch.float64)]
    inputs = tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape, dtype in forms)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    assert torch.allclose(torch.vmap(function)(*(x[None] for x in inputs))[0], function(*inputs))


def test_blocks_of_torch_stay_there(device: str) -> None:
    import torch

    x = BlockTensor([[1, 2]] * 2, {(1, 1): torch.ones(2, 2, dtype=torch.bfloat16)}).to(device)
    (block,) = einfold.einsum("ij,jk", x, x).blocks.values()
    assert (block.dtype, block.device.type, block.tolist()) == (torch.bfloat16, device, [[2, 2], [2, 2]])
    assert einfold.einsum("ij,jk", x, BlockTensor(x.sections, {})).to_dense().dtype == torch.bfloat16
    results = einfold.contract_each([("i,i", *[torch.ones(n, device=device)] * 2) for n in (2, 3)])
    assert [result.item() for result in results] == [2, 3]
    with pytest.raises(TypeError, match=r"operand 1 is a numpy\.ndarray"):
        einfold.einsum("ij,j", x, np.ones(3))


@pytest.mark.parametrize("name", ["jax.numpy", "array_api_strict", "cupy"])
def test_blocks_of_other_libraries_stay_there(name: str) -> None:
    module = pytest.importorskip(name)
    block = module.ones((2, 2), dtype=module.float32)
    x = BlockTensor([[1, 2]] * 2, {(1, 1): block})
    result = einfold.einsum("ij,jk", x, x.conj() + x.permute())
    assert type(result.blocks[1, 1]) is type(result.to_dense()) is type(block)
    assert (float(result.norm()), float(result.dot(x))) == (8, 16)


def test_a_compiled_function_may_contract_blocks() -> None:
    torch = pytest.importorskip("torch")
    x = BlockTensor([[1, 2]] * 2, {(1, 1): torch.ones(2, 2)})
    compiled = torch.compile(lambda x: einfold.einsum("ij,jk", x, x).values.sum(), backend="eager")
    assert compiled(x) == 8
