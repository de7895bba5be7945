"""Keeps the numbers behind a gateway's metrics, in memory that all its processes can read.

Each process has a *row*, which only it writes. A row is a list of *entries*, each with a key and
`NUM_CELLS` numbers: one entry for each fleet, and one for each tenant of a fleet. A process adds an
entry when it first needs it, and a replacement goes on in the row of the dead one. So any process
can give the sums at once, and no sum ever falls, which Prometheus would take for a restart of all.
"""

import contextlib
import mmap
import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

from warmfleet.core.errors import StartupError
from warmfleet.core.ownership import number_of
from warmfleet.wire.timeline import OTHER_TENANTS

NUM_CELLS = 224
# Of a process, counting a tenant once for each model that it uses. Later ones share one label.
MAX_LABELLED_TENANTS = 256

Cells: TypeAlias = "memoryview[float]"

_MAX_FLEETS = 1024  # that a process may serve in its life
_KEY = struct.Struct("QQ256s")  # as `CounterKey`; a tenant's name has at most 63 characters
_ENTRY_BYTES = _KEY.size + 8 * NUM_CELLS
_MAX_ENTRIES = MAX_LABELLED_TENANTS + 2 * _MAX_FLEETS  # Each fleet may also have `OTHER_TENANTS`.
# A row starts with its number of entries. Pages that are never written take no memory.
_COUNT = struct.Struct("Q")
_ROW_BYTES = _COUNT.size + _MAX_ENTRIES * _ENTRY_BYTES


class CounterKey(NamedTuple):
    """Says whose numbers an entry holds. The entry of a whole fleet has no label."""

    fleet: int  # as `number_of` gives it
    tenant: int
    label: str

    @classmethod
    def of(cls, fleet_name: str, tenant: str = "", label: str = "") -> Self:
        """Returns the key of a fleet, or of one of its tenants."""
        return cls(number_of(fleet_name), number_of(tenant), label)


class Counters:
    """Hands out the cells of one process's row, and sums them over all rows."""

    def __init__(self, rows: Sequence[memoryview], own_row: int) -> None:
        self._rows = rows
        self._row = rows[own_row]
        self._own = dict(_entries(self._row))

    @classmethod
    def private(cls) -> Self:
        """Returns the counters of a gateway that has only one process."""
        return cls([memoryview(mmap.mmap(-1, _ROW_BYTES))], own_row=0)

    def of_fleet(self, fleet_name: str) -> Cells:
        """Returns the cells that count all of a fleet's requests."""
        key = CounterKey.of(fleet_name)
        if key not in self._own and sum(not each.label for each in self._own) >= _MAX_FLEETS:
            raise StartupError(
                f"This gateway has served {_MAX_FLEETS} models; restart it for more."
            )
        return self._cells(key)

    def of_tenant(self, fleet_name: str, tenant: str, label: str) -> Cells:
        """Returns the cells of a tenant, which are those of `OTHER_TENANTS` if it came too late."""
        key = CounterKey.of(fleet_name, tenant, label)
        num_labelled = sum(each.label not in ("", OTHER_TENANTS) for each in self._own)
        if key not in self._own and num_labelled >= MAX_LABELLED_TENANTS:
            key = CounterKey.of(fleet_name, OTHER_TENANTS, OTHER_TENANTS)
        return self._cells(key)

    def sums(self, fleet_name: str) -> dict[CounterKey, list[float]]:
        """Returns the numbers of a fleet and of each of its tenants, summed over all processes."""
        fleet = number_of(fleet_name)
        parts: dict[CounterKey, list[list[float]]] = {}
        for row in self._rows:
            for key, cells in _entries(row):
                if key.fleet == fleet:
                    parts.setdefault(key, []).append(list(cells))
        return {
            key: [sum(column) for column in zip(*rows, strict=True)] for key, rows in parts.items()
        }

    def _cells(self, key: CounterKey) -> Cells:
        if key not in self._own:
            entry = _entry(self._row, len(self._own))
            _KEY.pack_into(entry, 0, key.fleet, key.tenant, key.label.encode())
            self._own[key] = entry[_KEY.size :].cast("d")
            # The count is written last, so that a reader never meets half a key. `pack_into` would
            # first clear it.
            self._row[: _COUNT.size].cast("Q")[0] = len(self._own)
        return self._own[key]


def _entry(row: memoryview, index: int) -> memoryview:
    start = _COUNT.size + index * _ENTRY_BYTES
    return row[start : start + _ENTRY_BYTES]


def _entries(row: memoryview) -> Iterator[tuple[CounterKey, Cells]]:
    [num_entries] = _COUNT.unpack_from(row)
    for index in range(num_entries):
        entry = _entry(row, index)
        fleet, tenant, padded = _KEY.unpack_from(entry)
        label = padded.rstrip(b"\0").decode(errors="replace")
        yield CounterKey(fleet, tenant, label), entry[_KEY.size :].cast("d")


@dataclass(frozen=True, slots=True)
class SharedCounts:
    """Locates the shared rows. They have no file, so not even SIGKILL leaves one behind."""

    path: str
    name: str

    def open(self, own_row: int) -> Counters:
        """Maps the memory into this process, which will write the row of that number."""
        # In another namespace of process ids, the path could be any file. So check its name.
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):
                with open(self.path, "r+b") as file:
                    memory = memoryview(mmap.mmap(file.fileno(), 0))
                starts = range(0, len(memory), _ROW_BYTES)
                return Counters([memory[start : start + _ROW_BYTES] for start in starts], own_row)
        raise StartupError(
            "--gateways needs `serve` to run as the user of its Ray node, and in its container."
        )


@contextlib.contextmanager
def share_counts(num_rows: int) -> Iterator[SharedCounts]:
    """Makes memory for `num_rows` rows, which other processes can open during the block."""
    name = f"warmfleet-{secrets.token_hex(8)}"
    with open(os.memfd_create(name), "r+b") as file:
        file.truncate(num_rows * _ROW_BYTES)
        yield SharedCounts(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
