"""Digests of a chat's messages, tools and documents, and the first that differs in two chats."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from warmfleet.wire.advice import CacheAdvice, Cause, Kind, MissCause, PromptPart

# A part's `role` is a position here. The last stands for any other role of a message.
ROLES = ("tools", "documents", "system", "user", "assistant", "tool", "")
TOOLS, DOCUMENTS, SYSTEM, _, ASSISTANT, _, OTHER = range(len(ROLES))

PART = struct.Struct("<BQQQI?")


class Part(NamedTuple):
    """A chat's parts are listed in the order that its template shows them."""

    role: int
    value: int  # a digest of what the caller sent
    meaning: int  # the same, but equal for JSON that differs only in key order and spacing
    shown: int  # for a message, of the rendered text from the end of the one before to its own
    num_bytes: int
    has_reasoning: bool


@dataclass(frozen=True, slots=True)
class Difference:
    cause: Cause
    field: str = "prompt"  # or `messages`, `tools`, `documents`
    index: int = 0
    role: str = ""
    same_bytes: int = 0  # of the parts from here on that mean what they did
    lone_bytes: int | None = None  # for `changed`, its size if no later part is known either

    @property
    def where(self) -> str:
        return self.field if self.field == "prompt" else f"{self.field}[{self.index}]"


def first_difference(new_parts: bytes, old_parts: bytes) -> Difference | None:
    """None unless both are chats, and the new one has a part to blame."""
    new, old = (list(map(Part._make, PART.iter_unpack(data))) for data in (new_parts, old_parts))
    if not (new and old):
        return None
    ours, theirs = ([part for part in parts if part.role >= SYSTEM] for parts in (new, old))
    pairs = enumerate(zip(ours, theirs, strict=False))
    differing = (i for i, (a, b) in pairs if a.value != b.value or a.shown != b.shown)
    index = next(differing, min(len(ours), len(theirs)))

    # Tools and documents are blamed only where the rendered text begins to differ, since a template
    # may show two spellings of one alike.
    ahead_in_new = _lists_before(new, index)
    ahead_in_old = _lists_before(old, index)
    suspects = [*ahead_in_new, *ahead_in_old]
    if index < min(len(ours), len(theirs)):
        # A template that shows the tools after the system message has them first in a chat with
        # no such message. If just one chat has it, the message comes first, whatever the tools do.
        has_system_first = [
            message.role == SYSTEM and not ahead
            for message, ahead in ((ours[index], ahead_in_new), (theirs[index], ahead_in_old))
        ]
        is_system_in_one = (ours[index].role == SYSTEM) != (theirs[index].role == SYSTEM)
        if ours[index].shown == theirs[index].shown or (is_system_in_one and any(has_system_first)):
            suspects = []
        elif ours[index].value == theirs[index].value and not theirs[index].has_reasoning:
            suspects += [TOOLS, DOCUMENTS]
    for role in dict.fromkeys(suspects):
        listed, was = ([part for part in parts if part.role == role] for parts in (new, old))
        if (at := _first_other_value(listed, was)) is not None:
            found = Difference(_cause(listed[at:], was[at:]), ROLES[role], at)
            return _measured(found, new, old, listed[at]) if listed[at:] else found

    if index == len(ours):
        return None
    part = ours[index]
    cause: Cause
    if index == len(theirs):
        cause = "answer" if part.role == ASSISTANT else "inserted"
    elif part.value == theirs[index].value:
        cause = "reasoning" if theirs[index].has_reasoning else "rendering"
    else:
        cause = _cause(ours[index:], theirs[index:])
    found = _measured(Difference(cause, "messages", index, ROLES[part.role]), new, old, part)
    # The old prompt's answer is none of its parts, and may be what follows.
    return replace(found, lone_bytes=None) if index + 1 == len(theirs) < len(ours) else found


def meanings(parts: bytes) -> list[int]:
    return [meaning for _, _, meaning, *_ in PART.iter_unpack(parts)]


def _lists_before(parts: Sequence[Part], index: int) -> list[int]:
    """The roles of the parts between message `index` and the one before it."""
    roles = []
    for part in parts:
        if part.role >= SYSTEM:
            index -= 1
        elif not index:
            roles.append(part.role)
    return roles


def _first_other_value(new: Sequence[Part], old: Sequence[Part]) -> int | None:
    for index, (ours, theirs) in enumerate(zip(new, old, strict=False)):
        if ours.value != theirs.value:
            return index
    return None if len(new) == len(old) else min(len(new), len(old))


