"""Schedules requests as a worker does, with a real block pool and no model.

The real scheduler plans every step of every sequence, which is too slow for hours of a fleet's
traffic. This one has an event for each chunk of a prompt and one for a request's end. It shares
the real one's order of prompts, its bound on a step's time, its rule for holding a prompt back and
its eviction, and simplifies the rest:

- All requests are online, and one tenant's.
- A chunk's time does not grow with its depth in the prompt.
- A sequence takes the blocks for its prompt and its whole output when it is admitted, so none is
  ever preempted.
- A prompt's windows or recurrent states enter the cache together, when its prefill ends.
- Blocks go to the host as they are evicted. A real worker copies them up to two steps ahead, so
  part of its host tier holds blocks that the device still has.
- A lower tier may supply the block of a prompt's last token, which a real worker computes.

`tests/simulator/test_real_engine.py` runs the same requests through both, and compares them.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from warmfleet.cache.events import NO_EVENTS, CacheEvents
from warmfleet.cache.prefixes import prompt_ends
from warmfleet.cache.reuse_hints import UNFINISHED
from warmfleet.core.arrays import BlockIds, Hashes
from warmfleet.simulator.cache import SimulatedCache, SimulatedDisk
from warmfleet.simulator.sizing import Machine
from warmfleet.simulator.streams import Clock, SimulatedStreams
from warmfleet.simulator.trace import TraceRequest
from warmfleet.wire.placement import Member, PullSource
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats
from warmfleet.workers.scheduler.prompt_order import Prompt, PromptOrder
from warmfleet.workers.scheduler.waiting import WaitingLine, should_hold_back

# With no steps to follow, a prefill is cut into chunks of about this long, so that shorter prompts
# can pass it and peers can pull its first blocks. The limit on their number bounds its events.
_CHUNK_S = 0.25
_MAX_CHUNKS = 64
_BUSY_REPORT_S = 1.0
_IDLE_REPORT_S = 5.0
_MAX_SERVED_PREFIXES = 4096
_DISK_ID = 1  # All workers share one.


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    """Tracks one request of a trace on one worker: what it reused, and when it was answered."""

    key: int
    request: TraceRequest
    hashes: Hashes  # of the prompt's full blocks
    num_blocks_seen: int = 0  # leading blocks that the fleet had seen before
    queued_tokens: int = 0  # prompt tokens that it still has to compute
    blocks: BlockIds | None = None  # for its prompt and its output, once it is admitted
    pulled_blocks: int = 0  # leading blocks, whether or not the worker had some of them
    # The prompt tokens that it reused, by where they came from.
    local_tokens: int = 0
    host_tokens: int = 0
    peer_tokens: int = 0
    disk_tokens: int = 0
    ttft_s: float = math.nan
    on_prefilled: Callable[[], None] | None = None  # set if it only gets its first token here
    resumed_from_s: float | None = None  # when its stream had its last token, on another worker

    @property
    def num_to_decode(self) -> int:
        """Returns how many tokens it generates here after the first, which the prefill gives."""
        if self.on_prefilled is not None:
            return 0
        return max(0, self.request.num_output_tokens - 1)

    @property
    def reused_tokens(self) -> int:
        """Returns how many prompt tokens it did not have to compute."""
        return self.local_tokens + self.host_tokens + self.peer_tokens + self.disk_tokens


@dataclass(eq=False, slots=True)
class _Loan:
    """Describes a prefix that another worker waits to pull, for one of its requests."""

    job: SimulatedRequest
    num_blocks: int
    borrower: "SimulatedWorker"
    is_sent: bool = False


class SimulatedWorker:
    """Takes requests through waiting, prefill and decode on a simulated clock, and reports.

    A request goes through `submit`, `enqueue`, `_admit`, `_serve_next` and `_end_chunk` for each
    chunk, `_start_decoding` and `_finish`. Its reports have the form of a real worker's, so the
    real controller can read them.
    """

    def __init__(
        self, member: Member, machine: Machine, clock: Clock, disk: SimulatedDisk | None
    ) -> None:
        self.member = member
        self.computed_tokens = 0
        self._machine = machine
        self._clock = clock
        self._disk = disk
        self._cache = SimulatedCache(machine, disk)
        self._streams = SimulatedStreams(
            clock,
            token_s=1 / machine.prefill_tokens_per_s,
            alone_s=1 / machine.decode_tokens_per_s,
            step_tokens=machine.step_tokens,
        )
        self._waiting = WaitingLine[SimulatedRequest](machine.block_size)
        self._started: list[SimulatedRequest] = []  # admitted prompts, the oldest first
        chunk_tokens = math.ceil(_CHUNK_S * machine.prefill_tokens_per_s)
        self._order = PromptOrder(machine.step_tokens or chunk_tokens)
        self._is_prefilling = False  # A chunk, or a read from a lower tier, is under way.
        self._next_retry_s = 0.0  # for a prompt that is held back
        self._loans: list[_Loan] = []
        self._served: deque[Hashes] = deque(maxlen=_MAX_SERVED_PREFIXES)  # the newest last
        self._on_drained: Callable[[], None] | None = None

        # The rest is for the next report.
        self._num_waiting = 0
        self._num_running = 0
        self._queued_tokens = 0
        self._num_pulls = 0
        self._accepted: list[int] = []  # the keys of requests that arrived
        self._settled: list[int] = []  # the keys of requests whose prefill ended
        self._has_changed = True
        self._reported_s = 0.0
        self._num_reports = 0

    def submit(
        self, job: SimulatedRequest, pull: tuple["SimulatedWorker", PullSource] | None = None
    ) -> None:
        """Accepts a request. If `pull` names a peer with a longer prefix, that is copied first."""
        num_held = self._cache.count_in_memory(self._reusable_hashes(job))
        num_offered = pull[1].num_blocks if pull else 0
        num_saved = self._tokens_saved(job, max(num_held, num_offered))
        self._set_queued(job, job.request.num_prompt_tokens - num_saved)
        self._num_waiting += 1
        self._accepted.append(job.key)
        if pull and num_offered > num_held:
            peer, source = pull
            self._num_pulls += 1
            peer.lend(job, source, self)
        else:
            self.enqueue(job)

    def enqueue(self, job: SimulatedRequest) -> None:
        """Adds an accepted request to the waiting queue, once any pull for it has ended."""
        self._cache.set_time(self._clock.now_s)
        num_local = self._cache.count_on_device(self._reusable_hashes(job))
        self._cache.note_awaited(job.hashes[:num_local])
        num_held = max(num_local, job.pulled_blocks)
        self._waiting.push(job, job.hashes.tobytes(), job.request.num_prompt_tokens, num_held)
        self._serve_next()

    def lend(self, job: SimulatedRequest, source: PullSource, borrower: "SimulatedWorker") -> None:
        """Copies a prefix to `borrower` once it is written.

        If that takes longer than `source.wait_s`, it sends what has been written by then.
        """
        loan = _Loan(job, source.num_blocks, borrower)
        self._loans.append(loan)
        self._clock.after(source.wait_s, partial(self._send, loan, is_due=True))
        self._send_written_loans()

    def count_missing(self, job: SimulatedRequest, num_blocks: int) -> int:
        """Counts how many of a prompt's first `num_blocks` a peer would have to send here."""
        return max(0, num_blocks - self._cache.count_in_memory(self._reusable_hashes(job)))

    @property
    def is_draining(self) -> bool:
        """Tells whether the worker is leaving the fleet."""
        return self._on_drained is not None

    def drain(self, on_drained: Callable[[], None]) -> None:
        """Starts to leave the fleet, and calls `on_drained` when its last request has ended."""
        self._on_drained = on_drained
        self._has_changed = True
        self._check_drained()

    def list_served(self) -> list[Hashes]:
        """Returns what is still cached of each prefix that it served, the newest first."""
        prefixes = []
        for prefix in reversed(self._served):
            num_blocks = self._cache.count_in_memory(prefix, written=True)
            if num_blocks:
                prefixes.append(prefix[:num_blocks])
        return prefixes

    def adopt(self, prefix: Hashes) -> int:
        """Caches a leaving peer's prefix if there is room. Returns how many blocks it copied."""
        self._cache.set_time(self._clock.now_s)
        num_copied = self._cache.adopt(prefix)
        if num_copied is None:
            return 0
        self._served.append(prefix)
        self._has_changed = True
        return num_copied

    @property
    def gaps(self) -> dict[float, float]:
        """Returns the counts of generated tokens, by the seconds since their stream's last."""
        return self._streams.gaps

    @property
    def has_news(self) -> bool:
        """Tells whether a report is due.

        One is due now and then even if nothing happened, because cached blocks lose worth as time
        passes. A real worker says so after each step, and with each digest.
        """
        interval_s = _BUSY_REPORT_S if self._num_running else _IDLE_REPORT_S
        return self._has_changed or self._clock.now_s - self._reported_s >= interval_s

    def report(self) -> WorkerReport:
        """Returns the worker's load, and all that has happened since its last report."""
        self._cache.set_time(self._clock.now_s)
        batches = [pool.drain_events() for pool in self._cache.pools]
        # A pool gives None if more events piled up than it keeps.
        is_snapshot = not self._num_reports or any(batch is None for batch in batches)
        if is_snapshot:
            batches = [pool.snapshot() for pool in self._cache.pools]
        disk_events = self._disk.drain_events() if self._disk else NO_EVENTS
        news = EngineNews(
            stats=self._stats(),
            events=CacheEvents.join(*(batch or NO_EVENTS for batch in batches), disk_events),
            is_snapshot=is_snapshot,
            accepted=tuple(self._accepted),
            settled=tuple(self._settled),
        )
        self._accepted.clear()
        self._settled.clear()
        self._has_changed = False
        self._reported_s = self._clock.now_s
        self._num_reports += 1
        return WorkerReport(self.member, self._num_reports, news, self.is_draining)

    def _stats(self) -> WorkerStats:
        self._streams.count_steps()
        device = self._cache.device
        host = self._cache.host.pool if self._cache.host else None
        return WorkerStats(
            num_waiting=self._num_waiting,
            num_running=self._num_running,
            queued_tokens=self._queued_tokens,
            running_blocks=device.num_running,
            cached_blocks=device.num_cached,
            free_blocks=device.num_free,
            prefill_tokens_per_s=self._machine.prefill_tokens_per_s,
            decode_tokens_per_s=self._streams.tokens_per_s,
            pull_tokens_per_s=self._machine.pull_tokens_per_s,
            host_cached_blocks=host.num_blocks - host.num_free if host else 0,
            host_free_blocks=host.num_free if host else 0,
            computed_prompt_tokens=self.computed_tokens,
            generated_tokens=int(self._streams.num_generated),
            pulls=self._num_pulls,
            disk_id=_DISK_ID if self._disk else 0,
            disk_tokens_per_s=self._machine.disk_tokens_per_s if self._disk else 0.0,
            blocks_by_worth=device.blocks_by_worth,
        )

    def _send_written_loans(self) -> None:
        for loan in self._loans:
            self._send(loan, is_due=False)
        self._loans = [loan for loan in self._loans if not loan.is_sent]

    def _send(self, loan: _Loan, is_due: bool) -> None:
        """Starts the copy if all of the prefix is written, or if the borrower waits no longer."""
        if loan.is_sent:
            return
        job = loan.job
        wanted = self._reusable_hashes(job)[: loan.num_blocks]
        num_written = self._cache.count_in_memory(wanted, written=True)
        if num_written < loan.num_blocks and not is_due:
            return
        loan.is_sent = True
        job.pulled_blocks = num_written
        num_sent = loan.borrower.count_missing(job, num_written)
        self._cache.set_time(self._clock.now_s)
        self._cache.note_lent(job.hashes[:num_written], start=num_written - num_sent)
        pull_s = num_sent * self._machine.block_size / self._machine.pull_tokens_per_s
        self._clock.after(pull_s, partial(loan.borrower.enqueue, job))

    def _serve_next(self) -> None:
        """Begins a chunk of the prompt whose turn it is, which may have to be admitted first."""
        if self._is_prefilling:
            return
        prompts = [Prompt(job, 0, 1.0, job.queued_tokens, is_started=True) for job in self._started]
        if self._waiting.entries:
            head, num_left = self._waiting.choose()
            prompts.append(Prompt(head, 0, 1.0, num_left))
        if not prompts:
            return
        prompt = self._order.pick(prompts)
        fetch_s = 0.0
        if not prompt.is_started:
            self._cache.set_time(self._clock.now_s)
            if computer := self._find_computer(prompt.item):
                prompt = prompts[self._started.index(computer)]
            elif self._admit(prompt.item):
                fetch_s = self._fetch_s(prompt.item)
            elif self._started:
                prompt = self._order.pick(prompts[:-1])
            else:
                return  # The end of a running sequence, or a timer, will try again.

        job = prompt.item
        num_tokens = 0
        seconds = fetch_s
        if not fetch_s:
            num_wanted = min(job.queued_tokens, self._chunk_limit(job))
            num_tokens, seconds = self._streams.prefill(num_wanted)
        self._order.charge(prompt, num_tokens, prompts)
        self.computed_tokens += num_tokens
        self._is_prefilling = True
        self._clock.after(seconds, partial(self._end_chunk, job, num_tokens))

    def _find_computer(self, job: SimulatedRequest) -> SimulatedRequest | None:
        """Returns a started prompt that has yet to compute the next block that a waiting one needs.

        The waiting one lends it its turn, so that their prefix is computed once.
        """
        if not self._started:
            return None
        reusable = self._reusable_hashes(job)
        num_held = self._cache.count_on_device(reusable, written=True)
        wanted = reusable[num_held : num_held + 1].tobytes()
        for other in self._started:
            has_block = wanted and wanted == other.hashes[num_held : num_held + 1].tobytes()
            if has_block and self._num_blocks_done(other) <= num_held:
                return other
        return None

    def _admit(self, job: SimulatedRequest) -> bool:
        """Gives a waiting request its blocks, or returns False if it has to wait on."""
        cache = self._cache
        num_local = cache.count_on_device(self._reusable_hashes(job))
        hashes = cache.full_attention_hashes(job.hashes)
        reused = cache.device.lookup(hashes[:num_local])
        num_new = self._blocks_to_run(job) - len(reused)
        if not cache.has_room(num_new, reused):
            return False
        if self._hold_back(job, max(num_local, job.pulled_blocks)):
            return False

        self._waiting.pop(job)
        if not self._waiting.entries:  # A real worker's line ends too, and forgets who went last.
            self._waiting = WaitingLine(self._machine.block_size)
        cache.device.touch(reused)
        cache.device.note_seen(hashes[len(reused) : job.num_blocks_seen])
        # Look in the lower tiers before allocating, which may push blocks out of the host.
        self._find_hits(job, num_local)
        cache.add_closing_blocks(job.hashes[:num_local], reuse=True)
        blocks = np.concatenate([reused, cache.allocate(num_new)])
        # The new blocks are pending: later requests find them, but peers cannot pull them yet.
        cache.device.register(blocks[len(reused) : len(hashes)], hashes[len(reused) :])
        self._num_waiting -= 1
        self._num_running += 1
        job.blocks = blocks
        self._started.append(job)
        self._set_queued(job, job.request.num_prompt_tokens - job.reused_tokens)
        return True

    def _blocks_to_run(self, job: SimulatedRequest) -> int:
        """Returns the blocks for a request's prompt and its output, but no more than the pool."""
        machine = self._machine
        num_tokens = job.request.num_prompt_tokens + job.num_to_decode
        return min(machine.num_blocks, machine.groups.blocks_to_run(num_tokens, machine.block_size))

    def _hold_back(self, job: SimulatedRequest, num_held: int) -> bool:
        """Tells whether a prompt that fits should wait for cheaper room, and if so sets a retry."""
        if not self._num_running or self._cache.has_lower_tier:
            return False
        machine = self._machine
        now_s = self._clock.now_s
        num_new = -(-job.request.num_prompt_tokens // machine.block_size) - num_held
        block_s = machine.block_size / machine.prefill_tokens_per_s
        waited_s = now_s - job.request.arrival_s
        if not should_hold_back(self._cache.device, num_held, num_new, block_s, waited_s):
            return False
        # A real worker looks again at each step. Decode steps are no events here, so set a timer.
        if self._next_retry_s <= now_s:
            delay_s = max(_CHUNK_S, num_new * block_s / 8)
            self._next_retry_s = now_s + delay_s
            self._clock.after(delay_s, self._serve_next)
        return True

    def _find_hits(self, job: SimulatedRequest, num_local: int) -> None:
        """Records which tier gives which part of a hit.

        Each tier extends the prefix of the one before: the device, the host, a peer, the disk.
        """
        machine = self._machine
        reusable = self._reusable_hashes(job)
        with_host = num_local
        if self._cache.host is not None:
            with_host = self._cache.count_in_memory(reusable)
        if with_host > num_local:
            self._cache.note_restored(job.hashes[:with_host], start=num_local)
        with_peer = max(with_host, job.pulled_blocks)
        with_disk = with_peer
        if machine.disk_tokens_per_s > machine.prefill_tokens_per_s:
            with_disk = self._cache.count_with_disk(reusable, with_peer)

        saved = partial(self._tokens_saved, job)
        job.local_tokens = saved(num_local)
        job.host_tokens = saved(with_host) - saved(num_local)
        job.peer_tokens = saved(with_peer) - saved(with_host)
        job.disk_tokens = saved(with_disk) - saved(with_peer)

    def _fetch_s(self, job: SimulatedRequest) -> float:
        """Returns how long it takes to read a request's hit from the host and the disk."""
        machine = self._machine
        host_s = job.host_tokens / machine.host_tokens_per_s
        return host_s + job.disk_tokens / machine.disk_tokens_per_s

    def _end_chunk(self, job: SimulatedRequest, num_tokens: int) -> None:
        """Marks what a prompt has so far as written, and lets the next chunk begin."""
        assert job.blocks is not None
        self._set_queued(job, job.queued_tokens - num_tokens)
        self._cache.device.mark_written(job.blocks[: self._num_blocks_done(job)])
        if not job.queued_tokens:
            self._start_decoding(job, job.blocks)
        self._send_written_loans()
        self._is_prefilling = False
        self._serve_next()

    def _num_blocks_done(self, job: SimulatedRequest) -> int:
        return (job.request.num_prompt_tokens - job.queued_tokens) // self._machine.block_size

    def _chunk_limit(self, job: SimulatedRequest) -> int:
        """Returns the most tokens of a prompt that are computed in one event."""
        machine = self._machine
        if machine.step_tokens is not None:  # The step's budget cuts it.
            return job.queued_tokens
        by_time = int(_CHUNK_S * machine.prefill_tokens_per_s)
        return max(machine.block_size, by_time, job.request.num_prompt_tokens // _MAX_CHUNKS)

    def _start_decoding(self, job: SimulatedRequest, blocks: BlockIds) -> None:
        """Gives a request its first token."""
        now_s = self._clock.now_s
        job.ttft_s = now_s - job.request.arrival_s
        self._started.remove(job)
        self._settled.append(job.key)
        self._cache.set_time(now_s)
        self._cache.save_to_disk(job.hashes)
        self._add_closing_blocks(job)
        if job.resumed_from_s is not None:
            self._streams.note_gap(now_s - job.resumed_from_s)
        self._streams.start(job.num_to_decode, partial(self._finish, job, blocks))
        job.blocks = None  # The request's record outlives it.

    def _add_closing_blocks(self, job: SimulatedRequest) -> None:
        """Caches the windows or states that a real worker's prefill would have left behind."""
        groups = self._machine.groups
        block_size = self._machine.block_size
        if groups.window:
            # A window slides over the whole prompt, and what it leaves stays until room is needed.
            span = groups.span(block_size)
            for end in range(job.local_tokens // block_size + span, len(job.hashes), span):
                self._cache.add_closing_blocks(job.hashes[:end], spare=True)
        # A later prompt is likely to go on from where this one ends, or parts from earlier ones.
        for end in prompt_ends(job.request.num_prompt_tokens, block_size) | {job.num_blocks_seen}:
            self._cache.add_closing_blocks(job.hashes[: max(0, end)])

    def _finish(self, job: SimulatedRequest, blocks: BlockIds) -> None:
        """Caches the blocks that a request's answer has filled, and frees all that it holds."""
        cache = self._cache
        cache.set_time(self._clock.now_s)
        if job.on_prefilled is None:
            hashes = job.request.hashes
            ending = job.request.ending
        else:
            hashes = job.hashes
            ending = UNFINISHED
        # An output may be longer than the pool, and then its last blocks were never held.
        filled = cache.full_attention_hashes(hashes[: len(blocks)])
        answer = slice(len(job.hashes), len(filled))
        cache.device.register(blocks[answer], filled[answer], written=True)
        cache.device.free(blocks, ending=ending)
        cache.save_to_disk(filled)
        cache.add_closing_blocks(hashes)
        self._served.append(hashes)
        self._num_running -= 1
        self._has_changed = True
        self._serve_next()
        if job.on_prefilled is not None:
            job.on_prefilled()
        self._check_drained()

    def _check_drained(self) -> None:
        is_idle = not self._num_running and not self._num_waiting
        if self._on_drained is not None and is_idle:
            self._clock.after(0, self._on_drained)

    def _set_queued(self, job: SimulatedRequest, num_tokens: int) -> None:
        """Sets the prompt tokens that a request has left to compute, and the worker's total."""
        self._queued_tokens += num_tokens - job.queued_tokens
        job.queued_tokens = num_tokens
        self._has_changed = True

    def _reusable_hashes(self, job: SimulatedRequest) -> Hashes:
        """Returns the hashes of the blocks that a prompt may take from the cache.

        Its last token is always computed. A window or a state cannot step back by one token, so
        with those the block that holds the last token is of no use.
        """
        if not self._cache.needs_closing_blocks:
            return job.hashes
        return job.hashes[: (job.request.num_prompt_tokens - 1) // self._machine.block_size]

    def _tokens_saved(self, job: SimulatedRequest, num_blocks: int) -> int:
        """Returns the tokens that `num_blocks` cached blocks save: never the prompt's last."""
        return min(num_blocks * self._machine.block_size, job.request.num_prompt_tokens - 1)
