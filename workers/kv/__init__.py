"""KV blocks outside a step: host memory, leases to peers, and transfers."""
