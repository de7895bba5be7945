"""Holds what every layer shares: options, errors, limits and small utilities."""
