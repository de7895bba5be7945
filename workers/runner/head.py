"""Runs a prediction head beside a model, the same way on every device.

The papers' entry `i` of a head is made from the model's state at `i` and the token at `i + 1`. A
block's hash does not cover the token after the block, so the entry is stored one place later:

    position   0      1        2        ...   15        |  16
    entry      none   h0, t1   h1, t2   ...   h14, t15  |  h15, t16
    state                                     h15       |

Then all that a block holds follows from its own tokens and those before, and no block is lost to
reuse. But a step's first token needs the state of the one before, which an earlier step computed.
At the start of a block that may have been another request's step, or another worker's, so each
block ends with its last token's state. Within a block it is the sequence's own, and comes from a
*ring* that has each running sequence's last few states.

A step of the model only stores the head's keys and values. A *draft pass* runs the whole head on
one token of each sequence, and leaves its output in the ring as that token's state, for the next
pass. The step that checks the draft then overwrites both, so no guess stays in a block.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Floats
from warmfleet.models.config import ModelConfig
from warmfleet.models.heads.base import HeadLayout
from warmfleet.models.heads.weights import HeadParts, HeadWeights
from warmfleet.models.layout import BlockLayout
from warmfleet.models.matrix import Matrix
from warmfleet.workers.runner.memory import MemoryNeeds
from warmfleet.workers.runner.plan import MAX_DRAFT_TOKENS, StepPlan

# The states of a step with the longest draft, and the one before it, in case all are rejected.
RING_STATES = MAX_DRAFT_TOKENS + 2

Rows: TypeAlias = Any  # [tokens, width] on a device: a NumPy array or a tensor
RowFunction: TypeAlias = Callable[[Rows], Rows]


def with_head(
    needs: MemoryNeeds,
    head: HeadWeights | None,
    layout_of: Callable[[ModelConfig], BlockLayout],
    weight_item_bytes: int | None,
    state_item_bytes: int,
    max_num_seqs: int,
) -> MemoryNeeds:
    """Adds a head's weights, its part of each block and its rings to what a rank needs."""
    if head is None:
        return needs
    state_width = head.config.residual_size
    state_bytes = state_width * state_item_bytes
    layout = HeadLayout.after(
        needs.block_bytes, needs.groups, layout_of(head.config), state_width, state_item_bytes
    )
    return replace(
        needs,
        weight_bytes=needs.weight_bytes + head.num_bytes(weight_item_bytes),
        working_bytes=needs.working_bytes + max_num_seqs * RING_STATES * state_bytes,
        block_bytes=needs.block_bytes + layout.num_bytes,
    )


class RowOperations(Protocol):
    """What a device does for the parts of a head that lie outside its layer."""

    def load_norm(self, weight: Floats) -> RowFunction:
        """Returns the RMS norm with this weight."""

    def load_product(self, matrix: Matrix) -> RowFunction:
        """Returns the product with this matrix. Its result is valid until it is called again.

        Its input has a row for each token, or with hyper-connections one for each residual stream.
        """

    def join(self, parts: Sequence[Rows]) -> Rows:
        """Puts the parts' columns side by side."""


class LayerInputs(NamedTuple):
    """What a head's layer starts from."""

    x: Rows  # its stream; or with several streams, what its first connection adds to each
    pair: Rows | None = None  # what `HeadBuilder.pair` stands for
    streams: Rows | None = None  # [tokens, streams, hidden], before that connection


class HeadInputs:
    """Makes the states that a head reads, and from those and the embeddings its layer's inputs."""

    def __init__(self, parts: HeadParts, device: RowOperations) -> None:
        def product(matrix: Matrix | None) -> RowFunction | None:
            return None if matrix is None else device.load_product(matrix)

        self._join = device.join
        self._starts_normed = parts.starts_normed
        self._token_norm = device.load_norm(parts.token_norm)
        self._state_norm = device.load_norm(parts.state_norm)
        self._joiner = product(parts.joiner)
        self._token_projection = product(parts.token_projection)
        self._state_projection = product(parts.state_projection)
        self._fuser = product(parts.fuser)
        self._fuser_norm = None if parts.fuser_norm is None else device.load_norm(parts.fuser_norm)
        self._tap_norms = [device.load_norm(weight) for weight in parts.tap_norms]

    def fuse(self, taps: Sequence[Rows]) -> Rows:
        """Returns EAGLE's states, from the streams that it taps."""
        assert self._fuser is not None
        width = taps[0].shape[1]
        x = self._join(taps)
        if self._fuser_norm is not None:
            x = self._fuser_norm(x)
        for index, norm in enumerate(self._tap_norms):
            columns = slice(index * width, (index + 1) * width)
            x[:, columns] = norm(x[:, columns])
        return self._fuser(x)

    def enter(self, embeddings: Rows, states: Rows) -> LayerInputs:
        """Joins each token's embedding with the state before it."""
        num_tokens, hidden = embeddings.shape
        tokens = self._token_norm(embeddings)
        normed = self._state_norm(states.reshape(-1, hidden))  # a row for each stream
        if self._token_projection and self._state_projection:
            streams = self._state_projection(normed).reshape(num_tokens, -1, hidden)
            return LayerInputs(self._token_projection(tokens), streams=streams)
        pair = self._join([tokens, normed])
        if self._joiner:
            return LayerInputs(self._joiner(pair))
        return LayerInputs(normed if self._starts_normed else states, pair)


