"""Runs a prediction head on a torch device. `runner/head.py` explains what it stores."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.core.arrays import Floats
from warmfleet.models import Checkpoint
from warmfleet.models.builder import Linear, Normed
from warmfleet.models.heads.base import HeadBuilder
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.lora_replacements import ABSENT_TOKEN_LOGIT
from warmfleet.models.matrix import Matrix
from warmfleet.models.streams import adding_gates
from warmfleet.wire.generation import Logprobs
from warmfleet.workers.runner.head import HeadInputs, RowFunction, StateStore
from warmfleet.workers.runner.plan import NO_RULES, ImageRows, LogitRules, StepPlan, StepResult
from warmfleet.workers.torch.matrix import to_device
from warmfleet.workers.torch.model import ForwardPass, TorchModel
from warmfleet.workers.torch.ops import Projection, StepOps
from warmfleet.workers.torch.reference import DeviceState, PlainKernels, multiply
from warmfleet.workers.torch.streams import start_streams

_Value = Callable[[ForwardPass], Tensor]


class TorchHeadModel(TorchModel, HeadBuilder[_Value]):
    """Builds a head's layer as any model, with the embedding and the logits of `target`.

    Before each `forward`, set `previous` to the states before the step's tokens.
    """

    previous: Tensor
    only_stores = False  # `forward` then ends once the keys and values are written.

    def __init__(self, weights: HeadWeights, target: TorchModel, where: torch.device) -> None:
        self.target = target
        self._weights = weights
        self.taps_read = weights.taps
        self.project: Callable[[Projection, Tensor], Tensor] = multiply
        self._has_embedding = weights.has_embedding
        super().__init__(weights, where, target.dtype, target.max_positions, target.kv_dtype)
        parts = weights.parts()
        self.inputs = HeadInputs(parts, self)
        self._passes_normed = parts.passes_normed
        self._first_gates = to_device(adding_gates(self.config.num_streams), where)
        self._token_ids = None
        self._own_logits: RowFunction | None = None
        if parts.token_ids is not None:
            self._token_ids = torch.from_numpy(parts.token_ids).to(where, torch.int64)
        if parts.logits is not None and not weights.shard.rank:
            self._own_logits = self.load_product(parts.logits)

    def staged(self, checkpoint: Checkpoint) -> list[Tensor] | None:
        """Loads the head among new weights on the host, to take the place of its `tensors`."""
        weights = self._weights.updated(checkpoint)
        if weights is None:
            return None
        return TorchHeadModel(weights, self.target, torch.device("cpu")).tensors()

    def forward(
        self, ops: StepOps, wanted: Tensor | None = None, images: ImageRows | None = None
    ) -> Tensor:
        self.peers = self.target.peers
        inputs = self.inputs.enter(self.summed(ops.embed()), self.previous)
        run = ForwardPass(ops, inputs.x, wanted=None)
        if inputs.pair is not None:
            run.kept["pair"] = inputs.pair
        if inputs.streams is not None:
            run.kept["streams"] = start_streams(inputs.streams, self._first_gates)
        if not self.only_stores:
            self._run_stages(run)
            return run.hidden
        for stage in self._stages_before_mixer:
            stage(run)
        return self._mixed(run)

    def next_states(self, stream: Tensor, normed: Tensor) -> Tensor:
        """Returns the states for the next pass, given the last `forward`'s result and its norm."""
        if self.last_streams is not None:
            return self.last_streams[: len(stream)]
        return normed if self._passes_normed else stream

    def draft_logits(self, normed: Tensor) -> Tensor | None:
        """Returns [rows, vocabulary] on rank 0, from outputs that have had the final norm."""
        if self._token_ids is None:
            own_part = self.project(Projection(self.target.head.weight), normed)
            return self.peers.gather_columns(own_part) if self.peers else own_part
        if self._own_logits is None:
            return None
        logits = normed.new_full((len(normed), self.config.vocab_size), ABSENT_TOKEN_LOGIT)
        logits[:, self._token_ids] = self._own_logits(normed)
        return logits

    # As a `HeadBuilder`

    def embed(self, table: Matrix, scale: float = 1.0) -> _Value:
        self.embedding = self._table(table) if self._has_embedding else self.target.embedding
        return lambda run: run.hidden

    def pair(self) -> _Value:
        return lambda run: run.kept["pair"]

    def logits(self, x: Normed[_Value], head: Matrix | None, soft_cap: float = 0.0) -> None:
        self.final_norm = self.load_norm(x.weight)

    def _mixer(self, layer: int, mixed: _Value) -> _Value:
        self._stages_before_mixer = list(self._stages)  # such as a latent's projection
        self._mixed = mixed
        return mixed

    # As `RowOperations`

    def load_norm(self, weight: Floats) -> RowFunction:
        gains = self.load_floats(weight)
        eps = self._eps
        return lambda x: functional.rms_norm(x.float(), gains.shape, gains, eps).to(x.dtype)

    def load_product(self, matrix: Matrix) -> RowFunction:
        projection = self.load_projection(Linear(matrix))
        return lambda x: self.project(projection, x)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)


