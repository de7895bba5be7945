"""What a gateway asks the controller about where a request should run, and the answer.

One request is a `PlaceRequest`, and gets a `Placement`. They travel in batches, as `Questions` and
`Answers`. Those are arrays of records, so that the controller makes no object for each request.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, NewType

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Hashes
from warmfleet.wire.markers import Packed

# A worker's stable number in its fleet. A restarted worker keeps its id and gets a new epoch.
WorkerId = NewType("WorkerId", int)

NOBODY = -1  # in place of a worker's id
QUESTION = np.dtype(
    [
        ("key", "<u8"),
        ("num_blocks", "<i8"),
        ("num_tokens", "<i8"),
        ("max_tokens", "<i8"),
        ("num_choices", "<i8"),
        ("prefilled_on", "<i8"),
        ("tenant", "<i8"),
        ("weight", "<f8"),
        ("is_batch", "?"),
        ("is_idle", "?"),
        ("keeps_nothing", "?"),
    ],
    align=True,
)
ANSWER = np.dtype(
    [
        ("key", "<u8"),
        ("worker_id", "<i8"),
        ("is_prefill_only", "<i8"),
        ("num_blocks_elsewhere", "<i8"),
        ("num_blocks_seen", "<i8"),
        ("num_blocks_matched", "<i8"),
        ("lender", "<i8"),
        ("num_blocks_pulled", "<i8"),
        ("wait_s", "<f8"),
        ("reason", "<i8"),
    ]
)
_NO_HASHES = np.empty((0, 2), np.uint64)


@dataclass(frozen=True, slots=True)
class Member:
    """Names one run of a worker, and says where to reach it."""

    worker_id: WorkerId
    epoch: int  # rises with each start of the worker
    address: str  # of its gRPC server


@dataclass(slots=True)  # Each request makes one, and a frozen one takes four times as long.
class PlaceRequest:
    """Asks the controller which worker should run a request."""

    key: int  # the submission's
    hashes: Hashes  # [full blocks of the prompt, 2]; empty when prefix caching is off
    num_tokens: int  # prompt, and what earlier attempts generated
    max_tokens: int
    num_choices: int = 1
    excluded: tuple[WorkerId, ...] = ()  # workers that this gateway cannot reach
    # Set when it goes on from a prefill worker, which has all of `hashes`.
    prefilled_on: WorkerId | None = None
    adapter: str = ""  # the digest of a LoRA adapter
    tenant: int = 0  # as `Owner` numbers it
    weight: float = 1.0  # the tenant's
    is_batch: bool = False  # It yields to online requests.
    is_idle: bool = False  # It prepares a next turn, and runs only where its prefix is.
    keeps_nothing: bool = False  # The blocks that it computes are not cached.


@dataclass(frozen=True, slots=True)
class PullSource:
    """Names a peer from which a worker should pull a prompt's prefix."""

    address: str
    num_blocks: int  # leading blocks of the prompt that the peer holds, or is computing
    wait_s: float = 0.0  # how long the peer may take to finish computing them


@dataclass(frozen=True, slots=True)
class CacheHint:
    """Tells a worker what the fleet knows about a prompt. Each count is of leading blocks."""

    num_blocks_elsewhere: int = 0  # cached on some other worker
    num_blocks_seen: int = 0  # cached anywhere, now or once
    source: PullSource | None = None  # set when pulling is cheaper than computing
    num_blocks_matched: int = 0  # cached somewhere, though its state or window may not be


class PlacementReason(IntEnum):
    """Says why a request went to its worker."""

    NEW = 0
    PREFIX = 1
    PULL = 2
    DISK = 3
    BUSY = 4
    PREFILL = 5
    RULE = 6
    BLIND = 7

    @property
    def description(self) -> str:
        """A short phrase about the chosen worker, for people."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    PlacementReason.NEW: "no worker had its prefix, and this one cost least",
    PlacementReason.PREFIX: "it had the longest prefix",
    PlacementReason.PULL: "it could pull the prefix from a peer",
    PlacementReason.DISK: "its disk had the longest prefix",
    PlacementReason.BUSY: "the worker with the longest prefix was too busy or too full",
    PlacementReason.PREFILL: "it computes prompts for other workers",
    PlacementReason.RULE: "--routing chose it",
    PlacementReason.BLIND: "the controller could not place it, and this one had the least load",
}
_REASONS = tuple(PlacementReason)  # Indexing this is faster than calling the enum.


@dataclass(slots=True)
class Attempt:
    """Records that a request was sent to a worker. Times are on the dispatcher's clock."""

    worker_id: int
    reason: PlacementReason
    asked_s: float  # when placing it began
    sent_s: float
    lost_s: float | None = None  # set if the worker was lost, or failed the request
    cause: str = ""  # of that loss: a fixed phrase, with nobody's text in it


