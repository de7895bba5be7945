"""The sequences that a simulated worker decodes, and how they and its prompts slow each other."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count

# A simulated clock that runs callbacks in the order of their times.


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self.at(self.now_s + delay_s, callback)

    def at(self, time_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time_s, next(self._order), callback))

    def run_until(self, time_s: float) -> None:
        while self._due and self._due[0][0] <= time_s:
            self.now_s, _, callback = heapq.heappop(self._due)
            callback()
        self.now_s = time_s


# The sequences that a simulated worker decodes, and how they and its prompts slow each other.


class SimulatedStreams:
    """A step gives each stream one token, and may compute prompt tokens too.

    It takes as long as one stream's token would alone, and a prompt token's time for every other
    token in it. Steps with no prompt are not events: they are counted when something changes.
    """

    def __init__(self, clock: Clock, token_s: float, alone_s: float, step_tokens: int | None):
        """With no `step_tokens`, the most in a step, nothing slows anything else."""
        # Tokens, by the time since their stream's last.
        self.gaps: dict[float, float] = defaultdict(float)
        self.num_generated = 0.0
        self._clock = clock
        self._token_s, self._alone_s, self._step_tokens = token_s, alone_s, step_tokens
        self._ends: list[tuple[float, int, Callable[[], None]]] = []  # a heap, by the last step
        self._order = count()
        self._num_steps = self._counted_s = 0.0  # so many are done by then
        # The step with prompt tokens that ends at `_counted_s`, if there is one.
        self._num_prompt_tokens = self._num_stalled = 0
        self._stall_s = 0.0
        self._alarm = 0

    @property
    def tokens_per_s(self) -> float:
        """Of all streams together, in steps with no prompt."""
        return len(self._ends) / self._step_s

    def start(self, num_tokens: int, on_end: Callable[[], None]) -> None:
        if not num_tokens:
            self._clock.after(0, on_end)
            return
        self.count_steps()
        heapq.heappush(self._ends, (self._num_steps + num_tokens, next(self._order), on_end))
        self._set_alarm()

    def prefill_s(self, num_tokens: int) -> float:
        """Starts on a chunk of a prompt, and returns how long it takes."""
        seconds = num_tokens * self._token_s
        if self._step_tokens is None or not self._ends:
            return seconds
        self.count_steps()
        if not 0 < self._num_prompt_tokens <= self._step_tokens - num_tokens:
            self._end_stall()  # Otherwise it shares a step with the prompt before it.
            self._num_stalled = len(self._ends)
            self._num_steps += 1
            seconds += self._step_s
        self._num_prompt_tokens += num_tokens
        self._stall_s += seconds
        self._counted_s = self._clock.now_s + seconds
        self._set_alarm()
        return seconds

    def count_steps(self) -> None:
        """Brings `gaps` and `num_generated` up to date."""
        if (seconds := self._clock.now_s - self._counted_s) > 0:
            self._end_stall()
            num_steps = seconds / self._step_s * bool(self._ends)
            self.note_gap(self._step_s, num_steps * len(self._ends))
            self._num_steps += num_steps
            self._counted_s = self._clock.now_s

    def note_gap(self, seconds: float, num_tokens: float = 1) -> None:
        self.gaps[round(seconds, 5)] += num_tokens
        self.num_generated += num_tokens

    @property
    def _step_s(self) -> float:
        num_others = max(0, len(self._ends) - 1) if self._step_tokens else 0
        return self._alone_s + num_others * self._token_s

    def _end_stall(self) -> None:
        if self._num_stalled:
            self.note_gap(self._stall_s, self._num_stalled)
        self._num_prompt_tokens, self._num_stalled, self._stall_s = 0, 0, 0.0

    def _set_alarm(self) -> None:
        self._alarm += 1
        if self._ends:
            left_s = max(0.0, self._ends[0][0] - self._num_steps) * self._step_s
            self._clock.at(self._counted_s + left_s, partial(self._end_first, self._alarm))

    def _end_first(self, alarm: int) -> None:
        if alarm == self._alarm:
            self.count_steps()
            on_end = heapq.heappop(self._ends)[2]
            if not self._ends:
                self._end_stall()
            self._set_alarm()
            on_end()
