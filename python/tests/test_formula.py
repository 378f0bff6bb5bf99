"""Formulas against NumPy's own arithmetic, and in PyTorch and JAX."""

import itertools
import pickle
import re
from typing import Any

import numpy as np
import pytest

import einfold

ATTENTION = """
    S[q,k] = sum[d](Q[q,d] * K[k,d]) * scale
    O[q,d] = sum[k](softmax[k](where(k <= q, S[q,k], -inf)) * V[k,d])
"""
DTYPES = ["bool", "int8", "uint8", "int32", "uint64", "float16", "float32", "float64", "complex64"]
FUNCTIONS = {name: getattr(np, name) for name in ["abs", "exp", "sqrt", "conj", "real", "imag", "maximum", "where"]}


def attention(xp: Any, Q: Any, K: Any, V: Any, scale: Any) -> Any:
    weights = xp.tril(xp.exp(Q @ K.T * scale))
    return weights / weights.sum(1)[:, None] @ V


def operands(dtype: Any = np.float64) -> Any:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((6, 4)).astype(dtype) for name in "QKV"}


@pytest.mark.parametrize(
    "expression",
    [
        *(f"x {operator} y" for operator in ["+", "-", "*", "/", "**", "==", "!="]),
        *(f"x * {number} + y" for number in ["2", "2.5", "2j", "True"]),
        *(f"{name}(x) * y" for name in ["abs", "exp", "sqrt", "real", "imag", "-"]),
        "where(x, y, 3)",
        "(x != y) * x ** 3",
    ],
)
def test_values_and_dtypes_are_numpys(expression: str) -> None:
    f = einfold.formula("z[i] = " + re.sub(r"\b([xy])\b", r"\1[i]", expression))
    for first, second in itertools.product(DTYPES, repeat=2):
        x, y = np.array([0, 1, 3, 5]).astype(first), np.array([2, 1, 3, 1]).astype(second)
        given = {"x": x, "y": y} | ({"True": True} if "True" in expression else {})
        try:
            want = eval(expression, FUNCTIONS | {"x": x, "y": y})
        except TypeError:
            with pytest.raises(ValueError, match="bools have no minus"):
                f(**given)
            continue
        got = f(**given)
        assert got.dtype == want.dtype, (first, second)
        half = want.dtype == np.float16 or (expression.startswith(("exp", "sqrt")) and x.itemsize <= 2)
        np.testing.assert_allclose(got, want, rtol=2e-3 if half else 1e-5, atol=1e-6, err_msg=f"{first} {second}")


def test_numpy_arrays_with_any_strides_numbers_and_several_results() -> None:
    given = operands()
    given["K"] = np.asfortranarray(given["K"])[::-1].astype(">f8")
    f = einfold.formula(ATTENTION)
    assert (f.operands, f.results) == (("Q", "K", "scale", "V"), ("O",))
    np.testing.assert_allclose(f(**given, scale=0.5), attention(np, **given, scale=0.5))
    both = pickle.loads(pickle.dumps(einfold.formula(ATTENTION, outputs=["O", "S"], constants={"scale": 2})))
    output, scores = both(**given)
    np.testing.assert_allclose(output, attention(np, **given, scale=2))
    np.testing.assert_allclose(scores, given["Q"] @ given["K"].T * 2)
    assert "{S" in f.explain(**given, scale=1.0)
    assert einfold.formula("y = sum[i](i * n)", extents={"i": 4})(n=2) == 12
    scaled = einfold.formula("y[i] = a[i] * s")
    with pytest.raises(ValueError, match="300 does not fit i8"):
        scaled(a=np.ones(2, np.int8), s=300)
    with pytest.raises(OverflowError, match=f"{10**20} does not fit i64"):
        scaled(a=np.ones(2), s=10**20)


