"""Reads one rank's part of a head's weights."""

from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Tokens
from warmfleet.core.errors import ModelError
from warmfleet.models.checkpoint import Checkpoint
from warmfleet.models.heads.base import EMBEDDING, PredictionHead
from warmfleet.models.heads.eagle import Eagle3
from warmfleet.models.heads.mtp import find_mtp_head
from warmfleet.models.matrix import Matrix
from warmfleet.models.shard import WHOLE, ExpertPeers, Shard
from warmfleet.models.weights import Weights


class HeadParts(NamedTuple):
    """The weights of a head that lie outside its layer. Every rank has the whole of each."""

    token_norm: Floats
    state_norm: Floats
    joiner: Matrix | None = None  # MTP's, from the two normed inputs to the stream
    # In place of a joiner, with several streams: each starts as the sum of these two products.
    token_projection: Matrix | None = None
    state_projection: Matrix | None = None
    starts_normed: bool = False  # With neither, the stream starts as the state, normed or not.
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
        self.has_embedding = f"{EMBEDDING}.weight" in self.tensors
        self._head = head

    def embedding(self, name: str = EMBEDDING, width: int | None = None) -> Matrix:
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
        if self.whole.num_streams:
            return parts._replace(
                token_projection=self.matrix("token_projection", (hidden, hidden)),
                state_projection=self.matrix("state_projection", (hidden, hidden)),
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
