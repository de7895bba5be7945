"""What the CPU runner will take, known before any weight is read or kernel compiled."""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from warmfleet.models.config import AttentionShape, ModelConfig
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.layout import BlockLayout, block_layout
from warmfleet.workers.cpu.machine import HAS_BFLOAT16_DOT, LANES, round_up

KV_LAYOUT = "cpu-1:layer,head,kv,token,dim"
COMPUTE_TYPES = {"float32": np.float32, "bfloat16": bfloat16, "float16": np.float16}
_KV_TYPES = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.float16, "fp8": np.uint8}
_HEAD_MULTIPLE = 16

# Matrix products reach their full rate well below this, and a step holds up running streams.
DEFAULT_BATCHED_TOKENS = 1024
LOGIT_ROWS = 96  # logits exist for this many rows at a time


def preferred_dtype() -> str:
    """Returns what `--dtype auto` means on this CPU.

    Without bfloat16 instructions, rounding would cost precision and buy little speed.
    """
    return "bfloat16" if HAS_BFLOAT16_DOT else "float32"


def kv_type(kv_dtype: str) -> np.dtype:
    """Returns the type of the pool's items.

    A spec's `kv_dtype` names the type that is computed in, and then any other that is stored, as in
    `bfloat16+fp8`.
    """
    return np.dtype(_KV_TYPES[kv_dtype.rpartition("+")[2]])


def stored_head_size(shape: AttentionShape) -> int:
    """Returns a head's size once padded to whole vectors, of the widest kind on any CPU."""
    return round_up(shape.head_size, _HEAD_MULTIPLE)


def pool_layout(config: ModelConfig, block_size: int, kv_dtype: str) -> BlockLayout:
    """Returns where each layer's keys, values and states lie in a block."""
    return block_layout(config, block_size, kv_type(kv_dtype).itemsize, _HEAD_MULTIPLE)


def working_bytes(config: ModelConfig, max_num_batched_tokens: int, num_threads: int) -> int:
    """Returns the most that a step takes beside weights and pool. Like layers share buffers."""
    hidden = config.hidden_size
    layers = config.layers
    # The floats that the buffers hold for each token.
    token = 7 * hidden + 2 * config.num_layers * config.layer_input_size
    token += config.num_streams * hidden
    token += sum({layer.mlp_size for layer in layers})
    for shape in {replace(each, kv_layer=None) for each in config.attentions.values()}:
        token += shape.num_activations * stored_head_size(shape) // shape.head_size
    for mixer in {layer.mixer for layer in layers}:
        if mixer is not None and not isinstance(mixer, AttentionShape):
            token += mixer.num_activations
    token += token // 2  # in bfloat16 again
    for experts in {layer.experts for layer in layers if layer.experts}:
        token += experts.count + experts.per_token * (hidden + 2 * experts.size)
    logits = 2 * LOGIT_ROWS * config.vocab_size
    thread = 2**19 + config.vocab_size  # its scratch
    return 4 * (max_num_batched_tokens * token + logits + num_threads * thread)


def head_working_bytes(head: HeadWeights, max_num_batched_tokens: int, num_threads: int) -> int:
    """Returns what a prediction head adds to `working_bytes`."""
    # Its inputs and each tapped stream are held a few times over, on their way to its layer.
    token = (8 + 3 * len(head.taps)) * head.config.residual_size
    of_layer = working_bytes(head.config, max_num_batched_tokens, num_threads)
    return of_layer + 4 * max_num_batched_tokens * token


def describe(kv_dtype: str, num_threads: int) -> str:
    """Returns the runner's description, for people."""
    threads = "1 thread" if num_threads == 1 else f"{num_threads} threads"
    return f"cpu, {kv_dtype}, {threads}, {32 * LANES}-bit vectors"
