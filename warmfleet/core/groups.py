"""What a model keeps in the pool beside one block of full attention for each block of tokens."""

import bisect
from dataclasses import dataclass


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
