"""Steps that need no GPU, for the process that benchmarks/worker.py starts."""

import os
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def open_card(steps):
    return f"card for {len(steps)} steps"


def run(step):
    if step == "crashes":
        os._exit(1)
    return os.getpid(), step != "faults"
