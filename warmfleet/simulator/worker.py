"""A worker with a real block pool and no model.

It prefills one prompt at a time, first come first served, while its other sequences decode at a
fixed rate. A sequence holds the blocks for its prompt and its whole output until it ends. Its
windows or recurrent states enter the cache together, when its prompt is done.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix, prompt_ends
from warmfleet.core.arrays import BlockIds, Hashes
from warmfleet.core.groups import CacheGroups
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
    groups: CacheGroups


@dataclass(slots=True)
class SimulatedRequest:
    """A request, and what has become of it."""

    key: int
    request: TraceRequest
    hashes: Hashes  # the prompt's
    fork: int = 0  # the leading blocks that the fleet had seen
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
        num_local = self.count_held(job)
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

    def count_held(
        self, job: SimulatedRequest, limit: int | None = None, written: bool = False
    ) -> int:
        """The leading blocks that the prompt could go on from."""
        pool, groups, size = self.pool, self._machine.groups, self._machine.block_size
        if not groups.num_lanes:
            found = pool.lookup(job.hashes[:limit])
            return pool.count_written(found) if written else len(found)
        hashes = job.hashes[: (job.request.num_prompt_tokens - 1) // size][:limit]
        return longest_prefix(groups, size, hashes, lambda names: pool.find_written(names) >= 0)[0]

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
        num_written = self.count_held(job, source.num_blocks, written=True)
        if is_due or num_written == source.num_blocks:
            job.is_awaiting_peer, job.pulled_blocks = False, num_written
            num_sent = max(0, num_written - borrower.count_held(job))
            pull_s = num_sent * self._machine.block_size / self._machine.pull_tokens_per_s
            self._clock.after(pull_s, partial(borrower.enqueue, job))

    def _admit(self) -> None:
        if self._is_prefilling or not self._waiting:
            return
        job, pool = self._waiting[0], self.pool
        request = job.request
        num_tokens = request.num_prompt_tokens + max(0, request.num_output_tokens - 1)
        groups, num_held = self._machine.groups, self.count_held(job)
        num_blocks = min(
            pool.num_blocks, groups.blocks_to_run(num_tokens, self._machine.block_size)
        )
        named = job.hashes[: len(job.hashes) * groups.has_full]
        found = pool.lookup(named[:num_held])
        if num_blocks - len(found) + pool.count_idle(found) > pool.num_available:
            return  # until a running sequence ends
        self._waiting.popleft()
        pool.touch(found)
        self._leave_lanes(job.hashes[:num_held], reuse=True)
        blocks = np.concatenate([found, pool.allocate(num_blocks - len(found))])
        pool.register(blocks[len(found) : len(named)], named[len(found) :])
        job.local_tokens = self._tokens_in(job, num_held)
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
        if machine.groups.window:
            span = machine.groups.span(machine.block_size)
            for end in range(job.local_tokens // machine.block_size + span, len(job.hashes), span):
                self._leave_lanes(job.hashes[:end], spare=True)
        for mark in prompt_ends(job.request.num_prompt_tokens, machine.block_size) | {job.fork}:
            self._leave_lanes(job.hashes[: max(0, mark)])
        decode_s = max(0, job.request.num_output_tokens - 1) / machine.decode_tokens_per_s
        self._clock.after(decode_s, partial(self._finish, job, blocks))
        self._is_prefilling = False
        self._admit()

    def _finish(self, job: SimulatedRequest, blocks: BlockIds) -> None:
        first, last = len(job.hashes), min(len(blocks), len(job.request.hashes))
        if self._machine.groups.has_full:
            self.pool.register(blocks[first:last], job.request.hashes[first:last], written=True)
        self.pool.free(blocks)
        self._leave_lanes(job.request.hashes)
        self._num_running -= 1
        self.has_news = True
        self._admit()

    def _leave_lanes(self, prefix: Hashes, reuse: bool = False, spare: bool = False) -> None:
        """Caches the window or state that closes a prefix, or renews it."""
        pool, machine = self.pool, self._machine
        if not machine.groups.num_lanes:
            return
        hashes = closing_hashes(machine.groups, machine.block_size, prefix)
        blocks = pool.find(hashes)
        is_new = blocks < 0
        if is_new.sum() + pool.count_idle(blocks[~is_new]) <= pool.num_available:
            pool.touch(blocks[~is_new], reuse)
            blocks[is_new] = pool.allocate(int(is_new.sum()))
            pool.register(blocks[is_new], hashes[is_new], written=True)
            pool.free(blocks[is_new], spare)
            pool.free(blocks[~is_new])

    def _set_queued(self, job: SimulatedRequest, num_tokens: int) -> None:
        self._queued_tokens += num_tokens - job.queued_tokens
        job.queued_tokens = num_tokens
        self.has_news = True

    def _tokens_in(self, job: SimulatedRequest, num_blocks: int) -> int:
        """The tokens that so many cached blocks save. A prompt's last is always computed."""
        return min(num_blocks * self._machine.block_size, job.request.num_prompt_tokens - 1)
