"""Runners execute a step plan on a device. The scheduler sees only `plan` and `base`."""
