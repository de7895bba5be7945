"""A request once it is checked and tokenised."""

from collections.abc import Callable
from dataclasses import dataclass

from warmfleet.api.request import SHARED_TENANT, Request
from warmfleet.chat.reader import AnswerReader
from warmfleet.core.arrays import Tokens
from warmfleet.wire.generation import Sampling


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How an answer's tokens become its text."""

    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # the caller's own, without end-of-sequence tokens
    include_stop: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    echo: str = ""  # what comes before each answer
    marker_ids: frozenset[int] = frozenset()  # skipped tokens that an `AnswerReader` still sees


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    tokens: Tokens
    text: str | None = None  # a chat as rendered; None for token ids
    notes: tuple[str, ...] = ()  # as in `Prepared`


@dataclass(frozen=True, slots=True)
class Prepared:
    """A valid request with its prompt tokenised and every default filled in."""

    request: Request
    tokens: Tokens
    prompt_text: str | None  # a chat as rendered; None for token ids
    sampling: Sampling
    n: int
    salt: str
    text: TextOptions
    new_reader: Callable[[str], AnswerReader] | None = None  # takes the echo; None for plain text
    call_ids: tuple[int, ...] = ()
    states_seed: bool = False
    notes: tuple[str, ...] = ()  # what was changed in a chat so that the model could take it

    @property
    def is_private(self) -> bool:
        return bool(self.salt) or self.request.tenant not in ("", SHARED_TENANT)
