"""Times one sliced contraction on clusters of single-thread workers, and prints the parallel efficiency."""

import argparse
import time

import distributed
import numpy as np

import einfold
import einfold.dask

# Every pair of four labels shares a matrix, which takes 2·extent⁴ operations in any order.
EXPRESSION = "ab,ac,ad,bc,bd,cd->"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--extent", type=int, default=768)
    args = parser.parse_args()
    arrays = np.random.default_rng(0).standard_normal((6, args.extent, args.extent))
    base = None
    for name, limit in (("unsliced", 2**40), ("within a task's memory", 2**28)):
        plan = einfold.contract_path(EXPRESSION, *arrays, max_bytes=limit)[1]
        print(f"{name}: {plan.opt_cost:.3g} operations, {plan.slices} slices, {plan.peak_memory:.3g} bytes")
    for workers in args.workers:
        cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        with cluster, distributed.Client(cluster) as client:
            # A small call first, so that every worker has imported the package.
            einfold.dask.contract(EXPRESSION, *arrays[:, :64, :64], client=client)
            start = time.perf_counter()
            result = einfold.dask.contract(EXPRESSION, *arrays, client=client, max_bytes=2**28)
            seconds = time.perf_counter() - start
        base = base or seconds * workers
        print(f"{workers:3} workers {seconds:8.2f} s  efficiency {base / seconds / workers:4.0%}  result {result}")


if __name__ == "__main__":
    main()
