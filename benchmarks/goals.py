"""Figures that are held to targets, and the kernels' own targets."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from operator import ge, gt, le, lt
from statistics import geometric_mean
from typing import Literal, NamedTuple, NoReturn

from results import DTYPES, START_UP, Rows, SavedRun

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, MODEL_SHAPES, MoEShape

GROUPED = ("G1", "G2", "G3", "G4")
DECODING = ("D1", "D4", "D16", "D32", "D128x4")
VECTORS = ("V1", "V2", "V3")

HOST_MICROSECONDS = 15
_HOST_INPUTS = {"ours": "", "ours_fp4": " with FP4 in", "ours_list": " with sizes in a list"}
# The first start has no target, because it also runs the self-test.
START_UP_SECONDS = {"cold build": 60, "first start": None, "warm start": 10}
LAYER_MICROSECONDS = 15
LAYER_MOVING_RATIO = 1.3
BYTES_PER_MICROSECOND = 3e6

_RELATIONS = {"under": lt, "at most": le, "at least": ge, "over": gt}


class Figure(NamedTuple):
    name: str
    measured: float  # NaN means that it was not measured, and meets no target.
    limit: float | None = None  # A figure without a limit is only reported.
    relation: Literal["under", "at most", "at least", "over"] = "under"

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and not _RELATIONS[self.relation](self.measured, self.limit)

    @property
    def target(self) -> str:
        return "" if self.limit is None else f"{self.relation} {self.limit:.4g}"


def report_and_exit(figures: Sequence[Figure]) -> NoReturn:
    width = max((len(figure.name) for figure in figures), default=0)
    for figure in figures:
        status = "MISSED" if figure.is_missed else "met" if figure.target else ""
        print(f"{figure.name:{width}}{figure.measured:10.3f}  {figure.target:15}{status}".rstrip())
    sys.exit(any(figure.is_missed for figure in figures))


def figures(results: SavedRun) -> list[Figure]:
    """Return the figures of the steps that the run planned."""
    found = []
    if START_UP in results.steps:
        for name, limit in START_UP_SECONDS.items():
            seconds = results.steps[START_UP].times.get(name, math.nan)
            found.append(Figure(f"{name}, s", seconds, limit))
    for dtype in DTYPES:
        rows = partial(results.rows, dtype)
        for figure in (
            *_kernels(rows("kernels")),
            *_speedups(rows("models"), "models", list(MODEL_SHAPES), each=0.95, mean=1.10),
            *_layers(rows("layers")),
            *_invariance(rows("kernels", "models")),
            *_host(rows("host")),
        ):
            found.append(figure._replace(name=f"{dtype}: {figure.name}"))
    return [*found, Figure("failures", len(results.failures), 0, "at most")]


def ratio(times: dict[str, float], above: str, below: str) -> float:
    return times.get(above, math.nan) / times.get(below, math.nan)


def outside_gemms(times: dict[str, float]) -> float:
    """Return our layer's time less that of its GEMMs alone."""
    return times.get("ours", math.nan) - times.get("ours_gemms", math.nan)


def allowed_outside_gemms(shape: MoEShape) -> float:
    """The allowance grows with the bytes that gather, activation and combine must move."""
    rows = shape.tokens * shape.top_k
    gather = combine = 2 * (shape.tokens + rows) * shape.hidden
    activation = rows * shape.intermediate * 3 * 2  # It reads gate and up, and writes one.
    moving = (gather + activation + combine) / BYTES_PER_MICROSECOND
    return round(LAYER_MICROSECONDS + LAYER_MOVING_RATIO * moving, 1)


def _kernels(rows: Rows) -> Iterator[Figure]:
    yield from _speedups(rows, "G", GROUPED, each=1.05, mean=1.25)
    yield from _speedups(rows, "G", GROUPED, mean=1.10, ours="ours_fp4")
    yield from _speedups(rows, "D", DECODING, each=1, mean=1.05)
    yield from _speedups(rows, "V", VECTORS, mean=1.12)
    yield from _speedups(rows, "P", ["P"], each=1)
    for shape in ("G1", "G2", *DECODING, *VECTORS):
        if shape in rows:
            yield Figure(f"cuBLAS / ours, {shape}", ratio(rows[shape], "cublas", "ours"), 1, "over")


def _speedups(
    rows: Rows,
    group: str,
    shapes: Sequence[str],
    *,
    each: float | None = None,
    mean: float | None = None,
    ours: str = "ours",
) -> Iterator[Figure]:
    name = "Humming / ours" + " with FP4 in" * (ours == "ours_fp4")
    ratios = {shape: ratio(rows[shape], "humming", ours) for shape in shapes if shape in rows}
    if each:
        for shape, value in ratios.items():
            yield Figure(f"{name}, {shape}", value, each, "at least")
    if mean and len(ratios) == len(shapes):
        geomean = geometric_mean(ratios.values())
        yield Figure(f"{name}, geomean of {group}", geomean, mean, "at least")


def _invariance(rows: Rows) -> Iterator[Figure]:
    """Batch invariance has no target. It would be the default if it always cost under 3%."""
    name = "batch invariant / not"
    costs = {shape: ratio(each, "ours_invariant", "ours") for shape, each in rows.items()}
    yield from (Figure(f"{name}, {shape}", cost) for shape, cost in costs.items())
    if costs:
        yield Figure(f"{name}, geomean of {len(costs)} shapes", geometric_mean(costs.values()))


def _layers(rows: Rows) -> Iterator[Figure]:
    for shape, times in rows.items():
        yield Figure(f"Humming / ours, {shape}", ratio(times, "humming", "ours"), 1, "over")
    for shape, times in rows.items():
        allowed = allowed_outside_gemms(LAYER_SHAPES[shape])
        yield Figure(f"{shape} less its GEMMs, µs", outside_gemms(times), allowed)


def _host(rows: Rows) -> Iterator[Figure]:
    for shape, times in rows.items():
        if shape in LAYER_SHAPES:
            yield Figure(f"host time of moe, {shape}, µs", times.get("ours", math.nan))
            continue
        for candidate, inputs in _HOST_INPUTS.items():
            name = f"host time of grouped_gemm{inputs}, {shape}, µs"
            yield Figure(name, times.get(candidate, math.nan), HOST_MICROSECONDS, "at most")
        yield Figure(f"host time of Humming, {shape}, µs", times.get("humming", math.nan))
