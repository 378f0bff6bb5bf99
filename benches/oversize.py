#!/usr/bin/env python3
"""Run a contraction whose best unsliced order needs more memory than the device has, sliced in two ways.

    oversize.py --bin target/release/einfold [--device cuda] [--extent 500]

Four tensors form a tetrahedron, so every order has an intermediate of extent^4 elements: 250 GB of f32 at 500.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

EXPRESSION = "abc,cfd,dbe,efa->"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bin", required=True, help="the einfold program")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--extent", type=int, default=500)
    parser.add_argument(
        "--limits", nargs=2, default=["40GB", "3GB"], help="the two memory limits"
    )
    args = parser.parse_args()
    print(
        f"the best unsliced order has an intermediate of {4 * args.extent**4 / 1e9:.3g} GB"
    )
    rng = np.random.default_rng(0)
    shapes = ["x".join([str(args.extent)] * 3)] * 4
    results = []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.npy") for number in range(4)]
        for file in files:
            np.save(file, rng.standard_normal([args.extent] * 3, dtype=np.float32))
        for limit in args.limits:
            flags = ["--device", args.device, "--memory-limit", limit]
            plan = json.loads(
                subprocess.check_output(
                    [
                        args.bin,
                        "plan",
                        EXPRESSION,
                        "--json",
                        *flags,
                        "--shapes",
                        *shapes,
                    ]
                )
            )
            start = time.perf_counter()
            results.append(
                float(
                    subprocess.check_output(
                        [args.bin, "run", *flags, EXPRESSION, *files]
                    )
                )
            )
            print(
                f"limit {limit}: sliced {dict(zip(plan['sliced'], plan['slice_extents'], strict=True))},"
                f" peak {plan['peak_memory'] / 1e9:.3g} GB, result {results[-1]:.7g},"
                f" {time.perf_counter() - start:.1f} s with reading the files",
                flush=True,
            )
    # The sum of extent^6 random terms has a standard deviation of extent^3.
    difference = abs(results[0] - results[1]) / args.extent**3
    print(f"they differ by {difference:.1e} of a typical result")
    raise SystemExit(difference > 1e-4)


if __name__ == "__main__":
    main()
