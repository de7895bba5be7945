"""Names adapters, and sees that every worker has their content, however late it starts."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Protocol, TypeVar

from warmfleet.core.errors import (
    InvalidRequestError,
    NoRoomError,
    UnavailableError,
    UnknownModelError,
)
from warmfleet.core.tasks import wait_until
from warmfleet.models.lora import unpack_adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.wire.lora import AdapterInfo
from warmfleet.workers.runner.memory import size_text

MAX_NAMES = 4096
# A request that has named an adapter may not have reached a worker yet, or be between two.
GRACE_S = 30.0
_LEAVING_S = 5.0  # for a worker that does not answer to be found dead

_T = TypeVar("_T")


class AdapterHolder(Protocol):
    """A worker that holds adapters. Its calls raise `UnavailableError` if it does not answer."""

    async def add_adapter(self, packed: bytes) -> None:
        """Keeps an adapter in host memory."""

    async def keep_adapters(self, digests: set[str]) -> set[str]:
        """Drops other adapters unless requests use them. Returns all that requests use."""


class AdapterKeeper:
    """Maps names to adapters, and gives each adapter's content to every worker.

    It keeps the content itself, so files may change or go once they are read. Content that has lost
    its name stays until no request has used it for `GRACE_S`, or until its memory is needed.
    """

    def __init__(
        self,
        room: AdapterRoom,
        memory_gb: float,
        holders: Iterable[AdapterHolder] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_rank = room.max_rank
        self.listed: Mapping[str, AdapterInfo] = {}
        self._room = room
        self._max_bytes = memory_gb * 2**30
        self._clock = clock
        self._contents: dict[str, bytes] = {}
        self._saved_bytes: dict[str, int] = {}  # what each content's saved tensors take when loaded
        self._used_s: dict[str, float] = {}  # when each that has no name was last in use
        self._holders = list(holders)
        self._lock = asyncio.Lock()

    async def join(self, holder: AdapterHolder) -> None:
        """Gives every adapter to a worker that takes no requests yet, and adds the worker."""
        async with self._lock:
            for packed in self._contents.values():
                await holder.add_adapter(packed)
            self._holders.append(holder)

    def leave(self, holder: AdapterHolder) -> None:
        """Forgets a worker."""
        self._holders = [each for each in self._holders if each is not holder]
        # Its requests are on their way to other workers, so every grace period starts again.
        self._used_s = dict.fromkeys(self._used_s, self._clock())

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Gives an adapter to every worker, and then lists it under its name."""
        adapter = unpack_adapter(packed)
        self._room.check(adapter)
        saved_bytes = self._room.saved_bytes(adapter)
        async with self._lock:
            if info.name in self.listed and not replaces:
                problem = f"{info.name!r} is loaded; unload it first, or set load_inplace."
                raise InvalidRequestError("lora_name", problem)
            if info.name not in self.listed and len(self.listed) == MAX_NAMES:
                raise NoRoomError("lora_name", f"at most {MAX_NAMES} adapters can be loaded.")
            if info.digest not in self._contents:
                await self._make_room(len(packed), saved_bytes)
            # Should this be cancelled or fail, a sweep takes the content back.
            self._contents[info.digest] = packed
            self._saved_bytes[info.digest] = saved_bytes
            self._list(self.listed)
            answers = await self._ask_all(lambda holder: _added(holder, packed))
            if None in answers:
                raise UnavailableError("A worker did not take the adapter; try again.")
            self._list({**self.listed, info.name: info})
            await self._sweep(GRACE_S)

    async def remove(self, name: str) -> None:
        """Takes a name off the list. Requests that have named it go on."""
        if name not in self.listed:
            raise UnknownModelError("lora_name", f"no adapter {name[:200]!r} is loaded.")
        self._list({key: each for key, each in self.listed.items() if key != name})

    async def sweep(self) -> None:
        """Frees what is no longer needed, as `add` does too."""
        async with self._lock:
            await self._sweep(GRACE_S)

    def _list(self, listed: Mapping[str, AdapterInfo]) -> None:
        """Replaces the list of names, and starts the grace period of content that has none."""
        self.listed = listed
        nameless = self._contents.keys() - {each.digest for each in listed.values()}
        self._used_s = {digest: self._used_s.get(digest, self._clock()) for digest in nameless}

    async def _make_room(self, num_bytes: int, saved_bytes: int) -> None:
        if self._shortage(num_bytes, saved_bytes):
            await self._sweep(0)
        shortage = self._shortage(num_bytes, saved_bytes)
        if shortage:
            raise NoRoomError("lora_path", shortage)

    def _shortage(self, num_bytes: int, saved_bytes: int) -> str | None:
        """Says which memory would run out with one more adapter of these sizes, if any would."""
        total = num_bytes + sum(map(len, self._contents.values()))
        if total > self._max_bytes:
            return (
                f"adapters would take {total / 2**30:.3g} GiB, but --lora-memory-gb is "
                f"{self._max_bytes / 2**30:.3g}; unload one."
            )
        # Requests choose which adapters have LoRA slots, so the largest ones must fit together.
        largest_first = sorted([saved_bytes, *self._saved_bytes.values()], reverse=True)
        in_slots = sum(largest_first[: self._room.num_slots])
        if in_slots > self._room.spare_bytes:
            return (
                f"the tensors that adapters save whole (modules_to_save) would take "
                f"{size_text(in_slots)}, but a worker has {size_text(self._room.spare_bytes)} "
                "beside its pool; unload one, or lower --gpu-memory-utilization (on a CPU, "
                "--num-blocks)."
            )
        return None

    async def _sweep(self, grace_s: float) -> None:
        """Drops the nameless content that no request has used for `grace_s`."""
        if not self._used_s:
            return
        nameless = dict(self._used_s)
        answers = await self._ask_all(lambda holder: holder.keep_adapters(set(self._contents)))
        now_s = self._clock()
        # A worker that has not answered may be using any of them.
        is_known = bool(answers) and None not in answers
        for digest in nameless:
            if not is_known or any(digest in (used or ()) for used in answers):
                self._used_s[digest] = now_s
            elif now_s - self._used_s[digest] >= grace_s:
                del self._used_s[digest], self._contents[digest], self._saved_bytes[digest]
        if nameless.keys() - self._contents.keys():
            await self._ask_all(lambda holder: holder.keep_adapters(set(self._contents)))

    async def _ask_all(self, ask: Callable[[AdapterHolder], Awaitable[_T]]) -> list[_T | None]:
        """Asks every worker. None stands for one that is still there, and has not answered."""

        async def attempt(holder: AdapterHolder) -> _T | None:
            with contextlib.suppress(UnavailableError):
                return await ask(holder)
            return None

        holders = list(self._holders)
        answers = await asyncio.gather(*map(attempt, holders))
        silent = {holder for holder, each in zip(holders, answers, strict=True) if each is None}
        await wait_until(lambda: silent.isdisjoint(self._holders), _LEAVING_S)
        return [a for a, holder in zip(answers, holders, strict=True) if holder in self._holders]


async def _added(holder: AdapterHolder, packed: bytes) -> bool:
    await holder.add_adapter(packed)
    return True
