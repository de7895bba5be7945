from warmfleet.core.spec import FullAttentionGroup, RecurrentGroup, WindowGroup
from warmfleet.models.config import AttentionShape, DeltaNetShape, LayerShape, ModelConfig, Rope
from warmfleet.models.layout import block_layout

LAYER_BYTES = 4096  # for a block of 16 tokens, in 16 bits


def attention(window=0, kv_layer=None):
    return AttentionShape(4, 2, 32, Rope.identity(32), 1.0, window, kv_layer=kv_layer)


def layout_of(*mixers):
    layers = tuple(LayerShape(mixer, 8) for mixer in mixers)
    return block_layout(ModelConfig(None, 10, 128, layers, 1024, 1e-6), 16, 2)


def test_window_layers_fill_columns_as_large_as_the_full_layers_block():
    layout = layout_of(*[attention(40), attention(40), attention()] * 2)
    assert layout.block_bytes == 2 * LAYER_BYTES
    assert list(layout.groups) == [FullAttentionGroup(), WindowGroup(40, width=2)]
    places = [layout.places[layer] for layer in range(6)]
    assert [place.column for place in places] == [0, 0, None, 1, 1, None]
    assert [place.offset // LAYER_BYTES for place in places] == [0, 1, 0, 0, 1, 1]


def test_a_model_with_only_windows_has_one_group_of_one_column():
    layout = layout_of(*[attention(40)] * 3)
    assert (layout.block_bytes, list(layout.groups)) == (3 * LAYER_BYTES, [WindowGroup(40, 1)])


def test_a_layer_that_reads_anothers_keys_takes_no_room():
    layout = layout_of(attention(), attention(), attention(kv_layer=1))
    assert layout.block_bytes == 2 * LAYER_BYTES and layout.places[2] == layout.places[1]


def test_a_recurrent_state_is_spread_over_whole_blocks():
    recurrent = DeltaNetShape(2, 4, 16, 32, 4)  # Six rows of 2 KiB, two of them the convolution's.
    layout = layout_of(recurrent, attention(), recurrent)
    assert layout.rows_per_block == 2
    assert list(layout.groups) == [FullAttentionGroup(), RecurrentGroup(width=6)]
