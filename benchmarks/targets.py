"""Measures the speed targets on a Hopper GPU, and fails if one is missed. Run by `make bench`.

Name parts to run only those. With --saved it needs no GPU, and reports on earlier runs.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import doc_tables
import goals
import measuring
from figures import judge
from results import DTYPES, START_UP, Record, Results

from fp4serve_server.cli.bench.shapes import shapes_of
from fp4serve_server.cli.bench.steps import PARTS, Step, plan

ALL_PARTS = (START_UP.part, *PARTS)


def measure(steps: list[Step], path: Path) -> Results:
    results, began = Results.planned(steps), time.monotonic()
    results.save(path)

    def keep(step: Step, record: Record) -> None:
        results.records[step] = record
        results.save(path)
        times = (f"{who} {taken:.1f}" for who, taken in record.times.items())
        print(f"[{time.monotonic() - began:3.0f} s]", *step, *times, file=sys.stderr)
        for line in step.describe(record.failures):
            print(f"FAILED {line}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as empty_cache:
        if START_UP in steps:
            keep(START_UP, measuring.start_up(empty_cache))
        on_gpu = [step for step in steps if step != START_UP]
        for card, step, record in measuring.take_all(
            on_gpu, measuring.open_gpu, measuring.take_on_gpu
        ):
            results.device = card
            keep(step, record)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(ALL_PARTS)}")
    parser.add_argument("--dtype", choices=DTYPES, help="only this one")
    parser.add_argument("--shapes", type=lambda text: text.split(","), help="with commas between")
    parser.add_argument(
        "--results", type=Path, default=Path(".tools/bench.json"), help="saved after every shape"
    )
    parser.add_argument("--saved", type=Path, nargs="+", help="results to use, and measure nothing")
    parser.add_argument("--chart", type=Path, help="where to draw it, as .svg or .png")
    parser.add_argument("--markdown", action="store_true", help="print tables for the docs")
    given = parser.parse_args()

    if given.saved:
        if given.parts or given.dtype or given.shapes:
            parser.error("parts, --dtype and --shapes are for measuring, and not for --saved")
        try:
            results = Results.load(given.saved)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    else:
        parts = given.parts or (PARTS if given.shapes else ALL_PARTS)
        if unknown := set(parts) - set(ALL_PARTS):
            parser.error(f"{min(unknown)!r} is not one of {', '.join(ALL_PARTS)}")
        known = {shape for part in parts if part in PARTS for shape in shapes_of(part)}
        if unknown := set(given.shapes or ()) - known:
            parser.error(f"{min(unknown)!r} is not a shape of {', '.join(parts)}")
        steps = plan(parts, [given.dtype] if given.dtype else DTYPES, given.shapes)
        if given.chart and not any(step.part in ("kernels", "models") for step in steps):
            parser.error("--chart needs kernels or models")
        results = measure([START_UP] * (START_UP.part in parts) + steps, given.results)

    figures = goals.figures(results)
    for failure in results.failures:
        print(f"FAILED {failure}", file=sys.stderr)
    if given.chart:
        import chart  # which needs matplotlib

        try:
            chart.draw(results, given.chart)
        except ValueError as error:
            parser.error(str(error))
    if given.markdown:
        print(*doc_tables.tables(results, figures), sep="\n", end="")
        sys.exit(any(figure.is_missed for figure in figures))
    judge(figures)


if __name__ == "__main__":
    main()
