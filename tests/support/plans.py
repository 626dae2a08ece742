"""For tests that change what remembered plans rest on."""

from fp4serve_kernels import chooser, direct
from fp4serve_kernels.layers import gpu

_CACHES = (chooser.choose, chooser._summing_alike, chooser.plan_alone, direct._plan, gpu._plan)


def forget_plans():
    for cached in _CACHES:
        cached.cache_clear()
