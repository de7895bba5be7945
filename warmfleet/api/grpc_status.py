"""Which gRPC status each of our errors is, in both directions."""

import math
from collections.abc import Mapping

from grpc import StatusCode

from warmfleet.core import errors

Trailers = tuple[tuple[str, str], ...]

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


def to_status(error: errors.WarmfleetError) -> tuple[StatusCode, str, Trailers]:
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    details = str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    if not isinstance(error, errors.OverloadedError):
        return code, details, ()
    wait_s = error.retry_after_s
    hints = (("retry-after", str(math.ceil(wait_s))), (_PUSHBACK, str(round(wait_s * 1000))))
    return code, details, hints


def from_status(
    code: StatusCode, details: str, trailers: Mapping[str, str | bytes]
) -> errors.WarmfleetError:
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
