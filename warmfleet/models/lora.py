"""Reads a LoRA adapter in PEFT's format, from a folder or the hub, without torch or the model."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmfleet.core.errors import ModelError
from warmfleet.models import hub
from warmfleet.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    read_added_tokens,
    read_json,
    unchanged_files,
)
from warmfleet.models.lora_config import AdapterSettings, read_settings
from warmfleet.models.tensors import (
    NUMPY_TYPES,
    TOWER_TENSOR,
    StoredTensor,
    read_header,
    text_model_name,
)

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# A whole tensor: its module, the wrapper that PEFT may have put around that, and its own name.
_WHOLE = re.compile(
    r"(.+?)(?:\.(base_layer|original_module|modules_to_save)(?:\.default)?)?\.(\w+)"
)
_TYPES = ("F32", "F16", "BF16")
_LARGEST = float(np.finfo(np.float16).max)  # A LoRA slot may hold that type.
_ITEMS_AT_ONCE = 1 << 22


class Factors(NamedTuple):
    """The LoRA of one module, whose weights gain `scale * up @ down`.

    An embedding's outputs count as its tokens.
    """

    down: NDArray[Any]  # [rank, inputs]
    up: NDArray[Any]  # [outputs, rank]
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and inputs of the module."""
        return len(self.up), self.down.shape[1]


class SavedTensor(NamedTuple):
    """A whole tensor that takes the place of the model's own.

    In a model whose head is tied to its embedding, a copy (from `modules_to_save`) replaces only
    the one that it is named after. Any other (from `save_embedding_layers`) replaces both.
    """

    values: NDArray[Any]
    is_copy: bool


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter in memory, so that no later change to its files can part it from its digest.

    Modules and tensors have the names that they would have in a checkpoint of the text model alone.
    Saved tensors that are equal, as tied ones are, share one array.
    """

    digest: str  # of what it computes, wherever and in whatever order that is stored
    modules: Mapping[str, Factors]
    saved: Mapping[str, SavedTensor] = field(default_factory=dict)
    added_tokens: Mapping[int, str] = field(default_factory=dict)  # of a tokenizer beside it
    changes_tower: bool = False  # Those changes are left out, so it is fit only for text.


class _StoredFactors(NamedTuple):
    """A module's `lora_A` and `lora_B` in the adapter's file, not yet read."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_of_embedding: bool


class _StoredWhole(NamedTuple):
    """A `SavedTensor` in the adapter's file, not yet read."""

    tensor: StoredTensor
    is_copy: bool


def read_adapter(source: str, max_rank: int) -> Adapter:
    """Reads an adapter, or raises `ModelError`. It checks all it can before it reads values."""
    folder = _folder_of(source).resolve()  # A link to the folder may move meanwhile.
    with unchanged_files([folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]):
        return _read_folder(source, folder, max_rank)


def _read_folder(source: str, folder: Path, max_rank: int) -> Adapter:
    keys = read_json(source, folder / ADAPTER_CONFIG)
    if keys is None:
        raise ModelError(f"Adapter {source} has no {ADAPTER_CONFIG}.")
    settings = read_settings(source, keys)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ModelError(
            f"Adapter {source} has no {ADAPTER_WEIGHTS} (warmfleet reads only safetensors)."
        )
    tensors = read_header(folder / ADAPTER_WEIGHTS)
    factors = _find_factors(source, tensors, settings, max_rank)
    wholes = _find_whole_tensors(source, tensors, settings)
    if not factors and not wholes:
        raise ModelError(f"Adapter {source} changes nothing in a text model.")
    # Trainers often add a token for padding, which no prompt or answer ever holds.
    added_tokens = read_added_tokens(source, folder, with_padding=False)

    # The digest enters the hashes of stored blocks, so what it covers must never change.
    digest = hashlib.sha256()
    modules = _read_factors(source, factors, digest.update)
    saved = _read_whole_tensors(source, wholes, digest.update)
    changes_tower = any(_changes_tower(source, *each) for each in tensors.items())
    return Adapter(digest.hexdigest()[:32], modules, saved, added_tokens, changes_tower)


