"""Everything that the controller knows and decides, with no I/O and no clock of its own."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from warmfleet.cache.capacity import CapacityCurve
from warmfleet.cache.events import DEVICE_STORED, CacheEvents
from warmfleet.cache.scales import SCALES
from warmfleet.controller.index import Match, PrefixIndex
from warmfleet.controller.placement import Placer, Rule
from warmfleet.core.arrays import Hashes
from warmfleet.core.options import MAX_WORKERS, Routing
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.wire.placement import NOBODY, Answers, Member, Placement, PlaceRequest, Questions
from warmfleet.wire.reports import WorkerReport, WorkerStats
from warmfleet.wire.status import IndexStats

# Feeds the fleet's traffic to the capacity curve.

_PROMPT = ["num_blocks", "num_tokens", "prefilled_on"]


class FleetCurve:
    """The hit tokens that the prompts placed so far would have had with less or more cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._curve = CapacityCurve()
        self._blocks_by_slot: dict[int, int] = {}
        self._capacity_blocks = 0
        self._earlier = (0,) * (1 + len(SCALES))  # the totals at the last reset

    @property
    def totals(self) -> tuple[int, ...]:
        """The prompt tokens, then the hit tokens at each of `SCALES`. None ever falls."""
        since = self._curve.prompt_tokens, *self._curve.hit_tokens
        return tuple(a + b for a, b in zip(self._earlier, since, strict=True))

    def add_worker(self, slot: int, stats: WorkerStats) -> None:
        device = stats.running_blocks + stats.cached_blocks + stats.free_blocks
        self._blocks_by_slot[slot] = device + stats.host_cached_blocks + stats.host_free_blocks
        self._capacity_blocks = sum(self._blocks_by_slot.values())

    def remove_worker(self, slot: int) -> None:
        self._capacity_blocks -= self._blocks_by_slot.pop(slot, 0)

    def note_prompts(self, questions: Questions) -> None:
        """Those that the curve samples nothing of count as one. In a large fleet that is most."""
        hashes, rows = questions.hashes, questions.rows
        sampled = self._curve.is_sampled(hashes).nonzero()[0].tolist()
        others, end, other_tokens = [], 0, 0
        for num_blocks, num_tokens, origin in rows[_PROMPT].tolist():
            start, end = end, end + num_blocks
            if origin != NOBODY:  # It was counted on its way to the prefill worker.
                continue
            if sampled and bisect_left(sampled, start) < bisect_left(sampled, end):
                self._record(hashes[start:end], num_tokens)
            else:
                others.append(hashes[start:end])
                other_tokens += num_tokens
        if others:
            self._record(np.concatenate(others), other_tokens)

    def note_events(self, events: CacheEvents) -> None:
        """Stored events are all that the controller sees of the blocks of answers."""
        places = (self._curve.is_sampled(events.hashes) & (events.kinds == DEVICE_STORED)).nonzero()
        if len(places[0]):
            self._record(events.hashes[places], 0)

    def reset(self) -> None:
        self._earlier, self._curve = self.totals, CapacityCurve()

    def _record(self, hashes: Hashes, num_tokens: int) -> None:
        self._curve.record(hashes, num_tokens, self._block_size, self._capacity_blocks)


# Everything that the controller knows and decides, with no I/O and no clock of its own.

ASK_AGAIN_S = 1.0  # for a snapshot that has not come
# A pull rate that no pull has renewed for this long is forgotten. Otherwise one slow pull could
# rule out all later ones, and with them the measurement that would allow them again.
PULL_RATE_LIFE_S = 120.0


@dataclass(frozen=True, slots=True)
class WorkerView:
    member: Member
    stats: WorkerStats
    draining: bool
    indexed_blocks: int


@dataclass(slots=True)
class _ReportStream:
    """The reports of one epoch of one slot."""

    latest: WorkerReport
    heard_s: float
    pulled_s: float  # when its count of pulls last rose
    has_joined: bool = False  # its first snapshot is in
    needs_snapshot: bool = True
    asked_s: float = -math.inf


