"""Bounds what each tenant holds of a gateway: calls, bytes of requests, and bytes of replies.

A reply's size is an estimate from its tokens and text. It takes a few times that in memory.
"""

from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

from warmfleet.api import limits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import InvalidRequestError, OverloadedError
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.generation import Logprobs

TOKEN_BYTES = 16
TEXT_BYTES = 4  # for each byte of text
_LOGPROB_BYTES = 64
_FLOAT_BYTES = 4


def prompt_size(prepared: Prepared) -> int:
    """Returns the bytes that a reply spends on its prompt, as far as is known beforehand."""
    per_token = TOKEN_BYTES
    num_alternatives = prepared.sampling.prompt_logprobs
    if num_alternatives is not None:
        per_token += _position_size(num_alternatives)
    echoes = prepared.n * TEXT_BYTES * len(prepared.echo.encode())
    pooled = _FLOAT_BYTES * prepared.pooling.dimensions if prepared.pooling else 0
    return prompt_copies(prepared) * len(prepared.tokens) * per_token + echoes + pooled


def prompt_copies(prepared: Prepared) -> int:
    """Returns how many times the reply holds the prompt's ids or scores."""
    return prepared.n if prepared.request.repeats_prompt else 1


def position_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    """Returns the bytes that one output token's log-probabilities add to a reply."""
    return _position_size(logprobs.top_ids.size + 1) + alternatives_size(tokenizer, logprobs)


def alternatives_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    """Returns the bytes that the text of the alternative tokens adds to a reply."""
    spelled = map(tokenizer.token_bytes, logprobs.top_ids.ravel().tolist())
    return TEXT_BYTES * sum(map(len, spelled))


def _position_size(num_alternatives: int) -> int:
    return _LOGPROB_BYTES * (num_alternatives + 2)  # with the token itself, and what holds them


@dataclass
class _TenantTotals:
    """Counts what all the open calls of one tenant hold."""

    num_calls: int = 0
    num_bytes: int = 0


class Account:
    """Counts what one call holds against its tenant, until the end of its `with` block."""

    def __init__(self, tenant: str, held: _TenantTotals) -> None:
        if held.num_calls >= limits.MAX_TENANT_CALLS:
            raise OverloadedError(f"This tenant has {held.num_calls} calls open, the limit.")
        held.num_calls += 1
        self.tenant = tenant
        self.reply_bytes = 0
        self._held = held
        self._num_bytes = 0
        self._num_charged = 0  # the part of `_num_bytes` that counts against the tenant

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.num_calls -= 1
        self._held.num_bytes -= self._num_charged

    def hold(self, num_bytes: int) -> None:
        """Adds bytes to the call, or raises `OverloadedError`. A negative number gives back.

        The first `SMALL_BYTES` of each call are free, so large calls cannot shut small ones out.
        """
        held = self._num_bytes + num_bytes
        # This runs for every token, so a small call does no more than this comparison.
        if held > limits.SMALL_BYTES or self._num_charged:
            charged = max(held - limits.SMALL_BYTES, 0)
            total = self._held.num_bytes + charged - self._num_charged
            limit = limits.MAX_TENANT_BYTES
            if total > limit:
                raise OverloadedError(f"This tenant's calls would hold more than {limit} bytes.")
            self._held.num_bytes = total
            self._num_charged = charged
        self._num_bytes = held

    def hold_reply(self, field: str, num_bytes: int) -> None:
        """Adds bytes to the reply. If that gets too large, the error blames `field`."""
        if self.reply_bytes + num_bytes > limits.MAX_REPLY_BYTES:
            raise InvalidRequestError(
                field,
                f"the reply would pass the limit of {limits.MAX_REPLY_BYTES} bytes; "
                "ask for fewer prompts, choices, tokens or log-probabilities.",
            )
        self.hold(num_bytes)
        self.reply_bytes += num_bytes

    def release_reply(self, num_bytes: int) -> None:
        """Gives back the bytes of a part of the reply that has been sent."""
        self.hold(-num_bytes)
        self.reply_bytes -= num_bytes


class Budget:
    """Keeps the totals of every tenant that has a call open."""

    def __init__(self) -> None:
        # An entry lives only while an account holds it.
        self._held: WeakValueDictionary[str, _TenantTotals] = WeakValueDictionary()

    def open(self, tenant: str) -> Account:
        """Returns the account of a new call, or raises `OverloadedError` if there are too many."""
        return Account(tenant, self._held.setdefault(tenant, _TenantTotals()))
