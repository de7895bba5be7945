"""Defines a trace of requests, and reads one: Mooncake's JSON lines, with or without our fields."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import numpy as np
import orjson

from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.arrays import Hashes, Words
from warmfleet.core.errors import ConfigError
from warmfleet.core.textfile import (
    Line,
    Source,
    as_integers,
    name_of,
    one_object_a_line,
    read_lines,
)
from warmfleet.simulator.options import MAX_TOKENS, TimeUnit

FORMAT_VERSION = 1
MOONCAKE_BLOCK_SIZE = 512
BAILIAN_BLOCK_SIZE = 16
MAX_ARRIVAL_S = 1e12
STOPS = {END_TURN: "end_turn", TOOL_USE: "tool_use"}

_REQUIRED_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_BAILIAN_FIELDS = {"chat_id", "parent_chat_id"}
_QUOTED_NUMBER = re.compile(r"\s*[0-9]{1,20}(\.[0-9]{1,20})?\s*")
_QUOTED_INTEGER = re.compile(r"-?[0-9]{1,20}")
_COLUMN_SEPARATOR = re.compile(r"[,;|\t]")
_MAX_TITLE_LINES = 5  # above the header of a table
# Two large odd numbers, one for each word of a hash.
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)

_UNITS_PER_SECOND: Mapping[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_UNIX_SECONDS = (1e9, 4e9)  # from the year 2001 to 2096
_LEAST_UNIX_MICROSECONDS = 1e15
# Mean gaps between requests below which seconds are as likely as milliseconds. Fractions are a
# sign of seconds in themselves, so their limit is the wider one.
_DOUBTFUL_GAP_WITH_FRACTIONS = 100
_DOUBTFUL_GAP = 1
_MAX_BURST_REQUESTS = 100  # So few may arrive at any rate.


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """Describes one request of a trace by its lengths and its block hashes, with no text."""

    arrival_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    # The prompt's `num_prompt_tokens // block_size` full blocks, and then, where the trace knows
    # them, the blocks that the output filled.
    hashes: Hashes
    ending: int = UNFINISHED  # how its turn ended, which eviction learns from


@dataclass(frozen=True, slots=True)
class Trace:
    """Holds the requests to replay, and the block size that their hashes were made with."""

    block_size: int
    requests: tuple[TraceRequest, ...]  # by arrival, the first at 0
    is_unit_assumed: bool = False  # Nothing said that its timestamps were milliseconds.

    @staticmethod
    def of(block_size: int, requests: Iterable[TraceRequest]) -> "Trace":
        """Returns a trace of `requests`, sorted by arrival and shifted to begin at 0."""
        ordered = sorted(requests, key=attrgetter("arrival_s"))
        start_s = ordered[0].arrival_s
        shifted = (replace(each, arrival_s=each.arrival_s - start_s) for each in ordered)
        return Trace(block_size, tuple(shifted))

    @property
    def num_prompt_tokens(self) -> int:
        """Returns the length of all prompts together."""
        return sum(request.num_prompt_tokens for request in self.requests)

    @property
    def duration_s(self) -> float:
        """Returns the time from the first arrival to the last."""
        return self.requests[-1].arrival_s

    def sped_up(self, factor: float) -> "Trace":
        """Returns the same trace, with its requests arriving `factor` times as fast."""
        requests = tuple(replace(each, arrival_s=each.arrival_s / factor) for each in self.requests)
        return replace(self, requests=requests)


def chain(ids: Words) -> Hashes:
    """Turns a prompt's block ids into hashes that each cover all the ids up to their own.

    So [1, 2, 3] and [1, 9, 3] share only their first hash. Each id is mixed with its position,
    and a running sum then makes the chain without a loop in Python.
    """
    positions = np.arange(1, len(ids) + 1, dtype=np.uint64)
    mixed_ids = _scramble(ids[:, None] + _MULTIPLIERS)  # [blocks, 2]
    links = _scramble(mixed_ids + positions[:, None] * _MULTIPLIERS)
    return _scramble(np.cumsum(links, axis=0, dtype=np.uint64))


def _scramble(words: Words) -> Words:
    """Mixes the bits of each word of a [blocks, 2] array."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(31))) * _MULTIPLIERS
    return words ^ (words >> np.uint64(29))


