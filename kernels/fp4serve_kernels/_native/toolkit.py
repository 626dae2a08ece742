"""Finds a CUDA compiler that is new enough, and CUTLASS's headers."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fp4serve_kernels._utils.devices import DeviceError

_OLDEST = (12, 8)  # Earlier releases cannot target sm_100a.
_ADVICE = (
    "Install one with `pip install 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'` "
    "(the `nvcc` extra), or point CUDA_HOME at a toolkit."
)


def find_nvcc() -> Path:
    rejected = []
    for nvcc in (path.absolute() for path in _candidates() if path.is_file()):
        release = _release(nvcc)
        if release and release >= _OLDEST:
            return nvcc
        reason = "is release {}.{}".format(*release) if release else "does not run"
        rejected.append(f"{nvcc} {reason}")
    found = "; ".join(dict.fromkeys(rejected)) or "none was found"
    oldest = "{}.{}".format(*_OLDEST)
    raise DeviceError(f"building the GPU kernels needs nvcc {oldest} or later: {found}. {_ADVICE}")


def find_cutlass(version: str) -> Path | None:
    for wheel in importlib.metadata.distributions(name="nvidia-cutlass"):
        if wheel.version == version:
            return Path(str(wheel.locate_file("cutlass_library/source/include"))).absolute()
    return None


def _candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    for folder in sys.path:  # NVIDIA's wheels do not put nvcc on PATH.
        yield Path(folder, "nvidia", "cu13", "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")


def _release(nvcc: Path) -> tuple[int, int] | None:
    try:
        result = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    found = re.search(r"release (\d+)\.(\d+)", result.stdout)
    return (int(found[1]), int(found[2])) if found else None
