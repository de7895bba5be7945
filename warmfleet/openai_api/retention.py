"""For how long a body asks to have its prompt kept. What is not understood asks for nothing."""

import re
from collections.abc import Iterator

from warmfleet.frontend.deltas import Usage
from warmfleet.frontend.limits import MAX_CHAT_ITEMS
from warmfleet.openai_api.codec import Json

_DURATION = re.compile(r"([0-9]{1,9})([smh])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600}
_MARK_TTL = "5m"  # of a `cache_control` that states none


def asked_retention_s(body: Json) -> int | None:
    """The longest of `prompt_cache_retention` and of each `cache_control`."""
    durations = [body.get("prompt_cache_retention")]
    durations += [mark.get("ttl") or _MARK_TTL for mark in _marks(body)]
    found = (_DURATION.fullmatch(each) for each in durations if isinstance(each, str))
    return max((int(each[1]) * _UNIT_S[each[2]] for each in found if each), default=None)


def granted(*usages: Usage) -> Json:
    """For a reply, if its body asked."""
    seconds = [usage.cache_retention_s for usage in usages if usage.cache_retention_s is not None]
    return {"cache_retention_s": min(seconds)} if seconds else {}


def _marks(body: Json) -> Iterator[Json]:
    messages = _objects(body.get("messages"))
    parts = [part for each in messages for part in _objects(each.get("content"))]
    for item in (
        body,
        *_objects(body.get("system")),
        *_objects(body.get("tools")),
        *messages,
        *parts,
    ):
        if isinstance(mark := item.get("cache_control"), dict):
            yield mark


def _objects(items: object) -> list[Json]:
    listed = items[:MAX_CHAT_ITEMS] if isinstance(items, list) else []
    return [item for item in listed if isinstance(item, dict)]
