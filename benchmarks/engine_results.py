"""The targets, tables and chart of engines.py."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import doc_tables
from goals import Figure
from vllm_engine import distance

BATCHES = 1, 16, 128
GROUP_SIZE, GROUP_BATCH = 4, 16
PEERS = "marlin", "humming"

Results = dict[str, Any]

_CASES = {str(batch): f"Batch {batch}" for batch in BATCHES} | {"prefill": "Prefill"}
_NAMES = {
    "marlin": "vLLM's Marlin",
    "humming": "vLLM's Humming",
    "served": "fp4serve, served",
    "local": "fp4serve, local",
}
_TARGETS = {"served": (0.9, 1.0, 1.0, 1.3), "local": (1.2, 1.15, 1.15, 1.45)}
_GROUP_TARGET, _DISTANCE_TARGET = 1.5, 1.5


def speedup(results: Results, name: str, case: str) -> float:
    """Compare an engine with the faster of the two peers."""
    return results[name]["rates"][case] / max(results[peer]["rates"][case] for peer in PEERS)


def group_speedup(results: Results) -> float:
    return results["served_group"]["rate"] / results["stock_group"]["rate"]


def figures(results: Results) -> Iterator[Figure]:
    def from_marlin(name: str) -> float:
        return distance(results[name]["logprobs"], results["marlin"]["logprobs"])

    for name, targets in _TARGETS.items():
        for (case, title), target in zip(_CASES.items(), targets, strict=True):
            yield Figure(f"{title}, {name}", speedup(results, name, case), target, "at least")
        ratio = from_marlin(name) / from_marlin("humming")
        title = f"Distance from Marlin over Humming's, {name}"
        yield Figure(title, ratio, _DISTANCE_TARGET, "at most")
    yield Figure("Four engines on one server", group_speedup(results), _GROUP_TARGET, "at least")
    ours, theirs = (results[group]["expert_bytes"] for group in ("served_group", "stock_group"))
    yield Figure("Their share of the experts' memory", ours / theirs)


def tables(results: Results) -> Iterator[str]:
    yield f"Tokens a second of vLLM {results['vllm']} on {results['device']}:\n"
    rows = [
        [title, *(f"{results[name]['rates'][case]:,.0f}" for case in _CASES)]
        for name, title in _NAMES.items()
    ]
    yield doc_tables.table(["Experts", *_CASES.values()], rows)
    stock = f"Each with {_NAMES[_peer_of_group(results)]}"
    rows = [
        [title, f"{results[name]['rate']:,.0f}", f"{results[name]['expert_bytes'] / 1e9:.1f}"]
        for name, title in {"stock_group": stock, "served_group": "On one server"}.items()
    ]
    yield doc_tables.table(["Four engines", "Tokens a second", "GB of experts"], rows)
    yield doc_tables.table_of_figures(figures(results))


def draw(results: Results, path: Path) -> None:
    import chart  # Only this needs matplotlib.

    bars = {
        title: {_NAMES[name]: speedup(results, name, case) for name in _NAMES}
        for case, title in _CASES.items()
    }
    group = {_NAMES[_peer_of_group(results)]: 1.0, _NAMES["served"]: group_speedup(results)}
    bars[f"Four engines,\nbatch {GROUP_BATCH}"] = group
    title = f"vLLM {results['vllm']} on {results['device']}, with Qwen3-30B-A3B's dimensions"
    chart.draw_engines(bars, title, path)


def _peer_of_group(results: Results) -> str:
    return next(it for it in PEERS if results[it]["experts"] == results["stock_group"]["experts"])
