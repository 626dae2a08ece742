"""Which kernel runs a call, and which problems share a launch."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import BACKENDS, Launch, Variant, Workload, is_named
from fp4serve_kernels._choice.lineup import lineup
from fp4serve_kernels._choice.qualification import timing
from fp4serve_kernels._machine.stopwatch import Stopwatch
from fp4serve_kernels._nvfp4.checks import MAX_EXTENT, MAX_GROUPS
from fp4serve_kernels._operands.problem import FP4, Outline, Problem
from fp4serve_kernels._operands.weights import PreparedWeights, Profile

# Times this close count as equal, and the estimate decides. Noise then seldom changes the choice.
_TIE = 1.03

MOST_PLANS = 4096  # that are remembered: an engine's every row count, on a few shapes

# What the kernels are chosen for when the choice must not follow the call: a step of decoding.
_TYPICAL = Workload(rows=32 * 16, groups=32, n=4096, plain=False)

_Shape = tuple[int, ...]


class Kind(NamedTuple):
    """What problems must have in common to share a launch."""

    device: torch.device
    kernel: str | None
    operand_dtype: torch.dtype
    batch_invariant: bool = False


_times: dict[tuple[torch.device, str | None, _Shape], timing.Times] = {}
_timing = threading.Lock()


def tune(weights: PreparedWeights) -> timing.Times:
    """Time the kernels on this shape, once. From then on the fastest serves it."""
    key = (weights.device, weights.kernel, weights.spec[:3])
    with _timing:
        if key not in _times:
            _times[key] = timing.measure(weights, lineup(weights.device, weights.kernel).variants)
    return _times[key]


def edition() -> int:
    """Changes whenever choices may have. It belongs in the key of whatever remembers one."""
    return len(_times)


def run(problems: Sequence[Problem], stopwatch: Stopwatch | None = None) -> list[str]:
    """Compute every problem in as few launches as can be. Returns each launch's kernel."""
    if len(problems) == 1 and (outline := problems[0].desc()).rows:
        kernel, launch = plan_alone(edition(), outline)
        launch(problems, stopwatch.event_pair() if stopwatch else None)
        return [kernel]
    kernels = []
    for batch, outlines in _batches(problems):
        variant = variant_for(*outlines)
        variant.launch(batch, stopwatch.event_pair() if stopwatch else None)
        kernels.append(variant.name)
    return kernels


@functools.lru_cache(maxsize=MOST_PLANS)
def plan_alone(edition: int, outline: Outline) -> tuple[str, Launch]:
    """The kernel and launch for a problem that has rows."""
    variant = variant_for(outline)
    return variant.name, variant.backend.plan(variant, outline)


def variant_for(*outlines: Outline) -> Variant:
    """For problems that have rows, and share a launch."""
    first = outlines[0]
    kind = kind_of(first.weights, first.packed, first.operand_dtype)
    return choose(kind, Workload.of(outlines), first.packed, _timed_shape(kind, outlines))


@functools.lru_cache(maxsize=4096)
def choose(kind: Kind, work: Workload, packed: bool, timed_shape: _Shape | None) -> Variant:
    """The fastest on the work's class of row counts if it was timed, else the best guess."""
    contenders = _summing_alike(kind) if kind.batch_invariant else _contenders(kind, work)
    if timed_shape is not None and work.groups <= timed_shape[0]:
        times = timing.times_for(_times[kind.device, kind.kernel, timed_shape], packed, work)
        if timed := [variant for variant in contenders if variant.name in times]:
            best = min(times[variant.name] for variant in timed)
            contenders = [
                each
                for each in timed
                if times[each.name] - each.backend.hidden_seconds <= _TIE * best
            ]
    if len(contenders) == 1:
        return contenders[0]
    return min(contenders, key=lambda variant: _estimate(variant, work))


def kind_of(weights: Profile, packed: bool, dtype: torch.dtype) -> Kind:
    device, kernel = weights.device, weights.kernel
    operand_dtype = FP4 if packed and lineup(device, kernel).multiplies_fp4 else dtype
    return Kind(device, kernel, operand_dtype, weights.batch_invariant)


def _contenders(kind: Kind, work: Workload) -> list[Variant]:
    types = (FP4, torch.bfloat16) if kind.operand_dtype == FP4 else (kind.operand_dtype,)
    able = [v for v in lineup(kind.device, kind.kernel).variants if v.operand_dtype in types]
    forced = [variant for variant in able if is_named(variant, kind.kernel)]
    return forced or [variant for variant in able if variant.backend.takes(work)]


@functools.cache
def _summing_alike(kind: Kind) -> list[Variant]:
    """Kernels that give a row the same bits. Neither the call nor any timing has a say in which."""
    contenders = _contenders(kind, _TYPICAL)
    backend = contenders[0].backend
    own = [variant for variant in contenders if variant.backend is backend]
    return own if backend.sums_in_one_order else [min(own, key=lambda v: backend.cost(v, _TYPICAL))]


def _estimate(variant: Variant, work: Workload) -> tuple[bool, int, float]:
    backend = variant.backend
    return not backend.expects_to_win(work), BACKENDS.index(backend), backend.cost(variant, work)


def _timed_shape(kind: Kind, outlines: Sequence[Outline]) -> _Shape | None:
    shape, *others = {outline.weights.spec[:3] for outline in outlines}
    return shape if not others and (kind.device, kind.kernel, shape) in _times else None


def _batches(problems: Sequence[Problem]) -> Iterator[tuple[list[Problem], list[Outline]]]:
    kinds: dict[Kind, list[tuple[Problem, Outline]]] = {}
    for problem in problems:
        if (outline := problem.desc()).rows:
            kind = kind_of(outline.weights, outline.packed, outline.operand_dtype)
            kinds.setdefault(kind, []).append((problem, outline))

    for alike in kinds.values():
        batch: list[Problem] = []
        outlines: list[Outline] = []
        groups = rows = 0
        for problem, outline in alike:
            # The scheduler can clamp unchecked sizes only to the end of a whole launch.
            needed = MAX_GROUPS if outline.empty_groups is None else outline.groups
            if groups + needed > MAX_GROUPS or rows + outline.rows > MAX_EXTENT:
                yield batch, outlines
                batch, outlines, groups, rows = [], [], 0, 0
            batch.append(problem)
            outlines.append(outline)
            groups, rows = groups + needed, rows + outline.rows
        yield batch, outlines