class StateStore:
    """Keeps the states that later steps start from, in the blocks and in the ring."""

    def __init__(
        self,
        layout: HeadLayout,
        block_states: Rows,
        ring: Rows,
        block_size: int,
        upload: Callable[..., Sequence[Rows]],
    ) -> None:
        """Takes the pool's view of `layout.state`, and zeros, [rows, RING_STATES, width]."""
        self._layout = layout
        self._block_states = block_states
        self._rings = ring
        self._ring = ring.reshape(-1, ring.shape[2])
        self._block_size = block_size
        self._upload = upload

    def shift(self, plan: StepPlan, states: Rows) -> Rows:
        """Keeps a step's states, and returns for each token the state of the one before."""
        assert plan.head is not None
        size = self._block_size
        if len(plan.head.copies):
            leaders, forks = self._upload(*plan.head.copies.T)
            self._rings[forks] = self._rings[leaders]

        # A sequence may start from a block that another fills in this step, so those come first.
        ends = np.flatnonzero(plan.positions % size == size - 1)
        block_ids = self._written_blocks(plan, ends)
        self._move(self._in_parts(states), ends, self._block_states, block_ids)
        (before,) = self._upload(np.arange(-1, len(states) - 1).clip(0))
        previous = states[before]
        self.read_into(previous, plan)
        self.remember(plan, states)
        return previous

    def read_into(self, previous: Rows, plan: StepPlan) -> None:
        """Sets the row of each sequence's first token to the state of the token before that."""
        assert plan.head is not None
        firsts = plan.query_starts[:-1]
        positions = plan.positions[firsts]
        blocks, offsets = np.divmod(positions, self._block_size)
        # A wholly cached prompt runs its last token again, and no ring has the state before that.
        # Its entry is then wrong, but its KV slot keeps that out of the shared block.
        within = np.flatnonzero(offsets)
        places = _ring_places(plan.head.rows[within], positions[within] - 1)
        self._move(self._ring, places, previous, firsts[within])
        after = np.flatnonzero((offsets == 0) & (blocks > 0))
        block_ids = self._listed_blocks(plan, after, blocks[after] - 1)
        self._move(self._block_states, block_ids, self._in_parts(previous), firsts[after])
        if not positions.all():  # Nothing attends to this entry, but its bytes must not vary.
            (rows,) = self._upload(firsts[positions == 0])
            previous[rows] = 0

    def remember(self, plan: StepPlan, states: Rows) -> None:
        """Puts each sequence's last states into its ring."""
        assert plan.head is not None
        sequences = np.repeat(np.arange(len(plan.context_lens)), np.diff(plan.query_starts))
        last = np.flatnonzero(plan.positions >= plan.context_lens[sequences] - RING_STATES)
        places = _ring_places(plan.head.rows[sequences[last]], plan.positions[last])
        self._move(states, last, self._ring, places)

    def _in_parts(self, states: Rows) -> Rows:
        """Returns states as [tokens, parts, part size], which is a view of contiguous ones."""
        return states.reshape(len(states), self._layout.num_state_parts, -1)

    def _written_blocks(self, plan: StepPlan, tokens: NDArray[Any]) -> NDArray[Any]:
        """Returns the blocks that some of a step's tokens write to, [tokens, parts]."""
        if not self._layout.is_in_window:
            return plan.kv_slots[tokens, None] // self._block_size
        assert plan.windows is not None
        slots = plan.windows.kv_slots[: self._layout.num_state_parts, tokens]
        return np.ascontiguousarray(slots.T) // self._block_size

    def _listed_blocks(
        self, plan: StepPlan, sequences: NDArray[Any], indices: NDArray[Any]
    ) -> NDArray[Any]:
        """Returns one entry of each of some sequences' block tables, [sequences, parts]."""
        if not self._layout.is_in_window:
            return plan.block_tables[sequences, indices, None]
        assert plan.windows is not None
        tables = plan.windows.block_tables[: self._layout.num_state_parts]
        in_window = indices - plan.windows.first_blocks[sequences]
        return np.ascontiguousarray(tables[:, sequences, in_window].T)

    def _move(self, source: Rows, rows: NDArray[Any], target: Rows, places: NDArray[Any]) -> None:
        if len(rows):
            picked, placed = self._upload(rows, places)
            target[placed] = source[picked]


def _ring_places(rows: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
    places: NDArray[Any] = rows * RING_STATES + positions % RING_STATES
    return places
