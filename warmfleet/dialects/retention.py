"""Reads what a body asks of the prefix cache. What is not understood asks for nothing."""

import re
import secrets
from collections.abc import Iterator

from warmfleet.api.limits import MAX_CHAT_ITEMS, MAX_RETENTION_S
from warmfleet.api.results import Usage
from warmfleet.dialects.json_body import Json

OPENAI_TTL = "30m"  # of `prompt_cache_options` that state none

_ANTHROPIC_TTL = "5m"  # of a `cache_control` that states none
_DURATION = re.compile(r"([0-9]+)([smh])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600}
_MAX_DIGITS = 9
_MAX_NESTING = 4  # a message, a tool's result, a search result, and its text
# The lists whose items may carry a cache mark.
_BODY_LISTS = ("system", "tools", "messages", "input")
_INNER_LISTS = ("content", "output")


def cache_parameters(body: Json) -> Json:
    """Returns the sampling parameters that stand for the caching fields of any dialect's body.

    The prompt is kept for the longest time that any of those fields states.
    """
    options = body.get("prompt_cache_options")
    if not isinstance(options, dict):
        options = {}
    default_ttl = options.get("ttl") or OPENAI_TTL
    durations = list(_marked_durations(body, default_ttl))
    is_explicit = options.get("mode") == "explicit"

    parameters: Json = {}
    if is_explicit and not durations and body.get("previous_response_id") is None:
        # In OpenAI's explicit mode, a prompt with no breakpoint does not use the cache at all.
        parameters["cache_salt"] = secrets.token_hex(16)
    if options and not is_explicit:
        durations.append(default_ttl)
    durations.append(body.get("prompt_cache_retention"))
    seconds = [each for each in map(_seconds, durations) if each is not None]
    if seconds and body.get("cache_retention_s") is None:
        parameters["cache_retention_s"] = max(seconds)
    return parameters


def granted(*usages: Usage) -> Json:
    """Returns the reply's field for how long its prompt is kept, if its body asked."""
    seconds = [usage.cache_retention_s for usage in usages if usage.cache_retention_s is not None]
    return {"cache_retention_s": min(seconds)} if seconds else {}


def _seconds(duration: object) -> int | None:
    """Reads a duration such as `5m`, and returns None for anything else."""
    found = _DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if found is None:
        return None
    # Python refuses to convert thousands of digits, and the first few already pass the limit.
    count = int(found[1].lstrip("0")[:_MAX_DIGITS] or 0)
    return min(count * _UNIT_S[found[2]], MAX_RETENTION_S)


def _may_have_mark(item: Json) -> bool:
    if "cache_control" in item or "prompt_cache_breakpoint" in item:
        return True
    return isinstance(item.get("content"), list) or "output" in item


def _marked_durations(item: Json, default_ttl: object, depth: int = 0) -> Iterator[object]:
    """Yields the time of each cache mark on `item`, and on the messages, tools and parts in it."""
    anthropic_mark = item.get("cache_control")
    if isinstance(anthropic_mark, dict):
        yield anthropic_mark.get("ttl") or _ANTHROPIC_TTL
    openai_mark = item.get("prompt_cache_breakpoint")
    if isinstance(openai_mark, dict):
        yield openai_mark.get("ttl") or default_ttl
    if depth == _MAX_NESTING:
        return
    for name in _INNER_LISTS if depth else _BODY_LISTS:
        children = item.get(name)
        if not isinstance(children, list):
            continue
        for child in children[:MAX_CHAT_ITEMS]:
            # Most messages have only text, and a long chat has hundreds of them.
            if isinstance(child, dict) and _may_have_mark(child):
                yield from _marked_durations(child, default_ttl, depth + 1)
