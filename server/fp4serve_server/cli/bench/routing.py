"""Skewed routing that is the same on every machine."""

import functools
import random
from bisect import bisect
from itertools import accumulate


@functools.cache
def zipf_sizes(tokens: int, experts: int, top_k: int) -> tuple[int, ...]:
    """Each expert's rows, when a token draws `top_k` distinct ones with weights of 1 / rank."""
    draw = random.Random(0).random  # the only method whose results Python promises to keep
    by_rank = sorted(range(experts), key=lambda _: draw())
    *bounds, total = accumulate(1 / rank for rank in range(1, experts + 1))
    sizes = [0] * experts
    for _ in range(tokens):
        chosen: set[int] = set()
        while len(chosen) < top_k:
            chosen.add(by_rank[bisect(bounds, draw() * total)])
        for expert in chosen:
            sizes[expert] += 1
    return tuple(sizes)
