"""Tells a prefix that deserves a copy on many workers from one that should stay on one."""

from collections import OrderedDict

from warmfleet.core.arrays import Hashes

MAX_PREFIXES = 4096

_HALF_LIFE = 16  # in requests for each worker


class Heat:
    """Counts the recent requests whose cached prefix ended at each block.

    For a system prompt these are many. For a conversation it is one, since it grows at each turn.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[int, tuple[float, float]] = OrderedDict()  # and their dates
        self._total = 0.0
        self._half_lives = 0.0

    def count(self, prefix: Hashes, share_of_pool: float, num_workers: int, weight: int) -> float:
        """Counts `weight` requests. Returns how many times cheaper a copy of `prefix` now is.

        That is at most its share of the traffic over the share of a pool that it would take. So
        documents that just fit the fleet's pools are not copied, however often each is asked for.
        """
        step = weight / (_HALF_LIFE * num_workers)
        self._half_lives += step
        self._total = weight + self._total * 0.5**step
        if not len(prefix):
            return 1.0
        key = int(prefix[-1, 0])
        count, date = self._counts.pop(key, (0.0, 0.0))
        count = weight + count * 0.5 ** (self._half_lives - date)
        self._counts[key] = count, self._half_lives
        if len(self._counts) > MAX_PREFIXES:
            self._counts.popitem(last=False)
        return max(1.0, min(count * count, count / max(1.0, self._total) / share_of_pool))
