"""Advice on why a prompt missed the cache, and the notes from which the store works it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from warmfleet.core.arrays import Tokens
from warmfleet.core.ownership import NO_KEY_OWNER, Owner

Kind: TypeAlias = Literal["changed", "reordered", "inserted", "removed"]
Cause: TypeAlias = Literal[
    Kind,
    "key_order",
    "reasoning",
    "answer",
    "rendering",
    "suspected",
    "image",
]
# The first message is the operator's own text, and the others move with each turn.
PromptPart: TypeAlias = Literal["messages[0]", "messages", "tools", "documents", "prompt"]


@dataclass(frozen=True, slots=True)
class CacheAdvice:
    """Names the change that kept a prompt from reusing text which was sent before."""

    where: str  # the first part that differs: `messages[0]`, `tools[2]`, `documents[1]`, `prompt`
    kind: Kind
    token: int  # where the difference begins, or a few tokens before
    lost_tokens: int  # later ones that were seen before, and could not be reused
    message: str
    char_offset: int | None = None  # where `token` is in the text of that part, if it can be told


@dataclass(frozen=True, slots=True)
class MissCause:
    """Adds up all the advice that has one cause, in one part of the prompt."""

    cause: Cause
    part: PromptPart
    requests: int
    lost_tokens: int
    costliest: CacheAdvice
    tenant: str = ""  # whose prompt the costliest advice was for, as logs name it


@dataclass(slots=True)
class PromptNote:
    """Tells the table of recent prompts about one that a worker has begun."""

    key: int
    root: bytes  # of its hash chain, which stands for its tenant and salt
    tokens: Tokens  # with a `head`, only the rest
    outline: Callable[[], bytes]  # a chat's parts, as `advice.parts.PART` packs them
    num_known: int  # leading tokens that the cache had, or once had
    owner: Owner = NO_KEY_OWNER
    tenant: str = ""  # as logs name it
    head: bytes = b""  # the start of a long prompt, already cut by `advice.runs.cut_head`
    start: int = 0  # the position of the first of `tokens`

    @property
    def num_tokens(self) -> int:
        """Counts the tokens of the whole prompt."""
        return self.start + len(self.tokens)


@dataclass(slots=True)
class AnswerNote:
    """Tells the table what the model added to the prompt of that key. The cache has it too."""

    key: int
    start: int  # the position of the first of `tokens`, which begin with the prompt's last few
    tokens: Tokens
    owner: Owner = NO_KEY_OWNER


@dataclass(frozen=True, slots=True)
class AdviceNote:
    """Tells the table the advice as a caller got it, for the ranking of causes.

    Only the gateway has the text that completes a piece of advice.
    """

    advice: CacheAdvice
    is_suspected: bool  # True if the gateway gave it alone, so that the table has not counted it
    owner: Owner = NO_KEY_OWNER
    tenant: str = ""


Note: TypeAlias = PromptNote | AnswerNote | AdviceNote
