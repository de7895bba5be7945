"""Works out a worker's `Sampling` from a request's parameters and the model's generation config."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace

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


def shared_sampling(
    params: SamplingParams,
    plan: AnswerPlan,
    grammar: str | None,
    *,
    model: GenerationSettings,
    tokenizer: Tokenizer,
    eos_token_ids: Sequence[int],
    vocab_size: int,
) -> Sampling:
    """Returns what all the prompts of one call share, which is all but `max_tokens` and `seed`."""

    def setting(name: str, neutral: float) -> float:
        """Returns the caller's value, or else the model's, or else one that changes nothing."""
        value = getattr(params, name)
        return float(model.defaults.get(name, neutral) if value is None else value)

    as_given = {name: getattr(params, name) for name in _SAMPLER_PARAMS}
    if params.prompt_logprobs is None and params.echo:
        as_given["prompt_logprobs"] = params.logprobs
    end_ids = () if params.ignore_eos else (*eos_token_ids, *plan.end_ids)
    bad_words = _spellings(params.bad_words or (), tokenizer, vocab_size)
    greedy = Sampling(
        **as_given,
        max_tokens=0,
        stop_token_ids=tuple(dict.fromkeys([*end_ids, *(params.stop_token_ids or ())])),
        repetition_penalty=setting("repetition_penalty", 1),
        logit_bias=tuple((params.logit_bias or {}).items()),
        grammar=grammar,
        allowed_token_ids=tuple(params.allowed_token_ids or ()),
        bad_words=(*bad_words, *plan.barred),
        thinking_budget=plan.budget,
    )

    temperature = setting("temperature", 1)
    top_p = setting("top_p", 1)
    top_k = int(setting("top_k", 0))
    # The best token has a probability of at least 1 / vocabulary, so it alone fills such a top_p.
    if temperature < _GREEDY_TEMPERATURE or top_k == 1 or top_p * vocab_size <= 1:
        return greedy
    return replace(
        greedy,
        temperature=temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=top_p,
        min_p=setting("min_p", 0),
    )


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
