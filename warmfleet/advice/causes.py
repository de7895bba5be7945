"""What to tell a caller about each cause of a miss, and the causes' ranking."""

from dataclasses import replace
from typing import cast

from warmfleet.advice.parts import Difference
from warmfleet.messages.advice import CacheAdvice, Cause, Kind, MissCause, PromptPart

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
