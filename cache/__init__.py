"""One worker's KV cache bookkeeping: hashes, the block pool, eviction and the host tier.

Start with `pool.py`. Its methods call the compiled loops of `ops.py`, which work on one buffer
(`layout.py`) through `table.py`, `queues.py`, `history.py` and `eviction.py`.
"""
