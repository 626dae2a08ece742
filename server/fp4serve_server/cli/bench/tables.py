"""Benchmark results for people."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table

_TITLES = {"kernels": "Kernels", "layers": "MoE layers", "calls": "Calls with packed FP4"}
_HEADINGS = {
    "ours": "fp4serve",
    "ours_fp4": "fp4serve, FP4 in",
    "cutlass": "CUTLASS, FP4 in",
    "record": "Published record",
    "humming": "Humming",
    "cublas": "cuBLAS, 16-bit weights",
    "torch": "torch, 16-bit weights",
    **{f"{who}_gemms": "its GEMMs" for who in ("ours", "humming", "torch")},
}
_RECORD_NOTE = "Records are not measured here: they are GPU MODE's best, by its own harness."


def show(results: dict[str, Any]) -> None:
    for part, title in _TITLES.items():
        if rows := results.get(part):
            names = list(dict.fromkeys(name for times in rows.values() for name in times))
            headings = (_HEADINGS.get(name, name.replace("_", " ")) for name in names)
            table = Table(
                "Shape",
                *(Column(heading, justify="right") for heading in headings),
                title=f"{title} on {results['device']}, {results['dtype']}, median µs",
                caption=_RECORD_NOTE if "record" in names else None,
            )
            for shape, times in rows.items():
                table.add_row(shape, *(_cell(times.get(name)) for name in names))
            Console().print(table)


def _cell(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f}"
