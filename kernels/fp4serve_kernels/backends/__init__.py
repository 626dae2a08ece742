"""The kernels, best first. A call goes to the first that runs on its device and takes it."""

from fp4serve_kernels.backends.base import Backend, Variant, Workload
from fp4serve_kernels.backends.cpu import Cpu
from fp4serve_kernels.backends.portable import Portable
from fp4serve_kernels.backends.sm90 import Sm90

BACKENDS: tuple[Backend, ...] = (Sm90(), Portable(), Cpu())

__all__ = ["BACKENDS", "Backend", "Variant", "Workload"]
