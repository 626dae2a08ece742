"""Gets a device ready, with a progress bar if the kernels have to be compiled."""

from collections.abc import Iterator
from pathlib import Path

import torch

from fp4serve_kernels.runtime import available_kernels, build_library, library_paths, resolve_device
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability.progress import progress_bar


def open_device(name: str, kernel: str | None) -> torch.device:
    """Return the device, with its kernels built and self-tested."""
    device = find_device(name)
    with as_startup_error():
        available_kernels(device, kernel)
    return device


def find_device(name: str) -> torch.device:
    with as_startup_error():
        device = resolve_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        next(build_kernels())  # Build only the main library. A B200 builds CUTLASS on demand.
    return device


def build_kernels() -> Iterator[Path]:
    """Build each installed library in turn, main one first, and yield its path."""
    for lib, path in library_paths().items():
        if path is None:
            continue
        if not path.exists():
            with progress_bar() as bar:
                task = bar.add_task(f"Compiling {lib.name}, once", total=None)
                build_library(lib, lambda done, of: bar.update(task, completed=done, total=of))  # noqa: B023
        yield path
