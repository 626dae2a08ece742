"""Prints each of the doctor's findings as soon as it is known, so that a failure loses none."""

import platform
from itertools import islice

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from fp4serve_kernels import DeviceError, prepare, runtime
from fp4serve_server import __version__
from fp4serve_server.cli.startup import find_device
from fp4serve_server.errors import as_startup_error

_console = Console(highlight=False, markup=False, emoji=False)


def run(device_name: str, kernel: str | None, shape: tuple[int, int, int]) -> bool:
    """Print the report, and return whether every test passed."""
    _show_software()
    device = find_device(device_name)
    if gpu := runtime.gpu_of(device):
        capability = "{}.{}".format(*gpu.capability)
        _show("Device", f"{device}, {gpu.name}, capability {capability}, {gpu.multiprocessors} SMs")
        _show("Driver", gpu.driver)
        for path in runtime.library_paths().values():
            _show("Library", path or "not installed (the `cutlass` extra; only a B200 uses it)")
    else:
        _show("Device", "CPU")

    passed = _show_selftest(device, kernel)
    serving = runtime.available_kernels(device, kernel)
    _show("Layout", serving.layout.name.lower())
    _show("Serving", ", ".join(serving.names))
    try:
        serving.check_layers()
    except DeviceError:
        _show("Layers", "refused, because a `moe-` test above did not pass")
    else:
        _show("Layers", "served")
    if device.type == "cuda":
        _show_times(device, kernel, shape)
    return passed


def _show(label: str, value: object) -> None:
    _console.print(f"{label:9}{value}", soft_wrap=True)


def _show_software() -> None:
    _show("fp4serve", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    _show("torch", f"{torch.__version__}, for CUDA {torch.version.cuda or 'none'}")
    try:
        _show("nvcc", runtime.find_nvcc())
    except DeviceError:
        _show("nvcc", "none that can build the kernels")


def _show_selftest(device: torch.device, kernel: str | None) -> bool:
    with as_startup_error():
        results = runtime.retest_kernels(device, kernel)
    table = Table("Kernel", "Verdict", Column("Detail", overflow="fold"), box=box.MARKDOWN)
    for name, result in results.items():
        table.add_row(name, *result)
    _console.print(table)
    return all(result.outcome == "passed" for result in results.values())


def _show_times(device: torch.device, kernel: str | None, shape: tuple[int, int, int]) -> None:
    weights = prepare(runtime.random_nvfp4(*shape, device=device), device, kernel=kernel)
    report = list(runtime.autotune_report(weights))
    if not report:
        _show("Times", f"none: on weights {list(shape)}, the heuristic selects the kernels")
        return
    _show("Times", f"on weights {list(shape)}, with the most groups timed for each row count")
    table = Table("Input", "Groups x rows", "Serves", "µs", "Next best", "µs", box=box.MARKDOWN)
    for (packed, rows, groups), times in report:
        cells = [cell for name in islice(times, 2) for cell in (name, f"{times[name] * 1e6:.1f}")]
        table.add_row("FP4" if packed else "16-bit", f"{groups} x {rows}", *cells)
    _console.print(table)
