#!/usr/bin/env python3
"""Hold the toolkit against copy bandwidth and PyTorch, on a CUDA card.

    cargo bench --bench toolkit --no-run      # prints the executable's path
    benches/toolkit.py EXECUTABLE [--devices cuda,wgpu] [--suite benches/suites/apps.json]

Memory-bound work counts each input and result once. Gradients are timed with their result, for every operand. PyTorch
takes the faster of `torch.einsum` and an optimal opt_einsum order, and leaves its results in any layout.
"""

import argparse
import functools
import json
import math
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

import opt_einsum
import torch
from compare import bytes_per_second, median_seconds, torch_operands

SHAPE = [256, 512, 512]


def engine(*command: str) -> dict[str, float]:
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return {row["id"]: row["seconds"] for row in map(json.loads, lines)}


def timed(call: Callable[[], Any]) -> float:
    return median_seconds(call, lambda _: torch.cuda.synchronize())


def memory_bound(executable: str, devices: list[str]) -> None:
    ours = [engine(executable, device) for device in devices]
    x, y = torch_operands([SHAPE, SHAPE[::-1]], "f32", "cuda")
    size = 4 * math.prod(SHAPE)
    cases: dict[str, tuple[float, Callable[[], Any]]] = {}
    for axis, extent in enumerate(SHAPE):
        cases[f"sum-{axis}"] = (1 + 1 / extent, functools.partial(x.sum, axis))
        cases[f"max-{axis}"] = (1 + 1 / extent, functools.partial(x.amax, axis))
        cases[f"argmax-{axis}"] = (1 + 2 / extent, functools.partial(x.argmax, axis))
        cases[f"softmax-{axis}"] = (2, functools.partial(x.softmax, axis))
        cases[f"top8-{axis}"] = (1 + 24 / extent, functools.partial(x.topk, 8, axis))
    cases["permuted-add"] = (3, lambda: torch.add(x, y.permute(2, 1, 0), alpha=2))
    print(f"copy: {bytes_per_second('cuda') / 1e12:.2f} TB/s")
    print(f"{'µs, share of a copy':20}" + "".join(f"{name:>14}" for name in ["torch", *devices]))
    for name, (tensors, call) in sorted(cases.items()):
        limit = tensors * size / bytes_per_second("cuda")
        times = [timed(call), *(row[name] for row in ours)]
        print(f"{name:20}" + "".join(f"{seconds * 1e6:9.0f}{limit / seconds:5.0%}" for seconds in times), flush=True)


def autograd_seconds(case: dict[str, Any]) -> float:
    xs = [x.requires_grad_() for x in torch_operands(case["shapes"], case["dtype"], "cuda")]
    planned = opt_einsum.contract_expression(case["expr"], *map(tuple, case["shapes"]), optimize="optimal")
    forwards: list[Callable[[], Any]] = [lambda: torch.einsum(case["expr"], *xs), lambda: planned(*xs, backend="torch")]
    cotangent = torch.randn_like(forwards[0]().contiguous())

    def both(forward: Callable[[], Any]) -> Any:
        return torch.autograd.grad(forward(), xs, cotangent)

    return min(timed(functools.partial(both, forward)) for forward in forwards)


def gradients(executable: str, device: str, suite: str) -> None:
    ours = engine(executable, device, suite)
    with open(suite) as file:
        cases = [case for case in json.load(file) if case["id"] in ours]
    print(f"{'µs with gradients':24}{'torch':>10}{device:>10}{'speed-up':>10}")
    ratios = []
    for case in cases:
        theirs, own = autograd_seconds(case), ours[case["id"]]
        ratios.append(theirs / own)
        print(f"{case['id']:24}{theirs * 1e6:10.0f}{own * 1e6:10.0f}{ratios[-1]:10.2f}", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("executable")
    parser.add_argument("--devices", default="cuda,wgpu", help="gradients run on the first")
    parser.add_argument("--suite", help="also time the gradients of this suite's cases with three or more operands")
    args = parser.parse_args()
    devices = args.devices.split(",")
    memory_bound(args.executable, devices)
    if args.suite:
        gradients(args.executable, devices[0], args.suite)


if __name__ == "__main__":
    main()
