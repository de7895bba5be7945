"""Bounds what each tenant holds of a gateway: calls, bytes of requests, and bytes of replies."""

from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

from warmfleet.api import limits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import InvalidRequestError, OverloadedError
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.generation import Logprobs

# Reckons what a reply costs a gateway, in bytes. The memory that it takes is a few times that.

TOKEN_BYTES = 16
TEXT_BYTES = 4  # for each byte of text
_LOGPROB_BYTES = 64


def prompt_size(prepared: Prepared) -> int:
    """What is known before the request runs."""
    per_token = TOKEN_BYTES
    if (num_alternatives := prepared.sampling.prompt_logprobs) is not None:
        per_token += _position_size(num_alternatives)
    echoes = prepared.n * TEXT_BYTES * len(prepared.text.echo.encode())
    return prompt_copies(prepared) * len(prepared.tokens) * per_token + echoes


def prompt_copies(prepared: Prepared) -> int:
    return prepared.n if prepared.request.repeats_prompt else 1


def position_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    """Of an output token, whose values come in arrays of their own."""
    return _position_size(logprobs.top_ids.size + 1) + alternatives_size(tokenizer, logprobs)


def alternatives_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    spelled = map(tokenizer.token_bytes, logprobs.top_ids.ravel().tolist())
    return TEXT_BYTES * sum(map(len, spelled))


def _position_size(num_alternatives: int) -> int:
    return _LOGPROB_BYTES * (num_alternatives + 2)  # with the token itself, and what holds them


# Bounds what each tenant holds of a gateway: calls, bytes of requests, and bytes of replies.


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
