"""LoRA adapters as a backend lists them. A name may come to mean another; a digest never does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class AdapterInfo:
    name: str
    digest: str  # of its content


class AdapterShelf(Protocol):
    """Call it on the backend's event loop."""

    @property
    def max_rank(self) -> int:
        """0 where LoRA is off."""

    @property
    def listed(self) -> Mapping[str, AdapterInfo]:
        """By name. It is replaced, and never changed in place."""

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        """Returns once every worker has it. Raises `ModelError` if it does not fit the model."""

    async def remove(self, name: str) -> None:
        """Requests that have begun with it finish with it."""


def lora_is_off(field: str) -> InvalidRequestError:
    return InvalidRequestError(field, "needs --enable-lora, or enable_lora=True.")


class EmptyShelf:
    """Where LoRA is off."""

    def __init__(self) -> None:
        self.max_rank = 0
        self.listed: Mapping[str, AdapterInfo] = {}

    async def add(self, info: AdapterInfo, packed: bytes, replaces: bool) -> None:
        raise lora_is_off("lora_name")

    async def remove(self, name: str) -> None:
        raise lora_is_off("lora_name")
