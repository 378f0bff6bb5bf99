"""Runs the manual's Python samples, each as a program of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
SAMPLES = {
    f"{page.stem}-{number}": sample
    for page in sorted(DOCS.glob("*.md"))
    for number, sample in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}
# Stands for the scheduler on another host.
CLUSTER = """
import distributed
address = distributed.LocalCluster(
    processes=False, n_workers=1, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0"
)
"""


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name: str) -> None:
    sample = SAMPLES[name]
    for module in re.findall(r"^(?:import|from) (\w+)", sample, re.M):
        pytest.importorskip(module)
    if '"tcp://head:8786"' in sample:
        sample = CLUSTER + sample.replace('"tcp://head:8786"', "address") + "address.close()"
    subprocess.run([sys.executable, "-c", sample], check=True)
