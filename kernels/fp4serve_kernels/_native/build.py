"""Builds a native library, once for each version of its sources. No GPU is needed."""

import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import ninja
from filelock import FileLock

from fp4serve_kernels._native.build_config import ALL, FLAGS, MAIN, Library
from fp4serve_kernels._native.toolkit import find_cutlass, find_nvcc
from fp4serve_kernels._utils.devices import DeviceError

SOURCES = Path(__file__).parent.parent / "csrc"

ProgressCallback = Callable[[int, int], None]  # (steps done, total steps)

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fp4serve")
    return Path(os.environ.get("FP4SERVE_CACHE_DIR") or default).expanduser().absolute()


def library_path(lib: Library = MAIN) -> Path:
    """The name hashes the sources and flags but not the compiler, which a machine may lack.

    An image installs it in the environment's lib/, where a volume for the cache cannot hide it.
    """
    digest = hashlib.sha256(f"{lib.cutlass}\0{_ninja_rules(lib)}".encode())
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".cu", ".cuh", ".h"):
            digest.update(f"{path.relative_to(SOURCES)}\0".encode() + path.read_bytes())
    installed = Path(sys.prefix, "lib", f"lib{lib.name}-{digest.hexdigest()[:16]}.so")
    return installed if installed.exists() else cache_folder() / installed.name


def is_wanted(lib: Library) -> bool:
    return not lib.cutlass or library_path(lib).exists() or bool(find_cutlass(lib.cutlass))


def library_paths() -> dict[Library, Path | None]:
    """Return each library's path, main one first. An extra that is not installed has None."""
    return {lib: library_path(lib) if is_wanted(lib) else None for lib in ALL}


def build_library(lib: Library = MAIN, progress: ProgressCallback | None = None) -> Path:
    """Compile the library unless it is cached, and keep the build log beside it."""
    target = library_path(lib)
    if target.exists():
        return target
    nvcc = find_nvcc()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                _log.info("compiling %s with %s", target.name, nvcc)
                with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                    log = _compile(lib, nvcc, Path(folder), progress)
                    target.with_suffix(".log").write_text(log)
                    Path(folder, "library.so").replace(target)
    except OSError as error:
        raise DeviceError(
            f"cannot build the GPU kernels in {target.parent}: {error}. "
            "Set FP4SERVE_CACHE_DIR to a folder that can be written."
        ) from None
    return target


def _ninja_rules(lib: Library) -> str:
    lines = [
        "rule compile",
        f"  command = $nvcc {FLAGS} $flags -c $in -o $out",
        "rule link",
        "  command = $nvcc -shared -cudart static -L$libraries $in -o $out",
        "build library.so: link " + " ".join(f"{i}.o" for i in range(len(lib.units))),
    ]
    for i, unit in enumerate(lib.units):
        lines += [f"build {i}.o: compile {unit.source}", f"  flags = {unit.flags}"]
    return "\n".join(lines) + "\n"


def _compile(lib: Library, nvcc: Path, folder: Path, progress: ProgressCallback | None) -> str:
    for source in SOURCES.rglob("*.*"):  # copytree would keep read-only modes.
        copy = folder / source.relative_to(SOURCES)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, copy)
    # The toolkit's wheels keep cudart in lib/, where nvcc does not look.
    paths = {"nvcc": nvcc, "libraries": nvcc.parent.parent / "lib"}
    if lib.cutlass:
        headers = find_cutlass(lib.cutlass)
        if not headers:
            raise DeviceError(f"this needs nvidia-cutlass {lib.cutlass}: the `cutlass` extra")
        paths["cutlass"] = headers
    variables = "".join(
        f"{name} = {shlex.quote(str(path)).replace('$', '$$')}\n" for name, path in paths.items()
    )
    (folder / "build.ninja").write_text(variables + _ninja_rules(lib))

    log = ""
    if progress:
        progress(0, len(lib.units) + 1)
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
