"""A trace of requests, and its reader: Mooncake's JSON lines, plain or with our added fields."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import orjson

from warmfleet.cache.outlooks import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.arrays import Hashes, Words
from warmfleet.core.errors import ConfigError
from warmfleet.core.json_lines import as_integers, one_object_a_line
from warmfleet.core.textfile import Line, Source, name_of, read_lines
from warmfleet.simulator.options import MAX_TOKENS

FORMAT_VERSION = 1
MOONCAKE_BLOCK_SIZE = 512
MAX_TIMESTAMP_MS = 1e15
STOPS = {END_TURN: "end_turn", TOOL_USE: "tool_use"}

_LANES = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    # The prompt's `num_prompt_tokens // block_size` full blocks, and then, where the trace knows
    # them, the blocks that the output filled.
    hashes: Hashes
    ending: int = UNFINISHED


@dataclass(frozen=True, slots=True)
class Trace:
    block_size: int
    requests: tuple[TraceRequest, ...]  # by arrival, the first at 0

    @staticmethod
    def of(block_size: int, requests: Iterable[TraceRequest]) -> "Trace":
        ordered = sorted(requests, key=attrgetter("arrival_s"))
        start_s = ordered[0].arrival_s
        return Trace(
            block_size, tuple(replace(r, arrival_s=r.arrival_s - start_s) for r in ordered)
        )

    @property
    def num_prompt_tokens(self) -> int:
        return sum(request.num_prompt_tokens for request in self.requests)

    @property
    def duration_s(self) -> float:
        return self.requests[-1].arrival_s

    def sped_up(self, factor: float) -> "Trace":
        requests = tuple(replace(r, arrival_s=r.arrival_s / factor) for r in self.requests)
        return Trace(self.block_size, requests)


def chain(ids: Words) -> Hashes:
    """Hashes that are equal exactly where the ids are equal from the first on."""
    positions = np.arange(1, len(ids) + 1, dtype=np.uint64)
    links = _scramble(_scramble(ids[:, None] + _LANES) + positions[:, None] * _LANES)
    return _scramble(np.cumsum(links, axis=0, dtype=np.uint64))


def _scramble(words: Words) -> Words:
    for _ in range(2):
        words = (words ^ (words >> np.uint64(31))) * _LANES
    return words ^ (words >> np.uint64(29))


def read_trace(source: Source, block_size: int | None = None) -> Trace:
    """Reads a whole trace, or raises a `ConfigError` that names its first bad line.

    `block_size` is for a file that does not state its own, and defaults to Mooncake's.
    """
    requests = []
    for line in one_object_a_line(read_lines(source), name_of(source)):
        try:
            record = _record(line)
            block_size = _block_size(record, block_size)
            requests.append(_request(record, block_size))
        except _BadLineError as error:
            raise ConfigError(f"{name_of(source)}: line {line.number} {error}.") from None
    if block_size is None or not requests:
        raise ConfigError(f"{name_of(source)} holds no request.")
    return Trace.of(block_size, requests)


class _BadLineError(Exception):
    """Its message completes "line 7 ..."."""


def _record(line: Line) -> dict[str, Any]:
    if line.problem:
        raise _BadLineError(line.problem)
    try:
        record = orjson.loads(line.text)
    except orjson.JSONDecodeError as error:
        raise _BadLineError(f"is not JSON ({error.msg}, at column {error.colno})") from None
    if not isinstance(record, dict):
        raise _BadLineError("is not a JSON object; a trace has one request on each line")
    record = {name: as_integers(value) for name, value in record.items() if value is not None}
    if "version" in record and (version := _count(record, "version", 1)) > FORMAT_VERSION:
        raise _BadLineError(f"is in format version {version}, which needs a newer warmfleet")
    return record


def _block_size(record: dict[str, Any], expected: int | None) -> int:
    if "block_size" not in record:
        return expected or MOONCAKE_BLOCK_SIZE
    stated = _count(record, "block_size", 1)
    if expected not in (None, stated):
        raise _BadLineError(f"was recorded with blocks of {stated} tokens, not {expected}")
    return stated


def _request(record: dict[str, Any], block_size: int) -> TraceRequest:
    timestamp = _field(record, "timestamp")
    if type(timestamp) not in (int, float) or not 0 <= timestamp <= MAX_TIMESTAMP_MS:
        raise _BadLineError("needs a `timestamp` that is a number of milliseconds, 0 or more")
    num_prompt = _count(record, "input_length", 1)
    num_output = _count(record, "output_length", 0)
    ids = _ids(record, "hash_ids")
    num_full = num_prompt // block_size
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
    return TraceRequest(timestamp / 1000, num_prompt, num_output, hashes, _ending(record))


def _ending(record: dict[str, Any]) -> int:
    """Any other `stop` says nothing: the field was once ignored, and other tools have their own."""
    return next((key for key, name in STOPS.items() if name == record.get("stop")), UNFINISHED)


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise _BadLineError(f"has no `{name}`")
    return record[name]


def _count(record: dict[str, Any], name: str, least: int) -> int:
    value = _field(record, name)
    if type(value) is not int or not least <= value <= MAX_TOKENS:
        raise _BadLineError(f"needs a whole number from {least} to {MAX_TOKENS:,} as `{name}`")
    return value


def _ids(record: dict[str, Any], name: str) -> list[int]:
    ids = _field(record, name)
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise _BadLineError(f"needs a list of 64-bit integers as `{name}`")
    return ids
