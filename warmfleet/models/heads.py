"""Finds a model's prediction head, and reads its weights.

A head is one more layer, which guesses the token after next. For each token it takes the token's
embedding, and the *state* that the model had at the token before. Its own output is the state for
its next guess. Two kinds are known:

- MTP ships inside the checkpoint. Its state is the model's last one, after the final norm. A matrix
  joins embedding and state, a layer of the model's own kind follows, and then the model's logits.
- EAGLE-3 is a checkpoint of its own. Its state is made from the streams that enter a few of the
  model's layers, which are its *taps*. It has its own logits, for a part of the vocabulary.

Either is opened as a model of one layer, whose tensors have the usual names. So a family's `build`
and a device's builder serve for it as they are.
"""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Tokens
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.core.spec import MTP_DIGEST
from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import AttentionShape, ModelConfig
from warmfleet.models.eagle import Eagle3, HeadBuilder
from warmfleet.models.family import Family
from warmfleet.models.files import WEIGHTS_INDEX, read_json
from warmfleet.models.identity import arithmetic_digest
from warmfleet.models.keys import RefusedKeyError
from warmfleet.models.layout import block_layout
from warmfleet.models.matrix import Matrix
from warmfleet.models.mixers.indexed import IndexedShape
from warmfleet.models.quantization import parse_quantization
from warmfleet.models.registry import text_keys
from warmfleet.models.shard import WHOLE, ExpertPeers, Shard
from warmfleet.models.source import find_folder
from warmfleet.models.tensors import StoredTensor, text_model_name
from warmfleet.models.weights import Weights

_log = logging.getLogger(__name__)

_LAYER = "model.layers.0."
_EMBEDDING = "model.embed_tokens"
_JOINER = re.compile(r"(mtp\.fc|eh_proj)\.")  # as published
# The keys by which a config.json says how many MTP heads its model was trained with.
_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")

# For each published layout: how a tensor's name starts, and how ours does. The first match counts,
# and None drops a copy of one of the model's own tables.
_Renames = Mapping[str, str | None]
_QWEN_NAMES: _Renames = {
    "mtp.fc.": "joiner.",
    "mtp.pre_fc_norm_embedding.": "token_norm.",
    "mtp.pre_fc_norm_hidden.": "state_norm.",
    "mtp.norm.": "model.norm.",
    "mtp.layers.0.": _LAYER,
}
_DEEPSEEK_NAMES: _Renames = {  # within the layer after the model's last
    "eh_proj.": "joiner.",
    "enorm.": "token_norm.",
    "hnorm.": "state_norm.",
    "shared_head.norm.": "model.norm.",
    "shared_head.": None,
    "embed_tokens.": None,
    "": _LAYER,
}
_NEMOTRON_NAMES: _Renames = {  # Its attention and its experts count as a layer each.
    "mtp.layers.0.eh_proj.": "joiner.",
    "mtp.layers.0.enorm.": "token_norm.",
    "mtp.layers.0.hnorm.": "state_norm.",
    "mtp.layers.1.final_layernorm.": "model.norm_f.",
    "mtp.layers.": "model.layers.",
}
_EAGLE_NAMES: _Renames = {
    "midlayer.input_layernorm.": "token_norm.",  # `speculators` calls this layer `layers.0`.
    "midlayer.hidden_norm.": "state_norm.",
    "midlayer.": _LAYER,
    "layers.0.input_layernorm.": "token_norm.",
    "layers.0.hidden_norm.": "state_norm.",
    "layers.0.": _LAYER,
    "norm.": "model.norm.",
    "embed_tokens.": f"{_EMBEDDING}.",
    "t2d": None,
    "": "",
}


@dataclass(frozen=True, slots=True)
class PredictionHead:
    """A head that has been found, as a model of one layer."""

    kind: str  # for people
    checkpoint: Checkpoint
    target: ModelConfig  # of the model that it drafts for
    digest: str  # of all that decides its keys and values, beside that model's weights
    taps: tuple[int, ...] = ()  # none if it reads the model's last state
    norm_offset: float = 0.0  # Qwen's norms store a weight's difference from 1.

    @property
    def is_missing(self) -> bool:
        """Whether it has no weights, and only keeps its place in each block for other workers."""
        return not self.checkpoint.tensors


