"""Runs simulated workers under the real controller, in place of a gateway and a supervisor."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

from warmfleet.controller.leaving import HandoverPlanner, rank_leavers
from warmfleet.controller.scaling import Reading, SizeLimits, read_load
from warmfleet.controller.state import ControllerState
from warmfleet.core.options import FAREWELL_S, MAX_WORKERS
from warmfleet.simulator.cache import SimulatedDisk
from warmfleet.simulator.sizing import Machine
from warmfleet.simulator.streams import Clock
from warmfleet.simulator.trace import TraceRequest
from warmfleet.simulator.worker import SimulatedRequest, SimulatedWorker
from warmfleet.wire.placement import Member, Placement, PlaceRequest, WorkerId
from warmfleet.wire.reports import report_interval_s


@dataclass(slots=True)
class Tenure:
    """Records the time that a worker is paid for: from being asked for until it has handed over."""

    asked_s: float
    left_s: float = math.inf
    computed_tokens: int = 0


class SimulatedFleet:
    """Places requests on simulated workers, passes their reports on, and adds and removes them.

    Every decision is the real controller's. A worker's id is also its address, and the lowest
    free id goes to each new worker.
    """

    def __init__(
        self,
        state: ControllerState,
        limits: SizeLimits,
        machine: Machine,
        clock: Clock,
        disk: SimulatedDisk | None,
        startup_s: float,
    ) -> None:
        self.size = limits.first
        self.largest = limits.first
        self.tenures: list[Tenure] = []  # of every worker that was ever asked for
        self.gaps: dict[float, float] = defaultdict(float)  # of all workers, after `close`
        self.num_split = 0  # requests that went on from a prefill worker to another
        self._state = state
        self._limits = limits
        self._machine = machine
        self._clock = clock
        self._disk = disk
        self._startup_s = startup_s
        self._current: dict[int, Tenure] = {}  # by worker id: starting, serving or leaving
        self._workers: dict[int, SimulatedWorker] = {}  # those that have started
        self._keys = itertools.count()
        self._reported_s = -math.inf
        for worker_id in range(self.size):
            self._start(worker_id, self._ask(worker_id))

    def submit(self, request: TraceRequest) -> SimulatedRequest:
        """Sends a request to the worker that the controller picks, and returns its record."""
        job, placement = self._place(request)
        if placement.is_prefill_only:
            job.on_prefilled = partial(self._resume, request, placement.member.worker_id)
            self.num_split += 1
        self._send(job, placement)
        return job

    def read(self) -> Reading:
        """Returns the fleet's load, as the autoscaler reads it."""
        self._report()
        return read_load(self._state)

    def scale(self, size: int) -> None:
        """Asks for workers, or tells some to leave, until `size` of them will stay."""
        self.size = size
        self.largest = max(size, self.largest)
        free = (worker_id for worker_id in range(MAX_WORKERS) if worker_id not in self._current)
        num_missing = max(0, size - len(self._current))
        for worker_id in list(itertools.islice(free, num_missing)):
            tenure = self._ask(worker_id)
            self._clock.after(self._startup_s, partial(self._start, worker_id, tenure))

        leaving = {worker_id for worker_id, worker in self._workers.items() if worker.is_draining}
        staying = self._current.keys() - leaving
        leavers = self._limits.order_leavers(staying, self._workers, rank_leavers(self._state))
        for worker_id in leavers[: max(0, len(staying) - size)]:
            if worker := self._workers.get(worker_id):
                worker.drain(partial(self._hand_over, worker))
                self._state.apply(worker.report(), self._clock.now_s)
            else:  # It is still starting, and has nothing to hand over.
                self._current.pop(worker_id).left_s = self._clock.now_s

    def close(self) -> None:
        """Runs what is left, and collects the workers' counts."""
        self._clock.run_until(math.inf)
        for worker in self._workers.values():
            self._collect(worker)

    def _place(
        self, request: TraceRequest, prefilled_on: WorkerId | None = None
    ) -> tuple[SimulatedRequest, Placement]:
        """Asks the controller where a request should run."""
        self._report()
        num_tokens = request.num_prompt_tokens
        # A resumed prompt ends with the answer's first token, whose KV no worker has computed.
        num_hashed = num_tokens if prefilled_on is None else num_tokens - 1
        num_blocks = num_hashed // self._machine.block_size
        job = SimulatedRequest(next(self._keys), request, request.hashes[:num_blocks])
        question = PlaceRequest(
            job.key, job.hashes, num_tokens, request.num_output_tokens, prefilled_on=prefilled_on
        )
        placement = self._state.place(question, self._clock.now_s)
        assert placement is not None
        return job, placement

    def _send(self, job: SimulatedRequest, placement: Placement) -> None:
        """Submits a request to its worker, with the peer to pull from if there is one."""
        hint = placement.hint
        job.num_blocks_seen = max(hint.num_blocks_seen, hint.num_blocks_matched)
        pull = None
        if hint.source is not None and self._machine.pulls:
            pull = (self._workers[int(hint.source.address)], hint.source)
        self._workers[placement.member.worker_id].submit(job, pull)

    def _resume(self, request: TraceRequest, prefilled_on: WorkerId) -> None:
        """Moves a request that has its first token from a prefill worker to one that decodes."""
        rest = replace(
            request,
            arrival_s=self._clock.now_s,
            num_prompt_tokens=request.num_prompt_tokens + 1,
            num_output_tokens=request.num_output_tokens - 1,
        )
        job, placement = self._place(rest, prefilled_on)
        job.resumed_from_s = self._clock.now_s
        self._send(job, placement)

    def _report(self) -> None:
        """Gives the controller the workers' news, no more often than real workers would."""
        if self._clock.now_s - self._reported_s >= report_interval_s(len(self._workers)):
            self._reported_s = self._clock.now_s
            for worker in self._workers.values():
                if worker.has_news:
                    self._state.apply(worker.report(), self._clock.now_s)

    def _ask(self, worker_id: int) -> Tenure:
        """Reserves an id for a new worker, and starts paying for it."""
        tenure = Tenure(self._clock.now_s)
        self._current[worker_id] = tenure
        self.tenures.append(tenure)
        return tenure

    def _start(self, worker_id: int, tenure: Tenure) -> None:
        """Lets a worker begin to serve, unless the fleet gave it up while it was starting."""
        if self._current.get(worker_id) is tenure:
            member = Member(WorkerId(worker_id), len(self.tenures), str(worker_id))
            self._workers[worker_id] = SimulatedWorker(
                member, self._machine, self._clock, self._disk
            )

    def _hand_over(self, leaver: SimulatedWorker) -> None:
        """Copies a drained worker's prefixes to its peers, and then removes it.

        The newest prefixes go first, for as long as a real worker would go on.
        """
        self._report()
        receivers = HandoverPlanner(self._state, leaver.member.worker_id)
        block_s = self._machine.block_size / self._machine.pull_tokens_per_s
        seconds = 0.0
        for prefix in leaver.list_served():
            if seconds + len(prefix) * block_s > FAREWELL_S:
                continue
            receiver = receivers.name(prefix)
            if receiver is not None:
                seconds += self._workers[receiver.worker_id].adopt(prefix) * block_s
        self._clock.after(seconds, partial(self._remove, leaver))

    def _remove(self, leaver: SimulatedWorker) -> None:
        self._collect(leaver)
        self._state.disconnect(leaver.member)
        self._current.pop(leaver.member.worker_id).left_s = self._clock.now_s
        del self._workers[leaver.member.worker_id]
        self.scale(self.size)  # A worker with its id may be wanted again by now.

    def _collect(self, worker: SimulatedWorker) -> None:
        """Adds a worker's counts to the fleet's."""
        self._current[worker.member.worker_id].computed_tokens = worker.computed_tokens
        for seconds, num_tokens in worker.gaps.items():
            self.gaps[seconds] += num_tokens
