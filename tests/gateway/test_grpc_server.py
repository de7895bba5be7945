"""The gRPC gateway's own decisions, over real sockets and a scripted backend."""

import asyncio
import json
import math
import shutil
import socket
from collections import Counter

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.grpc_gateway import grpc_gateway
from support.scripted import ScriptedBackend, until
from warmfleet import SamplingParams, StartupError
from warmfleet.api import limits
from warmfleet.api.limits import MAX_MESSAGE_BYTES, MAX_UNREAD_TOKENS
from warmfleet.gateway import grpc_calls
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.proto.warmfleet_pb2_grpc import InferenceStub

WORD = 1000
GENERATE = "/warmfleet.v1.Inference/Generate"


@pytest.fixture
async def gateway(tiny_model):
    async with grpc_gateway(ScriptedBackend(), tiny_model) as running:
        yield running


def encode(gateway, text):
    return gateway.frontend.preparer.tokenizer.encode(text, False).tolist()


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def test_characters_split_over_tokens_stream_whole(gateway):
    text = "🦩 and 鱻龘 👩‍👩‍👧"
    tokens = encode(gateway, text)
    gateway.backend.answer = lambda _: tokens + tokens[:1]  # It ends inside a character.
    chunks = [chunk.text async for chunk in gateway.client.stream("Hi")]
    [whole] = await gateway.client.generate("Hi")
    assert len(chunks) > 2
    assert "".join(chunks) == whole.outputs[0].text == text


async def test_none_of_a_stop_string_that_spans_tokens_is_streamed(gateway):
    gateway.backend.answer = lambda _: encode(gateway, "The end is not the end of it all")
    params = SamplingParams(stop=["nd of i"])
    chunks = [chunk async for chunk in gateway.client.stream("Hi", params)]
    assert "".join(chunk.text for chunk in chunks) == "The end is not the e"
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", "nd of i")
    assert gateway.backend.calls[0].cancelled == {0}


async def test_zero_is_set_and_absent_is_the_default(gateway):
    gateway.backend.answer = lambda _: []
    zeros = pb.SamplingParams(temperature=0, seed=0, max_tokens=0, logprobs=0)
    for params in (zeros, None):
        await gateway.stub.Generate(pb.GenerateRequest(prompt="Hi", sampling_params=params))
    zero, absent = (call.submission.sampling for call in gateway.backend.calls)
    assert (zero.temperature, zero.seed, zero.max_tokens, zero.logprobs) == (0, 0, 0, 0)
    assert (absent.temperature, absent.max_tokens, absent.logprobs) == (1, 8191, None)
    assert absent.seed != 0


async def test_a_wrong_request_gets_invalid_argument_naming_the_field(gateway):
    params = [
        {"temperature": math.nan},
        {"temperature": -1},
        {"top_p": 2},
        {"n": 0},
        {"stop": [""]},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [49152]},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {49152: 1}},
        {"structured_outputs": {}},
    ]
    cases = [(next(iter(p)), {"prompt": "Hi", "sampling_params": p}) for p in params]
    cases += [("prompt", {"prompt_token_ids": {"ids": ids}}) for ids in ([], [-1], [49152])]
    cases += [
        ("prompt", {}),
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": "a" * 10 * 2**20}),
        ("messages", {"chat": {}}),
        ("extra_json", {"chat": {"messages": [{"role": "user", "extra_json": "[]"}]}}),
        ("priority", {"prompt": "Hi", "priority": 9}),
        ("request_id", {"prompt": "Hi", "request_id": "a\nb"}),
    ]
    for field, values in cases:
        for call in (
            gateway.stub.Generate(pb.GenerateRequest(**values)),
            gateway.stub.GenerateStream(pb.GenerateStreamRequest(**values)).read(),
        ):
            error = await failure(call)
            assert error.code() is StatusCode.INVALID_ARGUMENT
            assert error.details().startswith(f"{field}: ")
    assert gateway.heard.refusals == ["invalid"] * 2 * len(cases)
    assert not gateway.backend.calls


async def test_a_lone_surrogate_on_the_wire_is_an_invalid_argument(gateway):
    error = await failure(gateway.channel.unary_unary(GENERATE)(b"\x0a\x03\xed\xa0\x80"))
    assert error.code() is StatusCode.INVALID_ARGUMENT
    assert "UTF-8" in error.details()


