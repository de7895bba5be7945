"""Keeps the garbage collector's pauses short in a process that serves."""

import gc


def settle_heap() -> None:
    """Exempts all live objects from later collections. Call it once start-up is over.

    A full collection would otherwise go through every object of every library again, and hold all
    requests up for 0.2 s.
    """
    gc.collect()
    gc.freeze()
