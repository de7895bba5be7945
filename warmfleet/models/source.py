"""Opens a checkpoint from a folder or the hub, and says which of those a caller may name."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from warmfleet.core.errors import AuthenticationError, ConfigError, InvalidRequestError, ModelError
from warmfleet.core.options import EngineOptions, ModelImpl, PromptOptions
from warmfleet.models import hub
from warmfleet.models.checkpoint import Checkpoint
from warmfleet.models.config import ModelConfig
from warmfleet.models.encoder import ENCODER_TYPES, Encoder, is_encoder
from warmfleet.models.files import MODELOPT_CONFIG, read_json
from warmfleet.models.generation import (
    stated_generation_keys,
)
from warmfleet.models.keys import Json, RefusedKeyError
from warmfleet.models.pooling import (
    CLASSIFIER_SUFFIX,
    MODULES,
    PoolingConfig,
    architecture_of,
    read_pooling,
)
from warmfleet.models.registry import known_families, parse_config, text_keys

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAX_PATH_CHARS = 4096
_NO_CACHE = {
    "enable_prefix_caching": False,
    "host_cache_gb": 0.0,
    "disk_cache_dir": None,
    "disk_cache_gb": None,
}

_Options = TypeVar("_Options", bound=EngineOptions)

# What vLLM calls each method, or one of its kernels for it.
_QUANTIZATION_NAMES = {
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "gptq_v2": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": (
        "fp8",
        "fbgemm_fp8",
        "compressed-tensors",
        "modelopt",
        "modelopt_mixed",
        "modelopt_mxfp8",
    ),
    "mxfp4": ("mxfp4", "compressed-tensors"),
    "nvfp4": ("nvfp4", "modelopt_fp4", "modelopt_mixed", "modelopt", "compressed-tensors"),
}


def checkpoint_of(options: EngineOptions) -> Checkpoint:
    """Opens the model that the options name, and checks the options that depend on it."""
    checkpoint = open_checkpoint(
        options.model, options.revision, options.model_impl, options.download_dir, options.runner
    )
    if checkpoint.pooling is not None:
        _check_pooling_options(checkpoint.name, checkpoint.pooling, options)
    if options.quantization is not None:
        _check_quantization(checkpoint, options.quantization)
    if isinstance(options, PromptOptions):  # A refusal should come before the weights download.
        checkpoint.generation_settings(
            options.generation_config, options.override_generation_config
        )
    return checkpoint


def open_checkpoint(
    model: str,
    revision: str | None = None,
    impl: ModelImpl = "auto",
    download_dir: Path | None = None,
    runner: str = "auto",
) -> Checkpoint:
    """Reads a model's description. From the hub it fetches only config and tokenizer files."""
    folder, commit = find_folder(model, revision, download_dir)
    raw = read_json(model, folder / "config.json")
    if raw is None:
        raise ModelError(f"Model {model} has no config.json.")
    pooling = None
    if _pools(model, folder, raw, runner):
        config, pooling = _read_pooling_model(model, folder, raw, impl)
    else:
        config = parse_config(model, raw, impl, read_json(model, folder / MODELOPT_CONFIG))
    generation = stated_generation_keys(model, folder, raw)
    return Checkpoint(
        name=model,
        folder=folder,
        revision=commit,
        config=config,
        eos_token_ids=_eos_token_ids([generation, raw, text_keys(raw)], config.vocab_size),
        generation_keys=generation,
        pooling=pooling,
    )


def find_folder(
    model: str, revision: str | None, download_dir: Path | None
) -> tuple[Path, str | None]:
    """Returns the folder that has a model's description, and its commit if it is from the hub."""
    folder = Path(os.path.abspath(os.path.expanduser(model)))
    if os.path.isdir(folder):
        return folder, None
    if os.path.exists(folder):
        raise ModelError(f"Model {model} is a file; give the folder that has its config.json.")
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"The model folder {model} does not exist.")
    folder = hub.fetch_description(model, revision, download_dir)
    return folder, folder.name


def _pools(model: str, folder: Path, raw: Json, runner: str) -> bool:
    """Says whether the model is to give embeddings or scores, under the option `runner`."""
    architecture = architecture_of(raw)
    is_bare = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    is_bare &= str(raw.get("model_type")) in known_families()
    cannot_generate = is_encoder(raw) or is_bare or architecture.endswith(CLASSIFIER_SUFFIX)
    if runner == "auto":
        return cannot_generate or (folder / MODULES).is_file()
    if runner == "generate" and cannot_generate:
        raise ConfigError(f"Option runner is 'generate', but {model} has no head to write text.")
    return runner == "pooling"


