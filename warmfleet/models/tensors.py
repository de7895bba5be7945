"""Finds tensors in safetensors files.

The safetensors library needs torch for bfloat16 and FP8, and a CPU worker starts without torch.
"""

import contextlib
import json
import math
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from numpy.typing import NDArray

from warmfleet.core.errors import ModelError
from warmfleet.models.files import FileChangedError, FileStamp

NUMPY_TYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": bfloat16,
    "F8_E4M3": float8_e4m3fn,
    "F8_E8M0": float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Without MAP_NORESERVE, which Python names only from 3.13 on, Linux refuses a private map of a file
# that is larger than its memory.
_MAP_FLAGS = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
# How the text model's names start beside a vision tower, in older and newer checkpoints.
# Nemotron's start with `backbone`.
_NESTED = re.compile(r"^(?:model\.)?(?:(?:language|text)_model\.)+(?:model\.)?|^backbone\.")
_MAMBA_EMBEDDING = re.compile(r"^model\.embeddings(?=\.weight$|$)")
# The tensors of a vision tower, and of what joins it to the text model.
TOWER_TENSOR = re.compile(r"(model\.)?(visual|connector|multi_modal_\w+|(embed_)?vision\w*)\.")
# Towers for images and sound, what joins them to the text model, and a head that drafts tokens.
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|mtp|connector|multi_modal_\w+|(embed_)?(vision|audio)\w*)\."
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where one tensor's bytes are, as its file's header says."""

    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int
    num_bytes: int
    stamp: FileStamp  # of the file whose header gave the fields above

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens its file, and raises `FileChangedError` if that is another one by now."""
        try:
            file = self.path.open("rb", buffering=0)
        except FileNotFoundError:
            raise FileChangedError.of(self.path) from None
        with file:
            if FileStamp.of(file.fileno()) != self.stamp:
                raise FileChangedError.of(self.path)
            yield file


class Tensors:
    """A model's tensors by name, as views of their files.

    Only the pages that are touched are read, and a file is open only while a view of it lasts. A
    write to a view never reaches the file, but a write to the file shows in the view. So a model
    copies whatever it keeps.
    """

    def __init__(self, model: str, stored: dict[str, StoredTensor]) -> None:
        self.model = model
        self.stored = stored
        self.used: set[str] = set()
        self._files: WeakValueDictionary[Path, mmap.mmap] = WeakValueDictionary()

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def mapped(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        """Returns a view of a tensor, and notes that it was used. Checks any `shape` given."""
        tensor = self.stored.get(name)
        if tensor is None:
            raise ModelError(f"The weights of {self.model} lack the tensor {name}.")
        if tensor.dtype not in NUMPY_TYPES:
            raise ModelError(
                f"Tensor {name} of {self.model} has the type {tensor.dtype}, "
                "which warmfleet does not implement."
            )
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"Tensor {name} of {self.model} has the shape {list(tensor.shape)}, "
                f"but its config.json calls for {list(shape)}."
            )
        self.used.add(name)
        pages = self._files.get(tensor.path)
        if pages is None:
            with tensor.opened() as file:
                pages = mmap.mmap(file.fileno(), 0, flags=_MAP_FLAGS)
            self._files[tensor.path] = pages
        count = math.prod(tensor.shape)
        flat = np.frombuffer(pages, NUMPY_TYPES[tensor.dtype], count, tensor.offset)
        return flat.reshape(tensor.shape)


def text_model_name(name: str) -> str | None:
    """Returns the name that a tensor would have in a checkpoint of the text model alone.

    Returns None for a part of another model, such as a vision tower.
    """
    name = _NESTED.sub("model.", name).replace("model.lm_head", "lm_head")
    name = _MAMBA_EMBEDDING.sub("model.embed_tokens", name)
    return None if _OTHER_MODELS.match(name) else name


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Lists a safetensors file's tensors, or raises `ModelError` if it is damaged or cut short."""
    try:
        with path.open("rb") as file:
            stamp = FileStamp.of(file.fileno())
            size = stamp.num_bytes
            # The file has the header's length in 8 bytes, the header in JSON, and then the data.
            length = int.from_bytes(file.read(8), "little")
            if length > min(size, _MAX_HEADER_BYTES):
                raise ValueError("no header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {name: _stored(path, stamp, 8 + length, entry) for name, entry in header.items()}
    except OSError as error:
        raise ModelError(f"The weight file {path} cannot be read: {error.strerror}.") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(
            f"The weight file {path} is damaged, or is a Git LFS pointer; download it again."
        ) from None
    needed = max((tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
    if size < needed:
        raise ModelError(
            f"The weight file {path} is truncated ({size:,} of {needed:,} bytes); "
            "delete it and download it again."
        )
    return tensors


def _stored(path: Path, stamp: FileStamp, data_offset: int, entry: dict[str, Any]) -> StoredTensor:
    """Reads one entry of a header, or raises `ValueError`."""
    start, stop = map(int, entry["data_offsets"])
    dtype = str(entry["dtype"])
    shape = tuple(map(int, entry["shape"]))
    if not 0 <= start <= stop:
        raise ValueError("offsets out of order")
    if dtype in NUMPY_TYPES:
        expected = math.prod(shape) * np.dtype(NUMPY_TYPES[dtype]).itemsize
        if stop - start != expected:
            raise ValueError("size and shape disagree")
    return StoredTensor(
        path, dtype, shape, offset=data_offset + start, num_bytes=stop - start, stamp=stamp
    )
