"""Checks that a checkpoint can take the place of the one that is being served."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from ml_dtypes import finfo

from warmfleet.checkpoint.files import read_json, vocabulary_files
from warmfleet.checkpoint.loading import IdentifiedModel, identified
from warmfleet.checkpoint.source import Checkpoint, fetch_weights
from warmfleet.checkpoint.tensors import NUMPY_TYPES, Tensors
from warmfleet.checkpoint.tokenizer import load_tokenizer
from warmfleet.core.errors import ModelError

_FLOATS = ("F32", "F16", "BF16", "F8_E4M3")
_PART_ITEMS = 1 << 22
_SAVING_KEYS = {"dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache"}


@contextlib.contextmanager
def reading_update(served: Checkpoint, new: Checkpoint) -> Iterator[IdentifiedModel]:
    """Refuses another model, weights that have diverged, and files that change during the block."""
    _check_config(served, new)
    _check_tokenizer(served, new)
    with identified(new) as model:
        _check_finite(Tensors(new.name, fetch_weights(model.checkpoint)))
        yield model


def _check_config(served: Checkpoint, new: Checkpoint) -> None:
    ours, theirs = served.config, new.config
    is_alike = ours.family.describe() == theirs.family.describe()
    if is_alike and replace(theirs, family=ours.family, dtype=ours.dtype) == ours:
        return
    old, keys = (read_json(each.name, each.folder / "config.json") or {} for each in (served, new))
    # A library that saves a config adds keys and renames some, so those in both tell most.
    names = sorted(
        (old.keys() | keys) - _SAVING_KEYS, key=lambda k: (k not in old or k not in keys, k)
    )
    differing = [name for name in names if old.get(name) != keys.get(name)]
    raise ModelError(
        f"Model {new.name} is not {served.name} with other weights: its config.json differs in "
        f"{', '.join(differing[:3]) or 'what it computes'}."
    )


def _check_tokenizer(served: Checkpoint, new: Checkpoint) -> None:
    """A trainer often saves none, or the same one in other words."""
    ours, theirs = (
        [path.read_bytes() for path in vocabulary_files(each.folder)] for each in (served, new)
    )
    if theirs and theirs != ours:
        old, found = (load_tokenizer(each.folder).backend.get_vocab() for each in (served, new))
        if old != found:
            raise ModelError(f"Model {new.name} has another vocabulary than {served.name}.")


def _check_finite(tensors: Tensors) -> None:
    for name, stored in tensors.stored.items():
        if stored.dtype in _FLOATS and name.endswith("weight") and not _is_finite(tensors, name):
            raise ModelError(f"Tensor {name} of {tensors.model} has values that are not finite.")


def _is_finite(tensors: Tensors, name: str) -> bool:
    """By the bits without the sign, which order as the values do."""
    kind = np.dtype(NUMPY_TYPES[tensors.stored[name].dtype])
    bits = tensors.mapped(name).reshape(-1).view(f"u{kind.itemsize}")
    largest = np.array(finfo(kind).max, kind).view(bits.dtype)  # type: ignore[no-untyped-call]
    unsigned = np.iinfo(bits.dtype).max >> 1
    starts = range(0, len(bits), _PART_ITEMS)
    return all((bits[at : at + _PART_ITEMS] & unsigned).max() <= largest for at in starts)
