"""`lora_request`: adapters that are loaded when a call names them."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from warmfleet.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from warmfleet.core.errors import InvalidRequestError, ModelError, NoRoomError
from warmfleet.frontend.adapters import read_packed
from warmfleet.messages.adapters import AdapterInfo, AdapterShelf, lora_is_off


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter in PEFT's format, in a folder or on the hub.

    Its content says which adapter it is, and not its name or number. A folder is read again when
    its files have changed; the hub is asked again with `load_inplace`. With no path, the name is
    one of `lora_modules`.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False


LoRAArgument: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


def one_each(given: object, count: int) -> list[LoRARequest | None]:
    """Takes vLLM's own class too."""
    items = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(items) != count:
        raise InvalidRequestError("lora_request", f"has {len(items)} items for {count} prompts.")
    return [None if item is None else _checked(item) for item in items]


def _checked(item: object) -> LoRARequest:
    name, path = getattr(item, "lora_name", None), getattr(item, "lora_path", None)
    if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
        raise InvalidRequestError("lora_request", "must be a LoRARequest, or a list of them.")
    return LoRARequest(name, 1, path, None, bool(getattr(item, "load_inplace", False)))


class AdapterCache:
    """Lists each under its digest. When there is no room, the longest unused makes way."""

    def __init__(self, shelf: AdapterShelf) -> None:
        self._shelf = shelf
        self._known: dict[str, tuple[object, str]] = {}  # by source: its files' stamps, its digest
        self._num_users: Counter[str] = Counter()  # by digest, the longest unused first
        self._loading = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def using(self, requests: Sequence[LoRARequest | None]) -> AsyncIterator[list[str]]:
        """The `model` of each, which stays listed during the block."""
        names: dict[LoRARequest | None, str] = {None: ""}
        with contextlib.ExitStack() as stack:
            for request in filter(None, dict.fromkeys(requests)):
                async with self._loading:
                    name = names[request] = await self._name_of(request)
                    if request.lora_path:
                        self._num_users[name] = self._num_users.pop(name, 0) + 1
                        stack.callback(self._num_users.subtract, [name])
            yield [names[request] for request in requests]

    async def _name_of(self, request: LoRARequest) -> str:
        if not self._shelf.max_rank:
            raise lora_is_off("lora_request")
        if not (source := os.fspath(request.lora_path)):
            if request.lora_name not in self._shelf.listed:
                raise InvalidRequestError("lora_request", "has no lora_path.")
            return request.lora_name
        stamps = _stamps(source)
        known_stamps, digest = self._known.get(source, (None, ""))
        if request.load_inplace or known_stamps != stamps or digest not in self._shelf.listed:
            try:
                digest = await self._load(source)
            except ModelError as error:
                raise InvalidRequestError("lora_request", str(error)) from None
            self._known[source] = stamps, digest
        return digest

    async def _load(self, source: str) -> str:
        digest, packed = await asyncio.to_thread(read_packed, source, self._shelf.max_rank)
        while digest not in self._shelf.listed:
            try:
                await self._shelf.add(AdapterInfo(digest, digest), packed, True)
            except ModelError as error:
                raise ModelError(f"{source}: {error}") from None
            except NoRoomError as error:
                idle = next((name for name, n in self._num_users.items() if not n), None)
                if idle is None:
                    raise InvalidRequestError("lora_request", error.problem) from None
                del self._num_users[idle]
                self._known = {k: v for k, v in self._known.items() if v[1] != idle}
                await self._shelf.remove(idle)
        return digest


def _stamps(source: str) -> object:
    """Empty for a name on the hub."""
    with contextlib.suppress(OSError, ValueError):
        folder = os.path.expanduser(source)
        found = [os.stat(os.path.join(folder, name)) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
    return []
