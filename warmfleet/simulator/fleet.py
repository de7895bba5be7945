"""Simulated workers under the real controller: what a gateway and a supervisor do for them."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

from warmfleet.controller.leaving import Heirs, rank_leavers
from warmfleet.controller.scaling import Reading, SizeLimits, read_load
from warmfleet.controller.state import ControllerState
from warmfleet.core.options import FAREWELL_S, MAX_WORKERS
from warmfleet.simulator.streams import Clock
from warmfleet.simulator.tiers import SimulatedDisk
from warmfleet.simulator.trace import TraceRequest
from warmfleet.simulator.worker import Machine, SimulatedRequest, SimulatedWorker
from warmfleet.wire.placement import Member, Placement, PlaceRequest, WorkerSlot
from warmfleet.wire.reports import report_interval_s

SLOWEST_PULL = 1e-9  # tokens a second: no placement will choose it


@dataclass(slots=True)
class Tenure:
    """A worker is paid for from when it is asked for until it has handed over."""

    asked_s: float
    left_s: float = math.inf
    computed_tokens: int = 0


class SimulatedFleet:
    def __init__(
        self,
        state: ControllerState,
        limits: SizeLimits,
        machine: Machine,
        clock: Clock,
        disk: SimulatedDisk | None,
        startup_s: float,
    ) -> None:
        self.size = self.largest = limits.first
        self.tenures: list[Tenure] = []
        self.gaps: dict[float, float] = defaultdict(float)  # of all workers, after `close`
        self.num_split = 0
        self._state, self._limits, self._machine = state, limits, machine
        self._clock, self._disk, self._startup_s = clock, disk, startup_s
        self._slots: dict[int, Tenure] = {}
        self._workers: dict[int, SimulatedWorker] = {}  # those that have started
        self._keys = itertools.count()
        self._reported_s = -math.inf
        for slot in range(self.size):
            self._start(slot, self._ask(slot))

    def submit(self, request: TraceRequest) -> SimulatedRequest:
        job, placement = self._place(request)
        if placement.is_prefill_only:
            job.on_prefilled = partial(self._resume, request, placement.member.slot)
            self.num_split += 1
        self._send(job, placement)
        return job

    def read(self) -> Reading:
        self._report()
        return read_load(self._state)

    def scale(self, size: int) -> None:
        self.size, self.largest = size, max(size, self.largest)
        free = (slot for slot in range(MAX_WORKERS) if slot not in self._slots)
        for slot in list(itertools.islice(free, max(0, size - len(self._slots)))):
            self._clock.after(self._startup_s, partial(self._start, slot, self._ask(slot)))
        leaving = {slot for slot, worker in self._workers.items() if worker.is_draining}
        staying = self._slots.keys() - leaving
        leavers = self._limits.order_leavers(staying, self._workers, rank_leavers(self._state))
        for slot in leavers[: max(0, len(staying) - size)]:
            if worker := self._workers.get(slot):
                worker.drain(partial(self._hand_over, worker))
                self._state.apply(worker.report(), self._clock.now_s)
            else:
                self._slots.pop(slot).left_s = self._clock.now_s

    def close(self) -> None:
        """Runs what is left, and collects the workers' counts."""
        self._clock.run_until(math.inf)
        for worker in self._workers.values():
            self._collect(worker)

    def _place(
        self, request: TraceRequest, prefilled_on: WorkerSlot | None = None
    ) -> tuple[SimulatedRequest, Placement]:
        self._report()
        num_tokens = request.num_prompt_tokens
        num_blocks = (num_tokens - (prefilled_on is not None)) // self._machine.block_size
        job = SimulatedRequest(next(self._keys), request, request.hashes[:num_blocks])
        question = PlaceRequest(
            job.key, job.hashes, num_tokens, request.num_output_tokens, prefilled_on=prefilled_on
        )
        placement = self._state.place(question, self._clock.now_s)
        assert placement is not None
        return job, placement

    def _send(self, job: SimulatedRequest, placement: Placement) -> None:
        job.fork = max(placement.hint.num_blocks_seen, placement.hint.num_blocks_matched)
        source = placement.hint.source if self._machine.pull_tokens_per_s > SLOWEST_PULL else None
        pull = (self._workers[int(source.address)], source) if source else None
        self._workers[placement.member.slot].submit(job, pull)

    def _resume(self, request: TraceRequest, prefilled_on: WorkerSlot) -> None:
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
        if self._clock.now_s - self._reported_s >= report_interval_s(len(self._workers)):
            self._reported_s = self._clock.now_s
            for worker in self._workers.values():
                if worker.has_news:
                    self._state.apply(worker.report(), self._clock.now_s)

    def _ask(self, slot: int) -> Tenure:
        self._slots[slot] = tenure = Tenure(self._clock.now_s)
        self.tenures.append(tenure)
        return tenure

    def _start(self, slot: int, tenure: Tenure) -> None:
        if self._slots.get(slot) is tenure:
            member = Member(WorkerSlot(slot), len(self.tenures), str(slot))
            self._workers[slot] = SimulatedWorker(member, self._machine, self._clock, self._disk)

    def _hand_over(self, leaver: SimulatedWorker) -> None:
        """The newest prefixes go first, for as long as a real worker would go on."""
        self._report()
        heirs, machine = Heirs(self._state, leaver.member.slot), self._machine
        block_s, seconds = machine.block_size / machine.pull_tokens_per_s, 0.0
        for prefix in reversed(leaver.served):
            prefix = prefix[: leaver.count_prefix(prefix)]
            fits = len(prefix) and seconds + len(prefix) * block_s <= FAREWELL_S
            if fits and (heir := heirs.name(prefix)):
                seconds += self._workers[heir.slot].adopt(prefix) * block_s
        self._clock.after(seconds, partial(self._remove, leaver))

    def _remove(self, leaver: SimulatedWorker) -> None:
        self._collect(leaver)
        self._state.disconnect(leaver.member)
        self._slots.pop(leaver.member.slot).left_s = self._clock.now_s
        del self._workers[leaver.member.slot]
        self.scale(self.size)  # The slot may be wanted again by now.

    def _collect(self, worker: SimulatedWorker) -> None:
        self._slots[worker.member.slot].computed_tokens = worker.computed_tokens
        for seconds, num_tokens in worker.streams.gaps.items():
            self.gaps[seconds] += num_tokens