def test_constant_positions_serve_every_shape_and_dtype() -> None:
    to = np.array([2, 0, 2])
    spread = pickle.loads(pickle.dumps(einfold.formula("Y[to[e]:e, f] = X[e,f]", constants={"to": to})))
    for width in [*range(1, 12), 1]:
        X = np.arange(3 * width).reshape(3, width).astype("float32" if width % 2 else "int64")
        np.testing.assert_array_equal(spread(X=X), [X[1], 0 * X[1], X[0] + X[2]])
    stray = einfold.formula("y[e] = x[at[e]]", constants={"at": to})
    with pytest.raises(IndexError, match="gives position 2"):
        stray(x=np.ones(2))
    assert stray(x=np.arange(3.0)).tolist() == [2.0, 0.0, 2.0]


def test_bad_calls_name_their_cause() -> None:
    f, given = einfold.formula(ATTENTION), operands()
    with pytest.raises(ValueError, match=r"index k is neither(.|\n)*\^"):
        einfold.formula("y[i] = A[i,k]")
    with pytest.raises(IndexError, match=r"`ids\[i\]` gives position -1, but axis 0 of x has extent 2"):
        einfold.formula("y[i] = x[ids[i]]")(x=[1.0, 2.0], ids=[1, -1])
    with pytest.raises(ValueError, match="is not a name"):
        einfold.formula("y[i] = i", extents={"i max_bytes=1": 2})
    with pytest.raises(TypeError, match="'scale' is missing"):
        f(**given)
    with pytest.raises(TypeError, match="'scale' is None"):
        f(**given, scale=None)
    with pytest.raises(TypeError, match="constants is a list, but must map names"):
        einfold.formula(ATTENTION, constants=[given["K"]])
    for stray in (given["K"], np.array(3), np.empty(0), {"K"}, "K", 3):
        with pytest.raises(TypeError, match="extents is a .*, but must map names"):
            einfold.formula(ATTENTION, extents=stray)
    with pytest.raises(TypeError, match="takes no operand 'W'"):
        f(**given, scale=1, W=2)
    with pytest.raises(TypeError, match="MaskedArray"):
        f(**given, scale=np.ma.array(1.0))
    with pytest.raises(ValueError, match="index k has extent 6 in K but 5 in V"):
        f(**given | {"V": given["V"][1:]}, scale=1)
    with pytest.raises(MemoryError):
        einfold.formula(ATTENTION, max_bytes=1)(**given, scale=1)


def test_pytorch_differentiates_twice_and_compiles() -> None:
    import torch

    f = einfold.formula(ATTENTION)
    Q, K, V = (torch.tensor(x, requires_grad=True) for x in operands().values())
    want = attention(torch, Q, K, V, 0.5)

    def call(Q: Any, K: Any, V: Any) -> Any:
        return f(Q=Q, K=K, V=V, scale=0.5)

    for got in (torch.compile(call, backend="aot_eager", fullgraph=True)(Q, K, V), call(Q, K, V)):
        torch.testing.assert_close(got, want)
        gradients = [torch.autograd.grad(y.square().sum(), (Q, V), retain_graph=True) for y in (got, want)]
        torch.testing.assert_close(*gradients)
    assert torch.autograd.gradgradcheck(call, (Q, K, V), fast_mode=True)
    with torch.no_grad():
        assert call(Q.bfloat16(), K.bfloat16(), V.bfloat16()).dtype == torch.bfloat16
    both = einfold.formula("y[i] = abs(z[i]) * conj(z[i]) * x[i]; at = argmax[i](x[i])")
    z, x = (
        torch.randn(3, dtype=torch.complex128, requires_grad=True),
        torch.randn(3, dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda z, x: both(z=z, x=x), (z, x))


def test_pytorch_gathers_scatters_and_convolves(device: str) -> None:
    import torch

    def draw(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    def check(got: Any, want: Any, *operands: Any) -> None:
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), operands) for y in (got, want)))

    X, w, (src, dst) = draw(50, 7), draw(3000), torch.randint(50, (2, 3000), device=device)
    passing = einfold.formula("Y[dst[e]:n, f] = w[e] * X[src[e],f]", {"n": 50}, constants={"dst": dst})
    check(passing(X=X, w=w, src=src), torch.zeros_like(X).index_add(0, dst, w[:, None] * X[src]), X, w)
    image, filters = draw(2, 3, 9, 8), draw(4, 3, 3, 3)
    text = "Y[n,o,y,x] = sum[c,r,s](pad(X[n, c, 2*y+r-1, x+s-1], 0) * W[o,c,r,s])"
    got = einfold.formula(text, extents={"y": 5, "x": 8})(X=image, W=filters)
    check(got, torch.nn.functional.conv2d(image, filters, stride=(2, 1), padding=1), image, filters)
    with pytest.raises(IndexError, match="gives position 50"):
        passing(X=X, w=w, src=src.index_fill(0, src[:1], 50))
        passing.check()
    passing(X=X, w=w, src=src)
    passing.check()


