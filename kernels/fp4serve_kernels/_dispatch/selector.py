"""Selects the kernel for each call, and groups problems into launches."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import BACKENDS, is_named
from fp4serve_kernels._backends.base import GemmWorkload, KernelConfig, Launch
from fp4serve_kernels._dispatch import autotune
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._native.library import EventTimer
from fp4serve_kernels._nvfp4.tensor import MAX_EXTENT, MAX_GROUPS
from fp4serve_kernels._operands.problem import FP4, GemmDesc, Problem
from fp4serve_kernels._operands.weights import PreparedWeights, WeightDesc

MAX_PLANS = 4096  # This covers an engine's every row count, on a few shapes.

# Times within this ratio tie, and the heuristic decides, so noise seldom changes the selection.
_TIE = 1.03
_ACTIVATION_SECONDS = 2e-6  # A GEMM that cannot fuse its activation needs another launch for it.
# Batch-invariant kernels are selected for this decode step, whatever the actual call is.
_TYPICAL = GemmWorkload(rows=32 * 16, groups=32, n=4096, plain=False)

_Shape = tuple[int, ...]

autotune_version = 0  # Plan caches include this in their keys, so new timings invalidate them.
_times: dict[tuple[torch.device, str | None, _Shape], autotune.Times] = {}
_tuning = threading.Lock()


class LaunchKey(NamedTuple):
    """Problems can share a launch only if their keys are equal."""

    device: torch.device
    kernel: str | None
    operand_dtype: torch.dtype
    batch_invariant: bool = False


def tune(weights: PreparedWeights) -> autotune.Times:
    """Autotune this shape, unless that has been done."""
    global autotune_version
    key = (weights.device, weights.kernel, weights.spec[:3])
    with _tuning:
        if key not in _times:
            variants = available_kernels(weights.device, weights.kernel).variants
            _times[key] = autotune.measure(weights, variants)
            autotune_version += 1
    return _times[key]


def autotune_report(weights: PreparedWeights) -> Iterator[tuple[autotune.Bucket, dict[str, float]]]:
    """Yield each row count's bucket with the most groups, and its kernels' times in seconds.

    The selected kernel comes first, and the others follow from fastest to slowest.
    """
    times = tune(weights)
    most_groups = {(packed, rows): groups for packed, rows, groups in sorted(times)}
    for (packed, rows), groups in most_groups.items():
        bucket = autotune.Bucket(packed, rows, groups)
        key = _launch_key(weights.desc, packed, torch.bfloat16)
        work = GemmWorkload(groups * rows, groups, weights.spec.n)
        selected = choose(key, work, packed, weights.spec[:3]).name
        ranked = sorted(times[bucket].items(), key=lambda item: (item[0] != selected, item[1]))
        yield bucket, dict(ranked)


def run_gemms(problems: Sequence[Problem], timer: EventTimer | None = None) -> list[str]:
    """Use as few launches as possible, and return the name of each one's kernel."""
    if len(problems) == 1 and (desc := problems[0].desc()).rows:
        kernel, launch = _plan(autotune_version, desc)
        launch(problems, timer.event_pair() if timer else None)
        return [kernel]
    kernels = []
    for pairs in _batches(problems):
        batch, descs = zip(*pairs, strict=True)
        variant = select_kernel(*descs)
        variant.backend.plan(variant, descs)(batch, timer.event_pair() if timer else None)
        kernels.append(variant.name)
    return kernels


@functools.lru_cache(maxsize=MAX_PLANS)
def _plan(autotune_version: int, desc: GemmDesc) -> tuple[str, Launch]:
    variant = select_kernel(desc)
    return variant.name, variant.backend.plan(variant, [desc])


def select_kernel(*descs: GemmDesc, may_fuse: bool = False) -> KernelConfig:
    """The problems must have rows, and must be able to share a launch.

    `may_fuse` says that a SwiGLU follows, which some kernels can do in their epilogue.
    """
    first = descs[0]
    key = _launch_key(first.weights, first.packed, first.operand_dtype)
    shape, *others = {desc.weights.spec[:3] for desc in descs}
    is_tuned = not others and (key.device, key.kernel, shape) in _times
    return choose(key, GemmWorkload.of(descs), first.packed, shape if is_tuned else None, may_fuse)


