"""Bounds what each tenant holds of a gateway: calls, bytes of requests, and bytes of replies."""

from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

from warmfleet.core.errors import InvalidRequestError, OverloadedError
from warmfleet.frontend import limits


@dataclass
class _Held:
    num_calls: int = 0
    num_bytes: int = 0


class Account:
    """What one call holds, until the end of its `with` block."""

    def __init__(self, tenant: str, held: _Held) -> None:
        if held.num_calls >= limits.MAX_TENANT_CALLS:
            raise OverloadedError(f"This tenant has {held.num_calls} calls open, the limit.")
        held.num_calls += 1
        self.tenant = tenant
        self.reply_bytes = 0
        self._held = held
        self._num_bytes = 0
        self._num_charged = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.num_calls -= 1
        self._held.num_bytes -= self._num_charged

    def hold(self, num_bytes: int) -> None:
        """A negative number gives back. A small call is free, so large ones cannot shut it out."""
        held = self._num_bytes + num_bytes
        if held > limits.SMALL_BYTES or self._num_charged:  # This runs for every token.
            charged = max(held - limits.SMALL_BYTES, 0)
            total = self._held.num_bytes + charged - self._num_charged
            if total > (limit := limits.MAX_TENANT_BYTES):
                raise OverloadedError(f"This tenant's calls would hold more than {limit} bytes.")
            self._held.num_bytes, self._num_charged = total, charged
        self._num_bytes = held

    def hold_reply(self, field: str, num_bytes: int) -> None:
        if self.reply_bytes + num_bytes > limits.MAX_REPLY_BYTES:
            raise InvalidRequestError(
                field,
                f"the reply would pass the limit of {limits.MAX_REPLY_BYTES} bytes; "
                "ask for fewer prompts, choices, tokens or log-probabilities.",
            )
        self.hold(num_bytes)
        self.reply_bytes += num_bytes


class Budget:
    def __init__(self) -> None:
        self._held: WeakValueDictionary[str, _Held] = WeakValueDictionary()

    def open(self, tenant: str) -> Account:
        return Account(tenant, self._held.setdefault(tenant, _Held()))
