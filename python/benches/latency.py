"""Times a warm call on two 4×4 arrays, beside `numpy.einsum`."""

import timeit

import numpy as np

import einfold


def main() -> None:
    a, b = np.random.default_rng(0).random((2, 4, 4))
    names = {"np": np, "einfold": einfold, "a": a, "b": b}
    names["planned"] = einfold.contract_expression("ij,jk->ik", a.shape, b.shape)
    calls = [f"{name}('ij,jk->ik', a, b)" for name in ("np.einsum", "einfold.einsum", "einfold.contract")]
    calls += [f"{name}(a, [0, 1], b, [1, 2])" for name in ("np.einsum", "einfold.einsum")]
    calls += ["planned(a, b)"]
    # The calls take turns, so that a busy moment harms none of them alone.
    rounds = [[timeit.timeit(call, number=2000, globals=names) / 2000 for call in calls] for _ in range(40)]
    for call, seconds in zip(calls, np.min(rounds, axis=0), strict=True):
        print(f"{call:40}{seconds * 1e9:8.0f} ns")


if __name__ == "__main__":
    main()
