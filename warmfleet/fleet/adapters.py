"""A fleet's adapters, as one gateway or one caller sees them. The supervisor keeps them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from warmfleet.core.tasks import wait_until
from warmfleet.messages.adapters import AdapterInfo

_HEARING_S = 5.0


class FleetShelf:
    """An `AdapterShelf`."""

    def __init__(self, supervisor: Any, max_rank: int, call: Callable[..., Awaitable[Any]]) -> None:
        self.max_rank = max_rank
        self.listed: Mapping[str, AdapterInfo] = {}
        self._supervisor, self._call = supervisor, call

    def hear(self, adapters: tuple[AdapterInfo, ...]) -> None:
        self.listed = {each.name: each for each in adapters}

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        await self._call(self._supervisor.add_adapter, info, packed, replaces, timeout_s=None)
        await wait_until(lambda: self.listed.get(info.name) == info, _HEARING_S)

    async def remove(self, name: str) -> None:
        await self._call(self._supervisor.remove_adapter, name, timeout_s=None)
        await wait_until(lambda: name not in self.listed, _HEARING_S)
