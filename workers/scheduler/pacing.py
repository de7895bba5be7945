"""Decides how long a step may take, and learns what its parts cost.

Nobody is heard until a step ends: no stream gets a token, and no new request begins. So a step's
prompt tokens are bounded by their predicted time, and not only by `max_num_batched_tokens`. A token
deep in a long prompt attends to all before it, and may cost many times one at the start.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

# While others wait for the step, its prompts get so many times as long as it takes without them.
SHARED_STEP_RATIO = 6
# And so many while tenants share the worker, so that one's flood at most doubles another's wait.
TENANTS_STEP_RATIO = 2.5
# Otherwise it is so many times a step's fixed cost, which then adds little to a prompt's time.
LONE_STEP_RATIO = 30
# And a very long prompt, or a large batch, is cut into no more steps than this for others' sake.
MAX_LONE_STEPS = 20
# Nobody notices a step this short, whereas many of them would leave a GPU waiting for Python.
SHORTEST_PREFILL_S = 0.04

_LEAST_SHARED_TOKENS = 16
_LEAST_LONE_TOKENS = 128
_OVERRUN = 1.125  # A prompt may take so much more than the time that is left, if it then ends.
_MEMORY_STEPS = 32  # of each kind, that a fit mostly rests on
_STEPS_PER_FIT = 8
_TRUST_IN_GUESS = 0.003  # as much as in this share of one step


class StepCost(NamedTuple):
    """Predicts a step's time from its parts."""

    fixed_s: float  # of any step, mostly to read the weights
    token_s: float  # for each token
    pair_s: float  # for each token of a prompt, and each earlier one that it attends to
    context_s: float  # for each token of a sequence's context, whose keys and values are read

    def decode_s(self, num_seqs: int, num_context_tokens: int) -> float:
        """Returns the time of a step that only gives a token to each of these sequences."""
        return self.fixed_s + num_seqs * self.token_s + num_context_tokens * self.context_s

    def chunk_s(self, depth: int, num_tokens: int) -> float:
        """Returns what a chunk adds to a step, if `depth` tokens of its prompt come before it."""
        each_s = self.token_s + (depth + num_tokens / 2) * self.pair_s
        return num_tokens * each_s + depth * self.context_s

    def tokens_within(self, depth: int, seconds: float) -> int:
        """Returns the longest chunk that takes no more than `seconds`."""
        seconds = max(0.0, seconds - depth * self.context_s)
        first_s = self.token_s + depth * self.pair_s
        # This is the root of `chunk_s`, in the form that holds even if pairs cost nothing.
        return int(2 * seconds / (first_s + math.sqrt(first_s**2 + 2 * self.pair_s * seconds)))


@dataclass(slots=True)
class StepBudget:
    """Holds what is left of a step for prompts, in tokens and in time."""

    cost: StepCost | None  # None until a step has been timed; then only tokens count
    num_tokens: int
    seconds: float
    least_tokens: int  # that it gives however long they take, so that every prompt moves

    @classmethod
    def of(
        cls,
        cost: StepCost | None,
        max_tokens: int,
        decode_s: float,
        is_shared: bool,
        queued_tokens: int = 0,
        has_tenants: bool = False,
    ) -> Self:
        """Returns a new step's budget.

        `decode_s` is its time without prompts, and it `is_shared` if others wait for it. If not,
        it may also take a part of `queued_tokens`: all that a lone sender has asked for at once.
        """
        if cost is None:
            return cls(None, max_tokens, math.inf, max_tokens)
        if is_shared or has_tenants:
            seconds = (TENANTS_STEP_RATIO if has_tenants else SHARED_STEP_RATIO) * decode_s
            least_tokens = _LEAST_SHARED_TOKENS
        else:
            seconds = LONE_STEP_RATIO * decode_s
            least_tokens = max(_LEAST_LONE_TOKENS, queued_tokens // MAX_LONE_STEPS)
        return cls(cost, max_tokens, max(seconds, SHORTEST_PREFILL_S), least_tokens)

    @property
    def is_spent(self) -> bool:
        return self.num_tokens <= 0 or (self.seconds <= 0 and self.least_tokens <= 0)

    def fit(self, depth: int, num_left: int) -> int:
        """Returns how many of a prompt's `num_left` tokens the step can take."""
        count = min(num_left, self.num_tokens)
        if count <= self.least_tokens or self.cost is None:
            return count
        if self.cost.chunk_s(depth, count) <= self.seconds * _OVERRUN:
            return count
        return max(self.least_tokens, self.cost.tokens_within(depth, self.seconds))

    def spend(self, depth: int, num_tokens: int) -> None:
        """Takes a chunk out of the budget."""
        self.num_tokens -= num_tokens
        self.least_tokens -= num_tokens
        if self.cost is not None:
            self.seconds -= self.cost.chunk_s(depth, num_tokens)


class StepCostFit:
    """Fits a `StepCost` to the times of recent steps, by least squares on their relative errors.

    Steps that are all alike cannot tell the parts apart. So the fit leans a little on a guess of
    their proportions.
    """

    def __init__(self, max_num_batched_tokens: int) -> None:
        # In tokens. A device has a larger budget because it takes more tokens to keep it busy.
        self._guess = np.array([max_num_batched_tokens / 48, 1, 1 / 4096, 1 / 512])
        # The normal equations, with the right side as a last column. Steps that only decode have
        # their own, or a long answer would wipe out all that is known about prompts.
        self._sums = np.zeros((2, 4, 5))
        self._cost: StepCost | None = None
        self._num_steps = 0
        self._solve_at = 1  # the count of steps

    def add(self, num_tokens: int, num_pairs: float, num_context: int, seconds: float) -> None:
        """Learns from a step. `num_pairs` and `num_context` are the counts that `StepCost` has."""
        if seconds <= 0:
            return
        row = np.array([1, num_tokens, num_pairs, num_context, seconds]) / seconds
        row[:4] *= self._guess
        sums = self._sums[int(num_pairs > 0)]
        sums *= 1 - 1 / _MEMORY_STEPS
        sums += row[:4, None] * row
        self._num_steps += 1

    @property
    def cost(self) -> StepCost | None:
        """The best fit, or None if no step has been timed."""
        if self._num_steps >= self._solve_at:
            # The first steps each change it much, and later ones little.
            self._solve_at = min(2 * self._num_steps, self._num_steps + _STEPS_PER_FIT)
            self._cost = self._solve()
        return self._cost

    def _solve(self) -> StepCost:
        sums = self._sums[0] + self._sums[1]
        left = sums[:, :4]
        right = sums[:, 4]
        # First scale the guess as a whole. Then find the factor by which each part differs.
        scale = right.sum() / left.sum()
        trust = _TRUST_IN_GUESS * np.eye(4)
        factors = np.linalg.solve(left * scale**2 + trust, right * scale + _TRUST_IN_GUESS)
        # Noise can make a part seem free, or better than that.
        return StepCost(*(np.maximum(factors, 0.01) * scale * self._guess).tolist())
