"""Our errors as OpenAI's status codes and error bodies."""

from warmfleet.core.errors import (
    PAST_CONTEXT,
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
    WarmfleetError,
)
from warmfleet.dialects.json_body import Json

_STATUSES: tuple[tuple[type[WarmfleetError], int, str], ...] = (  # subclasses first
    (UnknownModelError, 404, "model_not_found"),
    (TooLargeError, 413, "request_too_large"),
    (InvalidRequestError, 400, "invalid_request"),
    (AuthenticationError, 401, "invalid_api_key"),
    (OverloadedError, 429, "overloaded"),
    (UnavailableError, 503, "unavailable"),
    (DeadlineExceededError, 504, "deadline_exceeded"),
    (WarmfleetError, 500, "server_error"),
)


def describe(error: WarmfleetError) -> tuple[int, Json]:
    """The status code and the body."""
    status, code = next((s, c) for kind, s, c in _STATUSES if isinstance(error, kind))
    param = None
    if isinstance(error, InvalidRequestError):
        param = error.field
        if error.problem.startswith(PAST_CONTEXT):  # Only its text survives a trip over gRPC.
            code = "context_length_exceeded"
    return status, error_body(status, code, str(error), param)


def error_body(status: int, code: str, message: str, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
