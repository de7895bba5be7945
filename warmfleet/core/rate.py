"""Measures a recent speed in tokens a second."""

_WINDOW_S = 10.0  # of the measured activity, not of the wall clock


class Rate:
    """Divides a decaying sum of tokens by a decaying sum of seconds.

    In a mean of the samples' own rates, one small sample with a large fixed cost would count as
    much as any other. Here it counts only for the time that it took.
    """

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        """Records a sample. The longer it took, the more the earlier ones decay."""
        kept = _WINDOW_S / (_WINDOW_S + seconds)
        self._tokens = self._tokens * kept + num_tokens
        self._seconds = self._seconds * kept + seconds

    @property
    def tokens_per_s(self) -> float:
        """Returns the recent speed, or 0 before the first sample."""
        return self._tokens / self._seconds if self._seconds else 0.0
