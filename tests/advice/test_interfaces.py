"""Real gateways, a real store and a real engine, without Ray."""

import asyncio
import contextlib
import itertools
import json
import random

import httpx
import pytest

from support.batches import Job
from support.http_gateway import Engine
from support.misses import Writer
from warmfleet import Client, SamplingParams
from warmfleet.controller.store import advice as link
from warmfleet.frontend import advising

RULES = Writer(random.Random(0)).text(8, 8)
_numbers = itertools.count()


def stamped():
    return f"Request {next(_numbers)}. {RULES}"


def chat():
    return [{"role": "system", "content": stamped()}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with contextlib.closing(Engine(tiny_model, num_blocks=256)) as engine:
        yield engine


@pytest.fixture(scope="module")
def gateway(engine):
    with engine.gateway(api_key=["key", "other"]) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(link, "WAIT_S", 30)


@pytest.fixture
def ask(gateway):
    """Sends a chat with a new id at its head, under this test's own salt, and gives its advice."""
    params = SamplingParams(max_tokens=1, cache_salt=f"salt {next(_numbers)}")

    def ask(address=gateway.address, key="key"):
        with Client(address, api_key=key) as client:
            return client.chat(chat(), params)[0].cache_advice

    return ask


def found(value):
    """Each `cache_advice` in a piece of JSON."""
    if isinstance(value, dict):
        yield from [value["cache_advice"]] if "cache_advice" in value else found([*value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from found(item)


BODIES = {
    "completions": lambda: {"prompt": ["Hi", stamped()], "max_tokens": 1},
    "chat/completions": lambda: {"messages": chat(), "max_tokens": 1, "n": 2},
    "responses": lambda: {"instructions": stamped(), "input": "Hi", "max_output_tokens": 1},
    "messages": lambda: {"system": stamped(), "messages": chat()[1:], "max_tokens": 1},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_dialect_has_the_advice_once_or_null(gateway, path, stream):
    def post():
        body = BODIES[path]() | {"stream": stream, "cache_salt": f"{path} {stream}"}
        text = http.post(path, json=body).raise_for_status().text
        lines = [line.removeprefix("data: ") for line in text.splitlines()]
        [advice] = found([json.loads(line) for line in lines if line.startswith("{")])
        return advice

    with httpx.Client(
        base_url=f"{gateway.url}/v1", headers={"authorization": "Bearer key"}, timeout=60
    ) as http:
        first, second = post(), post()
    assert first is None
    assert list(second) == ["where", "kind", "token", "lost_tokens", "message", "char_offset"]
    assert 0 <= second["char_offset"] <= len("Request 100")
    assert second["where"] == ("prompt" if path == "completions" else "messages[0]")
    assert second["kind"] == "changed" and second["token"] < 16 and second["lost_tokens"] > 100


def test_a_stream_gives_its_only_token_first_and_the_advice_last(gateway):
    params = SamplingParams(max_tokens=1, ignore_eos=True, logprobs=0, cache_salt="stream")
    with Client(gateway.address, api_key="key") as client:
        [whole], (token, end) = client.chat(chat(), params), client.stream(chat(), params)
    assert whole.cache_advice is None
    assert (len(token.token_ids), len(token.logprobs), token.finish_reason) == (1, 1, None)
    assert (end.token_ids, end.finish_reason, end.usage.completion_tokens) == ([], "length", 1)
    assert end.cache_advice.where == "messages[0]"
    assert 100 < end.cache_advice.lost_tokens <= end.usage.prompt_tokens


def test_a_new_question_a_repeat_and_a_scored_prompt_get_none(gateway):
    first, params = chat(), SamplingParams(max_tokens=1, cache_salt="none")
    question = {"role": "user", "content": Writer(random.Random(1)).text(3, 3)}
    scored = SamplingParams(max_tokens=1, cache_salt="none", prompt_logprobs=0)
    with Client(gateway.address, api_key="key") as client:
        for sent in [(first, params), ([first[0], question], params), (first, params)]:
            assert client.chat(*sent)[0].cache_advice is None
        assert client.chat(chat(), scored)[0].cache_advice is None


def test_the_table_hears_an_answer_and_misses_it_when_it_comes_back_changed(gateway):
    params = SamplingParams(max_tokens=150, ignore_eos=True, seed=1, cache_salt="answer")
    with Client(gateway.address, api_key="key") as client:
        [first] = client.generate(RULES, params)
        said = first.outputs[0].token_ids
        [second] = client.generate([first.prompt_token_ids + said[40:]], params)
    assert second.cache_advice.kind == "removed" and second.cache_advice.lost_tokens > 64


def test_gateways_share_one_table_and_tenants_do_not(engine, gateway, ask):
    with engine.gateway(api_key=["key", "other"]) as second:
        assert ask() is None
        assert ask(second.address, "other") is None
        before = engine.call(second.frontend.adviser.causes())
        advice = ask(second.address)
    after = engine.call(gateway.frontend.adviser.causes())
    lost = [sum(cause.lost_tokens for cause in causes) for causes in (before, after)]
    assert lost[1] - lost[0] == advice.lost_tokens


def test_a_reset_cache_is_not_blamed_on_a_change(engine, gateway, ask):
    async def forget():
        gateway.frontend.adviser.forget()

    ask()
    engine.call(forget())
    assert ask() is None and ask()


def test_a_batch_has_it_in_its_output(gateway, tmp_path):
    job = Job(tmp_path, address=gateway.address, api_key="key", max_concurrency=1)
    records = job.write({"messages": chat(), "cache_salt": "batch"} for _ in range(2)).run()
    assert {each and each["where"] for each in found(records)} == {None, "messages[0]"}


def test_without_a_store_requests_end_and_only_the_first_waits(engine, gateway, ask, monkeypatch):
    async def starting():
        return None

    assert ask() is None and ask()
    known = engine.call(gateway.frontend.adviser.causes())
    with monkeypatch.context() as patch:
        patch.setattr(engine, "locate_store", starting)
        engine.call(engine.stop_store())
        patch.setattr(link, "_RANK_S", 0.01)
        patch.setattr(link, "WAIT_S", 0.01)
        assert ask() is None
        patch.setattr(link, "WAIT_S", 3600)
        patch.setattr(link, "MAX_QUEUED_TOKENS", 1000)
        assert [ask() for _ in range(6)] == [None] * 6
        assert len(gateway.frontend.adviser._queue) < 4
        assert engine.call(gateway.frontend.adviser.causes()) == known
    assert any(ask() or engine.call(asyncio.sleep(0.05)) for _ in range(200))


def test_a_store_that_was_replaced_unseen_loses_no_prompt(engine, ask):
    ask()
    engine.call(engine.stop_store())
    assert ask() is None and ask()


@pytest.mark.parametrize("side", ["gateway", "store"])
def test_a_fault_in_explaining_is_logged_and_fails_nothing(engine, ask, side, monkeypatch, caplog):
    ask()
    with monkeypatch.context() as patch:
        owner = (advising, "outline") if side == "gateway" else (engine.store.prompts, "add")
        patch.setattr(*owner, lambda *_: 1 / 0)
        assert ask() is None
    assert "could not be examined" in caplog.text
    assert ask().where == "messages[0]"
