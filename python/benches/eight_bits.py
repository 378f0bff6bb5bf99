"""Times products of 8-bit matrices on CUDA, beside PyTorch's own calls for them and einfold's products in bfloat16."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from timing import median_seconds

import einfold

# The weights that share one scale.
BLOCK = 128


def report(title: str, calls: dict[str, Callable[[], Any]]) -> None:
    times = median_seconds(list(calls.values()), lambda _: torch.cuda.synchronize())
    print(f"{title:28}" + "".join(f"{name:>18} {1e6 * own:7.1f}" for name, own in zip(calls, times, strict=True)))


def squares(side: int) -> None:
    """Both factors have their terms side by side, which PyTorch's calls need."""
    a, b = torch.randint(-128, 128, (2, side, side), dtype=torch.int8, device="cuda")
    ours = lambda: einfold.einsum("ik,jk->ij", a, b, dtype=torch.int32)  # noqa: E731
    assert torch.equal(ours(), torch._int_mm(a, b.T))
    report("int8 into int32", {"einfold": ours, "torch._int_mm": lambda: torch._int_mm(a, b.T)})

    x, y = torch.randn(2, side, side, device="cuda").to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    ours = lambda: einfold.einsum("ik,jk->ij", x, y)  # noqa: E731
    theirs = lambda: torch._scaled_mm(x, y.T, one, one, out_dtype=torch.bfloat16)  # noqa: E731
    torch.testing.assert_close(ours(), theirs(), rtol=2**-6, atol=side**0.5 / 256)
    report("e4m3 into bfloat16", {"einfold": ours, "torch._scaled_mm": theirs})


def quantised(rows: int, side: int) -> None:
    x = torch.randn(rows, side // BLOCK, BLOCK, device="cuda", dtype=torch.bfloat16)
    weight = torch.randint(-128, 128, (side, side // BLOCK, BLOCK), dtype=torch.int8, device="cuda")
    scales = torch.rand(side, side // BLOCK, device="cuda", dtype=torch.bfloat16) / 128
    wide = weight * scales[..., None]
    calls = {
        "int8 and scales": lambda: einfold.einsum("mgk,ngk,ng->mn", x, weight, scales),
        "bfloat16": lambda: einfold.einsum("mgk,ngk->mn", x, wide),
    }
    torch.testing.assert_close(calls["int8 and scales"](), calls["bfloat16"](), rtol=2**-6, atol=side**0.5 / 128)
    report(f"{rows} rows by a weight", calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192)
    side = parser.parse_args().side
    print("microseconds")
    squares(side)
    for rows in (1, 16, 128, 1024):
        quantised(rows, side)


if __name__ == "__main__":
    main()
