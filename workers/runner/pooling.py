"""The runners of models that embed or score, on any device.

A decoder's is its usual runner, asked for the state of each prompt's last token, so the prefix
cache serves it as ever. An encoder's has no pool: each step takes some whole texts, end to end.
Both then pass a text's states through the same `Pooler`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.core.errors import ModelError
from warmfleet.models import Checkpoint, fetch_weights
from warmfleet.models.encoder import Encoder, encoder_tensors
from warmfleet.models.lora import Adapter
from warmfleet.models.pooling import Dense, Head, TokenLogOdds
from warmfleet.models.tensors import Tensors
from warmfleet.models.weights import Weights
from warmfleet.wire.generation import Pooling
from warmfleet.workers.runner.base import FinishedLaunch, HostBlocks, Launch, Runner, RunnerInfo
from warmfleet.workers.runner.plan import NO_TOKENS, LogitRules, StepPlan, StepResult

_LEAST_NORM = 1e-12  # as torch's `normalize` has it
_erf = np.vectorize(math.erf, otypes=[np.float32])

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),  # This form cannot overflow.
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True, slots=True)
class _HeadLayer:
    """A linear layer on one vector, with its activation."""

    weight: Floats  # [outputs, inputs]
    bias: Floats | float = 0.0
    activation: str = "Identity"

    def __call__(self, x: Floats) -> Floats:
        # BLAS would divide the sums among threads, and round them differently on each machine.
        return _ACTIVATIONS[self.activation](np.einsum("oi,i->o", self.weight, x) + self.bias)


class Pooler:
    """Turns the final states of one text's tokens into its embedding or its score.

    It sees one text at a time, so no result depends on the batch.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.pooling is not None
        self._config = checkpoint.pooling
        self._embedding_head = _read_head(checkpoint, self._config.embedding_head or ())
        self._score_head = _read_head(checkpoint, self._config.score_head or ())

    def __call__(self, states: Floats, request: Pooling) -> Floats:
        """Takes [tokens, hidden], or only the one row that the model's mode of pooling reads."""
        config = self._config
        parts = [_pool(mode, states, request.num_skipped) for mode in config.modes]
        vector: Floats = np.concatenate(parts)
        for layer in self._score_head if request.is_score else self._embedding_head:
            vector = layer(vector)
        vector = vector[: request.dimensions]
        if request.use_activation is False:
            return vector
        if request.is_score:
            return _ACTIVATIONS[config.score_activation](vector)
        if config.normalizes or request.use_activation:
            vector = vector / max(math.sqrt(np.square(vector).sum()), _LEAST_NORM)
        return vector


def _pool(mode: str, states: Floats, num_skipped: int) -> Floats:
    """Returns one vector for the tokens after the first `num_skipped`."""
    kept = states[num_skipped:]
    pooled: Floats
    if mode == "lasttoken":
        pooled = states[-1]
    elif mode == "cls":
        pooled = kept[0]
    elif mode == "max":
        pooled = kept.max(axis=0)
    elif mode == "weightedmean":
        weights = np.arange(num_skipped + 1, len(states) + 1, dtype=np.float32)
        pooled = (kept * weights[:, None]).sum(axis=0) / weights.sum()
    else:
        pooled = kept.sum(axis=0) / (len(kept) if mode == "mean" else math.sqrt(len(kept)))
    return np.asarray(pooled, np.float32)


def _read_head(checkpoint: Checkpoint, head: Head) -> list[_HeadLayer]:
    assert checkpoint.pooling is not None
    tensors = encoder_tensors(checkpoint.name, fetch_weights(checkpoint))
    size = checkpoint.config.hidden_size * len(checkpoint.pooling.modes)
    layers = []
    for step in head:
        if isinstance(step, TokenLogOdds):
            layers.append(_read_log_odds(checkpoint, step))
        else:
            layers.append(_read_dense(tensors, step, size))
            size = step.size
    return layers


def _read_dense(tensors: Tensors, dense: Dense, num_inputs: int) -> _HeadLayer:
    weight = tensors.mapped(f"{dense.module}.weight", (dense.size, num_inputs))
    bias = np.zeros(dense.size)
    if f"{dense.module}.bias" in tensors:
        bias = tensors.mapped(f"{dense.module}.bias", (dense.size,))
    return _HeadLayer(weight.astype(np.float32), bias.astype(np.float32), dense.activation)


def _read_log_odds(checkpoint: Checkpoint, odds: TokenLogOdds) -> _HeadLayer:
    """Reads two rows of the head. The rest of the vocabulary is never multiplied."""
    weights = Weights(backbone_of(checkpoint))
    head = weights.head() or weights.embedding()

    def row(token_id: int) -> Floats:
        if not 0 <= token_id < checkpoint.config.vocab_size:
            raise ModelError(f"Model {checkpoint.name} scores by a token that it does not have.")
        return head.rows(range(token_id, token_id + 1)).float32()

    if odds.false_token_id is None:
        return _HeadLayer(row(odds.true_token_id))
    return _HeadLayer(row(odds.true_token_id) - row(odds.false_token_id))


