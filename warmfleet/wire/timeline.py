"""Where a request's time went, and what a fleet's recent requests add up to. None of it has text.

A gateway notes a few moments of each request in `Marks`, which costs next to nothing. Only whoever
wants to read a timeline turns them into `Phase`s.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.ownership import Owner
from warmfleet.wire.advice import MissCause
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import Attempt

MAX_TIMELINES = 10_000  # that a fleet keeps
MAX_LISTED_TIMELINES = 1000  # in one answer
DEFAULT_LISTED_TIMELINES = 20
OTHER_TENANTS = "(other)"  # stands for the tenants that a table has no room for
# The spans of time, in seconds, over which a fleet sums its requests, and the step of each.
WINDOW_STEPS_S = {300: 5, 3600: 60, 86400: 1200}

_TIERS = ("host", "peer", "disk")
_MIN_WAIT_S = 0.001  # A shorter pause between two phases is counted with the second.


@dataclass(slots=True)
class Phase:
    """Is one stretch of a request's time. docs/monitoring.md explains the names."""

    name: str
    start_s: float  # since the request arrived
    duration_s: float
    worker: int | None = None
    detail: str = ""  # the reason for a placement, or the cause of a failover


@dataclass(slots=True)
class Marks:
    """Holds the moments of one request, on its gateway's `time.monotonic`."""

    arrived_s: float = 0.0
    tokenizing_s: float = 0.0
    tokenized_s: float = 0.0  # and hashed
    started_s: float | None = None  # when a worker's `Start` came
    first_token_s: float | None = None
    ended_s: float = 0.0
    # These two are durations, as the `Start` gave them.
    queued_s: float = 0.0
    fetch_s: Mapping[str, float] = field(default_factory=dict)
    attempts: Sequence[Attempt] = ()  # none outside a fleet
    num_preemptions: int = 0

    @property
    def num_failovers(self) -> int:
        """Counts the attempts that were lost."""
        return sum(attempt.lost_s is not None for attempt in self.attempts)

    @property
    def ttft_s(self) -> float | None:
        """Returns the time from its arrival to its first token, if it had one."""
        return None if self.first_token_s is None else self.first_token_s - self.arrived_s

    def phases(self) -> list[Phase]:
        """Cuts the request's time into phases, which follow each other with no gap."""
        return _PhaseCutter(self).cut()

    def log_fields(self) -> dict[str, object]:
        """Returns what the request's line in the log says of its timeline."""
        seconds: dict[str, float] = {}
        for phase in self.phases():
            seconds[phase.name] = round(seconds.get(phase.name, 0.0) + phase.duration_s, 4)
        return {
            "timeline": seconds,
            "placement": self.attempts[-1].reason.name.lower() if self.attempts else None,
            "preemptions": self.num_preemptions,
            "failovers": self.num_failovers,
        }


class _PhaseCutter:
    """Walks through a request's marks in order, and ends a phase at each."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._phases: list[Phase] = []
        self._at_s = marks.arrived_s
        self._worker: int | None = None
        self._has_started = False

    def cut(self) -> list[Phase]:
        """Returns all the phases."""
        marks = self._marks
        self._add("gateway_queue", marks.tokenizing_s)
        self._add("tokenize", marks.tokenized_s)
        for number, attempt in enumerate(marks.attempts, start=1):
            is_last = number == len(marks.attempts)
            self._add_attempt(attempt, marks.ended_s if is_last else marks.attempts[number].asked_s)
        if not marks.attempts:
            self._add_work(marks.ended_s)
        if self._at_s < marks.ended_s:
            self._add("waiting", marks.ended_s, "it ended before a worker had run its prompt")
        return self._phases

    def _add_attempt(self, attempt: Attempt, end_s: float) -> None:
        """Adds the phases of one attempt. The next one, or the request's end, is at `end_s`."""
        if attempt.asked_s - self._at_s >= _MIN_WAIT_S:
            self._add("gateway_queue", attempt.asked_s)
        self._worker = attempt.worker_id
        self._add("placement", attempt.sent_s, attempt.reason.description)
        if attempt.lost_s is None:
            self._add_work(end_s)
        else:
            self._add_work(attempt.lost_s)
            self._add("failover", end_s, attempt.cause)

    def _add_work(self, end_s: float) -> None:
        """Adds what a worker did until `end_s`. Nothing is known of one that sent no `Start`."""
        marks = self._marks
        if marks.started_s is None or marks.started_s > end_s:
            return
        if not self._has_started:
            self._has_started = True
            self._add_waits(marks.started_s)
        first_token_s = math.inf if marks.first_token_s is None else marks.first_token_s
        if self._at_s <= first_token_s:
            self._add("prefill", min(first_token_s, end_s))
        if first_token_s <= end_s:
            self._add("decode", end_s)

    def _add_waits(self, started_s: float) -> None:
        """Adds the worker's queue and its fetches. A worker reports their lengths, not times."""
        fetch_s = self._marks.fetch_s
        self._add("worker_queue", min(self._at_s + self._marks.queued_s, started_s))
        for tier in _TIERS:
            if tier in fetch_s:
                self._add(f"fetch_{tier}", min(self._at_s + fetch_s[tier], started_s))

    def _add(self, name: str, end_s: float, detail: str = "") -> None:
        """Adds a phase that starts where the last one ended."""
        end_s = max(end_s, self._at_s)
        start_s = self._at_s - self._marks.arrived_s
        self._phases.append(Phase(name, start_s, end_s - self._at_s, self._worker, detail))
        self._at_s = end_s


