#!/usr/bin/env python3
"""Time the suites beside their peers, and rewrite the table, the chart and the data files of docs/performance.md.

    report.py cpu|cuda|wgpu --bin target/release/einfold [--rows DIR]

Each run's rows are kept in DIR, and a run whose file is there already is not repeated. Needs matplotlib, and what
compare.py needs.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"
PEERS = {"torch": "PyTorch", "numpy": "NumPy", "tblis": "TBLIS"}
Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    suite: str
    peers: str
    dtype: str | None = None
    jitter: int | None = None
    # cuTENSOR 2.9's mean share of the limit on an H200, from `compare.py --peers cutensor,cutensor-jit`.
    cutensor: float | None = None

    def name(self) -> str:
        words = [self.suite, self.dtype, self.jitter and f"jitter {self.jitter}"]
        return " ".join(word for word in words if word)

    def rows(self, device: str, program: str, folder: Path) -> list[Row]:
        file = folder / f"{device} {self.name()}.json".replace(" ", "-")
        if not file.exists():
            command = [sys.executable, str(HERE / "compare.py"), str(HERE / "suites" / f"{self.suite}.json")]
            command += ["--device", device, "--bin", program, "--peers", self.peers, "--out", str(file)]
            command += ["--dtype", self.dtype] if self.dtype else []
            command += ["--jitter", str(self.jitter)] if self.jitter else []
            subprocess.run(command, check=True)
        rows: list[Row] = json.loads(file.read_text())
        return rows


# Seeds that no tuning has seen. Take a new one if a change is tuned on these cases.
CUDA_JITTER, CPU_JITTER = 61873, 70459
RUNS = {
    "cuda": [
        Run("apps", "torch", cutensor=0.38),
        *(Run("tccg", "torch", dtype, cutensor=share) for dtype, share in [("bf16", 0.43), ("f32", 0.48), ("f64", 0.57)]),
        Run("apps", "torch", jitter=CUDA_JITTER),
    ],
    "wgpu": [Run("apps", "torch", "f32")],
    "cpu": [
        Run("apps-small", "numpy"),
        *(Run("tccg-small", "numpy,tblis", dtype) for dtype in ("f32", "f64")),
        Run("apps-small", "numpy", jitter=CPU_JITTER),
        *(Run("tccg-small", "numpy,tblis", dtype, CPU_JITTER) for dtype in ("f32", "f64")),
    ],
}


def table(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(line) + " |" for line in [header, rule, *lines])


def mean(rows: list[Row], top: str, bottom: str) -> float:
    return statistics.geometric_mean(row[top] / row[bottom] for row in rows)


def summary(results: dict[Run, list[Row]]) -> str:
    lines, has_cutensor = [], any(run.cutensor for run in results)
    for run, rows in results.items():
        ratios = sorted((row["best"] / row["engine"], row["id"]) for row in rows)
        lines.append([
            run.name(),
            ("The faster of " if "," in run.peers else "") + " and ".join(PEERS[peer] for peer in run.peers.split(",")),
            f"**{mean(rows, 'best', 'engine'):.2f}×**",
            f"{statistics.median(ratio for ratio, _ in ratios):.2f}×",
            f"{ratios[0][0]:.2f}× (`{ratios[0][1]}`)",
            f"{mean(rows, 'limit', 'engine'):.0%}",
            f"{mean(rows, 'limit', 'best'):.0%}",
            *[f"{run.cutensor:.0%}" if run.cutensor else ""] * has_cutensor,
        ])  # fmt: skip
    header = ["Suite", "Against", "Mean", "Median", "Worst", "Share of limit", "Peer's share"]
    return table(header + ["cuTENSOR's share"] * has_cutensor, lines)


def cases(device: str, run: Run, rows: list[Row]) -> str:
    """Writes each case's microseconds to a data file, and returns a link to it."""
    peers = run.peers.split(",")
    name = f"cases/{device} {run.name()}.csv".replace(" ", "-")
    with (DOCS / name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["Case", "Limit", *(PEERS[peer] for peer in peers), "einfold"])
        for row in rows:
            writer.writerow([row["id"], *(round(row[column] * 1e6) for column in ["limit", *peers, "engine"])])
    return f"[{run.name()}]({name})"


def chart(results: dict[Run, list[Row]], file: Path) -> None:
    """One panel for each run: every case's share of the limit, for einfold and for each peer."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "einfold", "font.size": 9})
    figure, panels = plt.subplots(1, len(results), figsize=(2.6 * len(results) + 1, 3.2), sharey=True, squeeze=False)
    for panel, (run, rows) in zip(panels[0], results.items(), strict=True):
        for column, label in [("engine", "einfold"), *((peer, PEERS[peer]) for peer in run.peers.split(","))]:
            shares = sorted((100 * row["limit"] / row[column] for row in rows), reverse=True)
            panel.plot(range(1, len(shares) + 1), shares, label=label, linewidth=2.2 if column == "engine" else 1.2)
        if run.cutensor:
            panel.axhline(100 * run.cutensor, color="green", linestyle="--", linewidth=1.2, label="cuTENSOR's mean, H200")
        panel.axhline(100, color="grey", linestyle=":", label="limit")
        panel.set(title=run.name(), xlabel="cases, each line's best first")
        panel.legend(frameon=False, fontsize=8)
    panels[0][0].set(ylabel="share of the limit, %", ylim=(0, None))
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=list(RUNS))
    parser.add_argument("--bin", required=True, help="the engine's executable")
    parser.add_argument("--rows", type=Path, default=HERE.parent / "target" / "rows")
    args = parser.parse_args()
    args.rows.mkdir(parents=True, exist_ok=True)
    results = {run: run.rows(args.device, args.bin, args.rows) for run in RUNS[args.device]}
    plain = {run: rows for run, rows in results.items() if not run.jitter}
    chart(plain, DOCS / f"performance-{args.device}.svg")
    parts = [summary(results), f"![Each case's share of the limit](performance-{args.device}.svg)"]
    links = [cases(args.device, run, rows) for run, rows in plain.items()]
    parts.append(f"Microseconds for each case: {', '.join(links)}.")
    page, (start, end) = DOCS / "performance.md", (f"<!-- {args.device} -->", f"<!-- /{args.device} -->")
    block = "\n\n".join([start, *parts, end])
    page.write_text(re.sub(f"{start}.*?{end}", lambda _: block, page.read_text("utf-8"), flags=re.DOTALL), "utf-8")


if __name__ == "__main__":
    main()
