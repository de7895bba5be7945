"""What both kinds of head have: the form of a model with one layer, and their place in a block."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from warmfleet.core.spec import CacheGroups
from warmfleet.models.builder import Builder, V
from warmfleet.models.checkpoint import Checkpoint
from warmfleet.models.config import AttentionShape, ModelConfig
from warmfleet.models.layout import BlockLayout
from warmfleet.models.mixers.compressed import CompressedShape
from warmfleet.models.mixers.indexed import IndexedShape
from warmfleet.models.tensors import StoredTensor

LAYER = "model.layers.0."
EMBEDDING = "model.embed_tokens"
_ALIGNMENT = 64

# For a published layout: how a tensor's name starts, and how ours does. The first match counts,
# and None drops a copy of one of the model's own tables.
Renames: TypeAlias = Mapping[str, str | None]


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


class PlannedHead(NamedTuple):
    """What configs tell of a head's size, which leaves out any embedding of its own."""

    layer: ModelConfig  # whose vocabulary is that of its own logits, and so may be empty
    num_other_weights: int  # that an ordinary layer of that shape would not have


class HeadBuilder(Builder[V]):
    """Builds a prediction head's layer. Its `embed` gives the head's stream, not a table's rows."""

    @abc.abstractmethod
    def pair(self) -> V:
        """Returns [tokens, 2 * hidden]: the normed embedding, and then the normed state."""


class HeadLayout(NamedTuple):
    """Says where a head's data is in a block. It follows the model's, which does not move.

    For each block of tokens, a head keeps its keys and values and the last token's hidden state. A
    head with full attention keeps both in the block of the model's full attention:

        | model | head's KV | state |

    A head with a sliding window uses the window group, which has one block in each of its columns.
    All blocks of the pool have one size, so the state is split to keep what they grow by small:

        column 0   | model | head's KV | first half of the state  |
        column 1   | model | unused    | second half of the state |
    """

    start: int  # in bytes, of its keys and values
    state: slice  # the bytes of a part of the state
    num_state_parts: int
    is_in_window: bool
    num_bytes: int  # that it adds to a block

    @classmethod
    def after(
        cls,
        model_bytes: int,
        model_groups: CacheGroups,
        head: BlockLayout,
        state_width: int,
        item_bytes: int,
    ) -> "HeadLayout":
        """Places a head's keys and values, and then its state, after the model's bytes."""
        is_in_window = not head.groups.has_full
        num_columns = model_groups.tail_width if is_in_window else 1
        # Equal parts let one reshape stand for the split.
        num_parts = max(n for n in range(1, num_columns + 1) if state_width % n == 0)
        start = _aligned(model_bytes)
        state_start = _aligned(start + head.block_bytes)
        state = slice(state_start, state_start + state_width // num_parts * item_bytes)
        return cls(start, state, num_parts, is_in_window, _aligned(state.stop) - model_bytes)


def _aligned(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _ALIGNMENT


def as_head(config: ModelConfig, target: ModelConfig) -> ModelConfig:
    """Fits a one-layer model to its target, and hides position 0, which has no state before it."""
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, first_key=1))
        if isinstance(layer.mixer, AttentionShape | IndexedShape | CompressedShape)
        else layer
        for layer in config.layers
    )
    return replace(
        config,
        layers=layers,
        vocab_size=target.vocab_size,
        tied_embeddings=False,
        vision=None,
        tensor_name=str,  # `renamed` has given its tensors our names.
    )


def renamed(
    stored: Mapping[str, StoredTensor], renames: Renames, within: str = ""
) -> dict[str, StoredTensor]:
    """Picks the tensors whose names start with `within` and a key of `renames`, under our names."""
    tensors = {}
    for name, tensor in stored.items():
        start = next((start for start in renames if name.startswith(within + start)), None)
        if start is not None and (ours := renames[start]) is not None:
            tensors[ours + name.removeprefix(within + start)] = tensor
    return tensors
