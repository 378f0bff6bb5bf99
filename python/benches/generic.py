"""Times each case of a suite on CUDA's generic kernels, beside its specialised ones."""

import argparse
import functools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from timing import DTYPES

import einfold


def card_microseconds(call: Callable[[], object], ballast: torch.Tensor) -> float:
    """The card's time for one call. Passes over `ballast` keep the card busy while the host queues it."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    for _ in range(4):
        ballast.zero_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    cases = json.loads(parser.parse_args().suite.read_text())
    ballast = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    print(f"{'microseconds':28}{'generic':>10}{'own':>10}{'speed':>8}")
    speeds = []
    for case in cases:
        dtype = getattr(torch, DTYPES[case["dtype"]])
        operands = [torch.randn(shape, dtype=dtype, device="cuda") for shape in case["shapes"]]
        call = functools.partial(einfold.einsum, case["expr"], *operands)
        # The first call plans. The second comes long before a compiler could be done.
        call()
        generic = card_microseconds(call, ballast)
        einfold.finish_specializing()
        own = statistics.median(card_microseconds(call, ballast) for _ in range(5))
        speeds.append(own / generic)
        print(f"{case['id']:28}{generic:10.1f}{own:10.1f}{speeds[-1]:8.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}")


if __name__ == "__main__":
    # Specialised kernels from an earlier run would be ready at once.
    with tempfile.TemporaryDirectory() as os.environ["EINFOLD_CACHE_DIR"]:
        main()
