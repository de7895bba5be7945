"""Runs step plans on the CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.core.arrays import BlockIds, Bytes, Tokens
from warmfleet.core.errors import ModelError
from warmfleet.messages.generation import Logprobs
from warmfleet.workers.cpu.machine import HAS_FLOAT16
from warmfleet.workers.cpu.memory import aligned_zeros
from warmfleet.workers.cpu.model import Model
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sampler import Sampler
from warmfleet.workers.cpu.sizing import KV_TYPES, LOGIT_ROWS, block_shape
from warmfleet.workers.models.shard import Peers
from warmfleet.workers.models.weights import Weights
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import SamplingPlan, ScoringPlan, StepPlan, StepResult


class CpuRunner:
    """Loads the weights and compiles every kernel. The pool takes memory as it is written."""

    def __init__(
        self, weights: Weights, *, info: RunnerInfo, num_threads: int, peers: Peers | None = None
    ) -> None:
        spec = info.spec
        if spec.kv_dtype == "float16" and not HAS_FLOAT16:
            raise ModelError("This CPU cannot convert float16; use --dtype bfloat16 or float32.")
        self._info = info
        shape = (info.num_blocks, *block_shape(weights.config, spec.block_size))
        pool = aligned_zeros(shape, KV_TYPES[spec.kv_dtype])
        self._blocks: Bytes = pool.reshape(info.num_blocks, -1).view(np.uint8)
        self._threads = threads = Threads(num_threads)
        self._model = Model(weights, pool, info.max_num_batched_tokens, threads, peers)
        self._sampler = Sampler(info.vocab_size, threads)

    @property
    def info(self) -> RunnerInfo:
        return self._info

    def set_num_threads(self, num_threads: int) -> None:
        """May be called from any thread, also during a step."""
        self._threads.num_threads = num_threads

    def run(self, plan: StepPlan) -> StepResult:
        self._check_bounds(plan)
        for source, target in plan.block_copies.tolist():
            self._blocks[target] = self._blocks[source]
        wanted = plan.sampling.rows
        if plan.scoring is not None:
            wanted = np.concatenate([wanted, plan.scoring.rows])
        if len(plan.token_ids):
            self._model.forward(plan, np.unique(wanted))
        token_ids, logprobs = self._sample(plan.sampling)
        scores = None if plan.scoring is None else self._score(plan.scoring)
        return StepResult(token_ids, logprobs, scores)

    def read_blocks(self, block_ids: BlockIds, out: Bytes) -> None:
        for row, block_id in enumerate(block_ids.tolist()):
            out[row] = self._blocks[block_id]

    def write_blocks(self, block_ids: BlockIds, data: Bytes) -> None:
        self._blocks[block_ids] = data

    def _check_bounds(self, plan: StepPlan) -> None:
        """The kernels check nothing, and a wrong index would spoil other requests' memory."""
        info, block_size = self._info, self._info.spec.block_size
        assert len(plan.token_ids) <= info.max_num_batched_tokens
        assert _below(plan.token_ids, info.vocab_size)
        assert _below(plan.block_tables, info.num_blocks)
        assert _below(plan.kv_slots, info.num_blocks * block_size)
        assert _below(plan.positions, plan.block_tables.shape[1] * block_size)
        assert plan.sampling.edits is None or _below(plan.sampling.edits.token_ids, info.vocab_size)
        assert plan.scoring is None or _below(plan.scoring.target_ids, info.vocab_size)

    def _sample(self, plan: SamplingPlan) -> tuple[Tokens, Logprobs | None]:
        token_ids, parts = [np.zeros(0, np.int32)], []
        for first in range(0, len(plan.rows), LOGIT_ROWS):
            logits = self._model.logits(plan.rows[first : first + LOGIT_ROWS])
            if logits is not None:
                tokens, logprobs = self._sampler.sample(logits, plan, first)
                token_ids.append(tokens)
                parts += [logprobs] if logprobs else []
        if plan.logprob_rows is None or not parts:
            return np.concatenate(token_ids), None
        # The parts come slice by slice, and the plan may name its rows in any order.
        by_slice = np.argsort(plan.logprob_rows // LOGIT_ROWS, kind="stable")
        return np.concatenate(token_ids), _join(parts, np.argsort(by_slice))

    def _score(self, plan: ScoringPlan) -> Logprobs | None:
        parts = []
        for first in range(0, len(plan.rows), LOGIT_ROWS):
            logits = self._model.logits(plan.rows[first : first + LOGIT_ROWS])
            if logits is not None:
                rows = np.arange(len(logits), dtype=np.int32)
                targets = plan.target_ids[first : first + LOGIT_ROWS]
                parts.append(self._sampler.score(logits, rows, targets, plan.num_top_logprobs))
        return _join(parts, slice(None)) if parts else None


def _below(indices: NDArray[np.integer[Any]], limit: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < limit)


def _join(parts: list[Logprobs], order: NDArray[np.intp] | slice) -> Logprobs:
    return Logprobs(
        np.concatenate([part.chosen for part in parts])[order],
        np.concatenate([part.top_ids for part in parts])[order],
        np.concatenate([part.top for part in parts])[order],
    )
