"""The Llama family in torch: one rank's shard, over a paged pool of keys and values."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.core.arrays import Floats
from warmfleet.workers.attention.step import StepAttention
from warmfleet.workers.models.linear import Linear, to_tensor
from warmfleet.workers.models.matrix import stack
from warmfleet.workers.models.weights import LayerWeights, Weights


class TensorPeers(Protocol):
    """`shard.Peers`, for tensors on the device."""

    def all_reduce(self, values: Tensor) -> None: ...

    def gather_columns(self, logits: Tensor) -> Tensor | None: ...


@dataclass(frozen=True, slots=True)
class ModelInputs:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_slots: Tensor  # int64 [tokens]
    attention: StepAttention


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    qkv_bias: Tensor | None
    qk_norm: Tensor | None  # [heads + kv heads, head size]
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        peers: TensorPeers | None = None,
    ) -> None:
        self.config = config = weights.config
        self.dtype = dtype
        self._device = device
        self._peers = peers
        self._vocab_rows = weights.vocab_rows
        self._frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float32).to(device)
        self._embedding = to_tensor(weights.embedding(), device, dtype)
        self._layers = [self._load(weights.layer(index)) for index in range(config.num_layers)]
        self._final_norm = self._vector(weights.final_norm())
        tied = config.tied_embeddings
        self._head = Linear(self._embedding) if tied else Linear.load(weights.head(), device, dtype)

    def forward(self, inputs: ModelInputs, pool: Tensor, rows: Tensor | None = None) -> Tensor:
        """Writes the step's keys and values, and returns the last hidden state of `rows`.

        `pool` is [layers, 2, blocks, block size, kv heads, head size].
        """
        x = self._embed(inputs.token_ids)  # [tokens, hidden]
        angles = inputs.positions[:, None, None] * self._frequencies  # [tokens, 1, head size / 2]
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer, (keys, values) in zip(self._layers, pool, strict=True):
            q, k, v = self._project(layer, self._norm(x, layer.attention_norm), *rotation)
            keys.flatten(0, 1).index_copy_(0, inputs.kv_slots, k)
            values.flatten(0, 1).index_copy_(0, inputs.kv_slots, v)
            heads = inputs.attention(q, keys, values).flatten(1)
            if rows is not None and layer is self._layers[-1]:
                x, heads = x[rows], heads[rows]  # Nothing reads the other rows from here on.
            x = x + self._sum(layer.out(heads))
            gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, -1)
            x = x + self._sum(layer.down(functional.silu(gate) * up))
        return self._norm(x, self._final_norm)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """float32 [rows, vocabulary] on rank 0, and None on the others."""
        part = self._head(hidden)
        logits = self._peers.gather_columns(part) if self._peers else part
        return None if logits is None else logits.float()

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._peers is None:
            return functional.embedding(token_ids, self._embedding)
        local = token_ids - self._vocab_rows.start
        held = local.clamp(0, len(self._vocab_rows) - 1)
        return self._sum(functional.embedding(held, self._embedding) * (held == local)[:, None])

    def _project(
        self, layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, and values, each [tokens, heads, head size]."""
        config = self.config
        qkv = layer.qkv(x) if layer.qkv_bias is None else layer.qkv(x) + layer.qkv_bias
        qkv = qkv.unflatten(1, (-1, config.head_size))
        qk, v = qkv[:, : -config.num_kv_heads], qkv[:, -config.num_kv_heads :]
        if layer.qk_norm is not None:
            qk = self._norm(qk, None) * layer.qk_norm
        qk = torch.addcmul(qk * cos, qk.roll(config.head_size // 2, -1), sin)
        return qk[:, : config.num_heads], qk[:, config.num_heads :], v

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight, self.config.norm_eps)

    def _sum(self, x: Tensor) -> Tensor:
        if self._peers:
            self._peers.all_reduce(x)
        return x

    def _vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device, self.dtype)

    def _load(self, layer: LayerWeights) -> _Layer:
        qk_norm = None
        if layer.q_norm is not None and layer.k_norm is not None:
            q_norms = self._vector(layer.q_norm).expand(self.config.num_heads, -1)
            k_norms = self._vector(layer.k_norm).expand(self.config.num_kv_heads, -1)
            qk_norm = torch.cat([q_norms, k_norms])
        return _Layer(
            attention_norm=self._vector(layer.attention_norm),
            qkv=Linear.load(layer.qkv, self._device, self.dtype),
            qkv_bias=None if layer.qkv_bias is None else self._vector(layer.qkv_bias),
            qk_norm=qk_norm,
            out=Linear.load(layer.out, self._device, self.dtype),
            mlp_norm=self._vector(layer.mlp_norm),
            gate_up=Linear.load(stack([layer.gate, layer.up]), self._device, self.dtype),
            down=Linear.load(layer.down, self._device, self.dtype),
        )
