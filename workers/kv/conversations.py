"""Remembers the latest turn of each conversation that a worker has served."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import Hashes
from warmfleet.core.ownership import ForgetOrder
from warmfleet.workers.scheduler.transfers import Prefix

MAX_CONVERSATIONS = 1024
MAX_BLOCKS = 2**21  # 32 MiB of hashes
NUM_PROBES = 4


@dataclass(slots=True)
class ExpectedTurn:
    """The prefix that a conversation's next turn will likely go on from."""

    prefix: Prefix
    num_tries: int = 0  # to bring it back to the device


class Conversations:
    """Keeps one prefix for each conversation, and drops the oldest past its bounds.

    No request names its conversation. A prefix replaces an earlier one if it holds the earlier
    one's prompt, but for the last tokens, which a chat template may write otherwise next time.
    """

    def __init__(self) -> None:
        self._conversations: list[ExpectedTurn | None] = [None] * MAX_CONVERSATIONS
        self._lengths = np.zeros(MAX_CONVERSATIONS, np.int64)  # 0 for a free place
        self._serials = np.zeros(MAX_CONVERSATIONS, np.int64)  # likewise
        # Each prompt's last stable block: its position, and the first word of its hash.
        self._stem_positions = np.zeros(MAX_CONVERSATIONS, np.int64)
        self._stem_words = np.zeros(MAX_CONVERSATIONS, np.uint64)
        self._num_added = 0
        # A few blocks of each, by which to see whether it is evicted; zeros for a free place.
        self.probes = np.zeros((MAX_CONVERSATIONS, NUM_PROBES, 2), np.uint64)

    def __getitem__(self, index: int) -> ExpectedTurn:
        conversation = self._conversations[index]
        assert conversation is not None
        return conversation

    def add(self, prefix: Prefix, blocks: Hashes) -> None:
        """Makes a prefix the latest turn of its conversation. `blocks` are those of all groups."""
        hashes = prefix.hashes
        words = hashes[:, 0].take(self._stem_positions, mode="clip")
        for index in np.flatnonzero(words == self._stem_words).tolist():
            self._drop(index)

        index = int(self._serials.argmin())  # a free place, or else the oldest
        self._num_added += 1
        self._conversations[index] = ExpectedTurn(prefix)
        self._lengths[index] = len(hashes)
        self._serials[index] = self._num_added
        self._stem_positions[index] = min(max(prefix.num_stable_blocks, 1), len(hashes)) - 1
        self._stem_words[index] = hashes[self._stem_positions[index], 0]
        ends = np.arange(1, NUM_PROBES + 1) * len(blocks)
        self.probes[index] = blocks[(ends - 1) // NUM_PROBES]
        while self._lengths.sum() > MAX_BLOCKS:
            taken = np.flatnonzero(self._lengths)
            self._drop(int(taken[self._serials[taken].argmin()]))

    def forget(self, order: ForgetOrder) -> None:
        """Drops the conversations of an order's owners."""
        for index, conversation in enumerate(self._conversations):
            if conversation is not None and order.covers(conversation.prefix.owner):
                self._drop(index)

    def _drop(self, index: int) -> None:
        self._conversations[index] = None
        for column in (self._lengths, self._serials, self._stem_words, self.probes):
            column[index] = 0
