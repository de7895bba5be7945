"""Converts the requests and results of `Embed` and `Score` to their gRPC messages, and back."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import numpy as np

from warmfleet.api import checks
from warmfleet.api.grpc_requests import read_priority
from warmfleet.api.params import PoolingParams
from warmfleet.api.pooling import (
    pooled_values,
    pooling_request,
    validate_pooling,
    with_inputs,
    with_pairs,
)
from warmfleet.api.request import Request, new_request_id
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import InvalidRequestError
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import decode, encode_into

PoolingMessage: TypeAlias = pb.EmbedRequest | pb.ScoreRequest
PoolingResponse: TypeAlias = pb.EmbedResponse | pb.ScoreResponse


def read_pooling_requests(
    message: PoolingMessage, tenant: str, timeout_s: float | None, traceparent: str | None
) -> list[Request]:
    """Returns a request for each of a message's inputs. The frontend checks their values."""
    params = {field.name: value for field, value in message.pooling_params.ListFields()}
    blank = replace(
        pooling_request(PoolingParams(**params)),
        request_id=message.request_id or new_request_id(),
        tenant=tenant,
        priority=read_priority(message.priority),
        timeout_s=timeout_s,
        model=message.model,
        traceparent=traceparent,
    )
    if isinstance(message, pb.ScoreRequest):
        return with_pairs(blank, "queries", message.queries, "documents", message.documents)
    inputs = [
        each.token_ids.ids if each.HasField("token_ids") else each.text for each in message.inputs
    ]
    return with_inputs(blank, "inputs", inputs)


def write_pooling_requests(requests: Sequence[Request], model: str) -> PoolingMessage:
    """Returns one message for requests that differ only in their texts."""
    first = requests[0]
    assert first.pooling is not None
    if any(each.params != first.params or each.images for each in requests):
        raise InvalidRequestError("prompts", "must all have one cache_salt, and no images.")
    params = validate_pooling(replace(first.pooling.params, cache_salt=first.params.cache_salt))
    shared: dict[str, Any] = {
        "pooling_params": pb.PoolingParams(**asdict(params)),
        "request_id": checks.text("request_id", first.request_id),
        "model": model,
    }
    if first.pooling.query is None:
        inputs = [_write_input(f"inputs[{i}]", each.prompt) for i, each in enumerate(requests)]
        return pb.EmbedRequest(inputs=inputs, **shared)
    queries = [each.pooling.query or "" for each in requests if each.pooling]
    return pb.ScoreRequest(
        queries=queries[:1] if len(set(queries)) == 1 else queries,
        documents=[checks.text(f"documents[{i}]", each.prompt) for i, each in enumerate(requests)],
        **shared,
    )


def _write_input(field: str, prompt: object) -> pb.EmbedInput:
    if isinstance(prompt, str):
        return pb.EmbedInput(text=checks.text(field, prompt))
    token_ids = checks.token_ids(field, prompt, checks.MAX_INT)
    return pb.EmbedInput(token_ids=pb.TokenIds(ids=token_ids.tolist()))


def write_pooling_results(
    asked: PoolingMessage, results: Sequence[RequestOutput]
) -> PoolingResponse:
    """Returns the reply to `Embed` or to `Score`."""
    first = results[0]
    kind = pb.ScoreResponse if isinstance(asked, pb.ScoreRequest) else pb.EmbedResponse
    response = kind(request_id=first.request_id, weights_version=first.weights_version)
    for result in results:
        entry = response.results.add(
            values=pooled_values(result), prompt_token_ids=result.prompt_token_ids
        )
        encode_into(entry.cache_report, result.cache_report)
    return response


def read_pooling_results(response: PoolingResponse) -> list[RequestOutput]:
    """Returns the results in a reply."""
    return [
        RequestOutput(
            request_id=response.request_id,
            prompt=None,
            prompt_token_ids=list(entry.prompt_token_ids),
            outputs=[],
            cache_report=decode(CacheReport, entry.cache_report),
            weights_version=response.weights_version,
            pooled=np.array(entry.values, np.float32),
        )
        for entry in response.results
    ]
