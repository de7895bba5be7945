"""Answers to and from protobuf."""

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
from warmfleet.wire.codec import optional, read_record, write_record

_REASONS: dict[pb.FinishReason.ValueType, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
_REASON_VALUES = {name: value for value, name in _REASONS.items()}


def write_output(output: RequestOutput, request: Request) -> pb.GenerateResponse:
    message = pb.GenerateResponse(
        request_id=output.request_id,
        prompt_token_ids=output.prompt_token_ids,
        prompt_logprobs=map(_write_position, output.prompt_logprobs or ()),
        rendered_prompt=output.prompt if isinstance(request.prompt, Chat) else None,
        weights_version=output.weights_version,
        notes=output.notes,
        adapter_digest=output.adapter_digest,
    )
    for choice in output.outputs:
        _write_choice(message.choices.add(), choice)
    write_record(message.usage, output.usage)
    write_record(message.cache_report, output.cache_report)
    if output.cache_advice is not None:
        write_record(message.cache_advice, output.cache_advice)
    return message


def read_output(message: pb.GenerateResponse, request: Request) -> RequestOutput:
    text = request.prompt if isinstance(request.prompt, str) else None
    chunks = (_read_choice(choice, request) for choice in message.choices)
    return RequestOutput(
        request_id=message.request_id,
        prompt=message.rendered_prompt or text,
        prompt_token_ids=list(message.prompt_token_ids),
        outputs=[CompletionOutput.of(chunk) for chunk in chunks],
        cache_report=read_record(CacheReport, message.cache_report),
        prompt_logprobs=_read_prompt_logprobs(message.prompt_logprobs),
        cache_retention_s=optional(message.usage, "cache_retention_s"),
        cache_advice=_read_advice(message),
        weights_version=message.weights_version,
        notes=tuple(message.notes),
        adapter_digest=message.adapter_digest,
    )


def write_chunk(chunk: Chunk, request: Request) -> pb.GenerateStreamResponse:
    message = pb.GenerateStreamResponse()
    _write_choice(message.choice, chunk)
    if chunk.prompt_logprobs is not None:
        message.prompt_logprobs.extend(map(_write_position, chunk.prompt_logprobs))
    if chunk.usage is not None:
        message.request_id = request.request_id
        message.weights_version = chunk.weights_version
        message.notes.extend(chunk.notes)
        write_record(message.usage, chunk.usage)
        write_record(message.cache_report, chunk.cache_report)
        if chunk.cache_advice is not None:
            write_record(message.cache_advice, chunk.cache_advice)
    return message


def read_chunk(message: pb.GenerateStreamResponse, request: Request) -> Chunk:
    chunk = _read_choice(message.choice, request)
    chunk.prompt_logprobs = _read_prompt_logprobs(message.prompt_logprobs)
    if message.HasField("usage"):
        chunk.usage = read_record(Usage, message.usage)
        chunk.cache_report = read_record(CacheReport, message.cache_report)
        chunk.cache_advice = _read_advice(message)
        chunk.weights_version = message.weights_version
        chunk.notes = tuple(message.notes)
    return chunk


def _read_advice(message: pb.GenerateResponse | pb.GenerateStreamResponse) -> CacheAdvice | None:
    has_any = message.HasField("cache_advice")
    return read_record(CacheAdvice, message.cache_advice) if has_any else None


def _write_choice(message: pb.Choice, choice: Chunk | CompletionOutput) -> None:
    message.index = choice.index
    message.text = choice.text
    message.token_ids.extend(choice.token_ids)
    if choice.logprobs:
        message.logprobs.extend(map(_write_position, choice.logprobs))
    if (parsed := choice.parsed) is not None:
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
    if which := message.WhichOneof("stop_reason"):
        chunk.stop_reason = getattr(message, which)
    if message.HasField("parsed"):
        parts = list(map(_read_part, message.parsed.parts))
        chunk.parsed = ParsedText(
            parts, message.parsed.reasoning_tokens, message.parsed.num_tool_calls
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
    return [_read_position(position) or None for position in positions] or None
