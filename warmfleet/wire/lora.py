"""LoRA adapters as a backend lists them. A name may come to mean another; a digest never does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    """Names a LoRA adapter that is loaded."""

    name: str
    digest: str  # of its content


class AdapterRegistry(Protocol):
    """Keeps a backend's LoRA adapters by name. Call it on the backend's event loop."""

    @property
    def max_rank(self) -> int:
        """Returns the highest rank that an adapter may have, or 0 if LoRA is off."""

    @property
    def listed(self) -> Mapping[str, AdapterInfo]:
        """Returns the adapters by name. The mapping is replaced, and never changed in place."""

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Gives an adapter to every worker. Raises `ModelError` if it does not fit the model."""

    async def remove(self, name: str) -> None:
        """Removes an adapter. Requests that have begun with it finish with it."""


def lora_is_off(field: str) -> InvalidRequestError:
    """Returns the error for a call that needs LoRA, where that is off."""
    return InvalidRequestError(field, "needs --enable-lora, or enable_lora=True.")


class NoAdapters:
    """Stands in for the registry where LoRA is off, and refuses every change."""

    def __init__(self) -> None:
        self.max_rank = 0
        self.listed: Mapping[str, AdapterInfo] = {}

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        raise lora_is_off("lora_name")

    async def remove(self, name: str) -> None:
        raise lora_is_off("lora_name")
