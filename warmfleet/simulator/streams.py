"""Models time: a simulated clock, and how long a worker's prefills and decodes take on it."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from warmfleet.workers.scheduler.pacing import StepBudget, StepCost

# An entry of a heap: when it is due, a serial number that breaks ties, and what to call.
_Event = tuple[float, int, Callable[[], None]]


class Clock:
    """Runs callbacks in the order of their times, and those of one time in the order given."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[_Event] = []
        self._serials = count()

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        """Schedules a callback for `delay_s` from now."""
        self.at(self.now_s + delay_s, callback)

    def at(self, time_s: float, callback: Callable[[], None]) -> None:
        """Schedules a callback for `time_s`."""
        heapq.heappush(self._due, (time_s, next(self._serials), callback))

    def run_until(self, time_s: float) -> None:
        """Advances to `time_s`, and runs every callback that falls due on the way."""
        while self._due and self._due[0][0] <= time_s:
            self.now_s, _, callback = heapq.heappop(self._due)
            callback()
        self.now_s = time_s


class TimedChunk(NamedTuple):
    """Says how much of a prompt is computed next, and how long that takes."""

    num_tokens: int
    seconds: float


class SimulatedStreams:
    """Times the sequences that one worker decodes, and the chunks of prompts that stall them.

    A step gives each stream one token, and may compute prompt tokens too. It takes `alone_s`, the
    time of one stream's token alone, plus `token_s` for every other token in it. With 0.1 s and
    0.01 s, a step of two streams takes 0.11 s, and 0.31 s if it also has 20 prompt tokens.

    A step has at most `step_tokens` prompt tokens, and no more than a real worker's `StepBudget`
    gives time for. If `step_tokens` is None, nothing slows anything else.

    Steps with no prompt are not events. They all take equally long until a stream starts or ends,
    so they are counted, in fractions, when something changes.
    """

    def __init__(
        self, clock: Clock, token_s: float, alone_s: float, step_tokens: int | None
    ) -> None:
        # Counts of tokens, by the seconds since their stream's last.
        self.gaps: dict[float, float] = defaultdict(float)
        self.num_generated = 0.0
        self._clock = clock
        self._token_s = token_s
        self._alone_s = alone_s
        self._step_tokens = step_tokens
        self._cost = StepCost(max(0.0, alone_s - token_s), token_s, pair_s=0.0, context_s=0.0)
        self._ends: list[_Event] = []  # one for each stream, due at the number of its last step
        self._serials = count()
        # `_num_steps` steps are done by the time `_counted_s`.
        self._num_steps = 0.0
        self._counted_s = 0.0
        # The step with prompt tokens that ends at `_counted_s`, if there is one.
        self._budget: StepBudget | None = None
        self._num_stalled = 0
        self._stall_s = 0.0
        # The clock cannot cancel a callback, so all but the newest alarm are ignored.
        self._newest_alarm = 0

    @property
    def tokens_per_s(self) -> float:
        """Returns the rate of all streams together, in steps with no prompt."""
        return len(self._ends) / self._step_s

    def start(self, num_tokens: int, on_end: Callable[[], None]) -> None:
        """Starts a stream, and calls `on_end` when it has generated `num_tokens`."""
        if not num_tokens:
            self._clock.after(0, on_end)
            return
        self.count_steps()
        heapq.heappush(self._ends, (self._num_steps + num_tokens, next(self._serials), on_end))
        self._set_alarm()

    def prefill(self, num_left: int) -> TimedChunk:
        """Starts on the next chunk of a prompt that has `num_left` tokens to compute."""
        if self._step_tokens is None:
            return TimedChunk(num_left, num_left * self._token_s)
        if not self._ends:
            alone = StepBudget.of(self._cost, self._step_tokens, self._step_s, is_shared=False)
            num_tokens = alone.fit(0, num_left)
            return TimedChunk(num_tokens, num_tokens * self._token_s)

        self.count_steps()
        seconds = 0.0
        # A prompt that directly follows another's end shares its step, if it can end there too.
        budget = self._budget
        if budget is None or budget.is_spent or budget.fit(0, num_left) < num_left:
            self._end_stall()
            budget = StepBudget.of(self._cost, self._step_tokens, self._step_s, is_shared=True)
            self._num_stalled = len(self._ends)
            self._num_steps += 1
            seconds = self._step_s
        num_tokens = budget.fit(0, num_left)
        budget.spend(0, num_tokens)
        self._budget = budget if num_tokens == num_left else None
        seconds += num_tokens * self._token_s
        self._stall_s += seconds
        self._counted_s = self._clock.now_s + seconds
        self._set_alarm()
        return TimedChunk(num_tokens, seconds)

    def count_steps(self) -> None:
        """Brings `gaps` and `num_generated` up to date."""
        seconds = self._clock.now_s - self._counted_s
        if seconds <= 0:
            return
        self._end_stall()
        num_steps = seconds / self._step_s if self._ends else 0.0
        self.note_gap(self._step_s, num_steps * len(self._ends))
        self._num_steps += num_steps
        self._counted_s = self._clock.now_s

    def note_gap(self, seconds: float, num_tokens: float = 1) -> None:
        """Counts tokens that each came `seconds` after their stream's last."""
        self.gaps[round(seconds, 5)] += num_tokens
        self.num_generated += num_tokens

    @property
    def _step_s(self) -> float:
        """Returns the duration of a step with no prompt."""
        num_others = max(0, len(self._ends) - 1) if self._step_tokens else 0
        return self._alone_s + num_others * self._token_s

    def _end_stall(self) -> None:
        """Closes the step with prompt tokens, and counts the tokens that it gave the streams."""
        if self._num_stalled:
            self.note_gap(self._stall_s, self._num_stalled)
        self._budget = None
        self._num_stalled = 0
        self._stall_s = 0.0

    def _set_alarm(self) -> None:
        """Schedules the end of the stream that ends first, as things stand."""
        self._newest_alarm += 1
        if self._ends:
            last_step = self._ends[0][0]
            left_s = max(0.0, last_step - self._num_steps) * self._step_s
            self._clock.at(self._counted_s + left_s, partial(self._end_first, self._newest_alarm))

    def _end_first(self, alarm: int) -> None:
        if alarm != self._newest_alarm:
            return
        self.count_steps()
        _, _, on_end = heapq.heappop(self._ends)
        if not self._ends:
            self._end_stall()
        self._set_alarm()
        on_end()
