"""Builds a model's list of cache groups, and says where in the pool's blocks each layer's data is.

A layer's mixer decides its group: full attention, a window, or a recurrent state. All groups take
blocks of one size from one pool. That size is what the full attention layers need for one block of
tokens, and another group takes as many such blocks, its columns, as it needs.

Take six layers that each need 4 KiB for a block of tokens, where every third has full attention:

    layer    0       1       2      3       4       5
    group    window  window  full   window  window  full
    column   0       0       -      1       1       -
    offset   0       4 KiB   0      0       4 KiB   4 KiB

A block has 8 KiB, and the groups are `FullAttentionGroup()` and `WindowGroup(window, width=2)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from warmfleet.core.spec import (
    CacheGroup,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.models.config import AttentionShape, ModelConfig

_STATE_ITEM_BYTES = 4  # A recurrent state is always float32.


class KvPlace(NamedTuple):
    """Where an attention layer's keys and values are."""

    column: int | None  # of the window group; None for full attention
    offset: int  # in bytes, from the start of a block


@dataclass(frozen=True, slots=True)
class BlockLayout:
    """A model's cache groups, and the layout of each within the pool's blocks.

    A recurrent state is rows of float32, one layer's after another's. Row `r` is row
    `r % rows_per_block` of the block in column `r // rows_per_block`.
    """

    block_bytes: int
    groups: CacheGroups
    places: Mapping[int, KvPlace]  # by attention layer
    rows_per_block: int = 0


def block_layout(
    config: ModelConfig, block_size: int, item_bytes: int, head_multiple: int = 1
) -> BlockLayout:
    """Lays out a rank's layers. A stored head is padded to a multiple of `head_multiple` items."""
    # The bytes that each layer needs for one block of tokens, by group.
    full_bytes: dict[int, int] = {}
    window_bytes: dict[int, int] = {}
    for layer, shape in config.attentions.items():
        if shape.kv_layer is None:
            of_group = window_bytes if shape.window else full_bytes
            of_group[layer] = block_size * _num_token_items(shape, head_multiple) * item_bytes
    row_size = max((shape.row_size for shape in config.recurrents.values()), default=0)
    row_bytes = row_size * _STATE_ITEM_BYTES

    # With no full attention, the window layers set the size. No layer or row is ever split.
    usual_bytes = sum((full_bytes or window_bytes).values())
    block_bytes = max(usual_bytes, row_bytes, *window_bytes.values())

    groups: list[CacheGroup] = []
    places: dict[int, KvPlace] = {}
    rows_per_block = 0
    if full_bytes:
        groups.append(FullAttentionGroup())
        places |= _place_in_one_block(full_bytes)
    if window_bytes:
        (window,) = {shape.window for shape in config.attentions.values() if shape.window}
        window_places = _place_in_columns(window_bytes, block_bytes)
        width = len({place.column for place in window_places.values()})
        groups.append(WindowGroup(window, width))
        places |= window_places
    if row_bytes:
        rows_per_block = block_bytes // row_bytes
        num_rows = config.first_state_row(config.num_layers)
        groups.append(RecurrentGroup(width=-(-num_rows // rows_per_block)))

    # A layer that reads another's keys and values has that layer's place.
    for layer, shape in config.attentions.items():
        if shape.kv_layer is not None:
            places[layer] = places[shape.kv_layer]
    return BlockLayout(block_bytes, CacheGroups.of(*groups), places, rows_per_block)


def _num_token_items(shape: AttentionShape, head_multiple: int) -> int:
    """Counts the items of one token's keys and values."""
    padded_head_size = -(-shape.head_size // head_multiple) * head_multiple
    return 2 * shape.num_kv_heads * padded_head_size


def _place_in_one_block(layer_bytes: Mapping[int, int]) -> dict[int, KvPlace]:
    places = {}
    offset = 0
    for layer, num_bytes in layer_bytes.items():
        places[layer] = KvPlace(None, offset)
        offset += num_bytes
    return places


def _place_in_columns(layer_bytes: Mapping[int, int], block_bytes: int) -> dict[int, KvPlace]:
    """Places layers in order, and starts a new column for one that does not fit."""
    places = {}
    column = 0
    offset = 0
    for layer, num_bytes in layer_bytes.items():
        if offset + num_bytes > block_bytes:
            column += 1
            offset = 0
        places[layer] = KvPlace(column, offset)
        offset += num_bytes
    return places
