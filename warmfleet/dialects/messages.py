"""Anthropic's Messages API: its message, its stream of events and its errors."""

import secrets
from collections.abc import Sequence
from typing import ClassVar

from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.dialects.blocks import Block, BlockTranslation
from warmfleet.dialects.messages_body import messages_as_chat
from warmfleet.dialects.translation import Origin
from warmfleet.frontend import checks
from warmfleet.messages.cache_report import CacheReport
from warmfleet.openai_api.codec import Json, decode_object
from warmfleet.openai_api.errors import describe
from warmfleet.openai_api.logprobs import TokenBytes
from warmfleet.openai_api.responses import own_fields
from warmfleet.openai_api.retention import granted

_SIGNATURE = "unsigned"  # Some clients do not send back thinking whose signature is empty.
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
    path = "/v1/messages"
    key_header = "x-api-key"
    id_headers = (b"x-request-id", b"request-id")
    field_names: ClassVar = {
        r"\.function\.parameters": ".input_schema",
        r"\.function\b": "",
        r"^stop$": "stop_sequences",
        r"^response_format.*": "output_config.format",
        r"^reasoning_effort$": "output_config.effort",
        r"^thinking_token_budget$": "thinking.budget_tokens",
    }

    def __init__(self, body: Json, origin: Origin) -> None:
        self.read_as_chat(messages_as_chat(body), origin)
        if self.call.params.max_tokens is None:
            raise InvalidRequestError("max_tokens", "is missing.")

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
        name = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": name, "type": "message", "role": "assistant", "model": model}
        self._num_prompt_tokens = len(prompts[0])

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        rest = {"stop_reason": None, "stop_sequence": None, "usage": self._usage(report)}
        message: Json = {**self._head, "content": [], **rest}
        return self.frame([{"type": "message_start", "message": message}])

    def started(self, block: Block) -> list[Json]:
        return [self._event("content_block_start", content_block=_content(block, is_whole=False))]

    def grown(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return self._event("content_block_delta", delta={"type": kind, name: text})

    def stopped(self, block: Block) -> list[Json]:
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        signed = [self._event("content_block_delta", delta=signature)] * (block.kind == "reasoning")
        return [*signed, self._event("content_block_stop")]

    def ending(self, is_large: bool) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), **self._totals()}
        return self.frame([last, {"type": "message_stop"}])

    def failure(self, error: WarmfleetError) -> bytes:
        return self.frame([self.describe(error)[1]])

    def answer(self) -> Json:
        content = [_content(block, is_whole=True) for block in self.blocks]
        return {**self._head, "content": content, **self._stop(), **self._totals()}

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self.blocks) - 1, **fields}

    def _stop(self) -> Json:
        end, sequence = self.end, None
        assert end and end.usage
        if end.reason == "tool_calls":
            reason = "tool_use"
        elif end.reason == "length":
            is_own = end.usage.completion_tokens == self.call.params.max_tokens
            reason = "max_tokens" if is_own else "model_context_window_exceeded"
        elif isinstance(end.stop_reason, str):
            reason, sequence = "stop_sequence", end.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _totals(self) -> Json:
        end = self.end
        assert end and end.usage and end.cache_report
        usage = self._usage(end.cache_report, end.usage.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": end.reasoning_tokens}
        ours = own_fields(end.cache_report, end.cache_advice, end.weights_version)
        return {"usage": usage} | ours | granted(end.usage)

    def _usage(self, report: CacheReport, num_generated: int = 0) -> Json:
        """Unlike OpenAI's, the counts of the input add up to the prompt."""
        return {
            "input_tokens": self._num_prompt_tokens - report.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": report.num_cached_tokens,
            "output_tokens": num_generated,
        }


def _content(block: Block, is_whole: bool) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE * is_whole}
    try:
        arguments = decode_object(block.text)
        checks.json_size("input", arguments, len(block.text))
        checks.dump_json("input", arguments)
    except InvalidRequestError:  # It has not begun, was cut short, or is not JSON.
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
