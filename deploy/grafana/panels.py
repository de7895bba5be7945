"""The look of panels and dashboards. `queries` maps a legend to its query."""

from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, prometheus, stat, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = TypeVar("Panel", stat.Panel, bargauge.Panel, timeseries.Panel)


def fill(panel: Panel, title: str, text: str, unit: str, queries: dict[str, str]) -> Panel:
    panel.title(title).description(text).unit(unit).datasource(SOURCE).min(0)
    for ref, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(ref).expr(query).legend_format(legend)
        panel.with_target(
            target.range() if isinstance(panel, timeseries.Panel) else target.instant()
        )
    return panel.max(1) if unit == "percentunit" else panel


def graph(
    title: str, text: str, unit: str, queries: dict[str, str], span: int = 8, stack: bool = False
) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().span(span).height(8)
    panel.legend(legend.display_mode(options.LegendDisplayMode.LIST)).tooltip(tooltip)
    if stack:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(50)
    return fill(panel, title, text, unit, queries)


def figure(title: str, text: str, unit: str, query: str, span: int, height: int) -> stat.Panel:
    panel = stat.Panel().span(span).height(height).reduce_options(last_value())
    panel.color_mode(options.BigValueColorMode.NONE).graph_mode(options.BigValueGraphMode.NONE)
    return fill(panel, title, text, unit, {title: query})


def bars(
    title: str, text: str, queries: dict[str, str], unit: str = "percentunit"
) -> bargauge.Panel:
    color = build.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")
    panel = bargauge.Panel().span(8).height(8).reduce_options(last_value()).color_scheme(color)
    panel.orientation(options.VizOrientation.HORIZONTAL)
    panel.display_mode(options.BarGaugeDisplayMode.BASIC)
    return fill(panel, title, text, unit, queries)


def last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def variable(name: str, series: str, label: str) -> build.QueryVariable:
    """Returns a menu of the values that `label` has in `series`."""
    query = f"label_values({series}, {label})"
    menu = build.QueryVariable(name).datasource(SOURCE).query(query).definition(query)
    return menu.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def any_of(menu: build.QueryVariable) -> build.QueryVariable:
    """Lets a menu take several values, and starts it with all."""
    everything = model.VariableOption(text="All", value="$__all")
    return menu.multi(True).include_all(True).all_value(".*").current(everything)


def dashboard(
    name: str,
    rows: dict[str, list[stat.Panel | bargauge.Panel | timeseries.Panel]],
    chooses_tenants: bool = False,
) -> model.Dashboard:
    # Each model is a fleet of its own, so choosing a model only narrows the choice of fleets.
    models = variable("model", "warmfleet_status_up", "model_name")
    fleets = variable("fleet", 'warmfleet_status_up{model_name=~"$model"}', "fleet")
    others = build.DashboardLink("warmfleet").type(model.DashboardLinkType.DASHBOARDS)
    board = (
        build.Dashboard(f"warmfleet: {name}")
        .uid(f"warmfleet-{name}")
        .tags(["warmfleet"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["warmfleet"]).include_vars(True).keep_time(True))
        .with_variable(build.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(any_of(models))
        .with_variable(fleets)
    )
    if chooses_tenants:
        tenants = variable("tenant", 'warmfleet_tenant_requests_total{fleet="$fleet"}', "tenant")
        board.with_variable(any_of(tenants))
    ids = iter(range(1, 1000))
    for title, panels in rows.items():
        board.with_row(build.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board.build()
