"""Times a suite on CUDA through Python, beside `einfold bench` on the same suite."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import einfold

NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "c64": "cfloat", "c128": "cdouble"}


def median_seconds(call: Callable[..., Any], *arguments: Any) -> float:
    """As `einfold bench` times: five batches of about 10 ms, synchronised once each, after two warm-up calls."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call(*arguments)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(1, min(200, int(0.01 / batch(1))))
    return statistics.median(batch(calls) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--bin", required=True, help="the einfold program")
    args = parser.parse_args()
    command = [args.bin, "bench", args.suite, "--device", "cuda", "--json"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    native = {row["id"]: row["seconds"] for row in map(json.loads, lines)}
    print(f"{'microseconds':28}{'bench':>10}{'python':>10}{'ratio':>8}")
    ratios = []
    for case in json.loads(args.suite.read_text()):
        dtype = getattr(torch, NAMES[case["dtype"]])
        operands = [torch.randn(shape, dtype=dtype, device="cuda") for shape in case["shapes"]]
        seconds = median_seconds(einfold.einsum, case["expr"], *operands)
        ratios.append(seconds / native[case["id"]])
        print(f"{case['id']:28}{native[case['id']] * 1e6:10.1f}{seconds * 1e6:10.1f}{ratios[-1]:8.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
