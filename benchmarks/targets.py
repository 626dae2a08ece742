"""Measure the kernels' speed targets on a Hopper GPU, and fail if one is missed."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import arguments
import doc_tables
import goals
import worker
from results import DTYPES, START_UP, SavedRun

from fp4serve_kernels.runtime import build_library
from fp4serve_server.cli.bench.config import PARTS, Step, plan
from fp4serve_server.cli.bench.shapes import shapes_of
from fp4serve_server.cli.bench.timing import Measurement
from fp4serve_server.cli.local import LocalServer

ALL_PARTS = (START_UP.part, *PARTS)


def time_start_up(empty_cache: str) -> Measurement:
    """The cache stays in use afterwards, so that later steps need not build the kernels again."""
    os.environ["FP4SERVE_CACHE_DIR"] = empty_cache
    measurement = Measurement()
    with measurement.attempt("cold build"):
        began = time.perf_counter()
        build_library()  # This leaves out CUTLASS, which is an extra.
        measurement.times["cold build"] = time.perf_counter() - began
    for name in ("first start", "warm start"):
        with measurement.attempt(name):
            began = time.perf_counter()
            with LocalServer("cuda"):
                measurement.times[name] = time.perf_counter() - began
    return measurement


def measure(steps: list[Step], path: Path) -> SavedRun:
    began = time.monotonic()
    results = SavedRun.planned(steps)
    results.save(path)

    def keep(step: Step, measurement: Measurement) -> None:
        results.steps[step] = measurement
        results.save(path)
        times = (f"{name} {taken:.1f}" for name, taken in measurement.times.items())
        print(f"[{time.monotonic() - began:3.0f} s]", *step, *times, file=sys.stderr)
        for line in step.describe(measurement.failures):
            print(f"FAILED {line}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as empty_cache:
        if START_UP in steps:
            keep(START_UP, time_start_up(empty_cache))
        on_gpu = [step for step in steps if step != START_UP]
        for gpu, step, measurement in worker.run_steps(on_gpu):
            results.device = gpu
            keep(step, measurement)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"Run only these: {', '.join(ALL_PARTS)}.")
    add("--dtype", choices=DTYPES, help="Run only this dtype.")
    add("--shapes", type=lambda text: text.split(","), help="Run only these, separated by commas.")
    add("--results", type=Path, default=".tools/bench.json", help="Save each step's times here.")
    add("--saved", type=Path, nargs="+", help="Report on these saved runs, which needs no GPU.")
    add("--chart", type=Path, help="Draw the chart in this .svg or .png file.")
    add("--markdown", action="store_true", help="Print tables for benchmarks/README.md.")
    args = arguments.parse(parser)

    if args.saved:
        if args.parts or args.dtype or args.shapes:
            parser.error("parts, --dtype and --shapes are for measuring, and not for --saved")
        try:
            results = SavedRun.load(args.saved)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    else:
        parts = args.parts or (PARTS if args.shapes else ALL_PARTS)
        if unknown := set(parts) - set(ALL_PARTS):
            parser.error(f"{min(unknown)!r} is not one of {', '.join(ALL_PARTS)}")
        known = {shape for part in parts if part in PARTS for shape in shapes_of(part)}
        if unknown := set(args.shapes or ()) - known:
            parser.error(f"{min(unknown)!r} is not a shape of {', '.join(parts)}")
        steps = plan(parts, [args.dtype] if args.dtype else DTYPES, args.shapes)
        if args.chart and not any(step.part in ("kernels", "models") for step in steps):
            parser.error("--chart needs kernels or models")
        results = measure([START_UP] * (START_UP.part in parts) + steps, args.results)

    figures = goals.figures(results)
    for failure in results.failures:
        print(f"FAILED {failure}", file=sys.stderr)
    if args.chart:
        import chart  # Only this option needs matplotlib.

        try:
            chart.draw(results, args.chart)
        except ValueError as error:
            parser.error(str(error))
    if args.markdown:
        print(*doc_tables.tables(results, figures), sep="\n", end="")
        sys.exit(any(figure.is_missed for figure in figures))
    goals.report_and_exit(figures)


if __name__ == "__main__":
    main()
