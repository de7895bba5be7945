"""Requests over real sockets to a real engine."""

import asyncio
import contextlib
import json
import re
from dataclasses import astuple, replace

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.grpc_gateway import grpc_gateway
from support.scripted import until
from warmfleet import AsyncClient, InvalidRequestError, SamplingParams, StructuredOutputsParams
from warmfleet.core.options import EngineOptions
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.workers.engine.local import LocalBackend

PROMPT = list(range(1000, 1040))
GREEDY = SamplingParams(temperature=0, max_tokens=8)


def start(model, **options):
    options = EngineOptions(model=model, dtype="float32", num_blocks=32, **options)
    return contextlib.closing(LocalBackend.start(options))


@pytest.fixture(scope="module")
def backend(tiny_model):
    with start(tiny_model, max_model_len=1024) as running:
        yield running


@pytest.fixture
async def gateway(backend, tiny_model):
    await backend.reset_cache()
    async with grpc_gateway(backend, tiny_model) as running:
        yield running


async def generate(client, prompt=PROMPT, **params):
    [result] = await client.generate(prompt, replace(GREEDY, **params))
    return result


async def tokens(client, **params):
    return (await generate(client, **params)).outputs[0].token_ids


async def test_settings_that_leave_one_candidate_are_greedy(gateway):
    greedy = await tokens(gateway.client)
    for params in ({"temperature": 1e-9}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}):
        assert await tokens(gateway.client, **{"temperature": 1, **params}) == greedy
    assert await tokens(gateway.client, temperature=1, seed=0) != greedy


async def test_three_seeded_choices_repeat_and_their_prompt_is_computed_and_counted_once(gateway):
    before = gateway.backend.stats().computed_prompt_tokens
    first = await generate(gateway.client, n=3, seed=0, temperature=1)
    await until(lambda: gateway.backend.stats().num_running == 0)
    assert gateway.backend.stats().computed_prompt_tokens - before == len(PROMPT)
    again = await generate(gateway.client, n=3, seed=0, temperature=1)
    assert first.outputs == again.outputs
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 3
    assert sum(astuple(first.cache_report)) == len(PROMPT)
    assert gateway.heard.reports == [first.cache_report, again.cache_report]
    assert len(gateway.heard.gaps) == first.usage.completion_tokens + again.usage.completion_tokens


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_a_cached_prompt_as_it_does_a_cold_one(gateway, max_tokens):
    def scores(result):
        assert result.prompt_logprobs[0] is None
        pairs = zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
        return [position[token].logprob for position, token in pairs]

    cold = await generate(gateway.client, echo=True, logprobs=2, max_tokens=max_tokens)
    await generate(gateway.client)
    assert (await generate(gateway.client)).num_cached_tokens == 32
    warm = await generate(gateway.client, echo=True, logprobs=2, max_tokens=max_tokens)
    assert scores(warm) == scores(cold)
    assert (warm.num_cached_tokens, warm.cache_report.miss_bypassed) == (16, len(PROMPT) - 16)
    assert warm.outputs[0].text.startswith(gateway.frontend.preparer.tokenizer.decode(PROMPT))
    assert len(warm.outputs[0].logprobs) == max_tokens


async def test_a_stream_joins_to_the_whole_answer(gateway):
    params = SamplingParams(n=2, seed=1, max_tokens=30, logprobs=3, prompt_logprobs=1)
    await gateway.client.generate(PROMPT, params)  # Both then find the same in the cache.
    [whole] = await gateway.client.generate(PROMPT, params)
    chunks = [chunk async for chunk in gateway.client.stream(PROMPT, params)]
    for choice in whole.outputs:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        positions = [position for chunk in own for position in chunk.logprobs]
        assert [next(iter(position)) for position in positions] == choice.token_ids
        ranks = [sorted(filter(None, (e.rank for e in p.values()))) for p in positions]
        assert ranks == [[1, 2, 3]] * 30
    assert [len(c.prompt_logprobs) for c in chunks if c.prompt_logprobs] == [len(PROMPT)]
    assert (chunks[-1].usage, chunks[-1].cache_report) == (whole.usage, whole.cache_report)


async def test_bias_penalties_and_min_tokens_reach_the_sampler(gateway):
    assert await tokens(gateway.client, logit_bias={77: 100}) == [77] * 8
    assert (await tokens(gateway.client, logit_bias={2: 100}, min_tokens=3))[3:] == [2]
    near = dict.fromkeys(range(100, 110), 100)
    plain = await tokens(gateway.client, logit_bias=near, max_tokens=16)
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert await tokens(gateway.client, logit_bias=near, max_tokens=16, **{penalty: 2}) != plain


async def test_constraints_hold_even_for_a_random_model(gateway):
    async def text(**constraint):
        constraint = StructuredOutputsParams(**constraint)
        result = await generate(gateway.client, structured_outputs=constraint, max_tokens=300)
        assert result.outputs[0].finish_reason == "stop"
        return result.outputs[0].text

    assert re.fullmatch(r"[0-9]{3}/[a-z]{2}", await text(regex=r"[0-9]{3}/[a-z]{2}"))
    odd = ['a "quote"\n\\ \x7f 🦩', "x.*"]
    assert await text(choice=odd[:1]) == odd[0]
    assert await text(choice=odd) in odd
    schema = {"properties": {"z": {"enum": [1]}, "a": {"type": "boolean"}}, "required": ["z", "a"]}
    answer = await text(json={"type": "object", "additionalProperties": False, **schema})
    assert list(json.loads(answer)) == ["z", "a"]


