"""Shows on the device itself that a sequence's bits do not depend on the steps that compute it.

One sequence, the *subject*, continues a made-up context. It first computes its new tokens alone, in
one chunk. It then computes them again a few at a time: decoding alone, beside sequences that share
its prefix, and behind chunks that fill each tile of the products. Its hidden states and
log-probabilities must be equal bit for bit. Its tokens cross from one part of attention into the
next, and with `--enable-lora` it runs with and without an adapter, beside other adapters.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.spec import FleetSpec
from warmfleet.workers.gpu import exact_inputs, probe_steps
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import NO_ADAPTER, StatePlan, StepPlan
from warmfleet.workers.runner.probes import at_top_of_pool, probe_step, probe_tokens
from warmfleet.workers.torch.reference import DeviceState
from warmfleet.workers.torch.runner import LOGIT_ROWS

_SUBJECT, _SHARER, _FILLER = range(3)  # the sequences, which all have one prefix
_TOKENS_BEFORE_PART = 3  # of the subject's new ones
_TOKENS_BESIDE_FILLER = 2
_LONGEST_FILLER = 2048


class _Chunk(NamedTuple):
    sequence: int
    start: int  # among the sequence's new tokens
    length: int


class Proof:
    """Lays out the steps for a context of about `context_len` tokens, and for steps of `sizes`."""

    def __init__(self, spec: FleetSpec, context_len: int, sizes: Sequence[int]) -> None:
        self._spec = spec
        part_start = exact_inputs.PART_STARTS[context_len >= exact_inputs.PART_STARTS][-1]
        self._first_position = int(part_start) - _TOKENS_BEFORE_PART
        self._steps = {
            "a token that is decoded alone": [_Chunk(_SUBJECT, 0, 1)],
            "a token on a shared prefix": [_Chunk(_SHARER, 0, 1), _Chunk(_SUBJECT, 1, 1)],
            "a draft on a shared prefix": [_Chunk(_SUBJECT, 2, 3), _Chunk(_SHARER, 1, 2)],
        }
        self._num_tokens = 5
        for size in sizes:
            length = min(size - _TOKENS_BESIDE_FILLER, _LONGEST_FILLER)
            if length > 0:
                own = _Chunk(_SUBJECT, self._num_tokens, _TOKENS_BESIDE_FILLER)
                name = f"a step of {length + own.length:,} tokens"
                self._steps[name] = [_Chunk(_FILLER, 0, length), own]
                self._num_tokens += own.length

        # The prefix's blocks come first, and then each sequence's own.
        longest = max(self._num_tokens, min(max(sizes), _LONGEST_FILLER))
        self.max_position = self._first_position + longest
        num_shared = self._first_position // spec.block_size
        num_own = -(-self.max_position // spec.block_size) - num_shared
        self._tables = np.tile(np.arange(num_shared + num_own, dtype=np.int32), (3, 1))
        self._tables[:, num_shared:] += num_own * np.arange(3, dtype=np.int32)[:, None]
        count = num_shared + 3 * num_own
        self.num_blocks = count + spec.groups.tail_width * (count if spec.groups.window else 3)

    def find_inequality(
        self, kernels: GpuKernels, info: RunnerInfo, state: DeviceState
    ) -> str | None:
        """Runs the steps in the pool's last blocks, and describes the first that is unequal."""
        info = replace(info, num_blocks=len(state.pool))
        adapters = kernels.model.adapters
        outcomes = {}
        with kernels.gpu.stepping():
            if adapters:
                adapters.make_up()
            for lora_slot in (NO_ADAPTER, 0) if adapters else (NO_ADAPTER,):
                suffix = "" if lora_slot == NO_ADAPTER else ", with an adapter"
                for name, is_equal in self._compare(kernels, info, state, lora_slot).items():
                    outcomes[name + suffix] = is_equal
            unequal = first_false(outcomes)
        return unequal and f"{unequal} gave other bits than a prefill of the same tokens"

    def _compare(
        self, kernels: GpuKernels, info: RunnerInfo, state: DeviceState, lora_slot: int
    ) -> dict[str, Tensor]:
        """Says for each step whether its bits are equal. Nothing waits for the device."""
        whole = [_Chunk(_SUBJECT, 0, self._num_tokens)]
        everyone = self._plan(info, [_Chunk(each, 0, 1) for each in range(3)], lora_slot)
        probe_steps.fill(state, everyone)
        expected = _outputs(kernels, state, self._plan(info, whole, lora_slot), whole, num_top=0)
        probe_steps.fill(state, everyone)
        outcomes = {}
        for index, (name, chunks) in enumerate(self._steps.items()):
            # A step gives as many of the best tokens as any of its requests asks for.
            found = _outputs(kernels, state, self._plan(info, chunks, lora_slot), chunks, index % 3)
            own = next(chunk for chunk in chunks if chunk.sequence == _SUBJECT)
            # A NaN is unequal to itself, so kernels that give nothing else cannot pass.
            outcomes[name] = (found == expected[own.start : own.start + own.length]).all()
        return outcomes

    def _plan(self, info: RunnerInfo, chunks: Sequence[_Chunk], lora_slot: int) -> StepPlan:
        """Makes a step in which each sequence has its own tokens and blocks, wherever it stands."""
        sequences = [chunk.sequence for chunk in chunks]
        lengths = [chunk.length for chunk in chunks]
        ends = [self._first_position + chunk.start + chunk.length for chunk in chunks]
        plan = probe_step(info, lengths, ends, self._tables[sequences], self.num_blocks)
        owners = np.repeat(sequences, lengths)
        plan = replace(plan, token_ids=probe_tokens(plan.positions, owners, info.vocab_size))
        if plan.states is not None:
            width = self._spec.groups.tail_width
            all_states = np.arange(self.num_blocks - 3 * width, self.num_blocks, dtype=np.int32)
            states = all_states.reshape(3, width)[sequences]
            plan = replace(plan, states=StatePlan(states, states))
        if info.adapters:
            theirs = min(1, info.adapters.num_slots - 1)
            slots = np.array([lora_slot if each == _SUBJECT else theirs for each in sequences])
            if (slots != NO_ADAPTER).any():
                plan = replace(plan, adapters=slots.astype(np.int32))
        return at_top_of_pool(plan, info, self.num_blocks)


