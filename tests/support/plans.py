"""For tests that change what remembered plans rest on."""

from fp4serve_kernels._choice import chooser
from fp4serve_kernels._gemm import direct
from fp4serve_kernels._layers import gpu

_CACHES = (chooser.choose, chooser._summing_alike, chooser.plan_alone, direct._plan, gpu._plan)


def forget_plans():
    for cached in _CACHES:
        cached.cache_clear()
