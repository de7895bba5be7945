"""Bounds a worker's wait for the others that share its experts.

A wait nearly always has a culprit: a worker that is dead, silent, or stuck in work of its own. The
supervisor replaces that one, and says so to the rest. But all may be healthy and still wait for
each other, as when the network between them fails and their links to the supervisor do not.

So a worker counts how long it has waited while, for all that it has been told, every worker is up.
After `patience_s`, it drops its connections and meets the others again, which costs nothing. After
twice that, it asks to be replaced.
"""

import enum

# Meeting again takes a few attempts of some seconds each, however short the fleet's timeouts are.
_MIN_PATIENCE_S = 30.0


class Remedy(enum.Enum):
    """Says what a worker should do about its wait."""

    NONE = enum.auto()
    MEET_AGAIN = enum.auto()
    RESTART = enum.auto()


class StallWatch:
    """Decides when a wait has lasted too long. It reads no clock.

    The thread that takes part in the rounds calls `begin` and `end`. Another calls the rest.
    """

    def __init__(self, step_timeout_s: float, hang_timeout_s: float) -> None:
        # A peer may end one slow step, be as slow in the next, and then fall silent. Even so it is
        # found within twice this.
        self.patience_s = max(_MIN_PATIENCE_S, step_timeout_s + hang_timeout_s)
        self._began_s: float | None = None
        self._whole_since_s: float | None = None
        self._retried_since_s: float | None = None  # names the wait that has had its `MEET_AGAIN`

    def begin(self, now_s: float) -> None:
        """Notes that the worker needs the others. A wait that has not ended goes on."""
        if self._began_s is None:
            self._began_s = now_s

    def end(self) -> None:
        """Notes that it has got what it needed of them."""
        self._began_s = None

    def note_news(self, is_whole: bool, now_s: float) -> None:
        """Starts the count again, because a worker has left or has come up."""
        self._whole_since_s = now_s if is_whole else None

    def remedy(self, now_s: float) -> Remedy:
        """Returns what is due now. Each wait gets `MEET_AGAIN` at most once."""
        began_s = self._began_s
        if began_s is None or self._whole_since_s is None:
            return Remedy.NONE
        since_s = max(began_s, self._whole_since_s)
        if now_s - since_s > 2 * self.patience_s:
            return Remedy.RESTART
        if now_s - since_s > self.patience_s and self._retried_since_s != since_s:
            self._retried_since_s = since_s
            return Remedy.MEET_AGAIN
        return Remedy.NONE
