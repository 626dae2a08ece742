"""Benchmark results for people."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table

_TITLES = {"kernels": "Kernels", "calls": "Calls with packed FP4"}
_HEADINGS = {
    "ours": "fp4serve",
    "ours_fp4": "fp4serve, FP4 in",
    "humming": "Humming",
    "cublas": "cuBLAS, 16-bit weights",
}


def show(results: dict[str, Any]) -> None:
    for part, title in _TITLES.items():
        if rows := results.get(part):
            names = list(next(iter(rows.values())))
            headings = (_HEADINGS.get(name, name.replace("_", " ")) for name in names)
            table = Table(
                "Shape",
                *(Column(heading, justify="right") for heading in headings),
                title=f"{title} on {results['device']}, {results['dtype']}, median µs",
            )
            for shape, times in rows.items():
                table.add_row(shape, *(f"{times[name]:,.1f}" for name in names))
            Console().print(table)
