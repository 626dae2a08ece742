"""Which kernel runs a call, and which problems share a launch."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels.backends import BACKENDS, Backend, Variant, Workload
from fp4serve_kernels.checks import MAX_EXTENT, MAX_GROUPS
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.stopwatch import Stopwatch
from fp4serve_kernels.weights import Layout


class _Kind(NamedTuple):
    """What problems must have in common to share a launch."""

    device: torch.device
    kernel: str | None
    layout: int
    operand_dtype: torch.dtype


def usable_backends(device: torch.device, kernel: str | None = None) -> list[Backend]:
    """Those that run on the device, best first; or the one named."""
    usable = [backend for backend in BACKENDS if backend.variants(device)]
    if kernel is None:
        return usable
    if named := [backend for backend in usable if backend.name == kernel]:
        return named
    names = ", ".join(backend.name for backend in usable)
    raise ValueError(f"kernel {kernel!r} is not one that runs on {device}: choose from {names}")


def choose_layout(device: torch.device, kernel: str | None) -> Layout:
    return usable_backends(device, kernel)[0].variants(device)[0].layout


def run(problems: Sequence[Problem], stopwatch: Stopwatch | None = None) -> list[str]:
    """Compute every problem in as few launches as can be. Returns each launch's kernel."""
    kernels = []
    for kind, batch in _batches(problems):
        backend, variant = _choose(kind, Workload.of(batch))
        backend.launch(variant, batch, stopwatch.lap() if stopwatch else None)
        kernels.append(backend.name)
    return kernels


def _batches(problems: Sequence[Problem]) -> Iterator[tuple[_Kind, list[Problem]]]:
    kinds: dict[_Kind, list[Problem]] = {}
    for problem in problems:
        if problem.rows:
            weights = problem.weights
            kind = _Kind(weights.device, weights.kernel, weights.spec.layout, problem.operand_dtype)
            kinds.setdefault(kind, []).append(problem)

    for kind, alike in kinds.items():
        batch: list[Problem] = []
        groups = rows = 0
        for problem in alike:
            # The scheduler can clamp unchecked sizes only to the end of a whole launch.
            on_host = isinstance(problem.group_sizes, list)
            needed = len(problem.group_sizes) if on_host else MAX_GROUPS
            if groups + needed > MAX_GROUPS or rows + problem.rows > MAX_EXTENT:
                yield kind, batch
                batch, groups, rows = [], 0, 0
            batch.append(problem)
            groups, rows = groups + needed, rows + problem.rows
        yield kind, batch


@functools.lru_cache(maxsize=4096)
def _choose(kind: _Kind, work: Workload) -> tuple[Backend, Variant]:
    *choosy, last = usable_backends(kind.device, kind.kernel)
    backend = next((backend for backend in choosy if backend.takes(work)), last)
    fitting = [
        variant
        for variant in backend.variants(kind.device)
        if (variant.layout, variant.operand_dtype) == (kind.layout, kind.operand_dtype)
    ]
    return backend, min(fitting, key=lambda variant: backend.cost(variant, work))
