"""One sequence's penalties, biases and `min_tokens`, kept up to date token by token."""

import copy
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats, Tokens
from warmfleet.wire.generation import Sampling
from warmfleet.workers.runner.plan import LogitEdits


def needs_edits(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1.0
        or sampling.logit_bias
        or (sampling.min_tokens and sampling.stop_token_ids)
    )


class Entries(NamedTuple):
    """One row of `LogitEdits`."""

    token_ids: Tokens
    penalties: Floats
    biases: Floats


def join_entries(by_row: dict[int, Entries]) -> LogitEdits:
    sizes = [len(each.token_ids) for each in by_row.values()]
    columns = map(np.concatenate, zip(*by_row.values(), strict=True))
    return LogitEdits(np.repeat(np.array(list(by_row), np.int32), sizes), *columns)


class Edits:
    """An entry is a function of the counts alone, so a resumed sequence gets the same numbers."""

    def __init__(self, sampling: Sampling, prompt: Tokens, generated: Sequence[int]) -> None:
        self._sampling = sampling
        self._given = dict(sampling.logit_bias)
        self._counts = Counter(generated)
        self._num_generated = len(generated)
        repeated = np.unique(prompt if sampling.repetition_penalty != 1.0 else prompt[:0])
        # In whole arrays, since 128 choices may each have thousands of entries.
        listed = dict.fromkeys([*repeated.tolist(), *self._given, *sampling.stop_token_ids])
        self._index = dict(zip(listed, itertools.count()))
        self._token_ids = np.fromiter(listed, repeated.dtype)
        self._penalties = np.ones(len(listed), np.float32)
        self._num_in_prompt = len(repeated)
        self._penalties[: len(repeated)] = sampling.repetition_penalty
        self._biases = np.fromiter(map(self._given.get, listed, itertools.repeat(0.0)), np.float32)
        self._stops = frozenset(sampling.stop_token_ids)
        if self._num_generated < sampling.min_tokens:
            self._biases[list(map(self._index.__getitem__, self._stops))] = -np.inf
        for token_id in self._counts:
            self._update(token_id)

    def append(self, token_id: int) -> None:
        self._count(token_id, 1)

    def along(self, draft: Sequence[int]) -> list[Entries]:
        """Its entries now, and after each drafted token. Good until it changes."""
        ahead = []
        for token_id in draft:
            self._count(token_id, 1)
            ahead.append(copy.deepcopy(self._entries()))
        for token_id in reversed(draft):
            self._count(token_id, -1)
        return [self._entries(), *ahead]

    def _entries(self) -> Entries:
        size = len(self._index)
        return Entries(self._token_ids[:size], self._penalties[:size], self._biases[:size])

    def _count(self, token_id: int, change: int) -> None:
        self._counts[token_id] += change
        self._num_generated += change
        self._update(token_id)
        if self._num_generated + (change < 0) == self._sampling.min_tokens:
            for stop in self._sampling.stop_token_ids:
                self._update(stop)

    def _update(self, token_id: int) -> None:
        sampling = self._sampling
        i = self._index.get(token_id)
        if i is None:
            i = self._add(token_id)
        bias = self._given.get(token_id, 0.0)
        count = self._counts[token_id]
        self._penalties[i] = sampling.repetition_penalty if count or i < self._num_in_prompt else 1
        if count:
            bias -= sampling.presence_penalty + sampling.frequency_penalty * count
        if self._num_generated < sampling.min_tokens and token_id in self._stops:
            bias = -np.inf
        self._biases[i] = bias

    def _add(self, token_id: int) -> int:
        i = self._index[token_id] = len(self._index)
        if i == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * i + 16)
            self._penalties = np.resize(self._penalties, 2 * i + 16)
            self._biases = np.resize(self._biases, 2 * i + 16)
        self._token_ids[i], self._penalties[i] = token_id, 1.0
        return i
