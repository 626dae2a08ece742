"""Timing the kernels that passed, on resident weights, for each class of row counts."""

import bisect
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice, pairwise
from statistics import fmean
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import GemmWorkload, KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._nvfp4.formats import BLOCK
from fp4serve_kernels._operands.problem import FP4, Problem
from fp4serve_kernels._operands.weights import PreparedWeights
from fp4serve_kernels._utils import devices
from fp4serve_kernels._utils.timer import EventTimer

_ROWS = (1, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
_BOUNDARIES = [math.sqrt(fewer * more) for fewer, more in pairwise(_ROWS)]
_GROUPS = (1, 2, 4, 8, 16, 32, 128)
_MOST_ROWS = 8192  # by then any GPU is full, and more groups change no ranking
_MOST_BYTES = 1 << 30  # of weights that one launch reads; a quarter of it for rows in and out
_FEWEST_VALUES = 1 << 18  # in a matrix; below that, launching is most of any kernel's time

# Each group's share of the rows: even, and ragged as routing leaves them.
_SPREADS = (
    (1,),
    (1.44, 0.56, 1.19, 0.81, 1.31, 0.69, 1.06, 0.94),
    (1.7, 0.3, 0.8, 1.2, 0.55, 1.45, 0.9, 1.1),
)

_MOST_ROUNDS = 8
# After so many rounds, a kernel this many times slower than the best need not repeat itself.
_ROUNDS_TO_CATCH_UP, _OUT_OF_REACH = 4, 1.25
# Classes left out, before the GPU counts as busy, and how many more each timed class allows.
_MOST_UNSETTLED, _UNSETTLED_PER_TIMED = 4, 0.25
_HEAD_STARTS = (1 << 18, 1 << 23)  # the least and most GPU cycles: about 0.15 and 5 ms
_EASING = 0.9  # of a head start that was enough
_AGREEMENT, _JITTER_SECONDS = 1.05, 2e-6  # between the best two rounds
_HOPELESS = 2  # a tile too short for a class, and this many times slower, is not tried on taller

_log = logging.getLogger(__name__)


class GpuBusyError(RuntimeError):
    """Times keep changing, so the GPU has other work."""


class RowClass(NamedTuple):
    packed: bool
    rows: int  # in a group, on average
    groups: int

    def samples(self) -> list[list[int]]:
        """Sets of group sizes. Any one alone could happen to suit a kernel's tiles."""
        spreads = _SPREADS if self.groups > 1 and self.rows > 1 else _SPREADS[:1]
        return [
            [round(self.rows * share) for share in islice(cycle(spread), self.groups)]
            for spread in spreads
        ]


Times = dict[RowClass, dict[str, float]]  # seconds, by kernel


def times_for(times: Times, packed: bool, work: GemmWorkload) -> dict[str, float]:
    """Those of the class that is nearest to the work, if it was timed."""
    rows = _ROWS[bisect.bisect_left(_BOUNDARIES, work.group_rows)]
    alike = [each for each in times if each.rows == rows and each.packed == packed]
    nearest = min(alike, key=lambda each: abs(math.log(each.groups / work.groups)), default=None)
    return times[nearest] if nearest else {}


def measure(weights: PreparedWeights, variants: Sequence[KernelConfig]) -> Times:
    """From the cache, if these kernels have been timed on this shape before."""
    names, gpu = names_of(variants), devices.gpu_of(weights.device)
    if len(names) < 2 or weights.spec.n * weights.spec.k < _FEWEST_VALUES or not gpu:
        return {}
    lineup_hash = hashlib.sha256(repr(names).encode()).hexdigest()[:8]
    records, name = DiskCache(gpu), "times-{}x{}x{}-{}".format(*weights.shape, lineup_hash)
    if (times := records.read(name, _parse)) is not None:
        return times
    try:
        with torch.cuda.device(weights.device):
            times = dict(_benchmark(weights, variants))
    except (torch.OutOfMemoryError, GpuBusyError) as error:
        lack = "time" if isinstance(error, GpuBusyError) else "memory"
        _log.warning(
            "the GPU has no %s to spare: an estimate chooses kernels for %s", lack, weights
        )
        return {}
    records.write(name, list(times.items()))
    return times


def settled(time_each: Callable[[], list[float]]) -> list[float]:
    """The best of each time, once another agrees with it. Other work can only add to a time.

    Kernels that stay far behind are not waited for, since their exact times choose nothing.
    """
    rounds = [time_each()]
    while len(rounds) < _MOST_ROUNDS:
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
        RowClass(bool(packed), int(rows), max(1, groups)): {k: float(t) for k, t in times.items()}
        for (packed, rows, groups), times in record
    }


