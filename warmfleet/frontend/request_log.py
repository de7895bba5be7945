"""Tells the observers and the log of a request that was refused, and logs one that has ended."""

import logging
from collections.abc import Sequence

from warmfleet.core import errors
from warmfleet.core.tenants import tenant_label
from warmfleet.frontend.observer import Observer, Refusal, RequestRecord
from warmfleet.frontend.prepare import is_request_id

_log = logging.getLogger("warmfleet.frontend.frontend")  # the name by which programs filter it

_REFUSALS: dict[type[errors.WarmfleetError], Refusal] = {  # subclasses first
    errors.TooLargeError: "too_large",
    errors.InvalidRequestError: "invalid",
    errors.AuthenticationError: "unauthenticated",
    errors.RateLimitedError: "rate_limited",
    errors.OverloadedError: "overloaded",
    errors.UnavailableError: "draining",
}


class NotingRefusals:
    """Counts and logs a request that an error in the `with` block keeps from going further.

    Every request passes through several of these, and a generator would cost five times as much.
    """

    __slots__ = ("_observers", "_request_id", "_tenant")

    def __init__(
        self, observers: Sequence[Observer], request_id: str | None, tenant: str | None
    ) -> None:
        self._observers = observers
        self._request_id = request_id
        self._tenant = tenant

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        reason = next((name for each, name in _REFUSALS.items() if isinstance(error, each)), None)
        if reason is None:
            return
        for observer in self._observers:
            observer.on_refused(reason, self._tenant)
        facts = {
            "request_id": self._request_id if is_request_id(self._request_id) else None,
            "tenant": None if self._tenant is None else tenant_label(self._tenant),
            "reason": reason,
        }
        # Refusals for overload come in floods, which would drown the log.
        level = logging.DEBUG if isinstance(error, errors.OverloadedError) else logging.INFO
        _log.log(level, "Request refused.", extra=facts)


def log_end(record: RequestRecord, model: str, worker: int | None) -> None:
    """Writes a request's line in the log. It has no text of the request."""
    if not _log.isEnabledFor(logging.INFO):
        return
    report = record.report
    facts = {
        "request_id": record.request_id,
        "tenant": tenant_label(record.tenant),
        "model": model,
        "worker": worker,
        "outcome": record.outcome,
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": 0 if report is None else report.num_cached_tokens,
        "generated_tokens": record.num_generated_tokens,
        "cache_report": None if report is None else report.as_dict(),
        "duration_s": round(record.duration_s, 4),
        **record.marks.log_fields(),
    }
    _log.info("Request ended.", extra=facts)
