"""Checks sampling parameters, as far as that needs no model."""

import re
from collections.abc import Mapping
from numbers import Integral

from warmfleet.api import checks, limits
from warmfleet.api.constraints import validate_constraint
from warmfleet.api.params import SamplingParams
from warmfleet.core.errors import InvalidRequestError

_RANDOM_SEED = -1  # what vLLM and llama.cpp take for "none"
_DIGITS = re.compile(r"-?[0-9]{1,20}")  # a token id as a key in JSON


def validate(
    params: SamplingParams, vocab_size: int = checks.MAX_INT, max_logprobs: int = checks.MAX_INT
) -> SamplingParams:
    """A copy of `params` in plain types: `stop` a tuple, `seed` unsigned, a schema a string."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError("sampling_params", "must be a SamplingParams.")

    def integer(name: str, low: int, high: int = checks.MAX_INT) -> int | None:
        value = getattr(params, name)
        return None if value is None else checks.integer(name, value, low, high)

    def number(name: str, low: float, high: float) -> float | None:
        value = getattr(params, name)
        return None if value is None else checks.number(name, value, low, high)

    def flag(name: str) -> bool:
        return checks.flag(name, getattr(params, name))

    seed = integer("seed", -(2**63), 2**64 - 1)
    salt, constraint = params.cache_salt, params.structured_outputs
    valid = SamplingParams(
        n=integer("n", 1, limits.MAX_CHOICES) or 1,
        max_tokens=integer("max_tokens", 0),
        min_tokens=integer("min_tokens", 0) or 0,
        temperature=number("temperature", 0, 1000),
        top_p=number("top_p", 0, 1),
        top_k=integer("top_k", -1),
        min_p=number("min_p", 0, 1),
        seed=None if seed is None or seed == _RANDOM_SEED else seed % 2**64,
        presence_penalty=number("presence_penalty", -2, 2) or 0.0,
        frequency_penalty=number("frequency_penalty", -2, 2) or 0.0,
        repetition_penalty=number("repetition_penalty", 0.01, 100),
        logit_bias=_logit_bias(params.logit_bias, vocab_size),
        stop=_stop(params.stop),
        stop_token_ids=_stop_token_ids(params.stop_token_ids, vocab_size),
        include_stop_str_in_output=flag("include_stop_str_in_output"),
        ignore_eos=flag("ignore_eos"),
        logprobs=integer("logprobs", 0, max_logprobs),
        prompt_logprobs=integer("prompt_logprobs", 0, max_logprobs),
        echo=flag("echo"),
        detokenize=flag("detokenize"),
        skip_special_tokens=flag("skip_special_tokens"),
        structured_outputs=None if constraint is None else validate_constraint(constraint),
        cache_salt=None if salt is None else checks.text("cache_salt", salt, limits.MAX_SALT_CHARS),
        thinking_token_budget=integer("thinking_token_budget", 0),
        truncate_prompt_tokens=integer("truncate_prompt_tokens", -1),
        allowed_token_ids=_allowed_token_ids(params.allowed_token_ids, vocab_size),
        bad_words=_bad_words(params.bad_words),
        cache_retention_s=_retention_s(params.cache_retention_s),
    )
    if valid.truncate_prompt_tokens == 0:
        raise InvalidRequestError("truncate_prompt_tokens", "must be positive, or -1.")
    if valid.stop and not valid.detokenize:
        raise InvalidRequestError("stop", "needs text, but detokenize is false.")
    return valid


def _retention_s(value: object) -> int | None:
    """Shortens a time that is too long, since asking to keep a prompt never fails a request."""
    if value is None:
        return None
    if isinstance(value, Integral) and int(value) > limits.MAX_RETENTION_S:
        return limits.MAX_RETENTION_S
    return checks.integer("cache_retention_s", value, 0)


def _stop(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    stops = [value] if isinstance(value, str) else value
    return tuple(
        checks.text("stop", stop, limits.MAX_STOP_CHARS, empty=False)
        for stop in checks.items("stop", stops, limits.MAX_STOP_STRINGS)
    )


def _stop_token_ids(value: object, vocab_size: int) -> tuple[int, ...]:
    if value is None:
        return ()
    ids = checks.token_ids("stop_token_ids", value, vocab_size, limits.MAX_STOP_TOKEN_IDS)
    return tuple(ids.tolist())


def _allowed_token_ids(value: object, vocab_size: int) -> tuple[int, ...] | None:
    if value is None:
        return None
    ids = checks.token_ids("allowed_token_ids", value, vocab_size, limits.MAX_ALLOWED_TOKEN_IDS)
    if not len(ids):
        raise InvalidRequestError("allowed_token_ids", "must not be empty.")
    return tuple(ids.tolist())


def _bad_words(value: object) -> tuple[str, ...]:
    words = () if value is None else checks.items("bad_words", value, limits.MAX_BAD_WORDS)
    limit = limits.MAX_BAD_WORD_CHARS
    return tuple(checks.text("bad_words", word, limit, empty=False) for word in words)


def _logit_bias(value: object, vocab_size: int) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise InvalidRequestError("logit_bias", "must map token ids to numbers.")
    if len(value) > limits.MAX_LOGIT_BIASES:
        problem = f"has {len(value)} entries; the limit is {limits.MAX_LOGIT_BIASES}."
        raise InvalidRequestError("logit_bias", problem)
    keys = [int(key) if isinstance(key, str) and _DIGITS.fullmatch(key) else key for key in value]
    ids = checks.token_ids("logit_bias", keys, vocab_size).tolist()
    biases = [checks.number("logit_bias", bias, -100, 100) for bias in value.values()]
    return dict(zip(ids, biases, strict=True))
