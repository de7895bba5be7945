import json
import re
import sys
from collections import defaultdict

import yaml

from support.monitoring import (
    DEPLOY,
    check,
    dashboards,
    fleet_status,
    needs_promtool,
    panel_queries,
    samples,
    scrape,
)

MINUTES = 10
RESTART_MINUTE = 7


def test_the_committed_dashboards_are_what_their_source_builds(tmp_path):
    check(sys.executable, DEPLOY / "grafana" / "build.py", tmp_path)
    built = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert built == dashboards(), "run `python deploy/grafana/build.py`"


def test_the_hit_rate_comes_first_and_no_two_panels_overlap():
    assert next(p for p in dashboards()["cache"]["panels"] if "targets" in p)["title"] == "Hit rate"
    for board in dashboards().values():
        cells = [
            (at["x"] + x, at["y"] + y)
            for at in (panel["gridPos"] for panel in board["panels"])
            for x in range(at["w"])
            for y in range(at["h"])
        ]
        assert len(set(cells)) == len(cells)
        assert max(cells)[0] < 24


def test_the_compose_file_provisions_grafana_with_them():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    mounts = {v.split(":")[1]: DEPLOY / v.split(":")[0] for v in services["grafana"]["volumes"]}

    def provisioned(kind):
        (path,) = (mounts["/etc/grafana/provisioning"] / kind).iterdir()
        return yaml.safe_load(path.read_text())

    (provider,) = provisioned("dashboards")["providers"]
    assert {path.stem for path in mounts[provider["options"]["path"]].iterdir()} == {*dashboards()}
    (source,) = provisioned("datasources")["datasources"]
    assert source["url"] == "http://prometheus:9090" and "prometheus" in services
    scraping = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]


async def test_panels_and_rules_name_only_metrics_that_exist():
    exported = {sample.name for sample in samples(await scrape(fleet_status(1), 1))}
    used = json.dumps(dashboards()) + (DEPLOY / "prometheus" / "alerts.yml").read_text()
    assert set(re.findall(r"(?<![:\w])warmfleet_\w+", used)) <= exported


async def history(gateways):
    """promtool's input: what each gateway, a function of the minute, answered at each minute."""
    series = defaultdict(lambda: ["_"] * (MINUTES + 1))  # A tenant's series begin late.
    for instance, arguments_at in gateways.items():
        for minute in range(MINUTES + 1):
            for sample in samples(await scrape(*arguments_at(minute))):
                labels = sample.labels | {"instance": instance}
                pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
                series[f"{sample.name}{{{pairs}}}"][minute] = str(sample.value)
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


@needs_promtool
async def test_two_gateways_restarts_and_another_fleet_change_no_panel(tmp_path):
    """Fleet `plain` has one gateway and no restart; `rough` does the same work in a harder way."""

    def since_restart(minute):
        return minute - RESTART_MINUTE if minute > RESTART_MINUTE else minute

    def rough(minute):
        return fleet_status(since_restart(minute), "rough", restarts=minute)

    series = await history(
        {
            "alone": lambda minute: (fleet_status(minute, "plain", restarts=minute), 3 * minute),
            "steady": lambda minute: (rough(minute), minute),
            "restarted": lambda minute: (rough(minute), 2 * since_restart(minute)),
        }
    )
    plain, hard = panel_queries("plain", "5m"), panel_queries("rough", "5m")
    assert all(
        'fleet="plain"' in s for q in plain.values() for s in re.findall(r"warmfleet_\S+", q)
    )
    truths = [
        f"count(abs(({plain[panel]}) - ({hard[panel]})) < 1e-9) == bool count({plain[panel]})"
        for panel in plain
    ]
    for panel, value in {
        ("Hit rate", "Hit rate"): 96 / 354,
        ("Generated tokens", "generated"): 9 / 60,
        ("Prompt tokens", "computed"): 330 / 60,
        ("Workers", "up"): 2,
        ("Prompts with advice", "prompts"): 3 / 60,
        ("Disk used", "used"): 2**20,
    }.items():
        truths.append(f"abs(({hard[panel]}) - {value}) < bool 1e-9")
    true = [{"labels": "{}", "value": 1}]
    cases = [{"expr": truth, "eval_time": f"{MINUTES}m", "exp_samples": true} for truth in truths]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    check("promtool", "test", "rules", tmp_path / "test.yml")
