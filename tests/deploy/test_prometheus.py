import re
from pathlib import Path

import pytest

from support.monitoring import DEPLOY, ROOT, check, needs_promtool

CASES = Path(__file__).with_name("alerts_test.yml")


@needs_promtool
@pytest.mark.parametrize("name", ["prometheus.yml", "kubernetes.yml"])
def test_promtool_accepts_the_configuration_and_its_rules(name):
    check("promtool", "check", "config", DEPLOY / "prometheus" / name)


@needs_promtool
def test_alerts_fire_when_they_should_and_only_then():
    check("promtool", "test", "rules", CASES)


def test_every_alert_has_a_case_and_a_line_in_the_manual():
    def alerts(path):
        return set(re.findall(r"Warmfleet[A-Z]\w+", path.read_text()))

    rules = alerts(DEPLOY / "prometheus" / "alerts.yml")
    assert rules == alerts(CASES) == alerts(ROOT / "docs" / "monitoring.md")
