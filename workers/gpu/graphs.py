"""Which steps replay a CUDA graph.

A step without one costs Python 0.2 to 0.4 ms for each layer, whatever its size
(`benchmarks/gpu/host.py`). That is hidden only where the GPU takes well over as long, so a model
with small layers needs graphs for larger steps than one with large layers does.
"""

from typing import NamedTuple

from warmfleet.models.config import LayerShape, ModelConfig

# In tokens. A step is padded to the next of them.
SIZES = (
    *(1, 2, 4),
    *range(8, 64, 8),
    *range(64, 256, 16),
    *range(256, 512, 32),
    *range(512, 2048, 128),
    *range(2048, 8193, 256),
)
ALWAYS_UP_TO = 2048
BYTES_EACH = 12 << 20  # an estimate of what CUDA keeps for a graph, beside its tensors
_EAGER_LAYER_S = 1e-3  # A layer that keeps the GPU busy for so long needs no graph.
_PROCESSOR_FLOPS = 6e12  # an H100's. A slower GPU gets more graphs than it needs.


class StepForm(NamedTuple):
    """All that decides which kernels a graph launches."""

    size: int
    has_adapters: bool = False
    has_flash_prefixes: bool = False


def graph_sizes(config: ModelConfig, num_processors: int, max_tokens: int) -> list[int]:
    """Returns the sizes of step that this rank's part of a model needs graphs for."""
    weights = sum(_used_weights(layer, config.hidden_size) for layer in config.layers)
    token_s = 2 * weights / config.num_layers / (num_processors * _PROCESSOR_FLOPS)
    needed = max(ALWAYS_UP_TO, _EAGER_LAYER_S / token_s)
    largest = min(max_tokens, next((size for size in SIZES if size >= needed), SIZES[-1]))
    return [size for size in SIZES if size < largest] + [largest]


def _used_weights(layer: LayerShape, hidden_size: int) -> int:
    """Returns about how many of a layer's weights one token is multiplied by."""
    num_experts = layer.experts.per_token if layer.experts else 0
    in_experts = num_experts * layer.num_expert_weights(hidden_size)
    return layer.num_dense_weights(hidden_size) + in_experts
