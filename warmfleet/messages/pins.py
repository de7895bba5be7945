"""A set of prompts that a tenant keeps warm."""

from dataclasses import dataclass

MAX_PINNED_PROMPTS = 4096  # of a tenant
MAX_PINNED_TOKENS = 2**24
# Of all tenants together. The supervisor has the tokens in memory, and a detached one stores them.
MAX_FLEET_PINNED_PROMPTS = 16 * MAX_PINNED_PROMPTS
MAX_FLEET_PINNED_TOKENS = 8 * MAX_PINNED_TOKENS


@dataclass(frozen=True, slots=True)
class Pin:
    id: str
    num_prompts: int
    num_tokens: int
    num_warm_prompts: int  # The others are being computed again, or wait for room.
