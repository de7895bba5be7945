"""One worker's KV cache bookkeeping: hashes, the block pool, eviction, the host tier."""
