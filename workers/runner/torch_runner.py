"""Runs step plans through the torch model."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from warmfleet.core.arrays import BlockIds, Bytes
from warmfleet.messages.generation import Logprobs
from warmfleet.workers.attention.base import AttentionBackend
from warmfleet.workers.attention.step import plan_attention
from warmfleet.workers.models.llama import Llama, ModelInputs
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.graphs import DecodeGraphs
from warmfleet.workers.runner.plan import StepPlan, StepResult
from warmfleet.workers.runner.prefix_groups import find_prefix_groups
from warmfleet.workers.runner.sampling import ROWS_AT_ONCE, StepSampler, logprobs
from warmfleet.workers.runner.staging import Stager

KV_LAYOUT = "layer,kv,token,head,dim"

# Bytes of keys and values that shared prefixes must save a layer from reading, to pay for a second
# call and a merge, or for leaving the graphs. From launch costs and bandwidth; not tuned on a GPU.
SHARING_PAYS_BYTES = 32 << 20
SHARING_BEATS_GRAPH_BYTES = 512 << 20
# A longer chunk of a prompt is bound by arithmetic, and gains nothing from fewer reads.
_MAX_SHARING_QUERY_LEN = 64
COPY_BYTES = 64 << 20  # the most device memory that one copy of blocks takes


class TorchRunner:
    def __init__(
        self, model: Llama, backend: AttentionBackend, device: Device, info: RunnerInfo
    ) -> None:
        self.info = info
        self.graphs: DecodeGraphs | None = None
        self._model, self._backend, self._device = model, backend, device
        self._stager = Stager(device)
        config = model.config
        block = (info.spec.block_size, config.num_kv_heads, config.head_size)
        # Zeros, because kernels multiply the unused end of a block by 0. The last block is spare.
        shape = (config.num_layers, 2, info.num_blocks + 1, *block)
        self.pool = torch.zeros(shape, dtype=model.dtype, device=device.where)
        self._token_bytes = self.pool[0, :, 0, 0].nbytes
        self._blocks = self.pool.view(torch.uint8).flatten(0, 1).flatten(2).transpose(0, 1)

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepResult:
        with self._device.stepping():
            put, scoring = self._stager.put, plan.scoring
            num_sampled = len(plan.sampling.rows)
            wanted = np.concatenate([plan.sampling.rows, *([scoring.rows] if scoring else [])])
            rows = put(wanted if len(wanted) else np.zeros(1, np.int32))
            forward = self._stage_model(plan)
            sampler = StepSampler(plan.sampling, put)
            targets = put(scoring.target_ids) if scoring else None
            copies = put(plan.block_copies) if len(plan.block_copies) else None
            self._stager.flush()

            if copies is not None:
                for part in self._parts(len(copies)):
                    self.pool[:, :, copies[part, 1]] = self.pool[:, :, copies[part, 0]]
            hidden = forward(rows)
            logits = self._model.logits(hidden[:num_sampled]) if num_sampled else None
            result = StepResult(np.zeros(0, np.int32)) if logits is None else sampler(logits)
            if scoring is None or targets is None:
                return result
            scores = self._score(hidden[num_sampled:], targets, scoring.num_top_logprobs)
            return StepResult(result.token_ids, result.logprobs, scores)

    def read_blocks(self, block_ids: BlockIds, out: Bytes) -> None:
        with self._device.copying():
            for part in self._parts(len(block_ids)):
                blocks = self._blocks[self._index(block_ids[part])]
                torch.from_numpy(out[part]).view(blocks.shape).copy_(blocks)

    def write_blocks(self, block_ids: BlockIds, data: Bytes) -> None:
        with self._device.copying():
            for part in self._parts(len(block_ids)):
                blocks = torch.from_numpy(np.require(data[part], requirements=["C", "W"]))
                blocks = blocks.to(self._device.where).view(-1, *self._blocks.shape[1:])
                self._blocks[self._index(block_ids[part])] = blocks

    def set_num_threads(self, num_threads: int) -> None:
        """A GPU's steps are launched by one thread."""

    def _index(self, block_ids: BlockIds) -> Tensor:
        return torch.from_numpy(block_ids.astype(np.int64)).to(self._device.where)

    def _parts(self, num_blocks: int) -> list[slice]:
        step = max(1, COPY_BYTES // self.info.block_bytes)
        return [slice(start, start + step) for start in range(0, num_blocks, step)]

    def _stage_model(self, plan: StepPlan) -> Callable[[Tensor], Tensor]:
        put, block_size = self._stager.put, self.info.spec.block_size
        groups = find_prefix_groups(
            plan.block_tables,
            plan.context_lens,
            plan.query_starts,
            block_size,
            min_saved_tokens=block_size,
            max_query_len=_MAX_SHARING_QUERY_LEN,
        )
        saved_blocks = sum((len(group.sequences) - 1) * group.num_blocks for group in groups)
        saved_bytes = saved_blocks * block_size * self._token_bytes
        if self.graphs and self.graphs.fits(plan) and saved_bytes < SHARING_BEATS_GRAPH_BYTES:
            return self.graphs.stage(plan, put)
        attention = plan_attention(
            self._backend,
            plan.query_starts,
            plan.context_lens,
            plan.block_tables,
            block_size,
            groups if saved_bytes >= SHARING_PAYS_BYTES else [],
            put,
        )
        inputs = ModelInputs(
            put(plan.token_ids), put(plan.positions), put(plan.kv_slots), attention
        )
        return functools.partial(self._model.forward, inputs, self.pool)

    def _score(self, hidden: Tensor, targets: Tensor, num_top: int) -> Logprobs | None:
        parts = []
        for start in range(0, len(targets), ROWS_AT_ONCE):
            rows = slice(start, min(start + ROWS_AT_ONCE, len(targets)))
            logits = self._model.logits(hidden[rows])
            if logits is not None:
                parts.append(logprobs(logits, targets[rows], num_top))
        if not parts:
            return None
        return Logprobs(
            chosen=np.concatenate([part.chosen for part in parts]),
            top_ids=np.concatenate([part.top_ids for part in parts]),
            top=np.concatenate([part.top for part in parts]),
        )
