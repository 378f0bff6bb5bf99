"""Times one sliced contraction on clusters of single-thread workers, and prints the parallel efficiency."""

import argparse
import time

import distributed
import numpy as np

import einfold._planning
import einfold.dask

# Every pair of four labels shares a matrix, which takes 2·extent⁴ operations in any order.
EXPRESSION = "ab,ac,ad,bc,bd,cd->"


def measure(workers: int, arrays: np.ndarray) -> tuple[float, float, float]:
    """The seconds of one call with default options, planning and scattering included; those in its tasks; its result."""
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
        einfold._planning.cached.cache_clear()
        with distributed.get_task_stream(client) as stream:
            start = time.perf_counter()
            result = einfold.dask.contract(EXPRESSION, *arrays, client=client)
            seconds = time.perf_counter() - start
    spans = [span for task in stream.data for span in task["startstops"] if span["action"] == "compute"]
    return seconds, sum(span["stop"] - span["start"] for span in spans), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--extent", type=int, default=768)
    args = parser.parse_args()
    arrays = np.random.default_rng(0).standard_normal((6, args.extent, args.extent))
    # Efficiency is lost while workers idle, and where they slow each other down by sharing cores, caches or memory.
    print("workers  seconds  efficiency  workers busy  speed of a worker  result")
    first = None
    for workers in args.workers:
        seconds, busy, result = measure(workers, arrays)
        first = first or (seconds * workers, busy)
        shares = f"{first[0] / seconds / workers:11.0%} {busy / seconds / workers:13.0%} {first[1] / busy:18.0%}"
        print(f"{workers:7} {seconds:8.2f} {shares}  {result}", flush=True)


if __name__ == "__main__":
    main()
