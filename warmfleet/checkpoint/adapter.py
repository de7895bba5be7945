"""Reads a LoRA adapter in PEFT's format, from a folder or the hub, without torch or the model."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from warmfleet.checkpoint import hub
from warmfleet.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from warmfleet.checkpoint.keys import Json
from warmfleet.checkpoint.tensors import NUMPY_TYPES, StoredTensor, read_header, text_model_name
from warmfleet.core.errors import ModelError

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_TYPES = ("F32", "F16", "BF16")
_LARGEST = float(np.finfo(np.float16).max)  # A slot may hold that type.

# Keys that ask for more than a sum of low-rank products, unless they are empty.
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "target_parameters": "changes to experts",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT names the switch of each variant in one of these ways.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_ONLY_FOR_TRAINING = ("eva_config", "megatron_config", "runtime_config")
# With the others, such as PiSSA, PEFT changes the model's own weights when it loads the adapter.
_PLAIN_STARTS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class Factors(NamedTuple):
    """A module's weights gain `scale * up @ down`."""

    down: NDArray[Any]  # [rank, inputs]
    up: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    """In memory, so that no later change to its files can part it from its digest."""

    digest: str  # of what it computes, wherever and in whatever order that is stored
    modules: Mapping[str, Factors]  # by their names in a checkpoint of the text model alone

    @property
    def num_bytes(self) -> int:
        return sum(each.down.nbytes + each.up.nbytes for each in self.modules.values())


class _Settings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = int(_first_match(self.rank_pattern, module, self.r))
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    """A pattern is a regular expression for the last parts of a name."""
    found = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def read_adapter(source: str, max_rank: int) -> Adapter:
    """Raises `ModelError`, before it reads any values, for all but values that are not finite."""
    folder = _folder_of(source)
    if (keys := read_json(source, folder / ADAPTER_CONFIG)) is None:
        raise ModelError(f"Adapter {source} has no {ADAPTER_CONFIG}.")
    settings = _settings_of(source, keys)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ModelError(
            f"Adapter {source} has no {ADAPTER_WEIGHTS} (warmfleet reads only safetensors)."
        )
    stored = {}
    for module, (down, up) in _pairs_of(source, read_header(folder / ADAPTER_WEIGHTS)).items():
        rank, scale = settings.rank_and_scale(module)
        if (down.shape[0], up.shape[1]) != (rank, rank):
            raise ModelError(
                f"Adapter {source} has factors of the shapes {list(down.shape)} and "
                f"{list(up.shape)} for {module}, but its {ADAPTER_CONFIG} gives the rank {rank}."
            )
        if rank > max_rank:
            raise ModelError(
                f"Adapter {source} has the rank {rank} in {module}, "
                f"but --max-lora-rank is {max_rank}."
            )
        if (name := text_model_name(module)) is not None:
            stored[name] = down, up, scale
    if not stored:
        raise ModelError(f"Adapter {source} changes nothing in a text model.")
    digest, modules = hashlib.sha256(), {}
    for name, (down, up, scale) in sorted(stored.items()):
        modules[name] = Factors(
            _values(source, name, down), _values(source, name, up, scale), scale
        )
        digest.update(repr((name, scale, down.dtype, down.shape, up.dtype, up.shape)).encode())
        for values in modules[name][:2]:
            digest.update(xxhash.xxh3_128_digest(values.view(np.uint8).data))
    return Adapter(digest.hexdigest()[:32], modules)


def pack_adapter(adapter: Adapter) -> bytes:
    """For another process of the same fleet: a line of JSON, and then the values."""
    outline, arrays = {}, []
    for name, (down, up, scale) in adapter.modules.items():
        outline[name] = [scale, *([each.dtype.name, each.shape] for each in (down, up))]
        arrays += [down.view(np.uint8).data, up.view(np.uint8).data]
    return b"".join([json.dumps([adapter.digest, outline]).encode(), b"\n", *arrays])


def unpack_adapter(data: bytes | bytearray) -> Adapter:
    """Its arrays are views of `data`."""
    offset, modules = data.index(b"\n") + 1, {}
    digest, outline = json.loads(data[:offset])
    for name, (scale, *layouts) in outline.items():
        arrays = []
        for dtype, shape in layouts:
            arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        modules[name] = Factors(arrays[0], arrays[1], scale)
    return Adapter(digest, modules)


def _folder_of(source: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise ModelError(f"Adapter {source} is a file; give the folder of its {ADAPTER_CONFIG}.")
    if source.startswith(("/", ".", "~")):
        raise ModelError(f"The adapter folder {source} does not exist.")
    return hub.fetch_adapter(source)


def _settings_of(source: str, keys: Json) -> _Settings:
    def refuse(key: str, feature: str = "") -> ModelError:
        return ModelError(
            f"Adapter {source} sets {key} to {keys[key]!r:.80}{feature and f' ({feature})'}, "
            "which warmfleet does not implement."
        )

    for key, allowed in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")):
        if keys.get(key) not in (None, allowed):
            raise refuse(key)
    for key in (key for key, value in keys.items() if value and key not in _Settings.model_fields):
        if key in _FEATURES or (_VARIANT.fullmatch(key) and key not in _ONLY_FOR_TRAINING):
            raise refuse(key, _FEATURES.get(key, ""))
    if str(keys.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise refuse("init_lora_weights", "it needs a changed base; PEFT can convert it to LoRA")
    try:
        settings = _Settings.model_validate({k: v for k, v in keys.items() if v is not None})
        for pattern in (*settings.rank_pattern, *settings.alpha_pattern):
            _first_match({pattern: 0}, "", 0)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} ({first['msg'].lower()})"
    except re.error as error:
        problem = f"rank_pattern or alpha_pattern ({error.msg})"
    else:
        return settings
    raise ModelError(f"The {ADAPTER_CONFIG} of {source} has no valid {problem}.")


def _pairs_of(
    source: str, tensors: Mapping[str, StoredTensor]
) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    sides: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        if (found := _FACTOR.fullmatch(key)) is None:
            raise ModelError(
                f"Adapter {source} has the tensor {key}; warmfleet implements only "
                "lora_A and lora_B of linear layers."
            )
        if tensor.dtype not in _TYPES or len(tensor.shape) != 2 or min(tensor.shape) < 1:
            raise ModelError(
                f"Tensor {key} of adapter {source} is {tensor.dtype} {list(tensor.shape)}, "
                "and not a matrix of 16-bit or 32-bit floats."
            )
        sides.setdefault(found[1], {})[found[2]] = tensor
    for module, pair in sides.items():
        if missing := {"A", "B"} - set(pair):
            raise ModelError(f"Adapter {source} lacks the tensor lora_{missing.pop()} of {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in sides.items()}


def _values(source: str, module: str, tensor: StoredTensor, scale: float = 1) -> NDArray[Any]:
    try:
        data = np.fromfile(tensor.path, np.uint8, tensor.num_bytes, offset=tensor.offset)
        values: NDArray[Any] = data.view(NUMPY_TYPES[tensor.dtype]).reshape(tensor.shape)
    except (OSError, ValueError):
        raise ModelError(f"Adapter {source} changed while it was read.") from None
    if not abs(scale) * float(np.abs(values.astype(np.float32, copy=False)).max()) < _LARGEST:
        raise ModelError(f"Adapter {source} has values in {module} that are not finite in 16 bits.")
    return values
