"""The series of one gateway's own requests. Queries add them up over a fleet's gateways."""

from dataclasses import fields
from typing import get_args

from warmfleet.core.arrays import Hashes
from warmfleet.frontend.observer import Outcome, Refusal, RequestRecord
from warmfleet.messages.cache_report import CacheReport
from warmfleet.messages.generation import Start
from warmfleet.metrics.series import Histogram, Scrape

CACHE_OUTCOMES = tuple(field.name for field in fields(CacheReport))


def _bounds(low_s: float, high_s: float) -> tuple[float, ...]:
    steps = (float(f"{step}e{power}") for power in range(-5, 4) for step in (1, 1.5, 2.5, 4, 6))
    return tuple(step for step in steps if low_s <= step <= high_s)


class RequestMetrics:
    """An `Observer` that counts. For one event loop."""

    def __init__(self) -> None:
        self._prompt_tokens = dict.fromkeys(CACHE_OUTCOMES, 0)
        self._requests = dict.fromkeys(get_args(Outcome), 0)
        self._refusals = dict.fromkeys(get_args(Refusal), 0)
        self._generated_tokens = 0
        self._failovers = 0
        self._saved_s = 0.0
        self._first_token = Histogram(_bounds(0.001, 600))
        self._between_tokens = Histogram(_bounds(0.001, 60))
        self._queued = Histogram(_bounds(0.001, 600))
        self._duration = Histogram(_bounds(0.01, 4000))
        self._placement = Histogram(_bounds(0.0001, 2.5))

    def on_refused(self, reason: Refusal) -> None:
        self._refusals[reason] += 1

    def on_placed(self, seconds: float) -> None:
        self._placement.observe(seconds)

    def on_failover(self) -> None:
        self._failovers += 1

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        for outcome in CACHE_OUTCOMES:
            self._prompt_tokens[outcome] += getattr(start.report, outcome)
        self._queued.observe(start.queued_s)
        self._saved_s += start.saved_s

    def on_first_token(self, ttft_s: float) -> None:
        self._first_token.observe(ttft_s)

    def on_token(self, gap_s: float | None) -> None:
        self._generated_tokens += 1
        if gap_s is not None:
            self._between_tokens.observe(gap_s)

    def on_finished(self, record: RequestRecord) -> None:
        self._requests[record.outcome] += 1
        if record.outcome == "completed":
            self._duration.observe(record.duration_s)

    def add_to(self, scrape: Scrape) -> None:
        for name, label, counts, text in (
            ("prompt_tokens", "outcome", self._prompt_tokens, "Prompt tokens, by cache outcome."),
            ("requests", "outcome", self._requests, "Admitted requests, by how they ended."),
            ("refusals", "reason", self._refusals, "Requests that were turned away."),
        ):
            scrape.counter(name, text, {(key,): count for key, count in counts.items()}, label)
        for name, total, text in (
            ("generated_tokens", self._generated_tokens, "Tokens generated, of all choices."),
            ("failovers", self._failovers, "Times that a request moved to another worker."),
            ("prefill_saved_seconds", self._saved_s, "Estimated prefill time that reuse saved."),
        ):
            scrape.counter(name, text, total)
        for name, histogram, text in (
            ("time_to_first_token", self._first_token, "From arrival to the first token."),
            ("inter_token_latency", self._between_tokens, "Between two tokens of a choice."),
            ("request_queue_time", self._queued, "Time in a worker's queue."),
            ("e2e_request_latency", self._duration, "From arrival to a completed request's end."),
            ("placement", self._placement, "From asking the controller to hearing its choice."),
        ):
            scrape.histogram(f"{name}_seconds", text, histogram)
