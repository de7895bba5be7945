"""Maps our errors to gRPC statuses, and back."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from grpc import StatusCode

from warmfleet.core import errors

Trailers = tuple[tuple[str, str], ...]

# The first class that an error is an instance of decides, so the base class comes last.
_CODES: dict[type[errors.WarmfleetError], StatusCode] = {
    errors.InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: StatusCode.UNAUTHENTICATED,
    errors.OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: StatusCode.DEADLINE_EXCEEDED,
    errors.GenerationError: StatusCode.ABORTED,
    errors.WarmfleetError: StatusCode.FAILED_PRECONDITION,
}
_KINDS = {code: kind for kind, code in _CODES.items()}
_PUSHBACK = "grpc-retry-pushback-ms"
_MAX_DETAIL_BYTES = 1500  # Escaping may triple them, and clients take 8 KiB of trailers.


class GrpcStatus(NamedTuple):
    """Holds what a failed call ends with."""

    code: StatusCode
    details: str
    trailers: Trailers


def to_status(error: errors.WarmfleetError) -> GrpcStatus:
    """Returns the status for an error. A full queue also says when to try again."""
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    shortened = str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES]
    details = shortened.decode(errors="ignore")  # The cut may fall inside a character.
    if not isinstance(error, errors.OverloadedError):
        return GrpcStatus(code, details, trailers=())
    wait_s = error.retry_after_s
    hints = (("retry-after", str(math.ceil(wait_s))), (_PUSHBACK, str(round(wait_s * 1000))))
    return GrpcStatus(code, details, trailers=hints)


def from_status(
    code: StatusCode, details: str, trailers: Mapping[str, str | bytes]
) -> errors.WarmfleetError:
    """Returns the error that a gateway raised, from the status that its client got."""
    if code is StatusCode.INVALID_ARGUMENT:
        field, _, problem = details.partition(": ")
        return errors.InvalidRequestError(field, problem)
    if code is StatusCode.RESOURCE_EXHAUSTED:
        pushback_ms = trailers.get(_PUSHBACK, "")
        wait_s = int(pushback_ms) / 1000 if pushback_ms.isdigit() else 1.0
        return errors.OverloadedError(details, wait_s)
    if code in _KINDS:
        return _KINDS[code](details)
    return errors.WarmfleetError(f"The call ended with {code.name}: {details}")
