"""Applies a model's generation config to one request: its lengths, stops and barred tokens."""

import math
from dataclasses import replace

from warmfleet.api.params import SamplingParams
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.generation import GenerationSettings
from warmfleet.wire.generation import Sampling


def with_model_defaults(params: SamplingParams, model: GenerationSettings) -> SamplingParams:
    """Fills in the stop strings that validated `params` leave to the model."""
    if params.stop or not model.stop_strings:
        return params
    if not params.detokenize:
        problem = "is false, but the stop_strings of the model's generation config need text."
        raise InvalidRequestError("detokenize", problem)
    return replace(params, stop=model.stop_strings)


def with_model_rules(
    sampling: Sampling, params: SamplingParams, prompt: Tokens, model: GenerationSettings
) -> Sampling:
    """Adds the model's bounds on the answer to `prompt`, and the tokens that it bars."""
    max_tokens = sampling.max_tokens
    if params.max_tokens is None and model.default_max_tokens is not None:
        max_tokens = min(max_tokens, max(model.default_max_tokens, params.min_tokens))
    if model.max_tokens_limit is not None:
        max_tokens = min(max_tokens, model.max_tokens_limit)
    min_tokens = params.min_tokens or max(model.min_new_tokens, model.min_length - len(prompt))
    return replace(
        sampling,
        max_tokens=max_tokens,
        min_tokens=min(min_tokens, max_tokens),
        logit_bias=_with_suppressed(sampling, model),
        bad_words=(*sampling.bad_words, *model.bad_words),
        bad_openings=_bad_openings(prompt, model),
    )


def _with_suppressed(
    sampling: Sampling, model: GenerationSettings
) -> tuple[tuple[int, float], ...]:
    """Suppresses tokens by a bias, which unlike a mask costs nothing for the other tokens."""
    if not model.suppressed:
        return sampling.logit_bias
    barred = dict.fromkeys(model.suppressed, -math.inf)
    if sampling.allowed_token_ids and all(each in barred for each in sampling.allowed_token_ids):
        problem = "has only tokens that the model's generation config suppresses."
        raise InvalidRequestError("allowed_token_ids", problem)
    return tuple((dict(sampling.logit_bias) | barred).items())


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
