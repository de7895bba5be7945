"""What holds for chat holds in every dialect."""

import contextlib
import json
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from support.batches import Job
from support.dialects import TURN
from support.http_gateway import Site
from support.served import eventually
from support.wired import Wired
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.core.errors import InvalidRequestError, OverloadedError
from warmfleet.dialects import DIALECTS
from warmfleet.dialects.translation import Origin

CHAT, RESPONSES, MESSAGES = PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
each_dialect = pytest.mark.parametrize("path", PATHS)


def body_for(path, text="Hi", max_tokens=100, **more):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **more}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **more}


def read(path, body):
    """The text, the prompt's tokens, and the cached ones among them."""
    usage = body["usage"]
    if path == CHAT:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return body["choices"][0]["message"]["content"], usage["prompt_tokens"], cached
    if path == RESPONSES:
        cached = usage["input_tokens_details"]["cached_tokens"]
        return body["output"][0]["content"][0]["text"], usage["input_tokens"], cached
    cached = usage["cache_read_input_tokens"]
    return body["content"][0]["text"], usage["input_tokens"] + cached, cached


@each_dialect
def test_refusals_have_the_same_statuses_and_are_counted(http, gateway, model, path):
    gateway.refusals, body = (), body_for(path)
    model.text, model.then = "", lambda call: call.sink.on_error(OverloadedError("Full.", 3))
    responses = [
        http.post(path, json=body, headers={"authorization": "Bearer wrong"}),
        http.post(path, json=body | {"model": "another"}),
        http.post(path, content=b"[" + b"[]," * 2**18),
        http.post(path, content=b" " * (MAX_MESSAGE_BYTES + 1)),
        http.post(path, json=body | {"stream": True}),
    ]
    assert [response.status_code for response in responses] == [401, 404, 400, 413, 429]
    assert gateway.refusals == ("unauthenticated", "invalid", "invalid", "too_large", "overloaded")
    assert responses[-1].headers["retry-after"] == "3"


@each_dialect
def test_a_client_that_leaves_stops_its_work(http, gateway, model, path):
    model.then, before = lambda call: None, len(gateway.records)
    with http.stream("POST", path, json=body_for(path, stream=True)) as response:
        request_id = response.headers["x-request-id"]
    [record] = eventually(lambda: gateway.records[before:])
    assert (record.outcome, record.request_id) == ("cancelled", request_id)
    assert model.calls[-1].cancelled == {0}


@pytest.fixture(scope="module")
def wired(tiny_model, settings):
    """Real workers and pools, behind one gateway."""
    runner = {"before_run": lambda plan: time.sleep(0.002), "vocab_size": 49152}
    fleet = Wired(workers=1, runner=runner)
    with contextlib.closing(Site(tiny_model, None)) as site:
        site.call(fleet.__aenter__())
        try:
            with site.gateway(fleet.router, **settings) as gateway:
                headers = {"authorization": "Bearer key"}
                with httpx.Client(base_url=gateway.url, headers=headers, timeout=60) as http:
                    yield site, fleet, gateway, http
        finally:
            site.call(fleet.aclose())


def test_the_dialects_share_a_tenants_cache_and_no_others(wired):
    _, fleet, gateway, http = wired
    text, seen = "A long question. " * 20, []
    for key, path in [("key", CHAT), ("key", RESPONSES), ("key", MESSAGES), ("other", MESSAGES)]:
        body, headers = body_for(path, text, 2, temperature=0), {"authorization": f"Bearer {key}"}
        seen.append(read(path, http.post(path, json=body, headers=headers).json()))
    answer, length, _ = seen[0]
    whole = (length - 1) // fleet.spec.block_size * fleet.spec.block_size
    assert seen == [(answer, length, cached) for cached in (0, whole, whole, 0)]
    assert [record.report.num_cached_tokens for record in gateway.records[-4:]] == [
        0,
        whole,
        whole,
        0,
    ]


def test_a_stream_outlives_its_worker_in_every_dialect(wired):
    site, fleet, _, http = wired
    body = body_for(CHAT, temperature=0, max_tokens=60)
    expected, *_ = read(CHAT, http.post(CHAT, json=body).json())
    moves = []
    fleet.router.dispatcher.on_failover = lambda *_: moves.append(1)
    with contextlib.ExitStack() as stack:
        bodies = {p: body_for(p, temperature=0, max_tokens=60, stream=True) for p in PATHS[1:]}
        streams = [stack.enter_context(http.stream("POST", p, json=b)) for p, b in bodies.items()]
        site.call(fleet.stop_worker(0))
        site.call(fleet.start_worker(0))
        for stream in streams:
            lines = [line[6:] for line in stream.iter_lines() if line.startswith("data: ")]
            deltas = [event["delta"] for event in map(json.loads, lines) if "delta" in event]
            assert (
                "".join(d if isinstance(d, str) else d.get("text", "") for d in deltas) == expected
            )
    assert moves


def test_a_batch_file_may_mix_the_dialects(gateway, model, tmp_path):
    entries = [{"url": path, "body": body_for(path, max_tokens=32000)} for path in PATHS]
    entries += [{"input": "Hi"}, {"input": "Hi", "previous_response_id": "resp_1"}]
    entries += [{"input": "Hi", "max_output_tokens": -1}]
    model.text = TURN
    job = Job(tmp_path, address=gateway.address, api_key="key").write(entries)
    too_long, response, message, plain, *refused = job.run()
    assert too_long["error"]["code"] == "context_length_exceeded"
    response, message, plain = (each["response"]["body"] for each in (response, message, plain))
    assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
    assert message["content"][0]["thinking"] == "Two cities." and not response["store"]
    assert plain["usage"]["output_tokens"] == job.options["max_tokens"]
    params = [each["error"]["param"] for each in refused]
    assert params == ["previous_response_id", "max_output_tokens"]


WORDS = """input messages system instructions tools tool_choice thinking output_config text format
reasoning metadata include type role content name id call_id arguments output summary input_schema
user assistant message function namespace function_call function_call_output allowed_tools tool_use
tool_result tool_use_id json_schema schema enabled budget_tokens stop_sequences""".split()  # noqa: SIM905
WORD = st.sampled_from(WORDS)
VALUES = st.recursive(
    WORD | st.sampled_from([None, True, 1, 1.5, "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORD, inner, max_size=4),
    max_leaves=10,
)


@examples(max_examples=150)
@given(st.sampled_from(PATHS[1:]), st.sampled_from(WORDS[:13]), VALUES)
def test_no_body_gives_anything_but_a_request_or_a_refusal(path, name, value):
    try:
        translation = DIALECTS[path](body_for(path) | {name: value}, Origin("id"))
    except InvalidRequestError as error:
        assert error.field and error.problem.endswith((".", "?"))
    else:
        assert len(translation.call.requests) == 1
