"""OpenAI's Responses API: its response, its stream of events, and what is stored of it."""

import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from warmfleet.api import checks
from warmfleet.api.results import EndDelta
from warmfleet.chat.call_arguments import NOT_JSON, parse_json
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.dialects.blocks import BlockTranslation
from warmfleet.dialects.errors import describe, error_body
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.responses_body import read_responses_body
from warmfleet.dialects.responses_output import OutputItem, call_id_of, output_item
from warmfleet.dialects.responses_record import stored_conversation, write_record
from warmfleet.dialects.retention import granted
from warmfleet.dialects.transcript import Block, Transcript
from warmfleet.dialects.translation import Origin, TokenBytes, own_fields
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.cache_report import CacheReport

MAX_KEY_CHARS = 256

_MAX_STREAM_ID_CHARS = 256
_PREVIOUS = "previous_response_id"


class UnknownResponseError(InvalidRequestError):
    """No such response is stored. Another tenant's is reported as one that never was."""

    @classmethod
    def of(cls, field: str, key: str) -> "UnknownResponseError":
        """Makes the error for the response `key`, which `field` names."""
        causes = "it has expired, was deleted or pushed out, or was made with store set to false"
        return cls(field, f"response {key!r} is not found; if it was yours, {causes}.")


class ResponsesTranslation(BlockTranslation):
    """Reads a body of `/v1/responses`, and writes the response and its record."""

    path = "/v1/responses"
    body_copies = 3  # Three events of a stream repeat the settings.

    def __init__(self, body: Json, origin: Origin) -> None:
        self._previous = self.continued_key(body)
        if self._previous is not None and origin.earlier is None:
            raise UnknownResponseError.of(_PREVIOUS, self._previous)
        earlier = None if origin.earlier is None else stored_conversation(_PREVIOUS, origin.earlier)
        self._body = read_responses_body(body, origin, earlier)
        super().__init__(self._body.call, self._body.generates)
        self.id = f"resp_{secrets.token_hex(24)}"
        is_stored = self._body.store and self.call.params.cache_store is not False
        self.key = self.id if is_stored else None
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []  # the output items that are complete
        self._open_item: OutputItem | None = None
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
        status = 400 if is_previous else 404
        code = "previous_response_not_found" if is_previous else "not_found"
        return status, error_body(status, code, str(error), error.field)

    def note_prepared(self, prepared: Prepared) -> None:
        """Fills in the sampling settings that the request left to the model's defaults."""
        super().note_prepared(prepared)
        for name in ("temperature", "top_p"):
            if self._body.settings[name] is None:
                self._body.settings[name] = getattr(prepared.sampling, name)

    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        response = self._response("in_progress") | self._body.settings
        kinds = ("response.created", "response.in_progress")
        return self.frame([{"type": kind, "response": response} for kind in kinds], is_large)

    def started(self, block: Block) -> list[Json]:
        self._open_item = output_item(block, len(self._items), self._body.call_fields)
        return self._open_item.started()

    def grown(self, block: Block, text: str) -> list[Json]:
        assert self._open_item
        return self._open_item.grown(text)

    def stopped(self, block: Block) -> list[Json]:
        assert self._open_item
        is_broken_call = block.kind == "call" and parse_json(block.text) is NOT_JSON
        is_whole = not (self._is_cut_short() or is_broken_call)
        item = self._open_item.item("completed" if is_whole else "incomplete")
        self._items.append(item)
        return self._open_item.stopped(item)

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
            event["sequence_number"] = next(self._sequence_numbers)
        return self.delimit(events, is_large)

    def delimit(self, events: list[Json], is_large: bool) -> bytes:
        """Writes numbered events in the form that their transport takes."""
        return super().frame(events, is_large)

    def answer(self) -> Json:
        # It is made once, so that the client and the store get the same response.
        if not self._answer:
            self._answer = self._finished_response()
        return self._answer

    def _finished_response(self) -> Json:
        end = self.end
        assert end and end.usage and end.cache_report
        if self._is_cut_short():
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed")
            response["completed_at"] = int(time.time())
        response["usage"] = responses_usage(end)
        response |= own_fields(end.cache_report, end.cache_advice, end.weights_version)
        response |= self._body.settings
        response |= granted(end.usage)
        return response

    def record(self) -> list[bytes]:
        said = Transcript()
        for block in self.blocks:
            said.say("output", replace(block, id=call_id_of(block)))
        asked = self._body.conversation
        conversation = replace(asked, messages=asked.messages + said.messages())
        return write_record(self.answer(), self._body.settings, conversation)

    def note_unkept(self) -> None:
        super().note_unkept()
        self.answer()["store"] = False

    def _is_cut_short(self) -> bool:
        return self.generates and self.end is not None and self.end.reason == "length"

    def _response(self, status: str) -> Json:
        """Returns the fields that a response has at every stage, without its settings."""
        return {
            **self._head,
            "status": status,
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            _PREVIOUS: self._previous,
            "store": self.key is not None,
            "background": False,
            "service_tier": "default",
            "top_logprobs": 0,
            "truncation": "disabled",
            **self.call.notes_field(),
        }


def responses_usage(end: EndDelta) -> Json:
    """Returns the counts of a finished answer, under the names of this API."""
    assert end.usage
    return {
        "input_tokens": end.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": end.usage.total_tokens,
    }


def stream_id_of(message: Json) -> str | None:
    """Returns the label that a client gave its request, which each of the events repeats."""
    label = message.get("stream_id")
    return None if label is None else checks.text("stream_id", label, _MAX_STREAM_ID_CHARS)


def error_event(status: int, body: Json, stream_id: str | None = None) -> Json:
    """Wraps the status and the body of an HTTP error as the event that ends a failed turn."""
    label = {} if stream_id is None else {"stream_id": stream_id}
    return {"type": "error", "status": status, **body, **label}


class SocketTranslation(ResponsesTranslation):
    """Reads a WebSocket's `response.create` message, and writes each event as a line of JSON."""

    def __init__(self, body: Json, origin: Origin) -> None:
        if body.get("type") != "response.create":
            raise InvalidRequestError("type", "must be response.create; no other is implemented.")
        self._stream_id = stream_id_of(body)
        request = {name: value for name, value in body.items() if name not in ("type", "stream_id")}
        super().__init__(request | {"stream": True}, origin)

    def delimit(self, events: list[Json], is_large: bool) -> bytes:
        label = {} if self._stream_id is None else {"stream_id": self._stream_id}
        return b"".join(encode(event | label, is_large) + b"\n" for event in events)

    def failure(self, error: WarmfleetError) -> bytes:
        """Returns one event only, since a client would count a second one to its next turn."""
        self.key = None
        return self.frame([error_event(*self.describe(error))])
