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

    def digest(self) -> bytes:
        """The root that every hash chain of this fleet grows from."""
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).digest()

    def differences(self, other: "FleetSpec") -> list[str]:
        ours, theirs = asdict(self), asdict(other)
        return [f"{k} is {theirs[k]}, not {ours[k]}" for k in ours if ours[k] != theirs[k]]
