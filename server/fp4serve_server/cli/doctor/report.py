"""The doctor's findings, each printed as soon as it is known, so that a failure loses none."""

import platform
from itertools import groupby

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from fp4serve_kernels import DeviceError, prepare
from fp4serve_kernels._backends import GemmWorkload, candidates
from fp4serve_kernels._dispatch import selector, selftest
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._dispatch.selftest import SelfTestOutcome
from fp4serve_kernels._native import build, build_config
from fp4serve_kernels._native.toolkit import find_nvcc
from fp4serve_kernels._operands.sample import random_nvfp4
from fp4serve_kernels._utils import devices
from fp4serve_server import __version__
from fp4serve_server.cli.startup import find_device
from fp4serve_server.errors import as_startup_error

_console = Console(highlight=False, markup=False, emoji=False)


def run(device_name: str, kernel: str | None, shape: tuple[int, int, int]) -> bool:
    """Whether every kernel passed."""
    _show_software()
    device = find_device(device_name)
    if gpu := devices.gpu_of(device):
        capability = "{}.{}".format(*gpu.capability)
        _show("Device", f"{device}, {gpu.name}, capability {capability}, {gpu.multiprocessors} SMs")
        _show("Driver", gpu.driver)
        DiskCache(gpu).forget_times()
    else:
        _show("Device", "CPU")
    for lib in build_config.ALL if gpu else ():
        missing = "not installed (the `cutlass` extra; only a B200 uses it)"
        _show("Library", build.library_path(lib) if build.is_wanted(lib) else missing)

    passed = _show_trials(device, kernel)
    serving = available_kernels(device, kernel)
    _show("Layout", serving.layout.name.lower())
    _show("Serving", ", ".join(serving.names))
    if device.type == "cuda":
        _show_times(device, kernel, shape)
    return passed


def _show(label: str, value: object) -> None:
    _console.print(f"{label:9}{value}", soft_wrap=True)


def _show_software() -> None:
    _show("fp4serve", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    _show("torch", f"{torch.__version__}, for CUDA {torch.version.cuda or 'none'}")
    try:
        _show("nvcc", find_nvcc())
    except DeviceError:
        _show("nvcc", "none that can build the kernels")


def _show_trials(device: torch.device, kernel: str | None) -> bool:
    with as_startup_error():
        offered = candidates(device, kernel)
    verdicts = selftest.results(device, offered, afresh=True)
    table = Table("Kernel", "SelfTestResult", Column("Detail", overflow="fold"), box=box.MARKDOWN)
    for name, verdict in verdicts.items():
        table.add_row(name, *verdict)
    _console.print(table)
    return all(verdict.outcome == SelfTestOutcome.PASSED for verdict in verdicts.values())


def _show_times(device: torch.device, kernel: str | None, shape: tuple[int, int, int]) -> None:
    weights = prepare(random_nvfp4(*shape, device=device), device, kernel=kernel)
    if not (times := selector.tune(weights)):
        _show("Times", f"none: on weights {list(shape)}, kernels are chosen by estimate")
        return
    _show("Times", f"on weights {list(shape)}, with as many groups as each class was timed with")
    table = Table("Input", "Groups x rows", "Serves", "µs", "Next best", "µs", box=box.MARKDOWN)
    for _, alike in groupby(sorted(times), key=lambda each: (each.packed, each.rows)):
        packed, rows, groups = row_class = max(alike)
        kind = selector.launch_key(weights.desc, packed, torch.bfloat16)
        chosen = selector.choose(
            kind, GemmWorkload(groups * rows, groups, shape[1]), packed, shape
        ).name
        others = {name: taken for name, taken in times[row_class].items() if name != chosen}
        names = [chosen, *sorted(others, key=others.__getitem__)[:1]]
        cells = [cell for name in names for cell in (name, f"{times[row_class][name] * 1e6:.1f}")]
        table.add_row("FP4" if packed else "16-bit", f"{groups} x {rows}", *cells)
    _console.print(table)