def _read_pooling_model(
    model: str, folder: Path, raw: Json, impl: ModelImpl
) -> tuple[ModelConfig, PoolingConfig]:
    """Reads an encoder, or a decoder of a native family, with the files that say how it pools."""
    if impl == "transformers" or not (
        is_encoder(raw) or str(raw.get("model_type")) in known_families()
    ):
        raise ModelError(
            f"Model {model} (model_type {raw.get('model_type')}) cannot embed or score. Those that "
            f"can are the encoders {', '.join(ENCODER_TYPES)}, and the decoders that run without "
            "transformers' modules."
        )
    try:
        if is_encoder(raw):
            config = Encoder.read(raw).shape()
        else:
            # Whatever head it was saved with, its layers are those of its family.
            backbone = {**raw, "architectures": None}
            modelopt = read_json(model, folder / MODELOPT_CONFIG)
            config = parse_config(model, backbone, "warmfleet", modelopt)
        pooling = read_pooling(model, folder, raw, is_encoder(raw))
    except RefusedKeyError as error:
        raise ModelError(error.about(model)) from None
    max_positions = min(config.max_positions, pooling.max_length or config.max_positions)
    return replace(config, max_positions=max_positions), pooling


def options_for(checkpoint: Checkpoint, options: _Options) -> _Options:
    """Turns off the cache's options for an encoder, which a config file may set for all models."""
    if checkpoint.pooling is None or not checkpoint.pooling.is_encoder:
        return options
    return options.model_copy(update=_NO_CACHE)


def _check_pooling_options(name: str, pooling: PoolingConfig, options: EngineOptions) -> None:
    if options.enable_lora:
        raise ConfigError(f"Option enable_lora is for models that generate, and {name} pools.")
    if options.speculative_config is not None and options.speculative_config.kind != "ngram":
        raise ConfigError(f"Option speculative_config names a head, but {name} generates nothing.")
    if pooling.is_encoder and options.tensor_parallel_size > 1:
        raise ConfigError(f"The encoder {name} cannot be split; use --workers in place of ranks.")


def _eos_token_ids(sources: Sequence[Json], vocab_size: int) -> tuple[int, ...]:
    """Returns each token of the vocabulary that any of `sources` gives as its `eos_token_id`."""
    stated = [token for keys in sources for token in _listed(keys.get("eos_token_id"))]
    valid = [token for token in stated if isinstance(token, int) and 0 <= token < vocab_size]
    return tuple(dict.fromkeys(valid))


def _check_quantization(checkpoint: Checkpoint, name: str) -> None:
    """Refuses a `--quantization` that is not how the checkpoint is stored."""
    stored = checkpoint.config.quantization
    names = _QUANTIZATION_NAMES[stored.method] if stored else ()
    if name.lower() not in (*names, "none"):
        fact = f"is stored as {names[0]}" if names else "is not quantized; name a model that is"
        raise ConfigError(f"Option quantization is {name!r}, but {checkpoint.name} {fact}.")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def allowed_source(field: str, source: str, folders: Sequence[Path], *, is_admin: bool) -> str:
    """Checks an adapter or new weights that a caller over the network wants a fleet to load.

    Returns the name on the hub, or the real path, to load for the request's `field`.

    `is_admin` says that the caller showed the admin key, so it is false where there is none.
    `folders` are those of `--allowed-model-dirs`. Whatever is returned, only safetensors are read.
    """
    if not is_admin:
        raise AuthenticationError(
            "Loading into a running fleet over the network needs the key of --admin-key."
        )
    if not source or len(source) > _MAX_PATH_CHARS or not source.isprintable():
        raise InvalidRequestError(field, "must be a name on the hub, or the path of a folder.")
    # The readers take a name for a folder if there is one, so that is what counts here too.
    if _HUB_NAME.fullmatch(source) and not os.path.lexists(source):
        return source
    path = _real(source)
    if not any(path.is_relative_to(_real(folder)) for folder in folders):
        raise InvalidRequestError(
            field, "is neither a name on the hub nor inside a folder of --allowed-model-dirs."
        )
    if os.path.isdir(path) and not any(path.glob("*.safetensors")):
        raise InvalidRequestError(field, "has no safetensors file, and no other kind is read.")
    return str(path)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
