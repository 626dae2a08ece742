"""Clears the plan caches, for tests that change what the plans depend on."""

from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._gemm import fast_path
from fp4serve_kernels._moe import gpu

_CACHES = (selector.choose, selector._plan, fast_path._plan, gpu._plan)


def forget_plans():
    for cached in _CACHES:
        cached.cache_clear()