def _changes_tower(source: str, key: str, tensor: StoredTensor) -> bool:
    """Says whether one of an adapter's tensors changes what a vision tower makes of an image."""
    if not TOWER_TENSOR.match(key.removeprefix(_PREFIX)):
        return False
    if _FACTOR.fullmatch(key) is None:
        return ".original_module." not in key
    # `q_proj` names the tower's modules too, but training on text leaves their `lora_B` at zero.
    is_b = key.endswith((".lora_B.weight", ".lora_embedding_B"))
    return is_b and bool(_values(source, key, tensor).any())


def _read_factors(
    source: str, factors: Mapping[str, _StoredFactors], add_to_digest: Callable[[bytes], None]
) -> dict[str, Factors]:
    modules = {}
    for name, (a, b, scale, is_of_embedding) in sorted(factors.items()):
        down = _values(source, name, a)
        up = _values(source, name, b, scale)
        add_to_digest(repr((name, scale, a.dtype, a.shape, b.dtype, b.shape)).encode())
        add_to_digest(_content_digest(down) + _content_digest(up))
        if is_of_embedding:  # PEFT stores the factors of the table's transpose.
            add_to_digest(b"transposed")
            modules[name] = Factors(down=up.T.copy(), up=down.T.copy(), scale=scale)
        else:
            modules[name] = Factors(down, up, scale)
    return modules


def _read_whole_tensors(
    source: str, wholes: Mapping[str, _StoredWhole], add_to_digest: Callable[[bytes], None]
) -> dict[str, SavedTensor]:
    saved = {}
    distinct: dict[bytes, NDArray[Any]] = {}  # by content, so that equal tensors share an array
    for name, (tensor, is_copy) in sorted(wholes.items()):
        values = _values(source, name, tensor)
        content = repr((tensor.dtype, tensor.shape)).encode() + _content_digest(values)
        add_to_digest(repr((name, is_copy)).encode() + content)
        saved[name] = SavedTensor(distinct.setdefault(content, values), is_copy)
    return saved


def pack_adapter(adapter: Adapter) -> bytes:
    """Packs an adapter for another process of its fleet: a line of JSON, then the values."""
    arrays: dict[int, NDArray[Any]] = {}  # by identity, so that a shared one is sent once
    numbers: dict[int, int] = {}

    def number_of(array: NDArray[Any]) -> int:
        arrays[id(array)] = array
        return numbers.setdefault(id(array), len(numbers))

    outline = {
        "digest": adapter.digest,
        "modules": {
            name: [number_of(down), number_of(up), scale]
            for name, (down, up, scale) in adapter.modules.items()
        },
        "saved": {
            name: [number_of(values), is_copy] for name, (values, is_copy) in adapter.saved.items()
        },
        "added_tokens": list(adapter.added_tokens.items()),
        "changes_tower": adapter.changes_tower,
        "arrays": [[each.dtype.name, each.shape] for each in arrays.values()],
    }
    contents = (each.view(np.uint8).data for each in arrays.values())
    return b"".join([json.dumps(outline).encode(), b"\n", *contents])


def unpack_adapter(data: bytes | bytearray) -> Adapter:
    """Returns the adapter that was packed. Its arrays are views of `data`."""
    offset = data.index(b"\n") + 1
    outline = json.loads(data[:offset])
    arrays = []
    for dtype, shape in outline["arrays"]:
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape))
        offset += arrays[-1].nbytes
    modules = {
        name: Factors(arrays[down], arrays[up], scale)
        for name, (down, up, scale) in outline["modules"].items()
    }
    saved = {
        name: SavedTensor(arrays[number], is_copy)
        for name, (number, is_copy) in outline["saved"].items()
    }
    added_tokens = dict(outline["added_tokens"])
    return Adapter(outline["digest"], modules, saved, added_tokens, outline["changes_tower"])


def _folder_of(source: str) -> Path:
    """Returns an adapter's folder, after downloading it if `source` is a name on the hub."""
    folder = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise ModelError(f"Adapter {source} is a file; give the folder of its {ADAPTER_CONFIG}.")
    if source.startswith(("/", ".", "~")):
        raise ModelError(f"The adapter folder {source} does not exist.")
    return hub.fetch_adapter(source)


