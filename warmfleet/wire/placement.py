"""What a gateway asks the controller, and the answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NewType

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Hashes

# A worker's stable number in its fleet. A restarted worker keeps its slot and gets a new epoch.
WorkerSlot = NewType("WorkerSlot", int)

# The controller takes questions and gives answers as rows of arrays, and makes no object for each.
NOBODY = -1  # in place of a slot
QUESTION = np.dtype(
    [
        ("key", "<u8"),
        ("num_blocks", "<i8"),
        ("num_tokens", "<i8"),
        ("max_tokens", "<i8"),
        ("num_choices", "<i8"),
        ("prefilled_on", "<i8"),
    ]
)
ANSWER = np.dtype(
    [
        ("key", "<u8"),
        ("slot", "<i8"),
        ("is_prefill_only", "<i8"),
        ("num_blocks_elsewhere", "<i8"),
        ("num_blocks_seen", "<i8"),
        ("num_blocks_matched", "<i8"),
        ("lender", "<i8"),
        ("num_blocks_pulled", "<i8"),
        ("wait_s", "<f8"),
    ]
)
_NO_HASHES = np.empty((0, 2), np.uint64)


@dataclass(frozen=True, slots=True)
class Member:
    slot: WorkerSlot
    epoch: int  # rises with each start of the slot
    address: str  # of its gRPC server


@dataclass(frozen=True, slots=True)
class PlaceRequest:
    key: int  # the submission's
    hashes: Hashes  # the prompt's full blocks; none when the cache is bypassed
    num_tokens: int  # prompt, and what earlier attempts generated
    max_tokens: int
    num_choices: int = 1
    excluded: tuple[WorkerSlot, ...] = ()  # workers that this gateway cannot reach
    # Set when it goes on from a prefill worker, which has all of `hashes`.
    prefilled_on: WorkerSlot | None = None
    adapter: str = ""  # its digest


@dataclass(frozen=True, slots=True)
class PullSource:
    address: str
    num_blocks: int  # leading blocks of the prompt that the peer holds, or is computing
    wait_s: float = 0.0  # how long the peer may take to finish computing them


@dataclass(frozen=True, slots=True)
class CacheHint:
    """What the fleet knows about a prompt, in leading blocks."""

    num_blocks_elsewhere: int = 0  # cached on some other worker
    num_blocks_seen: int = 0  # cached anywhere, now or once
    source: PullSource | None = None  # set when pulling is cheaper than computing
    num_blocks_matched: int = 0  # cached somewhere, though its state or window may not be


@dataclass(frozen=True, slots=True)
class Placement:
    member: Member
    hint: CacheHint
    # The worker gives one token. Then the request is placed again, with `prefilled_on`.
    is_prefill_only: bool = False


@dataclass(frozen=True, slots=True)
class Questions:
    """`PlaceRequest`s that have the same `excluded` and `adapter`."""

    rows: NDArray[Any]  # of QUESTION
    hashes: Hashes  # of each in turn
    excluded: tuple[WorkerSlot, ...] = ()
    adapter: str = ""

    def __post_init__(self) -> None:
        counts = self.rows["num_blocks"].tolist()
        if sum(counts) != len(self.hashes) or min(counts, default=0) < 0:
            raise ValueError(f"{len(self.hashes)} hashes came with questions for {counts}.")

    @staticmethod
    def of(requests: Sequence[PlaceRequest]) -> "Questions":
        rows = [
            (
                r.key,
                len(r.hashes),
                r.num_tokens,
                r.max_tokens,
                r.num_choices,
                NOBODY if r.prefilled_on is None else r.prefilled_on,
            )
            for r in requests
        ]
        hashes = np.concatenate([_NO_HASHES, *(request.hashes for request in requests)])
        excluded, adapter = (requests[0].excluded, requests[0].adapter) if requests else ((), "")
        return Questions(np.array(rows, QUESTION), hashes, excluded, adapter)

    def requests(self) -> Iterator[PlaceRequest]:
        end = 0
        for key, num_blocks, num_tokens, max_tokens, num_choices, origin in self.rows.tolist():
            hashes, end = self.hashes[end : end + num_blocks], end + num_blocks
            origin = None if origin == NOBODY else origin
            yield PlaceRequest(
                key,
                hashes,
                num_tokens,
                max_tokens,
                num_choices,
                self.excluded,
                origin,
                self.adapter,
            )


@dataclass(frozen=True, slots=True)
class Answers:
    rows: NDArray[Any]  # of ANSWER
    members: Mapping[int, Member]  # those that the rows name, by slot

    def placements(self) -> Iterator[tuple[int, Placement | None]]:
        """By key. None when no worker can take the request."""
        for key, slot, is_apart, elsewhere, seen, matched, lender, *pull in self.rows.tolist():
            source = PullSource(self.members[lender].address, *pull) if pull[0] else None
            hint = CacheHint(elsewhere, seen, source, matched)
            yield (
                key,
                None if slot == NOBODY else Placement(self.members[slot], hint, bool(is_apart)),
            )
