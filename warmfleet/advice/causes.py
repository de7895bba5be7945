"""Words the advice for each cause of a miss, and ranks the causes by the tokens that they cost."""

from dataclasses import dataclass, replace
from typing import cast

from warmfleet.core.ownership import NO_KEY_OWNER, ForgetOrder, Owner
from warmfleet.wire.advice import CacheAdvice, Cause, Kind, MissCause, PromptPart

# For each cause, the public `kind` that it is reported as, and its message.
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
    "image": (
        "changed",
        "{} has an image that changes ahead of text that stays the same; "
        "send the same file each time, or put the image after that text.",
    ),
    "suspected": (
        "changed",
        "{} stops matching the cache at what looks like a time, an id or a path; if that varies, "
        "move it to the end, or send a cache_salt to have the loss measured.",
    ),
}
_CHANGED_LIST = "{} differs from the one sent before; keep it the same, and put what varies last."


@dataclass(frozen=True, slots=True)
class Difference:
    """Says where a prompt first differs from an earlier one, and how."""

    cause: Cause
    field: str = "prompt"  # or `messages`, `tools`, `documents`
    index: int = 0  # within that field
    role: str = ""  # if it is a message
    same_bytes: int = 0  # of the parts from here on that mean what they did
    lone_bytes: int | None = None  # for `changed`, its size if no later part is known either

    @property
    def where(self) -> str:
        """Returns the place as a caller would write it, such as `messages[2]`."""
        return self.field if self.field == "prompt" else f"{self.field}[{self.index}]"


def advice_for(difference: Difference, token: int, lost_tokens: int) -> CacheAdvice:
    """Returns the advice for a difference at position `token`, which cost `lost_tokens`."""
    kind, sentence = _SENTENCES[difference.cause]
    where = difference.where
    subject = where
    if where == "prompt":
        subject = f"The prompt, near token {token},"
    elif difference.role:
        subject = f"The {difference.role} message {where}"
    elif difference.cause == "changed" and difference.field != "messages":
        sentence = _CHANGED_LIST
    message = sentence.format(subject)
    return CacheAdvice(where, kind, token=token, lost_tokens=lost_tokens, message=message)


def with_offset(advice: CacheAdvice, char_offset: int | None) -> CacheAdvice:
    """Adds where the difference is within its part, both as a field and to the message."""
    if char_offset is None:
        return advice
    message = f"{advice.message} Look from character {char_offset:,} of it."
    return replace(advice, message=message, char_offset=char_offset)


class Ranking:
    """Adds up the requests and the lost tokens of each cause in each part of a prompt.

    Its size is bounded, since there are only so many causes and parts.
    """

    def __init__(self) -> None:
        self._causes: dict[tuple[Cause, str], MissCause] = {}
        self._owners: dict[tuple[Cause, str], Owner] = {}  # of each cause's costliest advice

    def add(
        self, cause: Cause, advice: CacheAdvice, owner: Owner = NO_KEY_OWNER, tenant: str = ""
    ) -> None:
        """Counts one request's advice, and keeps it as the example if it is the costliest."""
        # The first message, mostly the system prompt, is ranked apart from the others.
        name = advice.where if advice.where == "messages[0]" else advice.where.partition("[")[0]
        part = cast(PromptPart, name)
        known = self._causes.get((cause, part))
        if known is None:
            known = MissCause(cause, part, requests=0, lost_tokens=0, costliest=advice)
        if (cause, part) not in self._owners or advice.lost_tokens > known.costliest.lost_tokens:
            self._owners[cause, part] = owner
            known = replace(known, costliest=advice, tenant=tenant)
        self._causes[cause, part] = replace(
            known,
            requests=known.requests + 1,
            lost_tokens=known.lost_tokens + advice.lost_tokens,
        )

    def complete(self, advice: CacheAdvice) -> None:
        """Gives a cause's costliest advice its offset, if `advice` is that one with the offset."""
        for key, cause in self._causes.items():
            if with_offset(cause.costliest, advice.char_offset) == advice:
                self._causes[key] = replace(cause, costliest=advice)

    def forget(self, order: ForgetOrder) -> None:
        """Blanks each example that came from a covered owner. The fleet's totals stay."""
        for key, owner in list(self._owners.items()):
            if order.covers(owner):
                del self._owners[key]
                cause = self._causes[key]
                kind, sentence = _SENTENCES[cause.cause]
                message = sentence.format(f"A part of {cause.part}")
                blank = CacheAdvice(cause.part, kind, token=0, lost_tokens=0, message=message)
                self._causes[key] = replace(cause, costliest=blank, tenant="")

    def causes(self) -> tuple[MissCause, ...]:
        """Returns the totals, with the costliest cause first."""
        return tuple(sorted(self._causes.values(), key=lambda cause: -cause.lost_tokens))
