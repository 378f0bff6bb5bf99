"""8-bit operands and results, from each library."""

import tracemalloc

import numpy as np
import pytest

import einfold

ml_dtypes = pytest.importorskip("ml_dtypes")
FP8 = ["float8_e4m3fn", "float8_e5m2"]
MATRIX = np.array([[1.0, 2.0], [3.0, 4.0]])
SQUARE = MATRIX @ MATRIX


@pytest.mark.parametrize("name", FP8)
def test_conversions_are_those_of_ml_dtypes(name: str) -> None:
    codes = np.arange(256, dtype=np.uint8).view(name)
    np.testing.assert_array_equal(einfold.einsum("i->i", codes, dtype=np.float32), codes.astype(np.float32))
    values = np.random.default_rng(0).standard_normal(4000, np.float32) * np.logspace(-6, 6, 4000, dtype=np.float32)
    with np.errstate(all="ignore"):
        expected = values.astype(name).astype(np.float32)
    rounded = einfold.einsum("i->i", values, dtype=name)
    assert rounded.dtype == name
    np.testing.assert_array_equal(rounded.astype(np.float32), expected)


@pytest.mark.parametrize("name", FP8)
def test_numpy_results_are_bfloat16_unless_asked_for(name: str) -> None:
    a = MATRIX.astype(name)
    for out, dtype in [(None, "bfloat16"), *((np.zeros((2, 2), own), own) for own in ("bfloat16", "float32", name))]:
        result = einfold.einsum("ij,jk->ik", a, a, out=out)
        assert result.dtype == dtype and (out is None or result is out)
        np.testing.assert_array_equal(result.astype(float), SQUARE.astype(dtype).astype(float))
    assert einfold.einsum("ij,jk->ik", a, MATRIX.astype(np.float16)).dtype == np.float16


def test_a_result_of_another_dtype_keeps_the_operands_order() -> None:
    a = np.asfortranarray(MATRIX, np.int8)
    result = einfold.einsum("ij,jk->ik", a, a, dtype=np.int32)
    np.testing.assert_array_equal(result, SQUARE.astype(np.int32), strict=True)
    assert result.flags.f_contiguous


def test_bytes_are_summed_in_a_wider_integer_with_no_copy() -> None:
    rng = np.random.default_rng(1)
    a, b = rng.integers(-128, 128, (8, 1 << 15), np.int8), rng.integers(0, 256, (8, 1 << 15), np.uint8)
    expected = np.einsum("ik,jk->ij", a, b, dtype=np.int32)
    tracemalloc.start()
    results = einfold.einsum("ik,jk->ij", a, b, dtype=np.int32), einfold.einsum("ik,jk", a, b, out=0 * expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes
    for result in results:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", FP8)
def test_torch(name: str) -> None:
    torch = pytest.importorskip("torch")
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        wide = torch.tensor(MATRIX, device=device, dtype=torch.bfloat16, requires_grad=True)
        a = wide.detach().to(getattr(torch, name))
        for other in (a, wide):
            for dtype in (None, torch.float32, a.dtype):
                result = einfold.einsum("ij,jk->ik", a, other, dtype=dtype)
                assert result.dtype == (dtype or torch.bfloat16)
                assert result.float().tolist() == torch.tensor(SQUARE).to(result.dtype).float().tolist()
        einfold.einsum("ij,jk->", a, wide).backward()
        assert wide.grad.tolist() == [[4, 4], [6, 6]]
        whole = torch.full((3,), -100, dtype=torch.int8, device=device)
        assert einfold.einsum("i,i", whole, whole, dtype=torch.int32).item() == 30000


@pytest.mark.parametrize("name", FP8)
def test_jax(name: str) -> None:
    jax, drop_in = pytest.importorskip("jax"), pytest.importorskip("einfold.jax")
    a, wide = jax.numpy.asarray(MATRIX, name), jax.numpy.asarray(MATRIX, "bfloat16")
    product = lambda x, y: einfold.einsum("ij,jk->ik", x, y)  # noqa: E731
    result = jax.jit(product)(a, a)
    assert result.dtype == "bfloat16" and result.tolist() == SQUARE.tolist()
    assert "convert_element_type" not in str(jax.make_jaxpr(product)(a, wide))
    gradients = jax.grad(lambda x, y: product(x, y).sum(), (0, 1))(a, wide)
    assert [(x.dtype, x.astype("float32").tolist()) for x in gradients] == [
        (a.dtype, [[3, 7], [3, 7]]),
        (wide.dtype, [[4, 4], [6, 6]]),
    ]
    assert drop_in.einsum("ij,jk", a, a).dtype == name
    assert drop_in.einsum("ij,jk", a, a, preferred_element_type="float32").tolist() == SQUARE.tolist()
    whole = jax.numpy.full(3, -100, "int8")
    assert drop_in.einsum("i,i", whole, whole, preferred_element_type="int32").item() == 30000


def test_dask_sums_in_float32() -> None:
    array = pytest.importorskip("dask.array")
    ones = array.from_array(np.ones(512, FP8[0]), chunks=32)
    result = einfold.einsum("i,i", ones, ones)
    assert result.dtype == "bfloat16" and float(result) == 512


def test_a_formula_reads_them() -> None:
    result = einfold.formula("y[i,k] = sum[j](a[i,j] * a[j,k])")(a=MATRIX.astype(FP8[0]))
    assert result.dtype == "bfloat16" and result.tolist() == SQUARE.tolist()
