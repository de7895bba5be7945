import asyncio
import re
from dataclasses import asdict, replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.monitoring import (
    REPORT,
    ROOT,
    check,
    fleet_status,
    needs_promtool,
    request_record,
    samples,
    scrape,
    values,
)
from warmfleet.core.errors import UnavailableError
from warmfleet.gateway.metrics import counters, exporter
from warmfleet.gateway.metrics.counters import Counters
from warmfleet.gateway.metrics.exporter import Metrics, render_metrics
from warmfleet.wire.status import ControllerStatus, IndexStats


def series(text):
    return {(sample.name, *sorted(sample.labels.items())) for sample in samples(text)}


async def test_counters_are_the_sums_of_what_was_observed():
    text = await scrape(fleet_status(1), num_requests=3)
    expected = {outcome: 3 * count for outcome, count in asdict(REPORT).items()}
    assert values(text, "prompt_tokens_total", "outcome") == expected
    assert values(text, "generated_tokens_total") == 9
    assert values(text, "inter_token_latency_seconds_count") == 6
    assert values(text, "inter_token_latency_seconds_sum") == pytest.approx(3 * 0.042)
    assert values(text, "prefill_saved_seconds_total") == 1.5
    assert values(text, "requests_total", outcome="completed") == 3
    assert values(text, "refusals_total", reason="invalid") == 3
    assert values(text, "failovers_total") == 3


async def test_a_bucket_includes_its_bound_and_all_below():
    buckets = values(await scrape(fleet_status(1), 1), "time_to_first_token_seconds_bucket", "le")
    assert buckets == {bound: float(bound) >= 0.1 for bound in buckets}


async def test_workers_and_controller_are_shown_as_they_reported():
    text = await scrape(fleet_status(1))
    assert values(text, "worker_prompt_tokens_total", "worker", outcome="hit_local") == {
        "0": 300,
        "1": 600,
    }
    device = values(text, "worker_blocks", "state", worker="0", tier="device")
    assert device == {"running": 10, "cached": 70, "free": 20}
    assert values(text, "worker_evictions_total", "tier", worker="0") == {"device": 6, "host": 2}
    ages = values(text, "worker_eviction_age_seconds_bucket", "le", worker="0")
    assert (ages["1.0"], ages["4.0"], ages["15.0"], ages["+Inf"]) == (1, 1, 3, 6)
    assert values(text, "index_repairs_total", "cause") == {"gap": 1, "drift": 2}
    curve = values(text, "capacity_hit_tokens_total", "scale")
    assert curve == {"0.5": 400, "1": 500, "2": 600, "4": 700, "8": 800}
    assert values(text, "advice_lost_tokens_total", cause="changed", part="messages[0]") == 90
    assert values(text, "advice_requests_total", cause="key_order", part="tools") == 2


async def test_every_series_exists_before_the_first_request_and_names_its_fleet():
    idle = replace(fleet_status(0, "blue"), controller=ControllerStatus("ready"))
    text = await scrape(idle)
    busy = series(await scrape(fleet_status(5, "blue"), 5))
    assert series(text) == {each for each in busy if "_tenant_" not in each[0]}
    assert {sample.labels["fleet"] for sample in samples(text)} == {"blue"}


async def test_a_dead_worker_keeps_only_its_health_and_its_restarts():
    status = fleet_status(1)
    dead = replace(status.workers[1], state="restarting", stats=None, restarts=1)
    text = await scrape(replace(status, workers=(status.workers[0], dead)))
    left = {s.name: s.value for s in samples(text) if s.labels.get("worker") == "1"}
    assert left == {"warmfleet_worker_up": 0, "warmfleet_worker_restarts_total": 1}


