"""The fleet spec: everything that must be equal for two workers to share KV blocks.

Part of it is the model's list of *cache groups*. A group is a set of layers that share a layout
in the pool and a rule for a hit. All groups take blocks of one size from one pool, and each says:

- its `width`: how many blocks of the pool one of its entries takes. These are its *columns*.
- its `span`: how many of a prefix's last blocks of tokens need an entry, for the prefix to be a
  hit. Full attention needs them all. A *tail group* needs only the last few.

With blocks of 16 tokens, a hit of 160 tokens takes 10 blocks for `FullAttentionGroup()`, 3 x 2 for
`WindowGroup(window=40, width=2)`, and 1 x 3 for `RecurrentGroup(width=3)`.
"""

import bisect
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

PROTOCOL_VERSION = 1
MTP_DIGEST = "mtp"  # An MTP head needs no digest of its own, since the model's covers its weights.


@dataclass(frozen=True, slots=True)
class FullAttentionGroup:
    """Layers that attend to every token. They fill one block for each block of tokens."""

    kind: Literal["full"] = field(default="full", repr=False)

    @property
    def width(self) -> int:
        return 1

    def span(self, block_size: int) -> None:
        """Returns None, since a hit needs every block of the prefix."""

    def blocks_to_run(self, num_tokens: int, block_size: int) -> int:
        """Returns the fewest blocks that let a sequence grow to `num_tokens`."""
        return -(-num_tokens // block_size)


@dataclass(frozen=True, slots=True)
class WindowGroup:
    """Sliding-window layers. They keep an entry for each block of tokens that is in the window."""

    window: int  # the keys that a query sees, its own included
    width: int
    kind: Literal["window"] = field(default="window", repr=False)

    def span(self, block_size: int) -> int:
        """Returns how many blocks before a block boundary the next token's window reaches into."""
        return max(1, -(-(self.window - 1) // block_size))

    def blocks_to_run(self, num_tokens: int, block_size: int) -> int:
        """Returns the fewest blocks that let a sequence grow to `num_tokens`."""
        # Beside its span, a sequence holds the block that it writes, and one more in case its
        # answer turns out to have ended earlier.
        num_entries = min(-(-num_tokens // block_size), self.span(block_size) + 2)
        return num_entries * self.width


@dataclass(frozen=True, slots=True)
class RecurrentGroup:
    """Recurrent layers. An entry is a snapshot of their whole state at a block boundary."""

    width: int
    kind: Literal["recurrent"] = field(default="recurrent", repr=False)

    def span(self, block_size: int) -> int:
        """Returns 1, since a hit needs only the snapshot at its end."""
        return 1

    def blocks_to_run(self, num_tokens: int, block_size: int) -> int:
        """Returns the blocks of two states: a step reads a snapshot, and writes beside it."""
        return 2 * self.width


TailGroup: TypeAlias = WindowGroup | RecurrentGroup
CacheGroup: TypeAlias = FullAttentionGroup | TailGroup

_GROUP_TYPES: dict[str, type[CacheGroup]] = {
    "full": FullAttentionGroup,
    "window": WindowGroup,
    "recurrent": RecurrentGroup,
}


@dataclass(frozen=True)
class CacheGroups:
    """A model's list of cache groups, with full attention first if the model has any.

    The order names the groups' blocks (see `cache/prefixes.py`), so it is part of the disk format.
    """

    entries: tuple[CacheGroup, ...]

    def __post_init__(self) -> None:
        # The spec's digest and the runners' plans have room for one tail group.
        assert len(self.tails) <= 1
        assert self.entries[int(self.has_full) :] == self.tails, "full attention comes first"

    @classmethod
    def of(cls, *groups: CacheGroup) -> "CacheGroups":
        """Returns the list of the given groups."""
        return cls(groups)

    def __iter__(self) -> Iterator[CacheGroup]:
        return iter(self.entries)

    @cached_property
    def has_full(self) -> bool:
        """Whether any layer attends to every token."""
        return any(isinstance(group, FullAttentionGroup) for group in self)

    @cached_property
    def tails(self) -> tuple[TailGroup, ...]:
        """The groups that need only the end of a prefix."""
        return tuple(group for group in self if not isinstance(group, FullAttentionGroup))

    @cached_property
    def tail_width(self) -> int:
        """The columns of all tail groups together."""
        return sum(group.width for group in self.tails)

    @cached_property
    def window(self) -> int:
        """The size of the sliding window, or 0 if no layer has one."""
        return max((group.window for group in self if isinstance(group, WindowGroup)), default=0)

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether any layer has a recurrent state."""
        return any(isinstance(group, RecurrentGroup) for group in self)

    def span(self, block_size: int) -> int:
        """Returns the longest span of a tail group, or 1 if there is none."""
        return max((group.span(block_size) for group in self.tails), default=1)

    def blocks_to_run(self, num_tokens: int, block_size: int) -> int:
        """Returns the fewest blocks that let a sequence grow to `num_tokens`."""
        return sum(group.blocks_to_run(num_tokens, block_size) for group in self.entries)

    def capacity(self, num_blocks: int, block_size: int, max_len: int) -> int:
        """Returns the most tokens, up to `max_len`, that a sequence can reach in `num_blocks`."""
        lengths = range(1, max_len + 1)
        return bisect.bisect(lengths, num_blocks, key=lambda n: self.blocks_to_run(n, block_size))


FULL_ONLY = CacheGroups.of(FullAttentionGroup())


@dataclass(frozen=True, slots=True)
class Numerics:
    """Says how a worker, or a fleet, rounds: what decides the last bits of its results.

    A worker is *exact* if a token's logits depend on the tokens before it and on nothing else. Two
    exact workers of one *kind* give the same bits. A kind names the device and the code that runs
    on it, such as "x86_64 CPU with 512-bit vectors (warmfleet 0.1.0+3f2a9c1e, numba 0.63.1)".
    """

    kinds: tuple[str, ...] = ()  # sorted
    batch_dependence: str = "no device has said how it rounds"  # its cause, or "" if there is none

    @property
    def why_not_exact(self) -> str:
        """The reason that equal requests may get other bits, as a clause, or "" if they cannot."""
        if self.batch_dependence:
            return self.batch_dependence
        if len(self.kinds) > 1:
            return f"workers of different kinds have shared the cache: {'; '.join(self.kinds)}"
        return ""

    def joined_by(self, other: "Numerics") -> "Numerics":
        """Returns the numerics of both together.

        Nothing undoes this when a worker leaves, since its blocks live on in its peers.
        """
        kinds = tuple(sorted({*self.kinds, *other.kinds}))
        return Numerics(kinds, self.batch_dependence or other.batch_dependence)


@dataclass(frozen=True, slots=True)
class FleetSpec:
    """What a worker has loaded, and how it lays out a block. All workers of a fleet agree on it.

    Only `numerics` may differ, since workers that round differently can still share blocks.
    """

    model_fingerprint: str  # of weights, config and tokenizer
    kv_dtype: str
    kv_layout: str  # names the order of a block's bytes
    block_size: int
    tensor_parallel_size: int
    max_model_len: int
    groups: CacheGroups = FULL_ONLY
    protocol_version: int = PROTOCOL_VERSION
    arithmetic_digest: str = ""  # of the config and all of the weights
    num_updates: int = 0  # of the weights, since the fleet started
    sampled_fingerprint: str = ""  # what batch states of version 1 call the model
    numerics: Numerics = Numerics()
    # Of the prediction head, if one is loaded. Neither enters `digest`.
    head_digest: str = ""
    head_bytes: int = 0  # that it adds at the end of each of a rank's blocks

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "FleetSpec":
        """Rebuilds a spec from what `dataclasses.asdict` made of it, also by way of JSON."""
        groups = [_GROUP_TYPES[entry["kind"]](**entry) for entry in fields["groups"]["entries"]]
        numerics = Numerics(**{**fields["numerics"], "kinds": tuple(fields["numerics"]["kinds"])})
        return cls(**{**fields, "groups": CacheGroups.of(*groups), "numerics": numerics})

    @property
    def weights_version(self) -> str:
        """A short name for the loaded weights, which changes with every update."""
        return f"{self.num_updates}-{self.model_fingerprint[:12]}"

    @property
    def is_exact(self) -> bool:
        """Whether equal requests get equal bits, whatever their batch, cache hits or worker."""
        return not self.numerics.why_not_exact

    @property
    def system_fingerprint(self) -> str:
        """A short name that changes whenever an answer's bits may. It starts with the weights'."""
        parts = [self.kv_dtype, self.tensor_parallel_size, asdict(self.numerics)]
        digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        return f"{self.weights_version}-{digest[:8]}"

    def joined_by(self, other: "FleetSpec") -> "FleetSpec":
        """Returns the spec of a fleet that a worker with the spec `other` has joined."""
        return replace(self, numerics=self.numerics.joined_by(other.numerics))

    def digest(self) -> bytes:
        """Returns the identity of the fleet's keys and values, which every hash chain grows from.

        Files on disk are found by it, so it covers what a block's bytes mean and nothing else. It
        leaves out `numerics`: a block stays a hit, with the rounding that it was written with.
        Those files outlive the fleet. So whatever joins it, here or in `chain_root`, has to be a
        digest of content, and never a name or a counter that a later fleet could use again.
        """
        # A spec that no loader has filled in has only its fingerprint to go by.
        model = self.arithmetic_digest or f"{self.num_updates} {self.model_fingerprint}"
        parts = [
            model,
            self.kv_dtype,
            self.kv_layout,
            self.block_size,
            self.tensor_parallel_size,
            self.groups.has_full,
            self.groups.window,
            self.groups.tail_width,
        ]
        return hashlib.sha256(json.dumps(parts).encode()).digest()

    def differences(self, other: "FleetSpec") -> list[str]:
        """Describes each difference that keeps a worker with the spec `other` from joining."""
        ours = asdict(self)
        theirs = asdict(replace(other, numerics=self.numerics))
        return [f"{k} is {theirs[k]}, not {ours[k]}" for k in ours if ours[k] != theirs[k]]
