"""Builds a model on a torch device: its weights, and the order of its fused operations.

What carries an operation out is chosen for each step: plain torch, or a GPU's kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from torch import Tensor

from warmfleet.core.arrays import Floats
from warmfleet.workers.models.builder import AttentionSpec, Builder, Gated, Normed, Product
from warmfleet.workers.models.llama import llama
from warmfleet.workers.models.matrix import Matrix, stack
from warmfleet.workers.models.weights import Weights

_FP8_ALIGNMENT = 16


class TensorPeers(Protocol):
    """`shard.Peers`, for tensors on the device."""

    def all_reduce(self, values: Tensor) -> None: ...

    def gather_columns(self, logits: Tensor) -> Tensor | None: ...


@dataclass(frozen=True, slots=True)
class Projection:
    """`norm(x) @ weight.T + bias`. If it is gated, `silu` of the first half times the second."""

    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # [1, outputs], for FP8 only
    norm: Tensor | None = None
    eps: float = 0.0
    bias: Tensor | None = None
    is_gated: bool = False


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    index: int
    head_norms: Tensor | None  # [2, head size]: of queries and of keys


class StepOps(Protocol):
    """Carries out the operations for one step's tokens."""

    def embed(self) -> Tensor:
        """With zeros for the tokens that another rank holds."""

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Adds the result to `onto` in place, if there is one."""

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Stores the keys and values, and returns [tokens, heads * head size]."""


@dataclass(slots=True)
class _Pass:
    ops: StepOps
    hidden: Tensor
    wanted: Tensor | None


_Value: TypeAlias = Callable[[_Pass], Tensor]


class TorchModel(Builder[_Value]):
    def __init__(
        self, weights: Weights, where: torch.device, dtype: torch.dtype, max_positions: int
    ) -> None:
        self.config = weights.config
        self.dtype = dtype
        self.first_token_id = weights.vocab_rows.start  # of this rank's part of the embedding
        self.peers: TensorPeers | None = None  # Without them, a rank's sums are only its own.
        self._where = where
        self._stages: list[Callable[[_Pass], None]] = []
        # The product is rounded to float32 as in transformers, which shows at far positions.
        frequencies = torch.tensor(self.config.rope_frequencies, dtype=torch.float32, device=where)
        angles = torch.arange(max_positions, device=where)[:, None] * frequencies
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1)  # [positions, head size]
        llama(self, weights)

    def forward(self, ops: StepOps, wanted: Tensor | None = None) -> Tensor:
        """The last hidden state of the rows `wanted`, or of all. `head` makes logits of it."""
        run = _Pass(ops, ops.embed(), wanted)
        if self.peers:
            self.peers.all_reduce(run.hidden)
        for stage in self._stages:
            stage(run)
        return run.hidden

    def embed(self, table: Matrix) -> _Value:
        self.embedding = _widened(table, self._where, self.dtype)
        return lambda run: run.hidden

    def attention(self, qkv: Product[_Value], spec: AttentionSpec) -> _Value:
        x, projection = self._fuse(qkv)
        norms = None if spec.head_norms is None else self._vector(np.stack(spec.head_norms))
        layer, is_last = AttentionLayer(spec.layer, norms), spec.layer == self.config.num_layers - 1

        def attend(run: _Pass) -> Tensor:
            heads = run.ops.attend(layer, run.ops.project(projection, x(run)))
            if is_last and run.wanted is not None:
                run.hidden, heads = (t.index_select(0, run.wanted) for t in (run.hidden, heads))
            return heads

        return attend

    def add(self, x: _Value, branch: Product[_Value]) -> _Value:
        source, projection = self._fuse(branch)

        def add_branch(run: _Pass) -> None:
            inputs = source(run)
            if self.peers is None:
                run.ops.project(projection, inputs, x(run))
            else:
                self.peers.all_reduce(part := run.ops.project(projection, inputs))
                x(run).add_(part)

        self._stages.append(add_branch)
        return x

    def logits(self, x: Normed[_Value], head: Matrix | None) -> None:
        weight = (self.embedding, None) if head is None else self._load(head)
        self.head = Projection(*weight, self._vector(x.weight), self.config.norm_eps)

    def _fuse(self, product: Product[_Value]) -> tuple[_Value, Projection]:
        """The projection that takes in as much as it can of what leads up to it, and its input."""
        x, eps, weight = product.x, self.config.norm_eps, self._load(product.matrix)
        bias = None if product.bias is None else self._vector(product.bias)
        if isinstance(x, Normed):
            return x.x, Projection(*weight, self._vector(x.weight), eps, bias)
        if not isinstance(x, Gated):
            return x, Projection(*weight, bias=bias)
        source, norm = x.x.x, self._vector(x.x.weight)
        gated = Projection(*self._load(x.gate, x.up), norm, eps, is_gated=True)
        return lambda run: run.ops.project(gated, source(run)), Projection(*weight, bias=bias)

    def _load(self, *matrices: Matrix) -> tuple[Tensor, Tensor | None]:
        """The rows of all, and their scales if they stay in FP8."""
        if all(
            each.scales is not None and not any(n % _FP8_ALIGNMENT for n in each.values.shape)
            for each in matrices
        ):
            return load_fp8(stack(matrices), self._where)
        parts = [_widened(each, self._where, self.dtype) for each in matrices]
        return torch.cat(parts) if len(parts) > 1 else parts[0], None

    def _vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._where, self.dtype)


def load_fp8(matrix: Matrix, where: torch.device) -> tuple[Tensor, Tensor]:
    assert matrix.values.dtype == float8_e4m3fn and matrix.scales is not None
    bits = torch.from_numpy(matrix.values.view(np.uint8)).to(where)
    return bits.view(torch.float8_e4m3fn), torch.from_numpy(matrix.scales).to(where)[None]


def _widened(matrix: Matrix, where: torch.device, dtype: torch.dtype) -> Tensor:
    """Goes from the file's pages to the device, and changes its type there."""
    values = np.require(
        matrix.values if matrix.scales is None else matrix.float32(), None, ["C", "A"]
    )
    if values.dtype == bfloat16:  # which torch does not know as a NumPy type
        tensor = torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(values)
    return tensor.to(where, copy=True).to(dtype)