def _find_factors(
    source: str, tensors: Mapping[str, StoredTensor], settings: AdapterSettings, max_rank: int
) -> dict[str, _StoredFactors]:
    """Pairs the low-rank factors of each module of the text model, and checks their ranks."""
    sides: dict[str, dict[str, StoredTensor]] = {}
    embeddings = set()
    for key, tensor in tensors.items():
        if found := _FACTOR.fullmatch(key.removeprefix(_PREFIX)):
            _check_floats(source, key, tensor, is_matrix=True)
            module, linear_side, embedding_side = found.groups()
            sides.setdefault(module, {})[linear_side or embedding_side] = tensor
            if embedding_side:
                embeddings.add(module)

    factors = {}
    for module, pair in sides.items():
        if missing := {"A", "B"} - set(pair):
            raise ModelError(f"Adapter {source} lacks the tensor lora_{missing.pop()} of {module}.")
        a = pair["A"]  # [rank, inputs]
        b = pair["B"]  # [outputs, rank]
        rank, scale = settings.rank_and_scale(module)
        if (a.shape[0], b.shape[1]) != (rank, rank):
            raise ModelError(
                f"Adapter {source} has factors of the shapes {list(a.shape)} and "
                f"{list(b.shape)} for {module}, but its {ADAPTER_CONFIG} gives the rank {rank}."
            )
        if rank > max_rank:
            raise ModelError(
                f"Adapter {source} has the rank {rank} in {module}, "
                f"but --max-lora-rank is {max_rank}."
            )
        name = text_model_name(module)
        if name is not None:
            factors[name] = _StoredFactors(a, b, scale, is_of_embedding=module in embeddings)
    return factors


def _find_whole_tensors(
    source: str, tensors: Mapping[str, StoredTensor], settings: AdapterSettings
) -> dict[str, _StoredWhole]:
    """Finds the other tensors of the text model. Only a built model can say if it has them."""
    wholes = {}
    for key, tensor in tensors.items():
        if _FACTOR.fullmatch(key):
            continue
        found = _WHOLE.fullmatch(key.removeprefix(_PREFIX))
        if found is None or ".lora_" in key:
            raise ModelError(
                f"Adapter {source} has the tensor {key}, which warmfleet does not implement."
            )
        module, wrapper, parameter = found.groups()
        name = text_model_name(f"{module}.{parameter}")
        # Beside a module's trained copy, PEFT may save the original, which it never runs.
        if name is None or wrapper == "original_module":
            continue
        _check_floats(source, key, tensor, is_matrix=False)
        # It may also save the copy twice, and then loads the one whose name has no wrapper.
        if name not in wholes or wrapper is None:
            is_copy = wrapper == "modules_to_save" or settings.trains_a_copy(module)
            wholes[name] = _StoredWhole(tensor, is_copy)
    return wholes


def _check_floats(source: str, key: str, tensor: StoredTensor, is_matrix: bool) -> None:
    has_shape = len(tensor.shape) == 2 if is_matrix else len(tensor.shape) > 0
    if tensor.dtype not in _TYPES or not has_shape or min(tensor.shape) < 1:
        raise ModelError(
            f"Tensor {key} of adapter {source} is {tensor.dtype} {list(tensor.shape)}, "
            f"and not {'a matrix' if is_matrix else 'an array'} of 16-bit or 32-bit floats."
        )


def _values(source: str, name: str, tensor: StoredTensor, scale: float = 1) -> NDArray[Any]:
    """Copies a tensor out of its file, and refuses values that overflow once they are scaled."""
    try:
        data = np.fromfile(tensor.path, np.uint8, tensor.num_bytes, offset=tensor.offset)
        values: NDArray[Any] = data.view(NUMPY_TYPES[tensor.dtype]).reshape(tensor.shape)
    except (OSError, ValueError):
        raise ModelError(f"Adapter {source} changed while it was read.") from None
    # An embedding can take gigabytes, so it is widened a part at a time.
    for start in range(0, values.size, _ITEMS_AT_ONCE):
        part = values.reshape(-1)[start : start + _ITEMS_AT_ONCE].astype(np.float32, copy=False)
        if not abs(scale) * float(np.abs(part).max()) < _LARGEST:
            raise ModelError(
                f"Adapter {source} has values in {name} that are not finite in 16 bits."
            )
    return values


def _content_digest(values: NDArray[Any]) -> bytes:
    return xxhash.xxh3_128_digest(values.view(np.uint8).data)
