"""Opens a checkpoint from a folder or the hub."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmfleet.core.errors import AuthenticationError, ConfigError, InvalidRequestError, ModelError
from warmfleet.core.options import EngineOptions, ModelImpl, PromptOptions
from warmfleet.models import hub
from warmfleet.models.config import ModelConfig
from warmfleet.models.files import MODELOPT_CONFIG, WEIGHTS, WEIGHTS_INDEX, read_json
from warmfleet.models.generation import (
    GenerationSettings,
    read_generation_config,
    stated_generation_keys,
)
from warmfleet.models.keys import Json
from warmfleet.models.registry import parse_config, text_keys
from warmfleet.models.tensors import StoredTensor, read_header

# What a caller over the network may have a running fleet load: an adapter, or new weights.

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAX_PATH_CHARS = 4096


def allowed_source(field: str, source: str, folders: Sequence[Path], *, is_admin: bool) -> str:
    """The name on the hub, or the real path, to load for the request's `field`.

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


# Opens a checkpoint from a folder or the hub.

# What vLLM calls each method, or one of its kernels for it.
_QUANTIZATION_NAMES = {
    "awq": ("awq", "awq_marlin", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "moe_wna16"),
    "gptq_v2": ("gptq", "gptq_marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"),
    "mxfp4": ("mxfp4",),
}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the commit on the hub; None for a folder
    config: ModelConfig
    eos_token_ids: tuple[int, ...]
    generation_keys: Json  # as the model states them, not yet checked
    # Set once the weights have been identified, so that a loader reads those very files.
    tensors: Mapping[str, StoredTensor] | None = None

    def generation_settings(
        self, source: str = "auto", overrides: Json | None = None
    ) -> GenerationSettings:
        """Reads the model's generation config, or what the operator has put in its place.

        The arguments are the options `generation_config` and `override_generation_config`.
        """
        vocab_size = self.config.vocab_size
        return read_generation_config(
            self.name, self.generation_keys, vocab_size, source, overrides
        )


def checkpoint_of(options: EngineOptions) -> Checkpoint:
    checkpoint = open_checkpoint(
        options.model, options.revision, options.model_impl, options.download_dir
    )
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
) -> Checkpoint:
    """Reads a model's description. From the hub it fetches only config and tokenizer files."""
    folder = Path(os.path.abspath(os.path.expanduser(model)))
    commit = None
    if not os.path.isdir(folder):
        if os.path.exists(folder):
            raise ModelError(f"Model {model} is a file; give the folder that has its config.json.")
        if model.startswith(("/", ".", "~")):
            raise ModelError(f"The model folder {model} does not exist.")
        folder = hub.fetch_description(model, revision, download_dir)
        commit = folder.name
    raw = read_json(model, folder / "config.json")
    if raw is None:
        raise ModelError(f"Model {model} has no config.json.")
    config = parse_config(model, raw, impl, read_json(model, folder / MODELOPT_CONFIG))
    generation = stated_generation_keys(model, folder, raw)
    sources = (generation, raw, text_keys(raw))
    eos = [token for source in sources for token in _listed(source.get("eos_token_id"))]
    eos = [token for token in eos if isinstance(token, int) and 0 <= token < config.vocab_size]
    return Checkpoint(model, folder, commit, config, tuple(dict.fromkeys(eos)), generation)


def fetch_weights(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Downloads the weight files that this node lacks, checks all, and lists their tensors."""
    if checkpoint.tensors is not None:
        return dict(checkpoint.tensors)
    names = _weight_files(checkpoint)
    missing = [name for name in names if not (checkpoint.folder / name).is_file()]
    if missing and checkpoint.revision:
        cache_dir = hub.cache_dir_of(checkpoint.folder)
        hub.fetch_files(checkpoint.name, checkpoint.revision, missing, cache_dir)
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        if not (checkpoint.folder / name).is_file():
            raise ModelError(
                f"Model {checkpoint.name} lacks its weight file {name} "
                "(warmfleet reads only safetensors)."
            )
        tensors.update(read_header(checkpoint.folder / name))
    return tensors


def _check_quantization(checkpoint: Checkpoint, name: str) -> None:
    stored = checkpoint.config.quantization
    names = _QUANTIZATION_NAMES[stored.method] if stored else ()
    if name.lower() not in (*names, "none"):
        fact = f"is stored as {names[0]}" if names else "is not quantized; name a model that is"
        raise ConfigError(f"Option quantization is {name!r}, but {checkpoint.name} {fact}.")


def _weight_files(checkpoint: Checkpoint) -> list[str]:
    """As in transformers, a single file beats an index, which may be left from an earlier save."""
    published = []
    if checkpoint.revision:
        cache_dir = hub.cache_dir_of(checkpoint.folder)
        published = hub.listed_files(checkpoint.name, checkpoint.revision, cache_dir)
    if WEIGHTS in published or (checkpoint.folder / WEIGHTS).is_file():
        return [WEIGHTS]
    index = read_json(checkpoint.name, checkpoint.folder / WEIGHTS_INDEX)
    if index is None:
        return [WEIGHTS]
    files = index.get("weight_map")
    names = sorted(set(map(str, files.values()))) if isinstance(files, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ModelError(
            f"The weight_map in {WEIGHTS_INDEX} of {checkpoint.name} "
            "must name files in the model's folder."
        )
    return names


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
