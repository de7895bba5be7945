"""Finds a stored response among the stores of a gateway's fleets, since its id names no model."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from warmfleet.controller.store.link import StoreLink
from warmfleet.core.errors import UnavailableError
from warmfleet.gateway.catalog import Catalog

_T = TypeVar("_T")


async def ask_stores(catalog: Catalog, ask: Callable[[StoreLink], Awaitable[_T]]) -> _T | None:
    """Asks every store at once, and returns the first answer that is true, or else None.

    A store that does not answer delays only what no other has. Then the response may be in it, so
    this raises its `UnavailableError`.
    """
    stores = [fleet.store for fleet in catalog.fleets if fleet.store is not None]
    if len(stores) == 1:
        return await ask(stores[0]) or None
    calls = [asyncio.ensure_future(ask(store)) for store in stores]
    failure = None
    try:
        for call in asyncio.as_completed(calls):
            try:
                if answer := await call:
                    return answer
            except UnavailableError as error:
                failure = error
    finally:
        for each in calls:
            each.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    if failure is not None:
        raise failure
    return None
