"""What each family makes of an image: its placeholder tokens, and the inputs of its vision tower.

The two halves run in different processes. A gateway needs only the placeholders, which follow from
the image's size by the arithmetic here. A worker needs the inputs, and only for an image that its
cache lacks. It gets them from transformers' own image processor, which imports torch.

A chat template writes one *marker* token for an image, and the layout takes its place. For
Mistral, and an image of two rows of three patches:

    [IMG]  ->  [IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]
"""

import functools
import hashlib
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.models.checkpoint import Checkpoint
from warmfleet.models.files import read_json
from warmfleet.models.image_files import decode_image
from warmfleet.models.keys import Json

# Returns the text of a token id.
Spell: TypeAlias = Callable[[int], str]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """Says how one image stands in a prompt."""

    text: str  # what takes the marker's place
    num_rows: int  # of the tower's output; each takes the place of one placeholder token
    grid: tuple[int, ...] = ()  # the placeholders' rows and columns, if positions follow them


class ImageProcessor(ABC):
    """Holds one model's settings for images. Threads may share it."""

    BACKEND: ClassVar[str]  # the class of transformers that preprocesses, with Pillow alone
    DEFAULTS: ClassVar[Json]  # that class's, for the settings that a layout depends on

    def __init__(self, token_id: int, config: Json, prompt_settings: Json, settings: Json) -> None:
        """Takes the placeholder's id, config.json, and the two processors' settings."""
        self.token_id = token_id
        self._config = config
        self._prompt_settings = prompt_settings
        self._settings = {**self.DEFAULTS, **_without_nulls(settings)}

    @property
    def marker_id(self) -> int:
        """The token that a chat template writes for an image."""
        return self.token_id

    @functools.cached_property
    def digest(self) -> bytes:
        """Names all that turns a file into keys and values, but for the weights."""
        # Saving a model again changes the version, and must not change its hashes.
        config = {key: each for key, each in self._config.items() if key != "transformers_version"}
        described = json.dumps([config, self._prompt_settings, self._settings], sort_keys=True)
        return hashlib.sha256(described.encode()).digest()

    @abstractmethod
    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        """Returns the placeholders of an upright picture of this size."""

    def preprocess(self, file: bytes) -> dict[str, NDArray[Any]]:
        """Decodes an image, and returns what transformers' processor gives for it alone."""
        inputs = self._backend(images=[decode_image("image", file)], return_tensors="np")
        return {name: np.asarray(value) for name, value in inputs.items()}

    @functools.cached_property
    def _backend(self) -> Any:
        import transformers

        return getattr(transformers, self.BACKEND).from_dict(self._backend_settings())

    def _backend_settings(self) -> Json:
        """Returns the settings as transformers' processor of prompts would pass them on."""
        return self._settings

    def _token_id(self, name: str, default: int) -> int:
        """Returns the id that config.json gives a token, under either of its keys."""
        return int(self._config.get(f"{name}_id") or self._config.get(f"{name}_index") or default)


class TiledImages(ImageProcessor):
    """SmolVLM and Idefics 3: square tiles of the picture, and then all of it as one more tile."""

    BACKEND = "Idefics3ImageProcessorPil"
    DEFAULTS: ClassVar[Json] = {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }
    _BORDER = "<fake_token_around_image>"
    _MAX_EDGE = 4096

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        rows_per_tile = self._prompt_settings.get("image_seq_len", 169)
        tile = spell(self.token_id) * rows_per_tile
        whole = f"{self._BORDER}<global-img>{tile}{self._BORDER}"
        num_across, num_down = self._count_tiles(width, height)
        if num_across * num_down == 1 or not self._settings["do_image_splitting"]:
            return ImageLayout(whole, rows_per_tile)
        lines = [
            "".join(
                f"{self._BORDER}<row_{row}_col_{column}>{tile}"
                for column in range(1, num_across + 1)
            )
            for row in range(1, num_down + 1)
        ]
        text = "\n".join([*lines, "", whole])
        return ImageLayout(text, (num_down * num_across + 1) * rows_per_tile)

    def _count_tiles(self, width: int, height: int) -> tuple[int, int]:
        """Returns how many tiles lie across the picture, and how many down it."""
        edge = self._settings["size"]["longest_edge"]
        if edge > self._MAX_EDGE:
            raise ValueError(f"its longest_edge is over {self._MAX_EDGE}")
        # The picture is scaled to `edge`, with an even shorter side, and then up to whole tiles.
        shorter = self._shorter_side(width, height, edge)
        shorter = max(shorter + shorter % 2, 1)
        width, height = (edge, shorter) if width >= height else (shorter, edge)
        tile = self._settings["max_image_size"]["longest_edge"]
        num_long = math.ceil(max(width, height) / tile)
        num_short = math.ceil(self._shorter_side(width, height, num_long * tile) / tile)
        return (num_long, num_short) if width >= height else (num_short, num_long)

    @staticmethod
    def _shorter_side(width: int, height: int, longer: int) -> int:
        """Scales a picture's shorter side. A wide one and a tall one round differently."""
        ratio = width / height
        return int(longer / ratio) if width >= height else int(longer * ratio)


