"""Loads a hyper-connection onto a torch device, and runs it in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.config import ModelConfig
from warmfleet.models.streams import Connection
from warmfleet.workers.torch.mixers import MixerStep
from warmfleet.workers.torch.ops import MixerLoader


@dataclass(frozen=True, slots=True)
class ConnectionLayer:
    """A `Connection`, on the device. A step runs it as it does a mixer's layer.

    Its result is a float32 row for each token: the next branch's input, the streams, `post` and
    `comb`. It takes a branch and the last such result, or else only the embedding.
    """

    num_streams: int
    weights: Tensor
    scales: Tensor
    biases: Tensor
    eps: float
    norm_eps: float
    num_rounds: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Equal for the connections that the same kernels run."""
        return *self.weights.shape, self.num_rounds

    @property
    def row_size(self) -> int:
        """The floats in a row of its result."""
        count = self.num_streams
        return (1 + count) * (self.weights.shape[1] // count + count)

    def run_plain(self, step: MixerStep, *inputs: Tensor) -> Tensor:
        """Returns the rows."""
        branch, *before = inputs
        count = self.num_streams
        hidden = branch.shape[1]
        streams = branch.float()[:, None].expand(-1, count, -1)
        if before:
            _, old, post, comb = before[0].split([hidden, count * hidden, count, count**2], 1)
            mixed = comb.unflatten(1, (count, count)).mT @ old.unflatten(1, (count, hidden))
            streams = post[:, :, None] * streams + mixed

        flat = streams.flatten(1)
        normed = functional.rms_norm(flat, flat.shape[1:], eps=self.norm_eps)
        logits = normed @ self.weights.T * self.scales + self.biases
        pre, post, comb = logits.split([count, count, count**2], 1)
        comb = comb.unflatten(1, (count, count)).softmax(2) + self.eps
        for turn in range(self.num_rounds):
            if turn:
                comb /= comb.sum(2, keepdim=True) + self.eps
            comb /= comb.sum(1, keepdim=True) + self.eps
        x = ((pre.sigmoid() + self.eps)[:, :, None] * streams).sum(1)
        return torch.cat([x, flat, 2 * post.sigmoid(), comb.flatten(1)], 1)


def load_connection(loader: MixerLoader, connection: Connection) -> ConnectionLayer:
    """Puts a connection's arrays on the device."""
    return ConnectionLayer(
        num_streams=connection.num_streams,
        weights=loader.load_floats(connection.weights),
        scales=loader.load_floats(connection.scales),
        biases=loader.load_floats(connection.biases),
        eps=connection.eps,
        norm_eps=loader.config.norm_eps,
        num_rounds=connection.num_rounds,
    )


def streams_in(rows: Tensor, config: ModelConfig) -> Tensor:
    """Returns a view of the streams in a connection's result, [tokens, streams * hidden]."""
    return rows[:, config.hidden_size :][:, : config.residual_size]


def start_streams(streams: Tensor, gates: Tensor) -> Tensor:
    """Packs `streams`, [tokens, streams, hidden], as if a connection had left them with `gates`."""
    unused_input = streams[:, 0]  # A row begins with a branch's input, which no connection reads.
    parts = unused_input, streams.flatten(1), gates.expand(len(streams), -1)
    return torch.cat([part.float() for part in parts], 1)
