"""The ranks of a tensor-parallel worker: their links, rank 0's commands, and the collectives."""