class HeadParts(NamedTuple):
    """The weights of a head that lie outside its layer. Every rank has the whole of each."""

    token_norm: Floats
    state_norm: Floats
    joiner: Matrix | None = None  # MTP's, from the two normed inputs to the stream
    starts_normed: bool = False  # Without one, the stream starts as the state, normed or not.
    passes_normed: bool = True  # Its output becomes the next state after the final norm.
    fuser: Matrix | None = None  # EAGLE's, from the tapped streams to the state
    fuser_norm: Floats | None = None  # over all of those, and before it
    tap_norms: tuple[Floats, ...] = ()  # on each of those, and after that
    logits: Matrix | None = None  # None if it uses the model's
    token_ids: Tokens | None = None  # of the rows of `logits`


class HeadWeights(Weights):
    """Reads one rank's part of a head. A table that it shares with the model is not read again."""

    def __init__(
        self, head: PredictionHead, shard: Shard = WHOLE, expert_peers: ExpertPeers | None = None
    ) -> None:
        super().__init__(head.checkpoint, shard, None if head.is_missing else expert_peers)
        self.is_missing = head.is_missing
        self.taps = head.taps
        self.has_embedding = f"{_EMBEDDING}.weight" in self.tensors
        self._head = head

    def embedding(self, name: str = _EMBEDDING, width: int | None = None) -> Matrix:
        if self.has_embedding:
            return super().embedding(name, width)
        return Matrix(np.zeros((0, self.whole.hidden_size), np.float32))

    def head(self) -> None:
        """Returns None, since a head's logits are made outside its layer."""

    def updated(self, checkpoint: Checkpoint) -> "HeadWeights | None":
        """Returns the head among a model's new weights, or None if this one is to stay.

        A trainer often drops the head. The old one still drafts, if less well.
        """
        head = None if isinstance(self.whole.family, Eagle3) else find_mtp_head(checkpoint)
        return None if head is None else HeadWeights(head, self.shard)

    def parts(self) -> HeadParts:
        """Reads what lies outside the layer."""
        hidden = self.whole.hidden_size
        offset = np.float32(self._head.norm_offset)
        parts = HeadParts(
            token_norm=offset + self.floats("token_norm.weight", hidden),
            state_norm=offset + self.floats("state_norm.weight", hidden),
        )
        family = self.whole.family
        if not isinstance(family, Eagle3):
            return parts._replace(joiner=self.matrix("joiner", (hidden, 2 * hidden)))
        token_ids = self._predicted_tokens(family)
        return self._with_fuser(parts, family)._replace(
            starts_normed=family.norm_before_residual,
            passes_normed=family.norm_output,
            logits=self.matrix("lm_head", (len(token_ids), hidden)),
            token_ids=token_ids,
        )

    def _with_fuser(self, parts: HeadParts, family: Eagle3) -> HeadParts:
        if not self.taps:
            return parts
        tap_width = self._head.target.hidden_size
        width = len(self.taps) * tap_width
        normed_taps = range(len(self.taps) if family.fc_norm else 0)
        return parts._replace(
            fuser=self.matrix("fc", (self.whole.hidden_size, width)),
            fuser_norm=self.floats("input_norm.weight", width) if family.norm_before_fc else None,
            tap_norms=tuple(self.floats(f"fc_norm.{tap}.weight", tap_width) for tap in normed_taps),
        )

    def _predicted_tokens(self, family: Eagle3) -> Tokens:
        """Lists the tokens that have a logit. `d2t` holds how far each is from its row."""
        vocab_size = self._head.target.vocab_size
        count = family.draft_vocab_size or family.vocab_size
        token_ids = np.arange(count)
        if "d2t" in self.tensors or count != vocab_size:
            token_ids = token_ids + self.tensors.mapped("d2t", (count,))
        if token_ids.min() < 0 or token_ids.max() >= vocab_size:
            raise ModelError(
                f"The head {self.tensors.model} predicts tokens outside the model's vocabulary."
            )
        return token_ids.astype(np.int32)


def head_of(options: EngineOptions, checkpoint: Checkpoint) -> PredictionHead | None:
    """Returns the head that the options ask for, or else the checkpoint's own if it has one."""
    asked = options.speculative_config
    if not _may_use_head(options, checkpoint):
        return None
    shard = Shard(0, options.tensor_parallel_size)
    if asked is None:
        return _default_head(checkpoint, shard)
    if asked.kind == "eagle3":
        return _checked(_open_eagle_head(options, checkpoint.config), checkpoint, shard)
    if head := find_mtp_head(checkpoint):
        return _checked(head, checkpoint, shard)
    config = _mtp_config(checkpoint)
    if config is None or not asked.allow_missing_head:
        raise ConfigError(
            f"Option speculative_config asks for MTP, but {_why_no_head(checkpoint)}."
        )
    _log.warning("This worker drafts without a head, since %s.", _why_no_head(checkpoint))
    own = replace(checkpoint, config=config, tensors={})
    return PredictionHead("MTP", own, checkpoint.config, MTP_DIGEST)