class QwenImages(ImageProcessor):
    """Qwen2.5-VL and later: the picture near its own size, with a token for each square of it."""

    BACKEND = "Qwen2VLImageProcessorPil"
    DEFAULTS: ClassVar[Json] = {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 1280 * 28 * 28},
        "patch_size": 14,
        "merge_size": 2,
    }

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        settings = self._settings
        # Whatever their names say, the two "edges" bound the area.
        min_pixels = settings.get("min_pixels") or settings["size"]["shortest_edge"]
        max_pixels = settings.get("max_pixels") or settings["size"]["longest_edge"]
        side = settings["patch_size"] * settings["merge_size"]
        grid = [round(length / side) for length in (height, width)]
        num_pixels = math.prod(grid) * side * side
        if num_pixels > max_pixels:
            shrink = math.sqrt(height * width / max_pixels)
            grid = [max(math.floor(length / shrink / side), 1) for length in (height, width)]
        elif num_pixels < min_pixels:
            grow = math.sqrt(min_pixels / (height * width))
            grid = [math.ceil(length * grow / side) for length in (height, width)]
        num_rows = math.prod(grid)
        return ImageLayout(spell(self.token_id) * num_rows, num_rows, tuple(grid))


class Gemma3Images(ImageProcessor):
    """Gemma 3: every picture is squeezed into one square."""

    BACKEND = "Gemma3ImageProcessorPil"
    DEFAULTS: ClassVar[Json] = {}

    @property
    def marker_id(self) -> int:
        return self._token_id("boi_token", 255_999)

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        num_rows = self._prompt_settings.get("image_seq_length", 256)
        placeholders = spell(self.token_id) * num_rows
        closer = spell(self._token_id("eoi_token", 256_000))
        return ImageLayout(f"\n\n{spell(self.marker_id)}{placeholders}{closer}\n\n", num_rows)

    def _backend_settings(self) -> Json:
        return {**self._settings, "do_pan_and_scan": False}


class Gemma4Images(ImageProcessor):
    """Gemma 4: the picture is scaled, in its own shape, to fill a budget of tokens."""

    BACKEND = "Gemma4ImageProcessorPil"
    DEFAULTS: ClassVar[Json] = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}

    @property
    def _side(self) -> int:
        """The pixels along one token's square."""
        return int(self._settings["patch_size"] * self._settings["pooling_kernel_size"])

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        budget = self._settings["max_soft_tokens"]
        scale = math.sqrt(budget * self._side**2 / (width * height))
        num_rows = math.prod(math.floor(scale * length / self._side) for length in (width, height))
        if num_rows == 0:  # The picture is thinner than a square, and becomes one line of them.
            num_rows = min(max(width, height) // min(width, height), budget)
        opener = spell(self._token_id("boi_token", 255_999))
        closer = spell(self._token_id("eoi_token", 258_882))
        return ImageLayout(opener + spell(self.token_id) * num_rows + closer, num_rows)


class Gemma4UnifiedImages(Gemma4Images):
    """The Gemma 4 that has no tower, and embeds each token's whole square of pixels."""

    def _backend_settings(self) -> Json:
        # Its own class needs torchvision, and merges small patches into just these large ones.
        return {**self._settings, "patch_size": self._side, "pooling_kernel_size": 1}


class PixtralImages(ImageProcessor):
    """Mistral Small 3: lines of squares, of a picture that is shrunk only if it is too large."""

    BACKEND = "PixtralImageProcessorPil"
    DEFAULTS: ClassVar[Json] = {"size": {"longest_edge": 1024}}

    @property
    def _side(self) -> int:
        """The pixels along one token's square."""
        settings = self._prompt_settings
        return int(settings.get("patch_size", 16) * settings.get("spatial_merge_size", 1))

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        shrink = max(max(width, height) / self._settings["size"]["longest_edge"], 1)
        num_across = math.ceil(math.floor(width / shrink) / self._side)
        num_down = math.ceil(math.floor(height / shrink) / self._side)
        line_end = self._prompt_settings.get("image_break_token", "[IMG_BREAK]")
        closer = self._prompt_settings.get("image_end_token", "[IMG_END]")
        lines = [spell(self.token_id) * num_across] * num_down
        return ImageLayout(line_end.join(lines) + closer, num_across * num_down)

    def _backend_settings(self) -> Json:
        return {**self._settings, "patch_size": self._side}


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), TiledImages),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QwenImages),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QwenImages),
    "gemma3": Gemma3Images,
    "gemma4": Gemma4Images,
    "gemma4_unified": Gemma4UnifiedImages,
    "mistral3": PixtralImages,
}


def read_image_processor(checkpoint: Checkpoint) -> ImageProcessor | None:
    """Reads a model's settings for images.

    Returns None if it has no tower, or no settings that we can follow. It then still serves text.
    """
    vision = checkpoint.config.vision
    if vision is None:
        return None

    def read(name: str) -> dict[str, Any]:
        return _without_nulls(read_json(checkpoint.name, checkpoint.folder / name) or {})

    config = read("config.json")
    prompt_settings = read("processor_config.json")
    # Newer releases of transformers save both processors' settings in the first file.
    settings = prompt_settings.pop("image_processor", None) or read("preprocessor_config.json")
    if not settings:
        return None
    try:
        if settings.get("do_resize") is False or settings.get("do_center_crop"):
            raise ValueError("it must resize, and must not crop")
        kind = _PROCESSORS[config["model_type"]]
        processor = kind(vision.token_id, config, prompt_settings, settings)
        processor.layout(640, 480, str)  # A wrong setting should show now, not in a request.
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        _log.warning("%s reads only text, for its image processor: %s.", checkpoint.name, cause)
        return None
    return processor


def _without_nulls(settings: Json) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
