"""Sends each request to a worker, and on to another after a loss or a prefill. It does no I/O."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from warmfleet.core.errors import (
    GenerationError,
    UnavailableError,
    WarmfleetError,
)
from warmfleet.fleet.route import Route
from warmfleet.wire.backend import Sink
from warmfleet.wire.delivery import deliver, error_of
from warmfleet.wire.generation import (
    Failure,
    ImageFile,
    StepOutput,
    Submission,
)
from warmfleet.wire.placement import (
    Attempt,
    Member,
    Placement,
    PlacementReason,
    PlaceRequest,
    WorkerId,
)

_WORKER_LOST = "its worker was lost"
_WORKER_FAILED = "its worker failed it"

_log = logging.getLogger(__name__)


class WorkerStream(Protocol):
    """Is a gateway's connection to one worker. Its calls queue a message, and return at once."""

    member: Member
    up: bool
    draining: bool

    def submit(self, submission: Submission) -> None: ...

    def send_image(self, answer: ImageFile) -> None: ...

    def cancel(self, key: int, choice: int | None) -> None: ...


class ControllerStream(Protocol):
    """Is a gateway's connection to the controller. Its calls return at once too."""

    up: bool

    def ask(self, request: PlaceRequest) -> None: ...

    def release(self, key: int) -> None: ...