def _may_use_head(options: EngineOptions, checkpoint: Checkpoint) -> bool:
    """Says whether the options allow a head. Asking for one on a pooling model is an error."""
    asked = options.speculative_config
    if options.speculation == "off" or (asked and asked.kind == "ngram"):
        return False
    if asked and checkpoint.pooling is not None:
        raise ConfigError(f"{checkpoint.name} generates no text, so it takes no prediction head.")
    return checkpoint.pooling is None


def _default_head(checkpoint: Checkpoint, shard: Shard) -> PredictionHead | None:
    """Returns the model's MTP head if it can run. Nobody asked for it, so nothing is refused."""
    try:
        if head := find_mtp_head(checkpoint):
            return _checked(head, checkpoint, shard)
    except ModelError as error:
        _log.warning("The model's prediction head is not used. %s", error)
        return None
    if _names_a_head(checkpoint):
        _log.warning("The model's prediction head is not used: %s.", _why_no_head(checkpoint))
    return None


def _why_no_head(checkpoint: Checkpoint) -> str:
    if _mtp_config(checkpoint) is None:
        return f"warmfleet runs no MTP head in the family of {checkpoint.name}"
    return f"the weights of {checkpoint.name} have no MTP head"


def _names_a_head(checkpoint: Checkpoint) -> bool:
    """Says whether config.json counts any MTP heads, whose weights may still be missing."""
    keys = text_keys(read_json(checkpoint.name, checkpoint.folder / "config.json") or {})
    return any(map(keys.get, _COUNT_KEYS))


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
    ]
    for renames, within in layouts:
        tensors = _renamed(stored, renames, within)
        if any(name.startswith("joiner.") for name in tensors):
            own = replace(checkpoint, config=config, tensors=tensors)
            norm_offset = 1.0 if renames is _QWEN_NAMES else 0.0
            return PredictionHead("MTP", own, target, MTP_DIGEST, norm_offset=norm_offset)
    return None


def _unnested(name: str) -> str:
    """Returns the name that a tensor would have in a checkpoint with no vision tower."""
    _, mtp, rest = name.partition("mtp.")
    if mtp:
        return mtp + rest
    return text_model_name(name) or name


class PlannedHead(NamedTuple):
    """What configs tell of a head's size, which leaves out any embedding of its own."""

    layer: ModelConfig  # whose vocabulary is that of its own logits, and so may be empty
    num_other_weights: int  # that an ordinary layer of that shape would not have


def planned_head(options: EngineOptions, checkpoint: Checkpoint) -> PlannedHead | None:
    """Describes the head that a worker would load, without downloading any weights."""
    if not _may_use_head(options, checkpoint):
        return None
    if options.speculative_config and options.speculative_config.kind == "eagle3":
        return _planned_eagle_head(options, checkpoint.config)
    config = _mtp_config(checkpoint)
    index = read_json(checkpoint.name, checkpoint.folder / WEIGHTS_INDEX)
    if index is None:
        has_head = _names_a_head(checkpoint)
    else:
        has_head = any(map(_JOINER.search, index.get("weight_map", ())))
    if config is None or not has_head:
        return None
    # A checkpoint of 4 bits usually leaves its head in 16.
    is_fp8 = config.quantization is not None and config.quantization.method == "fp8"
    layer = replace(config, vocab_size=0, quantization=config.quantization if is_fp8 else None)
    return PlannedHead(layer, num_other_weights=2 * config.hidden_size**2)  # of the joiner


def _planned_eagle_head(options: EngineOptions, target: ModelConfig) -> PlannedHead:
    own, family, taps = _read_eagle_config(options, target)
    vocab_size = family.draft_vocab_size or family.vocab_size
    layer = replace(own.config, vocab_size=vocab_size, tied_embeddings=True)
    attention = layer.attentions[0]
    # Queries, keys and values read the embedding beside the state.
    qkv_width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_size
    fuser_width = len(taps) * target.hidden_size
    return PlannedHead(layer, (qkv_width + fuser_width) * layer.hidden_size)


