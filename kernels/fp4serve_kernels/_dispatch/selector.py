"""Which kernel runs a call, and which problems share a launch."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import BACKENDS, GemmWorkload, KernelConfig, Launch, is_named
from fp4serve_kernels._dispatch import autotune
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._nvfp4.checks import MAX_EXTENT, MAX_GROUPS
from fp4serve_kernels._operands.problem import FP4, GemmDesc, Problem
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc
from fp4serve_kernels._utils.timer import EventTimer

# Times this close count as equal, and the estimate decides. Noise then seldom changes the choice.
_TIE = 1.03

MOST_PLANS = 4096  # that are remembered: an engine's every row count, on a few shapes

# What the kernels are chosen for when the choice must not follow the call: a step of decoding.
_TYPICAL = GemmWorkload(rows=32 * 16, groups=32, n=4096, plain=False)

_Shape = tuple[int, ...]


class LaunchKey(NamedTuple):
    """What problems must have in common to share a launch."""

    device: torch.device
    kernel: str | None
    operand_dtype: torch.dtype
    batch_invariant: bool = False


_times: dict[tuple[torch.device, str | None, _Shape], autotune.Times] = {}
_timing = threading.Lock()


def tune(weights: PreparedWeights) -> autotune.Times:
    """Time the kernels on this shape, once. From then on the fastest serves it."""
    key = (weights.device, weights.kernel, weights.spec[:3])
    with _timing:
        if key not in _times:
            _times[key] = autotune.measure(
                weights, available_kernels(weights.device, weights.kernel).variants
            )
    return _times[key]


def autotune_version() -> int:
    """Changes whenever choices may have. It belongs in the key of whatever remembers one."""
    return len(_times)


def run_gemms(problems: Sequence[Problem], timer: EventTimer | None = None) -> list[str]:
    """Compute every problem in as few launches as can be. Returns each launch's kernel."""
    if len(problems) == 1 and (desc := problems[0].desc()).rows:
        kernel, launch = plan_alone(autotune_version(), desc)
        launch(problems, timer.event_pair() if timer else None)
        return [kernel]
    kernels = []
    for batch, descs in _batches(problems):
        variant = select_kernel(*descs)
        variant.launch(batch, timer.event_pair() if timer else None)
        kernels.append(variant.name)
    return kernels


@functools.lru_cache(maxsize=MOST_PLANS)
def plan_alone(autotune_version: int, desc: GemmDesc) -> tuple[str, Launch]:
    """The kernel and launch for a problem that has rows."""
    variant = select_kernel(desc)
    return variant.name, variant.backend.plan(variant, desc)


def select_kernel(*descs: GemmDesc) -> KernelConfig:
    """For problems that have rows, and share a launch."""
    first = descs[0]
    kind = launch_key(first.weights, first.packed, first.operand_dtype)
    return choose(kind, GemmWorkload.of(descs), first.packed, _timed_shape(kind, descs))


@functools.lru_cache(maxsize=4096)
def choose(
    kind: LaunchKey, work: GemmWorkload, packed: bool, timed_shape: _Shape | None
) -> KernelConfig:
    """The fastest on the work's class of row counts if it was timed, else the best guess."""
    contenders = _batch_invariant_kernels(kind) if kind.batch_invariant else _contenders(kind, work)
    if timed_shape is not None and work.groups <= timed_shape[0]:
        times = autotune.times_for(_times[kind.device, kind.kernel, timed_shape], packed, work)
        if timed := [variant for variant in contenders if variant.name in times]:
            best = min(times[variant.name] for variant in timed)
            contenders = [
                each
                for each in timed
                if times[each.name] - each.backend.pdl_allowance_seconds <= _TIE * best
            ]
    if len(contenders) == 1:
        return contenders[0]
    return min(contenders, key=lambda variant: _estimate(variant, work))


def launch_key(weights: WeightDesc, packed: bool, dtype: torch.dtype) -> LaunchKey:
    device, kernel = weights.device, weights.kernel
    operand_dtype = FP4 if packed and available_kernels(device, kernel).multiplies_fp4 else dtype
    return LaunchKey(device, kernel, operand_dtype, weights.batch_invariant)


def _contenders(kind: LaunchKey, work: GemmWorkload) -> list[KernelConfig]:
    types = (FP4, torch.bfloat16) if kind.operand_dtype == FP4 else (kind.operand_dtype,)
    able = [
        v for v in available_kernels(kind.device, kind.kernel).variants if v.operand_dtype in types
    ]
    forced = [variant for variant in able if is_named(variant, kind.kernel)]
    return forced or [variant for variant in able if variant.backend.accepts(work)]


@functools.cache
def _batch_invariant_kernels(kind: LaunchKey) -> list[KernelConfig]:
    """Kernels that give a row the same bits. Neither the call nor any timing has a say in which."""
    contenders = _contenders(kind, _TYPICAL)
    backend = contenders[0].backend
    own = [variant for variant in contenders if variant.backend is backend]
    return (
        own
        if backend.batch_invariant
        else [min(own, key=lambda v: backend.heuristic_cost(v, _TYPICAL))]
    )


def _estimate(variant: KernelConfig, work: GemmWorkload) -> tuple[bool, int, float]:
    backend = variant.backend
    return (
        not backend.is_preferred(work),
        BACKENDS.index(backend),
        backend.heuristic_cost(variant, work),
    )


def _timed_shape(kind: LaunchKey, descs: Sequence[GemmDesc]) -> _Shape | None:
    shape, *others = {desc.weights.spec[:3] for desc in descs}
    return shape if not others and (kind.device, kind.kernel, shape) in _times else None


def _batches(problems: Sequence[Problem]) -> Iterator[tuple[list[Problem], list[GemmDesc]]]:
    kinds: dict[LaunchKey, list[tuple[Problem, GemmDesc]]] = {}
    for problem in problems:
        if (desc := problem.desc()).rows:
            kind = launch_key(desc.weights, desc.packed, desc.operand_dtype)
            kinds.setdefault(kind, []).append((problem, desc))

    for alike in kinds.values():
        batch: list[Problem] = []
        descs: list[GemmDesc] = []
        groups = rows = 0
        for problem, desc in alike:
            # The scheduler can clamp unchecked sizes only to the end of a whole launch.
            needed = MAX_GROUPS if desc.empty_groups is None else desc.groups
            if groups + needed > MAX_GROUPS or rows + desc.rows > MAX_EXTENT:
                yield batch, descs
                batch, descs, groups, rows = [], [], 0, 0
            batch.append(problem)
            descs.append(desc)
            groups, rows = groups + needed, rows + desc.rows
        yield batch, descs
