"""Results as Markdown tables, for docs/performance.md."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from figures import Figure
from goals import allowed_beside_gemms, beside_gemms, ratio
from results import DTYPES, Results, Rows

from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape
from fp4serve_server.cli.bench.tables import HEADINGS, TITLES

_Cell = Callable[[str, dict[str, float]], str]  # of a shape and its times


def tables(results: Results, figures: Sequence[Figure]) -> Iterator[str]:
    for part in ("kernels", "models", "layers", "host"):
        for dtype in DTYPES:
            if rows := results.rows(part, dtype):
                yield f"{TITLES[part]} on {results.device}, {dtype}, median µs:\n"
                headings, cells = zip(*_columns(part, rows), strict=True)
                body = ([shape, *(cell(shape, rows[shape]) for cell in cells)] for shape in rows)
                yield _table(["Shape", *headings], body)
    yield _table(["Figure", "Target", "Measured"], map(_figure_row, figures))


def _columns(part: str, rows: Rows) -> Iterator[tuple[str, _Cell]]:
    if part in ("kernels", "models"):
        yield "Rows in each group" if part == "kernels" else "Rows", _groups
        yield "N", lambda shape, _: str(gemm_shape(shape).n)
        yield "K", lambda shape, _: str(gemm_shape(shape).k)
    for who, heading in HEADINGS.items():
        if any(who in times for times in rows.values()):
            yield heading, partial(_time, who)
            if who == "ours_gemms":
                yield "The rest", lambda _, times: _number(beside_gemms(times))
                yield "Its target", lambda s, _: _number(allowed_beside_gemms(LAYER_SHAPES[s]))
    if part != "host":
        yield "Humming / fp4serve", lambda _, times: _number(ratio(times, "humming", "ours"), 2)


def _groups(shape: str, _: object) -> str:
    sizes = gemm_shape(shape).group_sizes
    if len(sizes) > 8 and len(set(sizes)) > 1:
        return f"{sum(sizes):,} in {sum(map(bool, sizes))} of {len(sizes)} groups"
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{len(sizes)} of {sizes[0]:,}"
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
