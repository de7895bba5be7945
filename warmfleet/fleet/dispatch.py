"""Sends each request to a worker, and on to another after a loss or a prefill. It does no I/O."""

import dataclasses
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from warmfleet.core.errors import (
    GenerationError,
    UnavailableError,
    WarmfleetError,
)
from warmfleet.wire.backend import Sink
from warmfleet.wire.delivery import Delivery, deliver, error_of
from warmfleet.wire.generation import (
    Choice,
    End,
    EndReason,
    Failure,
    RequestKey,
    StepOutput,
    Submission,
)
from warmfleet.wire.placement import (
    CacheHint,
    Member,
    Placement,
    PlaceRequest,
    PullSource,
    WorkerSlot,
)

# One request's progress across attempts: what it has been sent, and whether to try again.

# A request that loses its worker this often with no token in between may be the cause. Such
# suspects run one at a time, so that the one at fault fails alone.
STRIKES_TO_SUSPECT = 2
MAX_STRIKES = 4
MAX_ATTEMPTS = 64


class Route(Delivery):
    def __init__(
        self, submission: Submission, sink: Sink, on_cancel: Callable[["Route", int | None], None]
    ) -> None:
        super().__init__(submission, sink, on_cancel)
        self.request_id = submission.request_id
        self.attempt = 0
        self.failed_on: WorkerSlot | None = None  # avoided, if there is another
        self.is_prefill_only = False  # Its present worker gives it one token.
        self.prefilled_on: Member | None = None  # from that token until it is sent on
        self._submission = submission

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_TO_SUSPECT

    def renew_key(self) -> None:
        """So that nothing said about an earlier try is taken for the next."""
        self.key = RequestKey(secrets.randbits(63))

    def note_loss(self) -> bool:
        """Returns whether the request may be tried again."""
        self.strikes += 1
        self.attempt += 1
        return self.strikes < MAX_STRIKES and self.attempt < MAX_ATTEMPTS

    def is_final(self, end: End) -> bool:
        if not self.is_prefill_only or end.reason is EndReason.STOP:
            return True
        return len(self.generated[end.choice]) >= self._submission.sampling.max_tokens

    def blind_hint(self, member: Member) -> CacheHint:
        """All that is known of the cache without a controller."""
        if self.prefilled_on is None or self.prefilled_on == member:
            return CacheHint()
        return CacheHint(source=PullSource(self.prefilled_on.address, len(self._submission.hashes)))

    def question(self, excluded: tuple[WorkerSlot, ...]) -> PlaceRequest:
        submission = self._submission
        done = min(map(len, self.generated.values()))
        bypasses = submission.sampling.prompt_logprobs is not None and not self.started
        return PlaceRequest(
            key=self.key,
            hashes=submission.hashes[:0] if bypasses else submission.hashes,
            num_tokens=len(submission.prompt) + done,
            max_tokens=submission.sampling.max_tokens - done,
            num_choices=len(self.generated),
            excluded=excluded,
            adapter=submission.adapter,
            prefilled_on=self.prefilled_on.worker_id if self.prefilled_on else None,
        )

    def submission(self, hint: CacheHint) -> Submission:
        sampling = self._submission.sampling
        if self.started:
            sampling = dataclasses.replace(sampling, prompt_logprobs=None)
        if self.is_prefill_only:
            one_more = max(map(len, self.generated.values())) + 1
            sampling = dataclasses.replace(sampling, max_tokens=min(one_more, sampling.max_tokens))
        return dataclasses.replace(
            self._submission,
            key=self.key,
            sampling=sampling,
            choices=tuple(Choice(i, tuple(tokens)) for i, tokens in self.generated.items()),
            attempt=self.attempt,
            hint=hint,
        )


# Sends each request to a worker, and on to another after a loss or a prefill. It does no I/O.

_log = logging.getLogger(__name__)


class Worker(Protocol):
    member: Member
    up: bool
    draining: bool

    def submit(self, submission: Submission) -> None: ...

    def cancel(self, key: int, choice: int | None) -> None: ...


class Controller(Protocol):
    up: bool

    def ask(self, request: PlaceRequest) -> None: ...

    def release(self, key: int) -> None: ...