class ControllerState:
    """Times are seconds on any one clock that never goes back. For one thread."""

    def __init__(
        self,
        routing: Routing | Rule,
        block_size: int,
        hang_timeout_s: float,
        groups: CacheGroups = FULL_ONLY,
        num_prefill_workers: int = 0,
    ) -> None:
        """The slots below `num_prefill_workers` only compute prompts; see `place`."""
        self._hang_timeout_s = hang_timeout_s
        self.block_size = block_size
        self.index = PrefixIndex(groups, block_size)
        self._placer = Placer(routing, block_size, self.index, num_prefill_workers)
        self._curve = FleetCurve(block_size)
        self._streams: dict[int, _ReportStream] = {}
        self._epochs: dict[int, int] = {}  # outlive the streams, so that no old epoch comes back
        self._num_events = self._num_gap_repairs = self._num_drift_repairs = 0

    def apply(self, report: WorkerReport, now: float) -> bool:
        """Takes a worker's report. True means: ask that worker for a snapshot."""
        slot, epoch = report.member.worker_id, report.member.epoch
        if not 0 <= slot < MAX_WORKERS:
            raise ValueError(f"Worker slot {slot} is not below {MAX_WORKERS}.")
        if epoch < self._epochs.get(slot, epoch):
            return False
        if epoch != self._epochs.get(slot):
            self._remove(slot)
            self._epochs[slot] = epoch
        stream = self._streams.get(slot)
        if stream is None:
            stream = self._streams[slot] = _ReportStream(report, now, now)
        elif report.sequence <= stream.latest.sequence:
            return False
        self._apply_events(stream, report)
        self._apply_load(stream, report, now)
        if stream.needs_snapshot and now - stream.asked_s >= ASK_AGAIN_S:
            stream.asked_s = now
            return True
        return False

    def place(self, request: PlaceRequest, now: float) -> Placement | None:
        """None when no worker can take the request.

        If the placement `is_prefill_only`, its worker computes the prompt and one token. The caller
        then places the rest under a new key, with that token counted in `num_tokens` and with
        `prefilled_on` set, and gets a decode worker whose hint has it pull the prompt's blocks.
        `split.pays` decides, from the workers' sequences, queues and measured rates. While no
        decode worker is up, prefill workers take whole requests. Only cache-aware routing splits.
        """
        ((_, placement),) = self.place_all(Questions.of([request]), now).placements()
        return placement

    def place_all(self, questions: Questions, now: float) -> Answers:
        """As `place` would one after another, at a fraction of the cost."""
        answers = self._placer.place(questions, now)
        if answers.members:
            self._curve.note_prompts(questions)
        return answers

    def match(self, hashes: Hashes) -> Match:
        """The index alone may not know all that is expected."""
        return self._placer.match(hashes)

    def release(self, *keys: int) -> None:
        """Forgets placements that never reached their workers."""
        self._placer.flights.note((), keys)

    def disconnect(self, member: Member) -> None:
        """Forgets a worker whose stream has ended. It can join again with a snapshot."""
        if self._epochs.get(member.worker_id) == member.epoch:
            self._remove(member.worker_id)

    def expire(self, now: float) -> list[Member]:
        """Forgets stale placements and silent workers, and returns those workers."""
        self._placer.flights.expire(now, self._hang_timeout_s)
        streams = self._streams.values()
        silent = [s.latest.member for s in streams if now - s.heard_s > self._hang_timeout_s]
        for member in silent:
            self._remove(member.worker_id)
        return silent

    def reset(self) -> None:
        """Empties the index, its promises and its memory of evictions; call it after the workers.

        Each worker is then asked for a snapshot, in case it has stored something since.
        """
        self._placer.reset()
        self._curve.reset()
        self.index.clear()
        for stream in self._streams.values():
            stream.needs_snapshot, stream.asked_s = True, -math.inf

    def members(self) -> tuple[Member, ...]:
        """The workers that take requests, by slot."""
        return tuple(report.member for report in self._joined() if not report.draining)

    def workers(self) -> tuple[WorkerView, ...]:
        """The workers whose blocks are in the index, by slot."""
        return tuple(
            WorkerView(
                r.member, r.news.stats, r.draining, self.index.num_entries(r.member.worker_id)
            )
            for r in self._joined()
        )

    def index_stats(self) -> IndexStats:
        prompt_tokens, *hit_tokens = self._curve.totals
        return IndexStats(
            entries=self.index.num_entries(),
            lag_s=max((report.age_s for report in self._joined()), default=0.0),
            events=self._num_events,
            gap_repairs=self._num_gap_repairs,
            drift_repairs=self._num_drift_repairs,
            curve_prompt_tokens=prompt_tokens,
            curve_hit_tokens=tuple(hit_tokens),
        )

    def check_invariants(self) -> None:
        self.index.check_invariants()
        self._placer.flights.check_invariants()
        assert self.index.num_entries() == sum(view.indexed_blocks for view in self.workers())

    def _apply_events(self, stream: _ReportStream, report: WorkerReport) -> None:
        """After a gap the events are still applied, since most of them are still true."""
        slot, news = report.member.worker_id, report.news
        if news.is_snapshot:
            self.index.drop(slot)
            self._curve.add_worker(slot, news.stats)
            stream.has_joined, stream.needs_snapshot, stream.asked_s = True, False, -math.inf
        elif report.sequence != stream.latest.sequence + 1 and not stream.needs_snapshot:
            stream.needs_snapshot = True
            self._num_gap_repairs += 1
        if stream.has_joined and len(news.events):
            self.index.apply(slot, news.events)
            self._num_events += len(news.events)
            if not news.is_snapshot:
                self._curve.note_events(news.events)
        has_drifted = news.digest is not None and news.digest != self.index.digest(slot)
        if has_drifted and not stream.needs_snapshot:
            stream.needs_snapshot = True
            self._num_drift_repairs += 1

    def _apply_load(self, stream: _ReportStream, report: WorkerReport, now: float) -> None:
        stats = report.news.stats
        if stats.pulls != stream.latest.news.stats.pulls:
            stream.pulled_s = now
        if stats.pull_tokens_per_s and now - stream.pulled_s > PULL_RATE_LIFE_S:
            stats = replace(stats, pull_tokens_per_s=0.0)
        stream.latest, stream.heard_s = report, now
        self._placer.flights.note(report.news.accepted, report.news.settled)
        if stream.has_joined:
            self._placer.update(report.member, stats, accepts=not report.draining)

    def _remove(self, slot: int) -> None:
        if self._streams.pop(slot, None):
            self._placer.remove(slot)
            self._curve.remove_worker(slot)
            self.index.drop(slot)

    def _joined(self) -> list[WorkerReport]:
        return [s.latest for _, s in sorted(self._streams.items()) if s.has_joined]
