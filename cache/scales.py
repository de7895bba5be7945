"""The sizes of the capacity curve, for readers who should not load the pool's compiled code."""

SCALES = (0.5, 1, 2, 4, 8)  # times the fleet's cache
