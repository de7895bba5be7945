"""Gathers what the scheduler has to tell, until it is asked."""

from dataclasses import dataclass, field

import numpy as np

from warmfleet.core.arrays import Ints, Longs, Tokens
from warmfleet.messages.generation import End, Failure, Logprobs, Start, StepOutput

_NO_KEYS: Longs = np.empty(0, np.int64)
_NO_INTS: Ints = np.empty(0, np.int32)


@dataclass(slots=True)
class Outbox:
    starts: list[Start] = field(default_factory=list)
    ends: list[End] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def take(
        self,
        keys: Longs = _NO_KEYS,
        choices: Ints = _NO_INTS,
        token_ids: Tokens = _NO_INTS,
        logprobs: dict[int, Logprobs] | None = None,
    ) -> StepOutput:
        starts, ends, failures = tuple(self.starts), tuple(self.ends), tuple(self.failures)
        self.starts, self.ends, self.failures = [], [], []
        return StepOutput(starts, keys, choices, token_ids, logprobs or {}, ends, failures)


def is_empty(output: StepOutput) -> bool:
    return not (len(output.keys) or output.starts or output.ends or output.failures)
