"""Ties a model's identity to the bytes that are loaded.

A model is read twice: once to name it, and once to load it. If a file were replaced in between, the
blocks of the new weights would be shared, and stored on disk, under the name of the old ones. So
both reads use one listing of the files, and a load during which any of them changed is refused.

New weights for a running fleet are loaded in the same way, once they are known to fit.
"""

import contextlib
import hashlib
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from ml_dtypes import finfo

from warmfleet.core.errors import ModelError
from warmfleet.core.spec import FleetSpec
from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.files import (
    WEIGHTS,
    WEIGHTS_INDEX,
    FileChangedError,
    read_json,
    unchanged_files,
    vocabulary_files,
)
from warmfleet.models.identity import (
    Contents,
    arithmetic_digest,
    fingerprint,
    sampled_fingerprint,
    whole_contents,
)
from warmfleet.models.quantized import KV_SCALE
from warmfleet.models.tensors import NUMPY_TYPES, StoredTensor, Tensors
from warmfleet.models.tokenizer import load_tokenizer

# A file that was written this recently may change again and keep its stamp: a file system's clock
# can be coarse, and a page of a memory map counts as changed only once until it is flushed.
_SETTLED_AFTER_NS = 60 * 10**9

_FLOATS = ("F32", "F16", "BF16", "F8_E4M3")
_ITEMS_AT_ONCE = 1 << 22  # bounds the temporaries of the check for finite values
# Keys of config.json that say how it was saved, and not what the model computes.
_SAVING_KEYS = {"dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache"}


@dataclass(frozen=True, slots=True)
class IdentifiedModel:
    """A checkpoint, with the names that `models/identity.py` gives its present files."""

    checkpoint: Checkpoint  # to load from; it is bound to the files that were named
    fingerprint: str
    sampled_fingerprint: str
    arithmetic_digest: str
    scales_kv: bool = False  # whether it has scales that change the bytes of an FP8 cache

    def named_in(self, spec: FleetSpec) -> FleetSpec:
        """Returns `spec` with this model's names."""
        digest = self.arithmetic_digest
        if self.scales_kv and spec.kv_dtype.endswith("fp8"):
            # The disk may have blocks of these very weights that were stored without their scales.
            digest = hashlib.sha256(f"{digest} scaled".encode()).hexdigest()
        return replace(
            spec,
            model_fingerprint=self.fingerprint,
            sampled_fingerprint=self.sampled_fingerprint,
            arithmetic_digest=digest,
        )


class LoadingRanks(Protocol):
    """The ranks of one worker, which load a model at the same time."""

    rank: int

    def share(self, value: Any) -> list[Any]:
        """Waits for all ranks, and returns each one's value as JSON carries it."""


class _OneRank:
    """The ranks of a worker that has only one."""

    rank = 0

    def share(self, value: Any) -> list[Any]:
        return [value]


@contextlib.contextmanager
def identified(
    checkpoint: Checkpoint, ranks: LoadingRanks | None = None
) -> Iterator[IdentifiedModel]:
    """Names a model for the block to load, and raises `FileChangedError` if its files change.

    What the block loads must be a copy, since a view of a file would follow later writes.
    """
    ranks = ranks or _OneRank()
    # A link such as `latest` may come to point elsewhere, which then does not disturb this load.
    folder = checkpoint.folder.resolve()
    checkpoint = replace(checkpoint, folder=folder)
    fetch_weights(checkpoint)  # A download changes the folder, so it comes before the watch.
    descriptions = [folder / name for name in ("config.json", WEIGHTS, WEIGHTS_INDEX)]
    with unchanged_files([*descriptions, *vocabulary_files(folder)]):
        tensors = fetch_weights(checkpoint)
        with unchanged_files({tensor.path for tensor in tensors.values()}):
            # The ranks of one machine each digest a part of the tensors, and then swap digests.
            readers = _ranks_with_the_same_files(tensors, ranks)
            own_part = _part_of(tensors, readers.index(ranks.rank), len(readers))
            unsettled = _recently_written(own_part)
            contents = _joined(whole_contents(own_part), readers, ranks)
            checkpoint = replace(checkpoint, tensors=tensors)
            yield IdentifiedModel(
                checkpoint,
                fingerprint=fingerprint(checkpoint, contents),
                sampled_fingerprint=sampled_fingerprint(checkpoint, contents),
                arithmetic_digest=arithmetic_digest(checkpoint, contents),
                scales_kv=_has_kv_scales(checkpoint, tensors),
            )
            ranks.share("loaded")  # This rank's part is checked for the others too.
            # The stamp of a fresh file proves nothing, so its tensors are read once more.
            for name, digest in whole_contents(unsettled).items():
                if digest != contents[name]:
                    raise FileChangedError.of(tensors[name].path)


def _has_kv_scales(checkpoint: Checkpoint, tensors: dict[str, StoredTensor]) -> bool:
    """Says whether any layer's scales are other than 1. transformers' modules apply none."""
    if checkpoint.config.is_traced:
        return False
    mapped = Tensors(checkpoint.name, tensors).mapped
    return any((mapped(name) != 1).any() for name in tensors if KV_SCALE.search(name))


