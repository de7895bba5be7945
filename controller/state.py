"""Everything that the controller knows and decides, with no I/O and no clock of its own."""

import math
from dataclasses import dataclass, replace

from warmfleet.controller.curve import FleetCurve
from warmfleet.controller.index import Match, PrefixIndex
from warmfleet.controller.placement import Placer, Rule
from warmfleet.core.arrays import Hashes
from warmfleet.core.options import MAX_WORKERS, Routing, SchedulingPolicy
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.wire.placement import Answers, Member, Placement, PlaceRequest, Questions
from warmfleet.wire.reports import WorkerReport, WorkerStats
from warmfleet.wire.status import IndexStats

ASK_AGAIN_S = 1.0  # for a snapshot that has not come
# A pull rate that no pull has renewed for this long is forgotten. Otherwise one slow pull could
# rule out all later ones, and with them the measurement that would allow them again.
PULL_RATE_LIFE_S = 120.0


@dataclass(frozen=True, slots=True)
class WorkerView:
    """Holds what the controller knows of one worker."""

    member: Member
    stats: WorkerStats
    draining: bool
    indexed_blocks: int


@dataclass(slots=True)
class _ReportStream:
    """Follows the reports of one run of one worker."""

    latest: WorkerReport
    heard_s: float
    pulled_s: float  # when its count of pulls last rose
    has_joined: bool = False  # Its first snapshot is in.
    needs_snapshot: bool = True
    asked_s: float = -math.inf  # when it was last asked for a snapshot


