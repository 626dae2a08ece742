"""A simulated GPU, which runs the kernel libraries in the interpreter with CPU tensors as memory.

Setting `devices.simulator` in the kernels package to one of these attaches it.
"""

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch

from fp4serve_kernels import DeviceError
from fp4serve_kernels._native import build_config
from fp4serve_kernels._native.library import Native
from fp4serve_kernels._utils.devices import GpuInfo
from tools.ptxsim import bounds, build
from tools.ptxsim.bounds import Range

_ALIGNMENT = 512  # torch aligns GPU memory to this.


class _Guarded:
    """Wraps a C function, and calls `before` with its arguments first."""

    def __init__(self, function: Callable[..., object], before: Callable[..., None]) -> None:
        self._as_parameter_ = function  # ctypes reads the function's address from here.
        self._before = before

    def __call__(self, *arguments: object) -> object:
        self._before(*arguments)
        return self._as_parameter_(*arguments)


class _Library:
    """Stands for a loaded library, with some of its functions replaced."""

    def __init__(self, loaded: ctypes.CDLL | None, **replaced: Callable[..., object]) -> None:
        self._loaded = loaded
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaded, name)


@dataclasses.dataclass
class SimulatedGpu:
    """The seed picks the schedule, and `tmem_base` is the first TMEM column that a CTA gets."""

    capability: ClassVar[int]  # 90 or 100
    multiprocessors: int = 4
    seed: int = 0
    tmem_base: int = 96
    with_cutlass: bool = False

    def __post_init__(self) -> None:
        self.last_scratch = torch.empty(0, dtype=torch.uint8)
        self._loaded: dict[int, ctypes.CDLL] = {}  # The key is the address of its fp4_gemm.
        self._stale: tuple[torch.Tensor, torch.Tensor] | None = None

    def mutation(self) -> build.Mutation | None:
        """A subclass may name a source file to compile in place of one of the library's."""
        return None

    def make_stale(self, tensor: torch.Tensor, old: torch.Tensor) -> None:
        """Make a launch that uses PDL read `old` in `tensor`, until it waits for the last one."""
        self._stale = tensor, old

    def info(self) -> GpuInfo:
        name = f"Interpreted {type(self).__name__}"
        return GpuInfo(name, divmod(self.capability, 10), self.multiprocessors, "none")

    def load(self, name: str) -> Any:
        """Return a new object each time, so that the product caches nothing across settings."""
        (lib,) = (each for each in build_config.ALL if each.name == name)
        if lib.cutlass and not self.with_cutlass:
            return _Library(None, fp4_kernel_count=lambda: 0)
        loaded = build.kernel_library(lib, self.capability, self.mutation())
        loaded.ptx_configure(self.seed, self.capability, self.multiprocessors, self.tmem_base)
        self._loaded[ctypes.cast(loaded.fp4_gemm, ctypes.c_void_p).value or 0] = loaded
        guards: dict[str, Callable[..., None]] = {
            "fp4_repack_weights": lambda *given: self._allow(bounds.repack_weights(*given)),
            "fp4_write_descriptors": lambda *given: self._allow(bounds.write_descriptors(*given)),
            "fp4_gemm": self._allow_gemm,
            "fp4_gemm_with": self._allow_gemm_with,
            "fp4_moe": self._allow_moe,
        }
        guarded = {f: _Guarded(getattr(loaded, f), guards[f]) for f in guards if hasattr(loaded, f)}
        return _Library(loaded, **guarded)

    def call(self, function: Native, scratch_bytes: int) -> None:
        """Scratch memory is filled with NaNs, and stays in `last_scratch` for tests to read."""
        padded = torch.full((scratch_bytes + _ALIGNMENT,), 0xFF, dtype=torch.uint8)
        self.last_scratch = padded[-padded.data_ptr() % _ALIGNMENT :][:scratch_bytes]
        if message := function(0, 0, self.last_scratch.data_ptr() if scratch_bytes else 0):
            raise DeviceError(message.decode())

    def _allow_gemm(self, call: ctypes.Array[ctypes.c_int64]) -> None:
        self._allow(bounds.gemm(ctypes.addressof(call), len(self.last_scratch)))

    def _allow_gemm_with(self, base: int, operands: bytes) -> None:
        self._allow(bounds.gemm_with(base, operands, len(self.last_scratch)))

    def _allow_moe(self, arguments: bytes) -> None:
        """Check that the workspace's parts fit side by side. The gaps are out of bounds."""
        tensors, workspace = bounds.moe(
            arguments, lambda run, call: self._loaded[run].fp4_scratch_bytes(call)
        )
        # A buffer that is reused has the same start and size in each use.
        parts = sorted({part for part in workspace if part.start and part.nbytes})
        start = self.last_scratch.data_ptr()
        edges = [Range(start, 0), *parts, Range(start + len(self.last_scratch), 0)]
        for part, following in pairwise(edges):
            if part.start + part.nbytes > following.start:
                raise DeviceError(f"out of bounds: in the workspace, {part} runs into {following}")
        self._allow(tensors + parts)

    def _allow(self, ranges: Sequence[Range]) -> None:
        """A layer may run kernels from both libraries, so each is given the ranges."""
        for loaded in self._loaded.values():
            loaded.ptx_forget()
            for start, nbytes, writable in ranges:
                if start and nbytes:
                    loaded.ptx_allow(start, nbytes, writable)
            if self._stale:
                tensor, old = self._stale
                loaded.ptx_make_stale(tensor.data_ptr(), tensor.nbytes, old.data_ptr())