def _ranks_with_the_same_files(
    tensors: Mapping[str, StoredTensor], ranks: LoadingRanks
) -> list[int]:
    """Returns the ranks that can divide the reading with this one, which is among them.

    Another machine may have other bytes at the same path, so each machine reads the whole model.
    """
    files = sorted({(tensor.path, tensor.stamp) for tensor in tensors.values()})
    own_view = repr((socket.gethostname(), files))
    return [rank for rank, view in enumerate(ranks.share(own_view)) if view == own_view]


def _part_of(
    tensors: Mapping[str, StoredTensor], index: int, num_parts: int
) -> dict[str, StoredTensor]:
    """Returns part number `index` of the tensors."""
    # Dealing them out in the order of their sizes makes the parts about equal.
    names = sorted(tensors, key=lambda name: (tensors[name].num_bytes, name))
    own_names = set(names[index::num_parts])
    # They keep the order of their files, in which a disk reads them fastest.
    return {name: tensor for name, tensor in tensors.items() if name in own_names}


def _recently_written(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    since_ns = time.time_ns() - _SETTLED_AFTER_NS
    return {name: each for name, each in tensors.items() if each.stamp.changed_ns > since_ns}


def _joined(own_part: Contents, readers: list[int], ranks: LoadingRanks) -> Contents:
    """Returns the digests that all of `readers` have made."""
    parts = ranks.share({name: digest.hex() for name, digest in own_part.items()})
    return {name: bytes.fromhex(text) for rank in readers for name, text in parts[rank].items()}


@contextlib.contextmanager
def reading_update(served: Checkpoint, new: Checkpoint) -> Iterator[IdentifiedModel]:
    """Names new weights for the block to load in place of the served ones.

    It refuses another model, weights that are not finite, and files that change during the block.
    """
    _check_config(served, new)
    _check_tokenizer(served, new)
    with identified(new) as model:
        _check_finite(Tensors(new.name, fetch_weights(model.checkpoint)))
        yield model


def _check_config(served: Checkpoint, new: Checkpoint) -> None:
    """Refuses a config that computes anything else. It may have been saved in another type."""
    if served.pooling != new.pooling:
        raise ModelError(f"Model {new.name} does not embed or score in the way of {served.name}.")
    ours = served.config
    theirs = new.config
    is_alike = ours.family.describe() == theirs.family.describe()
    if is_alike and replace(theirs, family=ours.family, dtype=ours.dtype) == ours:
        return
    old_keys = read_json(served.name, served.folder / "config.json") or {}
    new_keys = read_json(new.name, new.folder / "config.json") or {}
    # A library that saves a config adds keys and renames some, so those in both tell most.
    names = [*sorted(old_keys.keys() & new_keys), *sorted(old_keys.keys() ^ new_keys)]
    differing = [
        name
        for name in names
        if name not in _SAVING_KEYS and old_keys.get(name) != new_keys.get(name)
    ]
    raise ModelError(
        f"Model {new.name} is not {served.name} with other weights: its config.json differs in "
        f"{', '.join(differing[:3]) or 'what it computes'}."
    )


def _check_tokenizer(served: Checkpoint, new: Checkpoint) -> None:
    """Refuses another vocabulary. A trainer often saves none, or the same one in other words."""
    ours = [path.read_bytes() for path in vocabulary_files(served.folder)]
    theirs = [path.read_bytes() for path in vocabulary_files(new.folder)]
    if not theirs or theirs == ours:
        return
    old_vocabulary = load_tokenizer(served.folder).backend.get_vocab()
    new_vocabulary = load_tokenizer(new.folder).backend.get_vocab()
    if old_vocabulary != new_vocabulary:
        raise ModelError(f"Model {new.name} has another vocabulary than {served.name}.")


def _check_finite(tensors: Tensors) -> None:
    for name, stored in tensors.stored.items():
        if stored.dtype in _FLOATS and name.endswith("weight") and not _is_finite(tensors, name):
            raise ModelError(f"Tensor {name} of {tensors.model} has values that are not finite.")


def _is_finite(tensors: Tensors, name: str) -> bool:
    """Says whether all of a tensor's values are finite, without converting them.

    The bits of a float without its sign order as the magnitudes do, with infinity and NaN last.
    """
    kind = np.dtype(NUMPY_TYPES[tensors.stored[name].dtype])
    bits = tensors.mapped(name).reshape(-1).view(f"u{kind.itemsize}")
    largest = np.array(finfo(kind).max, kind).view(bits.dtype)  # type: ignore[no-untyped-call]
    unsigned = np.iinfo(bits.dtype).max >> 1
    starts = range(0, len(bits), _ITEMS_AT_ONCE)
    return all((bits[at : at + _ITEMS_AT_ONCE] & unsigned).max() <= largest for at in starts)
