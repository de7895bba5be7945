"""Each test runs for `Client` and for `AsyncClient`."""

import asyncio
import contextlib
import socket

import numpy as np
import pytest

from support.grpc_gateway import grpc_gateway
from support.scripted import ScriptedBackend, until
from warmfleet import (
    AsyncClient,
    Client,
    ConfigError,
    DeadlineExceededError,
    GenerationError,
    InvalidRequestError,
    SamplingParams,
    UnavailableError,
)
from warmfleet.api.limits import MAX_MESSAGE_BYTES
from warmfleet.wire.generation import Priority

CHAT = [{"role": "user", "content": "Hi"}]


class Threaded:
    """`Client` behind `AsyncClient`'s interface, so that the gateway's loop keeps running."""

    def __init__(self, *args, **kwargs):
        self._client = Client(*args, **kwargs)

    def __getattr__(self, name):
        return lambda *a, **k: asyncio.to_thread(getattr(self._client, name), *a, **k)

    async def stream(self, *args, **kwargs):
        with contextlib.closing(self._client.stream(*args, **kwargs)) as chunks:
            while chunk := await asyncio.to_thread(next, chunks, None):
                yield chunk


@pytest.fixture(params=[Threaded, AsyncClient], ids=["sync", "async"])
async def connect(request):
    async with contextlib.AsyncExitStack() as stack:

        def connect(address, **settings):
            client = request.param(address, **settings)
            stack.push_async_callback(client.close)
            return client

        yield connect


@pytest.fixture
async def gateway(tiny_model):
    async with grpc_gateway(ScriptedBackend(), tiny_model, served_model_name="tiny") as running:
        yield running


async def test_an_earlier_image_is_left_out_and_the_answer_says_so(gateway, connect):
    gateway.backend.answer = lambda submission: submission.prompt[-2:]
    client = connect(gateway.address)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    messages = [image, {"role": "assistant", "content": "A cat"}, *CHAT]
    [result] = await client.chat(messages)
    chunks = [chunk async for chunk in client.stream(messages)]
    assert "[image left out" in result.prompt and "1 image part" in result.notes[0]
    assert chunks[-1].notes == result.notes
    with pytest.raises(InvalidRequestError, match="newest user turn has image"):
        await client.chat([image])


async def test_every_method_gives_its_result(gateway, connect):
    gateway.backend.answer = lambda submission: submission.prompt[-2:]
    client = connect(gateway.address, priority="batch")
    ids = await client.tokenize("one two")
    forms = ["one two", ids, np.array(ids), {"prompt": "one two"}, {"prompt_token_ids": ids}]
    results = await client.generate(forms) + await client.generate(prompt_token_ids=ids)
    assert [(r.prompt_token_ids, r.outputs[0].text) for r in results] == [(ids, "one two")] * 6
    assert (results[0].prompt, results[1].prompt) == ("one two", None)
    assert await client.generate([]) == []
    [chat] = await client.chat(CHAT)
    assert chat.prompt_token_ids == await client.tokenize(CHAT)
    assert "".join([chunk.text async for chunk in client.stream(CHAT)]) == chat.outputs[0].text
    assert {call.submission.priority for call in gateway.backend.calls} == {Priority.BATCH}
    assert (await client.model_info()).name == "tiny"
    await client.scale(2)
    await client.reset_cache()
    assert (await client.status()).wanted_workers == 2
    assert gateway.fleet.resets == 1


async def test_a_long_list_keeps_its_order_and_a_bound_on_calls_in_flight(gateway, connect):
    prompts = [[100 + index] for index in range(12)]
    results = asyncio.create_task(connect(gateway.address, max_concurrency=3).generate(prompts))
    for done in range(len(prompts)):
        await gateway.backend.call(min(done + 2, len(prompts) - 1))
        await asyncio.sleep(0.01)
        running = [call for call in gateway.backend.calls if call.open]
        assert len(running) == min(3, len(prompts) - done)
        running[-1].say(running[-1].submission.prompt)
        running[-1].end()
    assert [result.outputs[0].token_ids for result in await results] == prompts


async def test_giving_up_cancels_what_still_runs(gateway, connect):
    backend, client = gateway.backend, connect(gateway.address)
    results = asyncio.create_task(client.generate(["a", "b"]))
    (await backend.call(1)).sink.on_error(GenerationError("It broke."))
    with pytest.raises(GenerationError, match="It broke"):
        await results
    await until(lambda: backend.calls[0].cancelled)

    stream = client.stream("a")
    first = asyncio.ensure_future(anext(stream))
    (await backend.call(2)).say([1000])
    await first
    await stream.aclose()
    await until(lambda: backend.calls[2].cancelled)

    with pytest.raises(DeadlineExceededError):
        await connect(gateway.address, timeout=0.1).generate("a")


async def test_a_wrong_request_is_a_typed_error_that_names_its_field_and_place(gateway, connect):
    client = connect(gateway.address)
    for prompts, params, message in [
        (["a", "\ud800"], None, "prompt: .*surrogate.*index 1"),
        ([[2**40]], None, "prompt: token ids"),
        ("a" * MAX_MESSAGE_BYTES, None, f"prompt: .*{MAX_MESSAGE_BYTES}"),
        ("a", SamplingParams(seed=2**64), "seed: "),
        (["a", "b"], [SamplingParams()], "sampling_params: 1 given for 2"),
        ({"prompt": "a", "multi_modal_data": {"image": b"a"}}, None, "multi_modal_data: is only"),
        (["a", [49152]], None, "prompt: .* 49151 .at index 1"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            await client.generate(prompts, params)
    with pytest.raises(InvalidRequestError, match="workers"):
        await client.scale(10**6)


async def test_a_gateway_that_is_not_there_is_named(connect):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=address):
            await connect(address).generate("Hi")


@pytest.mark.parametrize(
    "settings",
    [{"address": "http://127.0.0.1"}, {"api_key": "a\n"}, {"priority": 1}, {"tls": "missing.pem"}],
)
def test_a_wrong_setting_is_refused_at_once(settings):
    with pytest.raises(ConfigError):
        Client(**settings)


async def test_a_chat_s_settings_arrive_and_its_answer_comes_whole_and_apart(gateway, connect):
    text = '<think>Hm.</think>So <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    gateway.backend.answer = lambda _: gateway.frontend.preparer.tokenizer.encode(text, False)
    named = {"type": "function", "function": {"name": "f"}}
    settings = {"tools": [named], "tool_choice": named, "reasoning_effort": "high"}
    params = SamplingParams(allowed_token_ids=[5], bad_words=["a"], truncate_prompt_tokens=3)
    client = connect(gateway.address)
    [result] = await client.chat(CHAT, params, documents=[{"text": "x"}], **settings)
    [output], sent = result.outputs, gateway.backend.calls[-1].submission
    assert (output.text, output.reasoning, output.content) == (text, "Hm.", "So")
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("f", '{"a": 1}')]
    assert (len(sent.prompt), sent.sampling.allowed_token_ids) == (3, (5,))
    assert sent.sampling.bad_words and "<tool_call>" in sent.sampling.grammar
    chunks = [chunk async for chunk in client.stream(CHAT, **settings)]
    assert "".join(chunk.reasoning for chunk in chunks) == "Hm."
    assert "".join(call.arguments for each in chunks for call in each.tool_calls) == '{"a": 1}'
    assert chunks[-1].usage.reasoning_tokens == result.usage.reasoning_tokens > 0
    with pytest.raises(InvalidRequestError, match="tool_chioce: is not implemented"):
        await client.chat(CHAT, tool_chioce="auto")
