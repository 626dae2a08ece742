"""The backends, best first. Each offers one kernel for each of its tile sizes."""

import torch

from fp4serve_kernels._backends.base import Backend, KernelConfig, names_of
from fp4serve_kernels._backends.cpu import Cpu
from fp4serve_kernels._backends.cutlass import Cutlass
from fp4serve_kernels._backends.portable import Portable
from fp4serve_kernels._backends.sm90 import Sm90, Sm90Split
from fp4serve_kernels._backends.sm100 import Sm100
from fp4serve_kernels._operands.problem import FP4

FALLBACK = Portable("portable")  # It runs on every GPU.

BACKENDS: tuple[Backend, ...] = (
    Sm100(),
    Cutlass(),
    Sm90(),
    Sm90Split(),
    Portable("portable-hopper"),  # This instance reads Hopper's weight layout.
    FALLBACK,
    Cpu(),
)


def is_named(variant: KernelConfig, kernel: str | None) -> bool:
    return kernel in (variant.backend.name, variant.name)


def candidates(device: torch.device, kernel: str | None = None) -> list[KernelConfig]:
    """List the device's kernels, best first, or the named ones and any fallback that they need."""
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
    if named[0].operand_dtype == FP4:  # Some kernel has to take 16-bit activations.
        named += FALLBACK.variants(device)
    return named
