"""Compiling CUDA sources to PTX, and linking them with the interpreter in place of cudart."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from fp4serve_kernels._native.build import library_path
from fp4serve_kernels._native.toolkit import find_nvcc

_HERE = Path(__file__).parent

# The model rounds after each PTX instruction, so the host compiler must not fuse any.
_MODEL_FLAGS = ["-std=c++20", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden,-ffp-contract=off"]

# A real cudart may be in the process already: bind every call here, and leave none open.
_LINK_FLAGS = ["-shared", "-cudart", "none", "-cudadevrt", "none", "--no-device-link"]
_LINK_FLAGS += ["-Xlinker", "-Bsymbolic,--no-undefined"]

_CONTROLS = {
    "ptx_configure": [ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_int32],
    "ptx_allow": [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int32],
    "ptx_make_stale": [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p],
    "ptx_forget": [],
    "ptx_tolerate_cutlass": [ctypes.c_int32],
}


def compile_cuda(source: Path, flags: list[str], inputs: Iterable[Path]) -> Path:
    """An object with uncompressed PTX. `inputs` are the headers whose edits must rebuild it."""
    return _compile(source, [*flags, "--no-compress", "-Xcompiler", "-fPIC"], inputs)


def link(objects: Iterable[Path]) -> ctypes.CDLL:
    """Load `objects` with the interpreter as their CUDA runtime. See control.h for its controls."""
    headers = list(_HERE.glob("*.h"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sources = sorted(_HERE.glob("*.cpp"))
        model = list(pool.map(lambda source: _compile(source, _MODEL_FLAGS, headers), sources))
    objects = [*objects, *model]
    library = ctypes.CDLL(str(_make("interpreted", ".so", _LINK_FLAGS, objects, objects)))
    for name, argtypes in _CONTROLS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = argtypes, None
    return library


def _compile(source, flags, headers):
    return _make(source.stem, ".o", [*flags, "-c"], [source], [source, *sorted(headers)])


def _make(stem, suffix, flags, operands, inputs):
    """Run nvcc on `operands`, unless the cache has its output for these flags and `inputs`."""
    nvcc, version = _nvcc()
    digest = hashlib.sha256("\0".join([version, *map(str, flags)]).encode())
    for path in inputs:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    target = _cache() / f"{stem}-{digest.hexdigest()[:16]}{suffix}"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                output = Path(folder, target.name)
                command = [nvcc, *flags, *operands, "-o", output]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"nvcc could not build {stem}:\n{done.stdout}{done.stderr}")
                output.replace(target)
    return target


@functools.cache
def _nvcc():
    nvcc = find_nvcc()
    return nvcc, subprocess.check_output([nvcc, "--version"], text=True)


def _cache():
    folder = library_path().parent / "interpreter"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
