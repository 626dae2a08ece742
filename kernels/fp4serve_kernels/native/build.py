"""Building the kernel library, once for each version of its sources. Needs no GPU."""

import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import ninja
from filelock import FileLock

from fp4serve_kernels.errors import DeviceError
from fp4serve_kernels.native.toolkit import find_nvcc

SOURCES = Path(__file__).parent.parent / "csrc"

_HOPPER = "-gencode arch=compute_90a,code=sm_90a"
_EVERY_GPU = (
    f"{_HOPPER} -gencode arch=compute_100a,code=sm_100a "
    "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_80,code=compute_80"
)
_UNITS = {
    "kernels/sm90.cu": _HOPPER,
    "kernels/portable_blocked.cu": _EVERY_GPU,
    "kernels/portable_fragments.cu": _HOPPER,
    "kernels/pack.cu": _HOPPER,
    "kernels/unpack.cu": _EVERY_GPU,
    "kernels/carry.cu": _EVERY_GPU,
    "host/api.cu": _HOPPER,  # has no device code
}
_FLAGS = (
    "-std=c++17 -O3 -I. --threads 0 -Xcompiler -fPIC,-fvisibility=hidden "
    "-Xptxas --warn-on-spills,--warning-as-error"
)

Progress = Callable[[int, int], None]  # steps done, steps in all

_log = logging.getLogger(__name__)


def library_path() -> Path:
    """Named by sources and flags but not by compiler, so that it is found where there is none."""
    digest = hashlib.sha256(_ninja_rules().encode())
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".cu", ".cuh", ".h"):
            digest.update(f"{path.relative_to(SOURCES)}\0".encode() + path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fp4serve")
    folder = Path(os.environ.get("FP4SERVE_CACHE_DIR") or cache).expanduser().absolute()
    return folder / f"libfp4serve-{digest.hexdigest()[:16]}.so"


def build(progress: Progress | None = None) -> Path:
    """Return the library, compiling it if the cache lacks it. Its build log is kept beside it."""
    target = library_path()
    if target.exists():
        return target
    nvcc = find_nvcc()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                _log.info("compiling the GPU kernels with %s", nvcc)
                with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                    target.with_suffix(".log").write_text(_compile(nvcc, Path(folder), progress))
                    Path(folder, "library.so").replace(target)
    except OSError as error:
        raise DeviceError(
            f"cannot build the GPU kernels in {target.parent}: {error}. "
            "Set FP4SERVE_CACHE_DIR to a folder that can be written."
        ) from None
    return target


def _ninja_rules() -> str:
    lines = [
        "rule compile",
        f"  command = $nvcc {_FLAGS} $targets -c $in -o $out",
        "rule link",
        "  command = $nvcc -shared -cudart static -L$libraries $in -o $out",
        "build library.so: link " + " ".join(f"{unit}.o" for unit in _UNITS),
    ]
    for unit, targets in _UNITS.items():
        lines += [f"build {unit}.o: compile {unit}", f"  targets = {targets}"]
    return "\n".join(lines) + "\n"


def _compile(nvcc: Path, folder: Path, progress: Progress | None) -> str:
    for source in SOURCES.rglob("*.*"):  # not copytree, which would keep read-only modes
        copy = folder / source.relative_to(SOURCES)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, copy)
    # The toolkit's wheels keep cudart in lib/, where nvcc does not look.
    paths = {"nvcc": nvcc, "libraries": nvcc.parent.parent / "lib"}
    variables = "".join(
        f"{name} = {shlex.quote(str(path)).replace('$', '$$')}\n" for name, path in paths.items()
    )
    (folder / "build.ninja").write_text(variables + _ninja_rules())

    log = ""
    if progress:
        progress(0, len(_UNITS) + 1)
    with subprocess.Popen(
        [Path(ninja.BIN_DIR, "ninja") if ninja.BIN_DIR else "ninja"],
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            log += line
            if progress and (step := re.match(r"\[(\d+)/(\d+)\] ", line)):
                progress(int(step[1]), int(step[2]))
    if process.returncode:
        hint = "" if shutil.which("g++") else "nvcc needs a C++ compiler: install g++.\n"
        raise DeviceError(f"{nvcc} could not compile the GPU kernels.\n{hint}{log[-4000:]}")
    return log
