"""Finds an MTP head among a checkpoint's tensors, in each layout that heads are published in."""

import re
from dataclasses import replace

from warmfleet.core.spec import MTP_DIGEST
from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import ModelConfig
from warmfleet.models.family import Family
from warmfleet.models.files import WEIGHTS_INDEX, read_json
from warmfleet.models.heads.base import (
    LAYER,
    PlannedHead,
    PredictionHead,
    Renames,
    as_head,
    renamed,
)
from warmfleet.models.registry import text_keys
from warmfleet.models.tensors import text_model_name

# The matrix that takes in a head's state, as published. Every layout has one.
_JOINER = re.compile(r"(mtp\.fc|eh_proj|mtp\.0\.h_proj)\.")
# The keys by which a config.json says how many MTP heads its model was trained with.
_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")

_QWEN_NAMES: Renames = {
    "mtp.fc.": "joiner.",
    "mtp.pre_fc_norm_embedding.": "token_norm.",
    "mtp.pre_fc_norm_hidden.": "state_norm.",
    "mtp.norm.": "model.norm.",
    "mtp.layers.0.": LAYER,
}
_DEEPSEEK_NAMES: Renames = {  # within the layer after the model's last
    "eh_proj.": "joiner.",
    "enorm.": "token_norm.",
    "hnorm.": "state_norm.",
    "shared_head.norm.": "model.norm.",
    "shared_head.": None,
    "embed_tokens.": None,
    "": LAYER,
}
_DEEPSEEK_V4_NAMES: Renames = {  # within `mtp.0.`
    "e_proj.": "token_projection.",
    "h_proj.": "state_projection.",
    "enorm.": "token_norm.",
    "hnorm.": "state_norm.",
    "hc_head_": "model.hc_head_",
    "norm.": "model.norm.",
    "emb.": None,
    "head.": None,
    "": LAYER,
}
_NEMOTRON_NAMES: Renames = {  # Its attention and its experts count as a layer each.
    "mtp.layers.0.eh_proj.": "joiner.",
    "mtp.layers.0.enorm.": "token_norm.",
    "mtp.layers.0.hnorm.": "state_norm.",
    "mtp.layers.1.final_layernorm.": "model.norm_f.",
    "mtp.layers.": "model.layers.",
}


def find_mtp_head(checkpoint: Checkpoint) -> PredictionHead | None:
    """Returns the head among a checkpoint's tensors. Of several, the first makes every guess.

    The config's keys do not tell: many copies of a model keep those and drop the tensors.
    """
    target = checkpoint.config
    config = _mtp_config(checkpoint)
    if config is None:
        return None
    stored = {_unnested(name): tensor for name, tensor in fetch_weights(checkpoint).items()}
    layouts = [
        (_QWEN_NAMES, ""),
        (_NEMOTRON_NAMES, ""),
        (_DEEPSEEK_NAMES, f"model.layers.{target.num_layers}."),
        (_DEEPSEEK_V4_NAMES, "mtp.0."),
    ]
    for renames, within in layouts:
        tensors = renamed(stored, renames, within)
        if any(name.startswith(("joiner.", "state_projection.")) for name in tensors):
            own = replace(checkpoint, config=config, tensors=tensors)
            norm_offset = 1.0 if renames is _QWEN_NAMES else 0.0
            return PredictionHead("MTP", own, target, MTP_DIGEST, norm_offset=norm_offset)
    return None


def missing_mtp_head(checkpoint: Checkpoint) -> PredictionHead | None:
    """Returns a head with no weights, if the model's family has an MTP head."""
    config = _mtp_config(checkpoint)
    if config is None:
        return None
    own = replace(checkpoint, config=config, tensors={})
    return PredictionHead("MTP", own, checkpoint.config, MTP_DIGEST)


def planned_mtp_head(checkpoint: Checkpoint) -> PlannedHead | None:
    """Describes the checkpoint's head, going by the index of its weights or else by its config."""
    config = _mtp_config(checkpoint)
    if config is None:
        return None
    index = read_json(checkpoint.name, checkpoint.folder / WEIGHTS_INDEX)
    if index is None:
        has_head = names_mtp_head(checkpoint)
    else:
        has_head = any(map(_JOINER.search, index.get("weight_map", ())))
    if not has_head:
        return None
    # A checkpoint of 4 bits usually leaves its head in 16.
    is_fp8 = config.quantization is not None and config.quantization.method == "fp8"
    layer = replace(config, vocab_size=0, quantization=config.quantization if is_fp8 else None)
    return PlannedHead(layer, num_other_weights=2 * config.hidden_size**2)  # of the joiner


def names_mtp_head(checkpoint: Checkpoint) -> bool:
    """Says whether config.json counts any MTP heads, whose weights may still be missing."""
    keys = text_keys(read_json(checkpoint.name, checkpoint.folder / "config.json") or {})
    return any(map(keys.get, _COUNT_KEYS))


def why_no_mtp_head(checkpoint: Checkpoint) -> str:
    """Says, as a clause, why `find_mtp_head` has found none."""
    if _mtp_config(checkpoint) is None and any(map(_JOINER.search, fetch_weights(checkpoint))):
        return f"warmfleet runs no MTP head in the family of {checkpoint.name}"
    return f"the weights of {checkpoint.name} have no MTP head"


def _mtp_config(checkpoint: Checkpoint) -> ModelConfig | None:
    """Returns the shape that the model's MTP head would have, if its family has one."""
    target = checkpoint.config
    layer = target.family.mtp_layer() if isinstance(target.family, Family) else None
    if layer is None or checkpoint.pooling is not None:
        return None
    return replace(as_head(layer.shape(), target), quantization=target.quantization)


def _unnested(name: str) -> str:
    """Returns the name that a tensor would have in a checkpoint with no vision tower."""
    _, mtp, rest = name.partition("mtp.")
    if mtp:
        return mtp + rest
    return text_model_name(name) or name
