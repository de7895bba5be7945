"""The counts of gateway processes that share a port, in memory that they all map.

Each writes its own row, and a replacement goes on in the row of the dead one. So any of them can
give the sums at once, and no sum ever falls, which Prometheus would take for a restart of all.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from warmfleet.core.errors import StartupError
from warmfleet.metrics.requests import NUM_CELLS, Cells

_ROW_BYTES = -(-NUM_CELLS * 8 // mmap.PAGESIZE) * mmap.PAGESIZE  # so that none shares a cache line


@dataclass(frozen=True, slots=True)
class SharedCounts:
    """Says where the memory is. It has no file, so not even SIGKILL leaves one behind."""

    path: str
    name: str

    def open_rows(self) -> list[Cells]:
        # Among other process ids than its maker's, the path could be any file.
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):
                with open(self.path, "r+b") as file:
                    memory = memoryview(mmap.mmap(file.fileno(), 0))
                starts = range(0, len(memory), _ROW_BYTES)
                return [memory[start:].cast("d")[:NUM_CELLS] for start in starts]
        raise StartupError(
            "--gateways needs `serve` to run as the user of its Ray node, and in its container."
        )


@contextlib.contextmanager
def share_counts(num_rows: int) -> Iterator[SharedCounts]:
    name = f"warmfleet-{secrets.token_hex(8)}"
    with open(os.memfd_create(name), "r+b") as file:
        file.truncate(num_rows * _ROW_BYTES)
        yield SharedCounts(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
