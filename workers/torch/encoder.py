"""Builds an encoder from torch's own operations, for a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.core.arrays import Floats, Ints
from warmfleet.models.builder import Activation
from warmfleet.models.encoder import Affine, Encoder
from warmfleet.models.tensors import Tensors
from warmfleet.workers.torch.device import Device

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class _TextGroup(NamedTuple):
    """Texts of similar lengths, which attention takes as one padded batch."""

    rows: Tensor  # [texts, longest]: the row of each token; padding repeats the text's last
    is_token: Tensor  # [texts, 1, 1, longest]: false for padding


class _PackedTexts(NamedTuple):
    """Says where a step's texts are, for attention. All else takes the tokens as they lie."""

    first_rows: Tensor  # [texts]
    groups: list[_TextGroup]
    places: Tensor  # [tokens]: each one's place in the groups' padded rows, laid end to end


class TorchEncoder:
    """Is an `EncoderBuilder` that keeps a list of functions, and then the model that runs them."""

    def __init__(
        self,
        encoder: Encoder,
        weights: Tensors,
        *,
        first_only: bool,
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        self._encoder = encoder
        self._first_only = first_only
        self._device = device
        self._dtype = dtype
        self._layers: list[Callable[[Tensor, _PackedTexts], Tensor]] = []
        encoder.build(self, weights)

    def forward(self, table_rows: list[Ints], starts: Ints) -> Floats:
        """Runs the layers, and waits for the final states."""
        with self._device.stepping():
            texts = self._locate(starts)
            words, types, positions = map(
                functional.embedding, self._device.upload(*table_rows), self._tables
            )
            x = words + types + positions  # [tokens, hidden]
            for layer in self._layers:
                x = layer(x, texts)
            states: Floats = self._device.download(x.float())
            self._device.mark()()
        return states

    def embed(self, tables: list[Floats], norm: Affine) -> None:
        """Keeps the tables, which `forward` reads, and adds the norm of their sum."""
        self._tables = [self._placed(table) for table in tables]
        normalize = self._norm(norm)
        self._layers.append(lambda x, _: normalize(x))

    def attention(self, qkv: Affine, out: Affine, norm: Affine, is_last: bool) -> None:
        """Adds a layer's first half."""
        project_in = self._linear(qkv)
        project_out = self._linear(out)
        normalize = self._norm(norm)

        def run(x: Tensor, texts: _PackedTexts) -> Tensor:
            heads = self._attend(project_in(x), texts)
            if is_last and self._first_only:
                return normalize(x[texts.first_rows] + project_out(heads[texts.first_rows]))
            return normalize(x + project_out(heads))

        self._layers.append(run)

    def mlp(self, up: Affine, activation: Activation, down: Affine, norm: Affine) -> None:
        """Adds a layer's second half."""
        widen = self._linear(up)
        activate = _ACTIVATIONS[activation.name]
        narrow = self._linear(down)
        normalize = self._norm(norm)
        self._layers.append(lambda x, _: normalize(x + narrow(activate(widen(x)))))

    def _attend(self, qkv: Tensor, texts: _PackedTexts) -> Tensor:
        """Takes [tokens, 3 * hidden], and returns [tokens, hidden]."""
        qkv = qkv.unflatten(1, (3, self._encoder.num_attention_heads, -1))
        padded = []
        for rows, is_token in texts.groups:
            queries, keys, values = qkv[rows].permute(
                2, 0, 3, 1, 4
            )  # [texts, heads, longest, size]
            heads = functional.scaled_dot_product_attention(queries, keys, values, is_token)
            padded.append(heads.transpose(1, 2).reshape(-1, self._encoder.hidden_size))
        return torch.cat(padded)[texts.places]

    def _locate(self, starts: Ints) -> _PackedTexts:
        """Groups the texts by the power of two above their length, so padding is under half."""
        lengths = np.diff(starts)
        powers = np.ceil(np.log2(lengths))
        groups = []
        places = np.empty(starts[-1], np.int64)
        num_padded = 0
        for power in np.unique(powers):
            own_lengths = lengths[powers == power, None]
            columns = np.arange(own_lengths.max(), dtype=np.int64)
            rows = starts[:-1][powers == power, None] + np.minimum(columns, own_lengths - 1)
            is_token = columns < own_lengths
            places[rows[is_token]] = num_padded + np.flatnonzero(is_token)
            num_padded += rows.size
            placed_rows, mask = self._device.upload(rows, is_token.astype(np.int32))
            groups.append(_TextGroup(placed_rows, mask.bool()[:, None, None]))
        first_rows, placed = self._device.upload(starts[:-1], places)
        return _PackedTexts(first_rows, groups, placed)

    def _linear(self, layer: Affine) -> Callable[[Tensor], Tensor]:
        weight, bias = map(self._placed, layer)
        return lambda x: functional.linear(x, weight, bias)

    def _norm(self, norm: Affine) -> Callable[[Tensor], Tensor]:
        weight, bias = map(self._placed, norm)
        eps = self._encoder.layer_norm_eps
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, eps)

    def _placed(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device.where, self._dtype)
