import asyncio
import dataclasses
import logging
import threading

import numpy as np
import pytest

from support.scripted import Heard, ScriptedBackend, until
from warmfleet import (
    DeadlineExceededError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    SamplingParams,
    UnavailableError,
)
from warmfleet.api.limits import MAX_UNREAD_TOKENS
from warmfleet.api.request import Request
from warmfleet.cache.hashing import hash_blocks
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import EndReason, Priority

EOS = 2
WORD = 1000


class Rig:
    def __init__(self, model):
        self.backend, self.heard = ScriptedBackend(max_model_len=2**17), Heard()
        options = GatewayOptions(max_queued_requests=4)
        self.frontend = Frontend(self.backend, open_checkpoint(model), options, [self.heard])

    def encode(self, text):
        return self.frontend.preparer.tokenizer.encode(text, False).tolist()

    async def start(self, prompt="Hi", timeout_s=None, priority=Priority.ONLINE, **params):
        params = SamplingParams(**{"max_tokens": None, **params})
        request = Request(prompt, params, timeout_s=timeout_s, priority=priority)
        return await self.frontend.start(request), self.backend.calls[-1]

    async def answer(self, token_ids, reason=EndReason.LENGTH, **params):
        generation, call = await self.start(**params)
        call.say(token_ids)
        call.end(reason)
        output = (await generation.result()).outputs[0]
        return output.text, output.finish_reason, output.stop_reason


@pytest.fixture
def rig(tiny_model):
    return Rig(tiny_model)


async def test_stops_shape_the_text_and_say_what_ended_it(rig):
    tokens = rig.encode("one two one two three")
    two = tokens[1]
    assert await rig.answer(tokens, stop="wo on") == ("one t", "stop", "wo on")
    assert await rig.answer(tokens, stop="tw", min_tokens=2) == ("one two one ", "stop", "tw")
    assert await rig.answer(tokens, stop="three!") == ("one two one two three", "length", None)
    kept = {"include_stop_str_in_output": True}
    assert await rig.answer(tokens, stop="tw", **kept) == ("one tw", "stop", "tw")
    stop = EndReason.STOP
    assert await rig.answer(tokens[:2], stop, stop_token_ids=[two]) == ("one", "stop", two)
    assert (await rig.answer(tokens[:2], stop, stop_token_ids=[two], **kept))[0] == "one two"
    assert await rig.answer([two, EOS], stop, skip_special_tokens=False) == (" two", "stop", None)


async def test_text_options_shape_the_text(rig):
    tokens = [*rig.encode(" there"), EOS]
    assert (await rig.answer(tokens, ignore_eos=True))[0] == " there"
    shown = await rig.answer(tokens, ignore_eos=True, skip_special_tokens=False)
    assert shown[0] == " there<|im_end|>"
    assert (await rig.answer(tokens, detokenize=False))[0] == ""
    assert (await rig.answer(tokens, echo=True, stop="Hi"))[0] == "Hi there"
    assert (await rig.answer(tokens, prompt=rig.encode("Oh 🦩"), echo=True))[0] == "Oh 🦩 there"


async def test_a_stop_string_cancels_only_its_own_choice(rig):
    generation, call = await rig.start(n=2, stop="b")
    call.say(rig.encode("a b c"), choice=1)
    assert (call.cancelled, call.open) == ({1}, {0})
    call.say(rig.encode("x y z"))
    call.end()
    chunks = [chunk async for chunk in generation]
    assert [(c.index, c.text, c.finish_reason) for c in chunks] == [
        (1, "a ", "stop"),
        (0, "x y z", "length"),
    ]
    assert chunks[0].usage is None
    assert chunks[1].usage.completion_tokens == len(rig.heard.gaps) == 5
    assert (rig.heard.gaps.count(None), len(rig.heard.ttfts)) == (2, 1)


async def test_a_stream_gives_what_it_has_before_its_error(rig):
    generation, call = await rig.start()
    call.say([WORD])
    call.sink.on_error(GenerationError("It broke."))
    assert (await anext(aiter(generation))).token_ids == [WORD]
    with pytest.raises(GenerationError):
        await anext(generation)
    assert rig.heard.outcomes == ["failed"]


async def test_a_refusal_by_the_worker_comes_from_started(rig):
    generation, call = await rig.start()
    asyncio.get_running_loop().call_soon(call.sink.on_error, InvalidRequestError("prompt", "no"))
    with pytest.raises(InvalidRequestError):
        await generation.started()
    assert (rig.heard.outcomes, rig.heard.refusals) == (["refused"], ["invalid"])
    assert rig.frontend.num_queued == 0


async def test_every_way_out_cancels_the_work_and_frees_the_queue(rig):
    generation, _ = await rig.start()
    with generation:
        pass
    task = asyncio.create_task(rig.frontend.generate(Request("Hi")))
    await rig.backend.call(1)
    task.cancel()
    await asyncio.wait([task])
    await rig.start(timeout_s=0.2)  # Nobody reads this one.
    await until(lambda: not rig.frontend.num_active)
    assert [call.cancelled for call in rig.backend.calls] == [{0}] * 3
    assert rig.heard.outcomes == ["cancelled", "cancelled", "deadline"]
    assert rig.frontend.num_queued == 0
    with pytest.raises(DeadlineExceededError):
        await rig.start(timeout_s=0)
    assert len(rig.backend.calls) == 3


