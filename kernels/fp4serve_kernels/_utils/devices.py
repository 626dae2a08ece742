"""Finds the device. An unusable GPU is an error, never a reason to use the CPU."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

CPU = torch.device("cpu")
HOPPER, B200 = (9, 0), (10, 0)  # compute capabilities

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = Path("/dev")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_OLDEST_CAPABILITY = (8, 0)
_OR_CPU = "To run without the GPU, ask for the device 'cpu'."


class DeviceError(RuntimeError):
    """A GPU cannot be used, its kernels cannot be built, or a launch failed."""


class GpuInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    driver: str


class Simulator(Protocol):
    """Replaces the GPU, with its native libraries, stream and memory. tools/ptxsim has one."""

    def info(self) -> GpuInfo: ...
    def load(self, name: str) -> ctypes.CDLL: ...
    def call(self, function: Callable[..., bytes | None], scratch_bytes: int) -> None: ...


simulator: Simulator | None = None


def resolve_device(requested: torch.device | str) -> torch.device:
    if requested == "auto":
        requested = "cuda" if torch.cuda.is_available() or _machine_has_gpu() else "cpu"
    try:
        device = torch.device(requested)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {requested!r}, not one of auto, cpu, cuda and cuda:N")
    if device.type == "cpu":
        return CPU

    if not torch.cuda.is_available():
        raise DeviceError(f"cannot use the GPU: {_why_no_cuda()} {_OR_CPU}")
    index = torch.cuda.current_device() if device.index is None else device.index
    count = torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}: the GPUs are cuda:0 to cuda:{count - 1}")
    if torch.cuda.get_device_capability(index) < _OLDEST_CAPABILITY:
        raise DeviceError(
            f"{torch.cuda.get_device_name(index)} is too old: the kernels need compute "
            f"capability 8.0 (Ampere) or later. {_OR_CPU}"
        )
    return torch.device("cuda", index)


def gpu_of(device: torch.device) -> GpuInfo | None:
    return simulator.info() if simulator else _query_gpu(device)


@functools.cache
def _query_gpu(device: torch.device) -> GpuInfo | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    return GpuInfo(found.name, (found.major, found.minor), found.multi_processor_count, _driver())


def has_fp4_tensor_cores(device: torch.device) -> bool:
    """Only those that our kernels use count."""
    gpu = gpu_of(device)
    return gpu is not None and gpu.capability == B200


def device_name(device: torch.device) -> str:
    gpu = gpu_of(device)
    return gpu.name if gpu else "CPU"


def _driver() -> str:
    """Return the driver's release or, without NVML, the CUDA version that it supports."""
    release = ctypes.create_string_buffer(96)
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
    return release.value.decode() or f"for CUDA {_driver_cuda_version()}"


def _machine_has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # The GPUs are hidden on purpose.
        return False
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _driver_cuda_version() -> int | None:
    """Return 1000 x major + 10 x minor, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _why_no_cuda() -> str:
    driver = _driver_cuda_version()
    if driver is None:
        return (
            "the NVIDIA driver (libcuda.so.1) is missing. Install it, or start the container "
            "with `--gpus all` and NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if driver // 1000 < int(torch.version.cuda.split(".")[0]):
        return (
            f"the driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, and torch needs "
            f"{torch.version.cuda}. Upgrade the driver (CUDA 13 needs 580 or later), or install "
            "a torch built for the older CUDA."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"the driver offers no device (CUDA_VISIBLE_DEVICES is {visible!r}). Check that "
        "`nvidia-smi` lists one, and that this user can open /dev/nvidia*."
    )
