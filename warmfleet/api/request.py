"""The one request that every interface hands to the frontend."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from warmfleet.api.conversation import Chat
from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.core.arrays import Tokens
from warmfleet.wire.generation import Priority

__all__ = ["Chat", "PoolingTask", "Prompt", "Request", "new_request_id"]

Prompt: TypeAlias = str | Sequence[int] | Tokens | Chat


def new_request_id() -> str:
    """Makes an id for a request whose caller gave none."""
    return secrets.token_hex(12)


@dataclass(frozen=True, slots=True)
class PoolingTask:
    """Makes a request ask for its prompt's embedding, or for its score as an answer to `query`."""

    params: PoolingParams
    query: str | None = None
    field: str = "prompt"  # what a refusal calls the prompt, such as `input[3]`


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt, how to sample from it, and who asks.

    Its values may come straight from a user, so the frontend checks their types and their ranges.
    """

    prompt: Prompt
    params: SamplingParams = field(default_factory=SamplingParams)
    request_id: str = field(default_factory=new_request_id)  # for logs; need not be unique
    tenant: str = ""
    priority: Priority = Priority.ONLINE
    timeout_s: float | None = None
    add_special_tokens: bool | None = None  # None: for text, but not for a chat
    fit_max_tokens: bool = False  # lower `max_tokens` to what the context holds; do not refuse
    repeats_prompt: bool = False  # the reply gives the prompt's ids or scores with every choice
    model: str = ""  # an adapter's name; empty or one of its own for the model itself
    priority_value: int = 0  # vLLM's number. With `--scheduling-policy priority`, lower goes first.
    traceparent: str | None = None  # the caller's W3C header, which this request's spans join
    images: Sequence[object] = ()  # one for each marker in a text prompt, as `Media.source`
    pooling: PoolingTask | None = None  # in place of generating
