"""The autotuner times the available kernels on resident weights, for buckets of row counts."""

import bisect
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from statistics import fmean
from typing import NamedTuple

import torch

from fp4serve_kernels._backends.base import GemmWorkload, KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._native.library import EventTimer
from fp4serve_kernels._nvfp4.formats import BLOCK
from fp4serve_kernels._operands.problem import FP4, Problem
from fp4serve_kernels._operands.weights import PreparedWeights
from fp4serve_kernels._utils import devices

_ROWS = (1, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_BOUNDARIES = [math.sqrt(fewer * more) for fewer, more in pairwise(_ROWS)]
_GROUPS = (1, 2, 4, 8, 16, 32, 128)
_MAX_ROWS = 8192  # This fills any GPU, so more groups would change no ranking.
_MAX_BYTES = 1 << 30  # This caps a launch's weights, and a quarter of it caps its rows.
_MIN_VALUES = 1 << 18  # On a smaller matrix, launch overhead dominates every kernel's time.

# Groups get these shares of the rows: equal ones, and ragged ones like real routing's.
_SPREADS = (
    (1,),
    (1.44, 0.56, 1.19, 0.81, 1.31, 0.69, 1.06, 0.94),
    (1.7, 0.3, 0.8, 1.2, 0.55, 1.45, 0.9, 1.1),
)

_MAX_ROUNDS = 8
_AGREEMENT, _JITTER_SECONDS = 1.05, 2e-6  # A stable time's two best rounds are this close.
# After this many rounds, a kernel this many times slower than the best need not be stable.
_ROUNDS_TO_CATCH_UP, _OUT_OF_REACH = 4, 1.25
# The GPU counts as busy after this many unstable buckets, plus this many for each stable one.
_MAX_UNSTABLE, _UNSTABLE_PER_STABLE = 4, 0.25
_MIN_DELAY, _MAX_DELAY = 1 << 18, 1 << 23  # GPU cycles, about 0.15 and 5 ms
_DELAY_DECAY = 0.9
_PRUNE_RATIO = 2  # A kernel this much slower, with a tile that groups outgrow, is dropped.

_log = logging.getLogger(__name__)


class GpuBusyError(RuntimeError):
    """Times keep changing, so the GPU has other work."""


class Bucket(NamedTuple):
    packed: bool
    rows: int  # mean per group
    groups: int

    def samples(self) -> list[list[int]]:
        """Return several sets of group sizes, as any one may favour a kernel's tiles."""
        spreads = _SPREADS if self.groups > 1 and self.rows > 1 else _SPREADS[:1]
        return [
            [round(self.rows * share) for share in islice(cycle(spread), self.groups)]
            for spread in spreads
        ]


Times = dict[Bucket, dict[str, float]]  # seconds, by kernel


def times_for(times: Times, packed: bool, work: GemmWorkload) -> dict[str, float]:
    rows = _ROWS[bisect.bisect_left(_BOUNDARIES, work.group_rows)]
    matching = [each for each in times if each.rows == rows and each.packed == packed]
    nearest = min(matching, key=lambda each: abs(math.log(each.groups / work.groups)), default=None)
    return times[nearest] if nearest else {}


def measure(weights: PreparedWeights, variants: Sequence[KernelConfig]) -> Times:
    names = names_of(variants)
    gpu = devices.gpu_of(weights.device)
    if len(names) < 2 or weights.spec.n * weights.spec.k < _MIN_VALUES or not gpu:
        return {}
    names_hash = hashlib.sha256(repr(names).encode()).hexdigest()[:8]
    name = "times-{}x{}x{}-{}".format(*weights.shape, names_hash)
    cache = DiskCache(gpu)
    times = cache.read(name, _parse)
    if times is not None:
        return times
    try:
        with torch.cuda.device(weights.device):
            times = dict(_benchmark(weights, variants))
    except (torch.OutOfMemoryError, GpuBusyError) as error:
        lack = "time" if isinstance(error, GpuBusyError) else "memory"
        _log.warning("the GPU has no %s to spare: %s is not autotuned", lack, weights)
        return {}
    cache.write(name, list(times.items()))
    return times


def stable_times(time_each: Callable[[], list[float]]) -> list[float]:
    """Return each kernel's best time once a second round confirms it. Noise only adds time.

    Kernels that stay far behind need no confirmation, since their exact times decide nothing.
    """
    rounds = [time_each()]
    while len(rounds) < _MAX_ROUNDS:
        rounds.append(time_each())
        best_two = [sorted(times)[:2] for times in zip(*rounds, strict=True)]
        reach = _OUT_OF_REACH * min(best_two)[0] if len(rounds) >= _ROUNDS_TO_CATCH_UP else math.inf
        if all(
            second <= best * _AGREEMENT + _JITTER_SECONDS or best > reach
            for best, second in best_two
        ):
            return [best for best, _ in best_two]
    raise GpuBusyError


def _parse(record: list[tuple[tuple[bool, int, int], dict[str, float]]]) -> Times:
    return {
        Bucket(bool(packed), int(rows), max(1, groups)): {k: float(t) for k, t in times.items()}
        for (packed, rows, groups), times in record
    }


def _benchmark(
    weights: PreparedWeights, variants: Sequence[KernelConfig]
) -> Iterator[tuple[Bucket, dict[str, float]]]:
    experts, n, k = weights.shape
    max_groups = max(1, min(experts, _GROUPS[-1], _MAX_BYTES // (n * k // 2)))
    max_rows = max(1, min(_MAX_ROWS, 2 * max_groups * _ROWS[-1], _MAX_BYTES // 8 // (n + k)))
    inputs = _BenchInputs(weights, max_rows)
    allowance = float(_MAX_UNSTABLE)
    for packed in (False, True):
        types = (torch.bfloat16, FP4) if packed else (torch.bfloat16,)  # float16 ranks the same.
        for groups in sorted({min(groups, max_groups) for groups in _GROUPS}):
            kernels = [variant for variant in variants if variant.operand_dtype in types]
            for rows in _ROWS:
                bucket = Bucket(packed, rows, groups)
                if max(map(sum, bucket.samples())) > max_rows:
                    break
                try:
                    times = inputs.run(bucket, kernels)
                except GpuBusyError:
                    allowance -= 1
                    if allowance < 0:
                        raise
                    continue
                yield bucket, times
                allowance += _UNSTABLE_PER_STABLE
                limit = _PRUNE_RATIO * min(times.values())
                kernels = [v for v in kernels if v.tile_rows > rows or times[v.name] <= limit]


class LaunchDelay:
    """Makes the GPU sleep before a round, so that it never waits for the host during one.

    If the GPU reaches a start event before the kernel is queued, the host's time counts as the
    kernel's. Hosts differ widely, so the delay adapts.
    """

    def __init__(self) -> None:
        self._cycles = _MIN_DELAY

    def run(self, queue_round: Callable[[int], bool]) -> None:
        """`queue_round` takes cycles, and says whether the host kept ahead of the GPU."""
        while not queue_round(self._cycles):
            if self._cycles == _MAX_DELAY:  # Give up, and rely on the times having to repeat.
                return
            self._cycles = min(2 * self._cycles, _MAX_DELAY)
        self._cycles = max(_MIN_DELAY, int(_DELAY_DECAY * self._cycles))


class _BenchInputs:
    """Times kernels on random activations with a cold L2, as when many layers take turns."""

    def __init__(self, weights: PreparedWeights, rows: int) -> None:
        device = weights.device
        _, n, k = weights.shape
        generator = torch.Generator(device)  # This leaves the caller's random state alone.
        self._weights = weights
        self._timer = EventTimer()
        self._delay = LaunchDelay()
        self._values = torch.empty(rows, k, device=device, dtype=torch.bfloat16)
        self._values.normal_(generator=generator)
        self._codes = self._values.new_empty((rows, k // 2), dtype=torch.uint8)
        self._scales = self._codes.new_empty((rows, k // BLOCK))
        self._codes.random_(generator=generator)
        self._scales.random_(0x20, 0x50, generator=generator)
        self._out = self._values.new_empty((rows, n))
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._l2_flush = torch.zeros(2 * l2_bytes // 4, dtype=torch.float32, device=device)

    def run(self, bucket: Bucket, kernels: Sequence[KernelConfig]) -> dict[str, float]:
        samples = []
        for sizes in bucket.samples():
            rows = slice(sum(sizes))
            a, scales = (self._codes, self._scales[rows]) if bucket.packed else (self._values, None)
            problems = [Problem(a[rows], scales, self._weights, sizes, self._out[rows])]
            samples.append(stable_times(partial(self._round, problems, kernels)))
        return {v.name: fmean(times) for v, *times in zip(kernels, *samples, strict=True)}

    def _round(self, problems: Sequence[Problem], kernels: Sequence[KernelConfig]) -> list[float]:
        def queue_round(cycles: int) -> bool:
            self._timer.reset()
            pairs = [self._timer.event_pair() for _ in kernels]
            kept_ahead = True
            torch.cuda._sleep(cycles)
            for variant, events in zip(kernels, pairs, strict=True):
                self._l2_flush.sum()
                variant.launch(problems, events)
                kept_ahead &= not events[0].query()
            torch.cuda.current_stream().synchronize()
            return kept_ahead

        self._delay.run(queue_round)
        return self._timer.seconds_in_each()
