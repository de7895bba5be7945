"""Hyper-connections, as in DeepSeek V4: several residual streams in place of one."""

from dataclasses import dataclass

import numpy as np

from warmfleet.core.arrays import Floats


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

    @staticmethod
    def last(weights: Floats, scale: Floats, biases: Floats, eps: float) -> "Connection":
        """Returns the connection before the head, which has weights only for `pre`."""
        count = len(weights)
        padding = (0, count * (count + 1))
        return Connection(
            num_streams=count,
            weights=np.pad(weights, (padding, (0, 0))),
            scales=np.repeat(scale, count * (count + 2)),
            biases=np.pad(biases, padding),
            eps=eps,
            num_rounds=1,
        )


def adding_gates(num_streams: int) -> Floats:
    """Returns the `post` and then the `comb` that add a branch to each stream, and mix none."""
    return np.concatenate([np.ones(num_streams), np.eye(num_streams).ravel()], dtype=np.float32)
