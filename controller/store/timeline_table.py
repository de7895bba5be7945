"""A fleet's table of recent requests, from all its gateways. It does no I/O, and holds no text."""

import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from warmfleet.controller.store.timeline_history import TrafficHistory, TrafficTally
from warmfleet.controller.store.timeline_prefixes import PromptPath, shared_prefixes
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts
from warmfleet.wire.advice import MissCause
from warmfleet.wire.timeline import (
    MAX_TIMELINES,
    WINDOW_STEPS_S,
    Activity,
    EndedRequest,
    RequestQuery,
    TenantTraffic,
    loss_key,
)

FORGOTTEN_PLACE = "request_timelines"  # what `warmfleet forget` calls this table

_MAX_ORDERS = 4096
# So many of the latest requests give the prefixes and the times to a first token. More would hold
# up the store's other calls for too long.
_SAMPLED_ROWS = 2000


@dataclass(slots=True)
class TenantRefusals:
    """Counts the requests of one tenant that a gateway turned away for load."""

    tenant: str
    tenant_number: int
    overloaded: int = 0
    rate_limited: int = 0


class TimelineTable:
    """Keeps the last `MAX_TIMELINES` requests, and sums over a longer time than they cover.

    `read_causes` gives the totals of cache advice. The table notes them as time passes, so that it
    can say what changes in prompts have cost within a window.
    """

    def __init__(
        self,
        read_causes: Callable[[], Iterable[MissCause]] = tuple,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._read_causes = read_causes
        self._lost_at_last_batch: Mapping[str, int] = {}
        self._clock = clock
        self._rows: deque[EndedRequest] = deque(maxlen=MAX_TIMELINES)
        self._histories = {
            window_s: TrafficHistory(window_s, step_s)
            for window_s, step_s in WINDOW_STEPS_S.items()
        }
        self._orders: deque[tuple[float, ForgetOrder]] = deque(maxlen=_MAX_ORDERS)  # with times

    def add(
        self, requests: Iterable[EndedRequest], refusals: Iterable[TenantRefusals] = ()
    ) -> None:
        """Adds a gateway's batch."""
        tallies: dict[str, TrafficTally] = {}
        for refusal in refusals:
            tallies[refusal.tenant] = TrafficTally(
                refusal.tenant_number,
                overloaded=refusal.overloaded,
                rate_limited=refusal.rate_limited,
            )
        for request in requests:
            if self._was_forgotten(request):
                continue
            if request.tenant not in tallies:
                tallies[request.tenant] = TrafficTally(request.owner.tenant)
            tallies[request.tenant].count(request)
            if not request.keeps_nothing:
                self._rows.append(request)
        now_unix_s = self._clock()
        for history in self._histories.values():
            history.add(tallies, self._lost_at_last_batch, now_unix_s)
        self._lost_at_last_batch = self._lost_tokens()

    def find(self, query: RequestQuery) -> list[EndedRequest]:
        """Returns the requests that the query picks, in its order."""
        rows: Iterable[EndedRequest] = self._rows
        if query.request_id:
            rows = (row for row in rows if query.request_id in (row.request_id, row.trace_id))
        if query.tenant is not None:
            rows = (row for row in rows if row.tenant == query.tenant)

        def rank(row: EndedRequest) -> float:
            marks = row.marks
            return query.rank(row.arrived_unix_s, marks.ttft_s, marks.ended_s - marks.arrived_s)

        return heapq.nlargest(query.max_results, rows, key=rank)

    def activity(self, window_s: int, block_size: int) -> Activity:
        """Sums up the last `window_s` seconds, which must be one of `WINDOW_STEPS_S`."""
        now_unix_s = self._clock()
        history = self._histories[window_s]
        start_unix_s = history.start_unix_s(now_unix_s)
        ttfts_s: defaultdict[str, list[float]] = defaultdict(list)  # by tenant
        paths = []
        for row in itertools.islice(reversed(self._rows), _SAMPLED_ROWS):
            if row.arrived_unix_s < start_unix_s or row.cache_report is None:
                continue
            paths.append(
                PromptPath(row.prefix_path, row.tenant, row.cache_report.num_cached_tokens)
            )
            ttft_s = row.marks.ttft_s
            if ttft_s is not None:
                ttfts_s[row.tenant].append(ttft_s)
        all_ttfts_s = [ttft_s for of_tenant in ttfts_s.values() for ttft_s in of_tenant]
        return Activity(
            start_unix_s=start_unix_s,
            step_s=history.step_s,
            periods=history.by_period(now_unix_s),
            tenants=tuple(
                TenantTraffic(
                    tenant, tally.tenant_number, tally.traffic(), _quantile(ttfts_s[tenant], 0.5)
                )
                for tenant, tally in history.by_tenant(now_unix_s).items()
            ),
            lost_tokens=self._lost_since(history.lost_before(now_unix_s)),
            prefixes=shared_prefixes(paths, block_size),
            median_ttft_s=_quantile(all_ttfts_s, 0.5),
            p90_ttft_s=_quantile(all_ttfts_s, 0.9),
        )

    def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes the order's requests, and keeps out those of them that have not ended yet."""
        self._orders.append((self._clock(), order))
        kept = [row for row in self._rows if not order.covers(row.owner)]
        num_forgotten = len(self._rows) - len(kept)
        self._rows = deque(kept, MAX_TIMELINES)
        if order.salt is None and order.tenant is not None:
            for history in self._histories.values():
                history.forget_tenant(order.tenant)
        return {FORGOTTEN_PLACE: num_forgotten}

    def _lost_tokens(self) -> dict[str, int]:
        return {loss_key(cause): cause.lost_tokens for cause in self._read_causes()}

    def _lost_since(self, before: Mapping[str, int] | None) -> dict[str, int]:
        """Returns what each of the advice's totals has risen by."""
        if before is None:
            return {}
        return {
            key: max(total - before.get(key, 0), 0) for key, total in self._lost_tokens().items()
        }

    def _was_forgotten(self, request: EndedRequest) -> bool:
        """Says whether an order that covers the request was given after it arrived."""
        for given_unix_s, order in reversed(self._orders):
            if given_unix_s < request.arrived_unix_s:
                break
            if order.covers(request.owner):
                return True
        return False


def _quantile(values: Sequence[float], level: float) -> float | None:
    return sorted(values)[int(level * len(values))] if values else None