class ControllerState:
    """Builds the index from workers' reports, and places gateways' requests by it.

    Workers with ids below `num_prefill_workers` only compute prompts; see `place`. Times are
    seconds on any one clock that never goes back. Use it from one thread.
    """

    def __init__(
        self,
        routing: Routing | Rule,
        block_size: int,
        hang_timeout_s: float,
        groups: CacheGroups = FULL_ONLY,
        num_prefill_workers: int = 0,
        scheduling_policy: SchedulingPolicy = "cache-aware",
    ) -> None:
        self._hang_timeout_s = hang_timeout_s
        self.block_size = block_size
        self.index = PrefixIndex(groups, block_size)
        is_strict = scheduling_policy != "cache-aware"
        self._placer = Placer(routing, block_size, self.index, num_prefill_workers, is_strict)
        self._curve = FleetCurve(block_size)
        self._streams: dict[int, _ReportStream] = {}
        self._epochs: dict[int, int] = {}  # outlive the streams, so that no old epoch comes back
        self._num_events = 0
        self._num_gap_repairs = 0
        self._num_drift_repairs = 0

    def apply(self, report: WorkerReport, now: float) -> bool:
        """Takes a worker's report. Returns whether to ask that worker for a snapshot."""
        worker_id = report.member.worker_id
        epoch = report.member.epoch
        if not 0 <= worker_id < MAX_WORKERS:
            raise ValueError(f"Worker id {worker_id} is not below {MAX_WORKERS}.")
        if epoch < self._epochs.get(worker_id, epoch):
            return False
        if epoch != self._epochs.get(worker_id):  # It has started anew, with an empty pool.
            self._remove(worker_id)
            self._epochs[worker_id] = epoch
        stream = self._streams.get(worker_id)
        if stream is None:
            stream = _ReportStream(latest=report, heard_s=now, pulled_s=now)
            self._streams[worker_id] = stream
        elif report.sequence <= stream.latest.sequence:  # repeated, or overtaken
            return False
        self._apply_events(stream, report)
        self._apply_load(stream, report, now)
        if stream.needs_snapshot and now - stream.asked_s >= ASK_AGAIN_S:
            stream.asked_s = now
            return True
        return False

    def place(self, request: PlaceRequest, now: float) -> Placement | None:
        """Chooses a worker for a request, or returns None if no worker can take it.

        If the placement `is_prefill_only`, its worker computes the prompt and one token. The caller
        then places the rest under a new key, with that token counted in `num_tokens` and with
        `prefilled_on` set, and gets a decode worker whose hint has it pull the prompt's blocks.
        `split.pays` decides, from the workers' sequences, queues and measured rates. While no
        decode worker is up, prefill workers take whole requests. Only cache-aware routing splits.

        A request that `is_idle` goes to a worker with its longest prefix or to none, and changes
        nothing here. One that `keeps_nothing` is load until it has ended, and leaves no hash.
        """
        ((_, placement),) = self.place_all(Questions.of([request]), now).placements()
        return placement

    def place_all(self, questions: Questions, now: float) -> Answers:
        """Places a batch as `place` would one after another, at a fraction of the cost."""
        answers = self._placer.place(questions, now)
        if answers.members:
            self._curve.note_prompts(questions)
        return answers

    def match(self, hashes: Hashes) -> Match:
        """Matches a prompt, with the pending blocks that the index alone may not know yet."""
        return self._placer.match(hashes)

    def release(self, *keys: int) -> None:
        """Forgets placements that never reached their workers."""
        self._placer.flights.note(accepted=(), ended=keys)

    def disconnect(self, member: Member) -> None:
        """Forgets a worker whose stream has ended. It can join again with a snapshot."""
        if self._epochs.get(member.worker_id) == member.epoch:
            self._remove(member.worker_id)

    def expire(self, now: float) -> list[Member]:
        """Forgets stale placements and silent workers, and returns those workers."""
        self._placer.flights.expire(now, self._hang_timeout_s)
        silent = [
            stream.latest.member
            for stream in self._streams.values()
            if now - stream.heard_s > self._hang_timeout_s
        ]
        for member in silent:
            self._remove(member.worker_id)
        return silent

    def reset(self) -> None:
        """Empties the index and its memory of evictions. Call it once the workers are empty.

        Each worker is then asked for a snapshot, in case it has stored something since.
        """
        self._placer.reset()
        self._curve.reset()
        self.index.clear()
        for stream in self._streams.values():
            stream.needs_snapshot = True
            stream.asked_s = -math.inf

    def members(self) -> tuple[Member, ...]:
        """Returns the workers that take requests, in the order of their ids."""
        return tuple(report.member for report in self._joined() if not report.draining)

    def workers(self) -> tuple[WorkerView, ...]:
        """Returns the workers whose blocks are in the index, in the order of their ids."""
        return tuple(
            WorkerView(
                member=report.member,
                stats=report.news.stats,
                draining=report.draining,
                indexed_blocks=self.index.num_entries(report.member.worker_id),
            )
            for report in self._joined()
        )

    def index_stats(self) -> IndexStats:
        """Returns the index's figures and the capacity curve, for the status and for metrics."""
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
        """Asserts that the index, the flights and the list of workers agree."""
        self.index.check_invariants()
        self._placer.flights.check_invariants()
        assert self.index.num_entries() == sum(view.indexed_blocks for view in self.workers())

    def _apply_events(self, stream: _ReportStream, report: WorkerReport) -> None:
        """Applies a report to the index, and notices if the index has fallen out of step."""
        worker_id = report.member.worker_id
        news = report.news
        if news.is_snapshot:
            self.index.drop(worker_id)
            self._curve.add_worker(worker_id, news.stats)
            stream.has_joined = True
            stream.needs_snapshot = False
            stream.asked_s = -math.inf
        elif report.sequence != stream.latest.sequence + 1 and not stream.needs_snapshot:
            stream.needs_snapshot = True
            self._num_gap_repairs += 1
        # After a gap the events are still applied, since most of them are still true.
        if stream.has_joined and len(news.events):
            self.index.apply(worker_id, news.events)
            self._num_events += len(news.events)
            if not news.is_snapshot:
                self._curve.note_events(news.events)
        if news.stats.disk_id and len(news.events):
            self._placer.note_disk_events(news.stats.disk_id, news.events)
        has_drifted = news.digest is not None and news.digest != self.index.digest(worker_id)
        if has_drifted and not stream.needs_snapshot:
            stream.needs_snapshot = True
            self._num_drift_repairs += 1

    def _apply_load(self, stream: _ReportStream, report: WorkerReport, now: float) -> None:
        """Gives placement a report's load, and its news of flights."""
        stats = report.news.stats
        if stats.pulls != stream.latest.news.stats.pulls:
            stream.pulled_s = now
        if stats.pull_tokens_per_s and now - stream.pulled_s > PULL_RATE_LIFE_S:
            stats = replace(stats, pull_tokens_per_s=0.0)
        stream.latest = report
        stream.heard_s = now
        self._placer.flights.note(report.news.accepted, report.news.settled)
        if stream.has_joined:
            self._placer.update(report.member, stats, accepts=not report.draining)

    def _remove(self, worker_id: int) -> None:
        if self._streams.pop(worker_id, None):
            self._placer.remove(worker_id)
            self._curve.remove_worker(worker_id)
            self.index.drop(worker_id)

    def _joined(self) -> list[WorkerReport]:
        """Returns the latest report of each worker that has sent a snapshot."""
        return [stream.latest for _, stream in sorted(self._streams.items()) if stream.has_joined]