async def test_salts_keep_prompts_apart(gateway):
    cached = [
        (await generate(gateway.client, cache_salt=salt)).num_cached_tokens
        for salt in (None, "a", "b", "a", None)
    ]
    assert cached == [0, 0, 0, 32, 32]
    salted = await generate(gateway.client, {"prompt_token_ids": PROMPT, "cache_salt": "c"})
    assert salted.num_cached_tokens == 0


async def test_a_tenant_learns_nothing_of_anothers_prompts_unless_both_share(backend, tiny_model):
    keys = {"api_key": ["a", "ab"], "shared_api_key": ["s", "t"]}
    async with grpc_gateway(backend, tiny_model, **keys) as gateway:

        async def report(key, salt):
            async with AsyncClient(gateway.address, api_key=key) as client:
                return (await generate(client, cache_salt=salt)).cache_report

        cold = await report("a", "bc")
        assert (
            await report("ab", "c") == await report("ab", "bc") == await report("s", "bc") == cold
        )
        assert (await report("a", "bc")).hit_local == (await report("t", "bc")).hit_local == 32


async def test_a_prompt_that_fits_the_context_but_not_the_pool_is_refused(gateway):
    with pytest.raises(InvalidRequestError, match="600"):
        await generate(gateway.client, [5] * 600)
    assert len(await tokens(gateway.client)) == 8


async def test_a_cancelled_stream_frees_its_blocks(gateway):
    params = SamplingParams(max_tokens=400, ignore_eos=True)
    async with contextlib.aclosing(gateway.client.stream(PROMPT, params)) as stream:
        await anext(stream)
    await until(lambda: gateway.heard.records and gateway.backend.stats().running_blocks == 0)
    assert gateway.frontend.num_active == 0


async def test_the_next_turn_of_a_chat_reuses_the_blocks_of_the_last_answer(real_model):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    with start(real_model) as backend:
        async with grpc_gateway(backend, real_model) as gateway:
            [first] = await gateway.client.chat(messages, replace(GREEDY, max_tokens=40))
            messages.append({"role": "assistant", "content": first.outputs[0].text})
            messages.append({"role": "user", "content": "And at sunset?"})
            [second] = await gateway.client.chat(messages, replace(GREEDY, max_tokens=1))
    assert "light" in first.outputs[0].text
    assert first.prompt.endswith("<|im_start|>assistant\n")
    assert second.num_cached_tokens == (first.usage.total_tokens - 1) // 16 * 16
    assert second.num_cached_tokens > len(first.prompt_token_ids)


SMALL = st.integers(-1, 3) | st.sampled_from([49151, 49152, 2**31 - 1, -(2**31)])
REAL = st.floats(0, 1) | st.floats()
TEXT = st.text(max_size=6) | st.sampled_from(["{}", '{"type": 1}', '{"name": "\\ud800"}', "a|b"])
SCALARS = {"TYPE_INT32": SMALL, "TYPE_DOUBLE": REAL, "TYPE_STRING": TEXT, "TYPE_ENUM": SMALL}
SCALARS |= {"TYPE_BOOL": st.booleans(), "TYPE_UINT64": st.integers(0, 2**64 - 1)}
SCALARS["TYPE_BYTES"] = st.binary(max_size=16)


def values_of(field):
    if field.message_type is None:
        [one] = [values for name, values in SCALARS.items() if getattr(field, name) == field.type]
    elif field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(values_of, field.message_type.fields), max_size=2)
    else:
        one = fields_of(field.message_type)
    return st.lists(one, max_size=2) if field.is_repeated else one


def fields_of(descriptor):
    """A few of a message's fields, so that a fair share of requests is valid."""
    pairs = [st.tuples(st.just(field.name), values_of(field)) for field in descriptor.fields]
    return st.lists(st.one_of(pairs), max_size=3).map(dict)


async def test_no_input_gives_an_internal_error(gateway):
    channel = grpc.insecure_channel(gateway.address, [("grpc.enable_http_proxy", 0)])
    base = pb.GenerateRequest(prompt="Hi", sampling_params={"max_tokens": 3}).SerializeToString()
    messages = fields_of(pb.GenerateRequest.DESCRIPTOR) | st.fixed_dictionaries(
        {"sampling_params": fields_of(pb.SamplingParams.DESCRIPTOR)}
    )
    codes = set()

    @settings(max_examples=200)
    @given(
        st.sampled_from(["Generate", "GenerateStream", "Tokenize"]),
        messages.map(lambda values: pb.GenerateRequest(**values).SerializeToString()) | st.binary(),
    )
    def check(method, data):  # Protobuf merges messages that follow each other.
        call = channel.unary_stream(f"/warmfleet.v1.Inference/{method}")(base + data, timeout=60)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        codes.add(call.code())
        assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), call.details()

    with channel:
        await asyncio.to_thread(check)
    assert len(codes) == 2
    assert len(await tokens(gateway.client)) == 8
