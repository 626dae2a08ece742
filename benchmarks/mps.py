"""Lets this process and its children share the GPU without time slices."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def mps(folder: Path) -> Iterator[None]:
    """Run a private MPS daemon. Enter it before CUDA has started."""
    for name in ("PIPE", "LOG"):
        (folder / name).mkdir()
        os.environ[f"CUDA_MPS_{name}_DIRECTORY"] = str(folder / name)
    subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
    try:
        yield
    finally:  # The daemon waits for its clients, of which this process is one.
        subprocess.Popen(["sh", "-c", "echo quit | nvidia-cuda-mps-control"])
        time.sleep(0.2)
