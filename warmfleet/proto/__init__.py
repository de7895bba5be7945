"""Stubs generated from `proto/` by `make proto`."""
