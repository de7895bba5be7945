"""Runs a model's vision tower through transformers' modules, one image at a time.

An image's embeddings enter cached blocks, so they must be the same bits whenever it is encoded. So
images are never batched. On a CPU they must not depend on the number of threads either, as torch's
own results do. So torch gets one thread, and the heavy operations are cut into parts of fixed
sizes, which our own threads share.
"""

import contextlib
import copy
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import InvalidRequestError, ModelError
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.models import Checkpoint
from warmfleet.models.tensors import Tensors
from warmfleet.models.traced import describe_failure
from warmfleet.workers.runner.machine import host_memory
from warmfleet.workers.runner.memory import size_text
from warmfleet.workers.runner.tower import TowerPlan, tower_tensors, warn_of_text_only

_PART_ROWS = 256
_PART_COLUMNS = 1024
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TEXT_MODELS = ("language_model", "text_model")  # as a whole model calls that part of itself
# Those of a processor's outputs that a tower takes.
_INPUT_NAMES = frozenset(
    ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids")
)
_setting_threads = threading.Lock()


def start_tower(plan: TowerPlan, gpu_dtype: str | None, num_threads: int) -> "TorchTower | None":
    """Loads a tower onto rank 0's GPU in that type, or with None onto the CPU in float32.

    Returns None, with a warning, if the checkpoint has no tower that can run.
    """
    where = torch.device("cpu" if gpu_dtype is None else "cuda:0")
    try:
        return TorchTower(plan, where, getattr(torch, gpu_dtype or "float32"), num_threads)
    except ModelError as error:
        warn_of_text_only(error)
        return None


