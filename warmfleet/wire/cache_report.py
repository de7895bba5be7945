"""What happened to each token of a prompt."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheReport:
    """Token counts that add up to the prompt's length."""

    hit_local: int = 0
    hit_peer: int = 0
    hit_host: int = 0
    miss_new: int = 0
    miss_evicted: int = 0
    miss_elsewhere: int = 0
    miss_tail: int = 0
    miss_bypassed: int = 0
    hit_disk: int = 0
    miss_state: int = 0

    @property
    def num_cached_tokens(self) -> int:
        return self.hit_local + self.hit_peer + self.hit_host + self.hit_disk