def _outputs(
    kernels: GpuKernels, state: DeviceState, plan: StepPlan, chunks: Sequence[_Chunk], num_top: int
) -> Tensor:
    """Runs a step. Returns each subject token's hidden state, logits and a log-probability."""
    num_tokens = len(plan.token_ids)
    # As many rows as can be go through the head, so that it too takes each tile.
    wanted = np.arange(max(0, num_tokens - LOGIT_ROWS), num_tokens, dtype=np.int32)
    hidden = kernels.forward(plan, wanted, state)
    logits = kernels.model.logits_of(hidden, kernels.project)
    index = next(index for index, chunk in enumerate(chunks) if chunk.sequence == _SUBJECT)
    own = np.arange(*plan.query_starts[index : index + 2], dtype=np.int32)
    rows, token_ids = kernels.gpu.upload(own - wanted[0], plan.token_ids[own])
    if logits is None:  # Only rank 0 has them.
        return hidden[rows].float()
    chosen = kernels.score(logits[rows], token_ids, num_top)[0]
    return torch.cat([hidden[rows].float(), logits[rows].float(), chosen[:, None]], 1)


def first_false(outcomes: dict[str, Tensor]) -> str | None:
    """Waits for the device, and returns the first name whose outcome is false."""
    values = torch.stack(list(outcomes.values())).tolist()
    return next((name for name, value in zip(outcomes, values, strict=True) if not value), None)
