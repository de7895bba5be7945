"""Runs step plans on the CPU."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import Bytes
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint
from warmfleet.models.lora import Adapter
from warmfleet.models.shard import Peers
from warmfleet.models.weights import Weights
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.machine import HAS_FLOAT16, aligned_zeros
from warmfleet.workers.cpu.model import CpuModel, PoolMemory
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.cpu.sizing import COMPUTE_TYPES, LOGIT_ROWS, kv_type, pool_layout
from warmfleet.workers.runner.base import FinishedLaunch, HostBlocks, Launch, RunnerInfo
from warmfleet.workers.runner.memory import check_room_to_stage
from warmfleet.workers.runner.plan import (
    NO_ADAPTER,
    NO_TOKENS,
    LogitRules,
    StepPlan,
    StepResult,
)
from warmfleet.workers.runner.prefixes import find_shared_spans
from warmfleet.workers.runner.probes import probe_step


class CpuRunner:
    """Loads the weights and compiles every kernel. The pool takes memory as it is written."""

    def __init__(
        self, weights: Weights, *, info: RunnerInfo, num_threads: int, peers: Peers | None = None
    ) -> None:
        spec = info.spec
        dtype, item = spec.kv_dtype.partition("+")[0], kv_type(spec.kv_dtype)
        if dtype == "float16" and not HAS_FLOAT16:
            raise ModelError("This CPU cannot convert float16; use --dtype bfloat16 or float32.")
        layout = pool_layout(weights.config, spec.block_size, spec.kv_dtype)
        self._blocks: Bytes = aligned_zeros((info.num_blocks, layout.block_bytes), np.uint8)
        self.blocks = HostBlocks(self._blocks)
        pool = PoolMemory(self._blocks.view(item), spec.block_size, layout)
        self._threads = threads = Threads(num_threads)
        num_rows, room = info.max_num_batched_tokens, info.adapters
        self._adapters = CpuAdapters(room, num_rows, COMPUTE_TYPES[dtype]) if room else None
        self._setting = dtype, pool, num_rows, threads, peers, self._adapters
        self._model, self._shard = CpuModel(weights, *self._setting), weights.shard
        self._info = replace(info, adapters=self._adapters.room) if self._adapters else info
        self._sampler = Sampler(info.vocab_size, threads)
        probe = probe_step(info, [1], [1], np.zeros((1, 1), np.int32))
        find_shared_spans(probe, 1, min_keys=1, max_query_len=1, max_tokens=1)  # to compile it

    @property
    def info(self) -> RunnerInfo:
        return self._info

    def set_num_threads(self, num_threads: int) -> None:
        """May be called from any thread, also during a step."""
        self._threads.num_threads = num_threads

    def launch(self, plan: StepPlan) -> Launch:
        self._check_bounds(plan)
        for source, target in plan.block_copies.tolist():
            self._blocks[target] = self._blocks[source]
        if len(plan.token_ids):
            self._model.forward(plan, plan.wanted_rows())
        return FinishedLaunch(functools.partial(self._finish, plan))

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self._adapters
        self._adapters.load(slot, adapter)

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        weights = Weights(checkpoint, self._shard)
        check_room_to_stage(weights.num_bytes())
        if self._adapters:
            self._adapters.rewind()
        return functools.partial(setattr, self, "_model", CpuModel(weights, *self._setting))

    def _check_bounds(self, plan: StepPlan) -> None:
        """The kernels check nothing, and a wrong index would spoil other requests' memory."""
        info, block_size = self._info, self._info.spec.block_size
        assert len(plan.token_ids) <= info.max_num_batched_tokens
        assert _below(plan.token_ids, info.vocab_size)
        groups = info.spec.groups
        views = [plan] if groups.has_full else []
        if groups.window and len(plan.token_ids):
            views += [plan.for_lane(lane, block_size) for lane in range(groups.num_lanes)]
        for view in views:
            assert _below(view.block_tables, info.num_blocks)
            assert _below(view.kv_slots, info.num_blocks * block_size)
            assert _below(view.positions, view.block_tables.shape[1] * block_size)
        if plan.states is not None:
            for blocks in (plan.states.sources, plan.states.targets):
                assert blocks.shape == (len(plan.context_lens), groups.num_lanes)
                assert _below(blocks, info.num_blocks)
        if plan.adapters is not None:
            assert info.adapters
            assert _below(plan.adapters[plan.adapters != NO_ADAPTER], info.adapters.num_slots)
        assert not len(plan.carried)
        assert plan.scoring is None or _below(plan.scoring.target_ids, info.vocab_size)

    def _finish(self, plan: StepPlan, rules: LogitRules) -> StepResult:
        assert rules.edits is None or _below(rules.edits.token_ids, self._info.vocab_size)
        results = []
        for sampling, its_rules in plan.sampling.parts(rules, LOGIT_ROWS):
            if (logits := self._model.compute_logits(sampling.rows)) is not None:
                results.append(self._sampler.sample(logits, sampling, its_rules))
        for scoring in plan.scoring.parts(LOGIT_ROWS) if plan.scoring else ():
            if (logits := self._model.compute_logits(scoring.rows)) is not None:
                rows = np.arange(len(logits), dtype=np.int32)
                scores = self._sampler.score(
                    logits, rows, scoring.target_ids, scoring.num_top_logprobs
                )
                results.append(StepResult(NO_TOKENS, scores=scores))
        return StepResult.join(results)


def _below(indices: NDArray[np.integer[Any]], limit: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < limit)
