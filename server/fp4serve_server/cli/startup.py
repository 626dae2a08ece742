"""Getting a device ready, with a progress bar if the kernels have to be compiled."""

from pathlib import Path

import torch

from fp4serve_kernels import chooser
from fp4serve_kernels.devices import resolve_device
from fp4serve_kernels.native import build
from fp4serve_server.cli.progress import progress_bar
from fp4serve_server.errors import StartupError


def open_device(name: str, kernel: str | None) -> torch.device:
    try:
        device = resolve_device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            build_kernels()
        chooser.usable_backends(device, kernel)
    except ValueError as error:
        raise StartupError(str(error)) from None
    return device


def build_kernels() -> Path:
    if (path := build.library_path()).exists():
        return path
    with progress_bar() as bar:
        task = bar.add_task("Compiling the GPU kernels, once", total=None)
        return build.build(lambda done, total: bar.update(task, completed=done, total=total))
