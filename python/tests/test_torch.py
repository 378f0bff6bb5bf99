"""Autograd."""

from typing import Any

import pytest

import einfold

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
einsum = pytest.importorskip("einfold.torch").einsum

CASES: dict[str, list[tuple[int, ...]]] = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "ij,jk,kl,l": [(2, 3), (3, 4), (4, 2), (2,)],
    "iij,jk,kl,lm,,n->n": [(2, 2, 3), (3, 1), (2, 2), (2, 3), (), (2,)],
    "ii->i": [(3, 3)],
    "iji,j->": [(3, 2, 3), (2,)],
    "ij,k->j": [(2, 3), (4,)],
    "ij,ij->i": [(1, 3), (2, 1)],
    "...ij,...j->...i": [(2, 1, 2, 3), (4, 3)],
    "...i,i->i": [(2, 3), (3,)],
    ",i": [(), (3,)],
    "ij,j": [(2, 0), (0,)],
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> Any:
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("expression", CASES)
def test_gradcheck(expression: str, dtype: str, device: str) -> None:
    xs = [torch.randn(s, dtype=getattr(torch, dtype), device=device, requires_grad=True) for s in CASES[expression]]
    torch.testing.assert_close(einsum(expression, *xs), torch.einsum(expression, *xs))
    assert torch.autograd.gradcheck(lambda *xs: einsum(expression, *xs), xs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *xs: einsum(expression, *xs), xs, fast_mode=True)


def test_mixed_dtypes_and_operands_that_need_no_gradient(device: str) -> None:
    real = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    fixed = torch.randn(4, 4, dtype=torch.complex128, device=device)
    assert torch.autograd.gradcheck(lambda x: einfold.einsum("ij,jk,lk", x, fixed, x), [real])
    assert torch.autograd.gradcheck(lambda x: einfold.contract("ij,jk,kl,ml", x, fixed, fixed.mH, x), [real])


def test_lazy_conjugates_and_negations(device: str) -> None:
    z = torch.randn(3, 3, dtype=torch.complex64, device=device)
    torch.testing.assert_close(einsum("ij,jk", [z.mH, z]), z.mH @ z)
    torch.testing.assert_close(einsum(z.conj().imag, [0, 1], [1]), -z.imag.sum(0))


def test_autocast(device: str) -> None:
    a = torch.ones(8, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = einsum("ij,jk", a, a)
    result.sum().backward()
    assert result.dtype == torch.bfloat16 and (result == 8).all()
    assert a.grad.dtype == torch.float32 and (a.grad == 16).all()


def test_autograd_notices_a_write_through_out(device: str) -> None:
    x, saved = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    loss = (x * saved).sum()
    einfold.einsum("i,i->i", x.detach(), x.detach(), out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_on_two_devices_are_refused() -> None:
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    for places in (["cpu", "cuda"], ["cuda", "cpu"]):
        with pytest.raises(ValueError, match="is on c.*, but the work is on c"):
            einsum("i,i", *[torch.ones(3, device=place) for place in places])


def test_absent_tangents_and_unusual_cotangents(device: str) -> None:
    a, b = torch.tensor([float("inf"), 1.0], device=device), torch.tensor([2.0, 3.0], device=device)
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        assert forward.unpack_dual(einsum("i,i->i", forward.make_dual(a, b), b)).tangent.tolist() == [4, 9]
    (gradient,) = torch.autograd.grad(einsum("i,i->i", b.requires_grad_(), b).abs().sum(), b, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), b)[0].tolist() == [2, 2]
    torch.nn.functional.embedding(torch.tensor([0], device=device), einsum("i,j", b, b), sparse=True).sum().backward()
    assert b.grad.tolist() == [7, 2]


@pytest.mark.filterwarnings("ignore")
def test_tracers_are_refused() -> None:
    make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
    for trace in filter(None, [lambda f, x: make_fx(f)(x), getattr(torch.jit, "trace", None)]):
        with pytest.raises(TypeError, match="cannot be traced"):
            trace(lambda x: einsum("i,i->i", x, x), torch.ones(2))
