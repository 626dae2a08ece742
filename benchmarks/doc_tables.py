"""Results as Markdown tables, for benchmarks/README.md."""

import math
from collections.abc import Iterable, Iterator, Sequence

from baselines import HEADINGS
from goals import Figure, allowed_outside_gemms, outside_gemms, ratio
from results import DTYPES, Rows, SavedRun

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape
from fp4serve_server.cli.bench.tables import TITLES

_TABLES = {
    "Grouped GEMMs": ("kernels", "models"),
    TITLES["layers"]: ("layers",),
    TITLES["host"]: ("host",),
}


def tables(results: SavedRun, figures: Sequence[Figure]) -> Iterator[str]:
    """Times are in the first dtype that has any, and each dtype gets a column of speedups."""
    for title, parts in _TABLES.items():
        by_dtype = {dtype: rows for dtype in DTYPES if (rows := results.rows(dtype, *parts))}
        if by_dtype:
            dtype, rows = next(iter(by_dtype.items()))
            yield f"{title} on {results.device}, median µs in {dtype}:\n"
            headings, columns = zip(*_columns(parts, rows, by_dtype), strict=True)
            yield table(headings, zip(*columns, strict=True))
    yield table_of_figures(figures)


def table_of_figures(figures: Iterable[Figure]) -> str:
    return table(["Figure", "Target", "Measured"], map(_figure_row, figures))


def _columns(
    parts: Sequence[str], rows: Rows, by_dtype: dict[str, Rows]
) -> Iterator[tuple[str, list[str]]]:
    yield "Shape", list(rows)
    if "kernels" in parts:
        shapes = [gemm_shape(name) for name in rows]
        yield "Rows", [_groups(shape.group_sizes) for shape in shapes]
        yield "N", [str(shape.n) for shape in shapes]
        yield "K", [str(shape.k) for shape in shapes]
    for name, heading in HEADINGS.items():
        if any(name in times for times in rows.values()):
            yield heading, [_number(times.get(name, math.nan)) for times in rows.values()]
            if name == "ours_gemms":
                yield "Outside its GEMMs", [_number(outside_gemms(rows[s])) for s in rows]
                yield "Its target", [_number(allowed_outside_gemms(LAYER_SHAPES[s])) for s in rows]
    if "host" not in parts:
        for dtype, own in by_dtype.items():
            speedups = (ratio(own.get(shape, {}), "humming", "ours") for shape in rows)
            yield f"Speedup in {dtype}", [_number(speedup, 2) for speedup in speedups]


def _groups(sizes: list[int]) -> str:
    if len(sizes) > 8 and len(set(sizes)) > 1:
        return f"{sum(sizes):,} in {sum(map(bool, sizes))} of {len(sizes)}"
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{len(sizes)} x {sizes[0]:,}"
    return ", ".join(map(str, sizes))


def _figure_row(figure: Figure) -> list[str]:
    places = 0 if isinstance(figure.measured, int) else 3 if figure.measured < 3 else 1
    measured = _number(figure.measured, places) or "not measured"
    return [figure.name, figure.target, f"**{measured}**" if figure.is_missed else measured]


def _number(value: float, places: int = 1) -> str:
    return "" if math.isnan(value) else f"{value:,.{places}f}"


def table(headings: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *body))
