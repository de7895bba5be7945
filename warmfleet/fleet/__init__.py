"""Starts or joins a fleet, and routes requests to its workers. Ray is imported only when needed."""

from warmfleet.fleet.backends import open_backend

__all__ = ["open_backend"]