class Dispatcher:
    """A live route is in exactly one of `_asking`, `_running`, `_parked` and `_suspects`."""

    def __init__(
        self, controller: Controller, clock: Callable[[], float], num_prefill_workers: int = 0
    ) -> None:
        self.controller = controller
        self.workers: dict[Member, Worker] = {}  # Call `on_workers_changed` after a change.
        self.on_failover: Callable[[], None] = lambda: None
        self.on_placed: Callable[[float], None] = lambda seconds: None
        self._clock = clock
        self._num_prefill_workers = num_prefill_workers
        self._usable: list[Worker] = []
        self._unusable: tuple[WorkerSlot, ...] = ()
        self._asking: dict[int, tuple[Route, float]] = {}
        self._running: dict[int, Route] = {}
        self._worker_of: dict[int, Worker] = {}  # each running route
        self._parked: dict[int, tuple[Route, float]] = {}  # no worker is up
        self._suspects: dict[int, Route] = {}
        self._on_trial: Route | None = None
        self._load: Counter[Member] = Counter()

    def usable_workers(self) -> list[Worker]:
        return self._usable

    def submit(self, submission: Submission, sink: Sink) -> Route:
        route = Route(submission, sink, self._cancel)
        self._place(route)
        return route

    def on_answer(self, key: int, placement: Placement | None) -> None:
        route, asked_at = self._asking.pop(key, (None, 0.0))
        worker = self.workers.get(placement.member) if placement else None
        if route and placement and worker and worker.up:
            self.on_placed(self._clock() - asked_at)
            self._send(route, worker, placement.hint, placement.is_prefill_only)
            return
        if placement:
            self.controller.release(key)
        if route:
            self._place_blindly(route)

    def on_controller_lost(self) -> None:
        asking, self._asking = self._asking, {}
        for route, _ in asking.values():
            self._place_blindly(route)

    def on_workers_changed(self) -> None:
        self._usable = [each for each in self.workers.values() if each.up and not each.draining]
        usable = {worker.member.worker_id for worker in self._usable}
        self._unusable = tuple({member.worker_id for member in self.workers} - usable)
        if usable:
            parked, self._parked = self._parked, {}
            for route, _ in parked.values():
                self._place(route)

    def on_worker_lost(self, worker: Worker) -> None:
        self.on_workers_changed()
        for route in [r for key, r in self._running.items() if self._worker_of[key] is worker]:
            self._retry(route, "its worker was lost")
        self._try_next_suspect()

    def on_step(self, output: StepOutput) -> None:
        deliver(output, self._running.get, lambda key: self._forget(self._running[key]))
        for failure in output.failures:
            self._on_failure(failure)
        for end in output.ends:
            if (route := self._running.get(end.key)) and end.choice in route.generated:
                self._hand_on(route)
        self._try_next_suspect()

    def expire(self, timeout_s: float) -> None:
        """Fails what has waited too long for any worker to be up."""
        parked_before = self._clock() - timeout_s
        for route, since in list(self._parked.values()):
            if since < parked_before:
                self._fail(route, UnavailableError(f"No worker has been up for {timeout_s:g} s."))
        self._try_next_suspect()

    def fail_all(self, error: WarmfleetError) -> None:
        dated = [route for route, _ in (*self._asking.values(), *self._parked.values())]
        for route in (*self._suspects.values(), *self._running.values(), *dated):
            self._fail(route, error)

    def _place(self, route: Route) -> None:
        if not (self._usable and self.controller.up):
            self._place_blindly(route)
            return
        excluded, avoided = self._unusable, route.failed_on
        if avoided is not None and any(each.member.worker_id != avoided for each in self._usable):
            excluded += (avoided,)
        self._asking[route.key] = route, self._clock()
        self.controller.ask(route.question(excluded))

    def _place_blindly(self, route: Route) -> None:
        """From the last known membership, by this gateway's own count of requests."""
        route.renew_key()
        if self._usable:
            worker = min(self._usable, key=self._blind_cost)
            self._send(route, worker, route.blind_hint(worker.member))
        else:
            self._parked[route.key] = route, self._clock()

    def _blind_cost(self, worker: Worker) -> tuple[bool, int]:
        return worker.member.worker_id < self._num_prefill_workers, self._load[worker.member]

    def _send(
        self, route: Route, worker: Worker, hint: CacheHint, is_prefill_only: bool = False
    ) -> None:
        self._running[route.key], self._worker_of[route.key] = route, worker
        self._load[worker.member] += 1
        route.worker = worker.member.worker_id
        route.is_prefill_only, route.prefilled_on = is_prefill_only, None
        worker.submit(route.submission(hint))

    def _hand_on(self, route: Route) -> None:
        """A failover that was planned: it is no attempt, and its prefix is there to be pulled."""
        worker = self._worker_of[route.key]
        if len(route.generated) > 1:  # Some choices may not have had their turn.
            worker.cancel(route.key, None)
        self._forget(route)
        route.prefilled_on = worker.member
        route.renew_key()
        self._place(route)

    def _cancel(self, route: Route, choice: int | None) -> None:
        if worker := self._worker_of.get(route.key):
            worker.cancel(route.key, choice)
        if choice is None:
            self._forget(route)
            self._try_next_suspect()

    def _forget(self, route: Route) -> None:
        if worker := self._worker_of.pop(route.key, None):
            self._load[worker.member] -= 1
            if not self._load[worker.member]:
                del self._load[worker.member]
        for waiting in (self._asking, self._running, self._parked, self._suspects):
            waiting.pop(route.key, None)

    def _on_failure(self, failure: Failure) -> None:
        if route := self._running.get(failure.key):
            if failure.invalid_field is None:
                route.failed_on = self._worker_of[route.key].member.worker_id
                self._retry(route, failure.message.rstrip("."))
            else:
                self._fail(route, error_of(failure))

    def _retry(self, route: Route, cause: str) -> None:
        if not route.generated:  # A sink has cancelled it meanwhile.
            return
        self._forget(route)
        if route is self._on_trial:
            self._on_trial = None
        if route.note_loss():
            self.on_failover()
            facts = {"request_id": route.request_id, "attempt": route.attempt, "cause": cause}
            _log.info("Moving a request to another worker.", extra=facts)
            route.renew_key()
            if route.is_suspect:
                self._suspects[route.key] = route
            else:
                self._place(route)
        else:
            message = f"The request was given up after {route.attempt} attempts: {cause}."
            self._fail(route, GenerationError(message))

    def _try_next_suspect(self) -> None:
        if (route := self._on_trial) and route.generated and route.is_suspect:
            return
        self._on_trial = None
        if self._suspects:
            self._on_trial = self._suspects.pop(next(iter(self._suspects)))
            self._place(self._on_trial)

    def _fail(self, route: Route, error: WarmfleetError) -> None:
        self._forget(route)
        route.fail(error)
