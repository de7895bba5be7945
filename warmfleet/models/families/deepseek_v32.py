"""DeepSeek V3.2 and GLM-5: DeepSeek V3, where an indexer chooses the tokens to attend to."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from warmfleet.models.builder import Builder, Normed, Product, Term, V
from warmfleet.models.config import LayerShape
from warmfleet.models.families.deepseek import DeepseekV3
from warmfleet.models.keys import Json, invalid
from warmfleet.models.mixers import indexed
from warmfleet.models.mixers.indexed import IndexedShape
from warmfleet.models.mixers.sparse import HeadNorm, IndexerShape, Operation, SparseSpec
from warmfleet.models.weights import LayerWeights

_INDEXER = "self_attn.indexer"
_INDEX_KEY_EPS = 1e-6
_INDEXER_TYPES = {"F": "full", "S": "shared"}


class DeepseekV32(DeepseekV3):
    """DeepSeek V3.2."""

    ARCHITECTURES: ClassVar = {"deepseek_v32": "DeepseekV32ForCausalLM"}
    LAYER_TYPES: ClassVar = ("indexed_attention", "deepseek_sparse_attention")

    max_position_embeddings: PositiveInt = 163840
    q_lora_rank: PositiveInt = 1536
    rope_interleave: Literal[True] = True
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    indexer_rope_interleave: bool = False

    def has_indexer(self, index: int) -> bool:
        """Says whether a layer chooses tokens itself."""
        return True

    def layer_shape(self, index: int) -> LayerShape:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise invalid("index_head_dim (it must hold the part of a head that is rotated)")
        indexer = IndexerShape(self.index_n_heads, self.index_head_dim)
        mixer = IndexedShape(
            dense=self.attention_shape(index),
            num_selected=min(self.index_topk, self.max_positions()),
            indexer=indexer if self.has_indexer(index) else None,
        )
        return replace(super().layer_shape(index), mixer=mixer)

    def attend(self, ops: Builder[V], layer: LayerWeights, x: Normed[V]) -> Term[V]:
        shape = layer.config.layers[layer.index].mixer  # with this rank's heads
        assert isinstance(shape, IndexedShape)
        source = self.query_source(ops, layer, x)
        inputs = [self.query_product(ops, layer, source), self.latent_product(ops, layer, x)]
        operations: list[Operation] = []
        if shape.indexer:
            # Every rank has the whole indexer, so all choose alike without a word to each other.
            count, size = shape.indexer
            to_queries = layer.matrix(f"{_INDEXER}.wq_b", (count * size, self.q_lora_rank))
            inputs += [
                Product(source, to_queries),
                ops.linear(x, layer.inward(f"{_INDEXER}.wk", size)),
                ops.linear(x, layer.inward(f"{_INDEXER}.weights_proj", count)),
            ]
            gains = layer.floats(f"{_INDEXER}.k_norm.weight", size)
            bias = layer.floats(f"{_INDEXER}.k_norm.bias", size)
            key_norm = HeadNorm("layer", _INDEX_KEY_EPS, gains, bias)
            operations += indexed.choose_tokens(shape, key_norm, self.indexer_rope_interleave)
        key_scale, _ = layer.kv_scales()
        weights = indexed.over_scale(self.latent_weights(layer), key_scale)
        operations += indexed.attend_to_chosen(shape, weights)
        names = indexed.INPUTS[: len(inputs)]
        spec = SparseSpec(layer.index, shape, names, tuple(operations), indexed.RESULT)
        width = self.num_attention_heads * self.v_head_dim
        out = layer.outward("self_attn.o_proj", width, self.attention_bias)
        return ops.linear(ops.mixer(spec, *inputs), out)


class GlmMoeDsa(DeepseekV32):
    """GLM-5, 5.1 and 5.2. In the last, most layers take the choice of an earlier one."""

    ARCHITECTURES: ClassVar = {"glm_moe_dsa": "GlmMoeDsaForCausalLM"}

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    # Without that list, every so many layers have an indexer, and all before the offset.
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @classmethod
    def keys_in_effect(cls, keys: Json) -> Json:
        pattern = keys.get("index_topk_pattern")
        if keys.get("indexer_types") is None and pattern is not None:
            if isinstance(pattern, str):
                pattern = [_INDEXER_TYPES.get(letter, letter) for letter in pattern]
            keys = {**keys, "indexer_types": pattern}
        return super().keys_in_effect(keys)

    def has_indexer(self, index: int) -> bool:
        if self.indexer_types is None:
            since_offset = max(index - self.index_skip_topk_offset + 1, 0)
            has_own = since_offset % max(self.index_topk_freq, 1) == 0
        elif index < len(self.indexer_types):
            has_own = self.indexer_types[index] == "full"
        else:
            raise invalid("indexer_types (it must name every layer)")
        if index == 0 and not has_own:
            raise invalid("indexer_types (the first layer must have an indexer)")
        return has_own
