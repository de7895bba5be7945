"""What a gateway asks the controller, and the answer."""

from dataclasses import dataclass
from typing import NewType

from warmfleet.core.arrays import Hashes

# A worker's stable number in its fleet. A restarted worker keeps its slot and gets a new epoch.
WorkerSlot = NewType("WorkerSlot", int)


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
