"""Hyper-connections, as in DeepSeek V4: several residual streams in place of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from warmfleet.core.arrays import Floats

_ReadFloats: TypeAlias = Callable[..., Floats]  # as `Weights.floats`: a name, and then a shape


@dataclass(frozen=True, slots=True)
class Connection:
    """Stands between two branches: it adds one to the `n` streams, and mixes the next one's input.

    Each connection computes gates from the streams. It uses `pre` at once, and leaves `post` and
    `comb` to the next one. The first has no branch, and starts each stream as the embedding.

        streams = outer(post, branch) + comb.T @ streams            # [n, hidden]
        logits = rms_norm(streams.flatten()) @ weights.T * scales + biases
        pre = sigmoid(logits[:n]) + eps
        post = 2 * sigmoid(logits[n : 2 * n])
        comb = softmax(logits[2 * n :].reshape(n, n), axis=1) + eps
        x = pre @ streams

    Sinkhorn's iteration then brings the sums of `comb` near 1. In each of `num_rounds` it divides
    each row by its sum plus `eps`, and then each column. The softmax has done the first rows.

    All of this is in float32. A device keeps a token's streams and gates as one row.
    """

    num_streams: int
    weights: Floats  # [n * (n + 2), n * hidden]
    scales: Floats  # [n * (n + 2)]
    biases: Floats  # [n * (n + 2)]
    eps: float
    num_rounds: int


@dataclass(frozen=True, slots=True)
class StreamsShape:
    """What all of a model's connections have in common. It reads each one's three tensors."""

    num_streams: int
    hidden_size: int
    eps: float
    num_rounds: int

    def between_branches(self, floats: _ReadFloats, name: str) -> Connection:
        """Reads a connection in a layer. It has one scale each for `pre`, `post` and `comb`."""
        count = self.num_streams
        num_gates = count * (count + 2)
        return Connection(
            num_streams=count,
            weights=floats(f"{name}_fn", num_gates, count * self.hidden_size),
            scales=np.repeat(floats(f"{name}_scale", 3), [count, count, count**2]),
            biases=floats(f"{name}_base", num_gates),
            eps=self.eps,
            num_rounds=self.num_rounds,
        )

    def last(self, floats: _ReadFloats, name: str) -> Connection:
        """Reads the connection before the logits, which has weights only for `pre`."""
        count = self.num_streams
        weights = floats(f"{name}_fn", count, count * self.hidden_size)
        padding = (0, count * (count + 1))
        return Connection(
            num_streams=count,
            weights=np.pad(weights, (padding, (0, 0))),
            scales=np.repeat(floats(f"{name}_scale", 1), count * (count + 2)),
            biases=np.pad(floats(f"{name}_base", count), padding),
            eps=self.eps,
            num_rounds=1,
        )


def adding_gates(num_streams: int) -> Floats:
    """Returns the `post` and then the `comb` that add a branch to each stream, and mix none."""
    return np.concatenate([np.ones(num_streams), np.eye(num_streams).ravel()], dtype=np.float32)