def _cause(new: Sequence[Part], old: Sequence[Part]) -> Cause:
    """For two lists that differ in their first parts."""
    if not (new and old):
        return "inserted" if new else "removed"
    if new[0].meaning == old[0].meaning:
        return "key_order"
    if (new[0].role == SYSTEM) != (old[0].role == SYSTEM):
        # Whatever else has changed, a system message is no edit of a turn.
        system, others = (new[0], old) if new[0].role == SYSTEM else (old[0], new)
        if all(part.meaning != system.meaning for part in others):
            return "inserted" if new[0].role == SYSTEM else "removed"
    was_later = any(part.meaning == new[0].meaning for part in old)
    is_later = any(part.meaning == old[0].meaning for part in new)
    kinds: tuple[Kind, ...] = ("changed", "inserted", "removed", "reordered")
    return kinds[is_later + 2 * was_later]


def _measured(found: Difference, new: list[Part], old: list[Part], first: Part) -> Difference:
    known = {part.meaning for part in old}
    same = sum(part.num_bytes for part in new[new.index(first) :] if part.meaning in known)
    is_lone = found.cause == "changed" and not same
    return replace(found, same_bytes=same, lone_bytes=first.num_bytes if is_lone else None)


# What to tell a caller about each cause of a miss, and the causes' ranking.

_SENTENCES: dict[Cause, tuple[Kind, str]] = {
    "changed": (
        "changed",
        "{} changes ahead of text that stays the same; "
        "keep it as it was, or move what varies, such as a time or an id, to the end.",
    ),
    "reordered": (
        "reordered",
        "{} is where known text comes in another order; keep one order, for example by sorting.",
    ),
    "inserted": (
        "inserted",
        "{} puts new text ahead of text that stays the same; add what is new at the end.",
    ),
    "removed": (
        "removed",
        "{} is where earlier text was taken out; keep it, or drop text rarely and much at a time.",
    ),
    "key_order": (
        "reordered",
        "{} is the same JSON with other key order or spacing; serialise it the same way each time.",
    ),
    "reasoning": (
        "removed",
        "{} has lost the reasoning that it was cached with; "
        "send the reasoning back, and use a chat template that keeps it.",
    ),
    "answer": (
        "changed",
        "{} is not written as the model generated it; send each answer back unchanged.",
    ),
    "rendering": (
        "changed",
        "{} is the same but is rendered differently; "
        "keep the chat template's date, its options and any ids the same.",
    ),
    "suspected": (
        "changed",
        "{} stops matching the cache at what looks like a time, an id or a path; if that varies, "
        "move it to the end, or send a cache_salt to have the loss measured.",
    ),
}
_CHANGED_LIST = "{} differs from the one sent before; keep it the same, and put what varies last."


def advice_for(difference: Difference, token: int, lost_tokens: int) -> CacheAdvice:
    kind, sentence = _SENTENCES[difference.cause]
    where = subject = difference.where
    if where == "prompt":
        subject = f"The prompt, near token {token},"
    elif difference.role:
        subject = f"The {difference.role} message {where}"
    elif difference.cause == "changed" and difference.field != "messages":
        sentence = _CHANGED_LIST
    return CacheAdvice(where, kind, token, lost_tokens, sentence.format(subject))


def with_offset(advice: CacheAdvice, char_offset: int | None) -> CacheAdvice:
    """Adds where the difference is within its part, both as a field and to the message."""
    if char_offset is None:
        return advice
    message = f"{advice.message} Look from character {char_offset:,} of it."
    return replace(advice, message=message, char_offset=char_offset)


class Ranking:
    """Its size is bounded, since there are only so many causes and parts."""

    def __init__(self) -> None:
        self._causes: dict[tuple[Cause, str], MissCause] = {}

    def add(self, cause: Cause, advice: CacheAdvice) -> None:
        name = advice.where if advice.where == "messages[0]" else advice.where.partition("[")[0]
        part = cast(PromptPart, name)
        known = self._causes.get((cause, part)) or MissCause(cause, part, 0, 0, advice)
        self._causes[cause, part] = replace(
            known,
            requests=known.requests + 1,
            lost_tokens=known.lost_tokens + advice.lost_tokens,
            costliest=max(known.costliest, advice, key=lambda each: each.lost_tokens),
        )

    def complete(self, advice: CacheAdvice) -> None:
        """Gives a cause's costliest advice its offset, if `advice` is that one with the offset."""
        for key, cause in self._causes.items():
            if with_offset(cause.costliest, advice.char_offset) == advice:
                self._causes[key] = replace(cause, costliest=advice)

    def causes(self) -> tuple[MissCause, ...]:
        """The costliest first."""
        return tuple(sorted(self._causes.values(), key=lambda cause: -cause.lost_tokens))
