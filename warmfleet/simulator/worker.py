"""A worker with a real block pool and no model.

It prefills one prompt at a time, in a real worker's order, while its other sequences decode. A
sequence holds the blocks for its prompt and its whole output until it ends. Its windows or
recurrent states enter the cache together, when its prompt is done.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from warmfleet.cache.events import NO_EVENTS, CacheEvents
from warmfleet.cache.outlooks import AWAITED, LENT, UNFINISHED
from warmfleet.cache.pool import BlockPool
from warmfleet.cache.prefixes import closing_hashes, longest_prefix, prompt_ends
from warmfleet.core.arrays import BlockIds, Bools, Hashes
from warmfleet.core.options import Eviction
from warmfleet.core.spec import CacheGroups
from warmfleet.simulator.streams import Clock, SimulatedStreams
from warmfleet.simulator.tiers import SimulatedDisk, SimulatedHost
from warmfleet.simulator.trace import TraceRequest
from warmfleet.wire.placement import Member, PullSource
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats
from warmfleet.workers.scheduler.waiting import WaitingLine, should_hold_back

_STEP_S = 0.25  # how often a long prefill's blocks are written
_BUSY_REPORT_S = 1.0
_IDLE_REPORT_S = 5.0
_MAX_LEGACY = 4096


@dataclass(frozen=True, slots=True)
class Machine:
    num_blocks: int
    block_size: int
    eviction: Eviction
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # of a sequence that runs alone
    step_tokens: int | None  # None if prompts and running sequences do not slow each other
    pull_tokens_per_s: float
    groups: CacheGroups
    host_blocks: int
    host_tokens_per_s: float
    disk_tokens_per_s: float


@dataclass(eq=False, slots=True)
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
    host_tokens: int = 0
    peer_tokens: int = 0
    disk_tokens: int = 0
    ttft_s: float = math.nan
    on_prefilled: Callable[[], None] | None = None  # set if it only gets its first token here
    resumed_from_s: float | None = None  # when its stream had its last token, on another worker

    @property
    def num_to_decode(self) -> int:
        return 0 if self.on_prefilled else max(0, self.request.num_output_tokens - 1)

    @property
    def reused_tokens(self) -> int:
        return self.local_tokens + self.host_tokens + self.peer_tokens + self.disk_tokens


class SimulatedWorker:
    def __init__(
        self, member: Member, machine: Machine, clock: Clock, disk: SimulatedDisk | None
    ) -> None:
        self.member = member
        self.pool = BlockPool(machine.num_blocks, machine.eviction)
        self.computed_tokens = 0
        self.streams = SimulatedStreams(
            clock,
            1 / machine.prefill_tokens_per_s,
            1 / machine.decode_tokens_per_s,
            machine.step_tokens,
        )
        self.served: deque[Hashes] = deque(maxlen=_MAX_LEGACY)  # prefixes, the newest last
        self._on_drained: Callable[[], None] | None = None
        self._has_changed = True
        self._reported_s = 0.0
        self._machine = machine
        self._clock = clock
        self._host = (
            SimulatedHost(self.pool, machine.host_blocks, machine.eviction)
            if machine.host_blocks
            else None
        )
        self._disk = disk
        self._pools = [self.pool, self._host.pool] if self._host else [self.pool]
        self._waiting = WaitingLine[SimulatedRequest](machine.block_size)
        self._next_look_s = 0.0  # at a prompt that is held back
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
        self._set_time()
        num_held = self._count_in(job, [self.pool])
        self.pool.foresee(self._find(job.hashes[:num_held]), AWAITED)
        length = job.request.num_prompt_tokens
        self._waiting.push(job, job.hashes.tobytes(), length, max(num_held, job.pulled_blocks))
        self._admit()

    def lend(self, job: SimulatedRequest, source: PullSource, borrower: "SimulatedWorker") -> None:
        """Copies a prefix to `borrower` once it is written, or what there is of it at the limit."""
        job.is_awaiting_peer = True
        self._borrowers.append((job, source, borrower))
        self._clock.after(source.wait_s, partial(self._send, job, source, borrower, is_due=True))
        self._serve_borrowers()

    @property
    def is_draining(self) -> bool:
        return self._on_drained is not None

    def drain(self, on_drained: Callable[[], None]) -> None:
        self._on_drained, self._has_changed = on_drained, True
        self._check_drained()

    def adopt(self, prefix: Hashes) -> int:
        """Caches a leaving peer's prefix if there is room. Returns the blocks that it copied."""
        self._set_time()
        pool, names = self.pool, self._names(prefix)
        blocks = pool.find(names)
        is_new = blocks < 0
        if is_new.sum() + pool.count_idle(blocks[~is_new]) > pool.num_available:
            return 0
        pool.pin(held := blocks[~is_new])
        copies = self._allocate(int(is_new.sum()))
        pool.register(copies, names[is_new], written=True)
        pool.free(copies)
        pool.unpin(held)
        self.served.append(prefix)
        self._has_changed = True
        return len(copies)

    def count_prefix(self, prefix: Hashes) -> int:
        """The leading blocks that it could lend."""
        is_held = partial(_is_held, self._pools, BlockPool.find_written)
        return longest_prefix(self._machine.groups, self._machine.block_size, prefix, is_held)[0]

    def count_held(
        self, job: SimulatedRequest, limit: int | None = None, written: bool = False
    ) -> int:
        """The leading blocks that the prompt could go on from, on the device or the host."""
        return self._count_in(job, self._pools, limit, written)

    def _count_in(
        self,
        job: SimulatedRequest,
        pools: list[BlockPool],
        limit: int | None = None,
        written: bool = False,
        start: int = 0,
    ) -> int:
        groups, size = self._machine.groups, self._machine.block_size
        if not groups.num_lanes and len(pools) == 1:
            found = pools[0].lookup(job.hashes[:limit])
            return pools[0].count_written(found) if written else len(found)
        find = BlockPool.find_written if written or groups.num_lanes else BlockPool.find
        is_held = partial(_is_held, pools, find)
        end = (job.request.num_prompt_tokens - 1) // size if groups.num_lanes else None
        return longest_prefix(groups, size, job.hashes[:end][:limit], is_held, start)[0]

    @property
    def has_news(self) -> bool:
        """Its blocks also lose worth as time passes. A real worker tells so after each step, and
        with each digest.
        """
        interval_s = _BUSY_REPORT_S if self._num_running else _IDLE_REPORT_S
        return self._has_changed or self._clock.now_s - self._reported_s >= interval_s

    def report(self, snapshot: bool = False) -> WorkerReport:
        self._set_time()
        drained = [pool.drain_events() for pool in self._pools]
        snapshot = snapshot or not self._sequence or any(each is None for each in drained)
        if snapshot:
            drained = [pool.snapshot() for pool in self._pools]
        events = CacheEvents.join(*(each or NO_EVENTS for each in drained))
        self.streams.count_steps()
        host = self._host.pool if self._host else None
        stats = WorkerStats(
            num_waiting=self._num_waiting,
            num_running=self._num_running,
            queued_tokens=self._queued_tokens,
            running_blocks=self.pool.num_running,
            cached_blocks=self.pool.num_cached,
            free_blocks=self.pool.num_free,
            prefill_tokens_per_s=self._machine.prefill_tokens_per_s,
            decode_tokens_per_s=self.streams.tokens_per_s,
            pull_tokens_per_s=self._machine.pull_tokens_per_s,
            host_cached_blocks=host.num_blocks - host.num_free if host else 0,
            host_free_blocks=host.num_free if host else 0,
            computed_prompt_tokens=self.computed_tokens,
            generated_tokens=int(self.streams.num_generated),
            pulls=self._num_pulls,
            blocks_by_worth=self.pool.blocks_by_worth,
        )
        accepted, settled = tuple(self._accepted), tuple(self._settled)
        self._accepted, self._settled, self._has_changed = [], [], False
        self._sequence, self._reported_s = self._sequence + 1, self._clock.now_s
        news = EngineNews(stats, events, snapshot, accepted=accepted, settled=settled)
        return WorkerReport(self.member, self._sequence, news, self.is_draining)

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
            self._set_time()
            self.pool.foresee(self._find(job.hashes[:num_written])[num_written - num_sent :], LENT)
            pull_s = num_sent * self._machine.block_size / self._machine.pull_tokens_per_s
            self._clock.after(pull_s, partial(borrower.enqueue, job))

    def _admit(self) -> None:
        if self._is_prefilling or not self._waiting.entries:
            return
        self._set_time()
        job, pool, machine = self._waiting.peek(), self.pool, self._machine
        request = job.request
        num_tokens = request.num_prompt_tokens + job.num_to_decode
        groups, num_held = machine.groups, self._count_in(job, [pool])
        num_blocks = min(pool.num_blocks, groups.blocks_to_run(num_tokens, machine.block_size))
        named = job.hashes[: len(job.hashes) * groups.has_full]
        found = pool.lookup(named[:num_held])
        if num_blocks - len(found) + pool.count_idle(found) > pool.num_available:
            return  # until a running sequence ends
        if self._is_held_back(job, max(num_held, job.pulled_blocks)):
            return
        self._waiting.pop(job)
        pool.touch(found)
        pool.note_seen(named[len(found) : job.fork])
        fetch_s = self._fetch(job, num_held)
        self._leave_lanes(job.hashes[:num_held], reuse=True)
        blocks = np.concatenate([found, self._allocate(num_blocks - len(found))])
        pool.register(blocks[len(found) : len(named)], named[len(found) :])
        self._num_waiting -= 1
        self._num_running += 1
        self._is_prefilling = True
        if fetch_s:
            self._clock.after(fetch_s, partial(self._step, job, blocks, job.reused_tokens))
        else:
            self._step(job, blocks, job.reused_tokens)

    def _is_held_back(self, job: SimulatedRequest, num_held: int) -> bool:
        if not self._num_running or self._host or self._disk:
            return False
        machine, now_s = self._machine, self._clock.now_s
        num_new = -(-job.request.num_prompt_tokens // machine.block_size) - num_held
        block_s = machine.block_size / machine.prefill_tokens_per_s
        if not should_hold_back(
            self.pool, num_held, num_new, block_s, now_s - job.request.arrival_s
        ):
            return False
        if self._next_look_s <= now_s:  # A real worker looks again at each step.
            delay_s = max(_STEP_S, num_new * block_s / 8)
            self._next_look_s = now_s + delay_s
            self._clock.after(delay_s, self._admit)
        return True

    def _fetch(self, job: SimulatedRequest, num_local: int) -> float:
        """Shares the prompt's hit out among the tiers. Returns the time that host and disk take."""
        machine = self._machine
        with_host = self.count_held(job) if self._host else num_local
        if self._host and with_host > num_local:
            self._host.restore(self._names(job.hashes[:with_host], num_local))
        with_disk = with_peer = max(with_host, job.pulled_blocks)
        if self._disk and machine.disk_tokens_per_s > machine.prefill_tokens_per_s:
            pools = [*self._pools, self._disk.pool]
            with_disk = max(with_peer, self._count_in(job, pools, start=with_peer))
        ends = [self._tokens_in(job, end) for end in (num_local, with_host, with_peer, with_disk)]
        job.local_tokens = ends[0]
        job.host_tokens, job.peer_tokens, job.disk_tokens = np.diff(ends).tolist()
        host_s = job.host_tokens / machine.host_tokens_per_s
        return host_s + job.disk_tokens / machine.disk_tokens_per_s

    def _step(self, job: SimulatedRequest, blocks: BlockIds, num_done: int) -> None:
        """Writes the prompt's first `num_done` tokens, and starts on the next chunk."""
        machine = self._machine
        self.pool.mark_written(blocks[: num_done // machine.block_size])
        self._set_queued(job, job.request.num_prompt_tokens - num_done)
        self._serve_borrowers()
        if job.queued_tokens:
            budget = max(machine.block_size, int(_STEP_S * machine.prefill_tokens_per_s))
            budget = machine.step_tokens or max(budget, job.request.num_prompt_tokens // 64)
            chunk = min(job.queued_tokens, budget)
            self.computed_tokens += chunk
            next_step = partial(self._step, job, blocks, num_done + chunk)
            self._clock.after(self.streams.prefill_s(chunk), next_step)
            return
        job.ttft_s = self._clock.now_s - job.request.arrival_s
        self._settled.append(job.key)
        self._set_time()
        self._store(job.hashes[: len(job.hashes) * machine.groups.has_full])
        if machine.groups.window:
            span = machine.groups.span(machine.block_size)
            for end in range(job.local_tokens // machine.block_size + span, len(job.hashes), span):
                self._leave_lanes(job.hashes[:end], spare=True)
        for mark in prompt_ends(job.request.num_prompt_tokens, machine.block_size) | {job.fork}:
            self._leave_lanes(job.hashes[: max(0, mark)])
        if job.resumed_from_s is not None:
            self.streams.note_gap(self._clock.now_s - job.resumed_from_s)
        self.streams.start(job.num_to_decode, partial(self._finish, job, blocks))
        self._is_prefilling = False
        self._admit()

    def _finish(self, job: SimulatedRequest, blocks: BlockIds) -> None:
        self._set_time()
        hashes = job.hashes if job.on_prefilled else job.request.hashes
        first, last = len(job.hashes), min(len(blocks), len(hashes))
        if self._machine.groups.has_full:
            self.pool.register(blocks[first:last], hashes[first:last], written=True)
        self.pool.free(blocks, ending=UNFINISHED if job.on_prefilled else job.request.ending)
        self._store(hashes[: last * self._machine.groups.has_full])
        self._leave_lanes(hashes)
        self.served.append(hashes)
        self._num_running -= 1
        self._has_changed = True
        self._admit()
        if job.on_prefilled:
            job.on_prefilled()
        self._check_drained()

    def _check_drained(self) -> None:
        if self._on_drained and not self._num_running + self._num_waiting:
            self._clock.after(0, self._on_drained)

    def _leave_lanes(self, prefix: Hashes, reuse: bool = False, spare: bool = False) -> None:
        """Caches the window or state that closes a prefix, or renews it."""
        pool, machine = self.pool, self._machine
        if not machine.groups.num_lanes:
            return
        hashes = closing_hashes(machine.groups, machine.block_size, prefix)
        blocks = pool.find(hashes)
        is_new = blocks < 0
        if not spare:
            self._store(hashes)
        if is_new.sum() + pool.count_idle(blocks[~is_new]) <= pool.num_available:
            pool.touch(blocks[~is_new], reuse)
            blocks[is_new] = self._allocate(int(is_new.sum()))
            pool.register(blocks[is_new], hashes[is_new], written=True)
            pool.free(blocks[is_new], spare)
            pool.free(blocks[~is_new])

    def _allocate(self, count: int) -> BlockIds:
        if self._host:
            self._host.offload(count)
        return self.pool.allocate(count)

    def _store(self, hashes: Hashes) -> None:
        if self._disk:
            self._disk.write(hashes)

    def _set_time(self) -> None:
        for pool in self._pools:
            pool.set_time(self._clock.now_s)

    def _find(self, prefix: Hashes) -> BlockIds:
        """The device's blocks that it takes to go on from a prefix that it holds."""
        blocks = self.pool.find(self._names(prefix))
        return blocks[blocks >= 0]

    def _names(self, prefix: Hashes, start: int = 0) -> Hashes:
        groups = self._machine.groups
        full = prefix[start : len(prefix) * groups.has_full]
        if not groups.num_lanes:
            return full
        return np.concatenate([full, closing_hashes(groups, self._machine.block_size, prefix)])

    def _set_queued(self, job: SimulatedRequest, num_tokens: int) -> None:
        self._queued_tokens += num_tokens - job.queued_tokens
        job.queued_tokens = num_tokens
        self._has_changed = True

    def _tokens_in(self, job: SimulatedRequest, num_blocks: int) -> int:
        """The tokens that so many cached blocks save. A prompt's last is always computed."""
        return min(num_blocks * self._machine.block_size, job.request.num_prompt_tokens - 1)


def _is_held(
    pools: list[BlockPool], find: Callable[[BlockPool, Hashes], BlockIds], names: Hashes
) -> Bools:
    is_held: Bools = np.max([find(pool, names) for pool in pools], axis=0) >= 0
    return is_held
