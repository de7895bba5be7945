"""Keeps the garbage collector's pauses short and few in a process that serves."""

import gc
import threading

# New objects between two collections. With Python's 700, one long chat sets off a dozen, and a few
# thousand waiting requests set off full ones, which go through every object of every library.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def settle_heap() -> None:
    """Exempts all live objects from later collections. Call it once start-up is over.

    A full collection would otherwise hold all requests up for 0.2 s.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


class _FewerCollections:
    """Collects less often while any thread is inside, for a process that is the user's own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_inside = 0
        self._users_threshold = 0

    def __enter__(self) -> None:
        with self._lock:
            self._num_inside += 1
            if self._num_inside == 1:
                self._users_threshold = gc.get_threshold()[0]
                # A threshold of 0 turns collections off, and they then stay off.
                if 0 < self._users_threshold < _OBJECTS_BETWEEN_COLLECTIONS:
                    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._num_inside -= 1
            if not self._num_inside:
                gc.set_threshold(self._users_threshold)


fewer_collections = _FewerCollections()
