"""The fleet spec: everything that must be equal for two workers to share KV blocks."""

import bisect
import hashlib
import json
from dataclasses import asdict, dataclass

# What a model keeps in the pool beside one block of full attention for each block of tokens.


@dataclass(frozen=True, slots=True)
class CacheGroups:
    """All groups take blocks of one size from one pool.

    Window layers take `num_lanes` of them for each block of tokens, while it is in the window.
    Recurrent layers take `num_lanes` for a whole state. No model has both.
    """

    has_full: bool = True  # whether any layer attends to every token
    window: int = 0  # the keys that a window layer's query sees, its own included
    num_lanes: int = 0

    @property
    def is_recurrent(self) -> bool:
        return self.num_lanes > 0 and not self.window

    def span(self, block_size: int) -> int:
        """A prefix can be continued if the lanes of so many of its last blocks are there."""
        return max(1, -(-(self.window - 1) // block_size))

    def blocks_to_run(self, num_tokens: int, block_size: int) -> int:
        """The least that lets a sequence grow to so many tokens."""
        count = -(-num_tokens // block_size)
        # A window keeps one block more than it needs. A state is written beside its snapshot.
        num_rows = min(count, self.span(block_size) + 2) if self.window else 2
        return count * self.has_full + num_rows * self.num_lanes

    def capacity(self, num_blocks: int, block_size: int, max_len: int) -> int:
        """The most tokens, up to `max_len`, that a sequence can grow to in so many blocks."""
        lengths = range(1, max_len + 1)
        return bisect.bisect(lengths, num_blocks, key=lambda n: self.blocks_to_run(n, block_size))


FULL_ONLY = CacheGroups()


# The fleet spec: everything that must be equal for two workers to share KV blocks.

PROTOCOL_VERSION = 1


@dataclass(frozen=True, slots=True)
class FleetSpec:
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

    @property
    def weights_version(self) -> str:
        return f"{self.num_updates}-{self.model_fingerprint[:12]}"

    def digest(self) -> bytes:
        """The identity of its keys and values, which every hash chain grows from. Files on disk
        are found by it, so it covers what changes a block's bytes and nothing else.

        Those files outlive the fleet. So whatever joins it, here or in `chain_root`, has to be a
        digest of content, and never a name or a counter that a later fleet could use again.
        """
        # A spec that no loader has filled in has only its fingerprint to go by.
        model = self.arithmetic_digest or f"{self.num_updates} {self.model_fingerprint}"
        groups = self.groups
        layout = self.kv_layout, self.block_size, self.tensor_parallel_size
        parts = model, self.kv_dtype, *layout, groups.has_full, groups.window, groups.num_lanes
        return hashlib.sha256(json.dumps(parts).encode()).digest()

    def differences(self, other: "FleetSpec") -> list[str]:
        ours, theirs = asdict(self), asdict(other)
        return [f"{k} is {theirs[k]}, not {ours[k]}" for k in ours if ours[k] != theirs[k]]
