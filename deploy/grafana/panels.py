"""The kinds of panel. Units are Grafana's ids, which scale themselves: `flops` shows TFLOP/s."""

from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders.common import (
    ReduceDataOptions,
    StackingConfig,
    VizLegendOptions,
    VizTooltipOptions,
)
from grafana_foundation_sdk.builders.dashboard import ThresholdsConfig
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig, Threshold, ThresholdsMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode
from queries import Query

SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = timeseries.Panel | stat.Panel | bargauge.Panel | table.Panel
_Kind = TypeVar("_Kind", timeseries.Panel, stat.Panel, bargauge.Panel, table.Panel)

_FIGURE_HEIGHT, _HEIGHT = 4, 8


def graph(
    title: str, description: str, unit: str, *queries: Query, stacked: bool = False
) -> timeseries.Panel:
    legend = VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    tooltip = VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI)
    stacking = common.StackingMode.NORMAL if stacked else common.StackingMode.NONE
    return (
        _described(timeseries.Panel(), title, description)
        .targets([_target(query, index).range() for index, query in enumerate(queries)])
        .unit(unit)
        .min(0)
        .fill_opacity(40 if stacked else 0)
        .stacking(StackingConfig().mode(stacking))
        .legend(legend.placement(common.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(common.SortOrder.DESCENDING))
    )


def figure(
    title: str, description: str, unit: str, expression: str, *, red_from: float | None = None
) -> stat.Panel:
    return (
        _described(stat.Panel(), title, description)
        .with_target(_target(Query(expression, title)).instant())
        .unit(unit)
        .reduce_options(_latest())
        .graph_mode(common.BigValueGraphMode.NONE)
        .thresholds(_colours(red_from))
        .height(_FIGURE_HEIGHT)
    )


def bars(title: str, description: str, unit: str, query: Query) -> bargauge.Panel:
    return (
        _described(bargauge.Panel(), title, description)
        .with_target(_target(query).instant())
        .unit(unit)
        .min(0)
        .reduce_options(_latest())
        .orientation(common.VizOrientation.HORIZONTAL)
        .display_mode(common.BarGaugeDisplayMode.BASIC)
        .thresholds(_colours())
    )


def listing(title: str, description: str, expression: str, value: str) -> table.Panel:
    """Make a table with a row for each series, and a column for each label and the value."""
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    return (
        _described(table.Panel(), title, description)
        .with_target(_target(Query(expression)).instant().format(PromQueryFormat.TABLE))
        .with_transformation(DataTransformerConfig("organize", options=columns))
        .unit("none")
    )


def _described(panel: _Kind, title: str, description: str) -> _Kind:
    return panel.title(title).description(description).datasource(SOURCE).height(_HEIGHT)


def _target(query: Query, index: int = 0) -> prometheus.Dataquery:
    target = prometheus.Dataquery().datasource(SOURCE).ref_id(ascii_uppercase[index])
    target.editor_mode(QueryEditorMode.CODE).expr(query.expression).legend_format(query.legend)
    return target.interval(query.scrape_interval) if query.scrape_interval else target


def _latest() -> ReduceDataOptions:
    return ReduceDataOptions().calcs(["lastNotNull"])


def _colours(red_from: float | None = None) -> ThresholdsConfig:
    """Left to itself, Grafana turns any value from 80 red."""
    red = [] if red_from is None else [Threshold(red_from, "red")]
    return ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps([Threshold(None, "green"), *red])
