"""What the CPU runner will take, known before any weight is read or kernel compiled."""

import math

import numpy as np

from warmfleet.checkpoint.config import ModelConfig
from warmfleet.workers.cpu.machine import HAS_BFLOAT16_DOT, LANES, round_up

KV_LAYOUT = "cpu-1:layer,head,kv,token,dim"
KV_TYPES = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.float16}

# Matrix products reach their full rate well below this, and a step holds up running streams.
DEFAULT_BATCHED_TOKENS = 1024
LOGIT_ROWS = 96  # logits exist for this many rows at a time


def preferred_dtype() -> str:
    """Without bfloat16 instructions, rounding would cost precision and buy little speed."""
    return "bfloat16" if HAS_BFLOAT16_DOT else "float32"


def stored_head_size(config: ModelConfig) -> int:
    """A head is padded with zeros to whole vectors, of the widest kind on any CPU."""
    return round_up(config.head_size, 16)


def block_shape(config: ModelConfig, block_size: int) -> tuple[int, ...]:
    return (config.num_layers, config.num_kv_heads, 2, block_size, stored_head_size(config))


def block_bytes(config: ModelConfig, block_size: int, dtype: str) -> int:
    return math.prod(block_shape(config, block_size)) * np.dtype(KV_TYPES[dtype]).itemsize


def working_bytes(config: ModelConfig, max_num_batched_tokens: int, num_threads: int) -> int:
    """The most that a step takes beside weights and pool."""
    heads = (5 * config.num_heads + 2 * config.num_kv_heads) * stored_head_size(config)
    token = 5 * config.hidden_size + config.intermediate_size + heads
    token += token // 2  # in bfloat16 again
    logits = 2 * LOGIT_ROWS * config.vocab_size
    thread = 2**19 + config.vocab_size
    return 4 * (max_num_batched_tokens * token + logits + num_threads * thread)


def describe(dtype: str, num_threads: int) -> str:
    threads = "1 thread" if num_threads == 1 else f"{num_threads} threads"
    return f"cpu, {dtype}, {threads}, {32 * LANES}-bit vectors"
