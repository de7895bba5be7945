"""A pool's blocks as bytes, for copies to and from host memory."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from warmfleet.core.arrays import BlockIds, Bytes, Ints


class BlockMemory(Protocol):
    """One rank's part of each block. Arrays are [blocks, block_bytes].

    Any thread may use it during a step, on blocks that no running step writes.
    """

    @property
    def in_host(self) -> Bytes | None:
        """The pool itself, if it lies in host memory."""

    def allocate(self, num_blocks: int) -> Bytes:
        """The kind of host memory that copies reach fastest. It may take seconds."""

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        """`out[rows] = pool[block_ids]`"""

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        """`pool[block_ids] = data[rows]`"""


class HostBlocks:
    """Copies a block at a time, since indexing with an array would copy each twice."""

    def __init__(self, pool: Bytes) -> None:
        self.in_host = pool

    def allocate(self, num_blocks: int) -> Bytes:
        return np.empty((num_blocks, self.in_host.shape[1]), np.uint8)

    def read(self, block_ids: BlockIds, out: Bytes, rows: Ints) -> None:
        for block_id, row in zip(block_ids.tolist(), rows.tolist(), strict=True):
            out[row] = self.in_host[block_id]

    def write(self, block_ids: BlockIds, data: Bytes, rows: Ints) -> None:
        for block_id, row in zip(block_ids.tolist(), rows.tolist(), strict=True):
            self.in_host[block_id] = data[row]


def runs_of(places: Ints) -> Iterator[tuple[slice, slice]]:
    """Each stretch of consecutive places: where it is in `places`, and the places themselves."""
    starts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist()] if len(places) else []
    for start, stop in itertools.pairwise([*starts, len(places)]):
        yield slice(start, stop), slice(int(places[start]), int(places[stop - 1]) + 1)
