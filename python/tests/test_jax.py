"""JAX's transforms, through XLA's custom call."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einfold

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp, einsum = jax.numpy, pytest.importorskip("einfold.jax").einsum

CASES: dict[str, list[tuple[int, ...]]] = {
    "ij,jk": [(2, 3), (3, 4)],
    "...i,ij,...j->...": [(2, 1, 3), (3, 4), (5, 4)],
    "iji,k,->ji": [(2, 3, 2), (4,), ()],
    "ij,ij->i": [(1, 3), (2, 1)],
    "ij,j": [(2, 0), (0,)],
}


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def platform(request: pytest.FixtureRequest) -> Iterator[str]:
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX finds no GPU")
    with jax.default_device(device), jax.enable_x64(True):
        yield request.param


def draw(shapes: list[tuple[int, ...]], unit: complex = 0) -> list[Any]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape) + unit * rng.standard_normal(shape)) for shape in shapes]


def assert_all_close(got: Any, want: Any) -> None:
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("unit", [0, 1j])
@pytest.mark.parametrize("expression", CASES)
def test_derivatives_and_batches(expression: str, unit: complex) -> None:
    operands = draw(CASES[expression], unit)
    # With a complex unit, one real operand stands among complex ones.
    operands[0] = operands[0].real
    (batch,) = draw([(*CASES[expression][-1], 3)], unit)

    def results(call: Any) -> Any:
        own = functools.partial(call, expression)
        gradient = jax.grad(lambda *xs: jnp.sin(own(*xs)).real.sum(), tuple(range(len(operands))))
        axes = (*[None] * (len(operands) - 1), -1)
        return jax.jvp(own, operands, operands), jax.vmap(gradient, axes)(*operands[:-1], batch)

    assert_all_close(jax.jit(lambda: results(einfold.einsum))(), jax.jit(lambda: results(jnp.einsum))())


def test_scan_hessians_and_eager_transforms() -> None:
    w, xs = draw([(3, 3), (5, 3)])

    def results(call: Any) -> Any:
        def loss(w: Any) -> Any:
            step = jax.checkpoint(lambda state, x: (jnp.tanh(call("i,ij,j->j", state, w, x)), None))
            return jax.lax.scan(step, xs[0], xs)[0].sum()

        with jax.disable_jit():
            eager = jax.grad(lambda w: call("ij,ji", w, w))(w)
        return jax.jit(jax.hessian(loss))(w), eager, jax.vmap(lambda x: call("i,ij", x, np.eye(3)))(xs)

    assert_all_close(results(einsum), results(jnp.einsum))


def test_it_is_one_custom_call() -> None:
    program = jax.jit(lambda x: einfold.einsum("ij,jk,kl->li", x, x, x)).lower(jnp.ones((4, 4))).compile().as_text()
    assert program.count('custom_call_target="einfold_einsum"') == 1
    assert "callback" not in program and " copy(" not in program and " transpose(" not in program


def test_jaxs_own_keywords_and_dtypes() -> None:
    narrow, whole = jnp.full((2, 300), 1 + 2**-7, jnp.bfloat16), jnp.full((2, 300), 100, jnp.int8)
    calls: list[tuple[Any, dict[str, Any]]] = [
        ((narrow, narrow), {"preferred_element_type": jnp.float32}),
        ((whole, whole), {"preferred_element_type": jnp.int32}),
        ((whole, narrow.astype("f4")), {"precision": "highest"}),
        ((whole.astype("i4"), narrow.astype("f4")), {"precision": jax.lax.Precision.DEFAULT}),
    ]
    for operands, keywords in calls:
        assert_allclose(einsum("ij,kj", *operands, **keywords), jnp.einsum("ij,kj", *operands, **keywords), strict=True)
    assert einsum(",ij->i", 2.0, narrow).dtype == jnp.bfloat16
    assert einfold.einsum("ij,kj", whole, whole, preferred_element_type="int32", precision="high")[0, 0] == 3_000_000


def test_dtypes_that_the_engine_lacks_go_to_jax() -> None:
    x = jnp.arange(4).reshape(2, 2).astype(jnp.float8_e4m3fnuz)
    result = einsum("ij,jk", x, x, preferred_element_type="f4", out=None, out_sharding=None)
    assert_allclose(result, np.array([[2, 3], [6, 11]], "f4"), strict=True)
    assert einsum("ij->ji", x.astype("f4"), preferred_element_type=x.dtype).dtype == x.dtype
    with pytest.raises(TypeError, match="semiring needs.*float8"):
        einsum("ij,jk", x, x, semiring="max-plus")


def test_errors_come_while_tracing() -> None:
    x = jnp.ones((6, 6))
    with pytest.raises(ValueError, match="label j"):
        jax.make_jaxpr(lambda x: einsum("ij,jk", x, x[:2]))(x)
    with pytest.raises(MemoryError):
        jax.make_jaxpr(lambda x: einsum("ab,ac,ad,bc,bd,cd->", *[x] * 6, max_bytes=1))(x)
    with pytest.raises(ValueError, match="only a sum of products"):
        jax.grad(lambda x: einsum("ij,ij", x, x, semiring="max-plus"))(x)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.make_jaxpr(lambda x: einfold.einsum("ij,ij", x, x, rescale=True))(x)


def test_an_error_in_the_custom_call_reaches_the_caller() -> None:
    call = jax.ffi.ffi_call("einfold_einsum", jax.ShapeDtypeStruct((), "f8"))
    with pytest.raises(Exception, match="einfold: `colour=red` is no option"):
        call(jnp.ones(3), expression="i->", options="colour=red;").block_until_ready()


def test_several_devices(platform: str, in_new_process: Any) -> None:
    if platform != "cpu":
        pytest.skip("the devices are made of the CPU")
    in_new_process("""
        import jax, numpy as np, einfold
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = Mesh(jax.devices("cpu"), ("rows",))
        x, w = np.arange(12, dtype="f4").reshape(4, 3), np.ones((3, 3), "f4")
        spread = jax.device_put(x, NamedSharding(mesh, P("rows")))
        assert (einfold.einsum("ij,jk", spread, w) == x @ w).all()
        specs = {"in_specs": (P("rows"), P()), "out_specs": P("rows")}
        mapped = jax.shard_map(lambda x, w: einfold.einsum("ij,jk", x, w), mesh=mesh, **specs)
        assert (jax.jit(jax.grad(lambda w: mapped(spread, w).sum()))(w) == x.sum(0)[:, None]).all()
        import einfold.jax
        with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=mesh.devices)):
            result = einfold.jax.einsum("ij,jk", jax.device_put(x, P("rows")), w, out_sharding=P("rows"))
        assert result.sharding.spec[0] == "rows" and (np.asarray(result) == x @ w).all()
    """)
