"""Measures tokens a second."""

_WINDOW_S = 10.0  # of the measured activity, not of the wall clock


class Rate:
    """A ratio of fading sums, so that one small sample with a large fixed cost counts little."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        kept = _WINDOW_S / (_WINDOW_S + seconds)
        self._tokens = self._tokens * kept + num_tokens
        self._seconds = self._seconds * kept + seconds

    @property
    def tokens_per_s(self) -> float:
        """0 until it is known."""
        return self._tokens / self._seconds if self._seconds else 0.0
