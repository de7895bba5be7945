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

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from warmfleet.core.spec import (
    CacheGroup,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.models.config import AttentionShape, ModelConfig

_STATE_ITEM_BYTES = 4  # A recurrent state is always float32.

# What has a place in a block: a layer's keys and values, by its index, or one of its mixer's
# tables, by that index and the table's name.
_Part: TypeAlias = int | tuple[int, str]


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

    block_size: int  # in tokens
    block_bytes: int
    groups: CacheGroups
    places: Mapping[int, KvPlace]  # by attention layer
    rows_per_block: int = 0
    table_places: Mapping[tuple[int, str], KvPlace] = field(default_factory=dict)


def block_layout(
    config: ModelConfig, block_size: int, item_bytes: int, head_multiple: int = 1
) -> BlockLayout:
    """Lays out a rank's layers. A stored head is padded to a multiple of `head_multiple` items."""
    # The bytes that each part needs for one block of tokens, by group.
    full_bytes: dict[_Part, int] = {}
    window_bytes: dict[_Part, int] = {}
    windows = set()
    for part, window, num_bytes in _paged_parts(config, block_size, item_bytes, head_multiple):
        of_group = window_bytes if window else full_bytes
        of_group[part] = num_bytes
        windows.add(window)
    row_size = max((shape.row_size for shape in config.recurrents.values()), default=0)
    row_bytes = row_size * _STATE_ITEM_BYTES

    # With no full attention, the window layers set the size. No layer or row is ever split.
    usual_bytes = sum((full_bytes or window_bytes).values())
    block_bytes = max(usual_bytes, row_bytes, *window_bytes.values())

    groups: list[CacheGroup] = []
    places: dict[_Part, KvPlace] = {}
    rows_per_block = 0
    if full_bytes:
        groups.append(FullAttentionGroup())
        places |= _place_in_one_block(full_bytes)
    if window_bytes:
        (window,) = windows - {0}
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
    return BlockLayout(
        block_size,
        block_bytes,
        CacheGroups.of(*groups),
        places={part: place for part, place in places.items() if isinstance(part, int)},
        rows_per_block=rows_per_block,
        table_places={part: place for part, place in places.items() if isinstance(part, tuple)},
    )


def _paged_parts(
    config: ModelConfig, block_size: int, item_bytes: int, head_multiple: int
) -> Iterator[tuple[_Part, int, int]]:
    """Yields each part, its window or 0, and the bytes that it needs for one block of tokens."""

    def padded(width: int) -> int:
        return -(-width // head_multiple) * head_multiple

    for index, layer in enumerate(config.layers):
        mixer = layer.mixer
        if isinstance(mixer, AttentionShape) and mixer.kv_layer is None:
            num_rows = block_size * mixer.num_kv_parts * mixer.num_kv_heads
            yield index, mixer.window, num_rows * padded(mixer.head_size) * item_bytes
        for table in mixer.tables if mixer else ():
            num_rows = -(-block_size // table.rate)
            row_bytes = table.padded_width * max(item_bytes, 2 if table.is_precise else 1)
            yield (index, table.name), table.window, num_rows * row_bytes


def _place_in_one_block(part_bytes: Mapping[_Part, int]) -> dict[_Part, KvPlace]:
    places = {}
    offset = 0
    for part, num_bytes in part_bytes.items():
        places[part] = KvPlace(None, offset)
        offset += num_bytes
    return places


def _place_in_columns(part_bytes: Mapping[_Part, int], block_bytes: int) -> dict[_Part, KvPlace]:
    """Places parts in order, and starts a new column for one that does not fit."""
    places = {}
    column = 0
    offset = 0
    for part, num_bytes in part_bytes.items():
        if offset + num_bytes > block_bytes:
            column += 1
            offset = 0
        places[part] = KvPlace(column, offset)
        offset += num_bytes
    return places