def test_jax_jits_differentiates_and_maps() -> None:
    import jax
    import jax.numpy as jnp

    f = einfold.formula(ATTENTION)
    Q, K, V = map(jnp.asarray, operands(np.float32).values())

    def ours(Q: Any, scale: Any) -> Any:
        return f(Q=Q, K=K, V=V, scale=scale)

    def theirs(Q: Any, scale: Any) -> Any:
        return attention(jnp, Q, K, V, scale)

    for transform in (
        lambda g: g(Q, 0.5),
        lambda g: jax.jit(g)(Q, 0.5),
        lambda g: jax.jit(jax.grad(lambda Q: (g(Q, 0.5) ** 2).sum()))(Q),
        lambda g: jax.grad(lambda scale: (g(Q, scale) ** 2).sum())(0.5),
        lambda g: jax.vmap(lambda Q: g(Q, 1))(jnp.stack([Q, -Q])),
    ):
        np.testing.assert_allclose(transform(ours), transform(theirs), rtol=1e-4, atol=1e-5)
    positions = jax.jit(lambda Q: einfold.formula("at[q] = argmax[d](Q[q,d])  # last")(Q=Q))(Q)
    assert positions.dtype == Q.argmax(1).dtype
    np.testing.assert_array_equal(positions, Q.argmax(1))
    z, cube = Q[0] + 1j * Q[1], einfold.formula("y = sum[i](real(z[i]**3))")
    np.testing.assert_allclose(jax.grad(lambda z: cube(z=z))(z), jax.grad(lambda z: (z**3).real.sum())(z), rtol=1e-5)


def test_pytorch_maps_and_differentiates_forward() -> None:
    import torch

    f, (Q, K, V) = einfold.formula(ATTENTION), map(torch.tensor, operands().values())

    def ours(Q: Any) -> Any:
        return f(Q=Q, K=K, V=V, scale=0.5).square().sum()

    def theirs(Q: Any) -> Any:
        return attention(torch, Q, K, V, 0.5).square().sum()

    for transform in (torch.func.jacfwd, torch.func.jacrev, torch.func.hessian):
        torch.testing.assert_close(transform(ours)(Q), transform(theirs)(Q))
    for batch in (torch.stack([Q, -Q], 1), torch.stack([Q], 1)[:, :0]):
        want = [theirs(member).item() for member in batch.unbind(1)]
        assert torch.vmap(ours, 1)(batch).tolist() == pytest.approx(want)
    both = einfold.formula("y[i] = abs(z[i]) * conj(z[i]) * x[i]; twice[i] = 2 * x[i]; at = argmax[i](x[i])")
    z, x = (torch.randn(3, dtype=dtype, requires_grad=True) for dtype in (torch.complex128, torch.float64))
    assert torch.autograd.gradcheck(lambda z, x: both(z=z, x=x), (z, x), check_forward_ad=True, check_batched_grad=True)


def test_an_index_plus_zero_may_cover_a_part_of_its_axis() -> None:
    steps = einfold.formula("y[t] = x[t+1] - x[t+0]", extents={"t": 2})
    assert steps(x=[1.0, 3.0, 7.0]).tolist() == [2.0, 4.0]
