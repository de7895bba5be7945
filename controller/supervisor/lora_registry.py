"""The fleet's adapters. One is listed only while the desired state has its name and content."""

import asyncio
import contextlib
import heapq
from collections.abc import Mapping
from dataclasses import replace

from warmfleet.controller.supervisor.desired import DesiredState
from warmfleet.core.errors import UnavailableError, UnknownModelError
from warmfleet.core.options import EngineOptions, split_module
from warmfleet.models.lora import unpack_adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.wire.lora import AdapterInfo
from warmfleet.workers.engine.lora_keeper import AdapterHolder, AdapterKeeper


class FleetAdapters:
    """Loads and unloads adapters one at a time, on the workers and in the desired state.

    After a restart the adapters are listed at once, so a request for one waits for a worker like
    any other. Their `AdapterKeeper` comes later, when a worker has said what fits the model.
    """

    def __init__(
        self, desired: DesiredState, options: EngineOptions, contents: Mapping[str, bytes]
    ) -> None:
        """`contents` has what the adapters of the desired state hold, by digest."""
        self.listed: Mapping[str, AdapterInfo] = {
            each.name: each for each in desired.record.adapters
        }
        self._desired = desired
        self._memory_gb = options.lora_memory_gb
        self._module_names = {split_module(module)[0] for module in options.lora_modules}
        self._contents = dict(contents)
        self._keeper: AdapterKeeper | None = None
        self._changing = asyncio.Lock()

    async def join(self, holder: AdapterHolder, room: AdapterRoom) -> None:
        """Gives every adapter to a worker that takes no requests yet."""
        async with self._changing:
            if self._keeper is None:
                keeper = AdapterKeeper(self._enlarge_room(room), self._memory_gb)
                for info in self.listed.values():
                    await keeper.add(info, self._contents[info.digest], replaces=False)
                self._keeper = keeper
        await self._keeper.join(holder)

    def leave(self, holder: AdapterHolder) -> None:
        """Forgets a worker that has stopped."""
        if self._keeper is not None:
            self._keeper.leave(holder)

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Gives an adapter to every worker, stores it, and only then lists it."""
        async with self._changing:
            keeper = self._keeper
            if keeper is None:
                raise UnavailableError("No worker is up to load the adapter.")
            before = self.listed.get(info.name)
            await keeper.add(info, packed, replaces)
            try:
                await self._desired.write_adapter_content(info.digest, packed)
                await self._store_names({**self.listed, info.name: info})
            except UnavailableError:
                # It could not be stored, so the workers go back to what the desired state has.
                if before is None:
                    await keeper.remove(info.name)
                else:
                    await keeper.add(before, self._contents[before.digest], replaces=True)
                raise
            self._contents.setdefault(info.digest, packed)
            await self._drop_unnamed()

    async def remove(self, name: str) -> None:
        """Takes an adapter's name away. Requests that have begun with it finish with it."""
        async with self._changing:
            if name not in self.listed:
                raise UnknownModelError("lora_name", f"no adapter {name[:200]!r} is loaded.")
            await self._store_names({key: each for key, each in self.listed.items() if key != name})
            if self._keeper is not None:
                await self._keeper.remove(name)
            await self._drop_unnamed()

    async def sweep(self) -> None:
        """Frees the content of adapters that have no name, and that no request uses any more."""
        async with self._changing:
            await self._drop_unnamed()
        if self._keeper is not None:
            await self._keeper.sweep()

    def _enlarge_room(self, room: AdapterRoom) -> AdapterRoom:
        """Makes the room large enough for the adapters that an earlier supervisor has accepted.

        A worker's spare memory differs a little from one start to the next, and refusing them now
        would keep every worker from starting.
        """
        sizes = [room.saved_bytes(unpack_adapter(each)) for each in self._contents.values()]
        needed = sum(heapq.nlargest(room.num_slots, sizes))
        return replace(room, spare_bytes=max(room.spare_bytes, needed))

    async def _store_names(self, listed: Mapping[str, AdapterInfo]) -> None:
        """Writes the names to the desired state, and then lists them."""
        record = self._desired.record
        added_modules = record.added_modules | (self._module_names & listed.keys())
        await self._desired.write(adapters=tuple(listed.values()), added_modules=added_modules)
        self.listed = listed

    async def _drop_unnamed(self) -> None:
        """Frees the content that has no name, here and in the archive."""
        self._contents = {each.digest: self._contents[each.digest] for each in self.listed.values()}
        with contextlib.suppress(UnavailableError):  # The change stands; a sweep tries again.
            await self._desired.delete_unnamed_adapters()
