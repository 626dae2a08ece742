"""Benchmark results as tables for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fp4serve_server.cli.bench.shapes import shapes_of

TITLES = {
    "kernels": "Kernels",
    "models": "Models' first projections",
    "layers": "MoE layers",
    "host": "Host time",
    "calls": "Calls with packed FP4",
}
HEADINGS = {
    "ours": "fp4serve",
    "ours_gemms": "Its GEMMs",
    "ours_out": "With an output",
    "ours_list": "Sizes in a list",
    "ours_invariant": "Batch invariant",
    "ours_fp4": "fp4serve, FP4 in",
    "floor": "Roofline",
}
_LOAD_FIGURES = {
    "calls_per_second": "calls a second",
    "rows_per_second": "rows a second",
    "batch_requests": "calls in a batch",
}
_LOAD_TIMES = {
    "round_trip": "round trip {}, µs",
    "overhead": "less the kernel {}, µs",
    "stages": "median {}, µs",
}


def show(results: dict[str, Any], headings: Mapping[str, str] = HEADINGS) -> None:
    """Columns follow the order of `headings`. A candidate without a heading is not shown."""
    if "load" in results:
        _show_load(results)
    for part, title in TITLES.items():
        if rows := results.get(part):
            timed = {name: name.replace("_", " ") for times in rows.values() for name in times}
            columns = timed if part == "calls" else headings
            names = [name for name in columns if name in timed]
            table = Table(
                Column("Shape", no_wrap=True),
                *(Column(columns[name], justify="right") for name in names),
                title=f"{title} on {results['device']}, {results['dtype']}, median µs",
            )
            for shape in sorted(rows, key=shapes_of(part).index):
                table.add_row(shape, *(_cell(rows[shape].get(name)) for name in names))
            Console().print(table)


def _show_load(results: dict[str, Any]) -> None:
    loads = results["load"]
    clients = results["clients"]
    pace = f"{results['rate']:g} calls a second" if results["rate"] else "back to back"
    table = Table(
        "",
        *(Column(Text(name), justify="right") for name in loads),
        title=f"{clients} client{'s' * (clients > 1)}, {pace}, on {results['device']}",
        min_width=60,
    )
    table.add_row("transport", *(each["transport"] for each in loads.values()))
    for key, heading in _LOAD_FIGURES.items():
        table.add_row(heading, *(_cell(each[key]) for each in loads.values()))
    for group, heading in _LOAD_TIMES.items():
        table.add_section()
        for key in next(iter(loads.values()))[group]:
            cells = (_cell(each[group][key]) for each in loads.values())
            table.add_row(heading.format(key.replace("_", " ")), *cells)
    Console().print(table)


def _cell(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f}"
