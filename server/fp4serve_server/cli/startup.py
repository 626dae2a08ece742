"""Getting a device ready, with a progress bar if the kernels have to be compiled."""

from pathlib import Path

import torch

from fp4serve_kernels._choice.lineup import lineup
from fp4serve_kernels._machine.devices import resolve_device
from fp4serve_kernels._native import build, recipes
from fp4serve_server.errors import as_startup_error
from fp4serve_server.observability.progress import progress_bar


def open_device(name: str, kernel: str | None) -> torch.device:
    """With its kernels built, and qualified on it."""
    device = find_device(name)
    with as_startup_error():
        lineup(device, kernel)
    return device


def find_device(name: str) -> torch.device:
    with as_startup_error():
        device = resolve_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        build_kernels(recipes.MAIN)
    return device


def build_kernels(recipe: recipes.Recipe) -> Path:
    if (path := build.library_path(recipe)).exists():
        return path
    with progress_bar() as bar:
        task = bar.add_task(f"Compiling {recipe.name}, once", total=None)
        return build.build(recipe, lambda done, of: bar.update(task, completed=done, total=of))
