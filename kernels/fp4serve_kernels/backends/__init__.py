"""The backends, best first. Each offers one kernel for each of its tile sizes."""

from fp4serve_kernels.backends.base import Backend, Launch, Variant, Workload, names_of
from fp4serve_kernels.backends.cpu import Cpu
from fp4serve_kernels.backends.cutlass import Cutlass
from fp4serve_kernels.backends.portable import Portable, PortableHopper
from fp4serve_kernels.backends.sm90 import Sm90, Sm90Split
from fp4serve_kernels.backends.sm100 import Sm100

LAST_RESORT = Portable()  # runs on every GPU, and is tested on Hopper

BACKENDS: tuple[Backend, ...] = (
    Sm100(),
    Cutlass(),
    Sm90(),
    Sm90Split(),
    PortableHopper(),
    LAST_RESORT,
    Cpu(),
)

__all__ = ["BACKENDS", "LAST_RESORT", "Backend", "Launch", "Variant", "Workload", "names_of"]
