"""Where each layer keeps its keys, values or state in the pool, whose blocks all have one size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmfleet.core.spec import CacheGroups
from warmfleet.models.config import ModelConfig


class KvNeed(NamedTuple):
    num_bytes: int  # of one block of tokens
    window: int = 0


class KvPlace(NamedTuple):
    lane: int | None  # of the step's `WindowPlan`; None for full attention
    offset: int  # in bytes, from the start of a block


@dataclass(frozen=True, slots=True)
class BlockLayout:
    """A state is rows of float32, all layers' after one another. Row `r` is row
    `r % rows_per_block` of the state's block number `r // rows_per_block`.
    """

    block_bytes: int
    groups: CacheGroups
    places: Mapping[int, KvPlace]  # by layer
    rows_per_block: int = 0


def lay_out(
    layers: Mapping[int, KvNeed], num_state_rows: int = 0, row_bytes: int = 0
) -> BlockLayout:
    """A block holds every full attention layer. Window layers and states fill further ones."""
    full = [need.num_bytes for need in layers.values() if not need.window]
    sliding = [need.num_bytes for need in layers.values() if need.window]
    windows = {need.window for need in layers.values() if need.window}
    assert len(windows) + bool(num_state_rows) <= 1
    block_bytes = max(sum(full or sliding), row_bytes, *sliding)
    places, full_end, lane, lane_end = {}, 0, -1, block_bytes
    for layer, (num_bytes, window) in layers.items():
        if not window:
            places[layer] = KvPlace(None, full_end)
            full_end += num_bytes
            continue
        if lane_end + num_bytes > block_bytes:
            lane, lane_end = lane + 1, 0
        places[layer] = KvPlace(lane, lane_end)
        lane_end += num_bytes
    rows_per_block = block_bytes // row_bytes if num_state_rows else 0
    num_lanes = -(-num_state_rows // rows_per_block) if num_state_rows else lane + 1
    groups = CacheGroups(bool(full), max(windows, default=0), num_lanes)
    return BlockLayout(block_bytes, groups, places, rows_per_block)


def block_layout(
    config: ModelConfig, block_size: int, item_bytes: int, head_multiple: int = 1
) -> BlockLayout:
    """For a rank's config. A stored head is padded to a multiple of `head_multiple` items.

    A layer that reads another's keys and values has that layer's place.
    """
    needs, sources = {}, {}
    for index, shape in config.attentions.items():
        sources[index] = index if shape.kv_layer is None else shape.kv_layer
        if shape.kv_layer is None:
            head_bytes = -(-shape.head_size // head_multiple) * head_multiple * item_bytes
            needs[index] = KvNeed(2 * block_size * shape.num_kv_heads * head_bytes, shape.window)
    row_bytes = max((4 * shape.row_size for shape in config.delta_nets.values()), default=0)
    layout = lay_out(needs, config.first_state_row(config.num_layers), row_bytes)
    return replace(layout, places={index: layout.places[at] for index, at in sources.items()})
