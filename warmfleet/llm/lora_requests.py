"""Serves `lora_request`: loads an adapter when a call names it, and unloads it to make room."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from warmfleet.core.errors import InvalidRequestError, ModelError, NoRoomError
from warmfleet.frontend.served_models import read_packed
from warmfleet.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from warmfleet.wire.lora import AdapterInfo, AdapterRegistry, lora_is_off


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """Names an adapter in PEFT's format, in a folder or on the hub.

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


def lora_request_of_each(given: object, num_prompts: int) -> list[LoRARequest | None]:
    """Returns each prompt's adapter, from a `lora_request` that is one for all or a list."""
    items = list(given) if isinstance(given, list | tuple) else [given] * num_prompts
    if len(items) != num_prompts:
        problem = f"has {len(items)} items for {num_prompts} prompts."
        raise InvalidRequestError("lora_request", problem)
    return [None if item is None else _as_lora_request(item) for item in items]


def _as_lora_request(item: object) -> LoRARequest:
    """Copies the fields that matter by name, so that vLLM's own class is taken too."""
    name = getattr(item, "lora_name", None)
    path = getattr(item, "lora_path", None)
    if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
        raise InvalidRequestError("lora_request", "must be a LoRARequest, or a list of them.")
    load_inplace = bool(getattr(item, "load_inplace", False))
    return LoRARequest(name, lora_path=path, load_inplace=load_inplace)


@dataclass(frozen=True, slots=True)
class _LoadedSource:
    """Remembers what a folder or a hub name held when it was last read."""

    file_stamps: object
    digest: str


class AdapterCache:
    """Loads adapters on demand, each with its digest as its name.

    When there is no room, it unloads the least recently used one that no call is using.
    """

    def __init__(self, registry: AdapterRegistry) -> None:
        self._registry = registry
        self._sources: dict[str, _LoadedSource] = {}
        self._num_users: Counter[str] = Counter()  # by digest, the least recently used first
        self._loading = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def using(self, requests: Sequence[LoRARequest | None]) -> AsyncIterator[list[str]]:
        """Yields the `model` for each request, and keeps those adapters loaded during the block."""
        names: dict[LoRARequest | None, str] = {None: ""}
        with contextlib.ExitStack() as stack:
            for request in filter(None, dict.fromkeys(requests)):
                async with self._loading:
                    name = await self._ensure_loaded(request)
                    names[request] = name
                    if request.lora_path:  # One of `lora_modules` is never unloaded.
                        # Popping moves it to the end, as the most recently used.
                        self._num_users[name] = self._num_users.pop(name, 0) + 1
                        stack.callback(self._num_users.subtract, [name])
            yield [names[request] for request in requests]

    async def _ensure_loaded(self, request: LoRARequest) -> str:
        """Loads the adapter unless it is loaded and unchanged, and returns its name."""
        registry = self._registry
        if not registry.max_rank:
            raise lora_is_off("lora_request")
        source = os.fspath(request.lora_path)
        if not source:
            if request.lora_name not in registry.listed:
                raise InvalidRequestError("lora_request", "has no lora_path.")
            return request.lora_name
        stamps = _file_stamps(source)
        known = None if request.load_inplace else self._sources.get(source)
        if known is not None and known.file_stamps == stamps and known.digest in registry.listed:
            return known.digest
        try:
            digest = await self._load(source)
        except ModelError as error:
            raise InvalidRequestError("lora_request", str(error)) from None
        self._sources[source] = _LoadedSource(stamps, digest)
        return digest

    async def _load(self, source: str) -> str:
        """Reads an adapter and loads it, unloading others until it fits. Returns its digest."""
        digest, packed = await asyncio.to_thread(read_packed, source, self._registry.max_rank)
        while digest not in self._registry.listed:
            try:
                await self._registry.add(AdapterInfo(digest, digest), packed, True)
            except ModelError as error:
                raise ModelError(f"{source}: {error}") from None
            except NoRoomError as error:
                if not await self._unload_one():
                    raise InvalidRequestError("lora_request", error.problem) from None
        return digest

    async def _unload_one(self) -> bool:
        """Unloads the least recently used idle adapter, and returns whether there was one."""
        idle = next((digest for digest, count in self._num_users.items() if count == 0), None)
        if idle is None:
            return False
        del self._num_users[idle]
        self._sources = {
            source: known for source, known in self._sources.items() if known.digest != idle
        }
        await self._registry.remove(idle)
        return True


def _file_stamps(source: str) -> object:
    """Returns a value that changes when the adapter's files do. It is empty for a hub name."""
    with contextlib.suppress(OSError, ValueError):
        folder = os.path.expanduser(source)
        stats = [os.stat(os.path.join(folder, name)) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
    return []