async def test_counters_of_an_unreachable_controller_are_left_out_and_do_not_fall_to_zero():
    status = fleet_status(1)
    workers = tuple(replace(worker, stats=None) for worker in status.workers)
    controller = replace(status.controller, index=IndexStats())
    text = await scrape(replace(status, workers=workers, controller=controller))
    assert not [s for s in samples(text) if "_index_" in s.name or "_capacity_" in s.name]


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_gateway_shows_its_own_series_when_the_fleet_does_not_answer(hangs, monkeypatch):
    async def read_status():
        if hangs:
            await asyncio.Event().wait()
        raise UnavailableError("No answer.")

    monkeypatch.setattr(exporter, "STATUS_TIMEOUT_S", 0.01)
    metrics = Metrics("default", read_status)
    metrics.on_token(None)
    text = (await render_metrics([metrics])).decode()
    assert values(text, "generated_tokens_total") == 1
    assert values(text, "status_up") == 0
    assert "warmfleet_worker" not in text


async def test_a_models_name_stays_one_label():
    name = '/models/a"} 1\nwarmfleet_forged{b="\\ü'
    text = await scrape(replace(fleet_status(1), model=name))
    assert values(text, "fleet_info", "model") == {name: 1}


async def test_models_and_tenants_are_counted_apart():
    async def read_status():
        return fleet_status(1)

    shared = Counters.private()
    chat = Metrics("default.chat", read_status, shared, "chat")
    coder = Metrics("default.coder", read_status, shared, "coder")
    odd_name = 'ü"} 1 \\' + "\U0001f600" * 50
    for tenant in ("search", "search", odd_name, "ab" * 32, ""):
        chat.on_finished(request_record(tenant=tenant))
    coder.on_finished(request_record(tenant="search"))
    coder.on_refused("rate_limited", "search")
    coder.on_refused("unauthenticated", None)

    text = (await render_metrics([chat, coder])).decode()
    assert text.count("# TYPE warmfleet_requests_total") == 1
    done = {"outcome": "completed"}
    assert values(text, "requests_total", "model_name", **done) == {"chat": 5, "coder": 1}
    by_tenant = values(text, "tenant_requests_total", "tenant", model_name="chat", **done)
    assert by_tenant == {"search": 2, odd_name: 1, "abababab": 1, "anyone": 1}
    search = {"model_name": "chat", "tenant": "search"}
    twice = {outcome: 2 * count for outcome, count in asdict(REPORT).items()}
    assert values(text, "tenant_prompt_tokens_total", "outcome", **search) == twice
    assert values(text, "tenant_time_to_first_token_seconds_sum", **search) == 0.2
    assert values(text, "tenant_blocks", "tier", **search) == {"device": 60, "host": 0}
    refusals = values(text, "tenant_refusals_total", "reason", model_name="coder", tenant="search")
    assert {reason for reason, count in refusals.items() if count} == {"rate_limited"}


async def test_a_scrape_that_is_not_shown_tenants_has_all_else_and_no_name():
    async def read_status():
        return fleet_status(1)

    metrics = Metrics("default", read_status)
    metrics.on_finished(request_record(tenant="search"))
    shown = (await render_metrics([metrics], shows_tenants=True)).decode()
    hidden = (await render_metrics([metrics], shows_tenants=False)).decode()
    assert "search" in shown and "search" not in hidden
    assert samples(hidden) == [each for each in samples(shown) if "tenant" not in each.labels]


async def test_tenants_beyond_the_limit_share_one_label(monkeypatch):
    async def read_status():
        return fleet_status(1)

    monkeypatch.setattr(counters, "MAX_LABELLED_TENANTS", 2)
    metrics = Metrics("default", read_status)
    for tenant in "abcda":
        metrics.on_finished(request_record(tenant=tenant))
    text = (await render_metrics([metrics])).decode()
    by_tenant = values(text, "tenant_requests_total", "tenant", outcome="completed")
    assert by_tenant == {"a": 2, "b": 1, "(other)": 2}


@needs_promtool
async def test_promtool_finds_no_fault():
    check("promtool", "check", "metrics", input=await scrape(fleet_status(1), 1))


async def test_the_manual_lists_exactly_the_metrics_that_exist():
    families = text_string_to_metric_families(await scrape(fleet_status(1)))
    exported = {f.name + "_total" * (f.type == "counter") for f in families}
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"^\| `(warmfleet_\w+)", manual, re.MULTILINE)) == exported
