"""Reads generation_config.json, in which a model's publisher says how to sample from it.

Every key of transformers' `GenerationConfig` is in one of three places here: it is a field of
`_Honoured`, it is refused unless `NEUTRAL_VALUES` lists its value, or it is in `WITHOUT_EFFECT`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.models.files import GENERATION_CONFIG, read_json
from warmfleet.models.keys import Json

_SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}

# Keys that change which token is chosen, in a way that warmfleet does not implement. Each has the
# values, besides null, that ask for nothing.
NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "sequence_bias": ([], {}),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),  # transformers applies these two to a decoder's prompt.
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "force_bos_token_to_be_generated": (False,),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
    "max_time": (),
}

# Keys that leave every token of an answer as it is, by the reason why.
WITHOUT_EFFECT: Mapping[str, tuple[str, ...]] = {
    "a request's max_tokens and the context take its place": ("max_length",),
    "a request says what it wants back": (
        "num_return_sequences",
        "output_attentions",
        "output_hidden_states",
        "output_logits",
        "output_scores",
        "return_dict_in_generate",
    ),
    "only beam search reads it, which is refused": (
        "diversity_penalty",
        "early_stopping",
        "length_penalty",
        "num_beam_groups",
    ),
    "it leaves the probabilities of finite logits as they are": (
        "remove_invalid_values",
        "renormalize_logits",
    ),
    "prompts are never empty or padded, and there is no encoder": (
        "bos_token_id",
        "decoder_start_token_id",
        "pad_token_id",
    ),
    "it tunes how transformers drafts tokens": (
        "assistant_confidence_threshold",
        "assistant_early_exit",
        "assistant_ensemble_weight",
        "assistant_lookbehind",
        "is_assistant",
        "max_matching_ngram_size",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "prompt_lookup_num_tokens",
        "speculation_type",
        "target_lookbehind",
        "use_mtp",
    ),
    "it tunes transformers' own cache and speed": (
        "cache_config",
        "cache_implementation",
        "compile_config",
        "continuous_batching_config",
        "disable_compile",
        "low_memory",
        "max_cache_len",
        "prefill_chunk_size",
        "use_cache",
    ),
    "it records how the file was written": ("_from_model_config", "transformers_version"),
}

_TokenRun = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
_StopString = Annotated[str, Field(min_length=1)]


class _Honoured(BaseModel):
    """The keys that warmfleet follows, under transformers' names."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)

    do_sample: bool = True
    temperature: NonNegativeFloat | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: PositiveFloat | None = None
    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    eos_token_id: int | tuple[int, ...] = ()
    stop_strings: _StopString | tuple[_StopString, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[_TokenRun, ...] = ()


@dataclass(frozen=True, slots=True)
class GenerationSettings:
    """What applies to every request for a model. All token ids are within its vocabulary."""

    # Those of temperature, top_k, top_p, min_p and repetition_penalty that have a default.
    defaults: Mapping[str, float] = field(default_factory=dict)
    default_max_tokens: int | None = None  # for a request that sets no `max_tokens`
    max_tokens_limit: int | None = None  # lowers any request's `max_tokens`
    min_new_tokens: int = 0
    min_length: int = 0  # of the prompt and the answer together
    eos_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    suppressed: tuple[int, ...] = ()  # never sampled
    suppressed_first: tuple[int, ...] = ()  # never an answer's first token
    # Runs of two or more tokens. A run's last token is never sampled after the others.
    bad_words: tuple[tuple[int, ...], ...] = ()


def stated_generation_keys(model: str, folder: Path, config: Json) -> Json:
    """Returns a model's generation_config.json, or else such keys of its config.json."""
    stated = read_json(model, folder / GENERATION_CONFIG)
    if stated is not None:
        return stated
    # Older releases of transformers wrote their own defaults into config.json. Most ask for
    # nothing, but these two would pass for the publisher's choice.
    library_defaults = {"do_sample": False, "top_k": 50}
    stated = {}
    for key, value in config.items():
        is_generation_key = key in _Honoured.model_fields or key in NEUTRAL_VALUES
        if is_generation_key and value != library_defaults.get(key):
            stated[key] = value
    return stated


def read_generation_config(
    model: str, stated: Json, vocab_size: int, source: str = "auto", overrides: Json | None = None
) -> GenerationSettings:
    """Combines the keys that a model has `stated` with the operator's options.

    `source` and `overrides` are vLLM's `--generation-config` and `--override-generation-config`.
    """
    overrides = overrides or {}
    keys = {**_keys_of_source(source, stated), **overrides}
    if overrides.get("temperature") is not None and "do_sample" not in overrides:
        keys["do_sample"] = True  # The operator's temperature beats a file that asks for greedy.
    if unknown := sorted(overrides.keys() - set(known_generation_keys())):
        raise ConfigError(
            f"Option override_generation_config has the key {unknown[0]!r}, "
            "which a generation config does not have."
        )

    def refusal(key: str, problem: str) -> Exception:
        """Returns an error that blames the option or the file, whichever set `key`."""
        if key in overrides:
            return ConfigError(f"Option override_generation_config {problem}.")
        owner = model if source == "auto" else source
        return ModelError(
            f"The generation config of {owner} {problem}. "
            f"To go without it, pass --override-generation-config '{{\"{key}\": null}}'."
        )

    for key, neutral in NEUTRAL_VALUES.items():
        if keys.get(key) not in (None, *neutral):
            problem = f"sets {key} to {keys[key]!r:.80}, which warmfleet does not implement"
            raise refusal(key, problem)
    try:
        honoured = _Honoured.model_validate({k: v for k, v in keys.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        raise refusal(key, f"has no valid {key} ({first['msg'].lower()})") from None
    # As in vLLM, a length that the operator chose binds every request.
    limits_length = source != "auto" or "max_new_tokens" in overrides
    return _settings(honoured, vocab_size, limits_length)


def known_generation_keys() -> Iterator[str]:
    """Lists every key that is honoured, refused, or known to have no effect."""
    yield from _Honoured.model_fields
    yield from NEUTRAL_VALUES
    for keys in WITHOUT_EFFECT.values():
        yield from keys


def _keys_of_source(source: str, stated: Json) -> Json:
    """Returns the model's own keys, none, or a folder's, as `--generation-config` says."""
    if source == "auto":
        return stated
    if source == "vllm":
        return {}
    keys = read_json(source, Path(source).expanduser() / GENERATION_CONFIG)
    if keys is None:
        raise ConfigError(
            f"Option generation_config is {source!r}, which is not auto, vllm, "
            f"or a folder with a {GENERATION_CONFIG}."
        )
    return keys


def _settings(keys: _Honoured, vocab_size: int, limits_length: bool) -> GenerationSettings:
    """Turns transformers' keys into the rules that the frontend applies."""

    def in_vocabulary(token_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Drops ids outside the vocabulary, which are never sampled and so need no rule."""
        return tuple(each for each in token_ids if 0 <= each < vocab_size)

    defaults = keys.model_dump(include=_SAMPLING_KEYS, exclude_none=True)
    if not keys.do_sample:
        defaults["temperature"] = 0.0
    eos_token_ids = in_vocabulary(_as_tuple(keys.eos_token_id))
    words = [word for word in keys.bad_words_ids if in_vocabulary(word) == word]
    # transformers does not let a bad word keep an answer from ending.
    single_tokens = [word[0] for word in words if len(word) == 1 and word[0] not in eos_token_ids]
    return GenerationSettings(
        defaults=defaults,
        default_max_tokens=keys.max_new_tokens,
        max_tokens_limit=keys.max_new_tokens if limits_length else None,
        min_new_tokens=keys.min_new_tokens or 0,
        min_length=keys.min_length if keys.min_new_tokens is None else 0,
        eos_token_ids=eos_token_ids,
        stop_strings=_as_tuple(keys.stop_strings),
        suppressed=(*in_vocabulary(keys.suppress_tokens), *single_tokens),
        suppressed_first=in_vocabulary(keys.begin_suppress_tokens),
        bad_words=tuple(word for word in words if len(word) > 1),
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
