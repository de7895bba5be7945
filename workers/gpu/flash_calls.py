"""The two parts of a step's attention that flash-attn can take: long chunks, and shared prefixes.

Each call reads its sequences from device memory that never moves, so it also runs inside a graph.
Sequences that a step does not need are left with no queries.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Ints
from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.flash import FlashLibrary, Sequences
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.device import Device

MIN_CHUNK_TOKENS = 2 * inputs.MAX_SHARING_QUERY_LEN
MIN_TOKENS = 1024  # of all long chunks. It does not split keys, so fewer would leave the GPU idle.
# The sizes of step that may have their shared prefixes taken, each of which costs a second graph.
PREFIX_STEP_SIZES = range(64, 1025)
# Pairs of a token and a shared key. With fewer, gathering the tokens costs more than is gained.
MIN_PREFIX_PAIRS = 1 << 20
_MAX_SEQUENCES = 256  # For more, flash-attn-4 compiles another kernel.


def long_chunks(plan: StepPlan) -> range:
    """Returns the run of sequences with long chunks that has the most tokens, if it has enough."""
    best, most, first = range(0), MIN_TOKENS - 1, 0
    is_long = np.diff(plan.query_starts) >= MIN_CHUNK_TOKENS
    for are_long, run in itertools.groupby(is_long.tolist()):
        count = len(list(run))
        stop = first + min(count, _MAX_SEQUENCES)
        if are_long and (num_tokens := plan.query_starts[stop] - plan.query_starts[first]) > most:
            best, most = range(first, stop), num_tokens
        first += count
    return best


class _SequenceSlots:
    """Room on the device for the sequences of one call."""

    def __init__(self, device: Device, count: int, max_blocks: int) -> None:
        self._device = device
        # The three rows are the first fields of `Sequences`. Each starts at a multiple of 16 bytes.
        shape = (3, count + 4 - count % 4)
        self._lengths = torch.zeros(shape, dtype=torch.int32, device=device.where)
        self._tables = self._lengths.new_zeros((count, max_blocks))

    def fill(self, query_starts: Ints, key_lens: Ints, tables: BlockIds) -> None:
        count = len(key_lens)
        lengths = np.zeros(self._lengths.shape, np.int32)
        lengths[0] = query_starts[-1]
        lengths[0, :count] = query_starts[:-1]
        lengths[2, :count] = key_lens
        lengths[1, 1:] = lengths[2, :-1].cumsum()
        self._device.upload(lengths, into=self._lengths.view(-1).view(torch.uint8))
        if count:
            width = min(tables.shape[1], self._tables.shape[1])
            (uploaded,) = self._device.upload(tables[:, :width])
            self._tables[:count, :width] = uploaded

    def clear(self) -> None:
        self._lengths.zero_()

    def first(self, count: int, max_query_len: int) -> Sequences:
        query_starts, key_starts, key_lens = self._lengths
        return Sequences(
            query_starts[: count + 1],
            key_starts[: count + 1],
            key_lens[:count],
            self._tables[:count],
            max_query_len,
        )


class LongChunks:
    """One causal call for the prompts' long chunks, which then get no tasks."""

    def __init__(self, library: FlashLibrary, device: Device, max_blocks: int) -> None:
        self.name = f"{library.name} for long chunks"
        self._library = library
        self._slots = _SequenceSlots(device, _MAX_SEQUENCES, max_blocks)

    @staticmethod
    def most_in(size: int) -> int:
        """Returns how many chunks a step of so many tokens can give it."""
        return min(_MAX_SEQUENCES, size // MIN_CHUNK_TOKENS) if size >= MIN_TOKENS else 0

    def take(self, plan: StepPlan) -> range:
        """Uploads the step's long chunks, and returns which sequences they are."""
        chunks = long_chunks(plan)
        chosen = slice(chunks.start, chunks.stop)
        query_starts = plan.query_starts[chunks.start : chunks.stop + 1]
        self._slots.fill(query_starts, plan.context_lens[chosen], plan.block_tables[chosen])
        return chunks

    def attend(
        self, count: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, scale: float
    ) -> None:
        """Writes every token's row of `out`, so call it before what computes the other tokens."""
        sequences = self._slots.first(count, len(queries))
        found, _ = self._library.attend(queries, keys, values, sequences, scale, is_causal=True)
        out[: len(queries)].copy_(found)

    def clear(self) -> None:
        """Leaves the call nothing to do."""
        self._slots.clear()


class SharedPrefixes:
    """One call with no mask for the wide tasks whose tokens all see all of their keys.

    Those are the tasks of shared prefixes. Each becomes a sequence of the call, with its tokens
    gathered. Its results go to the rows that the task would have written, for the same merge.
    """

    def __init__(
        self, library: FlashLibrary, device: Device, max_blocks: int, builder: inputs.InputBuilder
    ) -> None:
        self.name = f"{library.name} for shared prefixes"
        self._library, self._device, self._builder = library, device, builder
        # The call gathers all of its rows, used or not, so it has room for only two waves of tasks.
        self._max_tasks = min(_MAX_SEQUENCES, 2 * builder.tiling.num_at_once[inputs.WIDE])
        self._task_tokens = builder.tiling.num_tokens[inputs.WIDE]
        self._slots = _SequenceSlots(device, self._max_tasks, max_blocks)
        # For each row of the call: its token, and its row of the output.
        shape = (2, self._max_tasks * self._task_tokens)
        self._rows = torch.zeros(shape, dtype=torch.int64, device=device.where)

    def take(self, words: Ints, min_pairs: int) -> bool:
        """Moves such tasks out of `words` and uploads them, unless they are too little work."""
        tasks = self._builder.take_unmasked(words, self._max_tasks, min_pairs)
        if tasks is None:
            return False
        rows = np.zeros(self._rows.shape, np.int64)
        rows[1] = self._builder.spare_row
        rows[:, : len(tasks.tokens)] = tasks.tokens, tasks.targets
        self._device.upload(rows, into=self._rows.view(-1).view(torch.uint8))
        self._slots.fill(tasks.token_starts, tasks.key_lens, tasks.block_tables)
        return True

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        log_sums: Tensor,
        scale: float,
    ) -> None:
        tokens, targets = self._rows
        sequences = self._slots.first(self._max_tasks, self._task_tokens)
        gathered = queries.index_select(0, tokens)
        found, sums = self._library.attend(
            gathered, keys, values, sequences, scale, is_causal=False
        )
        out.index_copy_(0, targets, found)
        log_sums.index_copy_(0, targets, sums.T * math.log2(math.e))  # Ours are to the base 2.

    def clear(self) -> None:
        """Leaves the call nothing to do."""
        self._rows[0] = 0
        self._rows[1] = self._builder.spare_row
        self._slots.clear()
