"""Runs a model with transformers' own modules, around our paged attention."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError, WarmfleetError
from warmfleet.models import Checkpoint, fetch_weights
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.matrix import Provenance
from warmfleet.models.quantized import Companions
from warmfleet.models.shard import Shard
from warmfleet.models.tensors import Tensors, text_model_name
from warmfleet.models.traced import (
    ATTENTION,
    AttentionCall,
    ModelHalves,
    Traced,
    attending,
    describe_failure,
)
from warmfleet.workers.parallel.links import RankLostError
from warmfleet.workers.runner.base import RunnerInfo, run_step
from warmfleet.workers.runner.plan import ImageRows
from warmfleet.workers.runner.probes import probe_step, probe_tokens
from warmfleet.workers.runner.startup import Check, Deviation, RankSetup
from warmfleet.workers.torch.lora_replacements import TorchReplacement
from warmfleet.workers.torch.lora_slots import AdapterSite, TorchAdapters
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.ops import AttentionLayer, Projection, StepOps
from warmfleet.workers.torch.reference import PlainKernels
from warmfleet.workers.torch.runner import TorchRunner
from warmfleet.workers.torch.transformers_lora import ModuleReplacer

_loading = threading.Lock()  # transformers patches its own classes while it loads.
_WIDE_TYPES = ("F64", "F32", "F16", "BF16")
_CHECKED_LENS = (5, 9, 10, 11, 14)  # of one sequence, after each step of the start-up check
# On log-probabilities: with keys and values in float32, and in any narrower type.
_TOLERANCE = 0.01
_ROUNDED_TOLERANCE = 0.3


class TransformersModel(TorchModel):
    """Stands in for a `TorchModel` where no family of ours builds the model.

    The modules see a step as one sequence with no cache, and our attention keeps its real sequences
    apart. Of several ranks, each holds its heads and its outputs of each linear layer, and all else
    whole.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        shard: Shard,
        where: torch.device,
        dtype: torch.dtype,
        max_positions: int,
        kv_dtype: torch.dtype,
        adapters: AdapterRoom | None = None,
    ) -> None:
        # `TorchModel.__init__` would run a family, so its fields are set here.
        self.config = shard.of(checkpoint.config)
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.max_positions = max_positions
        self.peers = None
        self.projections = []  # Its modules multiply by themselves.
        self.experts_layers = []
        self.mixer_layers = []
        self.taps = {}
        self._where = where
        self._shard = shard
        self._rotations = {}

        model = _load(checkpoint, dtype)
        self._model = model
        if where.type == "cpu":
            # transformers leaves views of the files, which would follow a later write to them.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        self.adapters = TorchAdapters(adapters, where, dtype) if adapters else None
        self._replacer = ModuleReplacer(model, self.adapters)
        self.expected = self._run_unchanged(checkpoint)

        model.set_attn_implementation(ATTENTION)
        self._halves = ModelHalves(model)
        self._take_over_linear_layers()
        self.embedding = model.to(where).get_input_embeddings().weight
        self.head = Projection(TorchMatrix(model.get_output_embeddings().weight))
        self.attention_layers = [
            AttentionLayer(index, shape, self.rotations_for(shape.rope))
            for index, shape in self.config.attentions.items()
        ]

    def _run_unchanged(self, checkpoint: Checkpoint) -> Floats:
        """Returns transformers' own log-probabilities for a short prompt, for `check_in_steps`."""
        vocab_size = self.config.vocab_size
        length = min(_CHECKED_LENS[-1], self.config.max_positions)
        with (
            torch.inference_mode(),
            self._replacer.learning(length),
            _refusing_failures(checkpoint),
        ):
            tokens = torch.from_numpy(probe_tokens(np.arange(length), 0, vocab_size))
            logits = self._model(input_ids=tokens[None].long(), use_cache=False).logits
            logprobs: Floats = logits[0, :, :vocab_size].float().log_softmax(1).numpy()
        return logprobs

    def _take_over_linear_layers(self) -> None:
        inside = set(self._halves.decoder.modules()) - {self._model.get_output_embeddings()}
        for name, module in self._model.named_modules():
            is_linear = type(module) in (nn.Linear, Conv1D)
            # A router's weights are often read past its `forward`, so it has to stay whole.
            is_router = name.endswith((".gate", ".router"))
            if is_linear and module in inside and not is_router:
                self._take_over(name, module)

    def tensors(self) -> list[Tensor]:
        return [each.data for each in (*self._model.parameters(), *self._model.buffers())]

    def twin(self, checkpoint: Checkpoint) -> TorchModel:
        host = torch.device("cpu")
        return TransformersModel(
            checkpoint, self._shard, host, self.dtype, max_positions=1, kv_dtype=self.kv_dtype
        )

    def forward(
        self, ops: StepOps, wanted: Tensor | None = None, images: ImageRows | None = None
    ) -> Tensor:
        assert images is None  # A traced model has no `vision`.
        self._ops = ops  # for the hooks of the linear layers
        layers = itertools.count()  # The trace has shown that each layer calls attention once.
        with attending(lambda call: self._attend(ops, next(layers), call)):
            tokens, positions = (row[None].long() for row in ops.inputs())
            self._num_tokens = tokens.shape[1]
            # A GPU's start-up checks go past the model's length.
            positions = positions.clamp(max=self.config.max_positions - 1)
            with self._replacer.in_layers(ops):
                hidden = self._halves.hidden_states(tokens, positions)
        return hidden if wanted is None else hidden.index_select(0, wanted)

    def logits_of(
        self,
        hidden: Tensor,
        project: Callable[..., Tensor],
        replacement: TorchReplacement | None = None,
    ) -> Tensor | None:
        if self._shard.rank:
            return None
        with self._replacer.in_head(replacement):
            return self._halves.logits(hidden)[:, : self.config.vocab_size]

    def final_states(
        self,
        hidden: Tensor,
        normalize: Callable[[Tensor, Tensor, float], Tensor],
        replacement: TorchReplacement | None = None,
    ) -> Tensor:
        """Returns `hidden`, since transformers' decoder has applied the final norm."""
        return hidden

    def _attend(self, ops: StepOps, index: int, call: AttentionCall) -> Tensor:
        """Runs our attention on this rank's heads, and returns [1, tokens, all heads, size]."""
        num_heads = call.queries.shape[1]
        heads = self._shard.heads(num_heads)
        kv_heads = self._shard.heads(call.keys.shape[1])
        # The pool has values as wide as keys, so narrower ones are padded.
        value_size = call.values.shape[-1]
        values = functional.pad(call.values, (0, call.queries.shape[-1] - value_size))
        parts = ((call.queries, heads), (call.keys, kv_heads), (values, kv_heads))
        qkv = torch.cat([each[0, own.start : own.stop].to(self.dtype) for each, own in parts])
        sinks = call.keywords.get("s_aux")
        if sinks is not None:
            sinks = sinks[heads.start : heads.stop].float()
        layer = replace(self.attention_layers[index], sinks=sinks)
        out = ops.attend(layer, qkv.transpose(0, 1).flatten(1))
        out = out.unflatten(1, (len(heads), -1))[..., :value_size].flatten(1)
        out = self._joined(out, heads.start * value_size, num_heads * value_size)
        return out.view(1, len(out), num_heads, value_size)

    def _take_over(self, name: str, linear: Any) -> None:
        """Leaves a linear layer this rank's outputs, and has adapters change them."""
        axis = 1 if type(linear) is Conv1D else 0  # of its outputs
        width = linear.weight.shape[axis]
        depth = linear.weight.shape[1 - axis]
        own = self._shard.part(width)
        known = text_model_name(name)
        if self.adapters and known:
            site = self.adapters.add(Provenance.of(known, (width, depth), own, range(depth)))
            linear.register_forward_hook(lambda _, given, out: self._adapt(site, given[0], out))
        if self._shard.size > 1:
            linear.weight = nn.Parameter(linear.weight.narrow(axis, own.start, len(own)).clone())
            if linear.bias is not None:
                linear.bias = nn.Parameter(linear.bias[own.start : own.stop].clone())
            linear.nf = len(own)  # `Conv1D` shapes its result by this.
            linear.register_forward_hook(
                lambda _module, _given, out: self._joined(out, own.start, width)
            )

    def _adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        """Adds to a linear layer's output what each token's adapter changes in it."""
        if self._ops.has_adapters:
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            assert len(rows) == self._num_tokens, f"{site.origin.modules[0].name} takes no tokens"
            self._ops.adapt(site, rows, out.view(len(rows), -1))

    def _joined(self, part: Tensor, start: int, width: int) -> Tensor:
        """Joins the columns of all ranks, as a sum of their parts padded with zeros."""
        if self._shard.size == 1:
            return part.contiguous()
        return self.summed(functional.pad(part, (start, width - start - part.shape[-1])))


