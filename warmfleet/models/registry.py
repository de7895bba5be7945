"""Finds the family of a config.json, and has it read. What has none is left to transformers.

Families are plug-ins: each file of `models/families` is found by being there, so that a
new one needs no other edit. None may import torch or numba, which a gateway does without.
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from warmfleet.core.errors import ModelError
from warmfleet.core.options import ModelImpl
from warmfleet.models.config import ModelConfig
from warmfleet.models.files import MODELOPT_CONFIG
from warmfleet.models.keys import Json, RefusedKeyError
from warmfleet.models.quantization import modelopt_algorithm, parse_quantization
from warmfleet.models.rope import refuse_misplaced_scaling
from warmfleet.models.vision import read_vision

_PACKAGE = "warmfleet.models.families"
_TRACER = "warmfleet.models.traced"  # It imports torch.
# What a checkpoint with a vision tower says of all its parts.
_OUTER_KEYS = (
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "is_encoder_decoder",
)


class ConfigReader(Protocol):
    """What the registry needs of a family's class."""

    @property
    def ARCHITECTURES(self) -> Mapping[str, str]:
        """The architecture that it serves for each `model_type`."""

    def read(self, keys: Json) -> ModelConfig:
        """Parses the keys of a config.json's text model."""


@functools.cache
def known_families() -> dict[str, ConfigReader]:
    """Imports every file of `models/families`, and returns their classes by `model_type`."""
    found: dict[str, ConfigReader] = {}
    for file in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
        module = importlib.import_module(f"{_PACKAGE}.{file.name}")
        for each in vars(module).values():
            # Only a class's own table counts, or a helper would take over its base's types.
            own = vars(each) if isinstance(each, type) else {}
            for model_type in own.get("ARCHITECTURES", ()):
                owner = found.setdefault(model_type, each)
                assert owner is each, f"Both {owner} and {each} serve the model_type {model_type}."
    return found


def parse_config(
    name: str, raw: Json, impl: ModelImpl = "auto", modelopt: Json | None = None
) -> ModelConfig:
    """Reads the config.json `raw` of the model `name`, and its hf_quant_config.json, if any."""
    family = _family(raw)
    keys = text_keys(raw)
    if family is None and impl == "warmfleet":
        raise _unknown_family(name, raw)
    try:
        if keys is not raw:
            refuse_misplaced_scaling(raw, keys)
        if family is None or impl == "transformers":
            return _traced(name, raw, modelopt)
        config = family.read(keys)
        return replace(
            config.with_vision(read_vision(raw, keys, config)),
            dtype=str(keys.get("dtype") or keys.get("torch_dtype") or "float32"),
            quantization=parse_quantization(
                keys.get("quantization_config"), modelopt, keys.get("expert_dtype")
            ),
        )
    except RefusedKeyError as error:
        raise ModelError(error.about(name)) from None


def text_keys(raw: Json) -> Json:
    """Returns the keys of the text model, in a checkpoint that may also have a vision tower."""
    inner = raw.get("text_config")
    if not isinstance(inner, dict):
        return raw
    return inner | {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}


def _architecture(raw: Json) -> object:
    named = raw.get("architectures")
    return named[0] if named and isinstance(named, list) else None


def _family(raw: Json) -> ConfigReader | None:
    """Finds the family that serves this `model_type`, architecture and text model, if any does."""
    model_type = str(raw.get("model_type"))
    family = known_families().get(model_type)
    if family is None or _architecture(raw) not in (None, family.ARCHITECTURES[model_type]):
        return None
    inner_type = str(text_keys(raw).get("model_type", model_type))
    return family if inner_type in (*family.ARCHITECTURES, f"{model_type}_text") else None


def _traced(name: str, raw: Json, modelopt: Json | None) -> ModelConfig:
    """Has transformers' modules tell the shape of a model."""
    tracer = importlib.import_module(_TRACER)
    try:
        if modelopt_algorithm(modelopt):
            raise tracer.UntraceableError(f"its {MODELOPT_CONFIG} says that it is quantized")
        config: ModelConfig = tracer.trace(raw)
    except tracer.UntraceableError as error:
        raise ModelError(
            f"{_introduce(name, raw)}, which cannot run through transformers: {error}."
        ) from error
    return config


def _unknown_family(name: str, raw: Json) -> ModelError:
    return ModelError(
        f"{_introduce(name, raw)}, but --model-impl warmfleet runs only the text generators of "
        f"{', '.join(sorted(known_families()))}."
    )


def _introduce(name: str, raw: Json) -> str:
    """Starts an error message that says what kind of model this is."""
    types = dict.fromkeys(str(keys.get("model_type")) for keys in (raw, text_keys(raw)))
    architecture = _architecture(raw) or "unnamed"
    return f"Model {name} has the architecture {architecture} (model_type {' with '.join(types)})"