async def test_a_message_past_the_limit_is_refused_with_the_limit(gateway):
    error = await failure(gateway.stub.Generate(pb.GenerateRequest(prompt="a" * MAX_MESSAGE_BYTES)))
    assert error.code() is StatusCode.RESOURCE_EXHAUSTED
    assert str(MAX_MESSAGE_BYTES) in error.details()


async def test_what_would_take_much_memory_is_refused_with_the_limit(gateway):
    def chat(*messages):
        return pb.GenerateRequest(chat=pb.Chat(messages=messages)).SerializeToString()

    lists = pb.ChatMessage(extra_json=json.dumps({"a": [[]] * 2**17}))
    echoes = pb.GenerateRequest(prompt="-" * 70_000, sampling_params={"n": 128, "echo": True})
    for data, problem in [
        (chat(pb.ChatMessage()) * limits.MAX_PROTOBUF_FIELDS, "262144 fields"),
        (chat(lists, lists, lists), "too many JSON values"),
        (chat(lists, lists)[:-1] + b"}\x80", "is not a GenerateRequest"),
        (echoes.SerializeToString(), "reply would pass"),
    ]:
        error = await failure(gateway.channel.unary_unary(GENERATE)(data))
        assert error.code() is StatusCode.INVALID_ARGUMENT and problem in error.details()


@pytest.mark.parametrize("method", [GENERATE, "/grpc.health.v1.Health/Check"])
async def test_a_message_that_does_not_come_is_charged_and_times_out(gateway, monkeypatch, method):
    monkeypatch.setattr(grpc_calls, "_SLOW_READ_S", 0.05)
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.5)
    monkeypatch.setattr(limits, "MAX_TENANT_BYTES", 2 * MAX_MESSAGE_BYTES)
    calls = [gateway.channel.stream_unary(method)() for _ in range(3)]
    codes = Counter([await call.code() for call in calls])
    assert codes == {StatusCode.DEADLINE_EXCEEDED: 2, StatusCode.RESOURCE_EXHAUSTED: 1}


