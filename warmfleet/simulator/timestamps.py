"""Finds the unit of a trace's timestamps.

Mooncake's traces count milliseconds, and others with the very same fields count seconds. A wrong
unit changes the load a thousandfold, so a trace that may well be in another unit is refused until
its unit is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warmfleet.core.errors import ConfigError
from warmfleet.simulator.options import TimeUnit

UNITS_PER_SECOND: Mapping[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_UNIX_SECONDS = (1e9, 4e9)  # from the year 2001 to 2096
_LEAST_UNIX_MICROSECONDS = 1e15
# Mean gaps between requests below which seconds are as likely as milliseconds. Fractions are a
# sign of seconds in themselves, so their limit is the wider one.
_DOUBTFUL_GAP_WITH_FRACTIONS = 100
_DOUBTFUL_GAP = 1
_MAX_BURST_REQUESTS = 100  # So few may arrive at any rate.


@dataclass(frozen=True, slots=True)
class Timestamp:
    value: float
    unit: TimeUnit | None = None  # seconds for a date, and milliseconds on a line with a `version`
    doubt: str | None = None  # why its line may not count milliseconds; it follows "since"


def unit_of(name: str, stamps: Sequence[Timestamp], given: TimeUnit | None) -> TimeUnit | None:
    """Returns the unit that the trace `name` states or that is `given`.

    It returns None if there is neither, and nothing speaks against Mooncake's milliseconds.
    """
    stated = {stamp.unit for stamp in stamps}
    if "s" in stated and len(stated) > 1:
        raise ConfigError(f"{name} has both dates and numbers as its `timestamp`.")
    if unit := next(filter(None, stated), None):
        if given not in (None, unit):
            raise ConfigError(f"{name} states the unit of its timestamps; drop --timestamp-unit.")
        return unit
    if given is None and (doubt := _doubt_about(stamps)):
        raise ConfigError(
            f"{name} does not state the unit of `timestamp`, which may not be milliseconds, since "
            f"{doubt}; pass --timestamp-unit with s for seconds, or with ms, us or ns."
        )
    return given


def _doubt_about(stamps: Sequence[Timestamp]) -> str | None:
    for stamp in stamps:
        if stamp.doubt:
            return stamp.doubt
    values = [stamp.value for stamp in stamps]
    first, last = min(values), max(values)
    if _UNIX_SECONDS[0] <= first and last <= _UNIX_SECONDS[1]:
        return "its values look like Unix time in seconds"
    if last >= _LEAST_UNIX_MICROSECONDS:
        return "its values look like Unix time in microseconds or nanoseconds"
    if first == last:  # Then the unit changes nothing.
        return None
    mean_gap = (last - first) / (len(values) - 1)
    if any(value % 1 for value in values):
        is_doubtful = mean_gap < _DOUBTFUL_GAP_WITH_FRACTIONS
    else:
        is_doubtful = mean_gap < _DOUBTFUL_GAP and len(values) > _MAX_BURST_REQUESTS
    if is_doubtful:
        return f"its {len(values):,} requests would then arrive in {(last - first) / 1000:.3g} s"
    return None
