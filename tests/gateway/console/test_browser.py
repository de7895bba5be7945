"""Chromium opens the console of a real fleet, which has two gateway processes and a collector."""

import json
import os
import random
import signal
from types import SimpleNamespace

import grpc
import httpx
import pytest
import yaml
from playwright.sync_api import expect

from support.browser import needs_chromium, open_browser, open_page
from support.collector import CALLER_SPAN_ID, TRACE_ID, Collector, attributes, traceparent
from support.served import Served, eventually, warmfleet
from warmfleet import Client, UnavailableError
from warmfleet.api.request import Request
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto import warmfleet_pb2_grpc as services

pytestmark = [needs_chromium, pytest.mark.ray, pytest.mark.slow]

ADMIN_KEY = "the-admin-key"
ODD_NAME = "<img src=x onerror=alert(1)>"
KEYS = {"search": "key-of-search", ODD_NAME: "key-of-odd", "leaver": "key-of-leaver"}
MARKER = "zanzibar"
RULES = " ".join(f"Rule {number} is about {MARKER} and {number * 7}." for number in range(20))


def chat(site, tenant, system, headers=None, **fields):
    """Each call has a connection of its own, so the calls reach both processes."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
    response = httpx.post(
        f"{site.served.url}/v1/chat/completions",
        json={"model": "chat", "messages": messages, "max_tokens": 4} | fields,
        headers={"authorization": f"Bearer {KEYS[tenant]}"} | (headers or {}),
        timeout=60,
        trust_env=False,
    )
    return response.raise_for_status().json()


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (folder / "no-model").mkdir()
    config = {
        "admin-key": ADMIN_KEY,
        "tenants": {name: {"api-keys": [key], "weight": 2} for name, key in KEYS.items()},
        "models": {
            "chat": {"model": str(tiny_model), "workers": 2, "num-blocks": 256},
            "broken": {"model": str(folder / "no-model")},
        },
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    flags = ["--config", folder / "config.yaml", "--gateways", 2, "--otlp-traces-endpoint"]
    with (
        Collector() as collector,
        Served("serve", *flags, collector.endpoints["grpc"]) as served,
        Client(served.address, api_key=ADMIN_KEY) as admin,
        open_browser() as browser,
    ):
        yield SimpleNamespace(served=served, admin=admin, browser=browser, collector=collector)


@pytest.fixture
def page(site):
    with open_page(site.browser, site.served.url) as page:
        yield page


def sign_in(site, page):
    page.goto(f"{site.served.url}/console")
    expect(page.get_by_label("Admin key")).to_be_focused()
    page.keyboard.type(ADMIN_KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#board")).to_be_visible()


def test_only_the_admin_key_opens_it_and_an_idle_fleet_says_what_is_missing(site, page):
    assert page.goto(f"{site.served.url}/console").status == 401
    page.get_by_label("Admin key").fill(KEYS["search"])
    page.keyboard.press("Enter")
    expect(page.locator("#key-problem")).to_contain_text("needs the admin key")
    expect(page.locator("#board")).to_be_hidden()

    sign_in(site, page)
    expect(page.locator("#health")).to_contain_text("Healthy")
    expect(page.locator("#health")).to_contain_text("The model broken is not up")
    expect(page.locator("#hit-rate")).to_contain_text("No prompt in this period")
    expect(page.locator("#requests")).to_contain_text("No request has ended yet")
    expect(page.locator("#pins")).to_contain_text("Nothing is pinned")

    page.get_by_label("Model").select_option("broken")
    expect(page.locator("#health")).to_contain_text("Not serving")
    expect(page.locator("#workers")).to_be_hidden()
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Admin key")).to_be_visible()


@pytest.fixture(scope="module")
def answers(site):
    """One tenant repeats its system prompt, and another puts the time before it."""
    rng = random.Random(0)
    answers = [chat(site, "search", RULES, {"x-request-id": f"search-{n}"}) for n in range(5)]
    for _ in range(5):
        stamp = f"It is {rng.randrange(24)}:{rng.randrange(10, 60)}. "
        answers.append(chat(site, ODD_NAME, stamp + RULES))
    eventually(lambda: len(site.admin.requests(model="chat")) == len(answers))
    return answers


def test_it_shows_the_hit_rate_that_callers_saw_and_what_would_raise_it(site, answers, page):
    with Client(site.served.address, api_key=KEYS["search"]) as client:
        pin = client.pin_requests([Request(RULES)])
    usages = [answer["usage"] for answer in answers]
    hits = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    hit_rate = hits / sum(usage["prompt_tokens"] for usage in usages)
    bodies = []
    page.on("response", lambda response: "/api/" in response.url and bodies.append(response))
    sign_in(site, page)

    expect(page.locator("#hit-rate .answer")).to_contain_text(f"{hit_rate:.1%}")
    expect(page.locator("#best-fix")).to_contain_text("Text changes in the first message")
    expect(page.locator("#history-chart .barlayer .trace").first).to_be_attached()
    expect(page.locator("#curve-chart .point")).to_have_count(5)
    expect(page.locator("#workers tbody tr")).to_have_count(2)
    expect(page.locator("#pins")).to_contain_text(pin.id)
    expect(page.locator("#prefixes tbody tr").first).to_contain_text("search")
    expect(page.locator("#requests tbody tr")).to_have_count(len(answers))
    for panel in ("#tenants", "#requests", "#best-fix"):
        expect(page.locator(panel)).to_contain_text(ODD_NAME)
    assert page.locator("main img").count() == 0
    for body in bodies:
        assert MARKER not in body.text() and "key-of" not in body.text()


def test_a_timeline_is_found_opened_and_closed_by_keyboard_alone(site, answers, page):
    sign_in(site, page)
    page.get_by_role("link", name="Skip to recent requests").focus()
    for key in ("Enter", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("search-3\n")
    expect(page.locator("#requests tbody tr")).to_have_count(1)
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    dialog = page.get_by_role("dialog", name="Request search-3")
    for words in ("Tokenising", "Placement", "the longest prefix", "Prefill", "Decoding"):
        expect(dialog).to_contain_text(words)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="search-3")).to_be_focused()


def test_it_keeps_its_figures_while_the_gateway_is_away_and_recovers(site, answers, page):
    sign_in(site, page)
    page.route("**/api/**", lambda route: route.abort())
    page.get_by_text("1 hour").click()
    expect(page.locator("#error")).to_contain_text("The gateway does not answer. These figures")
    expect(page.locator("#workers tbody tr")).to_have_count(2)
    page.unroute("**/api/**")
    expect(page.locator("#error")).to_be_hidden()


def test_the_log_the_command_and_the_spans_tell_of_the_same_request(site, answers):
    chat(site, "search", RULES, {"x-request-id": "traced", "traceparent": traceparent()})
    [timeline] = eventually(lambda: site.admin.requests(TRACE_ID))
    names = [phase.name for phase in timeline.phases]
    assert names[-3:] == ["worker_queue", "prefill", "decode"]
    assert sum(phase.duration_s for phase in timeline.phases) == pytest.approx(timeline.duration_s)

    flags = ["--address", site.served.address, "--admin-key", ADMIN_KEY, "--json"]
    [shown] = json.loads(warmfleet("requests", "traced", *flags).stdout)
    assert (shown["tenant"], shown["model"], shown["trace_id"]) == ("search", "chat", TRACE_ID)
    [line] = eventually(lambda: [s for s in site.served.log.splitlines() if '"traced"' in s])
    assert set(json.loads(line[line.index("{") :])["timeline"]) == set(names)
    eventually(lambda: "llm_request" in site.collector.trace(TRACE_ID))
    spans = site.collector.trace(TRACE_ID)
    assert set(spans) == {"llm_request", *names}
    assert spans["llm_request"].parent_span_id.hex() == CALLER_SPAN_ID
    assert MARKER not in str(site.collector.spans)


def test_only_a_scrape_with_the_admin_key_names_tenants(site, answers):
    for key in ("", KEYS["search"], ADMIN_KEY):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        url = f"{site.served.url}/metrics"
        text = httpx.get(url, headers=headers, timeout=60, trust_env=False).text
        assert 'model_name="chat"' in text
        assert ('tenant="search"' in text) == (key == ADMIN_KEY)


def test_spans_join_a_grpc_callers_trace(site):
    trace_id = "5" * 32
    metadata = [
        ("authorization", f"Bearer {KEYS['search']}"),
        ("traceparent", traceparent(trace_id)),
    ]
    with grpc.insecure_channel(site.served.address) as channel:
        request = pb.GenerateRequest(
            prompt="Hello", sampling_params=pb.SamplingParams(max_tokens=2)
        )
        services.InferenceStub(channel).Generate(request, metadata=metadata, timeout=60)
    request_span = eventually(lambda: site.collector.trace(trace_id).get("llm_request"))
    assert request_span.parent_span_id.hex() == CALLER_SPAN_ID
    assert attributes(request_span)["warmfleet.tenant"] == "search"


def test_what_keeps_nothing_is_never_listed_and_what_is_forgotten_goes(site):
    chat(site, "leaver", RULES, {"x-request-id": "private"}, cache_store=False)
    for _ in range(4):
        chat(site, "leaver", RULES)
    eventually(lambda: len(site.admin.requests(tenant="leaver")) >= 4)
    assert len(site.admin.requests(tenant="leaver")) == 4
    with pytest.raises(UnavailableError, match="forgotten, but not in the models that are not up"):
        site.admin.forget(tenant="leaver")
    assert not site.admin.requests(tenant="leaver") and not site.admin.requests("private")


def test_a_lost_worker_shows_in_the_health_and_in_its_requests_timeline(site, page):
    """Last in this file, since it leaves the fleet a worker short."""
    sign_in(site, page)
    body = {"prompt": "Count:", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    headers = {"authorization": f"Bearer {KEYS['search']}", "x-request-id": "moved"}
    url = f"{site.served.url}/v1/completions"

    def busy_worker():
        workers = site.admin.status().workers
        return next((each for each in workers if each.stats and each.stats.num_running), None)

    with httpx.stream("POST", url, json=body, headers=headers, timeout=60, trust_env=False) as got:
        lines = got.iter_lines()
        next(lines)
        lost = eventually(busy_worker)
        os.kill(lost.pid, signal.SIGKILL)
        page.get_by_text("1 hour").click()
        expect(page.locator("#health")).to_contain_text(f"Worker {lost.id} is")
        assert "data: [DONE]" in list(lines)
    [timeline] = eventually(lambda: site.admin.requests("moved"))
    assert (timeline.outcome, timeline.num_failovers) == ("completed", 1)
    last = [(phase.name, phase.worker) for phase in timeline.phases[-3:]]
    assert last == [("failover", lost.id), ("placement", 1 - lost.id), ("decode", 1 - lost.id)]