def backbone_of(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a pooling decoder as a text generator's runner can load it.

    Such a checkpoint may leave `model.` off its names, and has a head of its own in place of the
    one for tokens. No step samples, so the embedding stands in for a missing one.
    """
    assert checkpoint.pooling is not None
    stored = fetch_weights(checkpoint)
    prefix = "" if any(name.startswith("model.") for name in stored) else "model."
    tensors = {
        prefix + name: tensor
        for name, tensor in stored.items()
        if "/" not in name and not name.startswith("score.")
    }
    config = checkpoint.config
    if not any(isinstance(step, TokenLogOdds) for step in checkpoint.pooling.score_head or ()):
        config = replace(config, tied_embeddings=True)
    return replace(checkpoint, config=config, tensors=tensors)


@dataclass(frozen=True, slots=True)
class _PoolingLaunch:
    """A decoder's step, whose last states are pooled once they arrive."""

    inner: Launch
    pooler: Pooler
    requests: tuple[Pooling, ...]

    def sample(self, rules: LogitRules) -> None:
        self.inner.sample(rules)

    def result(self) -> StepResult:
        result = self.inner.result()
        assert result.hidden_states is not None
        pooled = map(self.pooler, result.hidden_states[:, None], self.requests)
        return replace(result, hidden_states=None, pooled=tuple(pooled))


class PoolingDecoderRunner:
    """Wraps the runner of a decoder's backbone, and pools each prompt's last state."""

    def __init__(self, inner: Runner, checkpoint: Checkpoint) -> None:
        self.info = inner.info
        self.blocks = inner.blocks
        self._inner = inner
        self._pooler = Pooler(checkpoint)

    def launch(self, plan: StepPlan) -> Launch:
        if plan.pooling is None:  # No prompt ends in this step.
            return self._inner.launch(plan)
        last_rows = plan.query_starts[plan.pooling.sequences + 1] - 1
        launch = self._inner.launch(replace(plan, hidden_rows=last_rows, pooling=None))
        return _PoolingLaunch(launch, self._pooler, plan.pooling.requests)

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        raise AssertionError("A pooling model has no LoRA slots.")

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        pooler = Pooler(checkpoint)
        swap_backbone = self._inner.stage_weights(backbone_of(checkpoint))

        def swap() -> None:
            swap_backbone()
            self._pooler = pooler

        return swap

    def set_num_threads(self, num_threads: int) -> None:
        self._inner.set_num_threads(num_threads)


class EncoderModel(Protocol):
    """An encoder on one device, as its `EncoderBuilder` has built it."""

    def forward(self, table_rows: list[Ints], starts: Ints) -> Floats:
        """Returns the final states of texts that lie end to end, valid until the next call.

        They are [tokens, hidden], or [texts, hidden] if the model `reads_first_only`.
        """


def reads_first_only(checkpoint: Checkpoint) -> bool:
    """Says whether only each text's first state is read, so that others can skip the last MLP."""
    assert checkpoint.pooling is not None
    return checkpoint.pooling.modes == ("cls",) and checkpoint.pooling.pools_prompt


class EncoderRunner:
    """Runs an encoder's steps, each to its end before the call returns."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        info: RunnerInfo,
        load: Callable[[Checkpoint], EncoderModel],
        set_num_threads: Callable[[int], None] = lambda _: None,
    ) -> None:
        assert isinstance(checkpoint.config.family, Encoder)
        self.info = info
        self.blocks = HostBlocks(np.zeros((info.num_blocks, info.block_bytes), np.uint8))
        self._encoder = checkpoint.config.family
        self._reads_first_only = reads_first_only(checkpoint)
        self._load = load
        self._set_num_threads = set_num_threads
        self.stage_weights(checkpoint)()

    def launch(self, plan: StepPlan) -> Launch:
        # A kernel would read past its buffers if a text were cut, or the step too large.
        starts = plan.query_starts
        assert plan.pooling is not None
        assert np.array_equal(plan.context_lens, np.diff(starts))
        assert len(plan.token_ids) <= self.info.max_num_batched_tokens
        assert plan.context_lens.max() <= self.info.spec.max_model_len
        requests = plan.pooling.requests
        pair_starts = np.array([request.pair_start for request in requests], np.int32)
        table_rows = self._encoder.table_rows(plan.token_ids, starts, pair_starts)
        states = self._model.forward(table_rows, starts)
        texts = states[:, None] if self._reads_first_only else np.split(states, starts[1:-1])
        result = StepResult(NO_TOKENS, pooled=tuple(map(self._pooler, texts, requests)))
        return FinishedLaunch(lambda _: result)

    def load_adapter(self, lora_slot: int, adapter: Adapter) -> None:
        raise AssertionError("A pooling model has no LoRA slots.")

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        model = self._load(checkpoint)
        pooler = Pooler(checkpoint)

        def swap() -> None:
            self._model = model
            self._pooler = pooler

        return swap

    def set_num_threads(self, num_threads: int) -> None:
        self._set_num_threads(num_threads)
