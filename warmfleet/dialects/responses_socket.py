"""The Responses API as a WebSocket carries it: one JSON message for a request, and one an event."""

from warmfleet.core.errors import InvalidRequestError, WarmfleetError
from warmfleet.dialects.responses import ResponsesTranslation
from warmfleet.dialects.translation import Origin
from warmfleet.frontend import checks
from warmfleet.openai_api.codec import Json, encode

_MAX_STREAM_ID_CHARS = 256


def stream_id_of(message: Json) -> str | None:
    """Returns the label that a client gave its request, which each of the events repeats."""
    label = message.get("stream_id")
    return None if label is None else checks.text("stream_id", label, _MAX_STREAM_ID_CHARS)


def error_event(status: int, body: Json, stream_id: str | None = None) -> Json:
    """Wraps the status and the body of an HTTP error as the event that ends a failed turn."""
    label = {} if stream_id is None else {"stream_id": stream_id}
    return {"type": "error", "status": status, **body, **label}


class SocketTranslation(ResponsesTranslation):
    """Reads a `response.create` message, and writes each event as one line of JSON."""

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
        """Gives one event. A client ends the turn at it, and would count a second to its next."""
        self.key = None
        return self.frame([error_event(*self.describe(error))])
