"""Sums a fleet's requests by period and tenant, for the console's view of the last hours."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields

from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.timeline import OTHER_TENANTS, EndedRequest, Traffic

MAX_PERIOD_TENANTS = 128  # Later ones of a period are summed as `OTHER_TENANTS`.

_OUTCOMES = tuple(each.name for each in fields(CacheReport))
_counts_of = operator.attrgetter(*_OUTCOMES)


@dataclass(slots=True)
class TrafficTally:
    """Is a `Traffic` that is still being added to."""

    tenant_number: int | None = None  # by which an order to forget names its tenant
    requests: int = 0
    failed: int = 0
    overloaded: int = 0
    rate_limited: int = 0
    generated_tokens: int = 0
    prompt_tokens: list[int] = field(default_factory=lambda: [0] * len(_OUTCOMES))

    def count(self, request: EndedRequest) -> None:
        """Adds one request."""
        self.requests += 1
        self.failed += request.outcome in ("failed", "deadline")
        self.generated_tokens += request.generated_tokens
        if request.cache_report is not None:
            self._add_prompt_tokens(_counts_of(request.cache_report))

    def add(self, other: Traffic) -> None:
        """Adds requests that have been summed already."""
        self.requests += other.requests
        self.failed += other.failed
        self.overloaded += other.overloaded
        self.rate_limited += other.rate_limited
        self.generated_tokens += other.generated_tokens
        self._add_prompt_tokens(_counts_of(other.prompt_tokens))

    def traffic(self) -> Traffic:
        """Returns the sums so far."""
        return Traffic(
            requests=self.requests,
            failed=self.failed,
            overloaded=self.overloaded,
            rate_limited=self.rate_limited,
            generated_tokens=self.generated_tokens,
            prompt_tokens=CacheReport(*self.prompt_tokens),
        )

    def _add_prompt_tokens(self, counts: Iterable[int]) -> None:
        self.prompt_tokens = list(map(operator.add, self.prompt_tokens, counts))


def sum_traffic(parts: Iterable[Traffic]) -> Traffic:
    """Returns the sum of several periods, or of several tenants."""
    total = TrafficTally()
    for part in parts:
        total.add(part)
    return total.traffic()


class TrafficHistory:
    """Keeps a tally for each tenant in each step of the last `window_s` seconds."""

    def __init__(self, window_s: int, step_s: int) -> None:
        self.step_s = step_s
        self._num_periods = window_s // step_s
        # By the period's number since 1970, and then by the tenant's name.
        self._periods: dict[int, dict[str, TrafficTally]] = {}
        self._lost_before: dict[int, Mapping[str, int]] = {}  # by the period's number

    def add(
        self, tallies: Mapping[str, TrafficTally], lost_before: Mapping[str, int], now_unix_s: float
    ) -> None:
        """Adds tallies, which are by tenant, to the present period.

        `lost_before` has the tokens that cache advice had counted as lost before these requests.
        """
        window = self._window(now_unix_s)
        if window[-1] not in self._periods:
            self._periods = {key: self._periods[key] for key in window if key in self._periods}
            self._lost_before = {key: self._lost_before[key] for key in self._periods}
            self._lost_before[window[-1]] = lost_before
        period = self._periods.setdefault(window[-1], {})
        for tenant, tally in tallies.items():
            if tenant in period or len(period) < MAX_PERIOD_TENANTS:
                period.setdefault(tenant, TrafficTally(tally.tenant_number)).add(tally.traffic())
            else:
                period.setdefault(OTHER_TENANTS, TrafficTally()).add(tally.traffic())

    def forget_tenant(self, tenant_number: int) -> None:
        """Takes a tenant's name off its counts. The fleet's totals stay as they were."""
        for period in self._periods.values():
            for tenant, tally in list(period.items()):
                if tally.tenant_number == tenant_number:
                    del period[tenant]
                    period.setdefault(OTHER_TENANTS, TrafficTally()).add(tally.traffic())

    def start_unix_s(self, now_unix_s: float) -> float:
        """Returns when the window's first period began."""
        return self._window(now_unix_s)[0] * self.step_s

    def by_period(self, now_unix_s: float) -> tuple[Traffic, ...]:
        """Returns the traffic of all tenants together, for each period of the window."""
        periods = (self._periods.get(number, {}) for number in self._window(now_unix_s))
        return tuple(sum_traffic(map(TrafficTally.traffic, each.values())) for each in periods)

    def lost_before(self, now_unix_s: float) -> Mapping[str, int] | None:
        """Returns the advice's totals before the window's first request, or None if it has none."""
        known = (number for number in self._window(now_unix_s) if number in self._lost_before)
        return next((self._lost_before[number] for number in known), None)

    def by_tenant(self, now_unix_s: float) -> dict[str, TrafficTally]:
        """Returns each tenant's tally over the whole window, the busiest first."""
        totals: dict[str, TrafficTally] = {}
        for number in self._window(now_unix_s):
            for tenant, tally in self._periods.get(number, {}).items():
                totals.setdefault(tenant, TrafficTally(tally.tenant_number)).add(tally.traffic())
        ranked = sorted(totals, key=lambda tenant: sum(totals[tenant].prompt_tokens), reverse=True)
        return {tenant: totals[tenant] for tenant in ranked}

    def _window(self, now_unix_s: float) -> range:
        present = int(now_unix_s // self.step_s)
        return range(present + 1 - self._num_periods, present + 1)
