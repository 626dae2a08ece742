"""The backends, best first. Each offers one kernel for each of its tile sizes."""

import torch

from fp4serve_kernels._backends.base import Backend, GemmWorkload, KernelConfig, Launch, names_of
from fp4serve_kernels._backends.cpu import Cpu
from fp4serve_kernels._backends.cutlass import Cutlass
from fp4serve_kernels._backends.portable import Portable, PortableHopper
from fp4serve_kernels._backends.sm90 import Sm90, Sm90Split
from fp4serve_kernels._backends.sm100 import Sm100
from fp4serve_kernels._operands.problem import FP4

FALLBACK = Portable()  # runs on every GPU, and is tested on Hopper

BACKENDS: tuple[Backend, ...] = (
    Sm100(),
    Cutlass(),
    Sm90(),
    Sm90Split(),
    PortableHopper(),
    FALLBACK,
    Cpu(),
)

__all__ = [
    "BACKENDS",
    "FALLBACK",
    "Backend",
    "GemmWorkload",
    "KernelConfig",
    "Launch",
    "candidates",
    "is_named",
    "names_of",
]


def is_named(variant: KernelConfig, kernel: str | None) -> bool:
    return kernel in (variant.backend.name, variant.name)


def candidates(device: torch.device, kernel: str | None = None) -> list[KernelConfig]:
    """All that run on the device, best first; or those named, with what they need beside them."""
    if kernel is None:
        return [variant for backend in BACKENDS for variant in backend.variants(device)]
    # Only the backend that is named is opened, since opening one may mean compiling it.
    backends = [backend for backend in BACKENDS if kernel.startswith(backend.name)]
    named = [v for backend in backends for v in backend.variants(device) if is_named(v, kernel)]
    if not named:
        every = candidates(device)
        choices = dict.fromkeys([*(variant.backend.name for variant in every), *names_of(every)])
        hint = " (it needs a B200 and the `cutlass` extra)" if kernel == "cutlass" else ""
        raise ValueError(
            f"kernel {kernel!r} is not one that runs on {device}{hint}: "
            f"choose from {', '.join(choices)}"
        )
    if named[0].operand_dtype == FP4:  # something has to take 16-bit activations
        named += FALLBACK.variants(device)
    return named
