"""Maps our errors to OpenAI's status codes and error bodies."""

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

# The status and the `code` of each error. An error takes those of its nearest class here.
_STATUSES: dict[type, tuple[int, str]] = {
    UnknownModelError: (404, "model_not_found"),
    TooLargeError: (413, "request_too_large"),
    InvalidRequestError: (400, "invalid_request"),
    AuthenticationError: (401, "invalid_api_key"),
    OverloadedError: (429, "overloaded"),
    UnavailableError: (503, "unavailable"),
    DeadlineExceededError: (504, "deadline_exceeded"),
    WarmfleetError: (500, "server_error"),
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def describe(error: WarmfleetError) -> tuple[int, Json]:
    """Returns the status code and the body that report `error`."""
    nearest_class = next(each for each in type(error).__mro__ if each in _STATUSES)
    status, code = _STATUSES[nearest_class]
    param = None
    if isinstance(error, InvalidRequestError):
        param = error.field
        if error.problem.startswith(PAST_CONTEXT):  # Only its text survives a trip over gRPC.
            code = "context_length_exceeded"
    return status, error_body(status, code, str(error), param)


def error_body(status: int, code: str, message: str, param: str | None = None) -> Json:
    """Writes an error in OpenAI's shape. `param` names the field that is wrong."""
    default_type = "invalid_request_error" if status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(status, default_type)
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