def check_in_steps(setup: RankSetup, kernels: PlainKernels, info: RunnerInfo) -> Check:
    """Refuses a model whose answer in steps over our cache is not what it gives in one piece."""
    model = kernels.model
    assert isinstance(model, TransformersModel)
    table = np.arange(-(-_CHECKED_LENS[-1] // info.spec.block_size), dtype=np.int32)[None]
    info = replace(info, num_blocks=table.size * (1 + info.spec.groups.tail_width))
    runner = TorchRunner(kernels, info, max_num_seqs=1)
    errors = []
    for start, end in itertools.pairwise([0, *_CHECKED_LENS]):
        if end > len(model.expected):
            break
        with _refusing_failures(setup.checkpoint):
            found = run_step(runner, probe_step(info, [end - start], [end], table)).logprobs
        if found is not None:  # Only rank 0 has logits.
            expected = model.expected[end - 1, found.top_ids[0]]
            errors.append(np.abs(found.top[0] - expected).mean())
    # Rounding may tip a router at one position or another, so the median counts.
    error = setup.links.share(float(np.median(errors)) if errors else 0.0)[0]
    is_exact = model.kv_dtype == torch.float32
    limit = _TOLERANCE if is_exact else _ROUNDED_TOLERANCE
    check = Check.of("transformers in steps", Deviation(error, limit))
    if not check.passed:
        raise ModelError(
            f"Model {setup.checkpoint.name} cannot run through transformers: over a cache of keys "
            f"and values it gives other results than in one piece ({check.detail})."
        )
    return check


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Has transformers load the model, and refuses one whose weights it had to make up or drop."""
    traced = checkpoint.config.family
    assert isinstance(traced, Traced)
    tensors = Tensors(checkpoint.name, fetch_weights(checkpoint))
    model_class, config = traced.parts()
    with _loading, _refusing_failures(checkpoint):
        model, report = model_class.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    misshapen = [each[0] for each in report["mismatched_keys"]]
    wrong = sorted([*report["missing_keys"], *misshapen])
    if wrong:
        raise ModelError(
            f"The weights of {checkpoint.name} lack the tensor {wrong[0]}, in the shape that its "
            "config.json calls for."
        )
    _refuse_quantized(tensors, model, set(report["unexpected_keys"]))
    return model.eval().requires_grad_(False)


def _refuse_quantized(tensors: Tensors, model: Any, unexpected: set[str]) -> None:
    """Refuses quantized weights that no config declares, as transformers drops their scales."""

    def last_part(name: str) -> str:
        return name.rpartition(".")[2]

    # transformers reports a tensor that it dropped after renaming its modules, so such a tensor is
    # also known by a last part that none of the model's own has.
    dropped_parts = set(map(last_part, unexpected)) - set(map(last_part, model.state_dict()))
    read = {name for name in tensors.stored if last_part(name) not in dropped_parts} - unexpected
    companions = Companions(tensors)
    for name, stored in tensors.stored.items():
        if len(stored.shape) < 2 or name not in read or text_model_name(name) is None:
            continue
        is_weight = name.endswith(".weight")
        if stored.dtype.startswith("F8") or (is_weight and stored.dtype not in _WIDE_TYPES):
            raise ModelError(
                f"Model {tensors.model} cannot run through transformers: its tensor {name} is "
                f"quantized, as {stored.dtype}."
            )
        companions.refuse_unread(name.removesuffix("weight") if is_weight else f"{name}_", read)


@contextlib.contextmanager
def _refusing_failures(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns a failure of transformers' modules, of whatever type, into the model's refusal."""
    try:
        yield
    except (WarmfleetError, RankLostError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        assert isinstance(checkpoint.config.family, Traced)
        raise ModelError(
            f"Model {checkpoint.name} (model_type {checkpoint.config.family.model_type}) cannot "
            f"run through transformers: {describe_failure(error)}."
        ) from error
