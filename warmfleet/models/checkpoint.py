"""A model that has been opened, and the tensors of its weight files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from warmfleet.core.errors import ModelError
from warmfleet.models import hub
from warmfleet.models.config import ModelConfig
from warmfleet.models.files import WEIGHTS, WEIGHTS_INDEX, read_json
from warmfleet.models.generation import (
    GenerationSettings,
    read_generation_config,
)
from warmfleet.models.keys import Json
from warmfleet.models.pooling import PoolingConfig
from warmfleet.models.tensors import StoredTensor, read_header


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's folder and its parsed description. Its weights may not be downloaded yet."""

    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the commit on the hub; None for a folder
    config: ModelConfig
    eos_token_ids: tuple[int, ...]
    generation_keys: Json  # as the model states them, not yet checked
    # Set once the weights have been identified, so that a loader reads those very files.
    tensors: Mapping[str, StoredTensor] | None = None
    pooling: PoolingConfig | None = None  # set if it embeds or scores, and generates nothing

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


def fetch_weights(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Downloads the weight files that this node lacks, checks all, and lists their tensors."""
    if checkpoint.tensors is not None:
        return dict(checkpoint.tensors)
    names = _weight_files(checkpoint)
    if checkpoint.pooling is not None:
        names += checkpoint.pooling.weight_files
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
        # A module of sentence-transformers has a folder of its own, whose name its tensors take.
        prefix = name[: name.rfind("/") + 1]
        header = read_header(checkpoint.folder / name)
        tensors |= {prefix + key: each for key, each in header.items()}
    return tensors


def _weight_files(checkpoint: Checkpoint) -> list[str]:
    """Names the weight files.

    As in transformers, a single file beats an index, which may be left from an earlier save.
    """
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
