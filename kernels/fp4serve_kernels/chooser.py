"""Which kernel runs a call, and which problems share a launch."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels.backends import BACKENDS, Variant, Workload
from fp4serve_kernels.checks import MAX_EXTENT, MAX_GROUPS
from fp4serve_kernels.lineup import is_named, lineup
from fp4serve_kernels.problem import FP4, Problem
from fp4serve_kernels.qualification import timing
from fp4serve_kernels.stopwatch import Stopwatch
from fp4serve_kernels.weights import PreparedWeights

# Times this close count as equal, and the estimate decides. Noise then seldom changes the choice.
_TIE = 1.03

_Shape = tuple[int, ...]


class Kind(NamedTuple):
    """What problems must have in common to share a launch."""

    device: torch.device
    kernel: str | None
    operand_dtype: torch.dtype


_times: dict[tuple[torch.device, str | None, _Shape], timing.Times] = {}
_timing = threading.Lock()


def tune(weights: PreparedWeights) -> timing.Times:
    """Time the kernels on this shape, once. From then on the fastest serves it."""
    key = (weights.device, weights.kernel, weights.spec[:3])
    with _timing:
        if key not in _times:
            _times[key] = timing.measure(weights, lineup(weights.device, weights.kernel).variants)
    return _times[key]


def run(problems: Sequence[Problem], stopwatch: Stopwatch | None = None) -> list[str]:
    """Compute every problem in as few launches as can be. Returns each launch's kernel."""
    kernels = []
    for kind, batch in _batches(problems):
        variant = _choose_for(kind, batch)
        variant.launch(batch, stopwatch.lap() if stopwatch else None)
        kernels.append(variant.name)
    return kernels


def variant_for(problem: Problem) -> Variant:
    """For a problem that has rows, and a launch to itself."""
    return _choose_for(_kind_of_problem(problem), [problem])


@functools.lru_cache(maxsize=4096)
def choose(kind: Kind, work: Workload, packed: bool, timed_shape: _Shape | None) -> Variant:
    """The fastest on the work's class of row counts if it was timed, else the best guess."""
    ranked = sorted(_contenders(kind, work), key=lambda variant: _estimate(variant, work))
    if timed_shape is None or work.groups > timed_shape[0]:
        return ranked[0]
    times = timing.times_for(_times[kind.device, kind.kernel, timed_shape], packed, work)
    timed = [variant for variant in ranked if variant.name in times]
    best = min((times[variant.name] for variant in timed), default=0)
    return next((variant for variant in timed if times[variant.name] <= _TIE * best), ranked[0])


def kind_of(weights: PreparedWeights, packed: bool, dtype: torch.dtype) -> Kind:
    device, kernel = weights.device, weights.kernel
    return Kind(device, kernel, FP4 if packed and lineup(device, kernel).multiplies_fp4 else dtype)


def _kind_of_problem(problem: Problem) -> Kind:
    return kind_of(problem.weights, problem.a_scales is not None, problem.operand_dtype)


def _choose_for(kind: Kind, batch: Sequence[Problem]) -> Variant:
    packed = batch[0].a_scales is not None
    return choose(kind, Workload.of(batch), packed, _timed_shape(kind, batch))


def _contenders(kind: Kind, work: Workload) -> list[Variant]:
    types = (FP4, torch.bfloat16) if kind.operand_dtype == FP4 else (kind.operand_dtype,)
    able = [v for v in lineup(kind.device, kind.kernel).variants if v.operand_dtype in types]
    forced = [variant for variant in able if is_named(variant, kind.kernel)]
    return forced or [variant for variant in able if variant.backend.takes(work)]


def _estimate(variant: Variant, work: Workload) -> tuple[bool, int, float]:
    backend = variant.backend
    return not backend.expects_to_win(work), BACKENDS.index(backend), backend.cost(variant, work)


def _timed_shape(kind: Kind, batch: Sequence[Problem]) -> _Shape | None:
    shape = batch[0].weights.spec[:3]
    alike = all(problem.weights.spec[:3] == shape for problem in batch[1:])
    return shape if alike and (kind.device, kind.kernel, shape) in _times else None


def _batches(problems: Sequence[Problem]) -> Iterator[tuple[Kind, list[Problem]]]:
    kinds: dict[Kind, list[Problem]] = {}
    for problem in problems:
        if problem.rows:
            kinds.setdefault(_kind_of_problem(problem), []).append(problem)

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
