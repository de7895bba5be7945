"""Keeps one sequence's penalties, biases and `min_tokens` up to date, token by token."""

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
    """Returns whether these parameters change any logit before sampling."""
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1.0
        or sampling.logit_bias
        or (sampling.min_tokens and sampling.stop_token_ids)
    )


class Entries(NamedTuple):
    """One sample's part of `LogitEdits`. The arrays have one entry for each edited token."""

    token_ids: Tokens
    penalties: Floats
    biases: Floats


def join_entries(by_sample: dict[int, Entries]) -> LogitEdits:
    """Joins samples' entries into the edits of a whole step."""
    sizes = [len(each.token_ids) for each in by_sample.values()]
    columns = map(np.concatenate, zip(*by_sample.values(), strict=True))
    return LogitEdits(np.repeat(np.array(list(by_sample), np.int32), sizes), *columns)


class Edits:
    """Holds a penalty and a bias for each token whose logit a sequence edits.

    An entry depends only on the counts of tokens, so a resumed sequence gets the same numbers.
    """

    def __init__(self, sampling: Sampling, prompt: Tokens, generated: Sequence[int]) -> None:
        self._sampling = sampling
        self._given = dict(sampling.logit_bias)
        self._counts = Counter(generated)
        self._num_generated = len(generated)
        in_prompt = np.unique(prompt if sampling.repetition_penalty != 1.0 else prompt[:0])
        self._num_in_prompt = len(in_prompt)
        # The first entries are built as whole arrays, since 128 choices may each have thousands.
        listed = dict.fromkeys([*in_prompt.tolist(), *self._given, *sampling.stop_token_ids])
        self._index = dict(zip(listed, itertools.count()))  # of each token's entry
        self._token_ids = np.fromiter(listed, in_prompt.dtype)
        self._penalties = np.ones(len(listed), np.float32)
        self._penalties[: len(in_prompt)] = sampling.repetition_penalty
        self._biases = np.fromiter(map(self._given.get, listed, itertools.repeat(0.0)), np.float32)
        self._stops = frozenset(sampling.stop_token_ids)
        if self._num_generated < sampling.min_tokens:
            self._biases[[self._index[token_id] for token_id in self._stops]] = -np.inf
        for token_id in self._counts:
            self._update(token_id)

    def append(self, token_id: int) -> None:
        """Takes in a generated token."""
        self._count(token_id, 1)

    def along(self, draft: Sequence[int]) -> list[Entries]:
        """Returns the entries now, and after each drafted token.

        The first is a view, which is good until the next change.
        """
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
        """Adds a token to the answer (`change` is 1), or takes it back (-1)."""
        self._counts[token_id] += change
        before = self._num_generated
        self._num_generated += change
        self._update(token_id)
        # Stop tokens are barred below `min_tokens`, which may just have been crossed either way.
        if max(before, self._num_generated) == self._sampling.min_tokens:
            for stop in self._sampling.stop_token_ids:
                self._update(stop)

    def _update(self, token_id: int) -> None:
        """Works out a token's entry afresh."""
        sampling = self._sampling
        i = self._index.get(token_id)
        if i is None:
            i = self._add(token_id)
        bias = self._given.get(token_id, 0.0)
        count = self._counts[token_id]
        is_repeat = count > 0 or i < self._num_in_prompt
        self._penalties[i] = sampling.repetition_penalty if is_repeat else 1
        if count:
            bias -= sampling.presence_penalty + sampling.frequency_penalty * count
        if self._num_generated < sampling.min_tokens and token_id in self._stops:
            bias = -np.inf
        self._biases[i] = bias

    def _add(self, token_id: int) -> int:
        """Appends an entry for a token, and returns its index."""
        i = len(self._index)
        self._index[token_id] = i
        if i == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * i + 16)
            self._penalties = np.resize(self._penalties, 2 * i + 16)
            self._biases = np.resize(self._biases, 2 * i + 16)
        self._token_ids[i] = token_id
        self._penalties[i] = 1.0
        return i
