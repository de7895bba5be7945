"""Anthropic's Messages API: its message, its stream of events and its errors."""

import secrets
from collections.abc import Sequence

from warmfleet.api import checks
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.dialects.blocks import BlockTranslation
from warmfleet.dialects.errors import describe
from warmfleet.dialects.json_body import Json, decode_object
from warmfleet.dialects.messages_body import read_messages_body
from warmfleet.dialects.retention import granted
from warmfleet.dialects.transcript import Block, pack_text
from warmfleet.dialects.translation import Origin, TokenBytes, own_fields
from warmfleet.wire.cache_report import CacheReport

_SIGNATURE = "unsigned"  # Some clients do not send back thinking whose signature is empty.
# For each kind of block: the type of its deltas, and the key that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesTranslation(BlockTranslation):
    """Reads a body of `/v1/messages`, and writes the assistant's message."""

    path = "/v1/messages"
    key_header = "x-api-key"
    id_headers = (b"x-request-id", b"request-id")

    def __init__(self, body: Json, origin: Origin) -> None:
        read = read_messages_body(body, origin)
        super().__init__(read.call)
        self._hides_thinking = read.hides_thinking

    @staticmethod
    def reshape(status: int, error: Json) -> Json:
        message = error["error"]["message"]
        if error["error"]["code"] == "context_length_exceeded":
            message = f"prompt is too long: {message}"  # At these words, agents shorten it.
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def describe(error: WarmfleetError) -> tuple[int, Json]:
        status, body = describe(error)
        return status, MessagesTranslation.reshape(status, body)

    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        message_id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._num_prompt_tokens = len(prompts[0])

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(report),
            **self.call.notes_field(),
        }
        return self.frame([{"type": "message_start", "message": message}])

    def started(self, block: Block) -> list[Json]:
        if block.kind == "call":
            empty = _tool_use(block, {})
        elif block.kind == "text":
            empty = {"type": "text", "text": ""}
        else:
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        return [self._event("content_block_start", content_block=empty)]

    def grown(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._hides_thinking:
            return []
        delta_type, key = _DELTAS[block.kind]
        return [self._event("content_block_delta", delta={"type": delta_type, key: text})]

    def stopped(self, block: Block) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": self._signature(block)}
            events.append(self._event("content_block_delta", delta=signature))
        return [*events, self._event("content_block_stop")]

    def ending(self, is_large: bool) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), **self._totals()}
        return self.frame([last, {"type": "message_stop"}])

    def failure(self, error: WarmfleetError) -> bytes:
        _, body = self.describe(error)
        return self.frame([body])

    def answer(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(), **self._totals()}

    def _content(self, block: Block) -> Json:
        """Writes a finished block as an entry of the message's `content`."""
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        arguments = _arguments(block)
        if arguments is not None:
            return _tool_use(block, arguments)
        # An agent would run the tool with whatever `input` it is given, so this is not a call.
        return {"type": "text", "text": f"{block.name}({block.text})"}

    def _signature(self, block: Block) -> str:
        """Returns a signature. It carries hidden thinking, for the model to see next turn."""
        return pack_text(block.text) if self._hides_thinking else _SIGNATURE

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self.blocks) - 1, **fields}

    def _stop(self) -> Json:
        """Returns the fields that say why the answer ended."""
        end = self.end
        assert end and end.usage
        sequence = None
        if end.reason == "tool_calls":
            calls = (_arguments(block) for block in self.blocks if block.kind == "call")
            reason = "tool_use" if any(each is not None for each in calls) else "end_turn"
        elif end.reason == "length":
            # The limit may have been lowered to what the context holds.
            reached_limit = end.usage.completion_tokens == self.call.params.max_tokens
            reason = "max_tokens" if reached_limit else "model_context_window_exceeded"
        elif isinstance(end.stop_reason, str):
            reason = "stop_sequence"
            sequence = end.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _totals(self) -> Json:
        """Returns the usage of the finished answer, and the fields that warmfleet adds."""
        end = self.end
        assert end and end.usage and end.cache_report
        usage = self._usage(end.cache_report, end.usage.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": end.reasoning_tokens}
        ours = own_fields(end.cache_report, end.cache_advice, end.weights_version)
        return {"usage": usage} | ours | granted(end.usage) | self.call.notes_field()

    def _usage(self, report: CacheReport, num_generated: int = 0) -> Json:
        """Returns the counts. Unlike OpenAI's, those of the input add up to the prompt."""
        return {
            "input_tokens": self._num_prompt_tokens - report.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": report.num_cached_tokens,
            "output_tokens": num_generated,
        }


def _arguments(call: Block) -> Json | None:
    """Returns a call's arguments, or None if they were cut short or are not a JSON object."""
    try:
        arguments = decode_object(call.text)
        # JSON that parses may still be too deep, or hold NaN or half of a surrogate pair.
        checks.json_size("input", arguments, len(call.text))
        checks.dump_json("input", arguments)
    except InvalidRequestError:
        return None
    return arguments


def _tool_use(call: Block, arguments: Json) -> Json:
    return {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": arguments}
