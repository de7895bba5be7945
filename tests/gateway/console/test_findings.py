from dataclasses import replace

import pytest

from support.monitoring import fleet_status
from warmfleet.gateway.console.findings import CurvePoint, capacity_curve, judge_health, rank_fixes
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.status import ControllerStatus
from warmfleet.wire.timeline import Traffic

STATUS = fleet_status(1)
CALM = Traffic(1000, 0, 0, 0, 0, CacheReport())


def with_states(*states):
    pairs = zip(STATUS.workers, states, strict=True)
    return replace(STATUS, workers=tuple(replace(worker, state=state) for worker, state in pairs))


@pytest.mark.parametrize(
    ("status", "recent", "level", "word"),
    [
        (STATUS, CALM, "well", ""),
        (with_states("ready", "draining"), replace(CALM, failed=2, rate_limited=900), "well", ""),
        (with_states("ready", "restarting"), CALM, "degraded", "Worker 1 is restarting"),
        (with_states("starting", "pending"), CALM, "down", "Worker 0 is starting"),
        (STATUS, replace(CALM, failed=50), "degraded", "50 of 1,000"),
        (STATUS, replace(CALM, overloaded=50), "degraded", "full queue"),
        (STATUS, None, "degraded", "store"),
        (replace(STATUS, controller=ControllerStatus("starting")), CALM, "degraded", "controller"),
        (
            replace(with_states("starting", "starting"), controller=ControllerStatus("starting")),
            CALM,
            "degraded",
            "controller",
        ),
    ],
)
def test_health_names_what_is_wrong(status, recent, level, word):
    health = judge_health(status, recent)
    assert health.level == level and word in " ".join(health.notes)


def test_fixes_are_ranked_by_their_tokens_and_new_text_is_none_of_them():
    report = CacheReport(hit_local=100, miss_new=700, miss_evicted=150, miss_tail=50)
    curve = capacity_curve(STATUS.controller.index)
    fixes = rank_fixes(report, {"changed messages[0]": 300}, STATUS.miss_causes, curve)
    assert [fix.share for fix in fixes] == [0.3, 0.15, 0.05]
    assert fixes[0].remedy == "Move the time."
    assert "80% at 8 times" in fixes[1].remedy


def test_a_level_curve_promises_nothing():
    curve = [CurvePoint(scale, 0.5) for scale in (0.5, 1, 2, 4, 8)]
    [fix] = rank_fixes(CacheReport(miss_evicted=10), {}, (), curve)
    assert "curve" not in fix.remedy


def test_a_change_cannot_have_cost_more_than_was_missed():
    report = CacheReport(hit_local=90, miss_new=10)
    [fix] = rank_fixes(report, {"changed messages[0]": 300}, STATUS.miss_causes, [])
    assert fix.share == 0.1
