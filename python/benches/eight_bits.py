"""Times products of 8-bit matrices on CUDA, beside PyTorch's own calls for them and einfold's products in bfloat16."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import median_seconds

import einfold

# The weights that share one scale.
BLOCK = 128


def report(title: str, calls: dict[str, Callable[[], Any]]) -> list[float]:
    times = median_seconds(list(calls.values()), lambda _: torch.cuda.synchronize())
    print(f"{title:28}" + "".join(f"{name:>18} {1e6 * own:7.1f}" for name, own in zip(calls, times, strict=True)))
    return times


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


def gain(case: dict[str, Any]) -> float:
    """How many times as fast a case of a suite is with e4m3 operands as with bfloat16 ones. Both give bfloat16."""
    narrow = [torch.randn(shape, device="cuda").to(torch.float8_e4m3fn) for shape in case["shapes"]]
    forms = {"e4m3": narrow, "bfloat16": [operand.bfloat16() for operand in narrow]}
    calls: dict[str, Callable[[], Any]] = {
        name: functools.partial(einfold.einsum, case["expr"], *operands) for name, operands in forms.items()
    }
    got, expected = (call().float() for call in calls.values())
    assert (got - expected).norm() <= expected.norm() / 128, case["id"]
    seconds, wide_seconds = report(case["id"], calls)
    return wide_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192)
    parser.add_argument("--suite", type=Path, help="also time these cases in e4m3 and in bfloat16")
    args = parser.parse_args()
    print("microseconds")
    squares(args.side)
    for rows in (1, 16, 128, 1024):
        quantised(rows, args.side)
    if args.suite:
        gains = [gain(case) for case in json.loads(args.suite.read_text())]
        print(f"e4m3 against bfloat16: geometric mean {statistics.geometric_mean(gains):.3f}, worst {min(gains):.2f}")


if __name__ == "__main__":
    main()