def read_trace(
    source: Source, block_size: int | None = None, timestamp_unit: TimeUnit | None = None
) -> Trace:
    """Reads a whole trace, or raises a `ConfigError` that names its first bad line.

    `block_size` and `timestamp_unit` are for a file that does not state its own. They default to
    Mooncake's, but a file whose unit is in doubt is refused.
    """
    name = name_of(source)
    requests = []
    stamps = []
    for line in _unless_a_table(one_object_a_line(read_lines(source), name), name):
        try:
            record = _record(line)
            block_size = _block_size(record, block_size)
            stamps.append(_timestamp(record))
            requests.append(_request(record, block_size))
        except _BadLineError as error:
            raise ConfigError(f"{name}: line {line.number} {error}.") from None
    if block_size is None or not requests:
        raise ConfigError(f"{name} holds no request.")

    # Only all the timestamps together can cast doubt on their unit, so arrivals are set last.
    unit = _unit_of(name, stamps, timestamp_unit)
    arrivals_s = [stamp.value / _UNITS_PER_SECOND[unit or "ms"] for stamp in stamps]
    if max(arrivals_s) > MAX_ARRIVAL_S:
        raise ConfigError(f"{name} has a `timestamp` of more than {MAX_ARRIVAL_S:g} seconds.")
    pairs = zip(requests, arrivals_s, strict=True)
    timed = (replace(request, arrival_s=arrival_s) for request, arrival_s in pairs)
    return replace(Trace.of(block_size, timed), is_unit_assumed=unit is None)


def _unless_a_table(lines: Iterator[Line], name: str) -> Iterator[Line]:
    """Passes `lines` on, unless they are a CSV file, such as Azure's or BurstGPT's traces."""
    head = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    rows = [line.text.strip() for line in head]
    has_json = any(row.startswith(("{", "[")) for row in rows)
    if has_json or not any(map(_COLUMN_SEPARATOR.search, rows)):
        return itertools.chain(head, lines)
    form = "a trace has a JSON object on each line, with `" + "`, `".join(_REQUIRED_FIELDS) + "`"
    if any("hash_ids" in row for row in rows):
        raise ConfigError(f"{name} is a CSV table, but {form}.")
    raise ConfigError(
        f"{name} is a CSV table with no `hash_ids`, so it does not say which prompts share a "
        f"prefix; {form}, and --workload generates traffic in place of one."
    )


@dataclass(frozen=True, slots=True)
class _Timestamp:
    """Holds one line's `timestamp`, and what that line says about its unit."""

    value: float
    unit: TimeUnit | None = None  # seconds for a date, and milliseconds on a line with a `version`
    doubt: str | None = None  # why its line may not count milliseconds; it follows "since"


def _unit_of(name: str, stamps: Sequence[_Timestamp], given: TimeUnit | None) -> TimeUnit | None:
    """Returns the unit that the trace `name` states or that is `given`.

    It returns None if there is neither, and nothing speaks against Mooncake's milliseconds.

    Other traces with the very same fields count seconds. A wrong unit changes the load a
    thousandfold, so a trace that may well be in another unit is refused until its unit is given.
    """
    stated = {stamp.unit for stamp in stamps}
    if "s" in stated and len(stated) > 1:
        raise ConfigError(f"{name} has both dates and numbers as its `timestamp`.")
    if unit := next(filter(None, stated), None):
        if given not in (None, unit):
            raise ConfigError(f"{name} states the unit of its timestamps; drop --timestamp-unit.")
        return unit
    if given is not None:
        return given
    if doubt := _doubt_about(stamps):
        raise ConfigError(
            f"{name} does not state the unit of `timestamp`, which may not be milliseconds, since "
            f"{doubt}; pass --timestamp-unit with s for seconds, or with ms, us or ns."
        )
    return None


def _doubt_about(stamps: Sequence[_Timestamp]) -> str | None:
    """Returns a reason to think that the timestamps are not milliseconds, if there is one."""
    for stamp in stamps:
        if stamp.doubt:
            return stamp.doubt
    values = [stamp.value for stamp in stamps]
    first = min(values)
    last = max(values)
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


class _BadLineError(Exception):
    """A line cannot be read as a request. The message completes "line 7 ..."."""


