"""A model's log-probabilities in float32 on the CPU, with one layer in memory at a time."""

from dataclasses import replace

import numpy as np
import torch

from warmfleet.core.arrays import Floats
from warmfleet.models.layout import block_layout
from warmfleet.models.weights import Weights
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.model import ForwardPass, Stage, TorchModel
from warmfleet.workers.torch.reference import PlainKernels, PlainStep
from warmfleet.workers.torch.runner import new_state


def reference_logprobs(weights: Weights, info: RunnerInfo, length: int) -> Floats:
    """Returns [length, vocabulary], for the tokens that `probe_step` gives a first sequence."""
    with torch.inference_mode():
        return _StreamedModel(weights, info, length).logprobs()


def reference_bytes(weights: Weights) -> int:
    """Estimates the reference's peak memory: the tables of tokens, and a layer being read."""
    config = weights.config
    width = 2 * config.hidden_size + config.num_layers * config.layer_input_size
    table_bytes = 4 * config.vocab_size * width
    layer_bytes = max(0, weights.num_bytes(4) - table_bytes) // config.num_layers
    return table_bytes + 2 * layer_bytes


class _StreamedModel(TorchModel):
    """Runs each stage on one prompt as soon as it is loaded, and then lets its weights go."""

    def __init__(self, weights: Weights, info: RunnerInfo, length: int) -> None:
        kv_dtype = torch.float8_e4m3fn if info.spec.kv_dtype.endswith("+fp8") else torch.float32
        groups = block_layout(weights.config, info.spec.block_size, kv_dtype.itemsize).groups
        table = np.arange(-(-length // info.spec.block_size), dtype=np.int32)[None]
        num_blocks = table.size * (1 + groups.tail_width)
        self._info = replace(info, spec=replace(info.spec, groups=groups), num_blocks=num_blocks)
        self._plan = probe_step(self._info, [length], [length], table)
        self._kernels = PlainKernels(self, Device())
        self._pass: ForwardPass | None = None
        super().__init__(weights, self._kernels.device.where, torch.float32, length, kv_dtype)

    def logprobs(self) -> Floats:
        """Returns [tokens, vocabulary] for the prompt, which has run by now."""
        assert self._pass is not None
        logits = self.logits_of(self._pass.hidden, self._kernels.project)
        assert logits is not None
        logprobs: Floats = logits.log_softmax(1).numpy()
        return logprobs

    def _add_stage(self, stage: Stage) -> None:
        if self._pass is None:  # The embedding has been loaded by now.
            step = PlainStep(self._kernels, self._plan, new_state(self, self._info, 1))
            self._pass = ForwardPass(step, step.embed(), None)
        stage(self._pass)
        for kept in (self._tensors, self.projections, self.experts_layers):
            kept.clear()
