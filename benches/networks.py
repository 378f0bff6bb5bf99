#!/usr/bin/env python3
"""Time whole tensor networks on einfold and on opt_einsum with PyTorch, along the same path.

    networks.py --bin target/release/einfold [--device cuda] NETWORK.json ...

The path is einfold's default one by multiply-adds. Both sides get the same positive operands, already on the device,
and a prepared expression; their results must agree.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import opt_einsum
import torch


def operands(network: dict[str, Any], dtype: str) -> list[Any]:
    """Entries near 1, each divided by its tensor's share of the summed extents, so that the result is near 1."""
    rng = np.random.default_rng(0)
    seen = set(network["output"])
    arrays = []
    for labels in network["inputs"]:
        terms = math.prod(network["sizes"][str(label)] for label in set(labels) - seen)
        seen.update(labels)
        arrays.append(
            (
                rng.uniform(
                    0.8, 1.2, [network["sizes"][str(label)] for label in labels]
                )
                / terms
            ).astype(dtype)
        )
    return arrays


def seconds(call: Callable[[], Any], device: str) -> float:
    """The best of three batches of warm calls."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device != "cpu":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    batch(1)
    count = max(1, min(50, int(0.1 / batch(1))))
    return min(batch(count) for _ in range(3))


def compare(file: Path, args: argparse.Namespace, folder: Path) -> float:
    """Prints one row, and returns how many times faster einfold is."""
    network = json.loads(file.read_text())
    arrays = operands(network, args.dtype)
    order, tensors, result = (
        folder / "order.json",
        folder / "tensors.npz",
        folder / "result.npy",
    )
    np.savez(tensors, *arrays)
    plan = subprocess.run(
        [args.bin, "plan", file, "--json", "--save", order],
        capture_output=True,
        check=True,
    )
    command = [
        args.bin,
        "run",
        "--device",
        args.device,
        "--order",
        order,
        "--repeat",
        str(args.repeat),
        "-o",
        result,
    ]
    command += ["--show-plan"] if args.show_plan else []
    run = subprocess.run(
        [*command, file, tensors], capture_output=True, text=True, check=True
    )
    *shown, timing = run.stderr.splitlines()
    ours = float(timing.split()[0])
    print(*shown, sep="\n", end="\n" if shown else "")

    def term(labels: list[int]) -> str:
        return "".join(map(opt_einsum.get_symbol, labels))

    text = ",".join(map(term, network["inputs"])) + "->" + term(network["output"])
    path = [tuple(step) for step in json.loads(plan.stdout)["opt_einsum_path"]]
    expression = opt_einsum.contract_expression(
        text, *(array.shape for array in arrays), optimize=path
    )
    on_device = [torch.from_numpy(array).to(args.device) for array in arrays]
    try:
        expected = expression(*on_device)
    except RuntimeError as error:
        print(
            f"{file.stem:22}{ours * 1e3:12.3f}  PyTorch fails: {str(error).splitlines()[0]}",
            flush=True,
        )
        return math.nan
    # Flat, since PyTorch cannot compare tensors of more than 25 axes.
    torch.testing.assert_close(
        torch.from_numpy(np.load(result).ravel()),
        torch.from_numpy(expected.cpu().numpy().ravel()),
        rtol=1e-3,
        atol=0,
    )
    theirs = seconds(lambda: expression(*on_device), args.device)
    print(
        f"{file.stem:22}{ours * 1e3:12.3f}{theirs * 1e3:12.3f}{theirs / ours:8.2f}x",
        flush=True,
    )
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bin", required=True, help="the einfold program")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", help="a NumPy dtype")
    parser.add_argument("--repeat", type=int, default=20, help="einfold's timed runs")
    parser.add_argument(
        "--show-plan", action="store_true", help="print einfold's steps"
    )
    parser.add_argument("networks", nargs="+", type=Path)
    args = parser.parse_args()
    print(f"{'network':22}{'einfold ms':>12}{'PyTorch ms':>12}{'ratio':>9}")
    with tempfile.TemporaryDirectory() as folder:
        ratios = [compare(file, args, Path(folder)) for file in args.networks]
    ratios = [ratio for ratio in ratios if not math.isnan(ratio)]
    print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
