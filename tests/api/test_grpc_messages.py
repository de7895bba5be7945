import itertools
import typing
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import pytest

from warmfleet import SamplingParams, StructuredOutputsParams
from warmfleet.api.conversation import normalize
from warmfleet.api.grpc_requests import read_request, write_request
from warmfleet.api.grpc_status import from_status, to_status
from warmfleet.api.request import Chat, Request
from warmfleet.api.results import ModelInfo
from warmfleet.api.validation import validate
from warmfleet.core import errors
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.generation import Priority
from warmfleet.wire.status import FleetStatus


def filled(kind, numbers):
    """A value of `kind` in which nothing has its default."""
    if is_dataclass(kind):
        return kind(**{k: filled(v, numbers) for k, v in typing.get_type_hints(kind).items()})
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)[-1]
    if typing.get_origin(kind) in (dict, Mapping):
        key, value = typing.get_args(kind)
        return {filled(key, numbers): filled(value, numbers)}
    if inner := typing.get_args(kind):
        value = filled(inner[0], numbers)
        return (value, value) if typing.get_origin(kind) is tuple else value
    return kind(next(numbers))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (FleetStatus, pb.GetStatusResponse),
        (ModelInfo, pb.GetModelInfoResponse),
        (CacheReport, pb.CacheReport),
    ],
)
def test_every_field_of_a_record_is_in_the_public_proto(kind, message):
    record = filled(kind, itertools.count(1))
    assert decode(kind, encode(message, record)) == record


def test_every_part_of_a_request_crosses_the_wire():
    params = SamplingParams(
        **dict.fromkeys(["n", "min_tokens", "top_k", "logprobs", "prompt_logprobs"], 3),
        **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], 0.1),
        **dict.fromkeys(["presence_penalty", "frequency_penalty"], -1.5),
        **dict.fromkeys(["include_stop_str_in_output", "ignore_eos", "echo"], True),
        max_tokens=None,
        seed=-5,
        logit_bias={"4": 2},
        stop="end",
        stop_token_ids=[9],
        skip_special_tokens=False,
        structured_outputs=StructuredOutputsParams(json={"z": 1, "a": 2}),
        cache_salt="salt",
    )
    call = {"id": "1", "function": {"name": "f", "arguments": '{"z": 1}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call], "name": "n"}]
    chat = Chat(messages, [{"type": "function"}], False, True, {"mood": 1})
    sent = Request(chat, params, priority=Priority.BATCH, add_special_tokens=False)
    got = read_request(pb.GenerateRequest(**write_request(sent)), "", None)
    assert normalize(got.prompt) == normalize(chat)
    assert validate(got.params) == validate(params)
    assert (got.request_id, got.priority) == (sent.request_id, Priority.BATCH)
    assert got.add_special_tokens is False
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == {f.name for f in fields(params)}


def test_both_generate_methods_take_the_same_fields():
    def layout(message):
        return [(f.name, f.number, f.type, f.message_type) for f in message.DESCRIPTOR.fields]

    assert layout(pb.GenerateRequest) == layout(pb.GenerateStreamRequest)


@pytest.mark.parametrize(
    "error",
    [
        errors.InvalidRequestError("stop", "is: wrong."),
        errors.AuthenticationError("No key."),
        errors.OverloadedError("Full.", 2.5),
        errors.UnavailableError("Gone."),
        errors.DeadlineExceededError("Late."),
        errors.GenerationError("Failed."),
        errors.WarmfleetError("Other."),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_from_its_status_as_it_was(error):
    code, details, trailers = to_status(error)
    back = from_status(code, details, dict(trailers))
    assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))
