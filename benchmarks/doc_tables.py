"""Results as Markdown tables, for benchmarks/README.md."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from figures import Figure
from goals import allowed_beside_gemms, beside_gemms, ratio
from results import DTYPES, Results, Rows

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape
from fp4serve_server.cli.bench.tables import HEADINGS, TITLES

_Cell = Callable[[str, dict[str, float]], str]  # of a shape and its times

_TABLES = {
    "Grouped GEMMs": ("kernels", "models"),
    TITLES["layers"]: ("layers",),
    TITLES["host"]: ("host",),
}


def tables(results: Results, figures: Sequence[Figure]) -> Iterator[str]:
    """Times are those of the first dtype that has any, and each dtype gets a column of ratios."""
    for title, parts in _TABLES.items():
        by_dtype = {each: rows for each in DTYPES if (rows := results.joined_rows(parts, each))}
        if by_dtype:
            dtype, rows = next(iter(by_dtype.items()))
            yield f"{title} on {results.device}, median µs in {dtype}:\n"
            headings, cells = zip(*_columns(parts, rows, by_dtype), strict=True)
            body = ([shape, *(cell(shape, rows[shape]) for cell in cells)] for shape in rows)
            yield _table(["Shape", *headings], body)
    yield _table(["Figure", "Target", "Measured"], map(_figure_row, figures))


def _columns(
    parts: Sequence[str], rows: Rows, by_dtype: dict[str, Rows]
) -> Iterator[tuple[str, _Cell]]:
    if "kernels" in parts:
        yield "Rows", _groups
        yield "N", lambda shape, _: str(gemm_shape(shape).n)
        yield "K", lambda shape, _: str(gemm_shape(shape).k)
    for who, heading in HEADINGS.items():
        if any(who in times for times in rows.values()):
            yield heading, partial(_time, who)
            if who == "ours_gemms":
                yield "The rest", lambda _, times: _number(beside_gemms(times))
                yield "Its target", lambda s, _: _number(allowed_beside_gemms(LAYER_SHAPES[s]))
    if "host" not in parts:
        for dtype, own_rows in by_dtype.items():
            yield f"Lead in {dtype}", partial(_lead, own_rows)


def _lead(rows: Rows, shape: str, _: object) -> str:
    return _number(ratio(rows.get(shape, {}), "humming", "ours"), 2)


def _groups(shape: str, _: object) -> str:
    sizes = gemm_shape(shape).group_sizes
    if len(sizes) > 8 and len(set(sizes)) > 1:
        return f"{sum(sizes):,} in {sum(map(bool, sizes))} of {len(sizes)}"
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{len(sizes)} x {sizes[0]:,}"
    return ", ".join(map(str, sizes))


def _time(who: str, _: str, times: dict[str, float]) -> str:
    return _number(times.get(who, math.nan))


def _figure_row(figure: Figure) -> list[str]:
    places = 0 if isinstance(figure.measured, int) else 3 if figure.measured < 3 else 1
    measured = _number(figure.measured, places) or "not measured"
    return [figure.name, figure.target, f"**{measured}**" if figure.is_missed else measured]


def _number(value: float, places: int = 1) -> str:
    return "" if math.isnan(value) else f"{value:,.{places}f}"


def _table(headings: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *body))