def _record(line: Line) -> dict[str, Any]:
    """Parses a line into its fields, without nulls, and checks that the required ones are there."""
    if line.problem:
        raise _BadLineError(line.problem)
    try:
        record = orjson.loads(line.text)
    except orjson.JSONDecodeError as error:
        raise _BadLineError(f"is not JSON ({error.msg}, at column {error.colno})") from None
    if not isinstance(record, dict):
        raise _BadLineError("is not a JSON object; a trace has one request on each line")
    record = {name: as_integers(value) for name, value in record.items() if value is not None}
    version = _count(record, "version", 1) if "version" in record else FORMAT_VERSION
    if version > FORMAT_VERSION:
        raise _BadLineError(f"is in format version {version}, which needs a newer warmfleet")
    if missing := [f"`{name}`" for name in _REQUIRED_FIELDS if name not in record]:
        raise _BadLineError(f"has no {' and no '.join(missing)}")
    if isinstance(record["hash_ids"], dict):
        raise _BadLineError(
            "has `hash_ids` for the parts of its prompt, as RAGPulse's trace does, and lacks the "
            "lengths of those parts; a trace needs a list with an id for each block of "
            "--block-size tokens"
        )
    return record


def _block_size(record: dict[str, Any], expected: int | None) -> int:
    """Returns a line's block size, which must equal that given or that of earlier lines."""
    if "block_size" not in record:
        default = BAILIAN_BLOCK_SIZE if _is_bailian(record) else MOONCAKE_BLOCK_SIZE
        return expected or default
    stated = _count(record, "block_size", 1)
    if expected not in (None, stated):
        raise _BadLineError(f"was recorded with blocks of {stated} tokens, not {expected}")
    return stated


def _is_bailian(record: dict[str, Any]) -> bool:
    return record.keys() >= _BAILIAN_FIELDS


def _timestamp(record: dict[str, Any]) -> _Timestamp:
    """Reads a line's `timestamp`: a number, a number in quotes, or a date."""
    value = record["timestamp"]
    doubt = None
    if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value):
        value = float(value)
        doubt = "it is in quotes, as RAGPulse writes seconds"
    elif isinstance(value, str):
        with contextlib.suppress(ValueError):
            date = datetime.fromisoformat(value.strip())
            return _Timestamp(date.replace(tzinfo=date.tzinfo or UTC).timestamp(), "s")
    if type(value) not in (int, float) or value < 0:
        raise _BadLineError("needs a `timestamp` that is a number, 0 or more, or an ISO 8601 date")
    if "version" in record:
        return _Timestamp(value, "ms")
    if _is_bailian(record):
        doubt = "it has the fields of Bailian's traces, which count seconds"
    return _Timestamp(value, doubt=doubt)


def _request(record: dict[str, Any], block_size: int) -> TraceRequest:
    """Returns all of a request but its time of arrival."""
    num_prompt = _count(record, "input_length", 1)
    num_output = _count(record, "output_length", 0)
    ids = _ids(record, "hash_ids")
    num_full = num_prompt // block_size
    # A last, partial block may have an id or not. It is never reused.
    if not num_full <= len(ids) <= -(-num_prompt // block_size):
        raise _BadLineError(
            f"has {len(ids)} `hash_ids` for {num_prompt} tokens, which does not fit blocks of "
            f"{block_size}; --block-size must be the size that the trace was made with"
        )
    ids = ids[:num_full]
    if "output_hash_ids" in record:
        ids += _ids(record, "output_hash_ids")
    # The last token of an output never enters the model, so it fills no block.
    ids = ids[: (num_prompt + max(num_output - 1, 0)) // block_size]
    hashes = chain(np.array([each % 2**64 for each in ids], np.uint64))
    return TraceRequest(0.0, num_prompt, num_output, hashes, _ending(record))


def _ending(record: dict[str, Any]) -> int:
    """Returns how a line's turn ended. Other tools have their own `stop`s, which are ignored."""
    for ending, name in STOPS.items():
        if record.get("stop") == name:
            return ending
    return UNFINISHED


def _count(record: dict[str, Any], name: str, least: int) -> int:
    """Reads a field that must be a whole number, `least` or more."""
    value = _unquoted(record[name])
    if type(value) is not int or not least <= value <= MAX_TOKENS:
        raise _BadLineError(f"needs a whole number from {least} to {MAX_TOKENS:,} as `{name}`")
    return value


def _ids(record: dict[str, Any], name: str) -> list[int]:
    """Reads a field that must be a list of block ids."""
    value = record[name]
    ids = list(map(_unquoted, value)) if isinstance(value, list) else None
    if ids is None or any(type(each) is not int for each in ids):
        raise _BadLineError(f"needs a list of 64-bit integers as `{name}`")
    return ids


def _unquoted(value: Any) -> Any:
    """Returns 3 for "3", as some exporters write every number, and any other value as it is."""
    return int(value) if isinstance(value, str) and _QUOTED_INTEGER.fullmatch(value) else value
