"""Converts results to the messages of the public gRPC API, and back.

A gateway writes them and a client reads them. These messages are shaped for callers in any
language, and not as our classes are, so only their plain records can go through the codec.
"""

from collections.abc import Iterable

from warmfleet.api.request import Chat, Request
from warmfleet.api.results import (
    Chunk,
    CompletionOutput,
    FinishReason,
    Logprob,
    ParsedText,
    Part,
    ReasoningDelta,
    RequestOutput,
    TextDelta,
    TokenLogprobs,
    ToolArgumentsDelta,
    ToolNameDelta,
    Usage,
)
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import decode, encode_into, optional

_REASONS: dict[pb.FinishReason.ValueType, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
_REASON_VALUES = {name: value for value, name in _REASONS.items()}


def write_output(output: RequestOutput, request: Request) -> pb.GenerateResponse:
    """Returns the reply to `Generate`."""
    message = pb.GenerateResponse(
        request_id=output.request_id,
        prompt_token_ids=output.prompt_token_ids,
        prompt_logprobs=map(_write_position, output.prompt_logprobs or ()),
        rendered_prompt=output.prompt if isinstance(request.prompt, Chat) else None,
        weights_version=output.weights_version,
        notes=output.notes,
        adapter_digest=output.adapter_digest,
        system_fingerprint=output.system_fingerprint,
    )
    for choice in output.outputs:
        _write_choice(message.choices.add(), choice)
    encode_into(message.usage, output.usage)
    encode_into(message.cache_report, output.cache_report)
    if output.cache_advice is not None:
        encode_into(message.cache_advice, output.cache_advice)
    return message


def read_output(message: pb.GenerateResponse, request: Request) -> RequestOutput:
    """Returns the result in a reply. The request has what the reply does not repeat."""
    text = request.prompt if isinstance(request.prompt, str) else None
    chunks = (_read_choice(choice, request) for choice in message.choices)
    return RequestOutput(
        request_id=message.request_id,
        prompt=message.rendered_prompt or text,
        prompt_token_ids=list(message.prompt_token_ids),
        outputs=[CompletionOutput.of(chunk) for chunk in chunks],
        cache_report=decode(CacheReport, message.cache_report),
        prompt_logprobs=_read_prompt_logprobs(message.prompt_logprobs),
        cache_retention_s=optional(message.usage, "cache_retention_s"),
        cache_advice=_read_advice(message),
        weights_version=message.weights_version,
        notes=tuple(message.notes),
        adapter_digest=message.adapter_digest,
        system_fingerprint=message.system_fingerprint,
    )


def write_chunk(chunk: Chunk, request: Request) -> pb.GenerateStreamResponse:
    """Returns one message of `GenerateStream`. The last also has the request's totals."""
    message = pb.GenerateStreamResponse()
    _write_choice(message.choice, chunk)
    if chunk.prompt_logprobs is not None:
        message.prompt_logprobs.extend(map(_write_position, chunk.prompt_logprobs))
    if chunk.usage is not None:
        message.request_id = request.request_id
        message.weights_version = chunk.weights_version
        message.system_fingerprint = chunk.system_fingerprint
        message.notes.extend(chunk.notes)
        encode_into(message.usage, chunk.usage)
        encode_into(message.cache_report, chunk.cache_report)
        if chunk.cache_advice is not None:
            encode_into(message.cache_advice, chunk.cache_advice)
    return message


def read_chunk(message: pb.GenerateStreamResponse, request: Request) -> Chunk:
    """Returns the chunk in one message of `GenerateStream`."""
    chunk = _read_choice(message.choice, request)
    chunk.prompt_logprobs = _read_prompt_logprobs(message.prompt_logprobs)
    if message.HasField("usage"):
        chunk.usage = decode(Usage, message.usage)
        chunk.cache_report = decode(CacheReport, message.cache_report)
        chunk.cache_advice = _read_advice(message)
        chunk.weights_version = message.weights_version
        chunk.system_fingerprint = message.system_fingerprint
        chunk.notes = tuple(message.notes)
    return chunk


def _read_advice(message: pb.GenerateResponse | pb.GenerateStreamResponse) -> CacheAdvice | None:
    if not message.HasField("cache_advice"):
        return None
    return decode(CacheAdvice, message.cache_advice)


def _write_choice(message: pb.Choice, choice: Chunk | CompletionOutput) -> None:
    message.index = choice.index
    message.text = choice.text
    message.token_ids.extend(choice.token_ids)
    if choice.logprobs:
        message.logprobs.extend(map(_write_position, choice.logprobs))
    parsed = choice.parsed
    if parsed is not None:
        message.parsed.reasoning_tokens = parsed.reasoning_tokens
        message.parsed.num_tool_calls = parsed.num_tool_calls
        message.parsed.parts.extend(map(_write_part, parsed.parts))
    if choice.finish_reason is not None:
        message.finish_reason = _REASON_VALUES[choice.finish_reason]
        if isinstance(choice.stop_reason, str):
            message.stop_string = choice.stop_reason
        elif choice.stop_reason is not None:
            message.stop_token_id = choice.stop_reason


def _read_choice(message: pb.Choice, request: Request) -> Chunk:
    chunk = Chunk(message.index, message.text, list(message.token_ids))
    if request.params.logprobs is not None:
        chunk.logprobs = [_read_position(position) for position in message.logprobs]
    chunk.finish_reason = _REASONS.get(message.finish_reason)
    stop_field = message.WhichOneof("stop_reason")
    if stop_field is not None:
        chunk.stop_reason = getattr(message, stop_field)
    if message.HasField("parsed"):
        parts = list(map(_read_part, message.parsed.parts))
        chunk.parsed = ParsedText(
            parts=parts,
            reasoning_tokens=message.parsed.reasoning_tokens,
            num_tool_calls=message.parsed.num_tool_calls,
        )
    return chunk


def _write_part(part: Part) -> pb.AnswerPart:
    match part:
        case TextDelta(text):
            return pb.AnswerPart(text=text)
        case ReasoningDelta(text):
            return pb.AnswerPart(reasoning=text)
        case ToolNameDelta(index, name):
            return pb.AnswerPart(tool_name=name, tool_index=index)
        case ToolArgumentsDelta(index, text):
            return pb.AnswerPart(tool_arguments=text, tool_index=index)


def _read_part(message: pb.AnswerPart) -> Part:
    match message.WhichOneof("kind"):
        case "reasoning":
            return ReasoningDelta(message.reasoning)
        case "tool_name":
            return ToolNameDelta(message.tool_index, message.tool_name)
        case "tool_arguments":
            return ToolArgumentsDelta(message.tool_index, message.tool_arguments)
    return TextDelta(message.text)


def _write_position(position: TokenLogprobs | None) -> pb.TokenLogprobs:
    message = pb.TokenLogprobs()
    for token_id, entry in (position or {}).items():
        message.tokens.add(
            token_id=token_id,
            logprob=entry.logprob,
            rank=entry.rank,
            text=entry.decoded_token,
            token_bytes=entry.token_bytes,
        )
    return message


def _read_position(message: pb.TokenLogprobs) -> TokenLogprobs:
    return {
        entry.token_id: Logprob(entry.logprob, entry.rank or None, entry.text, entry.token_bytes)
        for entry in message.tokens
    }


def _read_prompt_logprobs(
    positions: Iterable[pb.TokenLogprobs],
) -> list[TokenLogprobs | None] | None:
    # The first token has no score, and travels as an empty position.
    return [_read_position(position) or None for position in positions] or None
