"""Compiles CUDA sources to PTX, and links them with the interpreter in place of cudart."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fp4serve_kernels._native import abi
from fp4serve_kernels._native.build import SOURCES, cache_folder
from fp4serve_kernels._native.build_config import FLAGS, Library, TranslationUnit
from fp4serve_kernels._native.toolkit import find_cutlass, find_nvcc

_SERVER_UNITS = ("host/express.cu", "host/runtime.cu", "moe/in_place.cu")
_MODEL = Path(__file__).with_name("src")

# The model rounds after each PTX instruction, so the host compiler must not fuse any.
_MODEL_FLAGS = ["-std=c++20", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden,-ffp-contract=off"]

# A real cudart may be in the process already, so every call must bind to the interpreter.
_LINK_FLAGS = ["-shared", "-cudart", "none", "-cudadevrt", "none", "--no-device-link"]
_LINK_FLAGS += ["-Xlinker", "-Bsymbolic,--no-undefined"]

_CONTROLS: dict[str, list[type]] = {
    "ptx_configure": [ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_int32],
    "ptx_allow": [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int32],
    "ptx_make_stale": [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p],
    "ptx_forget": [],
    "ptx_tolerate_cutlass": [ctypes.c_int32],
}


class Mutation(NamedTuple):
    """Compiles `source` in place of a unit's own file, with the headers under `root`."""

    unit: TranslationUnit
    source: Path
    root: Path = SOURCES


@functools.cache
def kernel_library(lib: Library, capability: int, mutation: Mutation | None) -> ctypes.CDLL:
    """Load one of the product's libraries, with its kernels running in the interpreter."""

    def compile_unit(unit: TranslationUnit) -> Path:
        source, root = SOURCES / unit.source, SOURCES
        if mutation and mutation.unit == unit:
            source, root = mutation.source, mutation.root
        return compile_cuda(source, _ptx_flags(lib, unit, root, capability), _headers(source, root))

    # The interpreter has no copies, graphs or events, which are all that runtime.cu uses.
    units = [unit for unit in lib.units if unit.source not in _SERVER_UNITS]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        loaded = link(pool.map(compile_unit, units))
    loaded.ptx_tolerate_cutlass(bool(lib.cutlass))
    return abi.declare(loaded)


def compile_cuda(source: Path, flags: list[str], inputs: Iterable[Path]) -> Path:
    """Return an object with uncompressed PTX. Editing any of `inputs` rebuilds it."""
    return _compile(source, [*flags, "--no-compress", "-Xcompiler", "-fPIC"], inputs)


def link(objects: Iterable[Path]) -> ctypes.CDLL:
    """Load `objects` with the interpreter as their CUDA runtime. src/control.h has its controls."""
    headers = list(_MODEL.glob("*.h"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sources = sorted(_MODEL.glob("*.cpp"))
        model = list(pool.map(lambda source: _compile(source, _MODEL_FLAGS, headers), sources))
    objects = [*objects, *model]
    library = ctypes.CDLL(str(_make("interpreted", ".so", _LINK_FLAGS, objects, objects)))
    for name, argtypes in _CONTROLS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = argtypes, None
    return library


def cache() -> Path:
    folder = cache_folder() / "ptxsim"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _ptx_flags(lib: Library, unit: TranslationUnit, root: Path, capability: int) -> list[str]:
    """Return the product's flags, but stop at PTX: this GPU's, if the unit has code for it."""
    targets, own = re.findall(r"compute_\d+a", unit.flags), f"compute_{capability}a"
    target = own if own in targets else targets[0]
    flags = shlex.split(re.sub(r"-gencode \S+", "", f"{FLAGS} {unit.flags}"))
    paths = {"-I.": f"-I{root}", "-I$cutlass": f"-I{lib.cutlass and find_cutlass(lib.cutlass)}"}
    return [*(paths.get(flag, flag) for flag in flags), "-gencode", f"arch={target},code={target}"]


def _headers(source: Path, root: Path) -> set[Path]:
    """Return the project's headers that a file includes, however indirectly."""
    found: set[Path] = set()
    pending = [source]
    while pending:
        named = {root / name for name in re.findall(r'#include "(.+)"', pending.pop().read_text())}
        pending += named - found
        found |= named
    return found


def _compile(source: Path, flags: list[str], headers: Iterable[Path]) -> Path:
    return _make(source.stem, ".o", [*flags, "-c"], [source], [source, *sorted(headers)])


def _make(
    stem: str, suffix: str, flags: list[str], operands: Sequence[Path], inputs: Sequence[Path]
) -> Path:
    """Run nvcc on `operands`, unless the cache has its output for these flags and `inputs`."""
    nvcc, version = _nvcc()
    digest = hashlib.sha256("\0".join([version, *flags]).encode())
    for path in inputs:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    target = cache() / f"{stem}-{digest.hexdigest()[:16]}{suffix}"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                output = Path(folder, target.name)
                command: list[str | Path] = [nvcc, *flags, *operands, "-o", output]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"nvcc could not build {stem}:\n{done.stdout}{done.stderr}")
                output.replace(target)
    return target


@functools.cache
def _nvcc() -> tuple[Path, str]:
    nvcc = find_nvcc()
    return nvcc, subprocess.check_output([nvcc, "--version"], text=True)
