"""Keeps the names that a request may give as its `model`, and loads LoRA adapters under theirs."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence

from warmfleet.core.errors import ConfigError, InvalidRequestError, ModelError, UnknownModelError
from warmfleet.core.options import ADAPTER_NAME_RULE, EngineOptions, is_adapter_name, split_module
from warmfleet.models.lora import pack_adapter, read_adapter
from warmfleet.wire.lora import AdapterInfo, AdapterRegistry, lora_is_off


class ServedModels(Collection[str]):
    """Lists the model's own names, and then those of its LoRA adapters."""

    def __init__(self, own_names: Sequence[str], registry: AdapterRegistry) -> None:
        self.own_names = list(dict.fromkeys(own_names))
        self._registry = registry
        clashes = registry.listed.keys() & self.own_names
        if clashes:
            name = min(clashes)
            raise ConfigError(f"An adapter has the name {name!r}, which is the model's own.")

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        return self._registry.listed

    def __contains__(self, name: object) -> bool:
        return name in self.own_names or name in self.adapters

    def __iter__(self) -> Iterator[str]:
        yield from self.own_names
        yield from self.adapters

    def __len__(self) -> int:
        return len(self.own_names) + len(self.adapters)

    def digest_of(self, name: str) -> str:
        """Returns an adapter's digest, or "" for the model itself. Any thread may call it."""
        if not name or name in self.own_names:
            return ""
        adapter = self.adapters.get(name)
        if adapter is None:
            raise not_served(name, self.own_names[0])
        return adapter.digest

    async def load(self, name: str, source: str, replaces: bool) -> AdapterInfo:
        """Reads an adapter's files, once and in this process, and gives it to every worker."""
        if not self._registry.max_rank:
            raise lora_is_off("lora_name")
        if not is_adapter_name(name):
            raise InvalidRequestError("lora_name", f"{ADAPTER_NAME_RULE}.")
        if name in self.own_names:
            raise InvalidRequestError("lora_name", f"{name!r} is the model's own name.")
        try:
            digest, packed = await asyncio.to_thread(read_packed, source, self._registry.max_rank)
            info = AdapterInfo(name, digest)
            await self._registry.add(info, packed, replaces)
        except ModelError as error:
            raise InvalidRequestError("lora_path", str(error)) from None
        return info

    async def unload(self, name: str) -> None:
        """Removes an adapter. Requests that have begun with it finish with it."""
        await self._registry.remove(name)


def not_served(name: str, model: str) -> UnknownModelError:
    """Returns the error for a request that names an unknown model."""
    problem = f"{name[:200]!r} is not served; the model is {model!r} (see --served-model-name)."
    return UnknownModelError("model", problem)


def read_packed(source: str, max_rank: int) -> tuple[str, bytes]:
    """Reads an adapter, and returns its digest and its content as it is sent to workers."""
    adapter = read_adapter(source, max_rank)
    return adapter.digest, pack_adapter(adapter)


def read_modules(options: EngineOptions) -> list[tuple[AdapterInfo, bytes]]:
    """Reads the adapters of `--lora-modules`.

    Call it before the model loads, so that most faults show early.
    """
    if options.lora_modules and not options.enable_lora:
        raise ConfigError("Option lora_modules needs enable_lora.")
    modules = []
    for name, source in map(split_module, options.lora_modules):
        digest, packed = read_packed(source, options.max_lora_rank)
        modules.append((AdapterInfo(name, digest), packed))
    return modules


async def add_modules(registry: AdapterRegistry, modules: list[tuple[AdapterInfo, bytes]]) -> None:
    """Registers what `read_modules` gave, and empties the list so that no copy stays in memory."""
    while modules:
        info, packed = modules.pop(0)
        try:
            await registry.add(info, packed, False)
        except (ModelError, InvalidRequestError) as error:
            problem = error.problem if isinstance(error, InvalidRequestError) else error
            raise ModelError(f"--lora-modules {info.name}: {problem}") from None