class TorchHead:
    """Joins a head's kernels to its part of a runner's pool. Call it while the device steps."""

    def __init__(
        self, kernels: PlainKernels, state: DeviceState, states: StateStore, max_tokens: int
    ) -> None:
        """Also allocates the buffers in which the model leaves hidden states for the head.

        A CUDA graph has their addresses built in, so call this before the model's are captured.
        """
        assert isinstance(kernels.model, TorchHeadModel)
        self.model = kernels.model
        self.model.project = kernels.project
        self._kernels = kernels
        self._state = state
        self._states = states
        target = self.model.target
        shape = (max_tokens, target.config.hidden_size)
        target.taps = {layer: target.embedding.new_zeros(shape) for layer in self.model.taps_read}
        if self.model.config.num_streams:
            # `store` has used the model's streams before a draft pass writes the head's.
            shape = (max_tokens, target.config.residual_size)
            target.last_streams = self.model.last_streams = target.embedding.new_zeros(shape)

    def store(self, plan: StepPlan, last_states: Callable[[], Tensor]) -> None:
        """Queues the writing of its keys and values, behind a step of the model."""
        model = self.model
        count = len(plan.token_ids)
        target = model.target
        if model.taps_read:
            own = model.inputs.fuse([target.taps[layer][:count] for layer in model.taps_read])
        elif target.last_streams is not None:
            own = target.last_streams[:count]
        else:
            own = last_states()
        self._forward(plan.for_head(), self._states.shift(plan, own), only_stores=True)

    def draft(self, plan: StepPlan) -> "_DraftLaunch":
        """Queues a draft pass up to the logits."""
        model = self.model
        previous = model.embedding.new_empty((len(plan.token_ids), model.config.residual_size))
        self._states.read_into(previous, plan)
        stream = self._forward(plan, previous, only_stores=False)
        normed = model.final_norm(stream)
        self._states.remember(plan, model.next_states(stream, normed))
        return _DraftLaunch(self._kernels, plan, functools.partial(model.draft_logits, normed))

    def _forward(self, plan: StepPlan, previous: Tensor, only_stores: bool) -> Tensor:
        self.model.previous = previous
        self.model.only_stores = only_stores
        every_row = np.arange(len(plan.token_ids), dtype=np.int32)
        return self._kernels.forward(plan, every_row, self._state)


class _DraftLaunch:
    """A queued draft pass. Its guesses leave the last step's tokens on the device as they are."""

    def __init__(
        self, kernels: PlainKernels, plan: StepPlan, logits: Callable[[], Tensor | None]
    ) -> None:
        self._kernels = kernels
        self._sampling = plan.sampling
        self._logits = logits
        self._parts: list[StepResult] = []

    def sample(self, rules: LogitRules) -> None:
        kernels = self._kernels
        device = kernels.device
        with device.stepping():
            logits = self._logits()
            if logits is not None:
                tokens = logits.new_empty(len(logits), dtype=torch.int32)
                kernels.sample(logits, self._sampling, NO_RULES, tokens)
                scores = kernels.score(logits, tokens, self._sampling.num_top_logprobs)
                logprobs = Logprobs(*map(device.download, scores))
                self._parts = [StepResult(device.download(tokens), logprobs)]
            self._wait = device.mark()

    def result(self) -> StepResult:
        with self._kernels.device.stepping():
            self._wait()
        return StepResult.join(self._parts)
