"""A real Prometheus scrapes a fleet of its own, whose small pools evict, under traffic."""

import json
import math
import os
import random
import signal
from collections import Counter
from dataclasses import asdict
from types import SimpleNamespace

import httpx
import pytest

from support.monitoring import (
    Prometheus,
    check,
    needs_prometheus,
    needs_promtool,
    panel_queries,
    values,
)
from support.served import Served, warmfleet
from warmfleet import Client, SamplingParams
from warmfleet.core.errors import InvalidRequestError

pytestmark = [needs_prometheus, pytest.mark.ray, pytest.mark.slow]

NAME = "watched"
NUM_BLOCKS = 32
SALT = "ours"  # With no key, only salted prompts are compared for advice.
QUERIES = panel_queries(NAME, "10m")
HIT_RATE = QUERIES["Hit rate", "Hit rate"]


def talk(client):
    """Six chats that together outgrow the pools, then the last turn with n=2, and with a change."""
    rng = random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, cache_salt=SALT)
    chats = [rng.choices(range(100, 9000), k=130) for _ in range(6)]
    results = []
    for _ in range(4):
        for pair in (chats[:2], chats[2:4], chats[4:]):
            for _ in range(2):
                answers = client.generate([{"prompt_token_ids": chat} for chat in pair], params)
                for chat, answer in zip(pair, answers, strict=True):
                    chat += [*answer.outputs[0].token_ids, rng.randrange(100, 9000)]
                results += answers
    twice = SamplingParams(n=2, seed=1, max_tokens=5, cache_salt=SALT)
    results += client.generate([{"prompt_token_ids": chats[-1]}], twice)
    # A busy store has time to answer.
    long = SamplingParams(max_tokens=100, ignore_eos=True, cache_salt=SALT)
    return results + client.generate([{"prompt_token_ids": [5, *chats[-1]]}], long)


@pytest.fixture(scope="module")
def live(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    trace = folder / "trace.jsonl"
    flags = ["--name", NAME, "--workers", 2, "--num-blocks", NUM_BLOCKS, "--record-trace", trace]
    with (
        Served("serve", tiny_model, *flags) as served,
        Prometheus(folder, served.http_address) as prometheus,
        Client(served.address) as client,
    ):
        prometheus.wait_for("count(warmfleet_worker_queued_tokens) == 2")
        results = talk(client)
        with pytest.raises(InvalidRequestError):
            client.generate([{"prompt_token_ids": [10**8]}])
        reports = sum((Counter(asdict(result.cache_report)) for result in results), Counter())
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        done_at = prometheus.wait_for(
            f"sum(warmfleet_worker_generated_tokens_total) == {generated}",
            "sum(warmfleet_refusals_total) == 1",
            "sum(warmfleet_advice_requests_total) == 1",
            # A tenant's series begin with its first request, and a rate needs two samples.
            "sum(rate(warmfleet_tenant_time_to_first_token_seconds_count[10m])) > 0",
        )
        yield SimpleNamespace(
            served=served,
            prometheus=prometheus,
            done_at=done_at,
            client=client,
            trace=trace,
            results=results,
            reports=reports,
            generated=generated,
            hit_rate=sum(result.num_cached_tokens for result in results) / reports.total(),
            text=httpx.get(f"{served.url}/metrics", trust_env=False).text,
        )


def test_every_panel_has_data(live):
    for panel, query in QUERIES.items():
        found = live.prometheus.query(query, live.done_at)
        assert found and all(math.isfinite(value) for _, value in found), panel


def test_the_dashboards_hit_rate_is_what_the_clients_saw(live):
    assert 0.3 < live.hit_rate < 0.9 and live.reports["miss_evicted"]
    ((_, shown),) = live.prometheus.query(HIT_RATE, live.done_at)
    assert shown == pytest.approx(live.hit_rate)


def test_counters_are_exactly_the_sum_of_the_responses(live):
    assert Counter(values(live.text, "prompt_tokens_total", "outcome")) == live.reports
    by_worker = (
        Counter(values(live.text, "worker_prompt_tokens_total", "outcome", worker=worker))
        for worker in "01"
    )
    assert sum(by_worker, Counter()) == live.reports
    assert values(live.text, "generated_tokens_total") == live.generated
    assert values(live.text, "requests_total", outcome="completed") == len(live.results)
    assert values(live.text, "time_to_first_token_seconds_count") == len(live.results)


def test_the_capacity_curve_shows_that_more_memory_would_win_back_the_evicted(live):
    query = QUERIES["Capacity curve", "{{scale}}x the cache"]
    curve = {labels["scale"]: value for labels, value in live.prometheus.query(query, live.done_at)}
    lost = live.reports["miss_evicted"] + live.reports["miss_elsewhere"]
    assert curve["8"] == pytest.approx(live.hit_rate + lost / live.reports.total(), abs=0.03)
    assert curve["0.5"] <= curve["1"] < curve["2"] <= curve["4"] <= curve["8"]


@needs_promtool
def test_promtool_finds_no_fault(live):
    check("promtool", "check", "metrics", input=live.text)


def test_the_recorded_trace_replays(live):
    assert len(live.trace.read_text().splitlines()) == len(live.results)
    # Faster than the real fleet, so that no turn arrives before the last answer is cached.
    rates = ["--prefill-tokens-per-s", 10**6, "--decode-tokens-per-s", 10**6]
    done = warmfleet("simulate", live.trace, "--json", "--workers", 1, "--num-blocks", 4096, *rates)
    lost = live.reports["miss_evicted"] + live.reports["miss_elsewhere"]
    unbounded = live.hit_rate + lost / live.reports.total()
    assert json.loads(done.stdout)["hit_rate"] == pytest.approx(unbounded, abs=0.03)


def test_the_response_status_and_the_dashboard_agree_on_what_a_change_cost(live):
    (advice,) = filter(None, (result.cache_advice for result in live.results))
    assert [cause.costliest for cause in live.client.status().miss_causes] == [advice]
    query = QUERIES["Tokens lost to changes", "{{part}} {{cause}}"]
    ((labels, shown),) = live.prometheus.query(query, live.done_at)
    assert labels == {"part": "prompt", "cause": "changed"}
    assert shown == pytest.approx(advice.lost_tokens, rel=0.25)  # `increase` extrapolates.


def test_status_shows_the_same_hit_rate(live):
    shown = warmfleet("status", "--address", live.served.address).stdout
    first = next(line for line in shown.splitlines() if line.startswith("Hit rate"))
    assert first.split()[:3] == ["Hit", "rate", f"{live.hit_rate:.1%}"]


def test_a_dead_workers_gauges_go_and_the_hit_rate_stays(live):
    """Last in this file, since it leaves the fleet a worker short."""
    os.kill(live.client.status().workers[1].pid, signal.SIGKILL)
    dead_at = live.prometheus.wait_for('warmfleet_worker_up{worker="1"} == 0')
    left = live.prometheus.query("warmfleet_worker_blocks", dead_at)
    assert {labels["worker"] for labels, _ in left} == {"0"}
    ((_, shown),) = live.prometheus.query(HIT_RATE, dead_at)
    assert shown == pytest.approx(live.hit_rate)
