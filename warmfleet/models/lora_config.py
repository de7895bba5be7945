"""Reads PEFT's adapter_config.json, and refuses by name what warmfleet does not implement.

Each key of PEFT's `LoraConfig` is a field of `AdapterSettings`, or is in one of the tables below.
"""

import math
import re
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from warmfleet.core.errors import ModelError
from warmfleet.models.files import ADAPTER_CONFIG
from warmfleet.models.keys import Json

# Keys that are refused unless they are null or have one of these values.
ALLOWED_VALUES: Mapping[str, tuple[str, ...]] = {
    "peft_type": ("lora",),
    "task_type": ("causal_lm",),
    "bias": ("none",),
    # With the others, such as PiSSA, PEFT changes the model's own weights as it loads the adapter.
    "init_lora_weights": ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"),
}
# Keys that are refused unless they are empty, and what each asks for.
UNIMPLEMENTED_KEYS: Mapping[str, str] = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "lora_bias": "biases",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "target_parameters": "changes to experts",
    "alora_invocation_tokens": "activated LoRA",
}
KEYS_WITHOUT_EFFECT = frozenset(
    {
        # These chose the modules to train, which the names of the saved tensors now show.
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        # These only apply with a value of init_lora_weights or use_qalora, which is checked.
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_ga_config",
        "qalora_group_size",
        # These say how PEFT trains the factors and how the model's own weights are stored.
        "lora_dropout",
        "inference_mode",
        "runtime_config",
        "megatron_config",
        "megatron_core",
        "fan_in_fan_out",
        # These describe where the adapter came from. PEFT applies it to any model that it fits.
        "base_model_name_or_path",
        "revision",
        "auto_mapping",
        "peft_version",
    }
)
# PEFT names the switch of each variant in one of these ways, so a later one is refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config")


class AdapterSettings(BaseModel):
    """The keys that change what an adapter's tensors compute."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """Returns a module's rank, and the factor on the product of its two matrices."""
        rank = int(_first_match(self.rank_pattern, module, self.r))
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        divisor = math.sqrt(rank) if self.use_rslora else rank
        return rank, alpha / divisor

    def trains_a_copy(self, module: str) -> bool:
        """Says whether PEFT gave the adapter a copy of the module, untied from any other."""
        is_named = any(f".{module}".endswith(f".{name}") for name in self.modules_to_save)
        return is_named and not self.ensure_weight_tying


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    """Returns the value of the first regular expression that matches the name's last parts."""
    found = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def read_settings(source: str, keys: Json) -> AdapterSettings:
    """Parses the keys, or raises `ModelError` for one that is invalid or not implemented."""
    given = {key: value for key, value in keys.items() if value is not None}
    for key, value in given.items():
        if _is_refused(key, value):
            feature = UNIMPLEMENTED_KEYS.get(key)
            if key == "init_lora_weights":
                feature = "it needs a changed base; PEFT can convert it to LoRA"
            note = f" ({feature})" if feature else ""
            raise ModelError(
                f"Adapter {source} sets {key} to {value!r:.80}{note}, "
                "which warmfleet does not implement."
            )
    try:
        settings = AdapterSettings.model_validate(given)
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern):
            _first_match({pattern: 0}, "", 0)  # Only to compile it.
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} ({first['msg'].lower()})"
    except re.error as error:
        problem = f"rank_pattern or alpha_pattern ({error.msg})"
    else:
        return settings
    raise ModelError(f"The {ADAPTER_CONFIG} of {source} has no valid {problem}.")


def _is_refused(key: str, value: object) -> bool:
    if key in ALLOWED_VALUES:
        return str(value).lower() not in ALLOWED_VALUES[key]
    if key in AdapterSettings.model_fields or key in KEYS_WITHOUT_EFFECT or not value:
        return False
    return key in UNIMPLEMENTED_KEYS or bool(_VARIANT.fullmatch(key))
