"""The kernels before and after latent attention, which make it attention with one shared head.

A head's key would be `latent @ K`, and its value `latent @ V`. Neither is ever computed. The query
is multiplied by `K` instead, which *folds* it, and the attended latent by `V`.
"""

import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.launch import Launcher, as_bits, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.rotary import (
    LayerPool,
    find_turns,
    head_tile,
    locate_tokens,
    move_heads,
    token_tiling,
)
from warmfleet.workers.torch.ops import AttentionLayer

# Rows, outputs and inputs, by the bytes of an item. Steps of all sizes take the same tile, so a
# token's bits do not depend on its step. Float32 runs without the matrix units, in registers.
_TILES = {2: (64, 64, 64), 4: (32, 32, 32)}


def multiply_heads(launch: Launcher, x: Tensor, weights: Tensor, out: Tensor) -> None:
    """Multiplies [tokens, heads, inputs] by each head's own matrix, [heads, outputs, inputs].

    `x` and `out` may be the first columns of wider heads.
    """
    num_heads, num_outputs, num_inputs = weights.shape
    rows, strip, depth = _TILES[x.itemsize]
    launch(
        _multiply_heads,
        (-(-len(x) // rows) * -(-num_outputs // strip), num_heads),
        x,
        weights,
        out,
        len(x),
        X_STRIDES=x.stride()[:2],
        OUT_STRIDES=out.stride()[:2],
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        ROWS=rows,
        STRIP=strip,
        DEPTH=depth,
    )


def fold_and_store(
    launch: Launcher, words: Tensor, layer: AttentionLayer, projected: Tensor, pool: LayerPool
) -> Tensor:
    """Writes the latents and their keys to the pool, and returns the folded queries."""
    shape = layer.shape
    latent = layer.latent
    assert latent is not None
    key_size = latent.keys.shape[2]
    num_rotated = shape.head_size - shape.value_size
    own = projected[:, : -shape.head_size].unflatten(1, (shape.num_heads, -1))
    queries = projected.new_empty((len(projected), shape.num_heads, shape.head_size))
    multiply_heads(launch, own[:, :, :key_size], latent.keys, queries[:, :, : shape.value_size])

    padded_heads = next_power_of_2(shape.num_heads)
    token_items = max(
        padded_heads * next_power_of_2(num_rotated), next_power_of_2(shape.value_size)
    )
    grid, tiling = token_tiling(len(projected), token_items)
    launch(
        _store_latents,
        grid,
        words,
        projected,
        layer.rotations,
        layer.axes,
        latent.norm,
        queries,
        as_bits(pool.keys),
        pool.scales,
        len(projected),
        pool.column,
        float(latent.eps),
        HEADS=(shape.num_heads, padded_heads),
        KEY_SIZE=key_size,
        LATENT=head_tile(shape.value_size, 0),
        ROTATED=head_tile(num_rotated, len(shape.rope.frequencies)),
        BLOCK=pool.keys.shape[1],
        BLOCK_STRIDE=pool.keys.stride(0),
        **tiling,
    )
    return queries


def unfold(launch: Launcher, layer: AttentionLayer, attended: Tensor) -> Tensor:
    """Turns each head's attended latent into its result, [tokens, heads, value size]."""
    assert layer.latent is not None
    out = attended.new_empty((len(attended), layer.shape.num_heads, layer.shape.output_size))
    multiply_heads(launch, attended, layer.latent.values, out)
    return out


@kernel
def _multiply_heads(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    X_STRIDES: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one tile of one head. Those that read the same rows run side by side."""
    follow(EARLY)
    NUM_STRIPS: tl.constexpr = (OUTPUTS + STRIP - 1) // STRIP
    head = tl.program_id(1)
    rows = (tl.program_id(0) // NUM_STRIPS * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    outputs = tl.program_id(0) % NUM_STRIPS * STRIP + tl.arange(0, STRIP)
    x += rows * X_STRIDES[0] + head * X_STRIDES[1]
    weights += (head * OUTPUTS + outputs[:, None]) * INPUTS
    total = tl.zeros((ROWS, STRIP), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x + columns, (rows < num_rows) & (columns < INPUTS), 0.0)
        right = tl.load(weights + columns, (outputs[:, None] < OUTPUTS) & (columns < INPUTS), 0.0)
        total = tl.dot(left, right.T, total, input_precision="ieee")
    out += rows * OUT_STRIDES[0] + head * OUT_STRIDES[1] + outputs[None, :]
    tl.store(out, total, (rows < num_rows) & (outputs[None, :] < OUTPUTS))


@kernel
def _store_latents(
    words: tl.tensor,
    projected: tl.tensor,
    rotations: tl.tensor,
    axes: tl.tensor,
    norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    num_rows: int,
    column: int,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Rotates the end of each query head, and stores the normed latent and its rotated key."""
    follow(EARLY)
    OWN_SIZE: tl.constexpr = KEY_SIZE + ROTATED[0]
    SIZE: tl.constexpr = LATENT[0] + ROTATED[0]
    rows, token, slots = locate_tokens(words, column, num_rows, ROWS)
    live = slots >= 0
    turns = find_turns(rotations, axes, token, live, ROTATED)

    source = projected + rows * (HEADS[0] * OWN_SIZE + SIZE)
    target = queries + rows * HEADS[0] * SIZE + LATENT[0]
    move_heads(source + KEY_SIZE, target, live, HEADS, ROTATED, (OWN_SIZE, SIZE, 0), turns)

    source += HEADS[0] * OWN_SIZE
    key = keys + slots // BLOCK * BLOCK_STRIDE + slots % BLOCK * SIZE
    gains = norm + 0 * rows
    move_heads(source, key, live, (1, 1), LATENT, (0, 0, 0), eps=eps, gains=gains, scale=scale)
    source += LATENT[0]
    move_heads(source, key + LATENT[0], live, (1, 1), ROTATED, (0, 0, 0), turns, scale=scale)
