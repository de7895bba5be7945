"""flash-linear-attention's delta rule, for long runs of prompt tokens."""

import importlib.metadata
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.config import DeltaNetShape
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.device import Device
from warmfleet.workers.torch.ops import DeltaNetLayer

# Each run is a call of its own: for several, the library would copy their lengths to the host.
MIN_RUN_TOKENS = 1024

# Takes a layer, its convolved channels, b and a, the pool's rows, and the output to write to.
LongRunsCall: TypeAlias = Callable[[DeltaNetLayer, Tensor, Tensor, Tensor, Tensor], None]


def long_runs(plan: StepPlan) -> list[int]:
    sequences: list[int] = np.flatnonzero(np.diff(plan.query_starts) >= MIN_RUN_TOKENS).tolist()
    return sequences


class LinearAttentionLibrary:
    name = "flash-linear-attention"
    _rule: Callable[..., Any]

    def load(self, shape: DeltaNetShape, dtype: torch.dtype) -> str | None:
        """Imports the library, or says why it is of no use."""
        if not any(importlib.metadata.distributions(name="fla-core")):
            return "it is not installed"
        if dtype not in (torch.float16, torch.bfloat16):
            return "it needs --dtype bfloat16 or float16"
        if shape.key_size > 256:
            return f"it does not take keys of size {shape.key_size}"
        try:
            self._rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        except Exception as error:  # It may not suit this torch or Triton.
            return f"it fails to import ({type(error).__name__}: {error})"
        return None

    def prepare(self, plan: StepPlan, sequences: list[int], device: Device) -> LongRunsCall:
        assert plan.states is not None
        sources, targets = device.upload(plan.states.sources, plan.states.targets)

        def recur(layer: DeltaNetLayer, qkv: Tensor, ba: Tensor, pool: Tensor, out: Tensor) -> None:
            shape = layer.shape
            rows = layer.first_row + torch.arange(shape.num_value_heads, device=qkv.device)
            columns, rows = rows // pool.shape[1], rows % pool.shape[1]
            for sequence in sequences:
                run = slice(*plan.query_starts[sequence : sequence + 2])
                state = pool[sources[sequence, columns], rows]
                if not plan.positions[run.start]:
                    state.zero_()  # With no state at all, the library would compile other kernels.
                found, state = self._run(layer, qkv[None, run], ba[None, run], state)
                out[run], pool[targets[sequence, columns], rows] = (
                    found[0].flatten(1),
                    state[0].flatten(1),
                )

        return recur

    def _run(self, layer: DeltaNetLayer, qkv: Tensor, ba: Tensor, state: Tensor) -> Any:
        shape, (b, a) = layer.shape, ba.chunk(2, -1)
        qk, v = qkv.tensor_split([2 * shape.num_key_heads * shape.key_size], -1)
        return self._rule(
            *qk.unflatten(-1, (-1, shape.key_size)).chunk(2, -2),
            v.unflatten(-1, (-1, shape.value_size)),
            g=-layer.decay * functional.softplus(a.float() + layer.decay_bias),
            beta=b.sigmoid(),
            initial_state=state.view(1, -1, shape.key_size, shape.value_size),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
