"""OpenAI's Responses API: its response, its stream of events, and what is stored of it.

A stored record is the response, the settings that it repeats, and then each message of the whole
conversation. So it needs no earlier record, and the store keeps the repeated parts once.
"""

import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.dialects.blocks import Block, BlockTranslation, Transcript
from warmfleet.dialects.responses_body import read_responses_body
from warmfleet.dialects.translation import Origin
from warmfleet.frontend import checks
from warmfleet.frontend.json_reader import JsonReader
from warmfleet.messages.cache_report import CacheReport
from warmfleet.openai_api.codec import Json, encode
from warmfleet.openai_api.errors import describe, error_body
from warmfleet.openai_api.logprobs import TokenBytes
from warmfleet.openai_api.responses import own_fields
from warmfleet.openai_api.retention import granted

MAX_KEY_CHARS = 256

_PREVIOUS = "previous_response_id"
_STREAMS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class UnknownResponseError(InvalidRequestError):
    """It says the same of another tenant's response as of one that never was."""

    @classmethod
    def of(cls, field: str, key: str) -> "UnknownResponseError":
        causes = "it has expired, was deleted or pushed out, or was made with store set to false"
        return cls(field, f"response {key!r} is not found; if it was yours, {causes}.")


def stored_response(record: Sequence[bytes]) -> bytes:
    response, settings = record[:2]
    return b"%b,%b" % (response[:-1], settings[1:])


class ResponsesTranslation(BlockTranslation):
    path = "/v1/responses"
    body_copies = 3
    field_names: ClassVar = {
        r"\.function\b": "",
        r"^messages.*": "input",
        r"^max_tokens$": "max_output_tokens",
        r"^response_format(\.json_schema)?": "text.format",
        r"^reasoning_effort$": "reasoning.effort",
    }

    def __init__(self, body: Json, origin: Origin) -> None:
        self._previous = self.continued_key(body)
        if self._previous is not None and origin.earlier is None:
            raise UnknownResponseError.of(_PREVIOUS, self._previous)
        reader = JsonReader()
        earlier = [reader.read(_PREVIOUS, part) for part in (origin.earlier or [])[2:]]
        self._body = read_responses_body(body, earlier)
        self.read_as_chat(self._body.chat, origin)
        self._id = f"resp_{secrets.token_hex(24)}"
        self.key = self._id if self._body.store else None
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._answer: Json = {}

    @staticmethod
    def continued_key(body: Json) -> str | None:
        key = body.get(_PREVIOUS)
        return None if key is None else checks.text(_PREVIOUS, key, MAX_KEY_CHARS)

    @staticmethod
    def describe(error: WarmfleetError) -> tuple[int, Json]:
        if not isinstance(error, UnknownResponseError):
            return describe(error)
        is_previous = error.field == _PREVIOUS
        status, code = (400, "previous_response_not_found") if is_previous else (404, "not_found")
        return status, error_body(status, code, str(error), error.field)

    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._head["model"] = model

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        response = self._response("in_progress") | self._body.settings
        kinds = ("response.created", "response.in_progress")
        return self.frame([{"type": kind, "response": response} for kind in kinds], is_large)

    def started(self, block: Block) -> list[Json]:
        added = self._event("response.output_item.added", item=self._item(block, "in_progress"))
        if block.kind == "call":
            return [added]
        return [added, self._within("response.content_part.added", block, part=_part(block))]

    def grown(self, block: Block, text: str) -> Json:
        return self._within(f"{_STREAMS[block.kind]}.delta", block, delta=text)

    def stopped(self, block: Block) -> list[Json]:
        is_cut = self.end is not None and self.end.reason == "length"
        self._items.append(item := self._item(block, "incomplete" if is_cut else "completed"))
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            events = [self._within(done, block, name=item["name"], arguments=item["arguments"])]
        else:
            events = [
                self._within(done, block, text=block.text),
                self._within("response.content_part.done", block, part=_part(block)),
            ]
        return [*events, self._event("response.output_item.done", item=item)]

    def ending(self, is_large: bool) -> bytes:
        response = self.answer()
        kind = f"response.{response['status']}"
        return self.frame([{"type": kind, "response": response}], is_large)

    def failure(self, error: WarmfleetError) -> bytes:
        self.key = None
        status, body = self.describe(error)
        facts = body["error"]
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status, "server_error")
        response = self._response("failed") | self._body.settings
        response["error"] = {"code": code, "message": facts["message"]}
        # The `openai` package raises only for an event that has the key `error`.
        events = [
            {**facts, "type": "error", **body},
            {"type": "response.failed", "response": response},
        ]
        return self.frame(events)

    def frame(self, events: list[Json], is_large: bool = False) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return super().frame(events, is_large)

    def answer(self) -> Json:
        if not self._answer:
            end = self.end
            assert end and end.usage and end.cache_report
            self._answer = self._response("incomplete" if end.reason == "length" else "completed")
            if end.reason == "length":
                self._answer["incomplete_details"] = {"reason": "max_output_tokens"}
            else:
                self._answer["completed_at"] = int(time.time())
            cached = {"cached_tokens": end.usage.cached_tokens, "cache_write_tokens": 0}
            self._answer["usage"] = {
                "input_tokens": end.usage.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": end.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
                "total_tokens": end.usage.total_tokens,
            }
            self._answer |= (
                own_fields(end.cache_report, end.cache_advice, end.weights_version)
                | self._body.settings
            )
            self._answer |= granted(end.usage)
        return self._answer

    def record(self) -> list[bytes]:
        said, settings = Transcript(), self._body.settings
        for block in self.blocks:
            said.say(replace(block, id=_call_id(block)))
        response = {name: value for name, value in self.answer().items() if name not in settings}
        return list(map(encode, [response, settings, *self._body.messages, *said.messages()]))

    def note_unkept(self) -> None:
        super().note_unkept()
        self.answer()["store"] = False

    def _response(self, status: str) -> Json:
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            _PREVIOUS: self._previous,
            "store": self.key is not None,
            "truncation": "disabled",
        }

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            names = self._body.namespaced.get(block.name, {"name": block.name})
            call = {"call_id": _call_id(block), **names, "arguments": block.text}
            return {**head, "type": "function_call", **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return {**head, "type": "message", "role": "assistant", "content": content}
        return {**head, "type": "reasoning", "summary": [], "content": content}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "output_index": len(self.blocks) - 1, **fields}

    def _within(self, kind: str, block: Block, **fields: object) -> Json:
        event = self._event(kind, item_id=_item_id(block), **fields)
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith(_STREAMS["text"]):
            event["logprobs"] = []
        return event


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _call_id(block: Block) -> str:
    return f"call_{block.id}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
