"""Writes the dashboard to fp4serve.json, or to the path that it is given."""

import itertools
import sys
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import (
    Dashboard,
    DatasourceVariable,
    QueryVariable,
    Row,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    VariableOption,
    VariableRefresh,
    VariableSort,
)
from panels import SOURCE
from queries import series
from rows import ROWS

_GRID_COLUMNS = 24


def dashboard() -> Dashboard:
    board = (
        Dashboard("fp4serve")
        .uid("fp4serve")
        .description("This dashboard shows calls, latency, the device and the load on each expert.")
        .tags(["fp4serve"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_choice("instance", 'up{job="fp4serve"}'))
        .with_variable(_choice("layer", series("layer_slots_total")))
    )
    ids = itertools.count(1)
    for title, lines in ROWS.items():
        board.with_row(Row(title).id(next(ids)))
        for line in lines():
            for panel in line:
                board.with_panel(panel.id(next(ids)).span(_GRID_COLUMNS // len(line)))
    return board


def _choice(label: str, selector: str) -> QueryVariable:
    return (
        QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.NATURAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # Otherwise All would list the known values, and miss new ones.
        .current(VariableOption(text=["All"], value=["$__all"]))
    )


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("fp4serve.json")
    path.write_text(JSONEncoder(indent=2, sort_keys=True).encode(dashboard().build()) + "\n")