@dataclass(frozen=True, slots=True)
class Timeline:
    """Describes a request that has ended, and where its time went."""

    request_id: str
    model: str
    tenant: str  # as logs and metrics name it; empty without keys
    outcome: str  # completed, cancelled, deadline, refused or failed
    arrived_unix_s: float
    duration_s: float
    ttft_s: float | None
    prompt_tokens: int
    generated_tokens: int
    cache_report: CacheReport | None  # None if no worker ran its prompt
    worker: int | None  # the last that it was sent to
    num_preemptions: int
    num_failovers: int
    trace_id: str  # of its OpenTelemetry spans, or else of its caller's `traceparent`
    phases: tuple[Phase, ...]


@dataclass(slots=True)
class EndedRequest:
    """Is what a gateway tells the fleet's store about a request."""

    request_id: str
    model: str
    tenant: str
    owner: Owner
    outcome: str
    arrived_unix_s: float
    prompt_tokens: int
    generated_tokens: int
    cache_report: CacheReport | None
    marks: Marks
    trace_id: str = ""
    prefix_path: bytes = b""  # see `controller/store/timeline_prefixes.py`
    keeps_nothing: bool = False  # It counts in the sums, but gets no row.

    def timeline(self) -> Timeline:
        """Returns the request as a reader sees it."""
        marks = self.marks
        return Timeline(
            request_id=self.request_id,
            model=self.model,
            tenant=self.tenant,
            outcome=self.outcome,
            arrived_unix_s=self.arrived_unix_s,
            duration_s=marks.ended_s - marks.arrived_s,
            ttft_s=marks.ttft_s,
            prompt_tokens=self.prompt_tokens,
            generated_tokens=self.generated_tokens,
            cache_report=self.cache_report,
            worker=marks.attempts[-1].worker_id if marks.attempts else None,
            num_preemptions=marks.num_preemptions,
            num_failovers=marks.num_failovers,
            trace_id=self.trace_id,
            phases=tuple(marks.phases()),
        )


@dataclass(frozen=True, slots=True)
class RequestQuery:
    """Picks recent requests: the newest first, or those that waited longest for a first token."""

    request_id: str = ""  # or a trace's id; empty for any
    tenant: str | None = None
    limit: int = 0  # 0 for the default
    slowest: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.limit <= MAX_LISTED_TIMELINES:
            raise InvalidRequestError("limit", f"must be from 1 to {MAX_LISTED_TIMELINES}.")

    @property
    def max_results(self) -> int:
        """Returns `limit`, or its default."""
        return self.limit or DEFAULT_LISTED_TIMELINES

    def rank(self, arrived_unix_s: float, ttft_s: float | None, duration_s: float) -> float:
        """Returns the number by which requests are listed, the highest first."""
        if not self.slowest:
            return arrived_unix_s
        return duration_s if ttft_s is None else ttft_s

    def select(self, found: Iterable[Timeline]) -> tuple[Timeline, ...]:
        """Joins the answers that several fleets gave to this query."""
        ranked = sorted(
            found,
            key=lambda each: self.rank(each.arrived_unix_s, each.ttft_s, each.duration_s),
            reverse=True,
        )
        return tuple(ranked[: self.max_results])


@dataclass(frozen=True, slots=True)
class Traffic:
    """Sums some requests: those of a period, or those of a tenant."""

    requests: int  # that were admitted and have ended
    failed: int  # of those, the ones that failed or passed their deadline
    overloaded: int  # turned away by a full queue
    rate_limited: int  # turned away by their tenant's rate
    generated_tokens: int
    prompt_tokens: CacheReport


@dataclass(frozen=True, slots=True)
class TenantTraffic:
    """Sums one tenant's requests."""

    tenant: str
    tenant_number: int | None  # by which workers know it; None for `OTHER_TENANTS`
    traffic: Traffic
    median_ttft_s: float | None = None


@dataclass(frozen=True, slots=True)
class SharedPrefix:
    """Is a node in the tree of prefixes that recent prompts have in common."""

    level: int  # 0 for a root. A node's parent is the nearest one before it with a lower level.
    tenant: str
    num_tokens: int  # from the prompt's start; the true length is up to a tenth more
    num_requests: int
    hit_rate: float  # of the tokens that it adds to its parent


@dataclass(frozen=True, slots=True)
class Activity:
    """Sums up the requests that a fleet has ended within a window of time."""

    start_unix_s: float
    step_s: float
    periods: tuple[Traffic, ...]  # one for each step; the last is still going on
    tenants: tuple[TenantTraffic, ...]  # the busiest first
    lost_tokens: Mapping[str, int]  # to changes in prompts, by `loss_key`
    # These come from the window's latest requests.
    prefixes: tuple[SharedPrefix, ...] = ()  # in depth-first order
    median_ttft_s: float | None = None
    p90_ttft_s: float | None = None


def loss_key(cause: MissCause) -> str:
    """Returns the key under which `Activity.lost_tokens` counts a cause."""
    return f"{cause.cause} {cause.part}"
