"""Reads `LLM`'s keywords, which are our options and those that vLLM scripts pass."""

from collections.abc import Mapping

from warmfleet.core.errors import ConfigError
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
    "task": ("auto", "generate"),
    "tokenizer": (),  # or the model itself
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (),
}


class LLMOptions(PromptOptions, FleetOptions):
    """A fleet, and how prompts become tokens."""


def read_options(model: str, keywords: Mapping[str, object]) -> LLMOptions:
    values: dict[str, object] = {"model": model}
    for name, value in keywords.items():
        if name in _NEUTRAL:
            if value not in (None, *((model,) if name == "tokenizer" else _NEUTRAL[name])):
                raise ConfigError(f"Option {name}={value!r} is not implemented.")
        elif name == "data_parallel_size" and value == 1:
            continue  # This is vLLM's default, which must not undo a `workers` beside it.
        elif name not in _IGNORED:
            name = LLMOptions.own_name(name)
            if value is not None or name not in LLMOptions.model_fields:
                values[name] = value
    options = LLMOptions.parse(values)
    options.warn()
    return options
