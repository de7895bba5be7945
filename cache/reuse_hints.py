"""Reuse hints: what is known of a cached block's next use, beside how often it has been reused.

They are plain integers, because compiled loops read them. Eviction learns what each is worth.
"""

# How the last sequence that held it ended.
UNFINISHED = 0  # cut off, cancelled or preempted; or a trace does not say
END_TURN = 1
TOOL_USE = 2
NUM_ENDINGS = 3

SHARED = 3  # Several conversations go on from it, so the end of one says nothing.
AWAITED = 4  # A request that would reuse it is waiting.
LENT = 5  # A peer has pulled it, and the conversation may have moved there.
NUM_REUSE_HINTS = 6

# These stand in for an ending, where blocks are freed and no sequence has ended on them.
UNCHANGED = -1
UNWANTED = -2  # They are spare, and go before any other.

# A pool counts its cached blocks by worth: level `i` is expected to give `2 ** -i` hits a second.
NUM_WORTH_LEVELS = 16
