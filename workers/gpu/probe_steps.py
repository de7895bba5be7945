"""The made-up steps on which a GPU's kernels are checked and timed."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from warmfleet.core.spec import FleetSpec
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.probes import PROBED_POSITIONS, at_top_of_pool, probe_step
from warmfleet.workers.torch.reference import DeviceState

# For each sequence of a step: its query tokens, those of a prefix that is shared, and all of them.
Shape: TypeAlias = Sequence[tuple[int, int, int]]

# Between them they launch attention in every form: nested prefixes, a split context, and chunks.
FEW_TOKENS: Shape = [(1, 0, 300), (1, 64, 70), (2, 64, 90)]
MANY_TOKENS: Shape = [(1, 128, 140), (2, 128, 131), (1, 64, 65), (3, 64, 80), (20, 0, 290)]
LONG_CHUNKS: Shape = [(1, 0, 70), (1030, 0, 1100), (100, 0, 100)]
MAX_TOKENS, MAX_SEQUENCES = 32, 8  # that kernels must have room for, to be checked
LONG_CONTEXT = 8192

_LONGEST_CHUNK = 2048
_FEW_BLOCKS = 23  # that a step's contexts take turns with, where their contents do not matter
_FILLED_AT_ONCE = 64  # blocks


def past_window(window: int) -> Shape:
    length = min(2 * window, PROBED_POSITIONS)
    return [(1, 0, length), (20, 0, length)]


def of_size(size: int) -> Shape:
    """Returns a step of so many tokens: three that decode, and chunks for the rest."""
    decoding = [(1, 0, 300), (1, 64, 70), (1, 64, 90)][:size]
    chunks = [min(_LONGEST_CHUNK, size - first) for first in range(3, size, _LONGEST_CHUNK)]
    return decoding + [(chunk, 0, chunk + 5) for chunk in chunks]


def sharing_a_prefix(size: int, length: int) -> Shape:
    """Returns a step of 22 tokens or more, whose contexts have about `length` keys.

    One sequence decodes alone, five share a prefix, and the last has a chunk with the other tokens.
    """
    prefix = (length - 64) // 256 * 256
    sharing = [(4, prefix, prefix + 9 + 11 * index) for index in range(5)]
    chunk = size - 21
    return [(1, 0, length), *sharing, (chunk, 0, max(chunk, length))]


def plan_of(info: RunnerInfo, shape: Shape, has_own_blocks: bool = False) -> StepPlan:
    """Lays a step out in the last blocks of the pool, where offsets are largest.

    The blocks that it writes are each one sequence's own. Those that it only reads repeat after a
    few, or with `has_own_blocks` after as many as a context or the pool has.
    """
    size = info.spec.block_size
    query_lens, shared_lens, context_lens = np.array(shape).T
    width = -(-context_lens.max() // size)
    sequences, columns = np.indices((len(shape), width))
    is_written = columns >= (context_lens - query_lens)[:, None] // size
    is_written &= columns * size < context_lens[:, None]
    num_written = int(is_written.sum())
    num_read = _FEW_BLOCKS
    if has_own_blocks:
        spare = info.num_blocks - blocks_for(shape, info.spec)
        num_read += min(width, spare // (1 + info.spec.groups.tail_width))
    is_own = (columns + 1) * size > shared_lens[:, None]
    tables = num_written + (columns + is_own * (3 + 7 * sequences)) % num_read
    tables[is_written] = np.arange(num_written)
    num_used = blocks_for(shape, info.spec, num_read)
    plan = probe_step(
        info, query_lens.tolist(), context_lens.tolist(), tables.astype(np.int32), num_used
    )
    return at_top_of_pool(plan, info, num_used)


def blocks_for(shape: Shape, spec: FleetSpec, num_read: int = _FEW_BLOCKS) -> int:
    """Returns how many blocks `plan_of` needs."""
    size, groups = spec.block_size, spec.groups
    num_written = sum(-(-total // size) - (total - new) // size for new, _, total in shape)
    count = num_read + num_written
    return count + groups.tail_width * (count if groups.window else len(shape))


def fill(state: DeviceState, plan: StepPlan) -> None:
    """Gives a plan's blocks made-up keys, values and states, the same at every call."""
    generator = torch.Generator(state.pool.device).manual_seed(0)
    for blocks in state.pool[plan.block_tables.min() :].split(_FILLED_AT_ONCE):
        wide = blocks if blocks.itemsize > 1 else torch.empty_like(blocks, dtype=torch.float16)
        blocks.copy_(wide.normal_(generator=generator))
    if plan.states is not None:
        state.state_rows[plan.states.sources.min() :].normal_(0, 0.2, generator=generator)