@dataclass(slots=True)
class Placement:
    """Says which worker runs a request, and what to tell that worker."""

    member: Member
    hint: CacheHint
    # The worker gives one token. Then the request is placed again, with `prefilled_on`.
    is_prefill_only: bool = False
    reason: PlacementReason = PlacementReason.NEW


@dataclass(frozen=True, slots=True)
class Questions:
    """Holds a batch of `PlaceRequest`s that have the same `excluded` and `adapter`."""

    rows: Annotated[NDArray[Any], Packed(QUESTION)]  # [requests]
    hashes: Hashes  # [blocks, 2]: those of the first request, then the second's, and so on
    excluded: tuple[WorkerId, ...] = ()
    adapter: str = ""

    def __post_init__(self) -> None:
        # Compiled code indexes `hashes` by these counts, and checks no bounds.
        counts = self.rows["num_blocks"].tolist()
        if sum(counts) != len(self.hashes) or min(counts, default=0) < 0:
            raise ValueError(f"{len(self.hashes)} hashes came with questions for {counts}.")

    @staticmethod
    def of(requests: Sequence[PlaceRequest]) -> "Questions":
        """Packs requests that have the same `excluded` and `adapter`."""
        if not requests:
            return Questions(np.empty(0, QUESTION), _NO_HASHES)
        rows = [
            (
                request.key,
                len(request.hashes),
                request.num_tokens,
                request.max_tokens,
                request.num_choices,
                NOBODY if request.prefilled_on is None else request.prefilled_on,
                request.tenant,
                request.weight,
                request.is_batch,
                request.is_idle,
                request.keeps_nothing,
            )
            for request in requests
        ]
        return Questions(
            rows=np.array(rows, QUESTION),
            hashes=np.concatenate([_NO_HASHES, *(request.hashes for request in requests)]),
            excluded=requests[0].excluded,
            adapter=requests[0].adapter,
        )

    def requests(self) -> Iterator[PlaceRequest]:
        """Unpacks the requests, in order."""
        start = 0
        for row in self.rows.tolist():
            key, num_blocks, num_tokens, max_tokens, num_choices, prefilled_on = row[:6]
            tenant, weight, is_batch, is_idle, keeps_nothing = row[6:]
            yield PlaceRequest(
                key=key,
                hashes=self.hashes[start : start + num_blocks],
                num_tokens=num_tokens,
                max_tokens=max_tokens,
                num_choices=num_choices,
                excluded=self.excluded,
                prefilled_on=None if prefilled_on == NOBODY else prefilled_on,
                adapter=self.adapter,
                tenant=tenant,
                weight=weight,
                is_batch=is_batch,
                is_idle=is_idle,
                keeps_nothing=keeps_nothing,
            )
            start += num_blocks


@dataclass(frozen=True, slots=True)
class Answers:
    """Holds the placements for a batch of `Questions`."""

    rows: Annotated[NDArray[Any], Packed(ANSWER, is_view=True)]  # [requests]
    members: Mapping[int, Member]  # those that the rows name, by id

    def placements(self) -> Iterator[tuple[int, Placement | None]]:
        """Yields each request's key with its placement, or with None if no worker can take it."""
        for row in self.rows.tolist():
            key, worker_id, is_prefill_only, elsewhere, seen, matched = row[:6]
            lender, pulled, wait_s, reason = row[6:]
            if worker_id == NOBODY:
                yield key, None
                continue
            source = PullSource(self.members[lender].address, pulled, wait_s) if pulled else None
            hint = CacheHint(elsewhere, seen, source, matched)
            member = self.members[worker_id]
            yield key, Placement(member, hint, bool(is_prefill_only), _REASONS[reason])
