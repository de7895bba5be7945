"""The fleet spec: everything that must be equal for two workers to share KV blocks."""

import hashlib
import json
from dataclasses import asdict, dataclass

from warmfleet.core.groups import FULL_ONLY, CacheGroups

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
