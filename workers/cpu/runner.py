"""Runs step plans on the CPU."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Bytes, Floats
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint
from warmfleet.models.heads.base import HeadLayout
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.lora import Adapter
from warmfleet.models.shard import Peers
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.head import CpuHeadModel
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.machine import HAS_FLOAT16, aligned_zeros
from warmfleet.workers.cpu.mixer import PoolMemory
from warmfleet.workers.cpu.model import CpuModel
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.cpu.sizing import COMPUTE_TYPES, LOGIT_ROWS, kv_type, pool_layout
from warmfleet.workers.runner.base import FinishedLaunch, HostBlocks, Launch, RunnerInfo
from warmfleet.workers.runner.head import RING_STATES, StateStore
from warmfleet.workers.runner.memory import check_room_to_stage
from warmfleet.workers.runner.plan import (
    NO_ADAPTER,
    NO_TOKENS,
    LogitRules,
    ScoringPlan,
    StepPlan,
    StepResult,
)
from warmfleet.workers.runner.prefixes import find_shared_spans
from warmfleet.workers.runner.probes import probe_step


class CpuRunner:
    """Runs steps in the compiled kernels, each to its end before the call returns.

    Making it loads the weights and compiles every kernel. The pool takes memory as it is written.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        info: RunnerInfo,
        num_threads: int,
        peers: Peers | None = None,
        head: HeadWeights | None = None,
        max_num_seqs: int = 0,
    ) -> None:
        spec = info.spec
        dtype, _, _ = spec.kv_dtype.partition("+")
        if dtype == "float16" and not HAS_FLOAT16:
            raise ModelError("This CPU cannot convert float16; use --dtype bfloat16 or float32.")
        layout = pool_layout(weights.config, spec.block_size, spec.kv_dtype)
        # A head's view of the pool starts within the first block, and so ends past the last.
        shape = (info.num_blocks + bool(head), layout.block_bytes + spec.head_bytes)
        memory: Bytes = aligned_zeros(shape, np.uint8)
        self._blocks = memory[: info.num_blocks]
        self.blocks = HostBlocks(self._blocks)
        self._threads = Threads(num_threads)
        self._shard = weights.shard
        num_rows = info.max_num_batched_tokens
        self._adapters: CpuAdapters | None = None
        if info.adapters:
            self._adapters = CpuAdapters(info.adapters, num_rows, COMPUTE_TYPES[dtype])

        tap_shape = (num_rows, weights.config.hidden_size)
        taps = {layer: np.zeros(tap_shape, np.float32) for layer in (head.taps if head else ())}

        # An update builds the model again, around the same pool, threads and LoRA slots.
        self._build_model = functools.partial(
            CpuModel,
            dtype=dtype,
            pool=PoolMemory(self._blocks.view(kv_type(spec.kv_dtype)), spec.block_size, layout),
            max_num_rows=num_rows,
            threads=self._threads,
            peers=peers,
            adapters=self._adapters,
            taps=taps,
        )
        self._model = self._build_model(weights)
        self._head: CpuHeadModel | None = None
        if head is not None:
            self._head_weights = head
            self._taps: list[Floats] = [taps[layer] for layer in head.taps]
            self._build_head = functools.partial(
                CpuHeadModel,
                dtype=dtype,
                pool=self._place_head(head, info, memory, max_num_seqs),
                max_num_rows=num_rows,
                threads=self._threads,
                peers=peers,
            )
            self._head = self._build_head(head)
            self._head.attach(self._model)
        self._info = replace(info, adapters=self._adapters.room) if self._adapters else info
        self._sampler = Sampler(info.vocab_size, self._threads)
        probe = probe_step(info, [1], [1], np.zeros((1, 1), np.int32))
        find_shared_spans(probe, 1, min_keys=1, max_query_len=1, max_tokens=1)  # to compile it

    def _place_head(
        self, head: HeadWeights, info: RunnerInfo, memory: Bytes, max_num_seqs: int
    ) -> PoolMemory:
        """Makes the store of a head's states, and returns the pool as its layer addresses it."""
        spec = info.spec
        width = head.config.residual_size
        layout = pool_layout(head.config, spec.block_size, spec.kv_dtype)
        model_bytes = memory.shape[1] - spec.head_bytes
        place = HeadLayout.after(model_bytes, spec.groups, layout, width, item_bytes=4)
        self._states = StateStore(
            layout=place,
            block_states=self._blocks[:, place.state].view(np.float32),
            ring=np.zeros((max_num_seqs, RING_STATES, width), np.float32),
            block_size=spec.block_size,
            upload=lambda *arrays: arrays,
        )
        own = memory.reshape(-1)[place.start :][: self._blocks.size].reshape(self._blocks.shape)
        return PoolMemory(own.view(kv_type(spec.kv_dtype)), spec.block_size, layout)

    @property
    def info(self) -> RunnerInfo:
        return self._info

    def set_num_threads(self, num_threads: int) -> None:
        """Sets how many threads run the kernels. Any thread may call it, also during a step."""
        self._threads.num_threads = num_threads

    def launch(self, plan: StepPlan) -> Launch:
        """Runs the model's layers. The logits are made when the step is sampled."""
        self._check_bounds(plan)
        if plan.is_draft:
            assert self._head is not None
            self._head.draft(plan, self._states)
            return FinishedLaunch(functools.partial(self._finish, self._head, plan))
        for source, target in plan.block_copies.tolist():
            self._blocks[target] = self._blocks[source]
        if plan.cleared_blocks is not None:
            self._blocks[plan.cleared_blocks] = 0
        if len(plan.token_ids):
            self._forward(plan)
        return FinishedLaunch(functools.partial(self._finish, self._model, plan))

    def _forward(self, plan: StepPlan) -> None:
        if self._head is None or plan.head is None:
            self._model.forward(plan, plan.wanted_rows())
            return
        every_row = np.arange(len(plan.token_ids), dtype=np.int32)  # MTP reads the last states.
        self._model.forward(plan, plan.wanted_rows() if self._taps else every_row)
        self._head.store(plan, self._taps, self._states)

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        """Puts an adapter into a LoRA slot, for later steps."""
        assert self._adapters
        self._adapters.load(lora_slot, adapter)

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Builds a second model from new weights, and returns the call that swaps it in."""
        weights = Weights(checkpoint, self._shard)
        head_weights = self._head_weights.updated(checkpoint) if self._head else None
        check_room_to_stage(sum(each.num_bytes() for each in (weights, head_weights) if each))
        if self._adapters:
            self._adapters.rewind()
        model = self._build_model(weights)

        head = self._build_head(head_weights) if head_weights else self._head

        def swap() -> None:
            self._model = model
            self._head = head
            if head is not None:
                head.attach(model)

        return swap

    def _check_bounds(self, plan: StepPlan) -> None:
        """Checks indices, since a kernel would spoil other requests' memory with a wrong one."""
        info = self._info
        block_size = self._info.spec.block_size
        assert len(plan.token_ids) <= info.max_num_batched_tokens
        assert _below(plan.token_ids, info.vocab_size)
        groups = info.spec.groups
        views = [plan] if groups.has_full else []
        if groups.window and len(plan.token_ids):
            views += [plan.for_column(each, block_size) for each in range(groups.tail_width)]
        for view in views:
            assert _below(view.block_tables, info.num_blocks)
            assert _below(view.kv_slots, info.num_blocks * block_size)
            assert _below(view.positions, view.block_tables.shape[1] * block_size)
        if plan.states is not None:
            for blocks in (plan.states.sources, plan.states.targets):
                assert blocks.shape == (len(plan.context_lens), groups.tail_width)
                assert _below(blocks, info.num_blocks)
        if plan.adapters is not None:
            assert info.adapters
            assert _below(plan.adapters[plan.adapters != NO_ADAPTER], info.adapters.num_slots)
        assert not len(plan.carried)
        assert plan.hidden_rows is None or _below(plan.hidden_rows, len(plan.token_ids))
        assert plan.scoring is None or _below(plan.scoring.target_ids, info.vocab_size)

    def _finish(self, model: CpuModel, plan: StepPlan, rules: LogitRules) -> StepResult:
        """Computes the outputs that the plan asks for."""
        assert rules.edits is None or _below(rules.edits.token_ids, self._info.vocab_size)
        results = []
        # The logits are None on every rank but 0, which has gathered them.
        for sampling, its_rules in plan.sampling.parts(rules, LOGIT_ROWS):
            logits = model.compute_logits(sampling.rows)
            if logits is not None:
                results.append(self._sampler.sample(logits, sampling, its_rules))
        if plan.scoring is not None:
            results += self._score(plan.scoring)
        if plan.hidden_rows is not None:
            hidden_states = self._model.compute_hidden_states(plan.hidden_rows)
            results.append(StepResult(NO_TOKENS, hidden_states=hidden_states))
        return StepResult.join(results)

    def _score(self, scoring: ScoringPlan) -> list[StepResult]:
        """Returns the scores of the plan's prompt positions, in parts."""
        results = []
        for part in scoring.parts(LOGIT_ROWS):
            logits = self._model.compute_logits(part.rows)
            if logits is not None:
                rows = np.arange(len(logits), dtype=np.int32)
                scores = self._sampler.score(logits, rows, part.target_ids, part.num_top_logprobs)
                results.append(StepResult(NO_TOKENS, scores=scores))
        return results


def _below(indices: NDArray[np.integer[Any]], limit: int) -> bool:
    """Tells whether every index is at least 0 and less than `limit`."""
    return not indices.size or bool(indices.min() >= 0 and indices.max() < limit)