async def test_a_connection_past_the_limit_is_closed(tiny_model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    async with grpc_gateway(ScriptedBackend(), tiny_model) as gateway:
        await gateway.client.model_info()
        error = await failure(gateway.stub.GetModelInfo(pb.GetModelInfoRequest()))
        assert error.code() is StatusCode.UNAVAILABLE


async def test_a_key_is_checked_before_a_message_is_taken(tiny_model):
    async with grpc_gateway(ScriptedBackend(), tiny_model, api_key=["key"]) as gateway:
        assert await gateway.channel.stream_unary(GENERATE)().code() is StatusCode.UNAUTHENTICATED
        large = gateway.stub.GenerateStream(pb.GenerateStreamRequest(prompt="a" * 2**23))
        assert (await failure(large.read())).code() is StatusCode.UNAUTHENTICATED


async def test_a_client_may_ping_through_a_long_wait(gateway):
    pinging = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.keepalive_time_ms", 100),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    async with grpc.aio.insecure_channel(gateway.address, pinging) as channel:
        response = InferenceStub(channel).Generate(pb.GenerateRequest(prompt="Hi"))
        call = await gateway.backend.call(0)
        await asyncio.sleep(1.5)
        call.end()
        assert (await response).choices[0].finish_reason == pb.FINISH_REASON_LENGTH


async def test_cancelling_disconnecting_and_a_deadline_reach_the_backend(gateway):
    request = pb.GenerateStreamRequest(prompt="Hi")
    stream = gateway.stub.GenerateStream(request)
    (await gateway.backend.call(0)).say([WORD])
    await stream.read()
    stream.cancel()
    await until(lambda: gateway.backend.calls[0].cancelled)

    error = await failure(gateway.stub.Generate(pb.GenerateRequest(prompt="Hi"), timeout=0.5))
    assert error.code() is StatusCode.DEADLINE_EXCEEDED
    await until(lambda: gateway.backend.calls[1].cancelled)

    stream = gateway.stub.GenerateStream(request)
    call = await gateway.backend.call(2)
    await gateway.channel.close()
    await until(lambda: call.cancelled)
    assert gateway.heard.outcomes == ["cancelled", "deadline", "cancelled"]
    assert gateway.frontend.num_active == gateway.frontend.num_queued == 0


async def test_a_client_that_never_reads_is_cut_off_and_delays_nobody(tiny_model):
    backend = ScriptedBackend(max_model_len=2**24)
    async with grpc_gateway(backend, tiny_model) as gateway:
        stream = gateway.stub.GenerateStream(pb.GenerateStreamRequest(prompt="Hi"))
        unread = await backend.call(0)
        backend.answer = lambda _: [WORD]
        [long_token] = encode(gateway, "-" * 64)
        for _ in range(200):  # Buffers on the way take a few MiB first.
            unread.say([long_token] * (MAX_UNREAD_TOKENS // 4))
            [other] = await gateway.client.generate("Hi")
            assert other.outputs[0].token_ids == [WORD]
            if unread.cancelled:
                break
        assert unread.cancelled == {0}
        assert await failure(read_all(stream))
        assert await stream.code() is StatusCode.RESOURCE_EXHAUSTED


async def read_all(stream):
    return [message async for message in stream]


async def test_two_requests_with_one_id_get_their_own_tokens(gateway):
    gateway.backend.answer = lambda submission: submission.prompt
    calls = [
        gateway.stub.Generate(pb.GenerateRequest(prompt=text, request_id="same"))
        for text in ("one two", "three four")
    ]
    assert [(await call).choices[0].text for call in calls] == ["one two", "three four"]
    assert len({call.submission.key for call in gateway.backend.calls}) == 2


@pytest.mark.slow
async def test_a_burst_of_5000_calls_is_queued_or_refused_with_a_retry_hint(tiny_model):
    async with grpc_gateway(ScriptedBackend(), tiny_model, max_queued_requests=100) as gateway:
        direct = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(gateway.address, direct) as channel:
            await asyncio.to_thread(grpc.channel_ready_future(channel).result, 30)
            send = InferenceStub(channel).Generate.future
            # The loop is blocked meanwhile, so all of them wait inside gRPC at once.
            calls = [send(pb.GenerateRequest(prompt="Hi")) for _ in range(5000)]
            await until(lambda: len(gateway.heard.refusals) == 4900, 30)
            for call in gateway.backend.calls:
                call.end()
            codes = await asyncio.to_thread(lambda: Counter(call.code() for call in calls))
    assert codes == {StatusCode.OK: 100, StatusCode.RESOURCE_EXHAUSTED: 4900}
    hints = {
        frozenset(call.trailing_metadata()) for call in calls if call.code() is not StatusCode.OK
    }
    assert hints == {frozenset([("retry-after", "1"), ("grpc-retry-pushback-ms", "1000")])}


async def test_health_follows_what_it_is_told(gateway):
    check, states = (
        health_pb2_grpc.HealthStub(gateway.channel).Check,
        health_pb2.HealthCheckResponse,
    )
    watch = health_pb2_grpc.HealthStub(gateway.channel).Watch(health_pb2.HealthCheckRequest())
    assert (await watch.read()).status == states.SERVING
    for expected in (states.SERVING, states.NOT_SERVING):
        for service in ("", "warmfleet.v1.Inference"):
            assert (await check(health_pb2.HealthCheckRequest(service=service))).status == expected
        await gateway.server.set_serving(False)
    assert (await watch.read()).status == states.NOT_SERVING
    unknown = await failure(check(health_pb2.HealthCheckRequest(service="other")))
    assert unknown.code() is StatusCode.NOT_FOUND


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_port_in_use_is_an_error_even_if_its_owner_would_share(tiny_model, host):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        port = owner.getsockname()[1]
        with pytest.raises(StartupError, match=rf"{port} \(Address already in use"):
            async with grpc_gateway(ScriptedBackend(), tiny_model, host=host, grpc_port=port):
                pass


@pytest.mark.skipif(shutil.which("grpcurl") is None, reason="grpcurl is not installed")
async def test_grpcurl_works_with_no_proto_file(gateway):
    async def grpcurl(method, data=None):
        body = ["-d", json.dumps(data)] if data else []
        process = await asyncio.create_subprocess_exec(
            "grpcurl", "-plaintext", *body, gateway.address, method, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await process.communicate()
        assert process.returncode == 0
        return output.decode()

    gateway.backend.answer = lambda _: encode(gateway, "Hello there")
    services = {"warmfleet.v1.Inference", "warmfleet.v1.Admin", "grpc.health.v1.Health"}
    assert services <= set((await grpcurl("list")).split())
    request = {"chat": {"messages": [{"role": "user", "content": "Hi"}]}}
    response = json.loads(await grpcurl("warmfleet.v1.Inference/Generate", request))
    assert response["choices"][0]["text"] == "Hello there"
    assert "miss_new" in await grpcurl("warmfleet.v1.Inference/GenerateStream", request)
    assert "SERVING" in await grpcurl("grpc.health.v1.Health/Check")
