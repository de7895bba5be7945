"""How to sample or to pool, under vLLM's names. Each parameter's limits are declared with it.

`validation.py` checks them when a request is made, and not when a `SamplingParams` is built.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Self

from warmfleet.api import limits
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.markers import MaxChars, MaxItems, Range
from warmfleet.wire.sampling import SamplerParams

# Parameters of vLLM that are not implemented, each with the values at which it changes nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (),  # or equal to `n`
    "early_stopping": (False,),
    "extra_args": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    # No space is ever added, as with vLLM's default.
    "spaces_between_special_tokens": (True, False),
    "use_beam_search": (False,),
}


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams:
    """Constrains the text of an answer. Set exactly one field."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # EBNF as in llama.cpp, or Lark


GuidedDecodingParams = StructuredOutputsParams  # its name in older versions of vLLM


@dataclass(slots=True, kw_only=True)
class SamplingParams(SamplerParams):
    """Says how to generate the answers to a prompt, with vLLM's names and meanings.

    The fields below are those that the frontend acts on, or completes from the model. Those that
    go straight to the sampler are inherited: `min_tokens`, `presence_penalty`,
    `frequency_penalty`, `logprobs` and `prompt_logprobs`.
    """

    n: Annotated[int, Range(1, limits.MAX_CHOICES)] = 1
    max_tokens: Annotated[int | None, Range(0)] = 16  # None: until the context is full
    seed: Annotated[int | None, Range(-(2**63), 2**64 - 1)] = None  # None or -1: a random one

    # With None, these five come from the model's generation config.
    temperature: Annotated[float | None, Range(0, 1000)] = None
    top_p: Annotated[float | None, Range(0, 1)] = None
    top_k: Annotated[int | None, Range(-1)] = None  # 0 or -1 for no limit
    min_p: Annotated[float | None, Range(0, 1)] = None
    repetition_penalty: Annotated[float | None, Range(0.01, 100)] = None

    # Which tokens may be sampled.
    logit_bias: Annotated[
        Mapping[int, float] | None, MaxItems(limits.MAX_LOGIT_BIASES), Range(-100, 100)
    ] = None
    allowed_token_ids: Annotated[
        Sequence[int] | None, MaxItems(limits.MAX_ALLOWED_TOKEN_IDS, may_be_empty=False)
    ] = None
    bad_words: Annotated[
        Sequence[str] | None, MaxItems(limits.MAX_BAD_WORDS), MaxChars(limits.MAX_BAD_WORD_CHARS)
    ] = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: Annotated[int | None, Range(0)] = None  # of a chat's reasoning

    # When an answer stops.
    stop: Annotated[
        str | Sequence[str] | None,
        MaxItems(limits.MAX_STOP_STRINGS),
        MaxChars(limits.MAX_STOP_CHARS),
    ] = None
    stop_token_ids: Annotated[Sequence[int] | None, MaxItems(limits.MAX_STOP_TOKEN_IDS)] = None
    ignore_eos: bool = False

    # How its tokens become text.
    include_stop_str_in_output: bool = False
    echo: bool = False  # Each answer's text starts with the prompt.
    detokenize: bool = True
    skip_special_tokens: bool = True

    # Keeps only the prompt's last so many tokens. -1 keeps as many as fit.
    truncate_prompt_tokens: Annotated[int | None, Range(-1)] = None
    # Only requests with the same salt share cached blocks.
    cache_salt: Annotated[str | None, MaxChars(limits.MAX_SALT_CHARS)] = None
    # Keeps the prompt cached for so long, if there is room. Asking for too long is no error.
    cache_retention_s: Annotated[int | None, Range(0, limits.MAX_RETENTION_S, clamps=True)] = None
    # False lets the request reuse what is cached, and keeps nothing new of it once it has ended.
    cache_store: bool = True

    @property
    def guided_decoding(self) -> StructuredOutputsParams | None:
        """Returns `structured_outputs`, under the name that older versions of vLLM give it."""
        return self.structured_outputs

    @guided_decoding.setter
    def guided_decoding(self, value: StructuredOutputsParams | None) -> None:
        self.structured_outputs = value

    def clone(self) -> Self:
        """Returns a deep copy."""
        return copy.deepcopy(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingParams:
    """Says how to embed a text, or to score a pair. The frontend checks the values."""

    dimensions: int | None = None  # Keeps an embedding's first so many values, before normalising.
    # Whether to normalise an embedding, or to pass a score through the model's activation. With
    # None, the model's files decide.
    use_activation: bool | None = None
    # Cuts the end off a text, so that the prompt has at most so many tokens. -1: as many as fit.
    truncate_prompt_tokens: int | None = None
    max_tokens_per_doc: int | None = None  # Cuts the end off each document of a pair.
    prompt_name: str | None = None  # One of the model's own prompts, such as "query", to go first.
    instruction: str | None = None  # The text of such a prompt; for a reranker, what to look for.
    add_special_tokens: bool | None = None  # None: to text, while token ids must have their own
    cache_salt: str | None = None  # These two are as in `SamplingParams`.
    cache_store: bool = True


PARAM_NAMES = frozenset(field.name for field in fields(SamplingParams))


def check_unimplemented(name: str, value: object, n: object = 1) -> None:
    """Refuses a parameter that `SamplingParams` lacks, unless its value changes nothing."""
    if name not in _NEUTRAL:
        import difflib  # It is slow to import, and only a refusal needs it.

        close = difflib.get_close_matches(name[:64], PARAM_NAMES, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else "."
        raise InvalidRequestError(name, f"there is no such parameter{hint}")
    neutral_values = (n,) if name == "best_of" else _NEUTRAL[name]
    if value is not None and value not in neutral_values:
        raise InvalidRequestError(name, "is not implemented.")


# The constructor also takes vLLM's other keywords, to refuse them by name or to ignore them. Type
# checkers see the dataclass's own, exact signature.
if not TYPE_CHECKING:
    _set_fields = SamplingParams.__init__

    def _init(self, n=1, *, guided_decoding=None, **values):
        for name in sorted(values.keys() - PARAM_NAMES):
            check_unimplemented(name, values.pop(name), n)
        if guided_decoding is not None:
            values["structured_outputs"] = guided_decoding
        _set_fields(self, n=n, **values)

    _init.__wrapped__ = _set_fields
    SamplingParams.__init__ = _init
