"""The charts of the kernels' speedups over Humming, and of whole engines' speeds."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from goals import ratio
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import DTYPES, Rows, SavedRun

# The page shows through, so each colour has to stand out on both white and near-black.
_INK, _BLUE, _ORANGE, _GREEN, _PINK = "#767f8a", "#3987e5", "#d9741a", "#21a366", "#c95fb0"
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "svg.fonttype": "none",  # Outlines of letters would be most of the file.
    "svg.hashsalt": "fp4serve",  # The same results give the same file.
}
_PANELS = {"kernels": "Named shapes, Humming tuned", "models": "Models, Humming's defaults"}
_MARKS = {
    "ours_fp4": ("fp4serve, FP4 in", "D", _PINK),
    "cublas": ("cuBLAS, 16-bit weights", "o", _GREEN),
    "floor": ("Roofline", "|", _INK),
}


def draw(results: SavedRun, path: Path) -> None:
    """Draw the first dtype that has results, in the format of the path's suffix."""
    for dtype in DTYPES:
        if panels := {_PANELS[p]: rows for p in _PANELS if (rows := results.rows(dtype, p))}:
            break
    else:
        raise ValueError("the chart needs results of kernels or models")
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10.4, 5.6), layout="constrained")
        figure.supxlabel("Speedup over Humming", fontsize=10)
        apart = {"wspace": 0.06}
        all_axes = figure.subplots(1, len(panels), sharex=True, squeeze=False, gridspec_kw=apart)[0]
        for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
            _draw_panel(axes, title, rows)
        handles = [*all_axes[0].containers, *all_axes[0].lines]  # The first panel has every mark.
        labels = [handle.get_label() for handle in handles]
        _finish(figure, handles, labels, f"Grouped GEMM on {results.device}, {dtype}", path)


def draw_engines(bars: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """`bars` has each case's speedups by engine, and its first case has every engine."""
    colours = dict(zip(next(iter(bars.values())), (_INK, _ORANGE, _BLUE, _GREEN), strict=True))
    width = 0.8 / len(colours)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        axes, handles = figure.subplots(), {}
        for place, speedups in enumerate(bars.values()):
            for index, (name, speedup) in enumerate(speedups.items()):
                at = place + width * (index - (len(speedups) - 1) / 2)
                handles[name] = axes.bar(at, speedup, 0.92 * width, color=colours[name])
                axes.bar_label(handles[name], fmt="%.2f", fontsize=8, padding=2)
        axes.set_xticks(range(len(bars)), list(bars))
        axes.set_yticks([])
        axes.set_ylabel("Tokens a second, over\nthe faster stock engine's")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        _finish(figure, list(handles.values()), list(handles), title, path)


def _finish(figure: Figure, handles: list[Any], labels: list[str], title: str, path: Path) -> None:
    figure.legend(
        handles,
        labels,
        loc="outside upper center",
        title=title,
        title_fontproperties={"weight": "bold", "size": 12},
        ncols=len(handles),
        frameon=False,
    )
    figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Axes, title: str, rows: Rows) -> None:
    def speedups(name: str) -> list[float]:
        return [ratio(times, "humming", name) for times in rows.values()]

    places = range(len(rows))
    axes.barh(places, speedups("ours"), height=0.62, color=_BLUE, label="fp4serve")
    axes.axvline(1, color=_ORANGE, linewidth=1.8, label="Humming")
    for name, (label, marker, colour) in _MARKS.items():
        if any(name in times for times in rows.values()):
            size, edge, width = (11, colour, 2) if marker == "|" else (6, "white", 0.6)
            axes.plot(
                speedups(name), places, marker, c=colour, ms=size, mec=edge, mew=width, label=label
            )
    for place, times in enumerate(rows.values()):
        speedup = ratio(times, "humming", "ours")
        text = "failed" if math.isnan(speedup) else f"{speedup:.2f}, in {times['ours']:,.1f} µs"
        axes.text(1.02, place, text, va="center", transform=axes.get_yaxis_transform(), size=9)
    axes.set_title(title, fontsize=10)
    axes.set_yticks(places, list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(length=0)
    axes.grid(axis="x", color=_INK, alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
