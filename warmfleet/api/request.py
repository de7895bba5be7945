"""A request as any interface hands it over."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from warmfleet.api.params import SamplingParams
from warmfleet.core.arrays import Tokens
from warmfleet.wire.generation import Priority


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation in OpenAI's shape, as parsed from JSON. Rendering it checks it."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # leaves the last message open; no generation prompt
    template_kwargs: Mapping[str, Any] | None = None
    template: str | None = None  # Jinja source. Never take it from the network.
    # As OpenAI's. With None, tools may have any shape; calls are read, and nothing is enforced.
    tool_choice: str | Mapping[str, Any] | None = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    # True: reasoning is given apart, and a constraint binds after it. False: it is part of the
    # text. None: it is given apart, but a constraint binds at once, so that the whole text fits.
    # An effort, a thinking budget or `Preparer.always_splits_reasoning` makes it True.
    split_reasoning: bool | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    echo: bool = False  # an answer starts with the last message, if that is of the same role


Prompt: TypeAlias = str | Sequence[int] | Tokens | Chat


SHARED_TENANT = "shared"  # of every `--shared-api-key`


def new_request_id() -> str:
    return secrets.token_hex(12)


def tenant_label(tenant: str) -> str:
    """For logs. The whole name is a digest of the tenant's key."""
    return tenant[:8]


@dataclass(frozen=True, slots=True)
class Request:
    """Values may come straight from a user: their types are checked along with their ranges."""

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
