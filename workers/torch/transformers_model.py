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
from warmfleet.workers.runner.probes import probe_step, probe_tokens
from warmfleet.workers.runner.startup import Check, Deviation, RankSetup
from warmfleet.workers.torch.lora_replacements import TorchReplacement
from warmfleet.workers.torch.lora_slots import AdapterSite, TorchAdapters
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.model import AttentionLayer, Projection, StepOps, TorchModel
from warmfleet.workers.torch.reference import PlainKernels
from warmfleet.workers.torch.runner import TorchRunner
from warmfleet.workers.torch.transformers_lora import ModuleReplacer

_loading = threading.Lock()  # transformers patches its own classes while it loads.
_WIDE_TYPES = ("F64", "F32", "F16", "BF16")
_CHECKED_LENS = (5, 9, 10, 11, 14)  # of one sequence, after each step of the start-up check
_TOLERANCE, _ROUNDED_TOLERANCE = 0.01, 0.3  # on log-probabilities


class TransformersModel(TorchModel):
    """A step is one row of tokens to the modules, which see no cache.

    Of several ranks, each holds its heads and its outputs of each linear layer, and all else whole.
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
        self._where, self.max_positions, self._rotations = where, max_positions, {}
        self.config, self._shard = shard.of(checkpoint.config), shard
        self.dtype, self.kv_dtype, self.peers = dtype, kv_dtype, None
        self.projections, self.experts_layers = [], []  # Its modules multiply by themselves.
        self._model = model = _load(checkpoint, dtype)
        if where.type == "cpu":
            # transformers leaves views of the files, which would follow a later write to them.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        self.adapters = TorchAdapters(adapters, where, dtype) if adapters else None
        self._replacer = ModuleReplacer(model, self.adapters)
        length = min(_CHECKED_LENS[-1], self.config.max_positions)
        with (
            torch.inference_mode(),
            self._replacer.learning(length),
            _refusing_failures(checkpoint),
        ):
            tokens = probe_tokens(np.arange(length), 0, self.config.vocab_size)
            logits = model(input_ids=torch.from_numpy(tokens)[None].long(), use_cache=False).logits
            self.expected = logits[0, :, : self.config.vocab_size].float().log_softmax(1).numpy()
        model.set_attn_implementation(ATTENTION)
        self._halves = ModelHalves(model)
        inside = set(self._halves.decoder.modules()) - {model.get_output_embeddings()}
        for name, module in model.named_modules():
            # A router's weights are often read past its `forward`.
            is_linear = type(module) in (nn.Linear, Conv1D)
            if is_linear and module in inside and not name.endswith((".gate", ".router")):
                self._take_over(name, module)
        self.embedding = model.to(where).get_input_embeddings().weight
        self.head = Projection(TorchMatrix(model.get_output_embeddings().weight))
        self.attention_layers = [
            AttentionLayer(index, shape, self._rotations_for(shape.rope))
            for index, shape in self.config.attentions.items()
        ]

    def tensors(self) -> list[Tensor]:
        return [each.data for each in (*self._model.parameters(), *self._model.buffers())]

    def twin(self, checkpoint: Checkpoint) -> TorchModel:
        where = torch.device("cpu")
        return TransformersModel(checkpoint, self._shard, where, self.dtype, 1, self.kv_dtype)

    def forward(self, ops: StepOps, wanted: Tensor | None = None) -> Tensor:
        layers, self._ops = itertools.count(), ops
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
        shape, num_heads = self.config.attentions[index], call.queries.shape[1]
        heads, kv_heads = (self._shard.heads(each.shape[1]) for each in (call.queries, call.keys))
        value_size, sinks = call.values.shape[-1], call.keywords.get("s_aux")
        values = functional.pad(call.values, (0, shape.head_size - value_size))
        parts = zip((call.queries, call.keys, values), (heads, kv_heads, kv_heads), strict=True)
        qkv = torch.cat([each[0, own.start : own.stop].to(self.dtype) for each, own in parts])
        sinks = None if sinks is None else sinks[heads.start : heads.stop].float()
        layer = replace(self.attention_layers[index], sinks=sinks)
        out = ops.attend(layer, qkv.transpose(0, 1).flatten(1))
        out = out.unflatten(1, (len(heads), -1))[..., :value_size].flatten(1)
        out = self._joined(out, heads.start * value_size, num_heads * value_size)
        return out.view(1, len(out), num_heads, value_size)

    def _take_over(self, name: str, linear: Any) -> None:
        """Leaves a linear layer this rank's outputs, and has adapters change them."""
        axis = int(type(linear) is Conv1D)
        width, depth = linear.weight.shape[axis], linear.weight.shape[1 - axis]
        own = self._shard.part(width)
        if self.adapters and (known := text_model_name(name)):
            site = self.adapters.add(Provenance.of(known, (width, depth), own, range(depth)))
            linear.register_forward_hook(lambda _, given, out: self._adapt(site, given[0], out))
        if self._shard.size > 1:
            linear.weight = nn.Parameter(linear.weight.narrow(axis, own.start, len(own)).clone())
            if linear.bias is not None:
                linear.bias = nn.Parameter(linear.bias[own.start : own.stop].clone())
            linear.nf = len(own)
            linear.register_forward_hook(
                lambda _module, _given, out: self._joined(out, own.start, width)
            )

    def _adapt(self, site: AdapterSite, x: Tensor, out: Tensor) -> None:
        if self._ops.has_adapters:
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            assert len(rows) == self._num_tokens, f"{site.origin.modules[0].name} takes no tokens"
            self._ops.adapt(site, rows, out.view(len(rows), -1))

    def _joined(self, part: Tensor, start: int, width: int) -> Tensor:
        """The columns of all ranks."""
        if self._shard.size == 1:
            return part.contiguous()
        return self._summed(functional.pad(part, (start, width - start - part.shape[-1])))


def check_in_steps(setup: RankSetup, kernels: PlainKernels, info: RunnerInfo) -> Check:
    """Refuses a model whose answer in steps over our cache is not what it gives in one piece."""
    model = kernels.model
    assert isinstance(model, TransformersModel)
    table = np.arange(-(-_CHECKED_LENS[-1] // info.spec.block_size), dtype=np.int32)[None]
    info = replace(info, num_blocks=table.size * (1 + info.spec.groups.tail_width))
    runner, errors = TorchRunner(kernels, info, 1), []
    for start, end in itertools.pairwise([0, *_CHECKED_LENS]):
        if end <= len(model.expected):
            with _refusing_failures(setup.checkpoint):
                found = run_step(runner, probe_step(info, [end - start], [end], table)).logprobs
            if found is not None:
                errors.append(
                    np.abs(found.top[0] - model.expected[end - 1, found.top_ids[0]]).mean()
                )
    # Rounding may tip a router at one position or another.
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
    traced = checkpoint.config.family
    assert isinstance(traced, Traced)
    tensors = Tensors(checkpoint.name, fetch_weights(checkpoint))
    kind, config = traced.parts()
    with _loading, _refusing_failures(checkpoint):
        model, report = kind.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if wrong := sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]):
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
