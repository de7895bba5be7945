"""Callers with no key, or with shared keys, learn nothing of each other's prompts from advice."""

import contextlib
import random

import numpy as np
import pytest

from support.http_gateway import Engine
from support.misses import Writer
from warmfleet import Client, SamplingParams
from warmfleet.controller.store import advice as link
from warmfleet.frontend import advising
from warmfleet.wire.advice import PromptNote

ONE_TOKEN = SamplingParams(max_tokens=1)
KEYS = {"no key": {}, "shared keys": {"shared_api_key": ["first", "second"]}}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with contextlib.closing(Engine(tiny_model, num_blocks=512)) as engine:
        yield engine


@pytest.fixture(params=KEYS)
def gateway(request, engine, monkeypatch):
    monkeypatch.setattr(link, "WAIT_S", 30)
    with engine.gateway(**KEYS[request.param]) as gateway:
        yield gateway


@pytest.fixture
def callers(gateway):
    with (
        Client(gateway.address, api_key="first") as first,
        Client(gateway.address, api_key="second") as second,
    ):
        yield first, second


@pytest.fixture
def w(request):
    """Writes other text for each test, since all of them share one cache."""
    return Writer(random.Random(request.node.name))


def chat(system, user="Hi"):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def ranking(gateway):
    """The requests and the lost tokens of each cause, as status and the metrics show them."""
    adviser = gateway.frontend.adviser

    async def read():
        # Notes go in order, so all earlier ones have arrived when this one is answered.
        await adviser.ask(PromptNote(0, bytes(16), np.ones(1, "int32"), bytes, 0))
        return await adviser.causes()

    causes = gateway.engine.call(read())
    return {(each.cause, each.part): (each.requests, each.lost_tokens) for each in causes}


@pytest.mark.parametrize("salt", [None, "only ours"])
def test_the_middle_of_a_prompt_or_an_answer_is_confirmed_only_under_a_salt(
    gateway, callers, w, salt
):
    owner, guesser = callers
    long = SamplingParams(max_tokens=120, ignore_eos=True, seed=1, cache_salt=salt)
    [secret] = owner.generate(w.text(10, 10), long)
    prompt, answer = secret.prompt_token_ids, secret.outputs[0].token_ids
    before = ranking(gateway)

    guesses = [prompt[60:140], prompt[:32] + prompt[60:140], prompt + answer[30:]]
    params = SamplingParams(max_tokens=1, cache_salt=salt)
    advice = [guesser.generate([guess], params)[0].cache_advice for guess in guesses]

    if salt is None:
        assert advice == [None] * 3
        assert ranking(gateway) == before
    else:
        assert advice[0].lost_tokens > 50
        assert ranking(gateway) != before


def test_a_right_guess_behind_a_time_gets_the_same_advice_as_a_wrong_one(gateway, callers, w):
    owner, guesser = callers
    head, secret, wrong = w.text(4, 4), w.text(6, 6), w.text(6, 6)
    filler = w.text(2, 2)
    owner.chat(chat(f"{head} At 09:00:00 {filler} {secret}"), ONE_TOKEN)
    requests, _ = ranking(gateway).get(("suspected", "messages[0]"), (0, 0))

    [right_guess] = guesser.chat(chat(f"{head} At 17:31:02 {filler} {secret}"), ONE_TOKEN)
    [wrong_guess] = guesser.chat(chat(f"{head} At 21:45:13 {filler} {wrong}"), ONE_TOKEN)

    advice = right_guess.cache_advice
    assert advice == wrong_guess.cache_advice
    assert (advice.where, advice.kind, advice.lost_tokens) == ("messages[0]", "changed", 0)
    assert advice.token == right_guess.num_cached_tokens
    assert ranking(gateway)["suspected", "messages[0]"] == (requests + 2, 0)


@pytest.mark.parametrize("salt", [None, "only ours"])
def test_an_agent_in_two_folders_is_told_the_offset_of_the_folder(gateway, callers, w, salt):
    head, rest = f"{w.text(8, 8)} Working directory: /home/me/", w.text(8, 8)
    params = SamplingParams(max_tokens=1, cache_salt=salt)
    for folder in ("shop", "blog"):
        [result] = callers[0].chat(chat(f"{head}{folder}\n{rest}"), params)

    advice = result.cache_advice
    assert advice.where == "messages[0]"
    assert len(head) - 80 <= advice.char_offset <= len(head)
    assert f"character {advice.char_offset:,} " in advice.message


def test_the_ranking_has_the_offset_of_a_place_deep_in_a_prompt(gateway, callers, w, monkeypatch):
    monkeypatch.setattr(advising, "_QUICK_TOKENS", 0)  # Any place is then decoded in a thread.
    head, rest = w.text(3, 3), w.text(8, 8)
    gateway.engine.call(gateway.engine.stop_store())  # The next store has an empty ranking.
    for name in ("Ann", "Bob"):
        params = SamplingParams(max_tokens=1, cache_salt="deep")
        *_, end = callers[0].stream(chat(f"{head} You talk to {name}. {rest}"), params)

    ranking(gateway)
    [cause] = gateway.engine.call(gateway.frontend.adviser.causes())
    assert cause.costliest == end.cache_advice and end.cache_advice.char_offset > 0


def test_a_time_in_a_question_or_in_a_cached_system_message_is_not_suspected(callers, w):
    system = f"{w.text(3, 3)} We open at 09:00 each day. {w.text(3, 3)}"
    callers[0].chat(chat(system), ONE_TOKEN)
    [result] = callers[1].chat(chat(system, f"At 09:00? {w.text(4, 4)}"), ONE_TOKEN)
    assert result.cache_advice is None
