"""What an engine needs from a vision tower, and the memory that one takes. No torch is imported.

A worker has one tower, whole, on rank 0. Its outputs reach the other ranks in the steps' plans.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models import Checkpoint, fetch_weights
from warmfleet.models.files import read_json
from warmfleet.models.images import ImageProcessor, read_image_processor
from warmfleet.models.keys import Json
from warmfleet.models.tensors import TOWER_TENSOR, StoredTensor
from warmfleet.models.vision import Vision

_log = logging.getLogger(__name__)

# Of host memory, for the tower's outputs. Only a single image's may take more.
KEPT_OUTPUT_BYTES = 256 << 20

_HUGE_EDGE = 1 << 14  # Every processor shrinks a picture of this size to the largest that it takes.
# What a layer holds at once for each patch, in multiples of its two widths.
_HIDDEN_COPIES = 12
_MLP_COPIES = 3


class Tower(Protocol):
    """Turns an image's file into the embeddings of its placeholder tokens."""

    @property
    def vision(self) -> Vision:
        """Says how the text model takes those embeddings."""

    @property
    def row_bytes(self) -> int:
        """The size of one placeholder's embeddings."""

    def encode(self, file: bytes, is_wanted: Callable[[], bool]) -> Floats:
        """Returns an image's embeddings, [levels, placeholders, hidden], beside the steps.

        One thread at a time may call it. Once `is_wanted` says no, it soon raises `CancelledError`.
        """

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Loads new weights into host memory, and returns the call that swaps them in."""

    def set_num_threads(self, num_threads: int) -> None:
        """Sets the threads of later images. Any thread may call it, and a GPU ignores it."""


@dataclass(frozen=True, slots=True)
class TowerPlan:
    """Describes a tower that has yet to be loaded."""

    checkpoint: Checkpoint
    processor: ImageProcessor
    keys: Json  # all of config.json

    def cpu_bytes(self) -> int:
        """Returns what the weights, in float32, and the kept outputs take of a CPU's memory.

        Its pool leaves most memory free, so each image's work is checked against what is available.
        """
        return 4 * self._count_weights() + KEPT_OUTPUT_BYTES

    def gpu_bytes(self, item_bytes: int, max_model_len: int) -> int:
        """Estimates what the weights and the largest image's work take of a GPU's memory."""
        num_rows = min(self.processor.layout(_HUGE_EDGE, _HUGE_EDGE, str).num_rows, max_model_len)
        working_bytes = self.working_bytes(num_rows * self._patches_per_row(), item_bytes)
        return item_bytes * self._count_weights() + working_bytes

    def working_bytes(self, num_patches: int, item_bytes: int) -> int:
        """Estimates the most that the layers hold while they encode so many patches."""
        tower = self.keys["vision_config"]
        hidden = tower.get("hidden_size") or self.checkpoint.config.hidden_size
        mlp_size = tower.get("intermediate_size") or 4 * hidden
        per_patch = _HIDDEN_COPIES * hidden + _MLP_COPIES * mlp_size
        if self.keys["model_type"] == "mistral3":  # Pixtral has a mask over all pairs of patches.
            per_patch += num_patches
        return int(item_bytes * num_patches * per_patch)

    def _count_weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in tower_tensors(self.checkpoint).values())

    def _patches_per_row(self) -> int:
        """Returns how many patches the tower merges into one placeholder's embedding."""
        if self.keys["model_type"] == "gemma3":
            return 16
        keys = {**self.keys, **self.keys["vision_config"]}
        sides = (keys.get(name) for name in ("scale_factor", "pooling_kernel_size"))
        return int(next(filter(None, sides), keys.get("spatial_merge_size", 2))) ** 2


def plan_tower(options: EngineOptions, checkpoint: Checkpoint) -> TowerPlan | None:
    """Returns None if the model has no tower, or the worker will get no images."""
    if not options.max_images or checkpoint.pooling is not None:
        return None
    try:
        processor = read_image_processor(checkpoint)
    except ModelError as error:
        warn_of_text_only(error)
        return None
    if processor is None:
        return None
    keys = read_json(checkpoint.name, checkpoint.folder / "config.json") or {}
    return TowerPlan(checkpoint, processor, keys)


def tower_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Lists a checkpoint's tensors that belong to its tower."""
    stored = fetch_weights(checkpoint)
    return {name: tensor for name, tensor in stored.items() if TOWER_TENSOR.match(name)}


def warn_of_text_only(error: ModelError) -> None:
    """Says why a model gets no tower. That is no reason to refuse its texts too."""
    _log.warning("%s Only text is served, and images are refused.", error)
