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
from warmfleet.core.spec import FleetSpec
from warmfleet.models.config import ModelConfig
from warmfleet.models.heads import HeadParts, HeadWeights, PlannedHead
from warmfleet.models.layout import BlockLayout
from warmfleet.models.matrix import Matrix
from warmfleet.models.sizes import GpuEstimate
from warmfleet.workers.runner.memory import MemoryNeeds
from warmfleet.workers.runner.plan import MAX_DRAFT_TOKENS, StepPlan

# The states of a step with the longest draft, and the one before it, in case all are rejected.
RING_STATES = MAX_DRAFT_TOKENS + 2
_ALIGNMENT = 64
_GPU_ITEM_BYTES = 2

Rows: TypeAlias = Any  # [tokens, width] on a device: a NumPy array or a tensor
RowFunction: TypeAlias = Callable[[Rows], Rows]


class HeadLayout(NamedTuple):
    """Says where a head's data is in a block: after all the model's, whose layout it leaves be."""

    start: int  # in bytes, of its keys and values
    state: slice  # the bytes of the last token's state
    num_bytes: int  # that it adds to a block

    @classmethod
    def after(cls, model_bytes: int, kv_bytes: int, state_bytes: int) -> "HeadLayout":
        """Places a head's keys and values, and then its state, after the model's bytes."""
        start = _aligned(model_bytes)
        state_start = _aligned(start + kv_bytes)
        state = slice(state_start, state_start + state_bytes)
        return cls(start, state, _aligned(state.stop) - model_bytes)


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
    state_bytes = head.config.hidden_size * state_item_bytes
    layout = HeadLayout.after(needs.block_bytes, layout_of(head.config).block_bytes, state_bytes)
    return replace(
        needs,
        weight_bytes=needs.weight_bytes + head.num_bytes(weight_item_bytes),
        working_bytes=needs.working_bytes + max_num_seqs * RING_STATES * state_bytes,
        block_bytes=needs.block_bytes + layout.num_bytes,
    )


def estimate_with_head(model: GpuEstimate, head: PlannedHead, layer: GpuEstimate) -> GpuEstimate:
    """Does for a plan from configs alone what `with_head` does. `layer` is for the head's layer."""
    state_bytes = _GPU_ITEM_BYTES * head.layer.hidden_size
    other_bytes = _GPU_ITEM_BYTES * head.num_other_weights
    model_bytes = model.layout.block_bytes
    place = HeadLayout.after(model_bytes, layer.layout.block_bytes, state_bytes)
    return GpuEstimate(
        weight_bytes=model.weight_bytes + layer.weight_bytes + other_bytes,
        layout=replace(model.layout, block_bytes=model_bytes + place.num_bytes),
    )


def blank_head(
    blocks: Rows, plan: StepPlan, spec: FleetSpec, upload: Callable[..., Sequence[Rows]]
) -> None:
    """Zeroes the head's part of the blocks that a step has filled without running a head.

    A worker whose weights lack the fleet's head lends blocks to others that still have it. They
    must not find there what an earlier sequence left.
    """
    if spec.head_bytes and len(filled := plan.filled_blocks(spec.block_size)):
        (block_ids,) = upload(filled)
        blocks[block_ids, -spec.head_bytes :] = 0


def _aligned(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNMENT


class RowOperations(Protocol):
    """What a device does for the parts of a head that lie outside its layer."""

    def load_norm(self, weight: Floats) -> RowFunction:
        """Returns the RMS norm with this weight."""

    def load_product(self, matrix: Matrix) -> RowFunction:
        """Returns the product with this matrix. Its result is valid until it is called again."""

    def join(self, parts: Sequence[Rows]) -> Rows:
        """Puts the parts' columns side by side."""


class HeadInputs:
    """Makes the states that a head reads, and from those and the embeddings its layer's inputs."""

    def __init__(self, parts: HeadParts, device: RowOperations) -> None:
        self._join = device.join
        self._starts_normed = parts.starts_normed
        self._token_norm = device.load_norm(parts.token_norm)
        self._state_norm = device.load_norm(parts.state_norm)
        self._joiner = None if parts.joiner is None else device.load_product(parts.joiner)
        self._fuser = None if parts.fuser is None else device.load_product(parts.fuser)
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

    def enter(self, embeddings: Rows, states: Rows) -> tuple[Rows, Rows]:
        """Returns the layer's stream, and what `HeadBuilder.pair` stands for."""
        normed = self._state_norm(states)
        pair = self._join([self._token_norm(embeddings), normed])
        if self._joiner is not None:
            return self._joiner(pair), pair
        return (normed if self._starts_normed else states), pair


class StateStore:
    """Keeps the states that later steps start from, in the blocks and in the ring."""

    def __init__(
        self, block_states: Rows, ring: Rows, block_size: int, upload: Callable[..., Sequence[Rows]]
    ) -> None:
        """Takes a view of the pool, [blocks, width], and zeros, [rows, RING_STATES, width]."""
        self._block_states = block_states
        self._rings = ring
        self._ring = ring.reshape(-1, ring.shape[2])
        self._block_size = block_size
        self._upload = upload

    def plan_to_store(self, plan: StepPlan) -> StepPlan:
        """Returns a step of the model as the head runs it, only to write its keys and values.

        A wholly cached prompt runs its last token again, and no ring has the state before that. Its
        entry is then wrong, and must stay out of the shared block. Its KV slot already points
        elsewhere, but sparse attention writes by the block tables, so those are made to agree.
        """
        firsts = plan.query_starts[:-1]
        tables = plan.block_tables.copy()
        columns = plan.positions[firsts] // self._block_size
        tables[np.arange(len(firsts)), columns] = plan.kv_slots[firsts] // self._block_size
        return replace(plan.for_head(), block_tables=tables)

    def shift(self, plan: StepPlan, states: Rows) -> Rows:
        """Keeps a step's states, and returns for each token the state of the one before."""
        assert plan.head is not None
        size = self._block_size
        if len(plan.head.copies):
            leaders, forks = self._upload(*plan.head.copies.T)
            self._rings[forks] = self._rings[leaders]

        # A sequence may start from a block that another fills in this step, so those come first.
        ends = np.flatnonzero(plan.positions % size == size - 1)
        self._move(states, ends, self._block_states, plan.filled_blocks(size))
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
        within = np.flatnonzero(offsets)
        places = _ring_places(plan.head.rows[within], positions[within] - 1)
        self._move(self._ring, places, previous, firsts[within])
        after = np.flatnonzero((offsets == 0) & (blocks > 0))
        block_ids = plan.block_tables[after, blocks[after] - 1]
        self._move(self._block_states, block_ids, previous, firsts[after])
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

    def _move(self, source: Rows, rows: NDArray[Any], target: Rows, places: NDArray[Any]) -> None:
        if len(rows):
            picked, placed = self._upload(rows, places)
            target[placed] = source[picked]


def _ring_places(rows: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
    places: NDArray[Any] = rows * RING_STATES + positions % RING_STATES
    return places
