"""How to sample, under vLLM's names. `validation` checks the values when a request is made."""

import copy
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from warmfleet.core.errors import InvalidRequestError

# Parameters of vLLM that are not implemented, each with the values at which it changes nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (),  # or equal to `n`
    "early_stopping": (False,),
    "extra_args": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "spaces_between_special_tokens": (
        True,
        False,
    ),  # no space is ever added, as with vLLM's default
    "use_beam_search": (False,),
}


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on the answer. Set exactly one field."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # EBNF as in llama.cpp, or Lark


GuidedDecodingParams = StructuredOutputsParams  # its name in older versions of vLLM


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """`temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` default to the model's."""

    n: int = 1
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 for no limit
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives for each output token; 0 gives only the chosen one
    prompt_logprobs: int | None = None  # with `echo`, the default is `logprobs`
    echo: bool = False  # each answer's text starts with the prompt
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    cache_salt: str | None = None  # only requests with the same salt share cached blocks
    thinking_token_budget: int | None = None  # of a chat's reasoning
    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1: as many as fit
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    cache_retention_s: int | None = None  # keeps the prompt cached for so long, if there is room

    @property
    def guided_decoding(self) -> StructuredOutputsParams | None:
        """The older name of `structured_outputs`."""
        return self.structured_outputs

    @guided_decoding.setter
    def guided_decoding(self, value: StructuredOutputsParams | None) -> None:
        self.structured_outputs = value

    def clone(self) -> Self:
        return copy.deepcopy(self)


_NAMES = frozenset(field.name for field in fields(SamplingParams))


def check_unimplemented(name: str, value: object, n: object = 1) -> None:
    """Refuses a parameter that `SamplingParams` lacks, unless its value changes nothing."""
    if name not in _NEUTRAL:
        close = difflib.get_close_matches(name[:64], _NAMES, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else "."
        raise InvalidRequestError(name, f"there is no such parameter{hint}")
    if value is not None and value not in ((n,) if name == "best_of" else _NEUTRAL[name]):
        raise InvalidRequestError(name, "is not implemented.")


if not TYPE_CHECKING:  # Type checkers see the dataclass's own, exact signature.
    _set_fields = SamplingParams.__init__

    def _init(self, n=1, *, guided_decoding=None, **values):
        for name in sorted(values.keys() - _NAMES):
            check_unimplemented(name, values.pop(name), n)
        if guided_decoding is not None:
            values["structured_outputs"] = guided_decoding
        _set_fields(self, n=n, **values)

    _init.__wrapped__ = _set_fields
    SamplingParams.__init__ = _init