def _benchmark(
    weights: PreparedWeights, variants: Sequence[KernelConfig]
) -> Iterator[tuple[RowClass, dict[str, float]]]:
    experts, n, k = weights.shape
    most_groups = max(1, min(experts, _GROUPS[-1], _MOST_BYTES // (n * k // 2)))
    most_rows = max(1, min(_MOST_ROWS, 2 * most_groups * _ROWS[-1], _MOST_BYTES // 8 // (n + k)))
    track, allowance = _BenchInputs(weights, most_rows), float(_MOST_UNSETTLED)
    for packed in (False, True):
        types = (torch.bfloat16, FP4) if packed else (torch.bfloat16,)  # float16 ranks alike
        for groups in sorted({min(groups, most_groups) for groups in _GROUPS}):
            runners = [variant for variant in variants if variant.operand_dtype in types]
            for rows in _ROWS:
                row_class = RowClass(packed, rows, groups)
                if max(map(sum, row_class.samples())) > most_rows:
                    break
                try:
                    times = track.run(row_class, runners)
                except GpuBusyError:
                    if (allowance := allowance - 1) < 0:
                        raise
                    continue
                yield row_class, times
                allowance += _UNSETTLED_PER_TIMED
                limit = _HOPELESS * min(times.values())
                runners = [v for v in runners if v.tile_rows > rows or times[v.name] <= limit]


class LaunchDelay:
    """How long the GPU is made to wait before a round, so that it never waits during one.

    A GPU that reaches a kernel's first event before the host has queued the kernel counts the
    host's time as the kernel's. Hosts differ widely, so the wait is found by trying.
    """

    def __init__(self) -> None:
        self._cycles = _HEAD_STARTS[0]

    def run(self, queue_round: Callable[[int], bool]) -> None:
        """`queue_round` takes cycles, and says whether the host kept ahead of the GPU."""
        least, most = _HEAD_STARTS
        while not queue_round(self._cycles):
            if self._cycles == most:  # then the times have to prove themselves by repeating
                return
            self._cycles = min(2 * self._cycles, most)
        self._cycles = max(least, int(_EASING * self._cycles))


class _BenchInputs:
    """Random activations, and a way to make L2 cold, as it is when many layers take turns."""

    def __init__(self, weights: PreparedWeights, rows: int) -> None:
        device, (_, n, k) = weights.device, weights.shape
        generator = torch.Generator(device)  # the caller's random numbers stay as they were
        self._weights, self._timer, self._head_start = weights, EventTimer(), LaunchDelay()
        self._values = torch.randn(
            rows, k, generator=generator, device=device, dtype=torch.bfloat16
        )
        self._codes = self._values.new_empty((rows, k // 2), dtype=torch.uint8)
        self._scales = self._codes.new_empty((rows, k // BLOCK))
        self._codes.random_(generator=generator)
        self._scales.random_(0x20, 0x50, generator=generator)
        self._out = self._values.new_empty((rows, n))
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._flood = torch.zeros(2 * l2_bytes // 4, dtype=torch.float32, device=device)

    def run(self, row_class: RowClass, runners: Sequence[KernelConfig]) -> dict[str, float]:
        """Each kernel's mean time over the class's samples."""
        samples = [self._time(row_class.packed, sizes, runners) for sizes in row_class.samples()]
        return {v.name: fmean(times) for v, *times in zip(runners, *samples, strict=True)}

    def _time(self, packed: bool, sizes: list[int], runners: Sequence[KernelConfig]) -> list[float]:
        rows = slice(sum(sizes))
        a, scales = (self._codes, self._scales[rows]) if packed else (self._values, None)
        problems = [Problem(a[rows], scales, self._weights, sizes, self._out[rows])]
        return settled(lambda: self._round(problems, runners))

    def _round(self, problems: Sequence[Problem], runners: Sequence[KernelConfig]) -> list[float]:
        def queue_round(cycles: int) -> bool:
            self._timer.reset()
            pairs, kept_ahead = [self._timer.event_pair() for _ in runners], True
            torch.cuda._sleep(cycles)
            for variant, events in zip(runners, pairs, strict=True):
                self._flood.sum()
                variant.launch(problems, events)
                kept_ahead &= not events[0].query()
            torch.cuda.current_stream().synchronize()
            return kept_ahead

        self._head_start.run(queue_round)
        return self._timer.seconds_in_each()
