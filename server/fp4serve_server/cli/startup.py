"""Getting a device ready, with a progress bar if the kernels have to be compiled."""

from pathlib import Path

import torch

from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._native import build, build_config
from fp4serve_kernels._utils.devices import resolve_device
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability.progress import progress_bar


def open_device(name: str, kernel: str | None) -> torch.device:
    """With its kernels built, and qualified on it."""
    device = find_device(name)
    with as_startup_error():
        available_kernels(device, kernel)
    return device


def find_device(name: str) -> torch.device:
    with as_startup_error():
        device = resolve_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        build_kernels(build_config.MAIN)
    return device


def build_kernels(lib: build_config.Library) -> Path:
    if (path := build.library_path(lib)).exists():
        return path
    with progress_bar() as bar:
        task = bar.add_task(f"Compiling {lib.name}, once", total=None)
        return build.build_library(lib, lambda done, of: bar.update(task, completed=done, total=of))
