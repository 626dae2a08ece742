"""Steps that need no GPU, for the process that benchmarks/measuring.py starts."""

import os


def open_card(steps):
    return f"card for {len(steps)} steps"


def take(step):
    if step == "crashes":
        os._exit(1)
    return os.getpid(), step != "faults"
