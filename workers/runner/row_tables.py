"""A step's block tables as one array of words, for kernels that look up each token's own rows.

    header    how far one column's window tables are from the next one's
    tokens    position (-1 for padding); the tokens that it skips; whether it stores its rows; where
              block 0 of its full table is; where block 0 of its window table would be, in column 0
    blocks    each sequence's full table; then for each column, each sequence's window table

A row of a `PoolTable` lies in the block of the last token that it covers. A prediction head's
tokens skip the start of their sequence. Positions and rows then count from the first that they see.
"""

import numpy as np

from warmfleet.core.arrays import Ints
from warmfleet.models.config import ModelConfig
from warmfleet.models.layout import BlockLayout
from warmfleet.models.mixers.sparse import SparseShape
from warmfleet.workers.runner.plan import StepPlan

COLUMN_STRIDE = 0
HEADER_WORDS = 1
TOKEN_WORDS = 5
POSITION, NUM_SKIPPED, STORES, FULL_TABLE, WINDOW_TABLE = range(TOKEN_WORDS)


def max_words(layout: BlockLayout, max_tokens: int, max_num_seqs: int, max_len: int) -> int:
    """Returns the most words that a step within these bounds has."""
    block_size = layout.block_size
    groups = layout.groups
    full = max_num_seqs * -(-max_len // block_size)
    recent = max_num_seqs * (groups.span(block_size) + 2) + max_tokens // block_size
    return HEADER_WORDS + max_tokens * TOKEN_WORDS + full + groups.tail_width * recent


def padding(size: int) -> Ints:
    """Returns the words of `size` tokens that read and write nothing."""
    words = np.zeros(HEADER_WORDS + size * TOKEN_WORDS, np.int32)
    tokens_of(words, size)[:, POSITION] = -1
    return words


def tokens_of(words: Ints, num_tokens: int) -> Ints:
    """Returns a view of the tokens' words, [tokens, TOKEN_WORDS]."""
    return words[HEADER_WORDS:][: num_tokens * TOKEN_WORDS].reshape(-1, TOKEN_WORDS)


def list_tables(plan: StepPlan, config: ModelConfig, layout: BlockLayout, size: int = 0) -> Ints:
    """Returns a step's words, with its tokens padded to `size`."""
    mixers = (layer.mixer for layer in config.layers)
    (first_key,) = {each.first_key for each in mixers if isinstance(each, SparseShape)}
    block_size = layout.block_size
    head = padding(max(size, len(plan.positions)))
    tokens = tokens_of(head, len(plan.positions))
    tokens[:, NUM_SKIPPED] = np.minimum(plan.positions, first_key)
    tokens[:, POSITION] = plan.positions - tokens[:, NUM_SKIPPED]
    query_lens = np.diff(plan.query_starts)
    lengths = -(-plan.context_lens // block_size)

    # A wholly cached prompt runs its last token again. Its KV slot then lies outside its own block,
    # which is shared and already has its rows.
    sequences = np.repeat(np.arange(len(query_lens)), query_lens)
    own_blocks = plan.block_tables[sequences, plan.positions // block_size]
    tokens[:, STORES] = plan.kv_slots // block_size == own_blocks

    full = np.zeros(0, np.int32)
    if layout.groups.has_full:
        full = plan.block_tables[np.arange(plan.block_tables.shape[1]) < lengths[:, None]]
        tokens[:, FULL_TABLE] = np.repeat(len(head) + np.cumsum(lengths) - lengths, query_lens)
    windows = plan.windows
    if windows is None or not layout.groups.window:
        return np.concatenate([head, full], dtype=np.int32)

    # A plan's tables may start before the window does.
    firsts = np.maximum(plan.context_lens - query_lens - layout.groups.window + 1, 0) // block_size
    blocks = windows.first_blocks[:, None] + np.arange(windows.block_tables.shape[2])
    is_used = (blocks >= firsts[:, None]) & (blocks < lengths[:, None])
    # [columns, blocks]. A prediction head has fewer columns than its model's plan.
    recent = windows.block_tables[: layout.groups.tail_width, is_used]
    head[COLUMN_STRIDE] = recent.shape[1]
    ends = len(head) + len(full) + np.cumsum(lengths - firsts)
    tokens[:, WINDOW_TABLE] = np.repeat(ends - lengths, query_lens)
    return np.concatenate([head, full, recent.ravel()], dtype=np.int32)
