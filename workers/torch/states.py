"""What the recurrent mixers share in plain torch: their states in the pool, and the convolution."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.models.mixers.recurrent import ConvolvingShape, Mamba2Shape
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.device import Device


class HeldStates(NamedTuple):
    """One layer's part of each sequence's state, as views of a copy."""

    matrices: Tensor  # [sequences, heads, a matrix's floats]
    recent: Tensor  # [sequences, conv size - 1, channels]

    @staticmethod
    def of(shape: ConvolvingShape, rows: Tensor) -> "HeldStates":
        """Finds them in [sequences, state rows, row size], and leaves the padding out."""
        matrices, others = rows.tensor_split([shape.num_matrices], 1)
        if isinstance(shape, Mamba2Shape):
            matrices = matrices[..., : shape.state_size * shape.head_size]
        recent = others.flatten(1)[:, : (shape.conv_size - 1) * shape.num_channels]
        return HeldStates(matrices, recent.unflatten(1, (-1, shape.num_channels)))


def used_parts(shape: ConvolvingShape, rows: Tensor) -> list[Tensor]:
    """Returns each part that such states have, as [sequences, floats]."""
    return [part.flatten(1) for part in HeldStates.of(shape, rows) if part.numel()]


class StepStates:
    """Takes the sequences of one step through their tokens, in turns.

    In turn `t`, every sequence that has a token number `t` takes it. Sequences are sorted with the
    longest first, so those are always the first few: lengths of 4, 2 and 1 give turns of 3, 2, 1
    and 1 sequences.
    """

    def __init__(self, plan: StepPlan, state_rows: Tensor, device: Device) -> None:
        assert plan.states is not None
        lengths = np.diff(plan.query_starts)
        order = np.argsort(-lengths, kind="stable")
        starts = plan.query_starts[order]
        turns = np.arange(lengths.max())
        self._pool = state_rows  # [blocks, rows in a block, row size]
        self._counts: list[int] = np.searchsorted(-lengths[order], -turns).tolist()  # by turn
        self._starts, positions, self._sources, self._targets = device.upload(
            starts, plan.positions[starts], plan.states.sources[order], plan.states.targets[order]
        )
        self._is_new = (positions == 0)[:, None, None]

    def turns(self) -> Iterator[Tensor]:
        """Yields the tokens of each turn. They belong to the first sequences, in order."""
        for turn, count in enumerate(self._counts):
            yield self._starts[:count] + turn

    @contextlib.contextmanager
    def holding(self, shape: ConvolvingShape, first_row: int) -> Iterator[HeldStates]:
        """Copies a layer's states from their sources, and afterwards to their targets."""
        state_rows = first_row + torch.arange(shape.num_state_rows, device=self._pool.device)
        columns = state_rows // self._pool.shape[1]
        rows = state_rows % self._pool.shape[1]
        held = self._pool[self._sources[:, columns], rows].masked_fill_(self._is_new, 0)
        yield HeldStates.of(shape, held)
        self._pool[self._targets[:, columns], rows] = held

    def convolve(self, x: Tensor, weights: Tensor, recent: Tensor) -> Tensor:
        """Convolves [tokens, channels] with [channels, size], and leaves `recent` up to date."""
        out = torch.empty_like(x)
        for tokens in self.turns():
            window = torch.cat([recent[: len(tokens)], x[tokens, None]], 1)
            recent[: len(tokens)] = window[:, 1:]
            out[tokens] = (window * weights.T).sum(1)
        return out
