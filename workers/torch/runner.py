"""Runs step plans on a torch device, with the kernels that it is given. Only a result waits."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import Ints
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint
from warmfleet.models.heads.base import HeadLayout
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_replacements import ABSENT_TOKEN_LOGIT
from warmfleet.wire.generation import Logprobs
from warmfleet.workers.runner.base import Launch, RunnerInfo
from warmfleet.workers.runner.head import RING_STATES, StateStore
from warmfleet.workers.runner.memory import check_room_to_stage
from warmfleet.workers.runner.plan import (
    MIN_SAMPLED_ROWS,
    NO_TOKENS,
    LogitRules,
    StepPlan,
    StepResult,
)
from warmfleet.workers.torch.blocks import DeviceBlocks
from warmfleet.workers.torch.head import TorchHead
from warmfleet.workers.torch.lora_replacements import HeadGroup
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.reference import DeviceState, PlainKernels

KV_LAYOUT = "layer,kv,token,head,dim"  # of a block
LOGIT_ROWS = 512  # logits exist for this many rows at a time


def new_state(model: TorchModel, info: RunnerInfo, max_num_seqs: int) -> DeviceState:
    """Allocates the pool, and makes each layer's view of it."""
    block_size = info.spec.block_size
    shape = (info.num_blocks, model.layout(block_size).block_bytes + info.spec.head_bytes)
    # Zeros, because flash-attn multiplies the unused end of a block by 0.
    blocks = model.embedding.new_zeros(shape, dtype=torch.uint8)
    sampled = blocks.new_zeros(max(max_num_seqs, MIN_SAMPLED_ROWS), dtype=torch.int32)
    return _state_over(model, blocks, block_size, sampled)


