"""A request once it is checked and tokenised."""

from collections.abc import Callable
from dataclasses import dataclass, field

from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Request
from warmfleet.chat.answer_plan import AnswerPlan
from warmfleet.chat.reader import AnswerReader
from warmfleet.core.arrays import Tokens
from warmfleet.core.ownership import Owner
from warmfleet.core.tenants import SHARED_TENANT
from warmfleet.frontend.images import LoadedImage, with_images_told_apart
from warmfleet.wire.generation import ImageSpan, Pooling, Sampling


# Neither class is frozen, which would triple the cost of making one. Never change one in place.
@dataclass(slots=True)
class TokenizedPrompt:
    """Holds a prompt's tokens, and the text that they were made from."""

    tokens: Tokens  # [prompt tokens]
    text: str | None = None  # a chat as rendered; None for a prompt of token ids
    notes: tuple[str, ...] = ()  # what was changed in a chat so that the model could take it
    images: tuple[LoadedImage, ...] = ()  # in the order in which the request has them
    image_spans: tuple[ImageSpan, ...] = ()  # in the order of the tokens
    compared_tokens: Tokens = field(init=False)  # the tokens, in which two images differ too

    def __post_init__(self) -> None:
        self.compared_tokens = self.tokens
        if self.image_spans:
            self.compared_tokens = with_images_told_apart(self.tokens, self.image_spans)


@dataclass(slots=True)
class Prepared:
    """Holds a valid request together with all that the frontend has worked out for it.

    It refers to its parts and copies none of their fields, so a new parameter needs no line here.
    """

    request: Request  # as the caller gave it
    params: SamplingParams  # validated, and with the model's stop strings
    prompt: TokenizedPrompt
    plan: AnswerPlan  # how a chat's answer is constrained and read
    sampling: Sampling  # what the worker gets
    echo: str  # the text that comes before each answer
    pooling: Pooling | None = None  # what the worker gives in place of tokens

    @property
    def tokens(self) -> Tokens:
        return self.prompt.tokens

    @property
    def prompt_text(self) -> str | None:
        return self.prompt.text

    @property
    def notes(self) -> tuple[str, ...]:
        return self.prompt.notes

    @property
    def n(self) -> int:
        return self.params.n

    @property
    def salt(self) -> str:
        return self.params.cache_salt or ""

    @property
    def owner(self) -> Owner:
        return Owner.of(self.request.tenant, self.salt)

    @property
    def keeps_nothing(self) -> bool:
        """Says whether the request has asked that nothing of it be kept once it has ended."""
        return not self.params.cache_store

    @property
    def call_ids(self) -> tuple[int, ...]:
        """Returns the tokens that show that an answer calls a tool."""
        return self.plan.call_ids

    @property
    def new_reader(self) -> Callable[[str], AnswerReader] | None:
        """Returns what makes a reader for one answer from its echo, or None for plain text."""
        return self.plan.new_reader if self.params.detokenize else None

    @property
    def is_private(self) -> bool:
        """Says whether only callers who trust each other can share this prompt's blocks."""
        return bool(self.salt) or self.request.tenant not in ("", SHARED_TENANT)
