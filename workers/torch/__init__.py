"""Runs a model in torch: the plain reference, and all that a GPU's kernels build on."""
