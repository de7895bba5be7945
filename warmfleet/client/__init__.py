"""Clients for a running fleet. They load neither torch nor Ray."""

from warmfleet.client.asynchronous import AsyncClient
from warmfleet.client.synchronous import Client

__all__ = ["AsyncClient", "Client"]