def _state_over(model: TorchModel, blocks: Tensor, block_size: int, sampled: Tensor) -> DeviceState:
    """Makes each layer's view of `blocks`, which are bytes."""
    config = model.config
    layout = model.layout(block_size)

    def view(offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
        part = blocks[:, offset : offset + math.prod(shape) * dtype.itemsize]
        return torch.unflatten(part.view(dtype), 1, shape)

    kv = {}
    for layer, each in config.attentions.items():
        shape = (each.num_kv_parts, block_size, each.num_kv_heads, each.head_size)
        kv[layer] = view(layout.places[layer].offset, model.kv_dtype, *shape).transpose(0, 1)
    row_size = max((each.row_size for each in config.recurrents.values()), default=0)
    state_rows = view(0, torch.float32, layout.rows_per_block, row_size)
    pool = blocks.view(model.kv_dtype)
    return DeviceState(layout=layout, pool=pool, kv=kv, state_rows=state_rows, sampled=sampled)


def _place_head(
    kernels: PlainKernels, info: RunnerInfo, state: DeviceState, max_num_seqs: int
) -> TorchHead:
    """Gives a prediction head its part of each block, and its rings."""
    head = kernels.model
    width = head.config.residual_size
    block_size = info.spec.block_size
    model = state.layout
    place = HeadLayout.after(
        model.block_bytes, model.groups, head.layout(block_size), width, head.dtype.itemsize
    )
    blocks = state.pool.view(torch.uint8)
    states = StateStore(
        layout=place,
        block_states=blocks[:, place.state].view(head.dtype),
        ring=head.embedding.new_zeros((max_num_seqs, RING_STATES, width)),
        block_size=block_size,
        upload=kernels.device.upload,
    )
    own = _state_over(head, blocks[:, place.start :], block_size, state.sampled)
    return TorchHead(kernels, own, states, info.max_num_batched_tokens)


class TorchRunner:
    """The `Runner` of a torch device. Its `kernels` are plain torch, or a GPU's own."""

    def __init__(
        self,
        kernels: PlainKernels,
        info: RunnerInfo,
        max_num_seqs: int,
        head: PlainKernels | None = None,
    ) -> None:
        """`head` has the kernels of a `TorchHeadModel`, if the model drafts with one."""
        self.info = info
        self.kernels = kernels
        self._device = kernels.device
        self.state = new_state(kernels.model, info, max_num_seqs)
        self._head = None if head is None else _place_head(head, info, self.state, max_num_seqs)
        self.blocks = DeviceBlocks(self.state.pool, self._device)
        # Copies of blocks are not queued behind the zeros, so those must be there first.
        wait = self._device.mark()
        wait()

    def launch(self, plan: StepPlan) -> Launch:
        with self._device.stepping():
            head = None if plan.head is None else self._head
            if plan.is_draft:
                assert head is not None
                return head.draft(plan)
            self.blocks.copy_within(plan.block_copies)
            if plan.cleared_blocks is not None:
                self.blocks.clear(plan.cleared_blocks)
            wanted = plan.wanted_rows()
            if head is not None and not head.model.taps_read:  # MTP reads every last state.
                wanted = np.arange(len(plan.token_ids), dtype=np.int32)
            if not len(wanted):  # No kernel takes no rows.
                wanted = np.zeros(1, np.int32)
            hidden = self.kernels.forward(plan, wanted, self.state)
            launch = _TorchLaunch(self, plan, wanted, hidden)
            if head is not None:
                head.store(plan, lambda: launch.final_states(wanted))
            return launch

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        adapters = self.kernels.model.adapters
        assert adapters
        with self._device.stepping():
            adapters.load(lora_slot, adapter, self._device)

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Stages weights to overwrite ours in place, as graphs have their addresses built in."""
        model = self.kernels.model
        ours = model.tensors()
        check_room_to_stage(sum(each.nbytes for each in ours))
        theirs = model.twin(checkpoint).tensors()
        if self._head and (of_head := self._head.model.staged(checkpoint)):
            ours = ours + self._head.model.tensors()
            theirs = theirs + of_head
        if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
            raise ModelError(
                f"The weights of {checkpoint.name} are stored in another form than the served ones."
            )

        def swap() -> None:
            with self._device.stepping():
                for old, new in zip(ours, theirs, strict=True):
                    old.copy_(new)
                wait = self._device.mark()
                wait()

        return swap

    def set_num_threads(self, num_threads: int) -> None:
        """Does nothing, since one thread launches a GPU's steps."""


class _TorchLaunch:
    """A step whose layers are queued. It turns their output into what the plan asks for."""

    def __init__(self, runner: TorchRunner, plan: StepPlan, wanted: Ints, hidden: Tensor) -> None:
        self._kernels = runner.kernels
        self._device = runner.kernels.device
        self._sampled = runner.state.sampled
        self._plan = plan
        self._wanted = wanted
        self._hidden: Tensor | None = hidden  # [wanted rows, hidden]

    def sample(self, rules: LogitRules) -> None:
        with self._device.stepping():
            self._parts = [*self._sample(rules), *self._score(), *self._hidden_states()]
            self._wait = self._device.mark()
            self._hidden = None  # The next step may overwrite it.

    def result(self) -> StepResult:
        with self._device.stepping():
            self._wait()
        return StepResult.join(self._parts)

    def _sample(self, rules: LogitRules) -> Iterator[StepResult]:
        """Queues the sampling. The tokens also stay on the device, for the next step to read."""
        kernels = self._kernels
        for index, (part, its_rules) in enumerate(self._plan.sampling.parts(rules, LOGIT_ROWS)):
            tokens = self._sampled[index * LOGIT_ROWS :][: len(part.rows)]
            logits = self._logits(part.rows)
            if logits is None:
                tokens.zero_()
            else:
                kernels.sample(logits, part, its_rules, tokens)
                logprobs = None
                if part.logprob_rows is not None:
                    (rows,) = self._device.upload(part.logprob_rows)
                    logprobs = self._logprobs(logits[rows], tokens[rows], part.num_top_logprobs)
                yield StepResult(self._device.download(tokens), logprobs)
            if peers := kernels.model.peers:
                peers.all_reduce(tokens)  # The others have zeros, so every rank gets rank 0's.

    def _score(self) -> Iterator[StepResult]:
        if self._plan.scoring is None:
            return
        for part in self._plan.scoring.parts(LOGIT_ROWS):
            logits = self._logits(part.rows)
            if logits is not None:
                (targets,) = self._device.upload(part.target_ids)
                scores = self._logprobs(logits, targets, part.num_top_logprobs)
                yield StepResult(NO_TOKENS, scores=scores)

    def _hidden_states(self) -> Iterator[StepResult]:
        rows = self._plan.hidden_rows
        if rows is not None and len(rows):
            states = self.final_states(rows).float()
            yield StepResult(NO_TOKENS, hidden_states=self._device.download(states))

    def final_states(self, rows: Ints) -> Tensor:
        """Returns some of the wanted rows after the final norm."""
        model = self._kernels.model
        hidden = self._hidden_of(rows)
        states = model.final_states(hidden, self._kernels.normalize)
        for replacement, own_rows in self._head_groups(rows):
            own = model.final_states(hidden[own_rows], self._kernels.normalize, replacement)
            states[own_rows] = own
        return states

    def _hidden_of(self, rows: Ints) -> Tensor:
        """Picks some of the wanted rows from the last layer's output."""
        assert self._hidden is not None
        if np.array_equal(rows, self._wanted):
            return self._hidden
        (places,) = self._device.upload(np.searchsorted(self._wanted, rows))
        return self._hidden.index_select(0, places)

    def _logits(self, rows: Ints) -> Tensor | None:
        """Returns [rows, vocabulary] on rank 0. The other ranks only compute their parts of it."""
        hidden = self._hidden_of(rows)
        if groups := self._head_groups(rows):
            return self._logits_by_group(hidden, groups)
        return self._kernels.model.logits_of(hidden, self._kernels.project)

    def _head_groups(self, rows: Ints) -> list[HeadGroup]:
        """Groups these rows by their adapter's head. Returns none if all need the model's."""
        adapters = self._kernels.model.adapters
        if adapters is None or adapters.replacements.is_empty:
            return []
        lora_slots = self._plan.token_adapters()
        return (
            []
            if lora_slots is None
            else adapters.replacements.head_groups(lora_slots[rows], self._device)
        )

    def _logits_by_group(self, hidden: Tensor, groups: list[HeadGroup]) -> Tensor | None:
        """Runs each head on its own rows. Other ranks than the first only compute their parts."""
        logits = None
        for replacement, rows in groups:
            part = self._kernels.model.logits_of(hidden[rows], self._kernels.project, replacement)
            if part is None:
                continue
            if replacement is not None and replacement.num_tokens is not None:
                part[:, replacement.num_tokens :] = ABSENT_TOKEN_LOGIT
            if logits is None:
                logits = part.new_empty((len(hidden), part.shape[1]))
            logits[rows] = part
        return logits

    def _logprobs(self, logits: Tensor, token_ids: Tensor, num_top: int) -> Logprobs:
        on_device = self._kernels.score(logits, token_ids, num_top)
        chosen, top_ids, top = map(self._device.download, on_device)
        return Logprobs(chosen, top_ids, top)