@functools.lru_cache(maxsize=MAX_PLANS)  # A multi-problem launch has no plan, and asks every time.
def choose(
    key: LaunchKey, work: GemmWorkload, packed: bool, shape: _Shape | None, may_fuse: bool = False
) -> KernelConfig:
    """Use the times of `shape` if they cover the work, and otherwise the heuristic."""
    eligible = _batch_invariant_kernels(key) if key.batch_invariant else _eligible(key, work)
    if shape is not None and work.groups <= shape[0]:
        times = autotune.times_for(_times[key.device, key.kernel, shape], packed, work)
        if timed := [variant for variant in eligible if variant.name in times]:
            eligible = _fastest(timed, times, may_fuse)
    if len(eligible) == 1:
        return eligible[0]
    return min(eligible, key=lambda variant: _heuristic(variant, work))


def _fastest(
    variants: list[KernelConfig], times: dict[str, float], may_fuse: bool
) -> list[KernelConfig]:
    """Return those that tie for the best time. Of those, the ones that save a launch win."""
    fusing = [variant for variant in variants if may_fuse and variant.fuses_swiglu]
    extra = _ACTIVATION_SECONDS * bool(fusing)
    costs = {v: times[v.name] + (0 if v in fusing else extra) for v in variants}
    tie = _TIE * min(costs.values())
    tied = [v for v in variants if costs[v] - v.backend.pdl_allowance_seconds <= tie]
    return [variant for variant in tied if variant in fusing] or tied


def _launch_key(weights: WeightDesc, packed: bool, dtype: torch.dtype) -> LaunchKey:
    device, kernel = weights.device, weights.kernel
    operand_dtype = FP4 if packed and available_kernels(device, kernel).multiplies_fp4 else dtype
    return LaunchKey(device, kernel, operand_dtype, weights.batch_invariant)


def _eligible(key: LaunchKey, work: GemmWorkload) -> list[KernelConfig]:
    types = (FP4, torch.bfloat16) if key.operand_dtype == FP4 else (key.operand_dtype,)
    variants = available_kernels(key.device, key.kernel).variants
    able = [variant for variant in variants if variant.operand_dtype in types]
    forced = [variant for variant in able if is_named(variant, key.kernel)]
    return forced or [variant for variant in able if variant.backend.accepts(work)]


def _batch_invariant_kernels(key: LaunchKey) -> list[KernelConfig]:
    """List kernels that all give a row the same bits, whatever the call and the timings."""
    eligible = _eligible(key, _TYPICAL)
    backend = eligible[0].backend
    own = [variant for variant in eligible if variant.backend is backend]
    if backend.batch_invariant:
        return own
    return [min(own, key=lambda variant: backend.heuristic_cost(variant, _TYPICAL))]


def _heuristic(variant: KernelConfig, work: GemmWorkload) -> tuple[bool, int, float]:
    backend = variant.backend
    cost = backend.heuristic_cost(variant, work)
    return not backend.is_preferred(work), BACKENDS.index(backend), cost


def _batches(problems: Sequence[Problem]) -> Iterator[list[tuple[Problem, GemmDesc]]]:
    by_key: dict[LaunchKey, list[tuple[Problem, GemmDesc]]] = {}
    for problem in problems:
        desc = problem.desc()
        if desc.rows:
            key = _launch_key(desc.weights, desc.packed, desc.operand_dtype)
            by_key.setdefault(key, []).append((problem, desc))

    for compatible in by_key.values():
        start = groups = rows = 0
        for index, (_, desc) in enumerate(compatible):
            # The tile scheduler can clamp unchecked sizes only to the end of a whole launch.
            needed = MAX_GROUPS if desc.empty_groups is None else desc.groups
            if groups + needed > MAX_GROUPS or rows + desc.rows > MAX_EXTENT:
                yield compatible[start:index]
                start = index
                groups = rows = 0
            groups += needed
            rows += desc.rows
        yield compatible[start:]
