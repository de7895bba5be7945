"""A submission, and its choices, as the scheduler tracks them outside the slot arrays."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from warmfleet.core.arrays import Hashes, Ints, Tokens
from warmfleet.messages.generation import Logprobs, Priority, Submission
from warmfleet.messages.placement import CacheHint, PullSource
from warmfleet.workers.scheduler.edits import Edits
from warmfleet.workers.scheduler.kernels import NO_SLOT
from warmfleet.workers.scheduler.report import Reuse


class Constraint(Protocol):
    """One choice's place in its grammar."""

    @property
    def mask(self) -> Ints:
        """The tokens allowed next, as a row of `TokenMasks.bits`."""

    def advance(self, token_id: int) -> bool:
        """Returns whether the text is complete. Raises `InvalidRequestError` if it cannot go on."""


class State(Enum):
    HELD = auto()  # until the request's first sequence has computed the prompt
    FORK = auto()  # goes wherever its leader goes, until their first tokens are sampled
    WAITING = auto()
    FOLLOWING = auto()  # waits for blocks that another sequence is fetching
    FETCHING = auto()  # has a slot and blocks, some of which are being copied in
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True)
class Request:
    submission: Submission
    arrived_s: float
    hint: CacheHint
    source: PullSource | None  # until it has been tried
    is_cacheable: bool
    stop_token_ids: frozenset[int]
    scores: Logprobs | None  # of the prompt: filled chunk by chunk, until the request starts
    sequences: list["Sequence"] = field(default_factory=list)  # that have not ended
    queued_s: float = 0.0
    reuse: Reuse | None = None
    has_started: bool = False

    @property
    def may_reuse(self) -> bool:
        return self.is_cacheable and self.scores is None


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    choice: int
    tokens: Tokens  # these two are stale while it has a slot
    hashes: Hashes  # of the full blocks of `tokens`; none if the request is not cacheable
    max_len: int
    priority: Priority
    edits: Edits | None
    constraint: Constraint | None
    state: State = State.HELD
    slot: int = NO_SLOT
    forks: list["Sequence"] = field(default_factory=list)
    reuse: Reuse | None = None  # the request's, for as long as this run counts towards it
    has_offloaded: bool = False  # what its admission will evict has been sent to the host
    may_restore: bool = True  # until a copy from the host fails
    num_failures: int = 0  # of steps that held nothing else, since it last got past one

    @property
    def num_seats(self) -> int:
        return 1 + len(self.forks)
