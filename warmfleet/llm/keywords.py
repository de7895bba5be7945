"""Reads `LLM`'s keywords, which are our options and those that vLLM scripts pass."""

from collections.abc import Mapping

from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.options import FleetOptions, PromptOptions

# No value of these changes an answer here.
_IGNORED = frozenset(
    {
        "compilation_config",
        "disable_async_output_proc",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "guided_decoding_backend",
        "max_cpu_loras",
        "max_seq_len_to_capture",
        "num_scheduler_steps",
        "swap_space",
        "use_tqdm_on_load",
        "use_v2_block_manager",
    }
)
# These are not implemented, and are accepted only at the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "hf_overrides": ({},),
    "load_format": ("auto", "safetensors"),
    "pipeline_parallel_size": (1,),
    "skip_tokenizer_init": (False,),
    "tokenizer": (),  # or the model itself
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (),
}
# Older versions of vLLM have `task` in place of `runner`.
_RUNNER_OF_TASK = {"auto": "auto", "generate": "generate", "embed": "pooling", "score": "pooling"}


class LLMOptions(PromptOptions, FleetOptions):
    """Holds the options of a fleet, and those that turn prompts into tokens."""


def read_options(model: str, keywords: Mapping[str, object]) -> LLMOptions:
    """Returns the options that `LLM(model, **keywords)` asks for, or raises `ConfigError`."""
    values: dict[str, object] = {"model": model}
    for keyword, value in keywords.items():
        if keyword in _IGNORED:
            continue
        if keyword in _NEUTRAL:
            neutral = (model,) if keyword == "tokenizer" else _NEUTRAL[keyword]
            if value not in (None, *neutral):
                raise ConfigError(f"Option {keyword}={value!r} is not implemented.")
            continue
        if keyword == "task":
            task = "auto" if value is None else str(value)
            if task not in _RUNNER_OF_TASK:
                raise ConfigError(f"Option task={value!r} is not implemented.")
            values.setdefault("runner", _RUNNER_OF_TASK[task])
            continue
        if keyword == "data_parallel_size" and value == 1:
            continue  # This is vLLM's default, which must not undo a `workers` beside it.
        name = LLMOptions.own_name(keyword)
        # None asks for the default. An unknown name is kept, so that `parse` refuses it.
        if value is not None or name not in LLMOptions.model_fields:
            values[name] = value
    options = LLMOptions.parse(values)
    options.warn()
    return options


def refuse_unimplemented(keywords: Mapping[str, object]) -> None:
    """Refuses vLLM's further keywords of `generate` and `chat`, unless they ask for nothing."""
    for name, value in keywords.items():
        neutral = ("auto", "string") if name == "chat_template_content_format" else ()
        if value is not None and value not in neutral:
            raise InvalidRequestError(name, "is not implemented.")