async def test_a_reader_that_is_behind_gets_one_chunk_until_it_is_too_far_behind(rig):
    generation, call = await rig.start()
    reader = aiter(generation)
    call.say([WORD] * MAX_UNREAD_TOKENS)
    assert len((await anext(reader)).token_ids) == MAX_UNREAD_TOKENS
    assert not call.cancelled
    call.say([WORD] * (MAX_UNREAD_TOKENS + 1))
    assert call.cancelled == {0}
    with pytest.raises(OverloadedError, match="behind"):
        await anext(reader)


async def test_the_queue_counts_requests_without_a_token_and_keeps_half_from_batch(rig):
    for _ in range(2):
        _, call = await rig.start(priority=Priority.BATCH)
    assert call.submission.priority is Priority.BATCH
    with pytest.raises(OverloadedError):
        await rig.start(priority=Priority.BATCH)
    for _ in range(2):
        _, call = await rig.start()
    with pytest.raises(OverloadedError):
        await rig.start("")  # Refused before it is even looked at.
    call.say([WORD])
    await rig.start()
    assert rig.heard.refusals == ["overloaded"] * 2


async def test_a_stream_goes_on_while_a_large_prompt_is_tokenised(rig, monkeypatch):
    tokenizer, release = rig.frontend.preparer.tokenizer, threading.Event()
    encode = tokenizer.encode_each

    def slow_encode(texts):
        assert len(texts[0]) < 100 or release.wait(30)
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode_each", slow_encode)
    large = asyncio.create_task(rig.start("word " * 1000))
    with pytest.raises(DeadlineExceededError):
        await rig.start("word " * 1000, timeout_s=0.01)
    assert (await rig.answer(rig.encode("fine")))[0] == "fine"
    assert not large.done()
    release.set()
    await large


async def test_draining_refuses_new_work_and_fails_only_what_outlasts_the_grace(rig):
    (quick, quick_call), (slow, slow_call) = await rig.start(), await rig.start()
    draining = asyncio.create_task(rig.frontend.drain(0.2))
    await asyncio.sleep(0)
    with pytest.raises(UnavailableError):
        await rig.start()
    quick_call.end()
    await draining
    assert (await quick.result()).outputs[0].finish_reason == "length"
    with pytest.raises(UnavailableError):
        await slow.result()
    assert slow_call.cancelled == {0}


async def test_draining_ends_with_the_last_request(rig):
    _, call = await rig.start()
    asyncio.get_running_loop().call_later(0.01, call.end)
    await asyncio.wait_for(rig.frontend.drain(600), 30)
    assert rig.heard.outcomes == ["completed"]


async def test_a_record_can_hash_the_prompt_with_its_answer(rig):
    for length in (5, 40):
        await rig.answer([WORD] * 30, prompt=[7] * length)
        whole = hash_blocks(rig.backend.calls[-1].submission.root, [7] * length + [WORD] * 30, 16)
        np.testing.assert_array_equal(rig.heard.records[-1].hash_with_answer(), whole)


async def test_each_request_logs_one_line_with_its_id_and_no_text(rig, caplog, monkeypatch):
    logger = logging.getLogger("warmfleet.frontend.frontend")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    rig.backend.answer = lambda _: rig.encode("secret")
    await rig.frontend.generate(Request("secret", request_id="good", tenant="12345678" * 8))
    for request_id in ("bad", "secret\nline"):
        with pytest.raises(InvalidRequestError):
            await rig.frontend.generate(Request("secret", SamplingParams(n=0), request_id))
    assert [record.request_id for record in caplog.records] == ["good", "bad", None]
    ended = caplog.records[0]
    assert (ended.tenant, ended.worker, ended.cache_report["miss_new"]) == ("12345678", 7, 1)
    assert "secret" not in str([vars(record) for record in caplog.records])


async def test_new_requests_wait_while_the_weights_change_and_running_ones_end_first(rig):
    running, first = await rig.start()

    async def update():
        async with rig.frontend.gate.emptied():
            rig.backend.spec = dataclasses.replace(rig.backend.spec, num_updates=1)

    updating = asyncio.create_task(update())
    await until(lambda: not rig.frontend.gate.is_open)
    held = asyncio.create_task(rig.start())
    with pytest.raises(DeadlineExceededError):
        await rig.start(timeout_s=0.05)
    assert len(rig.backend.calls) == 1 and not updating.done()
    first.end()
    later, second = await held
    second.end()
    versions = [(await each.result()).weights_version for each in (running, later)]
    assert versions == ["0-scripted", "1-scripted"] and not rig.frontend.gate.num_inside
    assert second.submission.num_updates == 1 and second.submission.root != first.submission.root