class TorchTower:
    """Is the `Tower` of every device."""

    def __init__(
        self, plan: TowerPlan, where: torch.device, dtype: torch.dtype, num_threads: int
    ) -> None:
        """Loads the tower, or raises `ModelError`."""
        vision = plan.checkpoint.config.vision
        assert vision is not None
        self.vision = vision
        self.row_bytes = 4 * vision.num_levels * plan.checkpoint.config.hidden_size
        self._plan = plan
        self._where = where
        self._dtype = dtype
        self._main_thread = _torch_threads(1)  # It runs the modules, and hands out their parts.
        self._threads = _torch_threads(num_threads)
        self._stream = torch.cuda.Stream(where) if where.type == "cuda" else None
        self._place(_load(plan, plan.checkpoint, dtype))

    def encode(self, file: bytes, is_wanted: Callable[[], bool]) -> Floats:
        """Returns an image's embeddings: [levels, placeholders, hidden]."""
        model = self._model  # It may be swapped meanwhile.
        inputs = self._plan.processor.preprocess(file)
        if self._stream is not None:
            # On a stream of its own, it neither waits for the steps nor holds them up.
            with torch.cuda.stream(self._stream), _Stoppable(is_wanted):
                return self._run(model, inputs)

        if inputs["pixel_values"].ndim == 5:  # [1, tiles, channels, height, width]
            return self._run_tiles(model, inputs, is_wanted)
        self._check_room(model, inputs["pixel_values"].size)

        def run() -> Floats:
            with _InFixedParts(is_wanted, self._threads):
                return self._run(model, inputs)

        return self._main_thread.submit(run).result()

    def stage_weights(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Loads new weights into host memory, and returns the call that swaps them in."""
        model = _load(self._plan, checkpoint, self._dtype)
        return lambda: self._place(model)

    def set_num_threads(self, num_threads: int) -> None:
        """Sets the threads of later images."""
        self._threads = _torch_threads(num_threads)

    def _place(self, model: Any) -> None:
        self._model = None  # A GPU has no room for two.
        self._model = model.to(self._where)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._where))

    def _run(self, model: Any, inputs: Mapping[str, Any]) -> Floats:
        """Takes one image's inputs, or one tile's, through the tower and its projection."""
        arguments = {}
        for name in _INPUT_NAMES & inputs.keys():
            # This copies, since a product's rounding may depend on where its inputs lie.
            tensor = torch.tensor(inputs[name], device=self._where)
            arguments[name] = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        output = model.get_image_features(**arguments, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # Each level lists the images, of which there is one.
        embeddings: Floats = torch.stack([level[0] for level in levels]).float().cpu().numpy()
        return embeddings

    def _run_tiles(
        self, model: Any, inputs: Mapping[str, Any], is_wanted: Callable[[], bool]
    ) -> Floats:
        """Encodes SmolVLM's tiles, which do not see each other, each on one thread."""

        def run(index: int) -> Floats:
            tile = {name: inputs[name][:, index, None] for name in _INPUT_NAMES & inputs.keys()}
            with _Stoppable(is_wanted):
                return self._run(model, tile)

        num_tiles = inputs["pixel_values"].shape[1]
        return np.concatenate(list(self._threads.map(run, range(num_tiles))), axis=1)

    def _check_room(self, model: Any, num_values: int) -> None:
        """Refuses an image whose encoding would run the machine out of memory."""
        tower = model.config.vision_config
        patch_size = getattr(tower, "patch_size", 16)
        patch_values = 3 * patch_size**2 * getattr(tower, "temporal_patch_size", 1)
        needed = self._plan.working_bytes(num_values // patch_values, self._dtype.itemsize)
        available = host_memory().available
        if needed > available:
            raise InvalidRequestError(
                "image",
                f"takes about {size_text(needed)} to encode, but the worker's machine has "
                f"{size_text(available)} available; send a smaller one",
            )


class _Stoppable(TorchFunctionMode):
    """Ends this thread's work at its next operation, once nobody wants the result."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._is_wanted = is_wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_wanted():
            raise CancelledError
        return self._replacement_of(func)(*args, **(kwargs or {}))

    def _replacement_of(self, function: Any) -> Any:
        return function


class _InFixedParts(_Stoppable):
    """Also cuts products and attention into parts whose sizes are fixed, and gives them out."""

    def __init__(self, is_wanted: Callable[[], bool], threads: ThreadPoolExecutor) -> None:
        super().__init__(is_wanted)
        self._threads = threads

    def _replacement_of(self, function: Any) -> Any:
        if function is functional.linear:
            return self._linear
        if function is functional.scaled_dot_product_attention:
            return self._attention
        return function

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        out = flat.new_empty(len(flat), len(weight))

        def multiply(part: tuple[slice, slice]) -> None:
            rows, columns = part
            own_bias = None if bias is None else bias[columns]
            out[rows, columns] = functional.linear(flat[rows], weight[columns], own_bias)

        parts = itertools.product(_cut(len(flat), _PART_ROWS), _cut(len(weight), _PART_COLUMNS))
        list(self._threads.map(multiply, parts))
        return out.view(*x.shape[:-1], len(weight))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **rest: Any,
    ) -> Tensor:
        assert not rest.get("is_causal"), "A part of the queries would be masked as if it were all."

        def attend(rows: slice) -> Tensor:
            mask = attn_mask
            if mask is not None and mask.shape[-2] > 1:
                mask = mask[..., rows, :]
            part = query[..., rows, :]
            return functional.scaled_dot_product_attention(part, key, value, mask, **rest)

        parts = _cut(query.shape[-2], _PART_ROWS)
        return torch.cat(list(self._threads.map(attend, parts)), dim=-2)


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _torch_threads(count: int) -> ThreadPoolExecutor:
    """Returns threads on each of which torch starts no others."""
    return ThreadPoolExecutor(count, "warmfleet-tower", _use_one_thread)


def _use_one_thread() -> None:
    """Makes torch compute on the calling thread alone, and leaves other threads as they were."""
    with _setting_threads:
        before = torch.get_num_threads()
        if before > 1:
            torch.set_num_threads(1)
            # That has also set what new threads start with, which another thread can set back.
            in_daemon_thread(lambda: torch.set_num_threads(before)).result()


def _load(plan: TowerPlan, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Has transformers build the planned model without its text model, from these weights."""
    state = _read_tensors(checkpoint, dtype)
    try:
        config = _config_of_tower(plan)
        with _loading_quietly():
            model, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except MemoryError:
        raise
    except Exception as error:  # transformers can raise anything.
        problem = describe_failure(error)
        raise ModelError(
            f"The vision tower of {checkpoint.name} cannot load: {problem}."
        ) from error
    misshapen = [each[0] for each in report["mismatched_keys"]]
    for name in sorted([*report["missing_keys"], *misshapen]):
        if not name.startswith(_TEXT_MODELS):
            raise ModelError(
                f"The vision tower of {checkpoint.name} lacks the tensor {name}, in the shape that "
                "its config.json calls for."
            )
    return model.eval().requires_grad_(False)


def _read_tensors(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Tensor]:
    """Copies the tower's tensors out of their files, whose later changes a view would follow."""
    tensors = Tensors(checkpoint.name, tower_tensors(checkpoint))
    state = {}
    for name, stored in tensors.stored.items():
        if stored.dtype not in _FLOAT_TYPES:
            raise ModelError(
                f"The vision tower of {checkpoint.name} is quantized, which warmfleet does not "
                f"implement: its tensor {name} has the type {stored.dtype}."
            )
        data = torch.from_numpy(tensors.mapped(name).reshape(-1).view(np.uint8))
        state[name] = data.clone().view(_FLOAT_TYPES[stored.dtype]).view(stored.shape).to(dtype)
    return state


def _config_of_tower(plan: TowerPlan) -> Any:
    """Returns the model's config, with no sound and a text model of next to no weights."""
    keys = {key: each for key, each in plan.keys.items() if key != "quantization_config"}
    config: Any = transformers.CONFIG_MAPPING[keys["model_type"]].from_dict(copy.deepcopy(keys))
    if getattr(config, "audio_config", None) is not None:
        config.audio_config = None
    text = config.text_config
    text.num_hidden_layers = 0
    text.vocab_size = 1
    text.pad_token_id = None
    if getattr(text, "hidden_size_per_layer_input", 0):
        text.hidden_size_per_layer_input = 0
    return config


@contextlib.contextmanager
def _loading_quietly() -> Iterator[None]:
    """Keeps transformers from drawing progress, and from reporting the text model as missing."""
    settings: Any = transformers.logging
    verbosity = settings.get_verbosity()
    had_bars = settings.is_progress_bar_enabled()
    settings.set_verbosity(logging.ERROR)
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if had_bars:
            settings.enable_progress_bar()
