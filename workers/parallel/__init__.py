"""The ranks of a tensor-parallel worker, and their collectives."""
