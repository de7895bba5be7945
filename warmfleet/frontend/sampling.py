"""Works out a worker's `Sampling` from a request's parameters and the model's generation config."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from warmfleet.api.params import SamplingParams
from warmfleet.chat.answer_plan import AnswerPlan
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.generation import GenerationSettings
from warmfleet.wire.generation import Sampling
from warmfleet.wire.sampling import SamplerParams

_GREEDY_TEMPERATURE = 1e-5  # Below it, the best token is taken.
_SAMPLER_PARAMS = tuple(field.name for field in fields(SamplerParams))


class SharedSampling:
    """Holds the fields of a `Sampling` that all the prompts of one call have in common."""

    __slots__ = ("_fields", "_model", "_params")

    def __init__(
        self,
        params: SamplingParams,
        plan: AnswerPlan,
        grammar: str | None,
        *,
        model: GenerationSettings,
        tokenizer: Tokenizer,
        eos_token_ids: Sequence[int],
        vocab_size: int,
    ) -> None:
        self._params = params
        self._model = model
        end_ids = () if params.ignore_eos else (*eos_token_ids, *plan.end_ids)
        bad_words = _spellings(params.bad_words, tokenizer, vocab_size) if params.bad_words else ()
        self._fields: dict[str, Any] = {
            **{name: getattr(params, name) for name in _SAMPLER_PARAMS},
            **self._randomness(vocab_size),
            "stop_token_ids": tuple(dict.fromkeys([*end_ids, *(params.stop_token_ids or ())])),
            "repetition_penalty": self._setting("repetition_penalty", 1),
            "logit_bias": _with_suppressed(params, model),
            "grammar": grammar,
            "allowed_token_ids": tuple(params.allowed_token_ids or ()),
            "bad_words": (*bad_words, *plan.barred, *model.bad_words),
            "thinking_budget": plan.budget,
        }
        del self._fields["min_tokens"]  # It depends on the prompt.
        if params.prompt_logprobs is None and params.echo:
            self._fields["prompt_logprobs"] = params.logprobs

    def for_prompt(self, prompt: Tokens, max_tokens: int, seed: int) -> Sampling:
        """Adds the model's bounds on the answer to `prompt`, and the openings that it bars."""
        params = self._params
        model = self._model
        if params.max_tokens is None and model.default_max_tokens is not None:
            max_tokens = min(max_tokens, max(model.default_max_tokens, params.min_tokens))
        if model.max_tokens_limit is not None:
            max_tokens = min(max_tokens, model.max_tokens_limit)
        min_tokens = params.min_tokens or max(model.min_new_tokens, model.min_length - len(prompt))
        return Sampling(
            max_tokens=max_tokens,
            seed=seed,
            min_tokens=min(min_tokens, max_tokens),
            bad_openings=_bad_openings(prompt, model),
            **self._fields,
        )

    def _setting(self, name: str, neutral: float) -> float:
        """Returns the caller's value, or else the model's, or else one that changes nothing."""
        value = getattr(self._params, name)
        return float(self._model.defaults.get(name, neutral) if value is None else value)

    def _randomness(self, vocab_size: int) -> dict[str, float]:
        """Returns the fields that shape a random draw, or none for greedy sampling."""
        temperature = self._setting("temperature", 1)
        if temperature < _GREEDY_TEMPERATURE:
            return {}
        top_p = self._setting("top_p", 1)
        top_k = int(self._setting("top_k", 0))
        # The best token has a probability of at least 1 / vocabulary, so it fills such a top_p.
        if top_k == 1 or top_p * vocab_size <= 1:
            return {}
        return {
            "temperature": temperature,
            "top_k": top_k if 0 < top_k < vocab_size else 0,
            "top_p": top_p,
            "min_p": self._setting("min_p", 0),
        }


def _spellings(
    words: Sequence[str], tokenizer: Tokenizer, vocab_size: int
) -> list[tuple[int, ...]]:
    """Lists the tokens of each word, both at the start of a text and after a space."""
    spellings = []
    for word in words:
        bare = word.lstrip(" ") or word
        for text in (bare, f" {bare}"):
            token_ids = tokenizer.encode(text, False)
            if len(token_ids) and token_ids.max() < vocab_size:
                spellings.append(tuple(token_ids.tolist()))
    return list(dict.fromkeys(spellings))


def with_model_defaults(params: SamplingParams, model: GenerationSettings) -> SamplingParams:
    """Fills in the stop strings that validated `params` leave to the model."""
    if params.stop or not model.stop_strings:
        return params
    if not params.detokenize:
        problem = "is false, but the stop_strings of the model's generation config need text."
        raise InvalidRequestError("detokenize", problem)
    return replace(params, stop=model.stop_strings)


def _with_suppressed(
    params: SamplingParams, model: GenerationSettings
) -> tuple[tuple[int, float], ...]:
    """Adds a bias for each suppressed token, which unlike a mask costs the others nothing."""
    barred = dict.fromkeys(model.suppressed, -math.inf)
    if params.allowed_token_ids and all(each in barred for each in params.allowed_token_ids):
        problem = "has only tokens that the model's generation config suppresses."
        raise InvalidRequestError("allowed_token_ids", problem)
    return tuple({**(params.logit_bias or {}), **barred}.items())


def _bad_openings(prompt: Tokens, model: GenerationSettings) -> tuple[tuple[int, ...], ...]:
    """Lists the runs of tokens that the answer must not start with.

    In transformers a bad word may begin in the prompt. If `[5, 6, 7]` is one and the prompt ends
    with 5, the answer must not start with `[6, 7]`.
    """
    openings: list[tuple[int, ...]] = [(token_id,) for token_id in model.suppressed_first]
    for word in model.bad_words:
        for num_in_prompt in range(1, len(word)):
            if tuple(prompt[-num_in_prompt:].tolist()) == word[:num_in_prompt]:
                openings.append(word[num_in_prompt:])
    return tuple(openings)