class Dispatcher:
    """Decides where each of a gateway's requests goes next. Its `on_` methods take events.

    A request that has not ended is in exactly one of four states:

        asking      The controller has been asked where it should run.
        running     A worker has it.
        parked      No worker is up, or too few for any to finish a step.
        suspect     It may be what kills workers, and waits for its turn to run.

    Work of `Priority.IDLE` is of use only on the worker that has its prefix. So it is never parked,
    retried or placed without the controller: its sink gets an error instead.
    """

    def __init__(
        self,
        controller: ControllerStream,
        clock: Callable[[], float],
        num_prefill_workers: int = 0,
        num_needed: int = 0,
    ) -> None:
        """No step ends unless `num_needed` workers are up, as when each holds some experts."""
        self.controller = controller
        self.workers: dict[Member, WorkerStream] = {}  # Call `on_workers_changed` after a change.
        self.on_failover: Callable[[], None] = lambda: None
        self.on_placed: Callable[[float], None] = lambda seconds: None
        self._clock = clock
        self._num_prefill_workers = num_prefill_workers
        self._num_needed = num_needed
        self._short_since_s = clock() if num_needed else None  # while fewer than that are up
        self._usable: list[WorkerStream] = []
        self._unusable: tuple[WorkerId, ...] = ()  # which the controller must not choose
        # Each of these is by the route's key. A float is when the route got there.
        self._asking: dict[int, tuple[Route, float]] = {}
        self._running: dict[int, Route] = {}
        self._worker_of: dict[int, WorkerStream] = {}  # of each running route
        self._parked: dict[int, tuple[Route, float]] = {}
        self._suspects: dict[int, Route] = {}
        self._dropped: dict[int, Route] = {}  # idle work whose sink has yet to be told
        self._on_trial: Route | None = None  # the one suspect that may run
        self._load: Counter[WorkerId] = Counter()  # its running routes, but for idle work

    def usable_workers(self) -> list[WorkerStream]:
        """Returns the workers that are up and not draining, or none while too few are up."""
        return self._usable

    def submit(self, submission: Submission, sink: Sink) -> Route:
        """Starts a request, and returns its ticket."""
        route = Route(submission, sink, self._cancel)
        self._place(route)
        return route

    def on_answer(self, key: int, placement: Placement | None) -> None:
        """Sends a request to the worker that the controller has chosen for it."""
        route, asked_at = self._asking.pop(key, (None, 0.0))
        worker = self.workers.get(placement.member) if placement else None
        if route and placement and worker and worker.up:
            self._send(route, worker, placement, asked_at)
            if not route.is_idle:
                self.on_placed(route.attempts[-1].sent_s - asked_at)
            return
        # The request was cancelled meanwhile, or this gateway cannot reach the chosen worker.
        if placement:
            self.controller.release(key)
        if route:
            self._place_blindly(route)
            self._fail_dropped()

    def on_controller_lost(self) -> None:
        """Places the requests whose questions will never be answered."""
        asking = self._asking
        self._asking = {}
        for route, _ in asking.values():
            self._place_blindly(route)
        self._fail_dropped()

    def on_workers_changed(self) -> None:
        """Notes which workers are usable, and places the requests that waited for one."""
        up = [each for each in self.workers.values() if each.up]
        if len({each.member.worker_id for each in up}) >= self._num_needed:
            self._short_since_s = None
            self._usable = [each for each in up if not each.draining]
        else:
            self._usable = []
            if self._short_since_s is None:
                self._short_since_s = self._clock()
        usable = {worker.member.worker_id for worker in self._usable}
        self._unusable = tuple({member.worker_id for member in self.workers} - usable)
        if usable:
            parked = self._parked
            self._parked = {}
            for route, _ in parked.values():
                self._place(route)

    def on_worker_lost(self, worker: WorkerStream) -> None:
        """Moves a lost worker's requests to others."""
        self.on_workers_changed()
        lost = [route for key, route in self._running.items() if self._worker_of[key] is worker]
        for route in lost:
            self._retry(route, _WORKER_LOST, _WORKER_LOST)
        self._try_next_suspect()

    def on_step(self, output: StepOutput) -> None:
        """Delivers a worker's tokens, and moves on the requests that it could not finish."""
        deliver(output, self._running.get, self._forget_key)
        for failure in output.failures:
            self._on_failure(failure)
        for wanted in output.wanted_images:
            if route := self._running.get(wanted.key):
                self._worker_of[route.key].send_image(route.image_file(wanted.index))
        # A choice that has ended and that `deliver` has left open was on a prefill worker.
        for end in output.ends:
            route = self._running.get(end.key)
            if route and end.choice in route.generated:
                self._move_to_decode(route)
        if self._on_trial or self._suspects:
            self._try_next_suspect()

    def expire(self, timeout_s: float) -> None:
        """Fails what has waited too long for enough workers to be up."""
        too_early_s = self._clock() - timeout_s
        expired = [route for route, since in self._parked.values() if since < too_early_s]
        problem = f"No worker has been up for {timeout_s:g} s."
        if self._short_since_s is not None and self._short_since_s < too_early_s:
            problem = f"A worker that holds experts has been down for {timeout_s:g} s."
            for route in list(self._running.values()):  # Their steps wait for it.
                if route.attempts[-1].sent_s < too_early_s:
                    self._worker_of[route.key].cancel(route.key, None)
                    expired.append(route)
        for route in expired:
            self._fail(route, UnavailableError(problem))
        self._fail_dropped()
        self._try_next_suspect()

    def fail_all(self, error: WarmfleetError) -> None:
        """Ends every request with an error."""
        waiting = [route for route, _ in (*self._asking.values(), *self._parked.values())]
        for route in (*self._suspects.values(), *self._running.values(), *waiting):
            self._fail(route, error)
        self._fail_dropped()

    def _place(self, route: Route) -> None:
        """Asks the controller where a request should run, or decides without it."""
        if not (self._usable and self.controller.up):
            self._place_blindly(route)
            return
        excluded = self._unusable
        avoided = route.failed_on
        if avoided is not None and any(each.member.worker_id != avoided for each in self._usable):
            excluded += (avoided,)
        self._asking[route.key] = route, self._clock()
        self.controller.ask(route.question(excluded))

    def _place_blindly(self, route: Route) -> None:
        """Chooses a worker without the controller, or parks the request if none is up."""
        route.renew_key()  # The controller may yet answer under the old key.
        if route.is_idle:  # This may be inside `submit`, where no sink may be called.
            self._dropped[route.key] = route
        elif self._usable:
            worker = min(self._usable, key=self._blind_cost)
            hint = route.blind_hint(worker.member)
            placement = Placement(worker.member, hint, reason=PlacementReason.BLIND)
            self._send(route, worker, placement, self._clock())
        else:
            self._parked[route.key] = route, self._clock()

    def _blind_cost(self, worker: WorkerStream) -> tuple[bool, int]:
        """Prefers decode workers, and then the one with the fewest of this gateway's requests."""
        worker_id = worker.member.worker_id
        return worker_id < self._num_prefill_workers, self._load[worker_id]

    def _send(
        self, route: Route, worker: WorkerStream, placement: Placement, asked_s: float
    ) -> None:
        self._running[route.key] = route
        self._worker_of[route.key] = worker
        worker_id = worker.member.worker_id
        if not route.is_idle:
            self._load[worker_id] += 1
        route.worker = worker_id
        route.attempts.append(Attempt(worker_id, placement.reason, asked_s, self._clock()))
        route.is_prefill_only = placement.is_prefill_only
        route.prefilled_on = None
        worker.submit(route.submission(placement.hint))

    def _move_to_decode(self, route: Route) -> None:
        """Places a request again after its prefill worker's token. That counts as no attempt."""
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

    def _forget_key(self, key: int) -> None:
        self._forget(self._running[key])

    def _forget(self, route: Route) -> None:
        """Takes a request out of whichever state it is in."""
        worker = self._worker_of.pop(route.key, None)
        if worker is None:
            for waiting in (self._asking, self._parked, self._suspects, self._dropped):
                waiting.pop(route.key, None)
            return
        del self._running[route.key]
        if not route.is_idle:
            self._load[worker.member.worker_id] -= 1

    def _on_failure(self, failure: Failure) -> None:
        """Retries a request that a worker has failed, unless the request itself is invalid."""
        route = self._running.get(failure.key)
        if route is None:
            return
        if failure.invalid_field is None:
            route.failed_on = self._worker_of[route.key].member.worker_id
            self._retry(route, _WORKER_FAILED, failure.message.rstrip("."))
        else:
            self._fail(route, error_of(failure))

    def _retry(self, route: Route, summary: str, cause: str) -> None:
        """Tries a request again on another worker, or gives it up.

        `summary` goes into its timeline. `cause` may be a worker's own message, so it does not.
        """
        if not route.generated:  # A sink has cancelled it meanwhile.
            return
        self._forget(route)
        route.attempts[-1].lost_s = self._clock()
        route.attempts[-1].cause = summary
        if route.is_idle:
            route.fail(GenerationError(f"The idle work was given up: {cause}."))
            return
        if route is self._on_trial:
            self._on_trial = None
        if not route.note_loss():
            message = f"The request was given up after {route.attempt} attempts: {cause}."
            self._fail(route, GenerationError(message))
            return
        self.on_failover()
        facts = {"request_id": route.request_id, "attempt": route.attempt, "cause": cause}
        _log.info("Moving a request to another worker.", extra=facts)
        route.renew_key()
        if route.is_suspect:
            self._suspects[route.key] = route
        else:
            self._place(route)

    def _try_next_suspect(self) -> None:
        """Lets the next suspect run, once the one before has had a token or has ended."""
        current = self._on_trial
        if current and current.generated and current.is_suspect:
            return
        self._on_trial = None
        if self._suspects:
            self._on_trial = self._suspects.pop(next(iter(self._suspects)))
            self._place(self._on_trial)

    def _fail_dropped(self) -> None:
        for route in list(self._dropped.values()):
            self._fail(route, UnavailableError("No worker with its prefix can take idle work."))

    def _fail(self, route: Route, error: WarmfleetError) -> None:
        self._forget(route)
        route.fail(error)
