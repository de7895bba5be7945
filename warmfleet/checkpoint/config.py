"""The shape of a model in the Llama family."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    # Radians a position for each of `head_size / 2` pairs, with any rope scaling applied. Pair `i`
    # is elements `i` and `i + head_size / 2`.
    rope_frequencies: tuple[float, ...]
    tied_embeddings: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False  # RMS norm over each query and key head, before the rotation
    dtype: str = "bfloat16"  # what the checkpoint was saved to compute in
    # Set where attention has a window, which we do not implement. Up to the window's length that
    # makes no difference, so `max_positions` is cut to it.
    sliding_window: int | None = None
    fp8_block: tuple[int, int] | None = None  # the rows and columns that share one FP8 scale
