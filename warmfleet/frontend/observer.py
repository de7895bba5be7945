"""What metrics and traces hear about requests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from warmfleet.core.arrays import Hashes
from warmfleet.core.ownership import NO_KEY_OWNER, Owner
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Priority, Start
from warmfleet.wire.timeline import Marks

Refusal: TypeAlias = Literal[
    "invalid", "too_large", "unauthenticated", "rate_limited", "overloaded", "draining"
]
Outcome: TypeAlias = Literal["completed", "cancelled", "deadline", "refused", "failed"]


@dataclass(slots=True)  # not frozen, which would triple the cost of making one
class RequestRecord:
    """Describes a submitted request that has ended. It holds no text."""

    request_id: str
    outcome: Outcome  # `refused` when the backend would not take it; `on_refused` hears that too
    priority: Priority
    arrived_s: float  # on `time.monotonic`'s clock
    duration_s: float
    hashes: Hashes  # of the prompt's full blocks; none when prefix caching is off
    hash_with_answer: Callable[[], Hashes]  # computes those of the prompt and its first choice
    num_prompt_tokens: int
    num_generated_tokens: int  # of all choices
    num_choices: int
    report: CacheReport | None  # None if it never started
    has_stopped: bool = False  # its first choice ended its turn, and was not cut short
    has_called: bool = False  # and did so after a tool call
    marks: Marks = field(default_factory=Marks)
    tenant: str = ""
    model: str = ""  # as the request named it
    owner: Owner = NO_KEY_OWNER
    keeps_nothing: bool = False
    traceparent: str | None = None  # as the caller sent it


class Observer(Protocol):
    """Hears about requests, on the event loop. No call may block or raise.

    The reports given to `on_started` and the calls to `on_token` add up to exactly what the
    responses say, along with what requests that ended early would have said.
    """

    def on_refused(self, reason: Refusal, tenant: str | None = None) -> None:
        """Hears that a request was turned away. `tenant` is None if its key was not accepted."""

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        """Hears that a worker has begun a request: once, whatever its `n` and its failovers."""

    def on_first_token(self, ttft_s: float) -> None:
        """Hears the time from a request's arrival to its first token, once for each request."""

    def on_token(self, gap_s: float | None) -> None:
        """Hears every token, with the time since its choice's last, or None for the first."""

    def on_finished(self, record: RequestRecord) -> None:
        """Hears the end of each request that reached the backend."""


class EndObserver(Observer):
    """Is the base of an observer that needs only the ends of requests."""

    def on_refused(self, reason: Refusal, tenant: str | None = None) -> None:
        pass

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        pass

    def on_first_token(self, ttft_s: float) -> None:
        pass

    def on_token(self, gap_s: float | None) -> None:
        pass
