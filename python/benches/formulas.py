"""Times formulas beside the fastest way that eager PyTorch has to compute each."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import median_seconds
from torch.nn.functional import scaled_dot_product_attention, silu

import einfold

ATTENTION = """
    S[b,h,q,k] = sum[d](Q[b,h,q,d] * K[b,h,k,d]) * 0.1
    O[b,h,q,d] = sum[k](softmax[k](where(k <= q, S[b,h,q,k], -inf)) * V[b,h,k,d])"""
Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def cases(device: str) -> Iterator[Case]:
    """Each name, with our call and PyTorch's. The CPU has less work, and all of it in f32."""
    shrink, narrow = (1, torch.bfloat16) if device == "cuda" else (8, torch.float32)

    def case(name: str, text: str, peer: Callable[..., Any], dtype: Any, **shapes: tuple[int, ...]) -> Case:
        operands = {key: torch.randn(shape, dtype=dtype, device=device) for key, shape in shapes.items()}
        ours, theirs = functools.partial(einfold.formula(text), **operands), functools.partial(peer, *operands.values())
        if "gradients" not in name:
            return name, ours, theirs
        wanted = [operand.requires_grad_() for operand in operands.values()]
        grad = functools.partial(torch.autograd.grad, inputs=wanted, grad_outputs=torch.randn_like(theirs()))
        return name, lambda: grad(ours()), lambda: grad(theirs())

    heads = dict.fromkeys("QKV", (8 // shrink, 8, 8192 // shrink, 128))
    causal = functools.partial(scaled_dot_product_attention, is_causal=True, scale=0.1)
    yield case("causal attention", ATTENTION, causal, narrow, **heads)
    yield case("the same with its gradients", ATTENTION, causal, narrow, **heads)
    tokens = 16384 // shrink**2
    text = "Z[t] = logsumexp[v](sum[m](X[t,m] * W[v,m]))"
    yield case(
        "log-sum-exp of logits", text, lambda x, w: (x @ w.T).logsumexp(1), narrow, X=(tokens, 512), W=(32000, 512)
    )
    text, weights = (
        "Y[t,f] = silu(sum[m](X[t,m] * G[m,f])) * sum[m](X[t,m] * U[m,f])",
        dict.fromkeys("GU", (1024, 2816)),
    )
    yield case("gated layer", text, lambda x, g, u: silu(x @ g) * (x @ u), narrow, X=(tokens, 1024), **weights)
    text, points = "best[n] = argmin[c](sum[d]((X[n,d] - C[c,d])**2))", (500_000 // shrink**2, 16)
    yield case("nearest centre", text, lambda x, c: torch.cdist(x, c).argmin(1), torch.float32, X=points, C=(2048, 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    print(f"{'microseconds':30}{'einfold':>10}{'PyTorch':>10}{'speed-up':>10}")
    for name, *calls in cases(device):
        ours, theirs = median_seconds(calls, lambda _: torch.cuda.synchronize() if device == "cuda" else None)
        print(f"{name:30}{ours * 1e6:10.0f}{theirs * 1e6:10.0f}{theirs / ours:10.2f}", flush=True)


if __name__ == "__main__":
    main()
