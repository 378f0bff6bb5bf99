"""Times formulas beside the fastest way that eager PyTorch has to compute each."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import median_seconds
from torch.nn.functional import conv2d, embedding_bag, scaled_dot_product_attention, silu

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


def indexed_cases(device: str) -> Iterator[Case]:
    """The same for formulas with computed subscripts."""
    shrink, narrow = (1, torch.bfloat16) if device == "cuda" else (16, torch.float32)
    numbers = functools.partial(torch.randn, device=device)

    def case(name: str, text: str, peer: Callable[..., Any], extents: dict[str, int], **operands: Any) -> Case:
        ours = functools.partial(einfold.formula(text, extents), **operands)
        return name, ours, functools.partial(peer, *operands.values())

    def bag(table: Any, ids: Any) -> Any:
        return embedding_bag(ids, table, mode="sum")

    def messages(x: Any, source: Any, target: Any) -> Any:
        return torch.zeros_like(x).index_add_(0, target, x[source])

    def experts(x: Any, w: Any, expert: Any) -> Any:
        counts, result = torch.bincount(expert, minlength=len(w)).tolist(), x.new_empty(len(x), w.shape[2])
        for matrix, rows in zip(w, expert.argsort().split(counts), strict=True):
            result[rows] = x[rows] @ matrix
        return result

    def convolution(x: Any, w: Any) -> Any:
        return conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1)

    rows, text = 500_000 // shrink, "Y[b,d] = sum[s](T[ids[b,s],d])"
    ids = torch.randint(rows, (16384 // shrink, 64), device=device)
    yield case("embedding bag", text, bag, {}, T=numbers(rows, 96), ids=ids)
    source, target = torch.randint(rows, (2, 8 * rows), device=device)
    text = "Y[dst[e]:n, f] = X[src[e],f]"
    yield case("messages along edges", text, messages, {"n": rows}, X=numbers(rows, 48), src=source, dst=target)
    x, text = numbers(16384 // shrink, 512, dtype=narrow), "Y[t,n] = sum[k](X[t,k] * W[expert[t],k,n])"
    expert = torch.randint(8, (len(x),), device=device)
    yield case("mixture of experts", text, experts, {}, X=x, W=numbers(8, 512, 1024, dtype=narrow), expert=expert)
    text = "Y[n,y,x,o] = sum[r,s,c](pad(X[n, y+r-1, x+s-1, c], 0) * W[o,r,s,c])"
    x, w = numbers(64 // shrink, 48, 48, 64, dtype=narrow), numbers(128, 3, 3, 64, dtype=narrow)
    yield case("convolution", text, convolution, {"y": 48, "x": 48}, X=x, W=w)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    device = parser.parse_args().device
    print(f"{'microseconds':30}{'einfold':>10}{'PyTorch':>10}{'speed-up':>10}")
    for name, *calls in itertools.chain(cases(device), indexed_cases(device)):
        ours, theirs = median_seconds(calls, lambda _: torch.cuda.synchronize() if device == "cuda" else None)
        print(f"{name:30}{ours * 1e6:10.0f}{theirs * 1e6:10.0f}{theirs / ours:10.2f}", flush=True)


if __name__ == "__main__":
    main()