def _mtp_config(checkpoint: Checkpoint) -> ModelConfig | None:
    """Returns the shape that the model's MTP head would have, if its family has one."""
    target = checkpoint.config
    layer = target.family.mtp_layer() if isinstance(target.family, Family) else None
    if layer is None or checkpoint.pooling is not None:
        return None
    return replace(_as_head(layer.shape(), target), quantization=target.quantization)


class _EagleConfig(NamedTuple):
    checkpoint: Checkpoint  # whose weights may not be downloaded yet
    family: Eagle3
    taps: tuple[int, ...]


def _read_eagle_config(options: EngineOptions, target: ModelConfig) -> _EagleConfig:
    asked = options.speculative_config
    assert asked is not None and asked.model is not None
    name = asked.model
    folder, commit = find_folder(name, asked.revision, options.download_dir)
    raw = read_json(name, folder / "config.json")
    if raw is None:
        raise ModelError(f"The head {name} has no config.json.")
    try:
        config = Eagle3.read(raw)
        family = config.family
        assert isinstance(family, Eagle3)
        taps = family.taps(target.num_layers)
        quantization = parse_quantization(raw.get("quantization_config"), None)
    except RefusedKeyError as error:
        raise ModelError(error.about(name)) from None
    config = replace(_as_head(config, target), quantization=quantization)
    own = Checkpoint(name, folder, commit, config, eos_token_ids=(), generation_keys={})
    return _EagleConfig(own, family, taps)


def _open_eagle_head(options: EngineOptions, target: ModelConfig) -> PredictionHead:
    own, family, taps = _read_eagle_config(options, target)
    stored = {each.removeprefix("model."): tensor for each, tensor in fetch_weights(own).items()}
    own = replace(own, tensors=_renamed(stored, _EAGLE_NAMES))
    _check_sizes(own, family, target, taps)
    digest = hashlib.sha256(f"{arithmetic_digest(own)} {taps}".encode()).hexdigest()
    return PredictionHead("EAGLE-3", own, target, digest, taps)


def _check_sizes(
    own: Checkpoint, family: Eagle3, target: ModelConfig, taps: tuple[int, ...]
) -> None:
    """Refuses a head that was made for another model."""
    has_embedding = f"{_EMBEDDING}.weight" in (own.tensors or ())
    sizes = [family.target_hidden_size or family.hidden_size]
    if not has_embedding or not taps:  # It takes these from the model as they are.
        sizes.append(family.hidden_size)
    for size in sizes:
        if size != target.hidden_size:
            raise ModelError(
                f"The head {own.name} is for a model whose hidden size is {size}, "
                f"not {target.hidden_size}."
            )
    if any(target.layers[tap].mixer is None for tap in taps):
        raise ModelError(f"The head {own.name} reads a layer that has no mixer, among {taps}.")


def _as_head(config: ModelConfig, target: ModelConfig) -> ModelConfig:
    """Fits a one-layer model to its target, and hides position 0, which has no state before it."""
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, first_key=1))
        if isinstance(layer.mixer, AttentionShape | IndexedShape)
        else layer
        for layer in config.layers
    )
    return replace(
        config, layers=layers, vocab_size=target.vocab_size, tied_embeddings=False, vision=None
    )


def _renamed(
    stored: Mapping[str, StoredTensor], renames: _Renames, within: str = ""
) -> dict[str, StoredTensor]:
    """Picks the tensors whose names start with `within` and a key of `renames`, under our names."""
    tensors = {}
    for name, tensor in stored.items():
        start = next((start for start in renames if name.startswith(within + start)), None)
        if start is not None and (ours := renames[start]) is not None:
            tensors[ours + name.removeprefix(within + start)] = tensor
    return tensors


class _DryRun(HeadBuilder[Any]):
    """Builds nothing, so that a family only reads its weights, and refuses what is amiss."""


_DryRun.__abstractmethods__ = frozenset()  # Each of those has no body, and so does nothing.


def _checked(head: PredictionHead, model: Checkpoint, shard: Shard) -> PredictionHead:
    """Raises `ModelError` unless the head can run beside the model, and has all its weights."""
    if model.config.is_traced or not block_layout(model.config, 16, 2).groups.has_full:
        raise ModelError(
            f"A prediction head needs a native family with a layer of full attention, which "
            f"{model.name} does not have."
        )
    weights = HeadWeights(head, shard)
    weights.parts()
    weights.build(_DryRun())  # type: ignore[abstract]
    return head
