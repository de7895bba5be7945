"""A worker with a real block pool and no model.

It prefills one prompt at a time, first come first served, while its other sequences decode at a
fixed rate. A sequence holds the blocks for its prompt and its whole output until it ends.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.core.arrays import BlockIds, Hashes
from warmfleet.core.options import Eviction
from warmfleet.messages.placement import Member, PullSource
from warmfleet.messages.reports import EngineNews, WorkerReport, WorkerStats
from warmfleet.simulator.clock import Clock
from warmfleet.simulator.trace import TraceRequest

_STEP_S = 0.25  # how often a long prefill's blocks are written


@dataclass(frozen=True, slots=True)
class Machine:
    num_blocks: int
    block_size: int
    eviction: Eviction
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # of each sequence
    pull_tokens_per_s: float


@dataclass(slots=True)
class SimulatedRequest:
    """A request, and what has become of it."""

    key: int
    request: TraceRequest
    hashes: Hashes  # the prompt's
    queued_tokens: int = 0  # its share of the worker's figure
    is_awaiting_peer: bool = False
    pulled_blocks: int = 0  # leading blocks, whether or not the worker had some of them
    local_tokens: int = 0
    peer_tokens: int = 0
    ttft_s: float = math.nan


class SimulatedWorker:
    def __init__(self, member: Member, machine: Machine, clock: Clock) -> None:
        self.member = member
        self.pool = BlockPool(machine.num_blocks, machine.eviction)
        self.computed_tokens = 0
        self.has_news = True
        self._machine = machine
        self._clock = clock
        self._waiting: deque[SimulatedRequest] = deque()
        self._borrowers: list[tuple[SimulatedRequest, PullSource, SimulatedWorker]] = []
        self._is_prefilling = False
        self._num_waiting = self._num_running = self._queued_tokens = self._num_pulls = 0
        self._accepted: list[int] = []
        self._settled: list[int] = []
        self._sequence = 0

    def submit(
        self, job: SimulatedRequest, pull: tuple["SimulatedWorker", PullSource] | None
    ) -> None:
        num_local = len(self.pool.lookup(job.hashes))
        num_reused = max(num_local, pull[1].num_blocks if pull else 0)
        self._set_queued(job, job.request.num_prompt_tokens - self._tokens_in(job, num_reused))
        self._num_waiting += 1
        self._accepted.append(job.key)
        if pull and num_reused > num_local:
            self._num_pulls += 1
            pull[0].lend(job, pull[1], self)
        else:
            self.enqueue(job)

    def enqueue(self, job: SimulatedRequest) -> None:
        self._waiting.append(job)
        self._admit()

    def lend(self, job: SimulatedRequest, source: PullSource, borrower: "SimulatedWorker") -> None:
        """Copies a prefix to `borrower` once it is written, or what there is of it at the limit."""
        job.is_awaiting_peer = True
        self._borrowers.append((job, source, borrower))
        self._clock.after(source.wait_s, partial(self._send, job, source, borrower, is_due=True))
        self._serve_borrowers()

    def report(self, snapshot: bool = False) -> WorkerReport:
        events = self.pool.drain_events()
        if events is None or snapshot or not self._sequence:
            events, snapshot = self.pool.snapshot(), True
        stats = WorkerStats(
            num_waiting=self._num_waiting,
            num_running=self._num_running,
            queued_tokens=self._queued_tokens,
            running_blocks=self.pool.num_running,
            cached_blocks=self.pool.num_cached,
            free_blocks=self.pool.num_free,
            prefill_tokens_per_s=self._machine.prefill_tokens_per_s,
            pull_tokens_per_s=self._machine.pull_tokens_per_s,
            pulls=self._num_pulls,
        )
        accepted, settled = tuple(self._accepted), tuple(self._settled)
        self._accepted, self._settled, self.has_news = [], [], False
        self._sequence += 1
        news = EngineNews(stats, events, snapshot, accepted=accepted, settled=settled)
        return WorkerReport(self.member, self._sequence, news)

    def _serve_borrowers(self) -> None:
        for borrowing in self._borrowers:
            self._send(*borrowing, is_due=False)
        self._borrowers = [each for each in self._borrowers if each[0].is_awaiting_peer]

    def _send(
        self, job: SimulatedRequest, source: PullSource, borrower: "SimulatedWorker", is_due: bool
    ) -> None:
        if not job.is_awaiting_peer:
            return
        num_written = self.pool.count_written(self.pool.lookup(job.hashes[: source.num_blocks]))
        if is_due or num_written == source.num_blocks:
            job.is_awaiting_peer, job.pulled_blocks = False, num_written
            num_sent = max(0, num_written - len(borrower.pool.lookup(job.hashes)))
            pull_s = num_sent * self._machine.block_size / self._machine.pull_tokens_per_s
            self._clock.after(pull_s, partial(borrower.enqueue, job))

    def _admit(self) -> None:
        if self._is_prefilling or not self._waiting:
            return
        job, pool = self._waiting[0], self.pool
        request = job.request
        num_tokens = request.num_prompt_tokens + max(0, request.num_output_tokens - 1)
        num_blocks = min(pool.num_blocks, -(-num_tokens // self._machine.block_size))
        found = pool.lookup(job.hashes)
        if num_blocks - len(found) + pool.count_idle(found) > pool.num_available:
            return  # until a running sequence ends
        self._waiting.popleft()
        pool.touch(found)
        blocks = np.concatenate([found, pool.allocate(num_blocks - len(found))])
        pool.register(blocks[len(found) : len(job.hashes)], job.hashes[len(found) :])
        job.local_tokens = self._tokens_in(job, len(found))
        job.peer_tokens = max(0, self._tokens_in(job, job.pulled_blocks) - job.local_tokens)
        self._num_waiting -= 1
        self._num_running += 1
        self._is_prefilling = True
        self._step(job, blocks, job.local_tokens + job.peer_tokens)

    def _step(self, job: SimulatedRequest, blocks: BlockIds, num_done: int) -> None:
        """Writes the prompt's first `num_done` tokens, and starts on the next chunk."""
        machine = self._machine
        self.pool.mark_written(blocks[: num_done // machine.block_size])
        self._set_queued(job, job.request.num_prompt_tokens - num_done)
        self._serve_borrowers()
        if job.queued_tokens:
            budget = max(machine.block_size, int(_STEP_S * machine.prefill_tokens_per_s))
            chunk = min(job.queued_tokens, max(budget, job.request.num_prompt_tokens // 64))
            self.computed_tokens += chunk
            next_step = partial(self._step, job, blocks, num_done + chunk)
            self._clock.after(chunk / machine.prefill_tokens_per_s, next_step)
            return
        job.ttft_s = self._clock.now_s - job.request.arrival_s
        self._settled.append(job.key)
        decode_s = max(0, job.request.num_output_tokens - 1) / machine.decode_tokens_per_s
        self._clock.after(decode_s, partial(self._finish, job, blocks))
        self._is_prefilling = False
        self._admit()

    def _finish(self, job: SimulatedRequest, blocks: BlockIds) -> None:
        first, last = len(job.hashes), min(len(blocks), len(job.request.hashes))
        self.pool.register(blocks[first:last], job.request.hashes[first:last], written=True)
        self.pool.free(blocks)
        self._num_running -= 1
        self.has_news = True
        self._admit()

    def _set_queued(self, job: SimulatedRequest, num_tokens: int) -> None:
        self._queued_tokens += num_tokens - job.queued_tokens
        job.queued_tokens = num_tokens
        self.has_news = True

    def _tokens_in(self, job: SimulatedRequest, num_blocks: int) -> int:
        """The tokens that so many cached blocks save. A prompt's last is always computed."""
        return min(num_blocks * self._machine.block_size, job.request.num_prompt_tokens - 1)
